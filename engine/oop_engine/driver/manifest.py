"""Redacts a failure set into a manifest, the source of every message, artifact and report."""

import ast
import linecache
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from functools import partial
from itertools import islice
from typing import NamedTuple

from oop_engine.capture.failure_details import GroupDetails
from oop_engine.capture.policy import Policy
from oop_engine.capture.snapshot import (
    SavedException,
    Snapshot,
    SnapshotDelta,
    apply_delta,
    compute_delta,
)
from oop_engine.capture.stack_frames import SavedFrame
from oop_engine.capture.task_messages import MAX_SNAPSHOTS_PER_GROUP
from oop_engine.driver.explanation import Explanation
from oop_engine.driver.failures import FailedRecord, Failures, FailureSet, Group, SnapshotEntry
from oop_engine.driver.read_fields import find_fields, list_field_keys
from oop_engine.driver.record_secrets import get_redaction_name, register_record_secrets
from oop_engine.introspection import is_library_file
from oop_engine.lineage import KeyColumn, Origin, StepMetrics, compute_loss_fraction, shorten_path
from oop_engine.redaction import MASK
from oop_engine.redaction.leak_check import remove_known_secrets
from oop_engine.redaction.redactor import MAX_TEXT_LENGTH, Redactor, create_redactor
from oop_engine.text_format import MAX_LINE_WIDTH, truncate_text
from oop_engine.values.rows import format_column_value
from oop_engine.values.saved_value import (
    MAX_RECORD_BYTES,
    MAX_UNREFERENCED_VALUE_BYTES,
    PYTHON_VERSION,
    SavedValue,
    restore_value,
)
from oop_engine.values.value_repr import format_repr_line

MAX_RECORDS_PER_GROUP = 1000
MAX_RECORD_BYTES_PER_GROUP = 1 << 24
"""After a group's records reach this total, only small records are saved in full."""
_MAX_FIELD_WIDTH = 60


class SavedFailedRecord(NamedTuple):
    sort_key: tuple[int, ...]
    origin: Origin
    record: SavedValue
    message: str
    row: SavedValue | None = None
    return_value: SavedValue | None = None
    column_texts: tuple[str, ...] = ()
    """The repr of each column of `row`, in the order of the group's schema, if it was saved."""
    read_fields: str = ""
    """If `record` is wider than a line, its fields that the failing line names: `qty=0`."""


class SavedGroup(NamedTuple):
    """A redacted group. Snapshots after the first are stored as deltas."""

    operator_id: int
    outcome: str
    count: int  # type: ignore[assignment]
    may_be_mutated: bool
    failed_records: tuple[SavedFailedRecord, ...]
    first_snapshot: Snapshot
    deltas: tuple[SnapshotDelta, ...]
    snapshot_origins: tuple[Origin, ...]
    details: GroupDetails = GroupDetails()

    @property
    def error(self) -> SavedException:
        """The first failure's exception."""
        return self.first_snapshot.errors[0]

    @property
    def user_frame(self) -> SavedFrame:
        """The user's innermost failing frame."""
        return self.first_snapshot.stack[self.first_snapshot.user_frame_index]

    def expand_snapshots(self) -> list[Snapshot]:
        return [
            self.first_snapshot,
            *(apply_delta(self.first_snapshot, delta) for delta in self.deltas),
        ]


class Manifest(NamedTuple):
    """The redacted failures of a job or test, and what is needed to replay them."""

    groups: tuple[SavedGroup, ...]
    steps: tuple[StepMetrics, ...]
    is_lower_bound: bool = False
    max_fraction: float | None = None
    max_count: int | None = None
    violation_reason: str = ""
    sources: dict[str, str] = {}  # noqa: RUF012
    root_directory: str = ""
    """The working directory of the run; paths are shown relative to it."""
    import_path: tuple[str, ...] = ()
    """The `sys.path` entries with user code, relative to `root_directory` where possible."""
    python_version: str = ""
    test: str = ""
    source_excerpts: dict[str, str] = {}  # noqa: RUF012
    """By file, the source of other code in saved values, for another Python version to compile."""
    explanation: Explanation | None = None

    @property
    def total(self) -> int:
        return sum(group.count for group in self.groups)

    @property
    def fraction(self) -> Fraction:
        return compute_loss_fraction(self.steps)


def build_manifest(
    failure_set: FailureSet,
    redactor: Redactor | None = None,
    max_records: int = MAX_RECORDS_PER_GROUP,
    max_snapshots: int = MAX_SNAPSHOTS_PER_GROUP,
) -> Manifest:
    """Redact `failure_set`, keeping at most `max_records` and `max_snapshots` per group."""
    redactor = redactor or create_redactor(failure_set.redaction_config)
    builder = _ManifestBuilder(redactor, max_records, max_snapshots)
    if not redactor.should_hide_records:
        register_record_secrets(failure_set.groups, redactor, max_records)
    manifest = redactor.repeat_until_stable(partial(builder.redact_failure_set, failure_set))
    return remove_known_secrets(manifest, redactor.masker)


