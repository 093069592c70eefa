"""Holds the state of a debugger session: the failures, the selected one and its frames."""

from collections.abc import Iterator
from itertools import islice
from types import TracebackType
from typing import TYPE_CHECKING, NamedTuple

from oop_engine.capture import stack_frames
from oop_engine.capture.snapshot import Snapshot
from oop_engine.driver.failures import FailedRecord, Failures, Group
from oop_engine.errors import OopError
from oop_engine.introspection import is_framework_frame
from oop_engine.replay.frame_builder import rebuild_error
from oop_engine.replay.live_step import LiveStep
from oop_engine.replay.runner import ReplayOptions
from oop_engine.values.record_serializer import deserialize_record
from oop_engine.values.saved_value import MAX_RECORD_BYTES, SavedValue, save_value
from pytest_oop.debugger.source_changes import SourceChanges

if TYPE_CHECKING:
    from pytest_oop.debugger.paused_job import PausedJob

NO_FUNCTION_MESSAGE = (
    "no Python function ran: the step is an expression, and only Spark can evaluate it. "
    "Use `oop try EXPR` under --oop-debug, or `pytest-oop make-test`"
)


class SelectedFailure(NamedTuple):
    """The failure being debugged. Without `has_variables`, only its record was saved."""

    number: int
    group: Group
    failed_record: FailedRecord
    snapshot: Snapshot
    has_variables: bool


class DebugSession:
    """The state behind one prompt. `paused_job` is set only in live debugging."""

    def __init__(
        self,
        failures: Failures,
        caller_traceback: TracebackType | None = None,
        paused_job: PausedJob | None = None,
    ) -> None:
        self.failures = failures
        self.groups = failures.groups
        self.paused_job = paused_job
        self.allow_side_effects = False
        self._imported_sources = paused_job.imported_sources if paused_job else {}
        first_snapshots = [self._use_imported_sources(group.snapshots[0]) for group in self.groups]
        self.changes = SourceChanges(
            first_snapshots, self._imported_sources if paused_job else None
        )
        self._caller_entries = [
            e
            for e in stack_frames.iter_traceback_entries(caller_traceback)
            if not is_framework_frame(e.tb_frame)
        ]
        self.select_failure(1)

    @property
    def replay_options(self) -> ReplayOptions:
        allow_hint = "run `oop side-effects on`"
        return ReplayOptions(self.allow_side_effects, allow_hint, self.changes.loaded_edits)

    @property
    def live_step(self) -> LiveStep | None:
        return self.failures.get_failure_set().live_steps.get(self.selected.group.operator_id)

    def require_python_function(self) -> None:
        """Raise `OopError` if Spark itself raised the selected failure."""
        if self.selected.group.is_raised_by_spark:
            raise OopError(NO_FUNCTION_MESSAGE)

    def _use_imported_sources(self, snapshot: Snapshot) -> Snapshot:
        """Return `snapshot` with the sources as they were when imported.

        A worker reads a file at the time of the failure, when it may already have been edited.
        """
        return snapshot._replace(
            sources={
                file: self._imported_sources.get(file, source)
                for file, source in snapshot.sources.items()
            }
        )

    def iter_numbered_groups(self) -> Iterator[tuple[int, Group]]:
        """Yield the number of each group's first failed record, with the group."""
        first_number = 1
        for group in self.groups:
            yield first_number, group
            first_number += group.retained_count

    def select_failure(self, number: int) -> None:
        for first_number, group in self.iter_numbered_groups():
            if first_number <= number < first_number + group.retained_count:
                selected = _build_selected_failure(number, group, number - first_number)
                self.selected = selected._replace(
                    snapshot=self._use_imported_sources(selected.snapshot)
                )
                self.rebuild_frames()
                return
        retained_count = sum(group.retained_count for group in self.groups)
        raise OopError(
            f"the failure number must be from 1 to {retained_count:,}; see `oop failures`"
        )

    def rebuild_frames(self) -> None:
        """Set `error` and `user_frame` from new frames for the selected failure."""
        snapshot = self.selected.snapshot
        self.error = rebuild_error(snapshot)
        worker_entries = list(stack_frames.iter_traceback_entries(self.error.__traceback__))
        self.user_frame = worker_entries[snapshot.user_frame_index].tb_frame
        """The user's innermost failing frame."""
        entries = [*self._caller_entries, *worker_entries]
        self.error.with_traceback(stack_frames.link_traceback_entries(entries))
        if self.selected.failed_record.serialized_row is not None:
            self._define_row_variables()

    def _define_row_variables(self) -> None:
        """Define `row`, `rows` and the live values. A failing function's own variables stay."""
        _, group, failed_record, _, _ = self.selected
        rows = group.rows
        variables = {"row": deserialize_record(failed_record.serialized_row), "rows": rows}
        if (live_step := self.live_step) and group.details.schema:
            self.user_frame.f_globals.update(live_step.frame_globals)
            self.user_frame.f_locals.update({**live_step.frame_locals})
            variables |= live_step.create_dataframes(rows, group.details.schema)
        for name, value in variables.items():
            if group.is_raised_by_spark or name not in self.user_frame.f_locals:
                self.user_frame.f_locals[name] = value


def _build_selected_failure(number: int, group: Group, index: int) -> SelectedFailure:
    *preceding_records, failed_record = islice(group.iter_failed_records(), index + 1)
    origin_snapshots = [
        snapshot for origin, snapshot in group.snapshot_entries if origin == failed_record.origin
    ]
    snapshot_index = sum(
        preceding.origin == failed_record.origin for preceding in preceding_records
    )
    if snapshot_index < len(origin_snapshots):
        return SelectedFailure(number, group, failed_record, origin_snapshots[snapshot_index], True)
    record = (
        failed_record.serialized_record
        if isinstance(failed_record.serialized_record, SavedValue)
        else save_value(deserialize_record(failed_record.serialized_record), MAX_RECORD_BYTES)
    )
    first_snapshot = group.snapshots[0]
    if group.is_raised_by_spark:  # Its variables do not depend on the row.
        snapshot = first_snapshot._replace(record=record)
        return SelectedFailure(number, group, failed_record, snapshot, True)
    record_only_snapshot = first_snapshot._replace(
        record=record,
        window=SavedValue(
            "list", None, placeholder_reason="only the record of this failure was saved"
        ),
        focus_index=None,
        stack=tuple(frame._replace(locals={}) for frame in first_snapshot.stack),
        partition=failed_record.sort_key[-2],
    )
    return SelectedFailure(number, group, failed_record, record_only_snapshot, False)
