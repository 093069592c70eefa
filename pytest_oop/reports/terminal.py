"""Formats the terminal summary, and escapes the captured output of a failed job."""

import re
from collections.abc import Iterator, Sequence

from oop_engine.driver.failure_message import format_headline
from oop_engine.text_format import escape_text
from pytest_oop.reports.entry import ReportEntry, sort_entries
from pytest_oop.reports.failure_summary import group_by_cause

_ANSI_COLOR_PATTERN = re.compile(r"(\x1b\[[\d;]*m)")


def escape_output(text: str) -> str:
    """Escape `text`, which may contain records. Keep ANSI colors, which pytest's log uses."""
    lines = (_ANSI_COLOR_PATTERN.split(line) for line in re.split(r"\r?\n", text.expandtabs()))
    return "\n".join(
        "".join(part if index % 2 else escape_text(part) for index, part in enumerate(parts))
        for parts in lines
    )


def format_ignored_line(entry: ReportEntry) -> str:
    suffix = f"   {entry.command}" if entry.command else ""
    return escape_text(f"{entry.manifest.test}: {format_headline(entry.manifest)}{suffix}")


def format_summary(entries: Sequence[ReportEntry]) -> Iterator[str]:
    """Yield the summary of `entries`: each cause once, then every other entry."""
    entries = sort_entries(entries)
    for cause in group_by_cause(entry for entry in entries if entry.failed):
        yield escape_text(f"{cause.location}: {cause.error_summary}")
        yield escape_text(f"    {cause.count_summary}")
        if command := cause.first_occurrence.entry.command:
            yield escape_text(f"    {command}")
    for entry in (each for each in entries if not (each.failed and each.manifest.groups)):
        yield format_ignored_line(entry)
        hints = dict.fromkeys(hint for each in entry.manifest.groups for hint in each.details.hints)
        yield from (escape_text(f"    hint: {hint}") for hint in hints)
