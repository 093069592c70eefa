"""SQL text is split into steps that give its rows, or else is opaque and says why."""

import pytest

from pytest_oop.spark.internals.sessions import is_connect
from pytest_oop.spark.query.model import Query, format_step_name
from pytest_oop.spark.query.steps import QueryStepKind, apply_step


@pytest.fixture(autouse=True)
def create_views(oop, session):
    session.range(6).selectExpr("id", "id % 3 AS k").createOrReplaceTempView("items")
    session.range(1).createOrReplaceTempView("base")


def collect_from_steps(dataframe):
    """Return the rows that result from applying every step again, starting at the sources."""
    outputs = {}
    for step in Query.from_dataframe(dataframe).steps:
        parents = [outputs[parent] for parent in step.parents]
        outputs[step] = apply_step(step, parents) if step.calls else step.dataframe
    return outputs[step].collect()


def test_ordinal_after_distinct_aggregation_sorts_by_selected_column(session):
    first = session.sql("SELECT DISTINCT k, -sum(id) AS n FROM items GROUP BY k ORDER BY 1 LIMIT 1")
    assert Query.from_dataframe(first).output.opaque_reason == ""
    assert collect_from_steps(first) == [(0, -3)]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("WITH base AS (SELECT 5) SELECT * FROM items WHERE id IN (SELECT * FROM base)", "CTE"),
        ("SELECT rank() OVER (ORDER BY k) FROM items GROUP BY k HAVING k > 0", "after HAVING"),
        ("SELECT 'O''Hara'", "doubled quote"),
        ("SHOW TABLES", "not a query"),
    ],
)
def test_sql_whose_clauses_would_give_other_rows_is_opaque(session, caplog, text, reason):
    assert reason in Query.from_dataframe(session.sql(text)).output.opaque_reason
    assert [record for record in caplog.records if record.name == "sqlglot"] == []


def test_table_function_is_source_with_its_name(session):
    steps = Query.from_dataframe(session.sql("SELECT * FROM range(2), explode(array(1))")).steps
    assert {format_step_name(step): step.kind for step in steps if not step.parents} == {
        "range()": QueryStepKind.LOCAL_SOURCE,
        "explode()": QueryStepKind.OPAQUE,
    }


def test_steps_give_rows_of_dataframe_after_view_is_replaced(session):
    session.sql("CREATE OR REPLACE TEMP VIEW derived AS SELECT * FROM base")
    dataframes = [
        session.table("base"),
        session.sql("SELECT * FROM base"),
        session.sql("SELECT id FROM items WHERE id IN (SELECT id FROM base) ORDER BY id"),
    ]
    session.range(2).createOrReplaceTempView("base" if is_connect(session) else "`base`")
    dataframes += [session.table("base"), session.sql("SELECT * FROM derived")]
    for dataframe in dataframes:
        assert collect_from_steps(dataframe) == dataframe.collect()
