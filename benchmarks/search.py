"""Measure the search for a DataFrame's failing rows, and the cost of recording its calls.

`python -m benchmarks.search classic connect` runs the named backends. `sail` needs an environment
with that extra.
"""

import resource
import statistics
import sys
from contextlib import contextmanager, suppress
from functools import partial

from pyspark.logger import PySparkLogger
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from benchmarks.timing import (
    create_spark_session,
    print_table,
    time_call,
    time_interleaved,
    use_temporary_directory,
)
from pytest_oop import Harness, JobFailed
from pytest_oop.backends.sail import SailBackend
from pytest_oop.options import Options

ROW_COUNTS = (1_000, 10_000_000)
CALL_COUNT = 10_000


@contextmanager
def open_session(backend):
    if backend == "sail":
        sail = SailBackend(Options())
        try:
            yield sail.create_session({})
        finally:
            sail.close()
        return
    settings = {
        "spark.log.level": "OFF",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.shuffle.partitions": "2",
    }
    connect_builder = SparkSession.builder.remote("local[2]").config(map=settings)
    is_connect = backend == "connect"
    session = connect_builder.getOrCreate() if is_connect else create_spark_session(**settings)
    yield session
    session.stop()


def write_orders(path, row_count, bad_index=None):
    with open(path, "w") as file:
        file.write("id,region,price,qty\n")
        for index in range(row_count):
            price = "n/a" if index == bad_index else index % 997
            file.write(f"O{index},r{index % 7},{price},{index % 5 + 1}\n")


def read_orders(session, path):
    return session.read.csv(
        str(path), "id string, region string, price string, qty int", header=True
    )


def sum_revenue(orders):
    totals = orders.where("qty > 0").withColumn("total", F.col("price").cast("long") * F.col("qty"))
    return totals.groupBy("region").agg(F.sum("total")).collect()


def run_failing_job(orders, search_timeout, expected_id):
    with Harness(search_timeout=search_timeout), suppress(Exception if not search_timeout else ()):
        try:
            sum_revenue(orders)
        except JobFailed as error:
            assert [row.id for row in error.failures.rows] == [expected_id], str(error)


def bisect_input(orders, row_count):
    """The baseline: halve the input by a hash of its rows, until about one row is left."""
    bucket_count = 1 << row_count.bit_length()
    bucket, low, high = F.pmod(F.xxhash64("id"), F.lit(bucket_count)), 0, bucket_count
    while high - low > 1:
        middle = (low + high) // 2
        try:
            sum_revenue(orders.where(bucket.between(low, middle - 1)).limit(2**31 - 1))
            low = middle
        except Exception:
            high = middle


def measure_search(backend, session, directory):
    for row_count in ROW_COUNTS:
        bad_index = row_count * 2 // 3
        write_orders(directory / "clean.csv", row_count)
        write_orders(directory / "dirty.csv", row_count, bad_index)
        with Harness():
            clean, dirty = (read_orders(session, directory / n) for n in ("clean.csv", "dirty.csv"))
        jobs = {
            "clean": partial(sum_revenue, clean),
            "failing": partial(run_failing_job, dirty, 0, None),
            "searching": partial(run_failing_job, dirty, 600, f"O{bad_index}"),
        }
        times = time_interleaved(jobs, 5 if row_count < 10**6 else 2)
        search_seconds = times["searching"] - times["failing"]
        bisection = (
            f"{time_call(partial(bisect_input, dirty, row_count)):.1f} s"
            if row_count < 10**6 or "--all" in sys.argv
            else ""
        )
        peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        yield (
            f"{backend}, {row_count:,} rows",
            f"{times['clean']:.2f} s",
            f"{search_seconds:.2f} s",
            f"{search_seconds / times['clean']:.1f}x",
            bisection,
            f"{peak_megabytes} MB",
        )


def measure_recording(session):
    """Return the microseconds that recording adds to a call, early and late in a long chain."""
    from pytest_oop.spark.instrumentation import instrument_pyspark

    def time_calls():
        dataframe, durations = session.range(1), []
        for _ in range(CALL_COUNT):
            durations.append(time_call(lambda: results.append(dataframe.limit(1))))  # noqa: B023
            dataframe = results.pop()
        return [statistics.median(part) * 1e6 for part in (durations[:1000], durations[-1000:])]

    results = []
    baseline = time_calls()
    with instrument_pyspark():
        return [
            f"{with_us - plain:.1f} µs"
            for with_us, plain in zip(time_calls(), baseline, strict=True)
        ]


def main():
    PySparkLogger.getLogger("DataFrameQueryContextLogger").disabled = True
    for backend in [name for name in sys.argv[1:] if name != "--all"] or ["classic"]:
        with use_temporary_directory() as directory, open_session(backend) as session:
            if backend != "classic":  # There a call takes milliseconds, which hide the difference.
                print_table(["first 1,000 calls", "last 1,000"], [measure_recording(session)])
            header = ["", "clean job", "search", "of the clean job", "bisection", "driver's peak"]
            print_table(header, measure_search(backend, session, directory))


if __name__ == "__main__":
    main()
