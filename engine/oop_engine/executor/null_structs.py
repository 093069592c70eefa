"""Lets a pandas UDF return a null struct.

PySpark converts a returned `DataFrame` to an Arrow struct with no validity bitmap, so a row of
nulls becomes a struct of nulls. The conversion is patched the first time that a row is ignored.
"""

import sys
from collections.abc import Callable, Collection
from functools import cache
from typing import TYPE_CHECKING

from oop_engine.attached_state import StateKey
from oop_engine.monkeypatch import PatchStack

if TYPE_CHECKING:
    import pandas
    import pyarrow

_NON_NULL_ROWS = StateKey[frozenset[int]]("non-null struct rows")


def set_non_null_rows(frame: pandas.DataFrame, row_indices: Collection[int]) -> pandas.DataFrame:
    """Return `frame`, marked so that Spark reads each row outside `row_indices` as null."""
    _patch_struct_conversion()
    _NON_NULL_ROWS.set(frame, frozenset(row_indices))
    return frame


@cache
def _patch_struct_conversion() -> None:
    """Patch the process for its lifetime. An unmarked `DataFrame` is converted as before."""
    patches = PatchStack()
    conversion_module = sys.modules.get("pyspark.sql.conversion")
    serializers_module = sys.modules.get("pyspark.sql.pandas.serializers")
    if converter := getattr(conversion_module, "PandasToArrowConversion", None):  # PySpark 4.2+
        patches.wrap_methods(converter, "convert", _convert_columns)
    elif serializer := getattr(serializers_module, "ArrowStreamPandasUDFSerializer", None):
        patches.wrap_methods(serializer, "_create_struct_array", _create_struct_array)


def _convert_columns(
    original: Callable[..., pyarrow.RecordBatch],
    converter: type,
    data: object,
    *args: object,
    **kwargs: object,
) -> pyarrow.RecordBatch:
    batch = original(converter, data, *args, **kwargs)
    if not isinstance(data, list) or all(_NON_NULL_ROWS.get(column) is None for column in data):
        return batch
    arrays = list(map(_apply_nulls, batch.columns, data, strict=True))
    return batch.from_arrays(arrays, schema=batch.schema)


def _create_struct_array(
    original: Callable[..., pyarrow.Array],
    serializer: object,
    df: object,
    *args: object,
    **kwargs: object,
) -> pyarrow.Array:
    return _apply_nulls(original(serializer, df, *args, **kwargs), df)


def _apply_nulls(array: pyarrow.Array, source: object) -> pyarrow.Array:
    """Return `array`, which was converted from `source`, with the nulls marked on `source`."""
    if (non_null_rows := _NON_NULL_ROWS.get(source)) is None:
        return array
    import pyarrow

    indices = [index if index in non_null_rows else None for index in range(len(array))]
    return array.take(pyarrow.array(indices, pyarrow.int64()))
