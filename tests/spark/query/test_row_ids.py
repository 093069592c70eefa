"""A query that is rebuilt with row ids gives the original's rows, and their true source rows."""

from collections import Counter

import pytest
from hypothesis import given, reject
from hypothesis import strategies as st
from pyspark.errors import PySparkException
from pyspark.sql import functions as F

from pytest_oop.spark.query.model import Query
from pytest_oop.spark.query.rebuilder import CannotRebuild, replace_steps
from pytest_oop.spark.query.row_ids import RowIdQuery
from pytest_oop.spark.query.steps import get_step
from pytest_oop.spark.session.session_state import is_sail
from tests.spark.conftest import IS_SAIL
from tests.spark.query_generator import (
    IS_LONG_RUN,
    OPERATIONS,
    create_single_step_query,
    create_source,
    draw_query,
    limit_examples,
)

pytestmark = pytest.mark.usefixtures("oop")


def assert_rebuilt_query_matches_oracle(session, generated):
    dataframe, expected_rows = generated.build_query(session)
    rebuilt = RowIdQuery(
        get_step(dataframe), lambda source, name: source.dataframe.withColumn(name, F.col("v"))
    )
    try:
        rows = rebuilt.output.collect()
    except PySparkException:
        with pytest.raises(PySparkException):  # Sail cannot plan some nested unions.
            dataframe.collect()
        reject()
    assert Counter(row[:3] for row in rows) == Counter(row[:3] for row in expected_rows)
    names = generated.list_operation_names()
    if all(OPERATIONS[name].has_exact_sources for name in names):
        assert Counter(
            (*row[:3], frozenset(int(row_id.partition(":")[2]) for row_id in row[3]))
            for row in rows
        ) == Counter(expected_rows)
    if "cache" in names and not is_sail(session):
        session.catalog.clearCache()
    return rebuilt


# Sail is fast enough for all of them. The JVM differs in how it resolves columns.
JVM_OPERATIONS = ("bound left join", "self-join", "pivot", "SQL group", "registered udf")


@pytest.mark.parametrize("name", OPERATIONS if IS_SAIL or IS_LONG_RUN else JVM_OPERATIONS)
def test_each_operation_carries_row_ids(session, name):
    assert_rebuilt_query_matches_oracle(session, create_single_step_query(name))


@limit_examples(20 if IS_SAIL else 2)
@given(generated=st.integers(2, 5).flatmap(draw_query))
def test_generated_query_carries_row_ids(session, generated):
    assert_rebuilt_query_matches_oracle(session, generated).check_result()


def test_rebuilt_query_with_other_result_is_rejected(session):
    random_text = F.udf(lambda: __import__("os").urandom(8).hex()).asNondeterministic()
    rebuilt = RowIdQuery(get_step(session.range(2).select(random_text())))
    with pytest.raises(CannotRebuild, match="rows differ"):
        rebuilt.check_result()


def test_star_inside_expression_is_rejected_by_name(session):
    with pytest.raises(CannotRebuild, match=r"select\(row\) at .*test_row_ids.py:\d+: a \*"):
        RowIdQuery(get_step(session.range(2).select(F.struct("*").alias("row"))))


def test_step_with_bound_column_is_applied_to_replaced_parent(session):
    source = create_source(session, [(0, 1, "a")])
    query = Query.from_dataframe(source.where(source.v > 1).select(source.t))
    replacement = create_source(session, [(0, 1, "b"), (0, 2, "c")])
    assert replace_steps(query, {get_step(source): replacement}).collect() == [("c",)]
