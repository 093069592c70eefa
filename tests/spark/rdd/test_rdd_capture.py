"""Failure capture in PySpark RDDs. `engine/driver/test_ignore_policy.py` also runs on Spark."""

import importlib
import sys
from operator import add

import pytest

from pytest_oop import SKIP, Harness, IgnoreLimitExceeded, JobFailed, MapReduce, handle
from tests.job_failures import OPERATOR_ACTIONS, capture_job_failure, get_innermost_frame


@pytest.fixture
def sc(captured_spark):
    return captured_spark.sparkContext


def parse_line(line):
    fields = line.split()
    return fields[0], int(fields[1])


@pytest.mark.smoke
@pytest.mark.parametrize("suffix", ["txt", "bz2"])
def test_text_file_origin_has_file_and_line_number(sc, tmp_path, suffix):
    import bz2

    data = b"\xef\xbb\xbf" + b"a 1\r\n" * 900 + b"b x\r\n" + b"a 1\r\n" * 20 + b"c y"
    path = tmp_path / f"voti è.{suffix}"
    path.write_bytes(bz2.compress(data) if suffix == "bz2" else data)
    error = capture_job_failure(sc.textFile(str(path), 3).map(parse_line).reduceByKey(add).collect)
    origins = [(origin.file, origin.line) for origin in error.failures.origins]
    assert origins == [(str(path), 901), (str(path), 922)]
    assert get_innermost_frame(error.__cause__).f_locals == {"line": "b x", "fields": ["b", "x"]}
    assert "return fields[0], int(fields[1])" in str(error)


def test_distinct_reports_unhashable_record_and_counts_later_loss_as_keys(sc):
    assert capture_job_failure(sc.parallelize([1, [2]], 1).distinct().collect).failures.records == [
        [2]
    ]
    inverses = sc.parallelize([0, 0, 0, 1], 1).distinct().map(lambda n: 1 / n)
    with Harness() as oop, oop.ignore(max_fraction=0.1):
        assert "(50% of the keys)" in str(capture_job_failure(inverses.collect))


def test_job_failed_is_instance_of_pyspark_error_type(spark):
    with pytest.raises(Exception, match="ZeroDivisionError") as uncaptured:
        spark.sparkContext.parallelize([0]).map(lambda n: 1 / n).count()
    with Harness():
        error = capture_job_failure(spark.sparkContext.range(5).map(lambda n: 1 / (n - 3)).count)
    assert not isinstance(uncaptured.value, JobFailed) and isinstance(error, uncaptured.type)
    assert error.failures.origins[0].index == 3


def test_java_exception_without_session_contains_user_message(sc, monkeypatch):
    from py4j import java_gateway, protocol

    # Remove the error conversion hook that SparkSession installs.
    monkeypatch.setattr(java_gateway, "get_return_value", protocol.get_return_value)
    java_error = capture_job_failure(sc.range(1).map(lambda n: 1 / n).collect).java_exception

    assert java_error.getClass().getName().startswith("org.apache.spark.")
    for text in (
        str(java_error),
        java_error.getMessage(),
        (java_error.getCause() or java_error).toString(),
    ):
        assert "ZeroDivisionError: division by zero" in text


@pytest.mark.parametrize(
    "action",
    [
        *OPERATOR_ACTIONS,
        lambda rdd, fn: rdd.flatMap(fn).take(1),
        lambda rdd, fn: list(rdd.keyBy(fn).toLocalIterator()),
        lambda rdd, fn: rdd.mapValues(fn).sum(),
        lambda rdd, fn: rdd.flatMapValues(fn).countApproxDistinct(),
        lambda rdd, fn: rdd.barrier().mapPartitions(fn).count(),
        lambda rdd, fn: rdd.aggregate(0, lambda a, b: a, fn),
        lambda rdd, fn: rdd.treeAggregate(0, fn, add),
    ],
)
def test_operator_failure_is_captured_and_replayable(sc, action):
    def raise_error(*arguments):
        raise LookupError(len(arguments))

    error = capture_job_failure(lambda: action(sc.parallelize([(1, 2)] * 4, 2), raise_error))
    assert get_innermost_frame(error.__cause__).f_code.co_name == "raise_error"
    with pytest.raises(LookupError, match=str(error.__cause__)):
        error.failures.groups[0].replay()


def test_combiner_failure_reports_operands(sc):
    pairs = sc.parallelize([("k", 1), ("k", "x")], 1)
    map_side_error = capture_job_failure(pairs.reduceByKey(add).collect)
    assert "reduceByKey(add) failed" in str(map_side_error)
    assert "accumulator=1, value='x'" in str(map_side_error)
    driver_error = capture_job_failure(lambda: sc.parallelize([1, "x"], 2).reduce(add))
    assert isinstance(driver_error, TypeError) and "on the driver" in str(driver_error)


def test_mutated_input_record_is_reported_with_original_value(sc):
    def mutate_and_raise(pair):
        pair[1].clear()
        raise KeyError

    source = sc.parallelize([("k", ["original value"])])
    for rdd in (source, source.partitionBy(2), source.map(tuple).cache()):
        error = capture_job_failure(rdd.map(mutate_and_raise).count)
        assert error.failures.records == [("k", ["original value"])]


