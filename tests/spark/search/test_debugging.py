"""The report, the debugger and `make-test` for rows on which Spark itself raises."""

from pathlib import Path

import pytest
from pyspark.errors import PySparkException

from oop_engine.driver.manifest import build_manifest
from oop_engine.introspection import Location
from oop_samples import layers
from pytest_oop import Harness
from pytest_oop.spark.internals.jvm import get_java_class
from pytest_oop.spark.search.query_runner import suppress_spark_logs
from pytest_oop.spark.session.java_traces import strip_failure_log_entries
from pytest_oop.testgen.regression_test import generate_regression_test
from pytest_oop.testgen.row_test import is_dataframe_transformation
from tests.spark.conftest import CLASSIC, IS_SAIL
from tests.spark.search.orders import create_orders

PRICING_SOURCE = """
from pyspark.sql import functions as F

FACTOR = 2

def add_unit_price(df):
    return df.withColumn("unit_price", F.col("amount") * FACTOR / F.col("qty"))
"""
TEST_SOURCE = """
import pytest
import pricing

@pytest.fixture
def orders(oop_spark):
    return oop_spark.sql("SELECT id, 1.5D + id AS amount, id % 4 AS qty FROM range(8)")

def test_returned_function(orders):
    pricing.add_unit_price(orders).collect()

def test_running_function(oop_spark, orders):
    scale = 10
    orders.select(orders.amount * scale / orders.qty).collect()
"""


def test_live_prompt_tries_expression_and_artifact_gives_test(project, terminal):
    project.makepyfile(pricing=PRICING_SOURCE, test_it=TEST_SOURCE)
    prompt = terminal("pytest", "--oop-live", "--color=no", "--oop-backend=sail")

    report = prompt.wait_for_prompt()
    assert "2 of 8 rows failed in withColumn(unit_price)\nE       \nE       [1]" in report
    assert "oop_engine" not in report
    assert "def add_unit_price(df):" in prompt.run_command("ll")
    assert prompt.run_command("p row.id, len(rows), FACTOR") == "(0, 2, 2)"
    assert prompt.run_command("p input_df.count(), failing_df.count()") == "(8, 2)"
    output = prompt.run_command("oop try F.col('amount') / F.nullif('qty', F.lit(0))")
    assert "amount=5.5  qty=0   -> None\nNo error on the 2 rows." in output
    output = prompt.run_command("oop try 'id / (id - 4)'")
    assert "It still fails on at least one of the 2 rows" in output.splitlines()[2]
    assert ["zero" in line for line in output.splitlines()] == [False, True, True]
    assert "the expression cannot run" in prompt.run_command("oop try F.col('missing')")
    assert "must be a Column or SQL text" in prompt.run_command("oop try 1")
    for command in ("step", "oop replay", "oop result", "oop reload", "oop diff"):
        assert "no Python function ran" in prompt.run_command(command)
    assert "no job is held" in prompt.run_command("oop skip")

    prompt.run_command("continue")
    assert prompt.run_command("p scale, orders.count()") == "(10, 8)"
    assert "qty=0   -> 14\n" in prompt.run_command("oop try orders.id + scale")
    prompt.run_until_exit()

    artifact = "oop-artifacts/test_it-test_running_function.oop"
    result = project.run_cli(
        "debug", artifact, stdin=b"p scale, row.id\np oop_spark\noop try '1'\nquit\n"
    )
    result.stdout.fnmatch_lines(
        ["*(10, 0)", "*it needs its Spark session*", "*run the test again with --oop-debug"]
    )
    project.run_cli("replay", artifact).stderr.fnmatch_lines(["*no Python function ran*"])
    project.run_cli("make-test", artifact).stdout.fnmatch_lines(["    pytest.fail(*select(*"])


# Sail starts much faster than a second JVM.
test_live_prompt_tries_expression_and_artifact_gives_test.__test__ = IS_SAIL


def test_expression_with_bound_column_is_tried_on_each_range(oop, session):
    orders = create_orders(session)
    with oop.raises(PySparkException, match="zero" if IS_SAIL else "Use `try_divide`") as failed:
        orders.select(orders.id / orders.qty).collect()
    (live_step,) = failed.get_failure_set().live_steps.values()
    rows, schema = [orders.first(), *failed.rows], failed.groups[0].details.schema

    valid, invalid = live_step.try_expression(4 / orders.qty, rows, schema, [range(1), range(1, 2)])

    assert live_step.frame_locals["orders"] is orders
    assert valid == ([4], "") and "by zero" in invalid.error_message


@pytest.mark.skipif(IS_SAIL, reason="Sail has no JVM")
def test_root_log_level_is_restored(spark):
    logger = get_java_class(
        spark.sparkContext, "org.apache.logging.log4j.LogManager"
    ).getRootLogger()
    previous_level = logger.getLevel().name()
    spark.sparkContext.setLogLevel("ERROR")
    try:
        with suppress_spark_logs(spark):
            assert logger.getLevel().name() == "OFF"
        assert logger.getLevel().name() == "ERROR"
    finally:
        spark.sparkContext.setLogLevel(previous_level)


@pytest.mark.parametrize("session", ["sail"] if IS_SAIL else [CLASSIC], indirect=True)
def test_layers_sample_and_its_generated_test_name_invalid_orders(oop, session, tmp_path):
    files = layers.write_files(tmp_path)
    with oop.raises(PySparkException, match="by zero") as failed:
        layers.compute_revenue(session, tmp_path)
    assert {
        row.order_id: (Path(origin.file).name, origin.line)
        for row, origin in zip(failed.rows, failed.origins, strict=True)
    } == files.invalid_orders

    source, warnings = generate_regression_test(build_manifest(failed.get_failure_set()))
    namespace = {}
    exec(source, namespace)
    (run_test,) = (value for name, value in namespace.items() if name.startswith("test_"))
    with Harness(search_timeout=0), pytest.raises(PySparkException, match="by zero"):
        run_test(session)
    assert all(repr(order_id) in source for order_id in files.invalid_orders) and not warnings


@pytest.mark.parametrize(
    ("source", "is_expected"),
    [
        ("def build(df, n=1):\n return df.where('a').select('b')", True),
        ("def build(spark):\n return spark.table('t').select('b')", False),
        ("def build(df, n):\n return df.select('b')", False),
        ("def build(df):\n df.select('b').collect()", False),
        ("def build(path):\n return ORDERS.select('b')", False),
        ("", False),
    ],
)
def test_only_function_of_one_dataframe_is_called_by_generated_test(source, is_expected):
    assert is_dataframe_transformation(source, Location("job.py", 2, "build")) is is_expected


def test_log_of_cancelled_tasks_is_stripped():
    log_text = (
        "before\n26/03/01 10:00:00 WARN TaskSetManager: Lost task 1.0: TaskKilled (Division\n"
        '== DataFrame ==\n"__truediv__" was called from\njob.py:18\n)\n'
        'Traceback (most recent call last):\n  File "/lib/pyspark/daemon.py", line 95, in worker\n'
        "    outfile.flush()\nBrokenPipeError: [Errno 32] Broken pipe\nafter"
    )
    assert strip_failure_log_entries(log_text) == "before\nafter"