class _ManifestBuilder(NamedTuple):
    redactor: Redactor
    max_records: int
    max_snapshots: int

    def redact_failure_set(self, failure_set: FailureSet) -> Manifest:
        sources = {
            file: text
            for group in failure_set.groups
            for file, text in group.snapshots[0].sources.items()
        }
        groups = tuple(map(self._redact_group, failure_set.groups))
        excerpts = {
            file: self.redactor.redact_source(excerpt)
            for file, lines in self.redactor.code_lines.items()
            if not sources.get(file) and (excerpt := _extract_statements(file, lines))
        }
        sources = {file: self.redactor.redact_source(text) for file, text in sources.items()}
        policy, explanation = failure_set.policy, failure_set.explanation
        steps = tuple(
            step._replace(name=self.redactor.redact_source(step.name)) for step in failure_set.steps
        )
        import_path = map(shorten_path, filter(_contains_user_code, map(str, sys.path)))
        return Manifest(
            groups,
            steps,
            failure_set.is_lower_bound,
            None if policy.max_fraction is None else float(policy.max_fraction),
            policy.max_count,
            failure_set.violation_reason,
            # A test's source may contain its records as literals.
            {} if self.redactor.should_hide_records else sources,
            os.getcwd(),
            tuple(import_path),
            PYTHON_VERSION,
            source_excerpts=excerpts,
            explanation=explanation and self._redact_explanation(explanation),
        )

    def _redact_explanation(self, explanation: Explanation) -> Explanation:
        redactor = self.redactor
        return explanation._replace(
            findings=tuple(
                finding._replace(text=redactor.redact_text(finding.text))
                for finding in explanation.findings
            ),
            steps=tuple(
                step._replace(
                    name=redactor.redact_source(step.name),
                    summary=redactor.redact_text(step.summary),
                )
                for step in explanation.steps
            ),
        )

    def _redact_group(self, group: Group) -> SavedGroup:
        snapshot_entries = group.snapshot_entries[: self.max_snapshots]
        first_snapshot, *remaining_snapshots = (
            self._redact_snapshot(snapshot) for _, snapshot in snapshot_entries
        )
        return SavedGroup(
            group.operator_id,
            group.outcome,
            group.count,
            group.may_be_mutated,
            tuple(self._redact_failed_records(group)),
            first_snapshot,
            tuple(compute_delta(first_snapshot, snapshot) for snapshot in remaining_snapshots),
            tuple(self._redact_origin(origin) for origin, _ in snapshot_entries),
            self._redact_details(group.details),
        )

    def _redact_details(self, details: GroupDetails) -> GroupDetails:
        mask_text = self.redactor.masker.mask_text
        if schema := details.schema:
            schema = schema._replace(schema_json=mask_text(schema.schema_json))
        if position := details.sql_position:
            query = mask_text(position.query)
            position = position._replace(
                fragment=mask_text(position.fragment),
                # Like a test's source, a query may contain its records as literals.
                query="" if self.redactor.should_hide_records else query,
            )
        if step := details.applied_step:
            redact_source = self.redactor.redact_source
            step = step._replace(
                name=redact_source(step.name), source_line=redact_source(step.source_line)
            )
        hints = tuple(map(mask_text, details.hints))
        return details._replace(
            schema=schema, sql_position=position, hints=hints, applied_step=step
        )

    def _redact_failed_records(self, group: Group) -> Iterator[SavedFailedRecord]:
        remaining_bytes = MAX_RECORD_BYTES_PER_GROUP
        snapshot = group.snapshots[0]
        frame = self._redact_frame(snapshot.stack[snapshot.user_frame_index], snapshot.sources)
        field_keys = list_field_keys(frame)
        for failed_record in islice(group.iter_failed_records(), self.max_records):
            max_bytes = MAX_RECORD_BYTES if remaining_bytes > 0 else MAX_UNREFERENCED_VALUE_BYTES
            record = self.redactor.redact_record(failed_record.serialized_record, max_bytes)
            row, return_value = (
                None if value is None else self.redactor.redact_record(value, max_bytes)
                for value in (failed_record.serialized_row, failed_record.serialized_return_value)
            )
            remaining_bytes -= sum(
                map(len, {v.data or b"" for v in (record, row, return_value) if v})
            )
            yield SavedFailedRecord(
                failed_record.sort_key,
                self._redact_origin(failed_record.origin),
                record,
                self.redactor.redact_text(failed_record.message, 200),
                row,
                return_value,
                self._format_columns(row) if row and group.details.schema else (),
                self._format_read_fields(record, field_keys),
            )

    def _format_read_fields(self, redacted_record: SavedValue, keys: list[str | int]) -> str:
        if len(redacted_record.text) <= MAX_LINE_WIDTH or redacted_record.data is None:
            return ""
        texts = (
            self.redactor.redact_text(f"{path}={format_repr_line(value, MAX_TEXT_LENGTH)}")
            for path, value in find_fields(restore_value(redacted_record), keys)
        )
        return "  ".join(truncate_text(text, _MAX_FIELD_WIDTH) for text in texts)

    def _format_columns(self, redacted_row: SavedValue) -> tuple[str, ...]:
        values = restore_value(redacted_row)
        texts = map(format_column_value, values if isinstance(values, tuple) else ())
        return tuple(self.redactor.redact_text(text, 200) for text in texts)

    def _redact_origin(self, origin: Origin) -> Origin:
        if origin.file is not None and ("://" in origin.file or "=" in origin.file):
            return origin._replace(file=self.redactor.masker.mask_text(origin.file))
        if not (origin.key or origin.sides):
            return origin
        return origin._replace(
            key=tuple(map(self._redact_key_column, origin.key)),
            sides=tuple(map(self._redact_origin, origin.sides)),
        )

    def _redact_key_column(self, column: KeyColumn) -> KeyColumn:
        if self.redactor.masker.is_secret_name(column.name):
            self.redactor.masker.register_secret(column.text.strip("'\""))
            return column._replace(text=repr(MASK))
        return column._replace(text=self.redactor.redact_text(column.text, 200))

    def _redact_snapshot(self, snapshot: Snapshot) -> Snapshot:
        redact_value = self.redactor.redact_value
        return snapshot._replace(
            stack=tuple(self._redact_frame(frame, snapshot.sources) for frame in snapshot.stack),
            record=snapshot.record and redact_value(snapshot.record),
            window=redact_value(snapshot.window)._replace(text=""),
            chain=tuple(
                saved._replace(
                    name=self.redactor.redact_source(saved.name),
                    function=redact_value(saved.function)._replace(text=""),
                    parameter=redact_value(saved.parameter),
                )
                for saved in snapshot.chain
            ),
            errors=tuple(
                self._redact_exception(error, snapshot.sources) for error in snapshot.errors
            ),
            sources={},
        )

    def _redact_frame(self, frame: SavedFrame, sources: dict[str, str]) -> SavedFrame:
        redact_value = self.redactor.redact_value
        return frame._replace(
            source_line=self.redactor.redact_source(frame.source_line),
            locals={
                name: redact_value(saved, get_redaction_name(name, frame, sources))
                for name, saved in frame.locals.items()
            },
            globals={name: redact_value(saved, name) for name, saved in frame.globals.items()},
        )

    def _redact_exception(
        self, saved_error: SavedException, sources: dict[str, str]
    ) -> SavedException:
        return saved_error._replace(
            value=self.redactor.redact_value(saved_error.value)._replace(text=""),
            message=self.redactor.redact_text(saved_error.message),
            notes=tuple(map(self.redactor.redact_text, saved_error.notes)),
            stack=tuple(self._redact_frame(frame, sources) for frame in saved_error.stack),
        )


