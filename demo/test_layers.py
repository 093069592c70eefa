"""The tests that `make demo` runs first where Java is present. `test_revenue` fails on purpose."""

from pathlib import Path

import pytest

layers = pytest.importorskip("oop_samples.layers", reason="needs PySpark")


@pytest.fixture(scope="module")
def files():
    return layers.write_files(Path("oop-artifacts"))


def test_revenue(oop_spark, files):
    revenue = layers.compute_revenue(oop_spark, files.directory)
    assert revenue == files.revenue


def test_revenue_without_the_invalid_orders(oop, oop_spark, files):
    with oop.ignore(max_fraction=0.01, drop_rows=True) as ignored:
        revenue = layers.compute_revenue(oop_spark, files.directory)
    assert revenue == files.revenue
    assert {row.order_id for row in ignored.rows} == files.invalid_orders.keys()
