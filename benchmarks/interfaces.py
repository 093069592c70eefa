"""Measure the same jobs through `Context`, the `oop_sc` fixture, `--oop-no-jvm` and `--oop`."""

import re
import sys

from benchmarks import shapes
from benchmarks.timing import print_table, run_python, use_temporary_directory

SCRIPT = """
from benchmarks import shapes
from pytest_oop import Context

shapes.time_jobs(Context("local[2]"), shapes.ALL_JOBS, {size})
"""
FIXTURE_TEST = """
from benchmarks import shapes

def test_benchmark(oop_sc):
    shapes.time_jobs(oop_sc, shapes.ALL_JOBS, {size})
"""
USER_CONTEXT_TEST = """
from pyspark import SparkConf, SparkContext
from benchmarks import shapes

def test_benchmark():
    conf = SparkConf().set("spark.log.level", "OFF")
    shapes.time_jobs(SparkContext("local[2]", conf=conf), shapes.{jobs}, {size})
"""
PYTEST_ARGS = ("-m", "pytest", "-qs", "-p", "no:cacheprovider")


def run_jobs(directory, template, *command, **fields):
    """Run `template`, formatted with `fields`, and return the seconds of each job."""
    (directory / "test_job.py").write_text(template.format(**fields))
    output = run_python(*command, "test_job.py")
    return [float(seconds) for seconds in re.findall(r"SECONDS (\S+)", output)]


def measure_embedded(directory):
    no_jvm = *PYTEST_ARGS, "--oop-no-jvm"
    columns = [
        [
            run_jobs(directory, SCRIPT, size=size),
            run_jobs(directory, FIXTURE_TEST, *PYTEST_ARGS, size=size),
            run_jobs(directory, USER_CONTEXT_TEST, *no_jvm, jobs="ALL_JOBS", size=size),
        ]
        for size in (0.01, 1, 10)
    ]
    for index, job in enumerate(shapes.ALL_JOBS):
        cells = (" / ".join(f"{times[index]:.2f}" for times in column) for column in columns)
        yield job.__doc__, *cells


def measure_spark(directory):
    baseline = run_jobs(directory, USER_CONTEXT_TEST, *PYTEST_ARGS, jobs="PASSING_JOBS", size=0.1)
    captured = run_jobs(
        directory, USER_CONTEXT_TEST, *PYTEST_ARGS, "--oop", jobs="ALL_JOBS", size=0.1
    )
    for index, (job, seconds) in enumerate(zip(shapes.ALL_JOBS, captured, strict=True)):
        baseline_cell = f"{baseline[index]:.2f}" if index < len(baseline) else ""
        yield job.__doc__, baseline_cell, f"{seconds:.2f}"


def main():
    with use_temporary_directory() as directory:
        if "embedded" in (sys.argv[1:] or ["embedded"]):
            header = ["`Context` / `oop_sc` / `--oop-no-jvm`", "a hundredth", "usual", "ten times"]
            print_table(header, measure_embedded(directory))
        if "spark" in (sys.argv[1:] or ["spark"]):
            header = ["a tenth of that, on Spark", "PySpark", "`--oop`"]
            print_table(header, measure_spark(directory))


if __name__ == "__main__":
    main()