def is_first_attempt():
    from pyspark import TaskContext

    return TaskContext.get().attemptNumber() == 0


def test_successful_retry_passes_job_and_counts_ignored_record_once(oop, sc):
    def parse_with_transient_error(text):
        if text == "3" and is_first_attempt():
            raise ConnectionError
        return int(text)

    with oop.ignore(max_count=1, errors=ValueError) as ignored:
        assert sc.parallelize(["1", "x", "3", "4"], 1).map(parse_with_transient_error).sum() == 8
    assert (ignored.count, ignored.fraction) == (1, 0.25)


@pytest.mark.smoke
def test_write_under_ignore_calls_function_once_per_record(oop, sc, tmp_path):
    call_count = sc.accumulator(0)
    with oop.ignore(max_count=1):
        rdd = sc.parallelize(["1", "x", "2"]).map(lambda text: call_count.add(1) or int(text))
        rdd.saveAsTextFile(str(tmp_path / "out"))
    assert (sorted(sc.textFile(str(tmp_path / "out")).collect()), call_count.value) == (
        ["1", "2"],
        3,
    )


def create_failing_pairs(sc):
    return sc.parallelize(["1", "x", "y", "z"], 1).map(lambda text: (int(text), 1))


def test_limit_applies_to_dataframe_created_from_rdd(oop, sc, spark, tmp_path):
    df = spark.createDataFrame(create_failing_pairs(sc), "n long, m long")
    with oop.ignore(max_fraction=0.75) as ignored:
        df.where("n > 0").write.parquet(str(tmp_path / "out"))
    assert (ignored.count, ignored.fraction, ignored.origins[0].index) == (3, 0.75, 1)
    with oop.ignore(max_fraction=0.7), pytest.raises(IgnoreLimitExceeded):
        df.write.mode("overwrite").parquet(str(tmp_path / "out"))
    assert spark.read.parquet(str(tmp_path / "out")).count() == 1


def test_ignored_records_fail_strict_action_across_rdd_dataframe_conversion(oop, sc, spark):
    from pyspark.sql import functions as F

    def create_df(rdd):
        return spark.createDataFrame(rdd, "n long, m long")

    cached_df = create_df(create_failing_pairs(sc)).cache()
    cached_rdd = create_failing_pairs(sc).cache()
    shuffled = create_failing_pairs(sc).groupByKey()
    rows = spark.range(2).select(F.udf(lambda n: 1 // n, "long")("id")).rdd.map(tuple).cache()
    for relaxed_action, strict_action in (
        (cached_df.count, cached_df.collect),
        (cached_rdd.count, create_df(cached_rdd).collect),
        (create_df(shuffled.mapValues(len)).collect, shuffled.collect),
        (rows.count, rows.collect),
    ):
        with oop.ignore(max_count=3):
            relaxed_action()
        assert " in " in str(capture_job_failure(strict_action)).partition("\n")[0]
    cached_df.unpersist()


def test_skip_without_harness_raises(spark):
    parse = handle(int, ValueError, lambda error, record: SKIP)
    with pytest.raises(Exception, match="nothing counts skipped records"):
        spark.sparkContext.parallelize(["x"]).map(parse).collect()


def test_map_reduce_reuses_map_output_after_failed_reduce(oop, sc):
    class Mean(MapReduce):
        calls, divisor = sc.accumulator(0), 0

        def map(self, record):
            self.calls.add(1)
            yield record % 2, record

        def reduce(self, key, values):
            return sum(values) // self.divisor

    job, rdd = Mean(), sc.range(4)
    with oop.raises(ZeroDivisionError):
        job.run(rdd)
    job.divisor = 2
    assert (job.run(rdd), Mean.calls.value) == ({0: 1, 1: 2}, 4)


def test_closing_patches_restores_all_pyspark_attributes(plain_spark):
    from pytest_oop.spark.instrumentation import _install_import_hooks, _patches

    importlib.import_module("pyspark.sql.connect.session")
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("pyspark.")]
    classes = [
        value
        for module in modules
        for value in vars(module).values()
        if type(value) in (type, type(importlib.abc.Loader))
    ]

    def get_attribute_ids():
        return [
            {
                name: id(value)
                for name, value in vars(owner).items()
                if callable(value) or isinstance(value, property)
            }
            for owner in (*modules, *classes)
        ]

    before = get_attribute_ids()
    _install_import_hooks()
    assert get_attribute_ids() != before
    _patches.close()
    assert get_attribute_ids() == before


def test_secret_in_context_or_session_config_is_masked(oop, sc, spark):
    spark.conf.set("spark.shop.db.password", "".join(["planted", "Session7"]))
    values = sc.getConf().get("spark.shop.api.secret"), spark.conf.get("spark.shop.db.password")
    try:
        message = str(capture_job_failure(sc.parallelize(["/".join(values)]).map(int).collect))
    finally:
        spark.conf.unset("spark.shop.db.password")

    assert "<redacted>/<redacted>" in message and "planted" not in message
