"""When Spark itself raises, the report names the rows, their origins and the user's line."""

import inspect
import pickle

import pytest
from pyspark.errors import AnalysisException, PySparkException
from pyspark.sql import Window
from pyspark.sql import functions as F

from oop_engine.driver import manifest
from pytest_oop import Harness, JobFailed
from tests.job_failures import capture_job_failure
from tests.spark.conftest import CLASSIC, IS_SAIL
from tests.spark.search.orders import create_orders

pytestmark = pytest.mark.usefixtures("oop")
on_jvm = pytest.mark.skipif(IS_SAIL, reason="Sail has no error classes, and raises for fewer rows")
on_delta = pytest.mark.skipif(not IS_SAIL, reason="Spark needs the jars of Delta Lake")
on_classic = pytest.mark.parametrize("session", [] if IS_SAIL else [CLASSIC], indirect=True)


@pytest.fixture
def orders(session):
    return create_orders(session)


def list_failed_ids(job):
    return [row.id for row in capture_job_failure(job).failures.rows]


def parse_price():
    return F.col("price").cast("int")


def test_report_has_row_origin_line_and_error_of_spark(orders):
    line = inspect.currentframe().f_lineno + 1
    derived = orders.withColumn("unit_price", F.col("id") / F.col("qty"))
    error = capture_job_failure(derived.where("id > 0").collect)
    assert isinstance(error, PySparkException)
    assert str(error).startswith("1 of 8 rows failed in withColumn(unit_price)")
    assert f"test_row_search.py:{line} in" in str(error) and "index 5   id=5  qty=0 " in str(error)
    assert error.failures.rows == [tuple(orders.where("id = 5").first())]
    if not IS_SAIL:
        assert error.getCondition() == error.failures.groups[0].error_class == "DIVIDE_BY_ZERO"
        assert "SQLSTATE: 22012" in str(error)


FAILING_EXPRESSIONS = {
    "CAST_INVALID_INPUT": (parse_price, [2, 6]),
    "ARITHMETIC_OVERFLOW": (lambda: F.col("id") + F.lit(2**63 - 7), [7]),
    "CANNOT_PARSE_TIMESTAMP": (lambda: F.to_date("day", "yyyy-MM-dd"), [3]),
    "INVALID_ARRAY_INDEX": (lambda: F.split("day", "-")[2], [3]),
    "DUPLICATED_MAP_KEY": (lambda: F.create_map("qty", F.lit(1), F.lit(0), F.lit(2)), [5]),
    "USER_RAISED_EXCEPTION": (lambda: F.assert_true(F.col("qty") > 0, "no quantity"), [5]),
    "MALFORMED_RECORD_IN_PARSING": (
        lambda: F.from_csv("price", "n int", {"mode": "FAILFAST"}),
        [2, 6],
    ),
    "": (lambda: F.regexp_like("day", F.translate("price", "/", "[")), [2]),
}


@on_classic
@pytest.mark.parametrize("error_class", FAILING_EXPRESSIONS)
def test_each_kind_of_error_names_its_rows(orders, error_class):
    create_column, expected_ids = FAILING_EXPRESSIONS[error_class]
    failures = capture_job_failure(orders.select(create_column()).collect).failures
    assert [row.id for row in failures.rows] == expected_ids
    assert (failures.groups[0].error_class or "").startswith(error_class)


def run_sql(orders, text):
    orders.createOrReplaceTempView("orders")
    return orders.sparkSession.sql(text)


def join_on_price(orders, create_condition):
    numbers = orders.sparkSession.range(9).select(F.col("id").alias("price"))
    return orders.join(numbers, create_condition(numbers))


