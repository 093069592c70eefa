"""Formats a manifest as the one-screen report that is also the message of `JobFailed`."""

import re
from collections.abc import Iterator, Sequence

from oop_engine.capture.failure_details import GroupDetails, RowSchema
from oop_engine.capture.operators import OperatorKind
from oop_engine.capture.snapshot import SavedException
from oop_engine.capture.stack_frames import SavedFrame
from oop_engine.capture.task_messages import BREAKPOINT_HIT, FAILED
from oop_engine.driver.explanation import Explanation
from oop_engine.driver.manifest import Manifest, SavedFailedRecord, SavedGroup
from oop_engine.lineage import Origin, shorten_path
from oop_engine.text_format import escape_text, format_count, format_percent, truncate_text
from oop_engine.values.arguments import MissingValue
from oop_engine.values.saved_value import get_type_name

MAX_DISPLAYED_GROUPS = 4
MAX_DISPLAYED_RECORDS = 3
_MAX_MESSAGE_LINES = 6
_MIN_DISPLAYED_COLUMNS = 4
_MIN_UNREAD_COLUMNS = 2
_MAX_READ_COLUMNS = 6
_MAX_COLUMN_WIDTH = 60
_WORD_PATTERN = re.compile(r"\w+")


def format_failure_message(
    manifest: Manifest,
    max_groups: int | None = MAX_DISPLAYED_GROUPS,
    max_records: int = MAX_DISPLAYED_RECORDS,
) -> str:
    """Return the report of `manifest`. If `max_groups` is `None`, rows have all their columns."""
    displayed_groups = manifest.groups[:max_groups]
    if max_groups is not None and len(displayed_groups) > 2:
        max_records = 1 if len(displayed_groups) > 3 else 2
    lines = [format_headline(manifest), ""]
    for group_number, group in enumerate(displayed_groups, 1):
        lines += _format_group_heading(manifest, group_number, group)
        lines += _format_records(manifest, group, max_records, is_complete=max_groups is None)
        lines += (f"    hint: {hint}" for hint in group.details.hints)
    if omitted_groups := manifest.groups[len(displayed_groups) :]:
        group_text = format_count(len(omitted_groups), "more group")
        record_text = format_count(
            sum(group.count for group in omitted_groups), get_record_noun(omitted_groups[0])
        )
        lines.append(f"... and {group_text} ({record_text})")
    if manifest.explanation:
        lines += format_explanation(manifest.explanation, manifest.root_directory)
    return "\n".join(map(escape_text, lines))


def format_headline(manifest: Manifest) -> str:
    if manifest.explanation and not manifest.groups:
        return f"an assertion failed; this is its {manifest.explanation.title}"
    is_failure = manifest.groups[0].outcome == FAILED
    is_breakpoint = manifest.groups[0].outcome == BREAKPOINT_HIT
    groups = {group.operator_id: group for group in reversed(manifest.groups)}
    clauses = []
    steps = [step for step in manifest.steps if step.id in groups]
    for step in steps[:MAX_DISPLAYED_GROUPS]:
        noun = get_record_noun(groups[step.id])
        if not _is_per_record(groups[step.id]) and is_failure:
            clauses.append(f"{step.name} failed")
            continue
        count_text = format_count(step.ignored_count, noun)
        if is_breakpoint:
            clauses.append(f"{count_text} reached the breakpoint in {step.name}")
            continue
        ignored_verb = "was ignored" if step.ignored_count == 1 else "were ignored"
        verb = "failed" if is_failure else ignored_verb
        if manifest.is_lower_bound:
            clauses.append(f"at least {count_text} {verb} in {step.name}")
        elif step.input_count is None:
            clauses.append(f"{count_text} {verb} in {step.name}")
        else:
            input_text = format_count(max(step.input_count, step.ignored_count), noun)
            clauses.append(f"{step.ignored_count:,} of {input_text} {verb} in {step.name}")
    text = "; ".join(clauses) + ("; ..." if len(steps) > MAX_DISPLAYED_GROUPS else "")
    if manifest.violation_reason and len(steps) > 1:
        total_text = format_count(manifest.total, get_record_noun(manifest.groups[0]))
        text += f"; {'at least ' if manifest.is_lower_bound else ''}{total_text} in total"
    if not (is_failure or is_breakpoint or manifest.is_lower_bound):
        key_flags = {step.receives_keys for step in steps}
        unit = "data" if key_flags == {False} else "keys" if all(key_flags) else "data or keys"
        text += f" ({format_percent(manifest.fraction)} of the {unit})"
    return f"{text}, {manifest.violation_reason}" if manifest.violation_reason else text


