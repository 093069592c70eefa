"""What a failure may carry besides its record, its exception and its stack."""

import json
from collections.abc import Iterable
from typing import NamedTuple, Self

from oop_engine.introspection import Location
from oop_engine.lineage import Origin


class RowSchema(NamedTuple):
    """The schema of a step's input rows."""

    schema_json: str
    """As returned by `StructType.json()`."""
    column_names: tuple[str, ...]
    read_columns: tuple[str, ...] = ()
    """The top-level columns that the failing expression read."""

    @classmethod
    def from_json(cls, schema_json: str, read_columns: Iterable[str] = ()) -> Self:
        column_names = tuple(field["name"] for field in json.loads(schema_json)["fields"])
        return cls(schema_json, column_names, tuple(read_columns))


class SqlPosition(NamedTuple):
    """The failing expression in the text of a SQL query. `line` and `column` start at 1."""

    line: int
    column: int
    fragment: str
    query: str = ""

    @classmethod
    def from_offsets(cls, query: str, start: int, end: int) -> Self:
        """Return the position of `query[start:end]`."""
        line, column = query.count("\n", 0, start) + 1, start - query.rfind("\n", 0, start)
        return cls(line, column, query[start:end], query)

    def __str__(self) -> str:
        return f"SQL line {self.line}, column {self.column}: {' '.join(self.fragment.split())}"


class AppliedStep(NamedTuple):
    """The DataFrame step that calls a UDF, and the user's line that built it."""

    name: str
    location: Location
    source_line: str
    has_computed_arguments: bool = False
    """Whether some argument is not a column of the row, which then does not show its value."""


class GroupDetails(NamedTuple):
    """The details that all failures of a group share."""

    schema: RowSchema | None = None
    sql_position: SqlPosition | None = None
    return_type: str = ""
    """The declared type that the function's returned values do not match."""
    batch_id: int | None = None
    """The micro-batch of a streaming query."""
    hints: tuple[str, ...] = ()
    """Advice that is shown even when records are hidden, so it must not quote a record."""
    applied_step: AppliedStep | None = None


class RecordDetails(NamedTuple):
    """The details of one failure. Values are serialized by `RecordSerializer`."""

    origin: Origin | None = None
    """Overrides the origin that the lineage gives."""
    serialized_row: tuple[bytes] | None = None
    serialized_return_value: tuple[bytes] | None = None


class InputRow(NamedTuple):
    """The row on which a UDF failed. The driver finds it after the task has reported the call."""

    origin: Origin
    serialized_row: tuple[bytes]
    details: GroupDetails
    """Has the schema and the step of the row."""
