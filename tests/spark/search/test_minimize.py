"""`oop.minimize` on DataFrames for which Spark itself raises."""

import pytest
from pyspark.errors import PySparkException
from pyspark.sql import functions as F

from pytest_oop import JobFailed
from tests.spark.conftest import CLASSIC, IS_SAIL
from tests.spark.search.orders import create_orders

on_one_backend = pytest.mark.parametrize(
    "session", ["sail"] if IS_SAIL else [CLASSIC], indirect=True
)


@pytest.fixture
def daily_orders(session, tmp_path):
    (tmp_path / "day_2026-03-01.csv").write_text("O1,1\nO2,2\n")
    (tmp_path / "day_2026-03-02.csv").write_text("O3,x\nO4,4\n")
    return session.read.csv(str(tmp_path), "id string, qty string")


def test_minimize_keeps_file_name_and_metadata(oop, daily_orders):
    def parse_orders(orders):
        days = [
            F.regexp_extract(file_name, r"day_([\d-]+)", 1).cast("date")
            for file_name in (F.input_file_name(), F.col("_metadata.file_name"))
        ]
        days = [] if IS_SAIL else days  # Sail implements neither.
        return orders.where(F.col("qty").cast("int") % 2 == 0).select("id", *days)

    assert oop.minimize(parse_orders, daily_orders).collect() == [("O3", "x")]


@on_one_backend
def test_trial_runs_do_not_search(oop, session):
    errors = []

    def has_invalid_price(orders):
        try:
            orders.selectExpr("int(price)").collect()
        except PySparkException as error:
            errors.append(error)
            return True
        return False

    minimal_orders = oop.minimize(has_invalid_price, create_orders(session).limit(3), bool)
    assert [row.id for row in minimal_orders.collect()] == [2]
    assert not any(isinstance(error, JobFailed) for error in errors)


@on_one_backend
def test_minimize_runs_pipeline_three_times_if_search_finds_row(oop, session):
    inputs = []

    def divide_then_cast(orders):
        inputs.append(orders)
        orders.select(F.col("id") / F.col("qty")).collect()
        orders.select(F.col("price").cast("int")).collect()

    assert [row.id for row in oop.minimize(divide_then_cast, create_orders(session)).collect()] == [
        5
    ]
    assert len(inputs) == 3  # On all rows, on the row that was found, and on none.