def get_record_noun(group: SavedGroup) -> str:
    return "row" if group.details.schema else "record"


def _is_per_record(group: SavedGroup) -> bool:
    return group.first_snapshot.operator.kind in OperatorKind.PER_RECORD_KINDS


def _format_group_heading(
    manifest: Manifest, group_number: int, group: SavedGroup
) -> Iterator[str]:
    error, *causes = group.first_snapshot.errors
    noun = get_record_noun(group) if _is_per_record(group) else "failure"
    count_text = format_count(group.count, noun)
    if len({saved_group.operator_id for saved_group in manifest.groups}) > 1:
        count_text += f" in {group.first_snapshot.operator.name}"
    first_line, *detail_lines = format_error(error).split("\n")
    yield f"[{group_number}] {truncate_text(first_line)}   ({count_text})"
    detail_lines += [line for note in error.notes for line in note.split("\n")]
    yield from (f"    | {truncate_text(line)}" for line in detail_lines[:_MAX_MESSAGE_LINES])
    if len(detail_lines) > _MAX_MESSAGE_LINES:
        yield "    | ..."
    yield f"    {format_frame_location(group.user_frame, manifest.root_directory)}"
    if group.user_frame.source_line:
        yield f"        {truncate_text(group.user_frame.source_line)}"
    yield from (
        f"    {truncate_text(line)}"
        for line in format_details(group.details, manifest.root_directory)
    )
    if causes:
        relation = "caused by" if causes[-1].is_explicit_cause else "while handling"
        yield f"    {relation} {truncate_text(format_error(causes[-1]).partition(chr(10))[0])}"


def format_details(details: GroupDetails, root_directory: str) -> Iterator[str]:
    """Yield the lines for a UDF's step, the SQL position, the declared type and the batch id."""
    if step := details.applied_step:
        file = shorten_path(step.location.file, root_directory)
        yield f"applied at {file}:{step.location.line} in {step.name}"
        if step.source_line:
            yield f"    {step.source_line}"
    if details.sql_position:
        yield str(details.sql_position)
    if details.return_type:
        yield f"declared return type: {details.return_type}"
    if details.batch_id is not None:
        yield f"in batch {details.batch_id} of the stream"


def _format_records(
    manifest: Manifest, group: SavedGroup, max_records: int, is_complete: bool
) -> Iterator[str]:
    if group.first_snapshot.operator.kind == OperatorKind.QUERY:
        yield "    (no failing row was identified)"
        return
    new_messages = _find_new_messages(group)
    # Show the first failure, then those with another message, then the earliest.
    indexes = dict.fromkeys([0, *new_messages, *range(len(group.failed_records))])
    displayed_indexes = sorted(list(indexes)[:max_records])
    failed_records = [group.failed_records[index] for index in displayed_indexes]
    origins = [format_origin(failure.origin, manifest.root_directory) for failure in failed_records]
    width = max(map(len, origins))
    texts = format_record_texts(group, failed_records, is_complete)
    is_partition_function = group.first_snapshot.operator.kind in OperatorKind.PER_PARTITION_KINDS
    for index, origin, text in zip(displayed_indexes, origins, texts, strict=True):
        failed_record = group.failed_records[index]
        if not (is_complete and failed_record.column_texts):
            text = truncate_text(" ".join(text.split("\n")))
        if is_partition_function:
            is_record_missing = failed_record.record.type_name == get_type_name(MissingValue)
            text = "(no record to show)" if is_record_missing else f"last record read: {text}"
        yield f"    {origin:<{width}}   {text}"
        step = group.details.applied_step
        if step and step.has_computed_arguments and failed_record.column_texts:
            yield f"    {'':<{width}}   called with {truncate_text(failed_record.record.text)}"
        if failed_record.return_value:
            yield f"    {'':<{width}}   returned {truncate_text(failed_record.return_value.text)}"
        if index in new_messages:
            yield f"    {'':<{width}}   | {truncate_text(new_messages[index])}"
    if group.count > len(failed_records):
        message_count = len(new_messages.keys() - set(displayed_indexes))
        suffix = f", with {format_count(message_count, 'other message')}" if message_count else ""
        yield f"    ... and {group.count - len(failed_records):,} more{suffix}"
    if group.may_be_mutated:
        yield "    (as it stood at the error; the function may have changed it)"


