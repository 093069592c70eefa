"""A UDF's failed calls get their input rows, and `drop_rows` removes exactly those."""

import pandas as pd
import pyarrow as pa
import pytest
from pyspark.sql import functions as F

from oop_engine.driver.manifest import build_manifest, restore_failures
from pytest_oop import SKIP, Failures, Harness, IgnoreLimitExceeded, OopError, Unsupported, handle
from tests.job_failures import capture_job_failure, get_innermost_frame
from tests.spark.conftest import CLASSIC, IS_SAIL
from tests.spark.search.orders import create_orders

skip_connect = pytest.mark.parametrize("session", ["sail"] if IS_SAIL else [CLASSIC], indirect=True)


@pytest.fixture
def orders(session, oop):
    return create_orders(session)


def parse_int(text):
    return None if text == "8" else int(text)


def parse_series(texts: pd.Series) -> pd.Series:
    return texts.map(int)


def parse_price():
    return F.udf(parse_int, "long")("price")


def list_ids(failures):
    return [row and row.id for row in failures.rows]


def test_report_has_every_failing_row_with_origin_and_applying_line(orders):
    error = capture_job_failure(orders.withColumn("n", parse_price()).collect)
    assert str(error).startswith("2 of 8 rows failed in udf(parse_int)")
    assert 'error = capture_job_failure(orders.withColumn("n"' in str(error)
    assert "index 2   price='n/a'   id=2" in str(error)
    assert get_innermost_frame(error.__cause__).f_locals["text"] == "n/a"
    saved_failures = restore_failures(build_manifest(error.failures.get_failure_set()))
    for failures in (error.failures, saved_failures):
        assert (failures.records, list_ids(failures)) == ([("n/a",), ("",)], [2, 6])
        assert [origin.index for origin in failures.origins] == [2, 6]
        with pytest.raises(ValueError, match="n/a"):
            failures.groups[0].replay()
    assert [row.id for row in saved_failures.to_spark(orders.sparkSession).collect()] == [2, 6]


@skip_connect
def test_first_failure_and_nondeterministic_udf_are_not_searched_further(orders):
    with Harness(first_failure=True):
        first_only = capture_job_failure(orders.select(parse_price()).collect).failures
    random_udf = F.udf(parse_int, "long").asNondeterministic()
    for failures in (
        first_only,
        capture_job_failure(orders.select(random_udf("price")).collect).failures,
    ):
        assert (list_ids(failures), failures.at_least) == ([2], True)


