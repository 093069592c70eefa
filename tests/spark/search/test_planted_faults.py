"""Faults are planted in generated queries, and a plain-Python oracle says which rows they hit."""

from collections import Counter
from fractions import Fraction
from typing import NamedTuple

import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from pyspark.sql import functions as F

from pytest_oop import JobFailed
from pytest_oop.spark.session.session_state import is_sail
from tests.spark.query_generator import OPERATIONS, add_values, draw_query, limit_examples

# After any other operation, the optimizer may skip some of the planted rows.
READS_ALL_ROWS = {
    *("select", "select bound", "select star", "selectExpr", "rename", "self-union", "groupBy"),
    *("window", "explode", "distinct", "repartition", "coalesce", "cache", "SQL distinct"),
    *("udf", "pandas_udf", "arrow_udf", "registered udf", "mapInPandas", "applyInPandas"),
}
MERGES_ROWS = {"groupBy", "pivot", "distinct", "SQL group", "SQL distinct"}
UNARY_NAMES = [name for name, operation in OPERATIONS.items() if operation.input_count == 1]


def parse_texts(texts: pd.Series) -> pd.Series:
    return texts.map(lambda text: int(text) if isinstance(text, str) else None).astype("Int64")


PARSERS = {
    "cast": lambda: F.col("t").cast("long"),
    "udf": lambda: F.udf(lambda text: text and int(text), "long")("t"),
    "pandas_udf": lambda: F.pandas_udf(parse_texts, "long")("t"),
}


def plant_fault(dataframe, parser):
    return dataframe.withColumn("v", PARSERS[parser]() + F.col("v"))


PLANTED_LINE = plant_fault.__code__.co_firstlineno + 1


class PlantedQuery(NamedTuple):
    dataframe: object
    input_rows: list
    bad_rows: list
    expected_rows: list
    """The result if each bad cell is null."""


def build_planted_query(session, upstream, parser, later_names):
    dataframe, input_rows = upstream.build_query(session)
    bad_rows = [row for row in input_rows if row.t == "x"]
    assume(bad_rows)
    dataframe = plant_fault(dataframe, parser)
    rows = [
        row._replace(v=add_values(None if row.t in ("x", None) else int(row.t), row.v))
        for row in input_rows
    ]
    for name in later_names:
        dataframe = OPERATIONS[name].apply_to_dataframes(dataframe)
        rows = OPERATIONS[name].apply_to_rows(rows)
    return PlantedQuery(dataframe, input_rows, bad_rows, rows)


def count_values(rows):
    return Counter(tuple(row[:3]) for row in rows)


def clear_caches(session):
    if not is_sail(session):
        session.catalog.clearCache()


UPSTREAM_QUERIES = st.integers(0, 3).flatmap(lambda count: draw_query(count, ("x", "1", "2")))
LATER_NAMES = st.lists(st.sampled_from(UNARY_NAMES), max_size=2)


@pytest.mark.usefixtures("oop")
@limit_examples(3)
@given(upstream=UPSTREAM_QUERIES, later_names=LATER_NAMES)
def test_search_names_planted_rows_with_origins_and_line(session, upstream, later_names):
    query = build_planted_query(session, upstream, "cast", later_names)
    reads_all_rows = READS_ALL_ROWS.issuperset(later_names)
    try:
        query.dataframe.collect()
    except JobFailed as error:
        failures = error.failures
    else:
        assert not reads_all_rows
        return
    finally:
        clear_caches(session)
    assert [group.location.line for group in failures.groups] == [PLANTED_LINE]
    assert count_values(failures.rows) <= count_values(query.bad_rows)
    assert failures.count == len(query.bad_rows) or not reads_all_rows
    names = upstream.list_operation_names()
    if MERGES_ROWS.isdisjoint(names) and all(OPERATIONS[name].has_exact_sources for name in names):
        indices = (
            frozenset(side.index for side in origin.sides or [origin])
            for origin in failures.origins
        )
        assert Counter(indices) <= Counter(
            frozenset(source % 10 for source in row.sources) for row in query.bad_rows
        )


@limit_examples(3)
@given(upstream=UPSTREAM_QUERIES, parser=st.sampled_from([*PARSERS]), later_names=LATER_NAMES)
def test_ignore_gives_result_and_count_of_oracle(oop, session, upstream, parser, later_names):
    query = build_planted_query(session, upstream, parser, later_names)
    try:
        with oop.ignore(max_count=len(query.bad_rows)) as ignored:
            rows = query.dataframe.collect()
    finally:
        clear_caches(session)
    assert count_values(rows) == count_values(query.expected_rows)
    if READS_ALL_ROWS.issuperset(later_names):
        assert ignored.count == len(query.bad_rows)
        assert ignored.fraction == float(Fraction(len(query.bad_rows), len(query.input_rows)))
