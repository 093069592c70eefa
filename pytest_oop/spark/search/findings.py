"""The result of a search, and its translation into the failures of an action."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from pyspark.sql import Column
from pyspark.sql.types import StructType

from oop_engine.capture.failure_details import RowSchema, SqlPosition
from oop_engine.capture.task_messages import FAILED
from oop_engine.driver.action import Action
from oop_engine.driver.driver_failures import FailedRow, report_failed_rows
from oop_engine.replay.call_site_frame import find_call_site_frame
from pytest_oop.spark.dataframe.secret_columns import (
    find_secret_cells,
    has_secret_column,
    reads_secret_column,
)
from pytest_oop.spark.dataframe.step_operator import StepOperator, get_operators, link_operator
from pytest_oop.spark.query.model import Query, format_step_name
from pytest_oop.spark.query.steps import QueryStep
from pytest_oop.spark.search.confirmation import ConfirmedRow
from pytest_oop.spark.search.live_step import LiveQueryStep
from pytest_oop.spark.search.spark_errors import SparkFailure
from pytest_oop.spark.search.suspects import Suspect

_EXPRESSION_KEY = "expression"
"""The key of the operator that stands for all of Spark's own expressions in a step."""


@dataclass
class StepFinding:
    """The rows that fail in one expression of `step`, or in the step as a whole."""

    step: QueryStep
    schema: StructType
    read_columns: Sequence[str]
    input_count: int | None
    rows: list[ConfirmedRow] = field(default_factory=list)
    omitted_count: int = 0
    """The failing rows that were counted but not collected."""
    is_complete: bool = False
    """Whether `rows` and `omitted_count` are all that fail."""
    hints: list[str] = field(default_factory=list)
    suspect: Suspect | None = None
    flag: Column | None = None
    """Selects the failing rows among the output of the suspect's `input_step`."""
    replacement: QueryStep | None = None
    """Of a reader's error: a source like `step` that drops the failing rows."""
    ignore_refusal: str = ""
    """Why `ignore` cannot drop the rows, if that is known."""
    secrets: set[str] = field(default_factory=set)
    """The values to mask, besides those of the secret columns."""

    @property
    def row_count(self) -> int:
        return len(self.rows) + self.omitted_count


def report_finding(
    action: Action, finding: StepFinding, failure: SparkFailure, outcome: str
) -> None:
    """Add the rows of `finding` to `action`, which raised `failure`: a group for each class."""
    step = finding.step.original or finding.step
    operators = get_operators(step)
    if _EXPRESSION_KEY not in operators:
        operators[_EXPRESSION_KEY] = StepOperator(_EXPRESSION_KEY, format_step_name(step))
    operator = operators[_EXPRESSION_KEY]
    link_operator(operator, step)
    action.lineage = operator.step
    action.tracker.secrets |= finding.secrets
    values = [row.candidate.values for row in finding.rows]
    action.tracker.secrets |= find_secret_cells(finding.step, finding.schema.names, values)
    if finding.suspect and reads_secret_column(finding.suspect.expression, finding.step):
        for each in (failure, *(row.failure for row in finding.rows)):
            action.tracker.secrets.update(each.list_message_values())
    rows_by_class, occurrences = defaultdict[str, list[FailedRow]](list), Counter[int]()
    failures_by_class: dict[str, SparkFailure] = {}
    for candidate, row_failure, has_own_message in finding.rows:
        row_hash = hash((candidate.row_ids, repr(candidate.values)))
        position = operator.get_position(row_hash, occurrences[row_hash])
        occurrences[row_hash] += 1
        message = row_failure.summary if has_own_message else f"[{row_failure.error_class}]"
        failures_by_class.setdefault(row_failure.error_class, row_failure)
        rows_by_class[row_failure.error_class].append(
            FailedRow(candidate.values, candidate.origin, position, message)
        )
    frame = find_call_site_frame(step.location)
    if outcome == FAILED:
        input_step = finding.suspect.input_step if finding.suspect else (*step.parents, step)[0]
        action.live_steps[operator.step.id] = LiveQueryStep(input_step, frame)
    saved_frame = None if has_secret_column(Query(step)) else frame
    largest_rows = max(rows_by_class.values(), key=len)
    for error_class, rows in rows_by_class.items():
        report_failed_rows(
            action,
            operator.step,
            step.location,
            failures_by_class[error_class].error,
            rows,
            schema=RowSchema.from_json(finding.schema.json(), finding.read_columns),
            error_class=error_class,
            input_count=finding.input_count,
            total_count=len(rows) + (finding.omitted_count if rows is largest_rows else 0),
            frame=saved_frame,
            sql_position=_find_sql_position(finding, failure, error_class),
            hints=finding.hints,
            outcome=outcome,
        )


def _find_sql_position(
    finding: StepFinding, failure: SparkFailure, error_class: str
) -> SqlPosition | None:
    """Return the failing expression if Spark located it, and otherwise its first line."""
    step = finding.step
    if step.sql_line is None:
        return None
    text, own_span = step.sql_text, finding.suspect and finding.suspect.find_sql_span()
    span = failure.find_sql_span(text) if error_class == failure.error_class else None
    # Spark locates only the first expression that raised, which may be another one.
    if span and (not own_span or (span[0] < own_span[1] and own_span[0] < span[1])):
        return SqlPosition.from_offsets(text, *span)
    line_number = text.count("\n", 0, own_span[0]) + 1 if own_span else step.sql_line
    line = text.split("\n")[line_number - 1]
    return SqlPosition(line_number, len(line) - len(line.lstrip()) + 1, line.strip(), text)
