"""DataFrame UDFs, on classic Spark and on a separate Connect server."""

import json
import os
import pickle
import re
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pyarrow as pa
import pyspark
import pytest
from pyspark.errors import PythonException
from pyspark.sql import Window
from pyspark.sql import functions as F
from pyspark.sql.connect.functions import udf as connect_udf
from pyspark.sql.types import ArrayType, LongType, StructType

from oop_engine.driver import manifest
from oop_engine.values.saved_value import restore_value
from pytest_oop import SKIP, Harness, IgnoreLimitExceeded, JobFailed, Unsupported, handle
from pytest_oop.backends.spark import pickle_test_modules_by_value
from pytest_oop.options import Options, OptionsScope
from pytest_oop.spark.internals.sessions import is_connect
from pytest_oop.spark.session.session_state import get_driver_endpoint
from tests.job_failures import capture_job_failure, get_innermost_frame
from tests.spark.conftest import CLASSIC, CONNECT

pytestmark = pytest.mark.spark
requires_spark_41 = pytest.mark.skipif(pyspark.__version__ < "4.1", reason="needs PySpark 4.1")

MIXED_TEXTS = ["1", "x", "2", "3", "x", "4", "5", "6", "y", "7"]


@pytest.fixture(autouse=True)
def disable_search():
    """`search/test_udf_rows.py` tests the queries that find a failed call's row."""
    with OptionsScope(Options.parse({"search_timeout": 0}, prefix="")):
        yield


@pytest.fixture
def mixed_df(session, oop):
    texts = F.array(*map(F.lit, MIXED_TEXTS))
    ids = session.range(10, numPartitions=2)
    return ids.select(
        "id", (F.col("id") % 2).alias("odd"), texts[F.col("id").cast("int")].alias("text")
    )


def parse_int(text):
    return int(text)


def parse_series(texts: pd.Series) -> pd.Series:
    return texts.map(parse_int)


def parse_batches(batches: Iterator[pd.Series]) -> Iterator[pd.Series]:
    yield from map(parse_series, batches)


def parse_and_add_ids(batches: Iterator[tuple[pd.Series, pd.Series]]) -> Iterator[pd.Series]:
    yield from (parse_series(texts) + ids for ids, texts in batches)


def sum_series(texts: pd.Series) -> int:
    return parse_series(texts).sum()


def parse_array(texts: pa.Array) -> pa.Array:
    return pa.array([parse_int(text) for text in texts.to_pylist()], pa.int64())


def parse_table(rows):
    return pa.table({"n": parse_array(rows["text"])})


def parse_frame(rows):
    return pd.DataFrame({"n": parse_series(rows.text)})


class ParseIntUdtf:
    def eval(self, text):
        yield (parse_int(text),)


def select_with_sql_udf(df, fn):
    df.sparkSession.udf.register("number", fn, "long")
    return df.sparkSession.sql("SELECT number(text) FROM {df}", df=df)


def select_with_udtf(df):
    df.sparkSession.udtf.register("digits", F.udtf(ParseIntUdtf, returnType="n long"))
    return df.sparkSession.sql("SELECT * FROM {df}, LATERAL digits(text)", df=df)


def cogroup_by_parity(df):
    return df.groupBy("odd").cogroup(df.selectExpr("id % 2 AS odd").groupBy("odd"))


