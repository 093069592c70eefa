"""Measure the latency of pytest startup, a first result, a small job and each CLI command."""

import statistics
from functools import partial
from operator import add

from benchmarks.timing import (
    ROOT,
    print_table,
    run_python,
    time_call,
    time_interleaved,
    use_temporary_directory,
)

COLD_START_SCRIPT = """
import time
start = time.perf_counter()
from {} as Context
assert Context("local[2]").parallelize(range(20)).map(lambda n: n + 1).sum() == 210
print(time.perf_counter() - start)
"""
PYTEST_STARTUP_SCRIPT = """
import sys, time, pytest
start = time.process_time()
pytest.main(["-q", "-p", "no:cacheprovider", "test_plain.py", *sys.argv[1:]])
print(time.process_time() - start)
"""
FAILING_TEST = """
import parsing

def test_benchmark(oop_sc):
    oop_sc.parallelize("1x").map(parsing.parse).sum()
"""


def run_small_job(sc):
    pairs = sc.parallelize(list(range(20))).map(lambda n: (n % 3, n))
    assert len(pairs.reduceByKey(add).collect()) == 3


def measure_rows(directory):
    from benchmarks.timing import create_spark_session
    from pytest_oop import Context

    (directory / "test_plain.py").write_text("def test_benchmark(): pass")
    startup_times = {(): [], ("-p", "no:oop"): []}
    for _ in range(25):
        for options, durations in startup_times.items():
            durations.append(float(run_python("-c", PYTEST_STARTUP_SCRIPT, *options).split()[-1]))
    with_plugin, without_plugin = map(min, startup_times.values())
    overhead = f"{(with_plugin - without_plugin) * 1e3:.1f} ms"
    yield "added to the start of a suite that does not use us", overhead, ""

    script = COLD_START_SCRIPT.format("pytest_oop import Context")
    embedded_seconds = min(float(run_python("-c", script)) for _ in range(7))
    spark_seconds = float(run_python("-c", COLD_START_SCRIPT.format("pyspark import SparkContext")))
    yield "import to first result", f"{embedded_seconds:.2f} s", f"{spark_seconds:.1f} s"

    with Context("local[2]") as sc:
        embedded_job = partial(run_small_job, sc)
        embedded_seconds = statistics.median(time_call(embedded_job) for _ in range(1000))
    spark = create_spark_session()
    spark_job = partial(run_small_job, spark.sparkContext)
    spark_seconds = statistics.median(time_call(spark_job) for _ in range(25))
    spark.stop()
    label = "a warm 20-record job with a shuffle, median"
    yield label, f"{embedded_seconds * 1e3:.2f} ms", f"{spark_seconds * 1e3:.0f} ms"

    (directory / "parsing.py").write_text("def parse(text):\n    return int(text)")
    (directory / "test_job.py").write_text(FAILING_TEST)
    run_python("-m", "pytest", "test_job.py", check=False)
    artifact = "oop-artifacts/test_job-test_benchmark.oop"
    commands = {name: (name, artifact) for name in ("show", "debug", "replay", "make-test")}
    commands["report --html"] = ("report", "oop-artifacts", "--html", "report.html")
    (directory / "empty.py").write_text("")
    commands["run"] = ("run", "empty.py")
    profile_path = ROOT / "tests/forecast/sweep/format-1.json"
    commands["forecast"] = ("forecast", str(profile_path), "--scale=10")
    runs = {
        name: partial(run_python, "-m", "pytest_oop", *arguments, check=name != "replay")
        for name, arguments in commands.items()
    }
    for name, duration in time_interleaved(runs, 5).items():
        yield f"`pytest-oop {name}`", f"{duration:.2f} s", ""


def main():
    with use_temporary_directory() as directory:
        print_table(["", "pytest-oop", "PySpark"], measure_rows(directory))


if __name__ == "__main__":
    main()