def _find_new_messages(group: SavedGroup) -> dict[int, str]:
    """Return, by index, each record's message that says more than the first and the record do.

    Messages that differ only in a quoted part of the record, as those of `int` do, are the same.
    """
    first_words = set(_WORD_PATTERN.findall(group.error.message))
    indexes_by_message: dict[str, int] = {}
    for index, failure in enumerate(group.failed_records[1:], 1):
        message = failure.message.partition("\n")[0]
        # The last word of a truncated message may be incomplete.
        words = _WORD_PATTERN.findall(message)[: -1 if message.endswith("...") else None]
        if any(word not in first_words and word not in failure.record.text for word in words):
            indexes_by_message.setdefault(message, index)
    return {index: message for message, index in indexes_by_message.items()}


def format_record_texts(
    group: SavedGroup, failed_records: Sequence[SavedFailedRecord], is_complete: bool = False
) -> list[str]:
    """Return the text of each of `failed_records`: its row in aligned columns, or else its repr.

    Unless `is_complete`, a row has only a few columns.
    """
    rows = [failure.column_texts for failure in failed_records if failure.column_texts]
    schema = group.details.schema
    row_texts = iter(_format_rows(schema, rows, is_complete) if schema and rows else ())
    return [next(row_texts) if each.column_texts else _format_repr(each) for each in failed_records]


def _format_repr(failed_record: SavedFailedRecord) -> str:
    return "   in ".join(filter(None, [failed_record.read_fields, failed_record.record.text]))


def _format_rows(schema: RowSchema, rows: list[tuple[str, ...]], is_complete: bool) -> list[str]:
    names = schema.column_names
    read_indexes = [
        i for read in schema.read_columns for i, name in enumerate(names) if name == read
    ]
    read_indexes = list(dict.fromkeys(read_indexes))
    unread_indexes = [index for index, name in enumerate(names) if name not in schema.read_columns]
    if not is_complete:
        del read_indexes[_MAX_READ_COLUMNS:]
        del unread_indexes[max(_MIN_DISPLAYED_COLUMNS - len(read_indexes), _MIN_UNREAD_COLUMNS) :]
    lines = [""] * len(rows)
    for index in (*read_indexes, *unread_indexes):
        cells = [f"{names[index]}={row[index]}" for row in rows]
        if not is_complete:
            cells = [truncate_text(cell, _MAX_COLUMN_WIDTH) for cell in cells]
        width = min(max(map(len, cells)), _MAX_COLUMN_WIDTH)
        separator = "   " if [index] == read_indexes[-1:] else "  "
        lines = [
            line + cell.ljust(width) + separator for line, cell in zip(lines, cells, strict=True)
        ]
    omitted_count = len(names) - len(read_indexes) - len(unread_indexes)
    suffix = f"(+{format_count(omitted_count, 'column')})" if omitted_count else ""
    return [(line + suffix).rstrip() for line in lines]


def format_explanation(explanation: Explanation, root_directory: str) -> Iterator[str]:
    """Yield the findings of `explanation`, then its table of steps."""
    yield from (finding.text for finding in explanation.findings)
    if explanation.findings and explanation.steps:
        yield ""
    table = [
        (
            f"{shorten_path(step.location.file, root_directory)}:{step.location.line}",
            step.name,
            "" if step.row_count is None else f"{step.row_count:,}",
        )
        for step in explanation.steps
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    unit = "rows"
    for (location, name, count), step in zip(table, explanation.steps, strict=True):
        cells = f"{location:<{widths[0]}}   {name:<{widths[1]}}   {count:>{widths[2]}}"
        yield f"{cells} {unit if count else '':<4}   {step.summary}".rstrip()
        unit = "" if count else unit


def format_error(error: SavedException) -> str:
    if error.error_class:
        prefix = f"[{error.error_class}]"
        return f"{prefix} {error.message.removeprefix(prefix).strip()}".strip()
    name = error.type_name.rpartition(".")[2]
    return f"{name}: {error.message}" if error.message else name


def format_frame_location(frame: SavedFrame, root_directory: str) -> str:
    file, line, function = frame.location
    return f"{shorten_path(file, root_directory)}:{line} in {function}"


def format_origin(origin: Origin, root_directory: str) -> str:
    return str(origin.shorten_paths(root_directory))