ROW_PATTERN = "text='[xy]'"
# Each value is a query builder and a pattern that its failure report must match.
UDF_FORMS = {
    "udf": (lambda df: df.select(F.udf(parse_int, "long", useArrow=False)("text")), ROW_PATTERN),
    "arrow-optimized": (
        lambda df: df.select(F.udf(parse_int, "long", useArrow=True)("text")),
        ROW_PATTERN,
    ),
    "sql": (lambda df: select_with_sql_udf(df, parse_int), ROW_PATTERN),
    "pandas": (lambda df: df.select(F.pandas_udf(parse_series, "long")("text")), "texts='[xy]'"),
    "iterator": (
        lambda df: df.select(F.pandas_udf(parse_batches, "long")("text")),
        "batches='[xy]'",
    ),
    "tuples": (
        lambda df: df.select(F.pandas_udf(parse_and_add_ids, "long")("id", "text")),
        r"=\d, _1='[xy]'",
    ),
    "aggregate": (
        lambda df: df.groupBy("odd").agg(F.pandas_udf(sum_series, "long")("text")),
        "texts=",
    ),
    "window": (
        lambda df: df.select(
            F.pandas_udf(sum_series, "long")("text").over(Window.partitionBy("odd"))
        ),
        "texts=",
    ),
    "mapInPandas": (
        lambda df: df.mapInPandas(lambda batches: map(parse_frame, batches), "n long"),
        "'text': '[xy]'",
    ),
    "mapInArrow": (
        lambda df: df.mapInArrow(
            lambda batches: (parse_table(b).to_batches()[0] for b in batches), "n long"
        ),
        "'text': '[xy]'",
    ),
    "applyInPandas": (
        lambda df: df.groupBy("odd").applyInPandas(parse_frame, "n long"),
        "key=.*rows=",
    ),
    "with key": (
        lambda df: df.groupBy("odd").applyInPandas(lambda k, rows: parse_frame(rows), "n long"),
        "k=.*rows=",
    ),
    "cogroup": (
        lambda df: cogroup_by_parity(df).applyInPandas(
            lambda left, right: parse_frame(left), "n long"
        ),
        "key=.*left=",
    ),
    "udtf": (select_with_udtf, ROW_PATTERN),
}
SPARK_41_UDF_FORMS = {
    "keyword": (lambda df: df.select(F.udf(parse_int, "long")(text="text")), ROW_PATTERN),
    "arrow_udf": (lambda df: df.select(F.arrow_udf(parse_array, "long")("text")), "texts='[xy]'"),
    "applyInArrow": (
        lambda df: df.groupBy("odd").applyInArrow(parse_table, "n long"),
        "key=.*rows=",
    ),
    "arrow cogroup": (
        lambda df: cogroup_by_parity(df).applyInArrow(
            lambda left, right: parse_table(left), "n long"
        ),
        "key=.*left=",
    ),
}


# Connect wraps every form with the same code, and restarts a worker after each failure.
CONNECT_FORMS = ("udf", "sql", "pandas", "window", "mapInPandas", "cogroup", "udtf")


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("session", "form"),
    [
        *(pytest.param("classic", form, marks=CLASSIC.marks) for form in UDF_FORMS),
        *(
            pytest.param("classic", form, marks=[*CLASSIC.marks, requires_spark_41])
            for form in SPARK_41_UDF_FORMS
        ),
        *(pytest.param("connect", form, marks=CONNECT.marks) for form in CONNECT_FORMS),
    ],
    indirect=["session"],
)
def test_udf_form_reports_and_replays_failure_and_preserves_valid_results(mixed_df, form):
    build_query, pattern = (UDF_FORMS | SPARK_41_UDF_FORMS)[form]
    error = capture_job_failure(build_query(mixed_df).collect)
    assert isinstance(error, PythonException) and re.search(pattern, str(error)), str(error)
    variables = get_innermost_frame(error.__cause__).f_locals
    assert variables["text"] in "xy" and error.__cause__.__context__ is None
    with pytest.raises(ValueError, match="invalid literal"):
        error.failures.groups[0].replay()
    valid_rows = build_query(mixed_df.where("id NOT IN (1, 4, 8)")).collect()
    expected = {"aggregate": 28, "window": 104, "tuples": 60}.get(form, 28)
    assert sum(row[-1] for row in valid_rows) == expected


def test_foreach_and_foreach_partition_failures_are_captured(oop, mixed_df):
    error = capture_job_failure(
        lambda: mixed_df.coalesce(1).foreach(lambda row: parse_int(row.text))
    )
    assert error.failures.count == 1 and "text='x'" in str(error)
    error = capture_job_failure(
        lambda: mixed_df.foreachPartition(lambda rows: [parse_int(r.text) for r in rows])
    )
    assert "foreachPartition(<lambda>)" in str(error)
    with oop.ignore(max_count=3) as ignored:
        mixed_df.foreach(lambda row: parse_int(row.text))
    assert ignored.count == 3


@pytest.mark.parametrize("session", [CLASSIC], indirect=True)
def test_vectorized_failure_reports_failing_rows_and_saves_batch(mixed_df):
    query = mixed_df.repartition(1).select(F.pandas_udf(parse_series, "long")("text"))
    failures = capture_job_failure(query.collect).failures
    assert sorted(failures.records) == [("x",), ("x",), ("y",)]
    ((batch,),) = restore_value(failures.groups[0].snapshots[0].window)
    assert sorted(batch) == sorted(MIXED_TEXTS)
    with Harness(first_failure=True):
        assert capture_job_failure(query.collect).failures.count == 1


def test_batch_bisection_is_limited_to_100_calls(session, oop, tmp_path):
    def always_raise(ids: pd.Series) -> pd.Series:
        with open(tmp_path / str(pyspark.TaskContext.get().attemptNumber()), "a") as log:
            log.write(".")
        raise KeyError

    query = session.range(5000, numPartitions=1).select(F.pandas_udf(always_raise, "long")("id"))
    capture_job_failure(query.collect)
    assert len((tmp_path / "0").read_text()) == 101


