"""`ignore` covers the errors that Spark itself raises."""

import pytest
from pyspark.sql import functions as F

from pytest_oop import IgnoreLimitExceeded
from tests.job_failures import capture_job_failure
from tests.spark.search.orders import create_orders


@pytest.fixture
def orders(session, oop):
    return create_orders(session)


def parse_price():
    return F.col("price").cast("int")


def test_failing_cell_is_null_and_counts_once_over_queries(oop, orders):
    parsed = orders.withColumn("n", parse_price())
    with oop.ignore(max_fraction=0.25) as ignored:
        assert [row.n for row in parsed.collect()] == [1, 2, None, 4, 5, 6, None, 8]
        assert parsed.where(parsed.n.isNull()).count() == 2
    assert ([row.id for row in ignored.rows], ignored.fraction) == ([2, 6], 0.25)
    capture_job_failure(parsed.collect)
    with oop.ignore(max_count=1), pytest.raises(IgnoreLimitExceeded, match="2 rows"):
        parsed.collect()


def test_rows_are_dropped_at_each_failing_step_and_fraction_compounds(oop, orders):
    parsed = orders.selectExpr("id", "qty", "CAST(price AS INT) AS n")
    totals = parsed.agg(F.sum(parsed.n / parsed.qty), F.count("*"))
    with oop.ignore(max_count=3, drop_rows=True) as ignored:
        assert totals.collect() == [(1 + 1 + 2 + 5 + 4, 5)]
    assert (ignored.count, ignored.fraction) == (3, 3 / 8)


def test_filter_drops_row_whose_condition_fails(oop, orders):
    with oop.ignore(max_count=2):
        assert orders.where(parse_price() > 4).count() == 3


def test_report_says_why_ignore_did_not_apply(oop, orders):
    with oop.ignore(max_count=9):
        error = capture_job_failure(orders.agg(F.sum(parse_price())).collect)
    assert str(error).count("not ignored") == 1 and "drop_rows=True" in str(error)
    with oop.ignore(max_count=9, errors=KeyError):
        assert "its errors argument" in str(
            capture_job_failure(orders.select(parse_price()).collect)
        )


def test_write_keeps_its_settings_and_old_data_over_limit(oop, session, orders, tmp_path):
    def write_orders():
        writer = orders.withColumn("n", parse_price()).write.mode("overwrite")
        writer.partitionBy("qty").parquet(str(tmp_path / "out"))

    with oop.ignore(max_count=2, drop_rows=True):
        write_orders()
    with oop.ignore(max_count=1), pytest.raises(IgnoreLimitExceeded):
        write_orders()
    assert session.read.parquet(str(tmp_path / "out")).count() == 6
    assert (tmp_path / "out" / "qty=0").is_dir()


def test_udf_that_optimizer_copies_counts_its_row_once(oop, orders, tmp_path):
    inverted = orders.withColumn("n", F.udf(lambda qty: 1 // qty, "long")("qty"))
    with oop.ignore(max_count=1) as ignored:
        inverted.where("n IS NOT NULL").write.parquet(str(tmp_path / "output"))
        inverted.where("n IS NULL").write.parquet(str(tmp_path / "dead_letters"))
    assert (ignored.count, ignored.fraction) == (1, 1 / 8)


def test_losses_of_udf_and_expression_compound(oop, orders):
    inverted = orders.withColumn("n", parse_price()).select("n", F.udf(lambda q: 1 // q)("qty"))
    with oop.ignore(max_count=3) as ignored:
        assert len(inverted.collect()) == 8
    assert (ignored.count, ignored.fraction) == (3, 1 - 6 / 8 * 7 / 8)
