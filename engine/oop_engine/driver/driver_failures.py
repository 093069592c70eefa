"""Builds the failures that are found on the driver, in the form in which tasks report theirs."""

import linecache
from array import array
from collections.abc import Iterable, Mapping, Sequence
from types import FrameType, TracebackType
from typing import NamedTuple

from oop_engine.capture.failure_details import GroupDetails, RecordDetails, RowSchema, SqlPosition
from oop_engine.capture.input_reader import PartitionKey, RecordWindow
from oop_engine.capture.operators import Operator, OperatorKind
from oop_engine.capture.snapshot import SavedException, Snapshot, SnapshotBuilder, save_operator
from oop_engine.capture.stack_frames import SavedFrame
from oop_engine.capture.task_messages import (
    FAILED,
    MAX_SNAPSHOTS_PER_GROUP,
    FailureBatch,
    GroupKey,
    TaskMetrics,
)
from oop_engine.driver.action import Action
from oop_engine.driver.task_report import TaskReport
from oop_engine.introspection import Location, is_library_file
from oop_engine.lineage import DRIVER_PARTITION, Origin, Step
from oop_engine.values.arguments import MISSING
from oop_engine.values.placeholders import Placeholder
from oop_engine.values.record_serializer import RecordSerializer
from oop_engine.values.rows import create_row
from oop_engine.values.saved_value import (
    MAX_RECORD_BYTES,
    MAX_VALUE_BYTES,
    get_error_message,
    get_type_name,
    is_mutable,
    save_value,
)


class DriverFailure(NamedTuple):
    """One failing record, as the argument of `build_failure_batch`."""

    record: object
    origin: Origin | None = None
    """By default, the origin of `position` in the batch's source."""
    position: int | None = None
    """Identifies the record within the operator's input, and orders it. By default, its index."""
    message: str | None = None
    """By default, the message of the batch's error."""
    row: tuple[object, ...] | None = None
    """The step's whole input row, from `create_row`."""
    return_value: object = MISSING
    """What the function returned, if that is what failed."""


class FailedRow(NamedTuple):
    """One failing row, as the argument of `report_failed_rows`. See `DriverFailure`."""

    values: Mapping[str, object] | Sequence[object]
    """By column name, or in the order of the schema, whose names may repeat."""
    origin: Origin = Origin()
    position: int | None = None
    message: str | None = None


def build_failure_batch(
    operator: Operator,
    error: BaseException,
    failures: Sequence[DriverFailure],
    *,
    error_class: str = "",
    details: GroupDetails | None = None,
    stack: Sequence[Location] = (),
    frame: FrameType | None = None,
    source: PartitionKey | None = None,
    partition: int = DRIVER_PARTITION,
    total_count: int = 0,
    outcome: str = FAILED,
) -> FailureBatch:
    """Return one group, in which each of `failures` made `operator` raise `error`.

    The saved stack is the traceback of `error`. If no Python code raised it, give `stack`, the
    user's lines from the outermost, and optionally the live `frame` of the last, for its variables.
    `total_count` includes the failures that were counted but not collected.
    """
    failures_by_position = {
        index if failure.position is None else failure.position: failure
        for index, failure in enumerate(failures)
    }
    positions = array("q", sorted(failures_by_position))
    failures = [failures_by_position[position] for position in positions]
    messages = [failure.message or get_error_message(error) for failure in failures]
    first_snapshot = _build_snapshot(operator, error, failures[0].record, stack, frame, partition)
    saved_error, *causes = first_snapshot.errors
    snapshots = {
        position: first_snapshot._replace(
            record=save_value(failure.record, MAX_RECORD_BYTES),
            errors=(saved_error._replace(message=message, error_class=error_class), *causes),
        )
        for position, failure, message in zip(
            positions[:MAX_SNAPSHOTS_PER_GROUP], failures, messages, strict=False
        )
    }
    locations = tuple(saved_frame.location for saved_frame in first_snapshot.stack)
    serialize = RecordSerializer().serialize_record
    return FailureBatch(
        GroupKey(operator.id, outcome, get_type_name(type(error)), locations, error_class),
        partition,
        positions,
        source or PartitionKey(operator.id, partition),
        positions,
        RecordSerializer.pack_records([serialize(each.record) for each in failures], messages),
        snapshots,
        may_be_mutated=not stack and any(is_mutable(failure.record) for failure in failures),
        details=details or GroupDetails(),
        record_details=tuple(
            RecordDetails(
                failure.origin,
                None if failure.row is None else serialize(failure.row),
                None if failure.return_value is MISSING else serialize(failure.return_value),
            )
            for failure in failures
        ),
        omitted_count=max(total_count - len(failures), 0),
    )


