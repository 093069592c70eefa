"""Masks secrets in NumPy, pandas and Arrow columns, which store text in buffers."""

import sys
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from oop_engine.redaction import MASK
from oop_engine.redaction.secret_masker import SecretMasker

if TYPE_CHECKING:
    import numpy
    import pandas
    import pyarrow


def get_table_members(table: Any) -> dict[object, object] | deque[object] | None:
    """Return the columns of `table` by name, the cells of a column, or else `None`."""
    pandas, arrow, numpy = map(sys.modules.get, ("pandas", "pyarrow", "numpy"))
    if pandas and isinstance(table, pandas.DataFrame):
        return dict(table.items())
    if arrow and isinstance(table, arrow.Table | arrow.RecordBatch):
        return dict(zip(table.column_names, table.columns, strict=True))
    if arrow and isinstance(table, arrow.Array | arrow.ChunkedArray):
        return deque(table.to_pylist())
    if pandas and isinstance(table, pandas.Series):
        return deque(table.tolist())
    if numpy and isinstance(table, numpy.ndarray) and table.dtype.kind in "OSTUV":
        return deque(table.ravel().tolist())
    return None


def reduce_arrow_text(array: Any) -> tuple[object, ...] | None:
    """Reduce an Arrow `array` that contains text to Python values, or else return `None`.

    Its buffers have no boundaries between cells, and those of a slice hold the whole column.
    """
    arrow = sys.modules.get("pyarrow")
    if arrow and isinstance(array, arrow.Array) and _contains_text(arrow, array.type):
        with suppress(Exception):  # Some types, such as unions, cannot be built from values.
            values = array.to_pylist()
            arrow.array(values, array.type)
            return arrow.array, (values, array.type)
    return None


def _contains_text(arrow: Any, data_type: pyarrow.DataType) -> bool:
    if arrow.types.is_dictionary(data_type):
        return _contains_text(arrow, data_type.value_type)
    fields = map(data_type.field, range(data_type.num_fields))
    return data_type in (
        *(arrow.string(), arrow.large_string(), arrow.string_view()),
        *(arrow.binary(), arrow.large_binary(), arrow.binary_view()),
    ) or any(_contains_text(arrow, field.type) for field in fields)


class TableRedactor:
    """Masks the secret columns of a table, and the cells that are not pickled as objects.

    `register_if_secret(name, value)` returns whether `value` is a secret, and registers it if so.
    """

    def __init__(
        self, masker: SecretMasker, register_if_secret: Callable[[object, object], bool]
    ) -> None:
        self._masker = masker
        self._register_if_secret = register_if_secret

    def redact_table(self, table: Any) -> object | None:
        """Return a masked copy of `table`, or `None` if it is not a table or has no secret."""
        pandas, arrow, numpy = map(sys.modules.get, ("pandas", "pyarrow", "numpy"))
        if numpy and isinstance(table, numpy.ndarray | numpy.void):
            return self._redact_records(table) if table.dtype.names else self._redact_cells(table)
        if pandas and isinstance(table, pandas.Index):
            return self._redact_index(table)
        if pandas and isinstance(table, pandas.Series):
            return self._redact_series(table)
        if pandas and isinstance(table, pandas.DataFrame):
            return self._redact_data_frame(table)
        if arrow and isinstance(table, arrow.Table | arrow.RecordBatch):
            return self._redact_arrow_table(table)
        spark_types = sys.modules.get("pyspark.sql.types")
        if spark_types and isinstance(
            table, spark_types.VariantVal
        ):  # PySpark stores keys apart from values.
            text = self._masker.mask_text(json_text := table.toJson())
            return None if text == json_text else table.parseJson(text)
        return None

    def _register_column(self, name: object, get_cells: Callable[[], Iterable[object]]) -> bool:
        """Return whether the column `name` is a secret with cells, and register them if so."""
        name = name[-1] if isinstance(name, tuple) and name else name
        cells = list(get_cells()) if self._masker.is_secret_name(name) else []
        return bool(cells) and self._register_if_secret(name, cells)

    def _redact_cells(self, array: numpy.ndarray) -> numpy.ndarray | None:
        import numpy

        cells = array.ravel().tolist() if array.dtype.kind in "SU" else []
        masked = [
            self._masker.mask_text(cell) if isinstance(cell, str) else self._masker.mask_bytes(cell)
            for cell in cells
        ]
        return None if masked == cells else numpy.array(masked).reshape(array.shape)

    def _redact_records(self, records: Any) -> object | None:
        """Mask a structured array. Its fields have a fixed width, so `MASK` may be truncated."""
        import numpy

        replacements = {}
        for name in records.dtype.names:
            column = numpy.asarray(records[name])
            if self._register_column(name, column.ravel().tolist):
                replacements[name] = numpy.zeros((), column.dtype)
            elif (masked := self.redact_table(column)) is not None:
                replacements[name] = numpy.asarray(masked)
        masked_records = records.copy() if replacements else records
        for name, replacement in replacements.items():
            masked_records[name] = replacement
        return masked_records if replacements else None

    def _redact_index(self, index: pandas.Index) -> pandas.Index | None:
        secret_levels = [
            level
            for level, name in enumerate(index.names)
            if self._masker.is_secret_name(name)
            and self._register_column(name, index.get_level_values(level).tolist)
        ]
        if not secret_levels:
            return None
        import pandas

        levels = [
            [MASK] * len(index) if level in secret_levels else index.get_level_values(level)
            for level in range(index.nlevels)
        ]
        masked = pandas.MultiIndex.from_arrays(levels, names=index.names)
        return masked if index.nlevels > 1 else masked.get_level_values(0)

    def _redact_series(self, series: pandas.Series) -> pandas.Series | None:
        import pandas

        if self._register_column(series.name, series.tolist):
            return pandas.Series(MASK, series.index, name=series.name)
        labels = series.index if series.index.dtype.kind == "O" else ()  # It may be a row.
        secret_flags = [
            self._masker.is_secret_name(label)
            and self._register_if_secret(label, series.iloc[index])
            for index, label in enumerate(labels)
        ]
        return series.astype(object).mask(secret_flags, MASK) if any(secret_flags) else None

    def _redact_data_frame(self, frame: pandas.DataFrame) -> pandas.DataFrame | None:
        columns = [self._redact_series(column) for _, column in frame.items()]
        if all(column is None for column in columns):
            return None
        frame = frame.copy()
        for index, column in enumerate(columns):
            if column is not None:
                frame.isetitem(index, column.array)
        return frame

    def _redact_arrow_table(self, table: pyarrow.Table) -> pyarrow.Table | None:
        import pyarrow

        masked = table
        for index, name in enumerate(table.column_names):
            if self._register_column(name, table.column(index).to_pylist):
                masked = masked.set_column(index, name, pyarrow.array([MASK] * len(table)))
        return None if masked is table else masked