FAILING_STEPS = {
    "filter": lambda df: df.where(parse_price() > 0),
    "text": lambda df: df.selectExpr("id", "CAST(price AS INT) + 1 AS n"),
    "bound": lambda df: df.where(df.id > 0).select(df.price.cast("int")),
    "join": lambda df: join_on_price(df, lambda numbers: df.price.cast("int") == numbers.price),
    "key": lambda df: df.groupBy(parse_price()).count(),
    "aggregate": lambda df: df.groupBy("qty").agg(F.sum(parse_price())),
    "window": lambda df: df.select(F.sum(parse_price()).over(Window.partitionBy("qty"))),
    "sort": lambda df: df.orderBy(parse_price().desc()),
    "generator": lambda df: df.select(F.explode(F.array(parse_price()))),
    "SQL": lambda df: run_sql(
        df, "WITH c AS (SELECT CAST(price AS INT) AS n FROM orders) SELECT max(n) FROM c"
    ),
}


@pytest.mark.parametrize("step", FAILING_STEPS)
def test_each_kind_of_step_names_its_rows(orders, step):
    failures = capture_job_failure(FAILING_STEPS[step](orders).collect).failures
    assert [
        (row.id, str(origin)) for row, origin in zip(failures.rows, failures.origins, strict=True)
    ] == [
        (2, "index 2"),
        (6, "index 6"),
    ]


@on_classic
def test_implicit_cast_of_join_key_names_its_rows(orders):
    assert list_failed_ids(join_on_price(orders, lambda numbers: "price").collect) == [2, 6]


@on_classic
def test_cached_column_fails_although_query_does_not_select_it(orders):
    cached = orders.withColumn("n", parse_price()).cache()
    try:
        assert list_failed_ids(cached.select("id").count) == [2, 6]
    finally:
        cached.unpersist()


@on_jvm
def test_sql_failure_has_position_in_text(orders):
    query = run_sql(orders, "SELECT id,\n  1 + CAST(price AS INT)\nFROM orders")
    assert "SQL line 2, column 7: CAST(price AS INT)" in str(capture_job_failure(query.collect))


def test_sql_position_is_line_of_each_failing_expression(orders):
    text = "SELECT id,\n  CAST(price AS INT),\n  CAST(day AS DATE)\nFROM orders"
    report = str(capture_job_failure(run_sql(orders, text).collect))
    assert "SQL line 2, column 3: CAST(price" in report and "line 3, column 3: CAST(day" in report


def test_error_in_subquery_names_its_rows_and_no_outer_row(oop, orders):
    query = run_sql(
        orders, "SELECT * FROM range(3) WHERE id IN\n(SELECT qty FROM orders WHERE 1 / qty > 0)"
    )
    with oop.ignore(max_count=9, drop_rows=True):
        error = capture_job_failure(query.collect)
    assert [row.id for row in error.failures.rows] == [5]
    assert "SQL line 2" in str(error) and "the rows fail in a subquery" in str(error)


@on_classic
def test_earlier_step_with_another_error_class_does_not_hide_cause(oop, orders):
    parsed = orders.where("id > 2").withColumn("n", parse_price())
    total = parsed.select("day", (parsed.n / parsed.qty).alias("ratio")).groupBy("day").sum()
    error = capture_job_failure(total.collect)
    assert error.getCondition() == "DIVIDE_BY_ZERO"
    assert sorted(row.id for row in error.failures.rows) == [5, 6]
    with oop.ignore(max_count=2):
        assert dict(total.collect()) == {"31/02/2026": 2, "2026-03-02": 9}


@on_classic
def test_transformer_of_mllib_names_and_drops_its_rows(oop, orders):
    from pyspark.ml.feature import VectorAssembler

    numbers = orders.withColumn("n", F.nullif("qty", F.lit(0)))
    features = VectorAssembler(inputCols=["n"], outputCol="features").transform(numbers)
    error = capture_job_failure(features.collect)
    assert str(error).startswith("1 of 8 rows failed in VectorAssembler.transform()")
    assert "index 5   n=None " in str(error) and "] SparkException: Encountered null" in str(error)
    with oop.ignore(max_count=1, drop_rows=True):
        assert len(features.collect()) == 7


