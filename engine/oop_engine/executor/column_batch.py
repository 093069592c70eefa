"""Row operations on pandas and Arrow data: selection, conversion and filling with nulls."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeGuard

from oop_engine.introspection import has_library_type

if TYPE_CHECKING:
    import pandas
    import pyarrow

type ColumnBatch = pandas.Series | pandas.DataFrame | pyarrow.Array | pyarrow.RecordBatch


def is_columnar(value: object) -> TypeGuard[ColumnBatch]:
    return (
        has_library_type(value, "pandas", "Series", "DataFrame", "Index")
        or has_library_type(value, "pandas.api.extensions", "ExtensionArray")
        or has_library_type(value, "pyarrow", "Array", "ChunkedArray", "RecordBatch", "Table")
    )


def is_pandas(data: object) -> bool:
    return hasattr(data, "iloc")


def copy_if_pandas(value: object) -> object:
    """Copy `value` if it is pandas data, which a function may mutate. Arrow data is immutable."""
    return value.copy() if is_columnar(value) and is_pandas(value) else value


def take_rows(data: ColumnBatch, row_indices: Sequence[int]) -> ColumnBatch:
    if is_pandas(data):
        return data.take(list(row_indices)).reset_index(drop=True)
    import pyarrow

    return data.take(pyarrow.array(row_indices, pyarrow.int64()))


def get_row(data: ColumnBatch, row_index: int) -> object:
    """Return row `row_index` of `data` as a Python value, or as a dict by column name."""
    single_row = take_rows(data, [row_index])
    if not is_pandas(single_row):
        return single_row.to_pylist()[0]
    return single_row.to_dict("records")[0] if single_row.ndim == 2 else single_row.tolist()[0]


def create_single_row_batch(template: ColumnBatch, row: object) -> ColumnBatch:
    """Return `row` as a one-row batch of the type of `template`; the inverse of `get_row`."""
    if is_pandas(template):
        if template.ndim == 2:
            return type(template)([row]).astype(template.dtypes)
        return type(template)([row], dtype=template.dtype, name=template.name)
    if hasattr(template, "schema"):
        return type(template).from_pylist([row], template.schema)
    import pyarrow

    return pyarrow.array([row], template.type)


def scatter_rows(result: ColumnBatch, row_indices: Sequence[int], row_count: int) -> ColumnBatch:
    """Return `row_count` rows: the values of `result` at `row_indices`, and nulls elsewhere."""
    if not is_pandas(result):
        import pyarrow

        result_indices = {row_index: index for index, row_index in enumerate(row_indices)}
        take_indices = pyarrow.array(map(result_indices.get, range(row_count)), pyarrow.int64())
        return result.take(take_indices)
    if result.ndim == 2:
        return type(result)(
            {name: scatter_rows(values, row_indices, row_count) for name, values in result.items()}
        )
    if result.dtype.kind == "b":
        result = result.astype("boolean")
    if result.dtype.kind not in "iuO":
        return result.set_axis(list(row_indices)).reindex(range(row_count))
    # Use the object dtype, because `reindex` would convert integers to floats to insert NaN.
    values = dict(zip(row_indices, result.tolist(), strict=True))
    return type(result)([values.get(row_index) for row_index in range(row_count)], dtype=object)


def create_null_batch(
    template: ColumnBatch, row_count: int, field_names: Sequence[str]
) -> ColumnBatch:
    if is_pandas(template):
        import pandas

        column = pandas.Series([None] * row_count, dtype=object)
        return pandas.DataFrame(dict.fromkeys(field_names, column)) if field_names else column
    import pyarrow

    return pyarrow.nulls(row_count)
