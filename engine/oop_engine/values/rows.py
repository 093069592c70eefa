"""Creates and formats DataFrame rows, which load whether or not PySpark is installed."""

import datetime
import sys
from collections.abc import Iterable, Mapping
from decimal import Decimal
from importlib import import_module

from oop_engine.values.value_repr import format_repr


class Row(tuple[object, ...]):
    """A substitute for `pyspark.sql.Row` where PySpark is not installed."""

    __fields__: list[str]

    def __new__(cls, *values: object) -> Row:
        return super().__new__(cls, values)

    def __getitem__(self, key: str | int | slice) -> object:  # type: ignore[override]
        return super().__getitem__(self.__fields__.index(key) if isinstance(key, str) else key)

    def __getattr__(self, name: str) -> object:
        if name not in vars(self).get("__fields__", ()):
            raise AttributeError(name)
        return self[name]

    def asDict(self) -> dict[str, object]:
        return dict(zip(self.__fields__, self, strict=True))

    def __reduce__(self) -> tuple[object, ...]:
        return create_row, (self.__fields__, tuple(self))

    def __repr__(self) -> str:
        columns = zip(self.__fields__, self, strict=True)
        return f"Row({', '.join(f'{name}={value!r}' for name, value in columns)})"


def create_row(column_names: Iterable[str], values: Iterable[object]) -> tuple[object, ...]:
    """Return a `pyspark.sql.Row`, or a `Row` without PySpark. `column_names` may repeat a name."""
    row_type: type[Row]
    try:
        row_type = import_module("pyspark.sql").Row
    except ImportError:
        row_type = Row
    row = row_type(*values)
    row.__fields__ = list(column_names)
    return row


def load_row(column_names: Mapping[int, str], values: Mapping[int, object]) -> tuple[object, ...]:
    return create_row(column_names.values(), values.values())


def reduce_row(obj: object) -> tuple[object, ...] | None:
    """Return a reduction of `obj` that needs no PySpark to load, or `None` if it is not a row.

    Names and values are keyed by index, since redaction reads a sequence of two as a named secret.
    """
    spark_row_type = getattr(sys.modules.get("pyspark.sql"), "Row", Row)
    if not (isinstance(obj, tuple) and type(obj) in (Row, spark_row_type)):
        return None
    names = getattr(obj, "__fields__", None)
    return None if names is None else (load_row, (dict(enumerate(names)), dict(enumerate(obj))))


def format_column_value(value: object, max_length: int = 4000) -> str:
    """Return the repr of `value`, but a decimal or a date without its constructor."""
    return (
        str(value) if isinstance(value, Decimal | datetime.date) else format_repr(value, max_length)
    )
