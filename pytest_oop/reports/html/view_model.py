"""Selects what the HTML report shows of each entry, within limits that keep it fast to open."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from html import escape
from typing import NamedTuple

from oop_engine.capture.stack_frames import SavedFrame
from oop_engine.driver.failure_message import (
    format_frame_location,
    format_origin,
    format_record_texts,
)
from oop_engine.driver.manifest import Manifest, SavedFailedRecord, SavedGroup
from oop_engine.text_format import escape_text, truncate_text
from oop_engine.values.saved_value import SavedValue
from pytest_oop.reports.entry import ReportEntry

MAX_PAGE_RECORD_BYTES = 2_000_000
MAX_PAGE_VARIABLE_BYTES = 1_000_000
"""Both limits apply to the whole page, and are divided equally among its groups."""

_MIN_VISIBLE_ITEMS = 3
"""The number of records per group, and variables per frame, shown even over the byte budget."""
_MARKUP_BYTES = 100
_LINES_BEFORE, _LINES_AFTER = 6, 2


class RecordRow(NamedTuple):
    origin: str
    record: str
    message: str


class VariableValue(NamedTuple):
    """A variable's value when one record failed."""

    origin: str
    text: str


class VariableView(NamedTuple):
    name: str
    samples: list[VariableValue]
    """Only one, unless the records' values differ."""


class VariableTable(NamedTuple):
    visible: list[VariableView]
    omitted_count: int


class FrameView(NamedTuple):
    saved_frame: SavedFrame
    location: str
    is_innermost_user_frame: bool
    source: list[tuple[int, str]]
    locals: VariableTable
    globals: VariableTable


class GroupView(NamedTuple):
    saved_group: SavedGroup
    rows: list[RecordRow]
    frames: list[FrameView]


class JobView(NamedTuple):
    entry: ReportEntry
    groups: list[GroupView]

    @property
    def row_count(self) -> int:
        return sum(len(group.rows) for group in self.groups)


def build_job_views(entries: Sequence[ReportEntry]) -> list[JobView]:
    group_count = sum(len(entry.manifest.groups) for entry in entries)
    return [
        JobView(e, [_build_group_view(e.manifest, g, group_count) for g in e.manifest.groups])
        for e in entries
    ]


def _build_group_view(manifest: Manifest, group: SavedGroup, group_count: int) -> GroupView:
    rows = (
        RecordRow(
            format_origin(failed_record.origin, manifest.root_directory),
            _format_record(group, failed_record),
            failed_record.message,
        )
        for failed_record in group.failed_records
    )
    origins = [format_origin(origin, manifest.root_directory) for origin in group.snapshot_origins]
    stacks = [snapshot.stack for snapshot in group.expand_snapshots()]
    byte_budget = MAX_PAGE_VARIABLE_BYTES // (2 * group_count * len(group.first_snapshot.stack))
    frame_views = [
        FrameView(
            frames[0],
            format_frame_location(frames[0], manifest.root_directory),
            depth == group.first_snapshot.user_frame_index,
            _get_source_excerpt(frames[0], manifest),
            _build_variable_table(origins, [frame.locals for frame in frames], byte_budget),
            _build_variable_table(origins, [frame.globals for frame in frames], byte_budget),
        )
        for depth, frames in enumerate(zip(*stacks, strict=True))
    ]
    visible_rows = _take_within_budget(
        rows, _estimate_html_bytes, MAX_PAGE_RECORD_BYTES // group_count
    )
    return GroupView(group, list(visible_rows), frame_views)


def _format_record(group: SavedGroup, failed_record: SavedFailedRecord) -> str:
    (text,) = format_record_texts(group, [failed_record], is_complete=True)
    return_value = failed_record.return_value
    return f"{text}   returned {return_value.text}" if return_value else text


def _get_source_excerpt(frame: SavedFrame, manifest: Manifest) -> list[tuple[int, str]]:
    file, line, _ = frame.location
    first_line = max(frame.first_line, line - _LINES_BEFORE, 1)
    lines = manifest.sources.get(file, "").split("\n", line + _LINES_AFTER)[: line + _LINES_AFTER]
    if not first_line <= line <= len(lines) or not lines[line - 1]:
        return [(line, truncate_text(frame.source_line))] if frame.source_line else []
    # End at a blank line, since the code after it is usually another function.
    last_line = next((end for end in range(line, len(lines)) if not lines[end].strip()), len(lines))
    return [
        (n, truncate_text(lines[n - 1].expandtabs(4))) for n in range(first_line, last_line + 1)
    ]


def _build_variable_table(
    origins: list[str], namespaces: list[dict[str, SavedValue]], byte_budget: int
) -> VariableTable:
    """Return the variables of `namespaces` that fit `byte_budget`, those that differ first."""
    variables = []
    for name in {name: None for namespace in namespaces for name in namespace}:
        texts = [values[name].text if name in values else "(not set)" for values in namespaces]
        samples = list(
            map(VariableValue, origins, (truncate_text(text, 300) for text in texts), strict=False)
        )
        variables.append(VariableView(name, samples if len(set(texts)) > 1 else samples[:1]))
    variables.sort(key=lambda variable: len(variable.samples) == 1)

    def get_size(variable: VariableView) -> int:
        return sum(map(_estimate_html_bytes, variable.samples))

    visible = list(_take_within_budget(variables, get_size, byte_budget))
    return VariableTable(visible, len(variables) - len(visible))


def _estimate_html_bytes(texts: Iterable[str]) -> int:
    return _MARKUP_BYTES + len(escape(escape_text("".join(texts))).encode())


def _take_within_budget[T](
    items: Iterable[T], get_size: Callable[[T], int], byte_budget: int
) -> Iterator[T]:
    for count, item in enumerate(items):
        byte_budget -= get_size(item)
        if byte_budget < 0 and count >= _MIN_VISIBLE_ITEMS:
            return
        yield item
