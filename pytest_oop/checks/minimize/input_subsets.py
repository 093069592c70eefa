"""Builds a pipeline's input from a subset of the records of a list, an RDD or a DataFrame."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from oop_engine.errors import OopError
from oop_engine.runtime.scheduler.context_state import list_active_contexts
from pytest_oop.spark.internals.sessions import get_active_context
from pytest_oop.spark.rdd.rdd_lineage import is_rdd

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from oop_engine.api.context import Context


class InputSubsets(NamedTuple):
    """Access to subsets of one input."""

    record_count: int
    select_records: Callable[[Sequence[int]], object]
    """Returns the records at the given indices: a DataFrame for a DataFrame, otherwise a list."""
    build_input: Callable[[Any], object] = lambda subset: subset
    """Converts a result of `select_records` to the pipeline's argument."""
    is_local_dataframe: bool = False
    """Whether a subset comes from `createDataFrame`, so that a row's origin is its index."""


def create_input_subsets(records: Any) -> InputSubsets:
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(records, pandas.DataFrame):
        return InputSubsets(len(records), lambda indices: records.take(list(indices)).copy())
    if is_spark_dataframe(records):
        return _create_dataframe_subsets(records)
    if is_rdd(records):
        return _create_list_subsets(
            records.collect(), records.context, records.getNumPartitions() or None
        )
    if isinstance(records, str | bytes | Mapping) or not isinstance(records, Iterable):
        raise TypeError(
            f"records must be a list, an RDD or a DataFrame, not {type(records).__name__}"
        )
    return _create_list_subsets(list(records), _get_newest_context())


def is_spark_dataframe(value: object) -> bool:
    return hasattr(type(value), "sparkSession")


def _create_list_subsets(
    records: list[object], context: Context, partition_count: int | None = None
) -> InputSubsets:
    def select_records(indices: Sequence[int]) -> list[object]:
        if isinstance(indices, range):
            return records[indices.start : indices.stop]
        return [records[index] for index in indices]

    return InputSubsets(
        len(records), select_records, lambda subset: context.parallelize(subset, partition_count)
    )


def _create_dataframe_subsets(dataframe: DataFrame) -> InputSubsets:
    if dataframe.isStreaming:
        raise OopError("a streaming DataFrame cannot be minimized: pass a batch of its rows")
    from pytest_oop.checks.minimize.file_rows import FileRows

    if file_rows := FileRows.from_dataframe(dataframe):
        return InputSubsets(file_rows.row_count, file_rows.select_rows)
    return _create_collected_subsets(dataframe)._replace(is_local_dataframe=True)


def _create_collected_subsets(dataframe: DataFrame) -> InputSubsets:
    """Collect the rows of `dataframe` once, and build each subset from them."""
    session, schema = dataframe.sparkSession, dataframe.schema
    with suppress(Exception):  # Arrow is much faster, but not every version and type supports it.
        import pyarrow

        table = dataframe.toArrow()

        def select_records(indices: Sequence[int]) -> object:
            return session.createDataFrame(table.take(pyarrow.array(indices, "int64")), schema)

        select_records(range(min(len(table), 1)))
        return InputSubsets(len(table), select_records)
    rows = dataframe.collect()
    return InputSubsets(
        len(rows),
        lambda indices: session.createDataFrame([rows[index] for index in indices], schema),
    )


def _get_newest_context() -> Context:
    contexts: list[Context] = list_active_contexts()
    contexts += cast("list[Context]", [*filter(None, [get_active_context()])])
    if not contexts:
        raise OopError("minimize needs a live context: use the oop_sc fixture, or create a Context")
    return max(reversed(contexts), key=lambda context: context.startTime)
