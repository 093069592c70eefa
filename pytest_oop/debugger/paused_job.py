"""Pauses a failing job at the prompt, and resumes it with the user's edits and replacements."""

import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from oop_engine import scope
from oop_engine.capture.error_handler import SKIP
from oop_engine.capture.operators import OperatorKind
from oop_engine.capture.output_buffer import has_emitted_output
from oop_engine.capture.task_messages import CaptureConfig, RecordReplacement
from oop_engine.driver.action import Action, PauseHandler, ResumeRequest
from oop_engine.driver.failures import FailedRecord, Group, JobFailed
from oop_engine.driver.policy_scope import PolicyScope
from oop_engine.errors import OopError
from oop_engine.executor.batch_bisection import RowToBatchAdapter
from oop_engine.hot_reload import code_patcher
from oop_engine.hot_reload.source_diff import SourceEdit
from oop_engine.introspection import Location
from oop_engine.lineage import shorten_path
from oop_engine.replay.sandbox import check_side_effect
from oop_engine.runtime.formats.record_origins import LineOriginResolver
from oop_engine.values import placeholders, serializer
from oop_engine.values.arguments import Arguments
from oop_engine.values.record_serializer import deserialize_record
from oop_engine.values.saved_value import get_type_name
from pytest_oop.debugger import post_mortem
from pytest_oop.debugger.source_changes import record_imported_sources


class _StoredReplacement(NamedTuple):
    """A replacement record from `oop repair` or `oop skip`.

    In a later generation a different record may fail at the same position, so the replacement then
    applies only to a record that matches `original_repr`.
    """

    record: object
    original_repr: str
    generation: int


class LiveDebugScope(PauseHandler):
    """Pauses failing jobs for `--oop-live`.

    Edits and replacements apply until the scope closes, since pickles still contain the old code.
    """

    def __init__(self, should_pause: Callable[[], bool] = lambda: True) -> None:
        self.resume_count = 0
        self.edits: tuple[SourceEdit, ...] = ()
        self.replacements: dict[tuple[int, ...], dict[int, _StoredReplacement]] = {}
        self.generation = 0
        """Incremented for each new action and each commit of edits."""
        self._is_resuming = False
        self.imported_sources: dict[str, str] = {}
        """The source of each module's running code, by file."""
        self._should_pause = should_pause

    def override_capture_config(self, config: CaptureConfig) -> CaptureConfig:
        record_imported_sources(self.imported_sources)
        self.generation += not self._is_resuming
        self._is_resuming = False
        replacements = {
            source: [
                RecordReplacement(
                    stored.record,
                    None if stored.generation == self.generation else stored.original_repr,
                )
                for _, stored in sorted(by_position.items())
            ]
            for source, by_position in self.replacements.items()
        }
        return config._replace(edits=self.edits, replacements=replacements)

    def pause_job(self, action: Action, error: JobFailed) -> None:
        policy_scope = scope.get_innermost_scope(PolicyScope)
        is_failure_expected = policy_scope is not None and policy_scope.is_failure_expected
        if is_failure_expected or not self._should_pause():
            return
        if all(group.is_raised_by_spark for group in error.failures.groups):
            return  # No edit or replacement can change a plan, so the job could not be resumed.
        error.is_debugged = True
        if not scope.get_settings().host.has_terminal():
            return
        paused_job = PausedJob(self, action)
        hint = "The job is held: `oop` lists the commands, and `continue` lets it fail."
        try:
            caller_traceback = post_mortem.build_caller_traceback()
            intro = f"{error}\n\n{hint}"
            post_mortem.start_post_mortem(error.failures, caller_traceback, intro, paused_job)
        finally:
            placeholders.proxy_callers.clear()
        if paused_job.resume_request is not None:
            self.resume_count += 1
            self._is_resuming = True
            raise paused_job.resume_request


