"""How the query model treats each public method of `DataFrame` and `GroupedData`."""

import inspect
from functools import cache
from typing import NamedTuple

from oop_engine.introspection import get_signature
from pytest_oop.spark.query.steps import MethodCall, QueryStepKind


class MethodRule(NamedTuple):
    kind: QueryStepKind
    name_parameters: tuple[str, ...] = ()
    """The parameters in which a string is the name of an input column."""
    sql_parameters: tuple[str, ...] = ()
    """The parameters in which a string is a SQL expression."""


_COLUMNS = ("cols",)

DATAFRAME_RULES = {
    "select": MethodRule(QueryStepKind.PROJECT, _COLUMNS),
    "selectExpr": MethodRule(QueryStepKind.PROJECT, sql_parameters=("expr",)),
    "toDF": MethodRule(QueryStepKind.PROJECT),
    "to": MethodRule(QueryStepKind.PROJECT),
    "withColumn": MethodRule(QueryStepKind.UPDATE_COLUMNS),
    "withColumns": MethodRule(QueryStepKind.UPDATE_COLUMNS),
    "withColumnRenamed": MethodRule(QueryStepKind.UPDATE_COLUMNS, ("existing",)),
    "withColumnsRenamed": MethodRule(QueryStepKind.UPDATE_COLUMNS),
    "withMetadata": MethodRule(QueryStepKind.UPDATE_COLUMNS),
    "drop": MethodRule(QueryStepKind.UPDATE_COLUMNS),
    "fillna": MethodRule(QueryStepKind.UPDATE_COLUMNS, ("subset",)),
    "replace": MethodRule(QueryStepKind.UPDATE_COLUMNS, ("subset",)),
    "filter": MethodRule(QueryStepKind.FILTER, sql_parameters=("condition",)),
    "where": MethodRule(QueryStepKind.FILTER, sql_parameters=("condition",)),
    "dropna": MethodRule(QueryStepKind.FILTER, ("subset",)),
    "sort": MethodRule(QueryStepKind.SORT, _COLUMNS),
    "orderBy": MethodRule(QueryStepKind.SORT, _COLUMNS),
    "sortWithinPartitions": MethodRule(QueryStepKind.SORT, _COLUMNS),
    "limit": MethodRule(QueryStepKind.LIMIT),
    "offset": MethodRule(QueryStepKind.LIMIT),
    "sample": MethodRule(QueryStepKind.SAMPLE),
    "sampleBy": MethodRule(QueryStepKind.SAMPLE, ("col",)),
    "randomSplit": MethodRule(QueryStepKind.SAMPLE),
    "coalesce": MethodRule(QueryStepKind.REPARTITION),
    "repartition": MethodRule(QueryStepKind.REPARTITION, ("numPartitions", "cols")),
    "repartitionByRange": MethodRule(QueryStepKind.REPARTITION, ("numPartitions", "cols")),
    "repartitionById": MethodRule(QueryStepKind.REPARTITION, ("partitionIdCol",)),
    "alias": MethodRule(QueryStepKind.ANNOTATE),
    "hint": MethodRule(QueryStepKind.ANNOTATE),
    "observe": MethodRule(QueryStepKind.ANNOTATE),
    "withWatermark": MethodRule(QueryStepKind.ANNOTATE, ("eventTime",)),
    "distinct": MethodRule(QueryStepKind.DISTINCT),
    "dropDuplicates": MethodRule(QueryStepKind.DISTINCT, ("subset",)),
    "drop_duplicates": MethodRule(QueryStepKind.DISTINCT, ("subset",)),
    "unpivot": MethodRule(QueryStepKind.UNPIVOT, ("ids", "values")),
    "melt": MethodRule(QueryStepKind.UNPIVOT, ("ids", "values")),
    "agg": MethodRule(QueryStepKind.AGGREGATE),
    "join": MethodRule(QueryStepKind.JOIN, ("on",)),
    "crossJoin": MethodRule(QueryStepKind.JOIN),
    "union": MethodRule(QueryStepKind.UNION),
    "unionAll": MethodRule(QueryStepKind.UNION),
    "unionByName": MethodRule(QueryStepKind.UNION),
    "intersect": MethodRule(QueryStepKind.SET_OPERATION),
    "intersectAll": MethodRule(QueryStepKind.SET_OPERATION),
    "exceptAll": MethodRule(QueryStepKind.SET_OPERATION),
    "subtract": MethodRule(QueryStepKind.SET_OPERATION),
    "mapInPandas": MethodRule(QueryStepKind.MAP_TABLE),
    "mapInArrow": MethodRule(QueryStepKind.MAP_TABLE),
}

