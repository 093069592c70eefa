"""Each public DataFrame call is recorded as a step, without keeping anything else alive."""

import gc
import inspect
import weakref

import pytest
from pyspark.sql import DataFrame, GroupedData
from pyspark.sql import functions as F

from pytest_oop.spark.actions.dataframe_actions import ACTION_METHODS
from pytest_oop.spark.dataframe.udf_calls import list_udf_calls
from pytest_oop.spark.internals.sessions import is_connect
from pytest_oop.spark.query import expressions, methods
from pytest_oop.spark.query.model import Query, format_step_name
from pytest_oop.spark.query.steps import STEP_KEY, FileSource, QueryStepKind, get_step

pytestmark = pytest.mark.usefixtures("oop")

METHODS_WITHOUT_STEP = {
    # These return no DataFrame, or the same one.
    *("asTable", "cache", "colRegex", "createGlobalTempView", "createOrReplaceGlobalTempView"),
    *("createOrReplaceTempView", "createTempView", "exists", "explain", "foreach"),
    *("foreachPartition", "inputFiles", "isLocal", "mergeInto", "metadataColumn", "pandas_api"),
    *("persist", "printSchema", "registerTempTable", "sameSemantics", "scalar", "semanticHash"),
    *("toJSON", "toLocalIterator", "unpersist", "writeTo"),
    # This calls a function of the user's, whose own calls are recorded.
    "transform",
}


def list_public_methods(cls):
    return {name for name, _ in inspect.getmembers(cls, inspect.isfunction) if name[0] != "_"}


def test_every_public_method_is_modelled_or_listed_as_opaque():
    recorded = {*methods.DATAFRAME_RULES, *methods.GROUPING_METHODS}
    opaque = {*methods.OPAQUE_METHODS, *methods.CHECKPOINT_METHODS}
    unlisted = list_public_methods(DataFrame) - recorded - opaque
    assert unlisted - {*ACTION_METHODS} - METHODS_WITHOUT_STEP == set()
    grouped = {*methods.GROUPED_RULES, *methods.OPAQUE_GROUPED_METHODS, "pivot", "cogroup"}
    assert list_public_methods(GroupedData) - grouped == set()


@pytest.fixture
def orders(session):
    return session.range(3).selectExpr("id", "id * 2 AS qty", "'7' AS price", "id % 2 AS shop")


def test_step_has_kind_columns_parents_and_location(orders):
    line = inspect.currentframe().f_lineno + 1
    step = get_step(orders.withColumn("total", orders.qty * F.col("PRICE").cast("int")))
    assert (step.kind, step.parents) == (QueryStepKind.UPDATE_COLUMNS, (get_step(orders),))
    assert step.location[:2] == (__file__, line)
    assert expressions.list_read_columns(step) == ["qty", "price"]
    assert list(expressions.get_produced_columns(step)) == ["total"]


def test_only_the_outermost_call_is_a_step(orders):
    totals = (
        orders.na.drop().join(F.broadcast(orders.select("shop")), "shop").groupBy("shop").sum("qty")
    )
    names = list(map(format_step_name, Query.from_dataframe(totals).steps))
    assert names[2:] == ["dropna()", "select(shop)", "hint()", "join(shop)", "groupBy(shop)"]


def test_udf_calls_have_their_argument_columns(session, orders):
    multiply = F.udf(lambda a, b: a * int(b), "long")
    session.udf.register("Multiply", multiply)
    totals = orders.select(multiply("qty", b=F.trim("price")), F.expr("multiply(id, price)"))
    paths = [
        [expressions.list_column_paths(argument) for argument in call.arguments]
        for call in list_udf_calls(get_step(totals))
    ]
    assert paths == [[[("qty",)], [("price",)]], [[("id",)], [("price",)]]]


def test_reader_calls_are_one_source(session, tmp_path):
    (path := tmp_path / "orders.csv").write_text("1;a\n")
    step = get_step(session.read.option("Sep", ";").schema("n int, t string").csv(str(path)))
    assert step.file_source == FileSource("csv", (str(path),), {"sep": ";"}, "n int, t string")
    assert format_step_name(step) == "read.csv(orders.csv)"


def test_sql_is_split_into_clauses_through_views_and_ctes(session, orders):
    orders.createOrReplaceTempView("orders")
    session.sql("CREATE OR REPLACE TEMP VIEW large AS SELECT * FROM orders WHERE qty > 0")
    totals = session.sql(
        "WITH shops AS (SELECT DISTINCT shop FROM orders)\n"
        "SELECT shop, sum(qty) FROM large\n"
        "JOIN shops USING (shop)\n"
        "GROUP BY shop"
    )
    if not is_connect(session):  # Connect resolves a view's name only when the query runs.
        session.range(1).createOrReplaceTempView("orders")
    steps = Query.from_dataframe(totals).steps
    assert steps[-1].opaque_reason == ""
    lines = {format_step_name(step): step.sql_line for step in steps}
    assert [lines[name] for name in ("WHERE", "DISTINCT", "JOIN shops", "GROUP BY")] == [1, 1, 3, 4]
    assert [step for step in steps if not step.parents] == list(get_step(orders).parents)


def test_call_without_rule_is_opaque_and_says_why(session, orders):
    uncaptured = orders.select("id")
    STEP_KEY.set(uncaptured, None)
    subtotals = session.sql("SELECT shop FROM {orders} GROUP BY ROLLUP (shop)", orders=orders)
    steps = [Query.from_dataframe(df).output for df in (orders.describe(), uncaptured, subtotals)]
    assert {step.kind for step in steps} == {QueryStepKind.OPAQUE}
    for step, reason in zip(steps, ["describe()", "without capture", "ROLLUP"], strict=True):
        assert reason in step.opaque_reason


def test_step_keeps_no_dataframe_or_input_data_alive(session):
    class Rows(list):
        pass

    rows = Rows([(1,)])
    source = session.createDataFrame(rows, "n long")
    other = session.range(1)
    references = list(map(weakref.ref, (rows, source, other)))
    joined = source.crossJoin(other)
    del rows, source, other
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
    assert len(Query.from_dataframe(joined).steps) == 3


def test_subclass_with_another_constructor_is_recorded(session):
    source = session.range(2)

    class DelegatingDataFrame(type(source)):
        def __init__(self, wrapped):
            self.wrapped = wrapped

        def __getattr__(self, name):
            return getattr(self.wrapped, name)

    dataframe = DelegatingDataFrame(source)
    assert dataframe.collect() == [(0,), (1,)]
    assert expressions.list_read_columns(get_step(dataframe.select("id"))) == ["id"]
