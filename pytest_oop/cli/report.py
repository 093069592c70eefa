"""The `show` and `report` commands, which read manifests and unpickle nothing."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from oop_engine.driver.failure_message import (
    format_failure_message,
    format_frame_location,
    format_origin,
)
from oop_engine.driver.manifest import MAX_RECORDS_PER_GROUP, Manifest
from oop_engine.errors import OopError
from oop_engine.text_format import escape_text, truncate_text
from pytest_oop.artifacts.archive import BadArtifact
from pytest_oop.reports import terminal
from pytest_oop.reports.entry import ReportEntry
from pytest_oop.reports.failure_summary import format_totals
from pytest_oop.reports.writer import write_reports


def show_artifact(arguments: Namespace) -> int:
    entry = ReportEntry.read_from_artifact(arguments.file)
    manifest = entry.manifest
    lines = [
        escape_text(manifest.test),
        format_failure_message(manifest, None, MAX_RECORDS_PER_GROUP)
        if arguments.all
        else format_failure_message(manifest),
    ]
    if arguments.locals:
        lines += map(escape_text, _format_stacks(manifest))
    print(entry.append_debug_command("\n".join(lines)))
    return 0


def _format_stacks(manifest: Manifest) -> Iterator[str]:
    for number, group in enumerate(manifest.groups, 1):
        yield ""
        yield f"[{number}] at {format_origin(group.snapshot_origins[0], manifest.root_directory)}"
        for frame in group.first_snapshot.stack:
            yield f"    {format_frame_location(frame, manifest.root_directory)}"
            yield f"        {frame.source_line}"
            for name, value in frame.locals.items() if not frame.is_library else ():
                yield f"        {name} = {truncate_text(value.text)}"


def report_artifacts(arguments: Namespace) -> int:
    """Report the readable artifacts. Return 2 if one is damaged or a report cannot be written."""
    files = {
        os.path.realpath(file): file for path in arguments.dirs for file in _find_artifacts(path)
    }
    entries = []
    for file in files.values():
        try:
            entries.append(ReportEntry.read_from_artifact(str(file)))
        except BadArtifact as error:
            print(f"pytest-oop: {escape_text(str(error))}", file=sys.stderr)
    print(*terminal.format_summary(entries), format_totals(entries), sep="\n")
    is_written = write_reports(
        entries,
        arguments.html,
        arguments.json,
        junit_path=arguments.junitxml,
        github=arguments.github,
    )
    return 0 if is_written and len(entries) == len(files) else 2


def _find_artifacts(path: str) -> list[Path]:
    if os.path.isfile(path):
        return [Path(path)]

    def raise_walk_error(error: OSError) -> None:
        raise OopError(f"cannot search {error.filename} for artifacts: {error.strerror}")

    return sorted(
        Path(directory, name)
        for directory, _, names in os.walk(path, onerror=raise_walk_error)
        for name in names
        if name.endswith(".oop") and not name.startswith("._")  # macOS metadata.
    )