GROUPING_METHODS = ("groupBy", "groupby", "rollup", "cube", "groupingSets")
"""These return `GroupedData`. The step is recorded at the call that returns a DataFrame again."""

GROUPED_RULES = {
    **dict.fromkeys(("agg", "count"), MethodRule(QueryStepKind.AGGREGATE)),
    **dict.fromkeys(
        ("avg", "max", "mean", "min", "sum"), MethodRule(QueryStepKind.AGGREGATE, _COLUMNS)
    ),
    **dict.fromkeys(
        ("apply", "applyInArrow", "applyInPandas"), MethodRule(QueryStepKind.MAP_TABLE)
    ),
}

OPAQUE_METHODS = (
    *("crosstab", "describe", "dropDuplicatesWithinWatermark", "freqItems", "lateralJoin"),
    *("nearestByJoin", "summary", "transpose", "zip", "zipWithIndex"),
)
"""The model knows their parents, but cannot apply them again or follow a row through them."""

OPAQUE_GROUPED_METHODS = (
    *("applyInPandasWithState", "transformWithState", "transformWithStateInPandas"),
)

CHECKPOINT_METHODS = ("checkpoint", "localCheckpoint")
"""Opaque, and without parents: Spark drops the plan, so the model must not keep it alive."""

_CHAINED_RULES = {
    **dict.fromkeys(
        GROUPING_METHODS, MethodRule(QueryStepKind.AGGREGATE, ("groupingSets", "cols"))
    ),
    "pivot": MethodRule(QueryStepKind.AGGREGATE, ("pivot_col",)),
    "cogroup": MethodRule(QueryStepKind.MAP_TABLE),
}


def get_rule(call: MethodCall, is_grouped: bool) -> MethodRule:
    """Return the rule of `call`, which is made on `GroupedData` if `is_grouped`."""
    rules = GROUPED_RULES if is_grouped else DATAFRAME_RULES
    return rules.get(call.method) or _CHAINED_RULES[call.method]


def bind_arguments(call: MethodCall, is_grouped: bool = False) -> dict[str, object]:
    """Return the arguments that `call` was given, by parameter name."""
    bound = _get_signature(call.method, is_grouped).bind_partial(None, *call.args, **call.kwargs)
    return dict(list(bound.arguments.items())[1:])


@cache
def _get_signature(method: str, is_grouped: bool) -> inspect.Signature:
    from pyspark.sql import DataFrame, GroupedData

    return get_signature(getattr(GroupedData if is_grouped else DataFrame, method))


def bind_reader_arguments(call: MethodCall) -> dict[str, object]:
    """Return the arguments of a `DataFrameReader` call by name, with `**options` among them."""
    from pyspark.sql import DataFrameReader

    positional_names = _list_reader_parameters(DataFrameReader, call.method)
    if call.method == "parquet":
        return {"paths": call.args, **call.kwargs}
    return {**dict(zip(positional_names, call.args, strict=False)), **call.kwargs}


@cache
def _list_reader_parameters(reader_class: type, method: str) -> list[str]:
    return list(get_signature(getattr(reader_class, method)).parameters)[1:]