class PausedJob:
    """A job that is waiting at the prompt. Setting `resume_request` resumes it on exit."""

    def __init__(self, live_scope: LiveDebugScope, action: Action) -> None:
        self.resume_request: ResumeRequest | None = None
        self.imported_sources = live_scope.imported_sources
        self._live_scope = live_scope
        self._action = action

    def list_running_locations(self) -> list[Location]:
        return [
            Location(frame.f_code.co_filename, line, frame.f_code.co_name)
            for frame, line in traceback.walk_stack(sys._getframe())
        ]

    def _require_unchanged_input(self) -> None:
        """Raise if an input file no longer matches its splits, which would lose or cut lines."""
        for step in self._action.lineage.collect_ancestors().values():
            resolver = step.get_first_origin
            if isinstance(resolver, LineOriginResolver) and (path := resolver.find_resized_file()):
                raise OopError(
                    f"the size of {shorten_path(path)} has changed since the job split it: "
                    "undo the change, or run the job again"
                )

    def commit_edits(self, edits: Sequence[SourceEdit], rerun_all: bool) -> None:
        self._require_unchanged_input()
        if rerun_all and self._action.reused_outputs:
            raise OopError(
                f"`oop commit all` cannot recompute {self._action.reused_outputs}: run the job "
                "again, or use `oop commit` to keep what the old code computed"
            )
        code_patcher.apply_edits(edits)
        self._live_scope.edits += tuple(edits)
        self._live_scope.generation += 1
        self.imported_sources.update({edit.file: edit.new_source for edit in edits})
        if rerun_all:  # A rerun shuffle may produce different records.
            self._live_scope.replacements.clear()
        self.resume_request = ResumeRequest(rerun_all)

    def replace_records(
        self, groups: Sequence[Group], selected: FailedRecord | None, replacement: object
    ) -> None:
        """Resume with `replacement` for `selected`, or for every failure in `groups` if `None`."""
        self._require_unchanged_input()
        targets = sorted(
            ((m, g) for g in groups for m in g.iter_failed_records()), key=lambda e: e[0].sort_key
        )
        if selected is not None:
            # One input record may have led to several failures, which are repaired in turn.
            targets = [
                target for target in targets if target[0].sort_key[:-1] == selected.sort_key[:-1]
            ][:1]
            if targets[0][0].sort_key != selected.sort_key:
                raise OopError(f"{selected.origin} has an earlier failure: skip or repair it first")
        for failed_record, group in targets:
            operator = group.snapshots[0].operator
            is_vectorized = operator.function.type_name == get_type_name(RowToBatchAdapter)
            if (
                operator.kind not in OperatorKind.PER_RECORD_KINDS
                or operator.is_builtin
                or is_vectorized
            ):
                raise OopError(f"{operator.name} does not take its records one at a time")
            if has_emitted_output(group.error):
                raise OopError(
                    f"cannot skip or repair the record at {failed_record.origin}: {operator.name} "
                    "has already emitted output for it; edit the function and run `oop commit`"
                )
        serializer.serialize_object(
            replacement, "the record", scope.get_settings().host.should_pickle_by_value
        )
        for failed_record, _ in targets:
            original = deserialize_record(failed_record.serialized_record)
            stored = _StoredReplacement(
                _coerce_replacement(original, replacement),
                repr(failed_record.serialized_record),
                self._live_scope.generation,
            )
            sort_key = failed_record.sort_key
            self._live_scope.replacements.setdefault(sort_key[:-1], {})[sort_key[-1]] = stored
        self.resume_request = ResumeRequest(should_rerun_all=False)

    def connect_placeholder(self, placeholder: object) -> None:
        if not isinstance(placeholder, placeholders.Placeholder):
            raise OopError("the value is a copy, not a placeholder, so it needs no connection")
        if placeholder._handle is None or self._action.call_on_worker is None:
            raise OopError(
                "cannot connect the placeholder: only the embedded engine's workers retain objects"
            )
        placeholders.proxy_callers[placeholder._handle] = partial(
            _call_real_object, self._action.call_on_worker
        )


def _call_real_object(call_on_worker: Callable[..., object], *arguments: object) -> object:
    check_side_effect("an operation on a connected object")
    return call_on_worker(*arguments)


def _coerce_replacement(original: object, replacement: object) -> object:
    """Return `replacement`, converted to `Arguments` if `original` holds a UDF's arguments."""
    if replacement is SKIP or not isinstance(original, Arguments):
        return replacement
    values = replacement if len(original) > 1 else [replacement]
    if not isinstance(values, list | tuple) or len(values) != len(original):
        raise OopError(
            f"the replacement must be a tuple of {len(original)} values: "
            f"{', '.join(original._fields)}"
        )
    return original.replace_values(values)
