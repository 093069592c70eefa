"""What the debugger can use of a failed DataFrame step while its Spark session exists."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from oop_engine.capture.failure_details import RowSchema


class TrialResult(NamedTuple):
    """The outcome of an expression on some rows: its `values`, unless there is an error."""

    values: Sequence[object] = ()
    error_message: str = ""


class LiveStep(Protocol):
    """It is never saved, so a failure set that was loaded from an artifact has none."""

    frame_globals: Mapping[str, object]
    frame_locals: Mapping[str, object]
    """The real variables of the function that built the step. Empty if that had returned."""

    def create_dataframes(self, rows: Sequence[object], schema: RowSchema) -> Mapping[str, object]:
        """Return, by variable name, the DataFrames of the step's input and of `rows`."""

    def try_expression(
        self, expression: object, rows: Sequence[object], schema: RowSchema, ranges: Sequence[range]
    ) -> list[TrialResult]:
        """Evaluate `expression`, a `Column` or SQL text, on each of the `ranges` of `rows`."""