# Keyed by whether the session is a Connect session.
MODULE_LEVEL_UDFS = {False: F.udf(parse_int, LongType()), True: connect_udf(parse_int, LongType())}


def test_module_level_udf_is_captured_only_inside_harness(session):
    module_level_udf = MODULE_LEVEL_UDFS[is_connect(session)]

    def run_query():
        with pytest.raises(PythonException) as caught:
            session.createDataFrame([("x",)], "text string").select(
                module_level_udf("text")
            ).collect()
        return isinstance(caught.value, JobFailed), "invalid literal" in str(caught.value)

    before = run_query()
    with Harness():
        inside = run_query()
    assert [before, inside, run_query()] == [(False, True), (True, True), (False, True)]


def test_instrumentation_preserves_schema_plan_and_udf_equality(plain_spark):
    from pytest_oop.spark.instrumentation import _install_import_hooks, _patches

    def describe_query():
        create_column = lambda: F.udf(parse_int, "long")("id")  # noqa: E731
        with pickle_test_modules_by_value():
            query = plain_spark.range(3).groupBy(create_column()).agg(create_column() + 1)
            plan = re.sub(
                r"(#|plan_id=)\d+", "", query._jdf.queryExecution().executedPlan().toString()
            )
            return query.schema, plan, sorted(query.collect())

    before = describe_query()
    _install_import_hooks()
    try:
        with Harness():
            assert describe_query() == before
    finally:
        _patches.close()


SCALAR_UDF_FACTORIES = {
    "udf": lambda: F.udf(parse_int, "long"),
    "pandas": lambda: F.pandas_udf(parse_series, "long"),
    "arrow": lambda: F.arrow_udf(parse_array, "long"),
}


@pytest.mark.parametrize("kind", ["udf", "pandas", pytest.param("arrow", marks=requires_spark_41)])
def test_ignored_udf_call_returns_null_and_keeps_row(oop, mixed_df, kind):
    query = mixed_df.select(SCALAR_UDF_FACTORIES[kind]()("text"))
    with oop.ignore(max_fraction=0.3) as ignored:
        assert [n for (n,) in query.collect()] == [1, None, 2, 3, None, 4, 5, 6, None, 7]
    assert (ignored.records, ignored.fraction) == ([("x",), ("x",), ("y",)], 0.3)
    with oop.ignore(max_fraction=0.29), pytest.raises(IgnoreLimitExceeded):
        query.collect()


def collect_with_task_retry(df):
    def exit_on_first_attempt(n):
        if n == 9 and pyspark.TaskContext.get().attemptNumber() == 0:
            os._exit(1)
        return n

    return df.select("n", F.udf(exit_on_first_attempt, "long")("id")).collect()


@pytest.mark.parametrize(
    "run_actions",
    [
        lambda df: (df.collect(), df.toPandas()),
        lambda df: (df.collect(), df.take(9), list(df.toLocalIterator())),
        lambda df: (df.cache().count(), df.collect(), df.unpersist()),
        lambda df: df.coalesce(1).collect(),
        lambda df: list(ThreadPoolExecutor(2).map(lambda _: df.collect(), range(2))),
        collect_with_task_retry,
        lambda df: df.union(df).collect(),
        lambda df: df.orderBy("n").collect(),
        lambda df: (df.where("n IS NULL").collect(), df.where("n IS NOT NULL").collect()),
        lambda df: (df.where("id < 3").collect(), df.where("id >= 3").collect(), df.collect()),
    ],
)
@pytest.mark.parametrize("session", [CLASSIC], indirect=True)
def test_each_failing_row_counts_once(oop, mixed_df, run_actions):
    with oop.ignore(max_count=3) as ignored:
        run_actions(mixed_df.withColumn("n", F.udf(parse_int, "long")("text")))
    assert ignored.count == 3
    assert ignored.fraction == pytest.approx(0.3, abs=0.04)  # `id < 3` loses 1 row of 3.


def test_count_that_needs_nondeterministic_udf_is_labelled_upper_bound(oop, mixed_df):
    texts = mixed_df.select(F.udf(str).asNondeterministic()("text").alias("text"))
    parsed = texts.select(F.udf(parse_int, "long")("text"))
    with pytest.raises(IgnoreLimitExceeded, match="upper bound"), oop.ignore(max_count=5):
        parsed.union(parsed).collect()