@on_classic
def test_insert_names_rows_that_do_not_fit_table(session, orders, tmp_path):
    session.sql(
        f"CREATE TABLE narrow (id TINYINT, price VARCHAR(2)) USING json LOCATION '{tmp_path}'"
    )
    try:
        long_prices = orders.select("id", "price")
        assert list_failed_ids(lambda: long_prices.write.insertInto("narrow")) == [2]
        large_ids = orders.selectExpr("id * 20 AS id", "'' AS price")
        assert list_failed_ids(lambda: large_ids.write.insertInto("narrow")) == [140]
    finally:
        session.sql("DROP TABLE narrow")


@on_delta
def test_writes_name_row_with_null_for_non_null_column(session, tmp_path):
    session.sql(
        f"CREATE TABLE required (qty INT NOT NULL, id INT) USING delta LOCATION '{tmp_path}'"
    )
    rows = session.createDataFrame([(1, None), (None, 2)], "qty int, id int")
    assert list_failed_ids(lambda: rows.write.insertInto("required")) == [2]
    assert list_failed_ids(lambda: run_sql(rows, "INSERT INTO required SELECT * FROM orders")) == [
        2
    ]


@on_delta
def test_merge_names_source_rows_that_match_one_target_row(session, tmp_path):
    session.range(3).write.format("delta").save(str(tmp_path / "items"))
    session.sql(f"CREATE TABLE merged_items USING delta LOCATION '{tmp_path}/items'")
    updates = session.createDataFrame([(1,), (2,), (9,), (9,), (2,)], "id long")
    text = "MERGE INTO merged_items t USING orders s ON t.id = s.id WHEN MATCHED THEN UPDATE SET *"
    error = capture_job_failure(lambda: run_sql(updates, text))
    assert str(error).startswith("2 rows failed in MERGE")
    assert list(map(str, error.failures.origins)) == ["index 1", "index 4"]


@on_classic
def test_writes_name_their_rows(orders, tmp_path):
    assert list_failed_ids(
        lambda: orders.select(parse_price()).write.json(str(tmp_path / "a"))
    ) == [2, 6]
    text = f"INSERT OVERWRITE DIRECTORY '{tmp_path}/b' USING json SELECT id / qty FROM orders"
    assert list_failed_ids(lambda: run_sql(orders, text)) == [5]


@on_jvm
def test_rows_are_grouped_by_error_class(orders):
    failures = capture_job_failure(orders.select(parse_price() / F.col("qty")).collect).failures
    groups = {group.error_class: [row.id for row in group.rows] for group in failures.groups}
    assert groups == {"CAST_INVALID_INPUT": [2, 6], "DIVIDE_BY_ZERO": [5]}


@on_classic
def test_many_rows_are_counted_and_grouped_without_collecting_all(session):
    texts = session.range(3000).selectExpr("id", "if(id % 2 = 0, 'x', string(id - 1)) AS text")
    failures = capture_job_failure(texts.select(1 / F.col("text").cast("int")).collect).failures
    groups = {group.error_class: group.count for group in failures.groups}
    assert groups == {"CAST_INVALID_INPUT": 1500, "DIVIDE_BY_ZERO": 1}


def test_row_that_query_does_not_evaluate_is_not_named(orders):
    pruned = orders.withColumn("unused", parse_price()).withColumn(
        "ratio", F.col("id") / F.col("qty")
    )
    assert list_failed_ids(pruned.select("ratio").collect) == [5]
    assert list_failed_ids(orders.select(F.when(F.col("id") != 2, parse_price())).collect) == [6]
    assert list_failed_ids(orders.withColumn("n", parse_price()).where("id != 2").collect) == [6]


@on_jvm
def test_filter_that_optimizer_moved_ahead_of_join_is_explained(session, orders):
    valid_ids = session.range(2).select("id")
    error = capture_job_failure(orders.join(valid_ids, "id").where(parse_price() > 0).collect)
    assert [row.id for row in error.failures.rows] == [2, 6]
    assert "Spark moved this condition ahead of join(id)" in str(error)