def _extract_statements(file: str, line_numbers: set[int]) -> str:
    """Return the source of `file`, blank but for the top-level statements at `line_numbers`.

    The rest of the file may hold credentials that no rule recognizes.
    """
    lines = linecache.getlines(file)
    excerpt = ["\n"] * len(lines)
    with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        for statement in ast.parse("".join(lines)).body:
            decorators = getattr(statement, "decorator_list", ())
            start, end = min(node.lineno for node in (statement, *decorators)), statement.end_lineno
            is_future = isinstance(statement, ast.ImportFrom) and statement.module == "__future__"
            if is_future or any(start <= number <= (end or 0) for number in line_numbers):
                excerpt[start - 1 : end] = lines[start - 1 : end]
    return "".join(excerpt).rstrip()


def _contains_user_code(directory: str) -> bool:
    return os.path.isdir(directory) and not is_library_file(os.path.join(directory, ""))


def restore_failures(manifest: Manifest) -> Failures:
    """Rebuild `Failures` from the records and snapshots that `manifest` retains."""
    groups = tuple(
        Group(
            saved.operator_id,
            saved.outcome,
            saved.count,
            saved.failed_records[0].sort_key,
            tuple(
                SnapshotEntry(origin, snapshot._replace(sources=manifest.sources))
                for origin, snapshot in zip(
                    saved.snapshot_origins, saved.expand_snapshots(), strict=True
                )
            ),
            partial(_iter_failed_records, saved),
            saved.may_be_mutated,
            len(saved.failed_records),
            saved.details,
        )
        for saved in manifest.groups
    )
    limits = manifest.max_fraction, manifest.max_count
    policy = Policy() if limits == (None, None) else Policy.create_relaxed(*limits)
    failure_set = FailureSet(
        groups,
        manifest.steps,
        manifest.fraction,
        manifest.is_lower_bound,
        policy,
        manifest.violation_reason,
        explanation=manifest.explanation,
    )
    return Failures(lambda: failure_set)


def _iter_failed_records(saved_group: SavedGroup) -> Iterator[FailedRecord]:
    for sort_key, origin, record, message, row, return_value, *_ in saved_group.failed_records:
        yield FailedRecord(sort_key, origin, record, message, row, return_value)
