"""Formats the output lines of the read-only `oop` debugger commands."""

from collections.abc import Iterator, Sequence
from itertools import islice

from oop_engine.capture import stack_frames
from oop_engine.capture.input_reader import PartitionKey, RecordBatch
from oop_engine.capture.operators import OperatorKind
from oop_engine.driver.failure_message import format_error, format_frame_location
from oop_engine.driver.failures import Group
from oop_engine.errors import OopError, SideEffectRefused
from oop_engine.lineage import StepKind
from oop_engine.replay.frame_builder import use_saved_sources
from oop_engine.replay.live_step import TrialResult
from oop_engine.replay.runner import (
    enter_replay,
)
from oop_engine.text_format import format_count, truncate_text
from oop_engine.values.record_serializer import deserialize_record
from oop_engine.values.rows import format_column_value
from oop_engine.values.saved_value import SavedValue, restore_value
from oop_engine.values.value_repr import format_repr_line
from pytest_oop.debugger import replay_plan
from pytest_oop.debugger.debug_session import DebugSession

MAX_LISTED_RECORDS = 10


def format_selected_record(session: DebugSession) -> Iterator[str]:
    _, group, failed_record, snapshot, has_variables = session.selected
    record = deserialize_record(failed_record.serialized_record)
    yield f"record:    {format_repr_line(record, 2000)}"
    yield f"origin:    {failed_record.origin}"
    yield f"operator:  {snapshot.operator.name}"
    if group.may_be_mutated:
        yield "(as it stood at the error; the function may have changed it)"
    if not has_variables:
        yield "(only the record was saved, not the variables: `step` runs it again)"


def format_failure_list(session: DebugSession) -> Iterator[str]:
    for first_number, group in session.iter_numbered_groups():
        snapshot = group.snapshots[0]
        error_text = truncate_text(format_error(snapshot.errors[0]))
        noun = "row" if group.details.schema else "record"
        yield f"{error_text}   ({format_count(group.count, noun)})"
        location = format_frame_location(snapshot.stack[snapshot.user_frame_index], "")
        yield f"    {location}, {group.operator}"
        listed_records = islice(group.iter_failed_records(), MAX_LISTED_RECORDS)
        for number, failed_record in enumerate(listed_records, first_number):
            marker = ">" if number == session.selected.number else " "
            record_text = format_repr_line(deserialize_record(failed_record.serialized_record), 100)
            yield f"  {marker} {number:>3}  {failed_record.origin}   {record_text}"
        if group.retained_count > MAX_LISTED_RECORDS:
            yield f"    ... up to {first_number + group.retained_count - 1}"


def format_trial_results(
    group: Group, row_results: Sequence[TrialResult], overall_result: TrialResult
) -> Iterator[str]:
    """`row_results` are those of the first rows of `group`, and `overall_result` that of all."""
    read_columns = group.details.schema.read_columns if group.details.schema else ()
    for origin, row, result in zip(group.origins, group.rows, row_results, strict=False):
        inputs = "  ".join(f"{name}={format_column_value(row[name], 60)}" for name in read_columns)
        outputs = ", ".join(format_column_value(value, 100) for value in result.values)
        yield f"{origin}   {inputs}   -> {truncate_text(result.error_message or outputs)}"
    count_text = format_count(group.retained_count, "row")
    if overall_result.error_message:
        message = truncate_text(overall_result.error_message)
        yield f"It still fails on at least one of the {count_text}: {message}"
    else:
        yield f"No error on the {count_text}."


def format_variable_diff(session: DebugSession) -> Iterator[str]:
    session.require_python_function()
    group = session.selected.group
    base_stack, *compared_stacks = [snapshot.stack for snapshot in group.snapshots]
    if not compared_stacks:
        raise OopError("this group has one snapshot, so there is nothing to compare it with")
    differing_keys = {
        change[:3]
        for stack in compared_stacks
        for change in stack_frames.diff_stacks(base_stack, stack)
    }
    for depth, frame in enumerate(base_stack):
        if frame.is_library:
            continue
        yield format_frame_location(frame, "")
        for _, is_global, name in sorted(key for key in differing_keys if key[0] == depth):
            yield f"    {name}"
            for origin, snapshot in group.snapshot_entries:
                saved_frame = snapshot.stack[depth]
                variables = saved_frame.globals if is_global else saved_frame.locals
                yield f"        {origin}   {_format_saved_value(variables.get(name))}"
        for name, value in frame.locals.items():
            if (depth, False, name) not in differing_keys:
                yield f"    {name} is the same in all: {_format_saved_value(value)}"


def _format_saved_value(value: SavedValue | None) -> str:
    return "(not set)" if value is None else format_repr_line(restore_value(value), 120)


def format_pipeline(session: DebugSession) -> Iterator[str]:
    snapshot = session.selected.snapshot
    steps = session.failures.get_failure_set().steps
    partitioner_ids = {
        parent for step in steps if step.kind == StepKind.SHUFFLE for parent in step.parent_ids
    }
    steps = tuple(step for step in steps if step.id not in partitioner_ids or step.ignored_count)
    values: dict[int, str] = {}
    notes = []
    try:
        _add_operator_inputs(session, values)
    except SideEffectRefused as error:
        notes.append(f"Some values are missing: {error}")
    width = max(len(step.name) for step in steps)
    for step in steps:
        marker = ">" if step.id == snapshot.operator.id else " "
        labeled_counts = ((step.input_count, "in"), (step.ignored_count or None, "lost"))
        counts = ", ".join(
            f"{count:,} {label}" for count, label in labeled_counts if count is not None
        )
        value = f"   <- {values[step.id]}" if step.id in values else ""
        yield f"{marker} {step.name:<{width}}   {counts}{value}".rstrip()
    yield from notes


def _add_operator_inputs(session: DebugSession, values: dict[int, str]) -> None:
    """Add each operator's input for the selected record to `values`, by running those upstream."""
    snapshot = session.selected.snapshot
    selected_record = deserialize_record(session.selected.failed_record.serialized_record)
    values[snapshot.operator.id] = format_repr_line(selected_record, 100)
    window = restore_value(snapshot.window)
    if not isinstance(window, list) or snapshot.focus_index not in range(len(window)):
        return
    records = window[snapshot.focus_index :][:1]
    with use_saved_sources(snapshot.sources):
        operators = replay_plan.rebuild_operators(snapshot, 0, snapshot.failing_index)
    with enter_replay(snapshot, session.replay_options._replace(edits=())):
        for operator in operators:
            suffix = f" and {len(records) - 3:,} more" if len(records) > 3 else ""
            values[operator.id] = ", ".join(format_repr_line(r, 100) for r in records[:3]) + suffix
            if operator.kind not in OperatorKind.PER_RECORD_KINDS:
                break
            batch = RecordBatch(PartitionKey(0, snapshot.partition), records)
            inputs = [(snapshot.partition, [batch])]
            records = replay_plan.ReplayPlan([operator], 0, inputs).run(lambda text: None)
