"""Builds one Spark DataFrame from failing rows, whose schemas may differ."""

import itertools
import json
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from oop_engine.errors import OopError
from oop_engine.values.placeholders import Placeholder
from oop_engine.values.value_repr import format_repr

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

_LABEL_NAMES = ("_error", "_step", "_origin")
_RECORD_NAME = "_record"


class DeadLetter(NamedTuple):
    schema_json: str | None
    row: object
    """A tuple that matches the schema, unless the row is unknown or was not saved."""
    record: object
    labels: tuple[str, str, str]
    """Its error, step and origin."""


class _ColumnTable:
    """Assigns one column to each pair of a name and a type, so that no value needs a cast."""

    def __init__(self) -> None:
        self.types_by_name: dict[str, object] = {}
        self._names_by_lowercase: dict[str, str] = {}
        self._names_by_schema: dict[str, list[str]] = {}

    def add_schema(self, schema_json: str) -> list[str]:
        """Return the column for each field of the schema."""
        if schema_json not in self._names_by_schema:
            names = self._names_by_schema[schema_json] = []
            for field in json.loads(schema_json)["fields"]:
                names.append(self._add_field(field["name"], _make_nullable(field["type"]), names))
        return self._names_by_schema[schema_json]

    def _add_field(self, name: str, data_type: object, used_names: Sequence[str]) -> str:
        for number in itertools.count(1):
            candidate = name if number == 1 else f"{name}_{number}"
            if candidate.lower() not in (*_LABEL_NAMES, _RECORD_NAME):
                column = self._names_by_lowercase.setdefault(candidate.lower(), candidate)
                is_same_type = self.types_by_name.setdefault(column, data_type) == data_type
                if is_same_type and column not in used_names:
                    break
        return column


def create_dead_letter_table(
    letters: Iterable[DeadLetter], spark: SparkSession | None
) -> DataFrame:
    """Return a row for each of `letters`. One without a row has its record's repr in `_record`."""
    spark_sql = sys.modules.get("pyspark.sql")  # Whoever started the session has imported it.
    if spark_sql is None:
        raise OopError("to_spark() needs a SparkSession: start one, or pass it as spark")
    columns, rows = _ColumnTable(), list[dict[str, object]]()
    for schema_json, row, record, labels in letters:
        values: dict[str, object] = dict(zip(_LABEL_NAMES, labels, strict=True))
        if (
            schema_json
            and isinstance(row, tuple)
            and not any(isinstance(v, Placeholder) for v in row)
        ):
            values |= zip(columns.add_schema(schema_json), row, strict=True)
        else:
            values[_RECORD_NAME] = format_repr(record if row is None else row, sys.maxsize)
        rows.append(values)
    record_names = [_RECORD_NAME] if any(_RECORD_NAME in row for row in rows) else []
    types = columns.types_by_name | dict.fromkeys([*record_names, *_LABEL_NAMES], "string")
    fields = [_create_field(name, data_type) for name, data_type in types.items()]
    schema = spark_sql.types.StructType.fromJson({"type": "struct", "fields": fields})
    session: SparkSession = spark or spark_sql.SparkSession.active()
    return session.createDataFrame([tuple(map(row.get, types)) for row in rows], schema)


def _create_field(name: str, data_type: object) -> dict[str, object]:
    return {"name": name, "type": data_type, "nullable": True, "metadata": {}}


def _make_nullable(data_type: object) -> object:
    """Return the JSON form `data_type` with nulls allowed, which two steps may disagree on."""
    match data_type:
        case {"type": "struct", "fields": list(fields)}:
            fields = [_create_field(each["name"], _make_nullable(each["type"])) for each in fields]
            return {"type": "struct", "fields": fields}
        case {"type": "array", "elementType": element_type, **rest}:
            return rest | {
                "type": "array",
                "elementType": _make_nullable(element_type),
                "containsNull": True,
            }
        case {"type": "map", "valueType": value_type, **rest}:
            return rest | {
                "type": "map",
                "valueType": _make_nullable(value_type),
                "valueContainsNull": True,
            }
    return data_type
