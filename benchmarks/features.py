"""Measure each feature, command and report on records of 10, 100 and 1,000 fields."""

import shutil
import sys
from collections import defaultdict
from functools import partial

from benchmarks.debugger import DEBUGGER_COMMANDS, spawn_debugger, time_command
from benchmarks.timing import print_table, run_python, time_call, use_temporary_directory

PIPELINE_MODULE = """
from operator import add

def create_rows(sc, count):
    return sc.range(count).map(build_row)

def build_row(n):
    return {{"id": n, **{{f"field {{i}}": f"value {{n}} {{i}}" for i in range({field_count})}}}}

def check_row(row):
    return 1 // ((row["id"] + 1) % 10), row

def sum_by_key(rdd):
    return rdd.map(lambda row: (row["id"] % 100, len(row))).reduceByKey(add)
"""
FAILING_TEST = """
import pipeline

def test_benchmark(oop_sc):
    rows = pipeline.create_rows(oop_sc, 20_000).cache()
    rows.map(pipeline.check_row).map(lambda pair: len(pair)).count()
"""
FEATURES_TEST = """
import time
import pipeline

def count_id_7(ids):
    return ids.map(pipeline.build_row).filter(lambda row: row["id"] == 7).count()

def test_benchmark(oop, oop_sc):
    rows = pipeline.create_rows(oop_sc, 20_000)
    totals = pipeline.sum_by_key(rows)
    ids = oop_sc.range(20_000)
    for name, run in {
        "the job alone": lambda: pipeline.sum_by_key(rows).collect(),
        "`trace`": lambda: oop.trace(totals, lambda pair: pair[0] == 7),
        "`minimize`": lambda: oop.minimize(count_id_7, ids, bool),
        "`watch`": lambda: (oop.watch(rows), pipeline.sum_by_key(rows).collect()),
    }.items():
        start = time.perf_counter()
        run()
        print(f"\\nSECONDS {name}={time.perf_counter() - start}")
"""
PASSING_TEST = """
import pipeline

def test_benchmark(oop_sc):
    pipeline.sum_by_key(pipeline.create_rows(oop_sc, 20_000)).collect()
"""
ARTIFACT_PATH = "oop-artifacts/test_job-test_benchmark.oop"
CLI_COMMANDS = [
    ("show", ARTIFACT_PATH),
    ("debug", ARTIFACT_PATH),
    ("replay", ARTIFACT_PATH),
    ("replay", ARTIFACT_PATH, "--current"),
    ("make-test", ARTIFACT_PATH),
    *(("report", "oop-artifacts", f"--{kind}=report") for kind in ("html", "json", "junitxml")),
]


def run_pytest(*options, check=True):
    return run_python("-m", "pytest", "-qs", "-p", "no:cacheprovider", *options, check=check)


def measure_features(directory, field_count):
    shutil.rmtree(directory / "__pycache__", ignore_errors=True)
    (directory / "pipeline.py").write_text(PIPELINE_MODULE.format(field_count=field_count))
    (directory / "test_job.py").write_text(FEATURES_TEST)
    for line in run_pytest().split("\nSECONDS ")[1:]:
        name, _, duration = line.partition("=")
        yield name, float(duration.split()[0])
    (directory / "test_job.py").write_text(PASSING_TEST)
    for option in ("", "--oop-check", "--oop-reorder=1", "--oop-inspect"):
        label = f"pytest {option}".strip()
        yield f"`{label}`, passing", time_call(partial(run_pytest, *option.split()))
    caching_test = FAILING_TEST.replace("pipeline.check_row", "lambda row: (0, row)")
    (directory / "test_job.py").write_text(caching_test)
    yield "`pytest`, caching the records, passing", time_call(run_pytest)
    (directory / "test_job.py").write_text(FAILING_TEST)
    yield "the same, 2,000 records failing", time_call(partial(run_pytest, check=False))
    for name, path, *options in CLI_COMMANDS:
        run = partial(run_python, "-m", "pytest_oop", name, path, *options, check=name != "replay")
        label = " ".join([name, *(option.partition("=")[0] for option in options)])
        yield f"`pytest-oop {label}`", min(time_call(run) for _ in range(2))
    child = spawn_debugger("--oop-debug")
    durations = {command: time_command(child, command) for command in DEBUGGER_COMMANDS}
    child.close(force=True)
    print(max(durations, key=durations.get), "is the slowest", file=sys.stderr)
    yield "the slowest of 12 debugger commands", max(durations.values())


def main():
    rows = defaultdict(list)
    with use_temporary_directory() as directory:
        for field_count in (10, 100, 1000):
            for name, duration in measure_features(directory, field_count):
                rows[name].append(f"{duration:.2f}")
    header = ["seconds, for 20,000 records", "10 fields", "100 fields", "1,000 fields"]
    print_table(header, ([name, *cells] for name, cells in rows.items()))


if __name__ == "__main__":
    main()
