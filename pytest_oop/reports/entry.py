"""Defines `ReportEntry`, the input of every report format."""

import json
import shlex
import sys
from collections.abc import Iterable
from typing import NamedTuple

from oop_engine.capture.task_messages import FAILED
from oop_engine.driver.failure_message import format_failure_message
from oop_engine.driver.manifest import Manifest
from oop_engine.text_format import escape_text
from pytest_oop.artifacts import archive


class ReportEntry(NamedTuple):
    """One failed job, one explained assertion, or the records that one test ignored."""

    manifest: Manifest
    artifact: str | None
    failed: bool

    @property
    def command(self) -> str | None:
        """The command that debugs the artifact, or shows one that has no failure to debug."""
        if not self.artifact:
            return None
        path = f"./{self.artifact}" if self.artifact.startswith("-") else self.artifact
        return f"pytest-oop {self._subcommand} {_quote_path(path)}"

    @property
    def _subcommand(self) -> str:
        return "debug" if self.manifest.groups else "show"

    @property
    def report(self) -> str:
        """The failure message, followed by the debug command."""
        return self.append_debug_command(format_failure_message(self.manifest))

    def append_debug_command(self, text: str) -> str:
        if not self.command:
            return text
        return f"{text}\n\n{self._subcommand} it:  {escape_text(self.command)}"

    @classmethod
    def read_from_artifact(cls, artifact: str) -> ReportEntry:
        """Return the entry for the file `artifact`, without unpickling."""
        manifest = archive.read_artifact(artifact)
        has_failed_group = any(group.outcome == FAILED for group in manifest.groups)
        is_failed = has_failed_group or bool(manifest.violation_reason or manifest.explanation)
        return cls(manifest, artifact, is_failed)

    def to_json(self) -> str:
        return json.dumps([archive.encode_manifest(self.manifest), self.artifact, self.failed])

    @classmethod
    def from_json(cls, text: str) -> ReportEntry:
        manifest, artifact, is_failed = json.loads(text)
        return cls(archive.decode_manifest(manifest), artifact, is_failed)


def _quote_path(path: str) -> str:
    if sys.platform == "win32":  # cmd.exe has no single quotes, and a Windows path has no `"`.
        return path if shlex.quote(path) == path else f'"{path}"'
    return shlex.quote(path)


def sort_entries(entries: Iterable[ReportEntry]) -> list[ReportEntry]:
    """Return `entries` in an order that is independent of xdist scheduling and shard order."""

    def get_sort_key(entry: ReportEntry) -> tuple[str, bool, int, str]:
        artifact = entry.artifact or ""  # A test's later artifacts have longer names.
        return entry.manifest.test, not entry.failed, len(artifact), artifact

    return sorted(entries, key=get_sort_key)