def test_dataframe_built_before_capture_says_why_it_is_not_ignored(plain_spark):
    from pytest_oop.spark.instrumentation import _install_import_hooks, _patches

    query = plain_spark.range(1).select(F.udf(lambda n: 1 // n)("id"))
    _install_import_hooks()
    try:
        expect_error = pytest.raises(PythonException, match="must be built while capture is on")
        with Harness() as oop, oop.ignore(max_count=1), expect_error:
            query.collect()
    finally:
        _patches.close()


def test_failure_whose_message_varies_counts_once(oop, mixed_df):
    def reject_text(text):
        if not text.isdigit():
            raise ValueError(f"request {os.urandom(8).hex()}")

    query = mixed_df.select(F.udf(reject_text)("text"))
    with oop.ignore(max_count=3) as ignored:
        query.collect(), query.toPandas()
    assert ignored.count == 3


def test_fraction_compounds_over_steps_that_call_one_udf(oop, session):
    parse = F.udf(parse_int, "long")
    texts = session.range(4).selectExpr(
        "if(id = 0, 'x', '1') a", "if(id < 2, 'x', '1') creditUnion"
    )
    with oop.ignore(max_fraction=1) as ignored:
        texts.withColumn("a", parse("a")).withColumn("b", parse("creditUnion")).collect()
    assert (ignored.count, ignored.fraction) == (3, 1 - 0.75 * 0.5)


def test_fraction_compounds_worst_evaluation_of_each_udf(oop, mixed_df):
    parse, invert = F.udf(parse_int, "long"), F.udf(lambda n: 1 // n, "long")
    with oop.ignore(max_fraction=1) as ignored:
        mixed_df.select(parse("text"), parse("id"), invert("id")).collect()
    assert (ignored.count, ignored.fraction) == (4, pytest.approx(1 - 0.7 * 0.9))


def test_fraction_counts_each_closure_and_union_branch_separately(oop, session):
    def create_column_failing_on(n):
        return F.udf(lambda value: 1 // (value - n), "long")("id")

    ids = session.range(4, numPartitions=1)
    with oop.ignore(max_fraction=1) as closures:
        ids.select(*map(create_column_failing_on, range(3))).collect()
    with oop.ignore(max_fraction=1) as branches:
        left = session.range(1).select(create_column_failing_on(0))
        right = session.range(1, 99).select(create_column_failing_on(0))
        left.union(right).collect()
    assert (closures.fraction, branches.fraction) == (1 - 0.75**3, 1)


def test_udf_that_mutates_batch_is_rerun_on_original_batch(oop, mixed_df):
    def scale_ids(ids: pd.Series, texts: pd.Series) -> pd.Series:
        ids *= 100
        return (ids + parse_series(texts)).map(lambda n: [n])

    with oop.ignore(max_count=3):
        rows = mixed_df.select(F.pandas_udf(scale_ids, "array<long>")("id", "text")).collect()
    assert [value for (value,) in rows[:3]] == [[1], None, [202]]
    mutating_query = mixed_df.mapInPandas(
        lambda batches: (parse_frame(b.pop("text").to_frame()) for b in batches), "n long"
    )
    assert type(capture_job_failure(mutating_query.collect).__cause__) is ValueError


def test_udtf_with_static_eval_runs(mixed_df):
    class StaticEvalUdtf:
        @staticmethod
        def eval(text):
            yield (parse_int(text),)

    assert F.udtf(StaticEvalUdtf, returnType="n long")(F.lit("7")).collect() == [(7,)]


@pytest.mark.parametrize("session", [CLASSIC], indirect=True)
def test_valid_rows_are_rerun_as_one_batch_without_precision_loss(oop, mixed_df):
    def subtract_minimum(texts: pd.Series) -> pd.Series:
        return parse_series(texts) - parse_series(texts).min() + 2**60 + 1

    def reject_multiple_rows(texts: pd.Series) -> pd.Series:
        if len(texts) > 1:
            raise ValueError
        return texts

    with oop.ignore(max_fraction=1):
        rows = mixed_df.select(F.pandas_udf(subtract_minimum, "long")("text")).collect()
        assert [n and n - 2**60 for (n,) in rows] == [1, None, 2, 3, None, 1, 2, 3, None, 4]
        invalid_df = mixed_df.where("id = 1")
        assert invalid_df.select(F.pandas_udf(subtract_minimum, "long")("text")).first()[0] is None
        capture_job_failure(
            mixed_df.select(F.pandas_udf(reject_multiple_rows, "string")("text")).collect
        )
        capture_job_failure(mixed_df.select(F.pandas_udf(parse_batches, "long")("text")).collect)


def test_skipped_udf_call_returns_null_and_is_counted(oop, mixed_df):
    parse = handle(parse_int, ValueError, lambda error, text: SKIP if text == "x" else 0)
    rows = mixed_df.select(F.udf(parse, "long")("text")).collect()
    assert [n for (n,) in rows].count(None) == 2
    assert (oop.ignored.count, oop.ignored.fraction) == (2, 0.2)


def test_write_under_ignore_computes_once_and_keeps_old_data_over_limit(oop, mixed_df, tmp_path):
    def log_and_parse(text):
        with open(tmp_path / "calls", "a") as log:
            log.write(".")
        return parse_int(text)

    query = mixed_df.select(F.udf(log_and_parse, "long")("text").alias("n"))
    output_path = str(tmp_path / "out")
    with oop.ignore(max_count=3) as ignored:
        query.write.parquet(output_path)
    assert (ignored.count, len((tmp_path / "calls").read_text())) == (3, 10)
    with oop.ignore(max_fraction=0.1), pytest.raises(IgnoreLimitExceeded):
        query.write.mode("overwrite").parquet(output_path)
    assert mixed_df.sparkSession.read.parquet(output_path).count() == 10
    assert "text=" in str(capture_job_failure(lambda: query.write.parquet(f"{output_path}2")))


def test_ignored_nulls_are_not_reused_after_scope_exit(oop, mixed_df):
    parsed = mixed_df.select(F.udf(parse_int, "long")("text").alias("n"))
    for query in (parsed.groupBy("n").count(), parsed.select("n").cache()):
        with oop.ignore(max_count=3):
            query.collect()
        capture_job_failure(query.collect)
    assert query.storageLevel.useMemory
    derived = query.repartition(2)
    with oop.ignore(max_count=3):
        query.count(), derived.collect()
        with oop.raises(ValueError):
            derived.collect()
        query.count(), derived.collect()
    capture_job_failure(derived.collect)
    query.unpersist()


def test_unsupported_operation_under_ignore_raises_with_its_name(oop, mixed_df):
    session = mixed_df.sparkSession
    with oop.ignore(max_count=1):
        for call, name in (
            (lambda: mixed_df.localCheckpoint(), "localCheckpoint"),
            (lambda: session.readStream.format("rate").load().writeStream.start(), "start"),
            (lambda: session.sql("-- copy\nINSERT OVERWRITE t SELECT * FROM u"), "INSERT in SQL"),
            (lambda: session.sql("INSERT OVERWRITE TABLE t TABLE db.u;"), "INSERT in SQL"),
            (lambda: session.sql("CREATE TABLE t USING json TABLE u"), "CREATE in SQL"),
            (lambda: session.sql("create or replace table t as select 1"), "CREATE in SQL"),
        ):
            with pytest.raises(Unsupported, match=name):
                call()
        assert session.sql("SELECT 'insert into t select' AS `update`").count() == 1


def select_parsed(df):
    return df.select("odd", F.udf(parse_int, "long")("text").alias("n"))


def test_ignored_rows_are_counted_when_action_fails_in_jvm(oop, mixed_df):
    df = select_parsed(mixed_df).cache()
    with oop.ignore(max_fraction=0.1):
        with pytest.raises(Exception, match="no totals"):
            df.agg(F.assert_true(F.sum("n") < 0, "no totals")).collect()
        with pytest.raises(IgnoreLimitExceeded):
            df.collect()
    df.unpersist()


def test_equal_rows_are_counted_separately_in_incrementally_filled_cache(oop, session):
    df = session.range(2, numPartitions=2).select(F.udf(parse_int, "long")(F.lit("x"))).cache()
    with oop.ignore(max_count=2) as ignored:
        df.first(), df.collect()
    df.unpersist()
    assert ignored.count == 2


def test_equal_rows_from_head_and_tail_are_counted_separately(oop, session):
    df = session.range(2, numPartitions=2).select(F.udf(parse_int, "long")(F.lit("x")))
    with oop.ignore(max_count=9) as ignored:
        df.head(1), df.tail(1)
    assert ignored.count >= 2


@pytest.mark.parametrize("session", [CLASSIC], indirect=True)
def test_actions_on_different_columns_count_distinct_failures(oop, session):
    parse = F.udf(parse_int, "long")
    texts = session.createDataFrame([("x", "1"), ("2", "x")], "a string, b string")
    df = texts.select(parse("a").alias("a"), parse("b").alias("b"))
    with oop.ignore(max_count=9) as ignored:
        for column in "aba":
            df.approxQuantile(column, [0.5], 0)
    assert ignored.count == 2


def test_fraction_matches_udf_by_registered_sql_name(oop, session):
    session.udf.register("as_long", parse := F.udf(parse_int, "long"))
    ids = session.range(20, numPartitions=4).selectExpr("id", "if(id = 3, 'x', '1') AS text")
    texts = session.createDataFrame(ids.collect()).coalesce(1).localCheckpoint()
    for query in (
        ids.selectExpr("as_long(text)").coalesce(1),
        texts.select(parse("text"), F.expr("as_long(id)")),
    ):
        with oop.ignore(max_count=1) as ignored:
            query.collect()
        assert ignored.fraction == 0.05


def test_valid_call_of_same_udf_does_not_lower_fraction(oop, mixed_df):
    parse = F.udf(parse_int, "long")
    with oop.ignore(max_fraction=1) as ignored:
        mixed_df.select(parse(F.translate("text", ")", "")), parse("id")).collect()
    assert ignored.fraction == 0.3


def test_fraction_compounds_through_cache(oop, mixed_df):
    cached_df = mixed_df.select("id", F.udf(parse_int, "long")("text")).cache()
    with oop.ignore(max_fraction=1) as ignored:
        cached_df.count()
        cached_df.select(F.udf(lambda n: 1 // n, "long")("id")).collect()
    cached_df.unpersist()
    assert ignored.fraction == pytest.approx(1 - 0.7 * 0.9)


def test_stale_plan_does_not_leave_nulls_in_evicted_cache(oop, mixed_df):
    df = select_parsed(mixed_df).cache()
    left, right = df.selectExpr("n + 1"), df.selectExpr("n + 2")
    left.explain(), right.explain()
    for query in (df, left):
        with oop.ignore(max_count=3):
            query.collect()
    capture_job_failure(right.collect)
    df.unpersist()


def test_local_iterator_is_counted_in_scope_that_created_it(oop, mixed_df):
    with oop.ignore(max_count=3) as ignored:
        rows = select_parsed(mixed_df).toLocalIterator()
    assert (ignored.count, len(list(rows))) == (3, 10)


def test_limit_counts_rows_skipped_in_cache_filled_before_scope(oop, mixed_df):
    skipping_udf = F.udf(handle(parse_int, ValueError, lambda error, text: SKIP), "long")
    df = mixed_df.select(skipping_udf("text")).cache()
    df.count()
    with pytest.raises(IgnoreLimitExceeded), oop.ignore(max_count=0):
        df.collect()
    df.unpersist()


def test_row_that_fails_only_in_single_row_batch_is_kept(oop, session):
    def parse_amounts(texts: pd.Series) -> pd.Series:
        parts = texts.str.split(".", expand=True)
        return parts[0].astype(int) + parts[1].fillna("0").astype(int) / 100

    texts = session.createDataFrame(
        [("7",), ("8",), ("1.50",), ("2.25",), ("9",), ("x.y",)], "text string"
    )
    with oop.ignore(max_count=1):
        rows = texts.coalesce(1).select(F.pandas_udf(parse_amounts, "double")("text")).collect()
    assert rows == [(7,), (8,), (1.5,), (2.25,), (9,), (None,)]


def test_ignored_struct_udf_returns_null(oop, session):
    def parse_to_struct(texts: pd.Series) -> pd.DataFrame:
        return pd.DataFrame({"n": [[int(text)] for text in texts]})

    struct = F.pandas_udf(parse_to_struct, StructType().add("n", ArrayType(LongType())))
    with oop.ignore(max_count=1):
        assert session.range(1).select(struct(F.lit("x"))).first() == (None,)
    texts = session.createDataFrame([(["1", "x", "3"],)], "texts array<string>")
    with oop.ignore(max_count=1):
        rows = texts.select(F.explode("texts").alias("text")).select(struct("text")).collect()
    assert rows == [(([1],),), (None,), (([3],),)]


@pytest.mark.parametrize("session", [CLASSIC], indirect=True)
@pytest.mark.parametrize("should_skip", [False, True])
def test_udf_on_threads_counts_every_failure(oop, session, should_skip):
    def divide(number):
        time.sleep(0.002 if number % 20 == 0 else 0)  # Failures finish out of order.
        return 1 // (number % 10)

    function = handle(divide, ZeroDivisionError, lambda *_: SKIP) if should_skip else divide
    query = session.range(200, numPartitions=1).select(F.udf(function, "long", useArrow=True)("id"))
    setting = "spark.sql.execution.pythonUDF.arrow.concurrency.level"
    session.conf.set(setting, "8")
    try:
        with oop.ignore(max_count=20) as ignored:
            query.collect()
    finally:
        session.conf.unset(setting)
    assert sorted(ignored.records) == [(number,) for number in range(0, 200, 10)]
    assert ignored.fraction == 0.1


@pytest.mark.parametrize("session", [CLASSIC], indirect=True)
def test_pickling_error_traceback_omits_shared_key(oop, session):
    lock = threading.Lock()
    with pytest.raises(pickle.PicklingError) as caught:
        session.sparkContext.range(1).map(lambda _: lock).collect()
    traceback = str(caught.getrepr(funcargs=True, showlocals=True, truncate_args=False))
    assert "shared_key=SharedKey()" in traceback
    assert repr(get_driver_endpoint(session).address.shared_key._value)[2:-1] not in traceback


def test_full_error_message_is_matchable_when_captured(mixed_df):
    def raise_long_error(text):
        raise ValueError("invalid token: expected a number\n" + "because " * 40 + "of the end")

    with pytest.raises(PythonException, match=r"(?s)expected a number.*of the end") as caught:
        mixed_df.select(F.udf(raise_long_error)("text")).collect()
    assert "of the end" in getattr(caught.value, "getMessage", caught.value.__str__)()


@pytest.mark.parametrize("session", [CLASSIC], indirect=True)
class TestClassic:
    @pytest.mark.parametrize("by_name", [False, True])
    def test_cache_filled_before_ignored_failure_is_retained(self, oop, session, mixed_df, by_name):
        keys = session.range(1).select(F.udf(lambda _: os.urandom(8).hex())("id"))
        keys.createOrReplaceTempView("keys")
        session.sql("CACHE TABLE keys") if by_name else keys.cache()
        before = session.table("keys").collect()
        with oop.ignore(max_count=3):
            select_parsed(mixed_df).collect()
        assert session.table("keys").collect() == before
        session.catalog.dropTempView("keys"), keys.unpersist()

    def test_cache_refilled_after_ignored_failure_is_evicted(
        self, oop, session, mixed_df, tmp_path
    ):
        session.sql(f"CREATE TABLE inbox (odd int, text string) USING json LOCATION '{tmp_path}'")
        df = select_parsed(session.table("inbox")).cache()
        df.collect()
        with oop.ignore(max_count=9):
            select_parsed(mixed_df).collect()
            session.createDataFrame([(0, "x")], "odd int, text string").write.insertInto("inbox")
            select_parsed(session.table("inbox")).collect()
        with oop.raises(ValueError):
            select_parsed(session.table("inbox")).collect()
        session.sql("DROP TABLE inbox")

    def test_stages_run_by_rdd_property_are_captured_and_retain_ignored_rows(self, oop, mixed_df):
        with oop.raises(ValueError):
            select_parsed(mixed_df).groupBy("n").count().rdd.collect()
        with oop.ignore(max_count=3) as ignored:
            rows = select_parsed(mixed_df).groupBy("n").count().rdd
            assert len(rows.collect()) == 8
        assert ignored.count == 3
        with pytest.raises(JobFailed, match="when the cached or shuffled data"):
            rows.collect()

    def test_ignored_nulls_retained_by_top_n_or_subquery_fail_strict_action(self, oop, mixed_df):
        maximum = select_parsed(mixed_df).agg(F.max("n"))
        for query in (
            select_parsed(mixed_df).orderBy("n").limit(3),
            mixed_df.select(maximum.scalar()),
        ):
            with oop.ignore(max_count=3):
                (rows := query.rdd).collect()
            capture_job_failure(rows.collect)

    def test_rdd_retains_ignored_rows_from_dataframe_cache(self, oop, mixed_df):
        df, valid_rdd = select_parsed(mixed_df).cache(), mixed_df.rdd.map(len).cache()
        with oop.ignore(max_count=3):
            df.count()
            totals = df.rdd.map(lambda row: (row.n, 1)).reduceByKey(max)
            totals.count(), valid_rdd.count()
        with pytest.raises(JobFailed, match="when the cached or shuffled data"):
            totals.collect()
        assert valid_rdd.sum() == 30
        df.unpersist()

    def test_schema_inference_jobs_are_captured(self, oop, session, mixed_df):
        with oop.raises(ValueError):
            select_parsed(mixed_df).groupBy("odd").pivot("n")
        with oop.raises(ValueError):
            select_parsed(mixed_df).transpose()
        with oop.raises(ValueError):
            session.read.json(session.sparkContext.parallelize(MIXED_TEXTS).map(parse_int).map(str))

    def test_lazy_checkpoint_under_ignore_raises_unsupported(self, oop, mixed_df):
        df = select_parsed(mixed_df).localCheckpoint(eager=False)
        with pytest.raises(Unsupported, match="lazy checkpoint"), oop.ignore(max_count=3):
            df.select("n").collect()


def test_secret_in_session_config_is_masked(oop, spark):
    spark.conf.set("spark.shop.db.password", "".join(["planted", "Conf7"]))
    logins = spark.range(1).select(F.lit(f"ada/{spark.conf.get('spark.shop.db.password')}"))
    try:
        with pickle_test_modules_by_value():
            error = capture_job_failure(logins.select(F.udf(parse_int)(logins[0])).collect)
    finally:
        spark.conf.unset("spark.shop.db.password")

    assert "ada/<redacted>" in str(error)
    assert "plantedConf7" not in str(error)


@pytest.fixture
def logins(session, oop):
    rows = [(text, "".join(["planted", f"Cell{n}"])) for n, text in enumerate(MIXED_TEXTS)]
    return session.createDataFrame(rows, "text string, password string").coalesce(1)


def build_error_manifest(error):
    """Return the redacted manifest that an artifact of `error` would contain."""
    return manifest.build_manifest(error.failures.get_failure_set())


@pytest.mark.parametrize("udf", [F.udf, F.pandas_udf])
def test_secret_column_is_masked_under_any_parameter_name(logins, udf):
    parse = udf(lambda a, b: parse_int(a) if type(a) is str else parse_series(a), LongType())
    error = capture_job_failure(logins.select(parse("text", F.trim("password"))).collect)
    assert "a='x', b='<redacted>'" in str(error)
    assert not re.search(rb"plantedCell\d", pickle.dumps(build_error_manifest(error)))


def parse_first(text, other):
    return parse_int(text)


def sum_first(texts: pd.Series, others: pd.Series) -> int:
    return sum_series(texts)


@pytest.mark.parametrize(
    "create_columns",
    [
        lambda: [F.pandas_udf(sum_first, "long")("text", "password")],
        lambda: [F.udf(parse_first)("text", F.udf(str)("password"))],
        lambda: [F.udf(parse_first)(other=F.col("password"), text=F.col("text"))],
        lambda: [F.udf(parse_first)("text", F.concat(F.lit(":)"), "password"))],
        lambda: [
            *(F.udf(str)(F.lit(n)) for n in range(30)),
            F.udf(parse_first)("text", "password"),
        ],
    ],
)
@pytest.mark.parametrize("session", [CLASSIC], indirect=True)
def test_secret_column_is_masked_in_any_plan_shape(logins, create_columns):
    error = capture_job_failure(logins.select(*create_columns()).collect)
    assert not re.search(rb"plantedCell\d", pickle.dumps(build_error_manifest(error)))


@pytest.mark.parametrize(
    "derive",
    [
        lambda df: df.withColumnRenamed("password", "other"),
        lambda df: df.toDF("text", "c1").toDF("text", "token").selectExpr("text", "token other"),
        lambda df: (
            df.select("text", F.to_json(F.struct(F.col("password").alias("api_key"))).alias("j"))
            .select("text", F.from_json("j", "api_key string").alias("j"))
            .selectExpr("text", "j.api_key AS other")
        ),
    ],
)
def test_column_derived_from_secret_column_is_masked(logins, derive):
    error = capture_job_failure(derive(logins).select(F.udf(parse_first)("text", "other")).collect)
    assert "text='x', other='<redacted>'" in str(error)
    assert not re.search(rb"plantedCell\d", pickle.dumps(build_error_manifest(error)))


def test_secret_column_of_other_udf_does_not_mask_argument(logins):
    texts = logins.select(F.udf(parse_int)(F.concat("text", F.lit("-visible"))), "password")
    error = capture_job_failure(texts.repartition(2).select("*", F.udf(len)("password")).collect)
    assert "text='1-visible'" in str(error)


@requires_spark_41
def test_secret_in_variant_is_masked(oop_sc):
    from pyspark.sql.types import VariantVal

    record = VariantVal.parseJson(
        json.dumps({"password": "planted" + "Cell7", "user": "Love" + "lace"})
    )
    error = capture_job_failure(oop_sc.parallelize([record]).map(int).collect)
    saved = pickle.dumps(build_error_manifest(error))
    assert b"Love" + b"lace" in saved and not re.search(rb"plantedCell\d", saved)


@pytest.mark.parametrize("method", ["mapInPandas", "mapInArrow"])
@pytest.mark.parametrize("session", [CLASSIC], indirect=True)
def test_batch_with_secret_column_is_replayable(logins, method):
    def parse(batches):
        for batch in batches:
            yield [parse_int(str(text)) for text in batch["text"]]

    error = capture_job_failure(getattr(logins, method)(parse, "n long").collect)
    saved = manifest.restore_failures(build_error_manifest(error))
    with pytest.raises(ValueError, match="'x'"), pytest.warns(UserWarning, match="secrets were"):
        saved.groups[0].replay()
