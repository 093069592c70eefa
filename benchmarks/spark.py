"""Measure capture overhead on Spark, and the speedup of a DataFrame suite on the fixtures."""

import json
import statistics
import sys
from contextlib import nullcontext
from functools import partial

from benchmarks import workloads
from benchmarks.timing import (
    ROOT,
    create_spark_session,
    print_table,
    run_python,
    time_interleaved,
    use_temporary_directory,
)
from pytest_oop import Harness

DATAFRAME_TESTS = """
import pytest
from pyspark.sql import Window, functions as F

QUERIES = [
    lambda df, n: df.where(F.col("amount") > n).select("name"),
    lambda df, n: df.groupBy("name").agg(F.sum("amount") + n),
    lambda df, n: df.join(df.select("id", F.lit(n).alias("n")), "id"),
    lambda df, n: df.select(F.row_number().over(Window.partitionBy("name").orderBy("id")) + n),
    lambda df, n: df.orderBy(F.col("amount") % (n + 2)).select(F.upper("name")).distinct(),
    lambda df, n: df.select(F.udf(lambda amount: amount + n, "long")("amount")),
]

@pytest.mark.parametrize("n", range(5))
@pytest.mark.parametrize("query", QUERIES)
def test_query(spark, query, n):
    rows = [(i, "abc"[i % 3], 10 * i + 5) for i in range(12)]
    result = query(spark.createDataFrame(rows, "id long, name string, amount long"), n).collect()
    print("ROWS", sorted(map(tuple, result)))
"""
DEFAULT_FIXTURE = """
@pytest.fixture(scope="session")
def spark():
    from pyspark.sql import SparkSession
    return SparkSession.builder.master("local[2]").getOrCreate()
"""
OOP_SPARK_FIXTURE = """
@pytest.fixture
def spark(oop_spark):
    return oop_spark
"""


def measure_overheads(directory):
    from pyspark.sql import functions as F

    spark = create_spark_session()
    sc, events = spark.sparkContext, workloads.write_events(directory, 1_000_000)

    def sum_cents():
        return F.sum(F.udf(lambda line: json.loads(line)["cents"], "long")("value"))

    def count_groups(ids):
        return ids.where("id > 0").withColumn("odd", ids.id % 2).groupBy("odd").count().collect()

    single_row = spark.range(1).selectExpr("""'{"cents": 1}' AS value""")
    for name, job, round_count in (
        ("JSON in an RDD", lambda: sc.textFile(events).map(json.loads).map(len).sum(), 7),
        ("JSON in a UDF", lambda: spark.read.text(events).agg(sum_cents()).collect(), 7),
        ("a tiny RDD job", lambda: sc.parallelize([1, 2]).map(abs).collect(), 60),
        ("a tiny query of five steps", lambda: count_groups(spark.range(9)), 60),
        ("a tiny UDF query", lambda: single_row.agg(sum_cents()).collect(), 60),
    ):
        times = {nullcontext: [], Harness: []}
        for _ in range(round_count + 1):
            for scope, durations in times.items():
                with scope():
                    durations += time_interleaved({name: job}, 1).values()
        baseline, captured = (statistics.median(durations[1:]) for durations in times.values())
        overhead = (
            f"{captured / baseline - 1:+.1%}"
            if baseline > 1
            else f"{(captured - baseline) * 1e3:+.1f} ms"
        )
        yield name, f"{baseline:.3f} s", f"{captured:.3f} s", overhead
    spark.stop()


def measure_suites(directory):
    (directory / "test_default.py").write_text(DATAFRAME_TESTS + DEFAULT_FIXTURE)
    (directory / "test_oop_spark.py").write_text(DATAFRAME_TESTS + OOP_SPARK_FIXTURE)
    run_python("-m", "uv", "venv", "--python", sys.executable, "sail")
    install_options = "--compile-bytecode", "--python", "sail"
    run_python("-m", "uv", "pip", "install", *install_options, f"{ROOT}[sail]")
    distinct_results = set()

    def run_suite(*arguments, executable=sys.executable):
        output = run_python("-m", "pytest", "-qs", *arguments, executable=executable)
        rows = [line.partition("ROWS")[2] for line in output.split("\n") if "ROWS" in line]
        distinct_results.add(tuple(rows))

    times = time_interleaved(
        {
            "a default `local[2]` session": partial(run_suite, "test_default.py"),
            "`oop_spark`": partial(run_suite, "test_oop_spark.py"),
            "`oop_spark` on Sail": partial(
                run_suite, "test_oop_spark.py", "--oop-backend=sail", executable="sail/bin/python"
            ),
        },
        3,
    )
    assert len(distinct_results) == 1
    baseline = next(iter(times.values()))
    return [
        (name, f"{seconds:.1f} s", f"{baseline / seconds:.1f}x") for name, seconds in times.items()
    ]


def main():
    with use_temporary_directory() as directory:
        if "overheads" in (sys.argv[1:] or ["overheads"]):
            print_table(["median", "PySpark", "captured", "added"], measure_overheads(directory))
        if "suites" in (sys.argv[1:] or ["suites"]):
            print_table(["30 DataFrame tests", "whole run", "faster"], measure_suites(directory))


if __name__ == "__main__":
    main()