def _build_snapshot(
    operator: Operator,
    error: BaseException,
    record: object,
    stack: Sequence[Location],
    frame: FrameType | None,
    partition: int,
) -> Snapshot:
    traceback = None if stack else error.__traceback__
    if stack and frame is not None:
        traceback = TracebackType(None, frame, frame.f_lasti, stack[-1].line)
    # Spark's exception refers to the JVM, so only its class and its message can be saved.
    is_spark_error = operator.kind in OperatorKind.SPARK_KINDS
    snapshot = SnapshotBuilder().build_snapshot(
        Exception() if is_spark_error else error,
        traceback,
        record,
        RecordWindow([record], 0),
        (save_operator(operator),),
        0,
        partition,
    )
    if is_spark_error:
        snapshot = snapshot._replace(errors=(_save_error_type(type(error)),))
    if not stack:
        return snapshot
    frames = [
        SavedFrame(
            location,
            linecache.getline(location.file, location.line).strip(),
            is_library=is_library_file(location.file),
        )
        for location in stack
    ]
    if frame is not None:
        frames[-1] = snapshot.stack[-1]
    if all(saved_frame.is_library for saved_frame in frames):  # The user's package is installed.
        frames[0] = frames[0]._replace(is_library=False)
    files = {saved_frame.location.file for saved_frame in frames if not saved_frame.is_library}
    sources = {file: "".join(linecache.getlines(file)) for file in sorted(files)}
    return snapshot._replace(stack=tuple(frames), sources=snapshot.sources | sources)


def _save_error_type(error_type: type[BaseException]) -> SavedException:
    builtin_base = next(base for base in error_type.__mro__ if base.__module__ == "builtins")
    saved_type = save_value(error_type, MAX_VALUE_BYTES)
    return SavedException(get_type_name(error_type), builtin_base.__name__, "", (), saved_type)


def report_failed_rows(
    action: Action,
    step: Step,
    location: Location,
    error: BaseException,
    rows: Iterable[FailedRow | tuple[Mapping[str, object] | Sequence[object], Origin]],
    *,
    schema: RowSchema | None,
    error_class: str = "",
    message: str | None = None,
    input_count: int | None = None,
    total_count: int = 0,
    frame: FrameType | None = None,
    sql_position: SqlPosition | None = None,
    batch_id: int | None = None,
    hints: Iterable[str] = (),
    outcome: str = FAILED,
) -> None:
    """Add to `action` the `rows` on which Spark raised `error` in `step`, built at `location`.

    Call it once for each error class, then call `action.enforce_policy`. `message` replaces the
    text of `error`, and `input_count` is the number of rows that `step` received. Without `rows`,
    the report says that none was identified, and `hints` should say what was tried.
    """
    failures = []
    for values, origin, position, row_message in (FailedRow(*row) for row in rows):
        assert schema is not None, "rows need a schema"
        if isinstance(values, Mapping):
            values = [values[name] for name in schema.column_names]
        row = create_row(schema.column_names, values)
        failures.append(DriverFailure(row, origin, position, row_message or message, row))
    kind = OperatorKind.EXPRESSION if failures else OperatorKind.QUERY
    function = Placeholder("Spark expression", "only Spark can evaluate it")
    missing_row = Placeholder("row", "no failing row was identified")
    batch = build_failure_batch(
        Operator(kind, step.name, function, step.id, location),
        error,
        failures or [DriverFailure(missing_row, Origin(), message=message)],
        error_class=error_class,
        details=GroupDetails(schema, sql_position, batch_id=batch_id, hints=tuple(hints)),
        stack=[location],
        frame=frame,
        total_count=total_count,
        outcome=outcome,
    )
    action.tracker.register_lineage(step)
    input_counts = {} if input_count is None else {batch.source: input_count}
    retained_batches = action.add_failure_batch(batch)
    action.add_task_report(TaskReport.from_task(TaskMetrics(input_counts), retained_batches, ()))
