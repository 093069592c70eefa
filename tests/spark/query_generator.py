"""Draws DataFrame queries, each with a plain-Python oracle of its rows and their source rows.

Every operation takes and returns tables with the columns of `SCHEMA`, so any two can be composed.
"""

import itertools
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pandas as pd
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from pyspark import cloudpickle
from pyspark.sql import Window
from pyspark.sql import functions as F

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # Executors cannot import the tests.

SCHEMA = "k long, v long, t string"
VIEW_NAMES = (f"generated_{number}" for number in itertools.count())
IS_LONG_RUN = "OOP_QUERY_COUNT" in os.environ


def limit_examples(count):
    """Return seeded settings. `OOP_QUERY_COUNT` replaces `count` for a long run."""
    return settings(
        max_examples=int(os.environ.get("OOP_QUERY_COUNT", count)),
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.explicit, Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


class OracleRow(NamedTuple):
    k: int | None
    v: int | None
    t: str | None
    sources: frozenset[int]
    """The `v` of each source row, which is unique. Its last digit is the row's index."""


class Operation(NamedTuple):
    apply_to_dataframes: Callable
    apply_to_rows: Callable
    input_count: int = 1
    has_exact_sources: bool = True
    """False if Spark may choose among equal rows, or a Python function hides the sources."""


def add_values(left, right):
    return None if left is None or right is None else left + right


def sum_values(rows):
    values = [row.v for row in rows if row.v is not None]
    return sum(values) if values else None


def merge_sources(rows):
    return frozenset().union(*(row.sources for row in rows))


def group_rows(rows, get_key):
    groups = defaultdict(list)
    for row in rows:
        groups[get_key(row)].append(row)
    return groups


def increment_rows(rows):
    return [row._replace(v=add_values(row.v, 1)) for row in rows]


def filter_rows(rows):
    return [row for row in rows if row.k is not None and row.k != 1]


def join_rows(how, left, right):
    def list_matches(row, others):
        return [other for other in others if row.k is not None and row.k == other.k]

    if how in ("semi", "anti"):
        return [row for row in left if bool(list_matches(row, right)) == (how == "semi")]
    joined = [
        OracleRow(a.k, add_values(a.v, b.v), a.t, a.sources | b.sources)
        for a in left
        for b in (right if how == "cross" else list_matches(a, right))
    ]
    if how in ("left", "full"):
        joined += [row._replace(v=None) for row in left if not list_matches(row, right)]
    if how in ("right", "full"):
        joined += [row._replace(v=None, t=None) for row in right if not list_matches(row, left)]
    return joined


def join_by_name(how, left, right):
    joined = left.join(right.select("k", F.col("v").alias("w")), "k", how)
    return joined if how in ("semi", "anti") else joined.selectExpr("k", "v + w AS v", "t")


def join_by_bound_columns(how, left, right):
    joined = left.crossJoin(right) if how == "cross" else left.join(right, left.k == right.k, how)
    return joined.select(left.k, (left.v + right.v).alias("v"), left.t)


def join_with_itself(df):
    joined = df.alias("a").join(df.alias("b"), F.col("a.k") == F.col("b.k"))
    return joined.select("a.k", (F.col("a.v") + F.col("b.v")).alias("v"), "a.t")


def aggregate_rows(rows):
    return [
        OracleRow(k, sum_values(group), max_text(group), merge_sources(group))
        for k, group in group_rows(rows, lambda row: row.k).items()
    ]


def max_text(rows):
    return max((row.t for row in rows if row.t is not None), default=None)


def pivot_by_text(df):
    totals = df.groupBy("k").pivot("t", ["1", "2"]).sum("v")
    return totals.select("k", F.col("1").alias("v"), F.lit("2").alias("t"))


def pivot_rows(rows):
    return [
        OracleRow(k, sum_values([row for row in group if row.t == "1"]), "2", merge_sources(group))
        for k, group in group_rows(rows, lambda row: row.k).items()
    ]


def sum_over_window(rows):
    groups = group_rows(rows, lambda row: row.k)
    return [row._replace(v=sum_values(groups[row.k])) for row in rows]


def deduplicate_rows(rows):
    groups = group_rows(rows, lambda row: row[:3])
    return [OracleRow(*values, merge_sources(group)) for values, group in groups.items()]


def take_first_rows(rows):
    return sorted(rows, key=lambda row: [(value is not None, value) for value in row[:3]])[:3]


def subtract_rows(left, right):
    remaining = Counter(row[:3] for row in left) - Counter(row[:3] for row in right)
    return [OracleRow(*values, frozenset()) for values in remaining.elements()]


def run_sql(text, *dataframes):
    names = [next(VIEW_NAMES) for _ in dataframes]
    for name, dataframe in zip(names, dataframes, strict=True):
        dataframe.createOrReplaceTempView(name)
    return dataframes[0].sparkSession.sql(text.format(*names))


def increment_value(value):
    return add_values(value, 1)


def increment_series(values: pd.Series) -> pd.Series:
    return values + 1


def increment_array(values):
    import pyarrow.compute

    return pyarrow.compute.add(values, 1)


def increment_frame(frame):
    return frame.assign(v=frame.v + 1)


def increment_with_registered_udf(df):
    df.sparkSession.udf.register("increment", increment_value, "long")
    return run_sql("SELECT k, increment(v) AS v, t FROM {}", df)


def create_increment(create_column):
    return Operation(lambda df: df.withColumn("v", create_column()), increment_rows)


OPERATIONS = {
    "select": Operation(
        lambda df: df.select("k", (F.col("v") + 1).alias("v"), "t"), increment_rows
    ),
    "select bound": Operation(
        lambda df: df.select(df.k, (df.v + 1).alias("v"), df.t), increment_rows
    ),
    "select star": Operation(lambda df: df.select("*", F.lit(1).alias("one")).drop("one"), list),
    "selectExpr": Operation(lambda df: df.selectExpr("k", "v + 1 AS v", "t"), increment_rows),
    "rename": Operation(lambda df: df.withColumnRenamed("v", "w").toDF("k", "v", "t"), list),
    "filter": Operation(lambda df: df.where(df.k != 1), filter_rows),
    "filter text": Operation(lambda df: df.filter("k <> 1"), filter_rows),
    "dropna": Operation(lambda df: df.dropna(), lambda rows: [r for r in rows if None not in r]),
    **{
        f"{how} join": Operation(partial(join_by_name, how), partial(join_rows, how), 2)
        for how in ("inner", "left", "right", "full", "semi", "anti")
    },
    **{
        f"bound {how} join": Operation(
            partial(join_by_bound_columns, how), partial(join_rows, how), 2
        )
        for how in ("inner", "left", "cross")
    },
    "self-join": Operation(join_with_itself, lambda rows: join_rows("inner", rows, rows)),
    "union": Operation(lambda a, b: a.union(b), list.__add__, 2),
    "unionByName": Operation(lambda a, b: a.unionByName(b.select("t", "v", "k")), list.__add__, 2),
    "self-union": Operation(lambda df: df.union(df), lambda rows: rows * 2),
    "exceptAll": Operation(lambda a, b: a.exceptAll(b), subtract_rows, 2, False),
    "groupBy": Operation(
        lambda df: df.groupBy("k").agg(F.sum("v").alias("v"), F.max("t").alias("t")), aggregate_rows
    ),
    "pivot": Operation(pivot_by_text, pivot_rows),
    "window": Operation(
        lambda df: df.withColumn("v", F.sum("v").over(Window.partitionBy("k"))), sum_over_window
    ),
    "explode": Operation(
        lambda df: df.withColumn("v", F.explode(F.array("v", F.col("v") + 1))),
        lambda rows: rows + increment_rows(rows),
    ),
    "distinct": Operation(lambda df: df.distinct(), deduplicate_rows),
    "limit": Operation(lambda df: df.orderBy("k", "v", "t").limit(3), take_first_rows, 1, False),
    "repartition": Operation(lambda df: df.repartition(2), list),
    "coalesce": Operation(lambda df: df.coalesce(1), list),
    "cache": Operation(lambda df: df.cache(), list),
    "SQL CTE": Operation(
        partial(
            run_sql, "WITH c AS (SELECT * FROM {} WHERE k <> 1) SELECT k, v + 1 AS v, t FROM c"
        ),
        lambda rows: increment_rows(filter_rows(rows)),
    ),
    "SQL join": Operation(
        partial(run_sql, "SELECT a.k, a.v + b.v AS v, a.t FROM {} a LEFT JOIN {} b ON a.k = b.k"),
        partial(join_rows, "left"),
        2,
    ),
    "SQL group": Operation(
        partial(run_sql, "SELECT k, sum(v) AS v, max(t) AS t FROM {} GROUP BY 1 HAVING k <> 1"),
        lambda rows: filter_rows(aggregate_rows(rows)),
    ),
    "SQL distinct": Operation(
        partial(run_sql, "SELECT DISTINCT * FROM (SELECT * FROM {}) d ORDER BY v"), deduplicate_rows
    ),
    "udf": create_increment(lambda: F.udf(increment_value, "long")("v")),
    "pandas_udf": create_increment(lambda: F.pandas_udf(increment_series, "long")("v")),
    "arrow_udf": create_increment(lambda: F.arrow_udf(increment_array, "long")("v")),
    "registered udf": Operation(increment_with_registered_udf, increment_rows),
    "mapInPandas": Operation(
        lambda df: df.mapInPandas(lambda frames: map(increment_frame, frames), SCHEMA),
        increment_rows,
        has_exact_sources=False,
    ),
    "applyInPandas": Operation(
        lambda df: df.groupBy("k").applyInPandas(increment_frame, SCHEMA),
        increment_rows,
        has_exact_sources=False,
    ),
}


class GeneratedQuery(NamedTuple):
    """An operation on `inputs`, or a source of `(k, t)` pairs if `name` is "source"."""

    name: str
    inputs: tuple

    def build_query(self, session, source_numbers=None):
        """Return the DataFrame, and the rows that the oracle expects of it."""
        source_numbers = source_numbers or itertools.count()
        if self.name == "source":
            first_value = 10 * next(source_numbers)
            values = [(k, first_value + index, t) for index, (k, t) in enumerate(self.inputs)]
            rows = [OracleRow(*row, frozenset([row[1]])) for row in values]
            return create_source(session, values), rows
        built = [query.build_query(session, source_numbers) for query in self.inputs]
        dataframes, tables = zip(*built, strict=True)
        operation = OPERATIONS[self.name]
        return operation.apply_to_dataframes(*dataframes), operation.apply_to_rows(*tables)

    def list_operation_names(self):
        if self.name == "source":
            return []
        return [self.name, *(name for each in self.inputs for name in each.list_operation_names())]


def create_source(session, values):
    """Pass the rows through Arrow, which needs no Python worker on classic Spark."""
    import pyarrow as pa

    schema = pa.schema([("k", pa.int64()), ("v", pa.int64()), ("t", pa.string())])
    return session.createDataFrame(pa.table(list(zip(*values, strict=True)), schema=schema))


def create_single_step_query(name):
    source = GeneratedQuery("source", ((0, "1"), (1, "2"), (0, "1"), (None, "2"), (2, "3")))
    other = GeneratedQuery("source", ((0, "1"), (0, "2"), (3, "1")))
    return GeneratedQuery(name, (source, other)[: OPERATIONS[name].input_count])


@st.composite
def draw_query(draw, step_count, texts=("1", "2", "3")):
    """Draw a query with `step_count` operations."""
    if step_count == 0:
        pairs = st.tuples(st.sampled_from([0, 1, 2, None]), st.sampled_from(texts))
        return GeneratedQuery("source", tuple(draw(st.lists(pairs, min_size=2, max_size=5))))
    name = draw(st.sampled_from(list(OPERATIONS)))
    right_count = draw(st.integers(0, step_count - 1)) if OPERATIONS[name].input_count == 2 else 0
    step_counts = (step_count - 1 - right_count, right_count)[: OPERATIONS[name].input_count]
    return GeneratedQuery(name, tuple(draw(draw_query(count, texts)) for count in step_counts))