@on_jvm
def test_overflowing_sum_names_its_group(orders):
    amounts = orders.withColumn("amount", F.when(F.col("qty") == 2, 2**62).otherwise(1))
    error = capture_job_failure(amounts.groupBy("qty").sum("amount").collect)
    assert list(map(str, error.failures.origins)) == ["key qty=2"]


def test_qualified_column_after_self_join_names_its_rows(orders):
    joined = orders.alias("a").join(orders.alias("b"), "id")
    failures = capture_job_failure(joined.select(F.col("a.price").cast("int")).collect).failures
    assert list(map(str, failures.origins)) == ["index 2 + index 2", "index 6 + index 6"]


def test_origin_follows_join_and_stops_at_aggregation(session, orders):
    totals = orders.groupBy("qty").count()
    joined = orders.where("id = 5").join(totals, "qty").select(F.col("count") / F.col("qty"))
    (origin,) = capture_job_failure(joined.collect).failures.origins
    assert str(origin) == "index 5 + key qty=0"


@on_jvm
def test_secret_column_is_masked_in_row_and_in_message_of_spark(session):
    logins = session.range(1).select(F.concat(F.lit("planted"), F.lit("Cell7")).alias("password"))
    renamed = logins.repartition(1).withColumnRenamed("password", "code")
    error = capture_job_failure(renamed.select(F.col("code").cast("int")).collect)
    saved = pickle.dumps(manifest.build_manifest(error.failures.get_failure_set()))
    assert "code='<redacted>'" in str(error) and b"plantedCell7" not in str(error).encode() + saved


@pytest.mark.parametrize("type_name", ["int", "timestamp"])
def test_value_computed_from_secret_is_masked_in_message_of_spark(session, type_name):
    logins = session.createDataFrame([("planted" + "Cell",)], "password string").coalesce(1)
    error = capture_job_failure(logins.select(F.upper("password").cast(type_name)).collect)
    saved = pickle.dumps(manifest.build_manifest(error.failures.get_failure_set()))
    assert error.failures.rows and b"plantedCell".upper() not in str(error).encode() + saved


@on_classic
def test_failed_conversion_to_pandas_does_not_warn_with_secret(session, recwarn):
    logins = session.createDataFrame([("planted" + "Cell",)], "password string").coalesce(1)
    capture_job_failure(logins.select(F.col("password").cast("int")).toPandas)
    assert not [warning for warning in recwarn if "planted" in str(warning.message)]


def test_variables_of_frame_are_withheld_if_query_has_secret_column(session):
    rows = [(text, "planted" + f"Cell{index}") for index, text in enumerate("x1")]
    logins = session.createDataFrame(rows, "text string, password string")
    error = capture_job_failure(logins.select(F.col("text").cast("int")).collect)
    assert rows[1][1].encode() not in pickle.dumps(
        manifest.build_manifest(error.failures.get_failure_set())
    )


@on_classic
def test_search_that_finds_nothing_says_so_and_restores_settings(orders):
    settings = dict(orders.sparkSession.conf.getAll)
    with Harness(search_timeout=1e-9):
        error = capture_job_failure(orders.select(parse_price()).collect)
    assert "no failing row was identified" in str(error) and "stopped after" in str(error)
    assert dict(orders.sparkSession.conf.getAll) == settings


@on_classic
def test_error_is_untouched_without_search_or_when_no_row_can_cause_it(orders, tmp_path):
    with Harness(search_timeout=0), pytest.raises(PySparkException) as disabled:
        orders.select(parse_price()).collect()
    with pytest.raises(AnalysisException) as existing:
        orders.write.json(str(tmp_path))
    assert not isinstance(disabled.value, JobFailed) and not isinstance(existing.value, JobFailed)