@skip_connect
def test_row_with_equal_arguments_is_named_only_if_it_failed(orders):
    parsed = orders.withColumn("n", F.udf(lambda qty: 1 // (qty - 2), "long")("qty"))
    assert list_ids(capture_job_failure(parsed.collect).failures) == [1, 3, 7]
    # The filter runs first, so only two of the three rows with these arguments fail.
    failures = capture_job_failure(parsed.where("id > 1").collect).failures
    assert (failures.records, failures.rows) == ([(2,), (2,)], [None, None])


@skip_connect
def test_row_that_fails_in_two_calls_counts_once_and_shows_computed_argument(orders):
    parse = F.udf(parse_int, "long")
    error = capture_job_failure(orders.select(parse(F.upper("price")), parse("price")).collect)
    assert (list_ids(error.failures), error.failures.at_least) == ([2, 6], False)
    assert "called with text='N/A'" in str(error)


def test_search_does_not_repeat_foreach(orders, tmp_path):
    log_path = tmp_path / "calls"

    def log_row(row):
        with open(log_path, "a") as log:
            log.write(f"{row.id},")

    capture_job_failure(lambda: orders.withColumn("n", parse_price()).foreach(log_row))
    assert not log_path.exists()


@skip_connect
def test_search_leaves_no_null_in_cache(orders):
    parsed = orders.withColumn("n", parse_price()).cache()
    assert [capture_job_failure(parsed.collect).failures.count for _ in range(2)] == [2, 2]
    parsed.unpersist()


@skip_connect
def test_unread_column_derived_from_secret_is_redacted(session, oop):
    users = session.createDataFrame(pa.table({"age": ["x"], "password": ["hunter" + "2222"]}))
    renamed = users.select("age", F.upper("password").alias("note"))
    error = capture_job_failure(renamed.select(F.udf(parse_int, "long")("age")).collect)
    assert "note=" in str(error) and "HUNTER" not in str(error)
    assert error.failures.rows == [("x", "HUNTER2222")]


@skip_connect
def test_ignored_rows_of_two_steps_keep_their_own_columns(oop, orders):
    parse = F.udf(lambda text: int(text[:4].replace("n/a", "0")), "long")
    parsed = orders.select("id", "day", parse("price").alias("n")).select("n", parse("day"))
    with oop.ignore(max_count=2) as ignored:
        assert len(parsed.collect()) == 8
    assert sorted((row.id, len(row)) for row in ignored.rows) == [(3, 3), (6, 4)]


def test_drop_rows_keeps_returned_null_and_hides_row_from_next_udf(oop, orders):
    parsed = orders.withColumn("n", parse_price())
    ratio = F.udf(lambda price, qty: int(price) // qty, "long")("price", "qty")
    with oop.ignore(max_count=3, drop_rows=True) as ignored:
        rows = parsed.withColumn("ratio", ratio).collect()
    assert [(row.id, row.n) for row in rows] == [(0, 1), (1, 2), (3, 4), (4, 5), (7, None)]
    assert (sorted(list_ids(ignored)), ignored.fraction) == ([2, 5, 6], 3 / 8)


@skip_connect
@pytest.mark.parametrize(
    "create_udf",
    [
        lambda: F.pandas_udf(parse_series, "long"),
        lambda: F.udf(handle(int, ValueError, lambda *_: SKIP), "long"),
    ],
    ids=["pandas", "skip"],
)
def test_drop_rows_applies_to_vectorized_and_skipped_calls(oop, orders, create_udf):
    with oop.ignore(max_fraction=0.25, drop_rows=True) as ignored:
        assert len(orders.select(create_udf()("price")).collect()) == 6
    assert list_ids(ignored) == [2, 6]


@skip_connect
def test_null_that_pandas_converts_to_nan_matches_its_row(oop, session):
    rows = session.createDataFrame(pa.table({"id": [0, 1, 2], "x": [1.5, None, float("nan")]}))
    with oop.ignore(max_count=2) as ignored:
        rows.select(F.pandas_udf(parse_series, "long")("x")).collect()
    assert list_ids(ignored) == [1, 2]


@skip_connect
@pytest.mark.skipif(IS_SAIL, reason="Sail reads doubled quotes by default")
def test_report_names_missing_reader_option(oop, session, tmp_path):
    (tmp_path / "films.csv").write_text('title,year\n"Say ""a, b"" now",1999\n')
    films = session.read.csv(str(tmp_path / "films.csv"), header=True)
    text = str(capture_job_failure(films.select(F.udf(parse_int, "long")("year")).collect))
    assert "films.csv:2" in text and "escape=" in text


@skip_connect
def test_drop_rows_keeps_old_data_over_limit(oop, session, orders, tmp_path):
    writer = orders.withColumn("n", parse_price()).write.mode("overwrite")
    with oop.ignore(max_count=2, drop_rows=True):
        writer.parquet(str(tmp_path / "out"))
    with oop.ignore(max_count=1, drop_rows=True), pytest.raises(IgnoreLimitExceeded):
        writer.parquet(str(tmp_path / "out"))
    assert session.read.parquet(str(tmp_path / "out")).count() == 6


@skip_connect
def test_drop_rows_refuses_nondeterministic_udf(oop, orders):
    parsed = orders.select(F.udf(parse_int, "long").asNondeterministic()("price"))
    pattern = r"udf\(parse_int\) failed, because .* non-deterministic"
    with oop.ignore(max_count=9, drop_rows=True), pytest.raises(Unsupported, match=pattern):
        parsed.collect()


@skip_connect
def test_to_spark_merges_schemas_of_udf_and_expression(oop, session, orders):
    parsed = orders.withColumn("price", parse_price())
    with oop.ignore(max_count=3, drop_rows=True) as ignored:
        assert len(parsed.select(F.expr("price / qty")).collect()) == 5
    rejected = ignored.to_spark()
    assert rejected.columns == [
        "id",
        "price",
        "qty",
        "day",
        "price_2",
        "_error",
        "_step",
        "_origin",
    ]
    first, _, last = rejected.collect()
    assert (first.price, first.price_2, last.price, last.price_2) == ("n/a", None, None, 6)
    assert first["_error"].startswith("ValueError: invalid literal")
    assert first[-2:] == ("udf(parse_int) in withColumn(price)", "index 2")
    assert Failures().to_spark(session).columns == ["_error", "_step", "_origin"]


@skip_connect
def test_to_spark_omits_no_failure(oop, session, orders):
    with Harness(search_timeout=0) as harness, harness.ignore(max_count=2) as ignored:
        orders.select(parse_price()).collect()
    assert [row["_record"] for row in ignored.to_spark().collect()] == ["text='n/a'", "text=''"]
    truncated = restore_failures(build_manifest(ignored.get_failure_set(), max_records=1))
    with pytest.raises(OopError, match="only 1 of 2"):
        truncated.to_spark()
