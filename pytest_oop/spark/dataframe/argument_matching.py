"""Finds the input rows on which a UDF failed, by its arguments and without calling it again."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import DataType, DoubleType, FloatType, IntegralType, LongType, StructType

from pytest_oop.spark.dataframe.udf_calls import UdfCall
from pytest_oop.spark.dataframe.udfs import takes_pandas_series
from pytest_oop.spark.query.steps import QueryStep

RECORD_INDEX = "oop_record_index"
_KEY = "oop_arguments"

type Record = Sequence[object]
"""The arguments of one failed call."""


class MatchCounts(NamedTuple):
    """For one call of a UDF: its step's input rows, and how many have each failed record."""

    step: QueryStep
    input_count: int
    counts_by_record: Counter[int]


def count_matching_rows(calls: Sequence[UdfCall], records: Sequence[Record]) -> list[MatchCounts]:
    """Return the counts of each of `calls`, from one query."""
    matches = (
        _add_record_index(call, records).select(F.lit(call_index).alias("call_index"), RECORD_INDEX)
        for call_index, call in enumerate(calls)
    )
    rows = reduce(lambda a, b: a.union(b), matches).groupBy("call_index", RECORD_INDEX).count()
    counters = [Counter[int]() for _ in calls]
    for call_index, record_index, row_count in rows.collect():
        counters[call_index][record_index] = row_count
    return [
        MatchCounts(call.step, counter.total(), counter)
        for call, counter in zip(calls, counters, strict=True)
    ]


def hash_arguments(call: UdfCall) -> Column:
    """Return a column that identifies the arguments of `call` in each of its input rows."""
    return _create_key([argument.get_column() for argument in call.arguments])


def hash_records(call: UdfCall, records: Sequence[Record]) -> DataFrame:
    """Return the index of each of `records` that fits `call`, and its `hash_arguments` value."""
    rows = call.step.parents[0].dataframe
    arguments = [argument.get_column() for argument in call.arguments]
    schema = StructType().add(RECORD_INDEX, LongType())
    for index, field in enumerate(rows.select(*arguments).schema):
        schema.add(f"_{index}", field.dataType)
    data_types = [field.dataType for field in schema.fields[1:]]
    list_values = _list_spark_values if takes_pandas_series(call.get_key()) else lambda v, _: [v]
    data = [
        (index, *spark_values)
        for index, record in enumerate(records)
        if (values := call.bind_record(record)) is not None
        for spark_values in itertools.product(*map(list_values, values, data_types, strict=True))
    ]
    failed = rows.sparkSession.createDataFrame(data, schema)
    return failed.select(RECORD_INDEX, _create_key(list(map(F.col, schema.names[1:]))))


def _add_record_index(call: UdfCall, records: Sequence[Record]) -> DataFrame:
    """Return, for each input row of `call`, the index in `records` of its arguments, or null."""
    # Two pickles may hold equal values, and a row must match only one of them.
    keys = hash_records(call, records).groupBy(_KEY).agg(F.min(RECORD_INDEX).alias(RECORD_INDEX))
    return call.step.parents[0].dataframe.select(hash_arguments(call)).join(keys, _KEY, "left")


def _create_key(arguments: Sequence[Column]) -> Column:
    """Hash arguments as JSON, since maps cannot be compared and nulls must be equal."""
    fields = [column.alias(f"_{index}") for index, column in enumerate([F.lit(0), *arguments])]
    options = dict.fromkeys(("timestampFormat", "timestampNTZFormat"), "y-M-d H:m:s.SSSSSS")
    return F.xxhash64(F.to_json(F.struct(*fields), options)).alias(_KEY)


def _list_spark_values(value: object, data_type: DataType) -> list[object]:
    """Return the values that pandas converts to `value`. A null and a NaN both become NaN."""
    import pandas

    if value is pandas.NaT or value is pandas.NA:
        return [None]
    for method_name in ("to_pydatetime", "tolist"):
        if hasattr(type(value), method_name):
            value = getattr(value, method_name)()
    if not isinstance(value, float):
        return [value]
    if math.isnan(value):
        return [None, value] if isinstance(data_type, FloatType | DoubleType) else [None]
    return [int(value) if isinstance(data_type, IntegralType) else value]
