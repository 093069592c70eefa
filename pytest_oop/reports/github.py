"""Renders GitHub Actions annotations for the failing lines, and the step summary."""

import os
from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

from oop_engine.driver.failure_message import (
    format_details,
    format_headline,
    format_origin,
    format_record_texts,
)
from oop_engine.introspection import Location
from oop_engine.lineage import shorten_path
from oop_engine.text_format import escape_text, format_count, truncate_text
from pytest_oop.reports.entry import ReportEntry
from pytest_oop.reports.failure_summary import FailureCause, format_totals, group_by_cause

MAX_ANNOTATIONS = 10
"""GitHub's limit on the annotations of one level in a step."""
MAX_ANNOTATION_LENGTH = 4096
MAX_SUMMARY_BYTES = 1 << 20
"""GitHub discards a step summary that is larger than this."""

_MAX_ANNOTATION_RECORDS = 3
_MAX_TABLE_ROWS = 50
_MESSAGE_ESCAPES = {ord("%"): "%25", ord("\r"): "%0D", ord("\n"): "%0A"}
_PROPERTY_ESCAPES = _MESSAGE_ESCAPES | {ord(":"): "%3A", ord(","): "%2C"}


class _Annotation(NamedTuple):
    entry: ReportEntry
    location: Location
    title: str
    lines: list[str]


def iter_workflow_commands(
    entries: Sequence[ReportEntry], workspace: str | None = None
) -> Iterator[str]:
    """Yield an error annotation for each failed cause, and a warning for each ignored one."""
    causes = group_by_cause(entries)
    for is_failed, level in ((True, "error"), (False, "warning")):
        annotations = [_annotate_cause(cause) for cause in causes if cause.is_failed is is_failed]
        if is_failed:
            annotations += _annotate_findings(entries)
        for annotation in annotations[:MAX_ANNOTATIONS]:
            yield _format_annotation(level, annotation, workspace)
        if omitted := annotations[MAX_ANNOTATIONS:]:
            yield f"::notice::{format_count(len(omitted), f'more {level}')} in the step summary"


def _annotate_cause(cause: FailureCause) -> _Annotation:
    entry, group = cause.first_occurrence
    outcome = "failed" if cause.is_failed else "lost records"
    lines = [
        cause.error_summary,
        cause.count_summary,
        *format_details(group.details, entry.manifest.root_directory),
    ]
    failed_records = group.failed_records[:_MAX_ANNOTATION_RECORDS]
    for failure, text in zip(
        failed_records, format_record_texts(group, failed_records), strict=True
    ):
        origin = truncate_text(format_origin(failure.origin, entry.manifest.root_directory))
        suffix = f"   returned {failure.return_value.text}" if failure.return_value else ""
        lines.append(f"{origin}   {truncate_text(text)}{truncate_text(suffix)}")
    lines += (f"hint: {hint}" for hint in group.details.hints)
    title = f"{group.first_snapshot.operator.name} {outcome}"
    return _Annotation(entry, group.user_frame.location, title, lines)


def _annotate_findings(entries: Sequence[ReportEntry]) -> Iterator[_Annotation]:
    """Yield an annotation for each line that the findings of an explanation name."""
    for entry in entries:
        if explanation := entry.manifest.explanation:
            title = f"{explanation.title} of {entry.manifest.test}"
            for location in dict.fromkeys(finding.location for finding in explanation.findings):
                if location:
                    lines = [
                        each.text for each in explanation.findings if each.location == location
                    ]
                    yield _Annotation(entry, location, title, lines)


def _format_annotation(level: str, annotation: _Annotation, workspace: str | None) -> str:
    entry, (file, line, _), title, lines = annotation
    root = entry.manifest.root_directory
    # GitHub expects a path relative to the repository root, which may not be pytest's directory.
    path = shorten_path(shorten_path(file, workspace or root), root).replace(os.sep, "/")
    text = entry.append_debug_command("\n".join(map(escape_text, lines)))
    properties = ",".join(
        f"{name}={escape_text(value).translate(_PROPERTY_ESCAPES)}"
        for name, value in (("file", path), ("line", str(line)), ("title", truncate_text(title)))
    )
    message = truncate_text(text, MAX_ANNOTATION_LENGTH).translate(_MESSAGE_ESCAPES)
    return f"::{level} {properties}::{message}"


def render_step_summary(
    entries: Sequence[ReportEntry], byte_budget: int = MAX_SUMMARY_BYTES
) -> str:
    """Return the Markdown summary of `entries`, in at most `byte_budget` bytes.

    User text appears only in HTML blocks without blank lines, where Markdown is not parsed.
    """
    parts = [
        f"### pytest-oop: {format_totals(entries)}\n\n{_render_table(group_by_cause(entries))}\n\n"
    ]
    byte_budget -= len(parts[0].encode()) + 100  # Reserve 100 bytes for the truncation notice.
    if byte_budget < 0:
        return ""
    ordered = sorted(entries, key=lambda entry: not entry.failed)
    for index, entry in enumerate(ordered):
        details = _render_details(entry)
        byte_budget -= len(details.encode())
        if byte_budget < 0:
            parts.append(
                f"There is no room for {format_count(len(ordered) - index, 'more report')}.\n\n"
            )
            break
        parts.append(details)
    return "".join(parts)


def _render_table(causes: Sequence[FailureCause]) -> str:
    rows = [
        f"<tr><td>{'failed' if cause.is_failed else 'ignored'}</td>"
        f"<td>{_render_code(cause.location)}</td><td>{_render_code(cause.error_summary)}</td>"
        f"<td>{cause.record_count:,}</td><td>{len(cause.test_names):,}</td></tr>"
        for cause in causes[:_MAX_TABLE_ROWS]
    ]
    if omitted := causes[_MAX_TABLE_ROWS:]:
        rows.append(f'<tr><td colspan="5">and {len(omitted):,} more</td></tr>')
    header = "<tr><th></th><th>where</th><th>error</th><th>records</th><th>tests</th></tr>"
    return "\n".join(["<table>", header, *rows, "</table>"])


def _render_details(entry: ReportEntry) -> str:
    title = f"{_render_code(entry.manifest.test)} {_render_code(format_headline(entry.manifest))}"
    report = escape(entry.report, quote=False).replace("\n", "&#10;")
    return f"<details><summary>{title}</summary><pre>{report}</pre></details>\n\n"


def _render_code(text: str) -> str:
    return f"<code>{escape(escape_text(truncate_text(text, 300)), quote=False)}</code>"
