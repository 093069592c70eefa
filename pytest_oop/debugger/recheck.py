"""Determines which saved records still fail on the current code."""

import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from oop_engine.capture.operators import Operator, OperatorKind
from oop_engine.capture.snapshot import Snapshot
from oop_engine.driver.failures import FailedRecord, Failures, Group
from oop_engine.errors import OopError
from oop_engine.hot_reload.source_diff import SourceEdit, get_source_diff
from oop_engine.introspection import is_library_file
from oop_engine.lineage import shorten_path
from oop_engine.redaction.redactor import create_redactor
from oop_engine.replay.checkout import list_candidate_paths
from oop_engine.replay.frame_builder import rebuild_operator, use_saved_sources
from oop_engine.replay.runner import (
    ReplayOptions,
    call_operator,
    enter_replay,
    load_failing_call,
)
from oop_engine.text_format import MAX_LINE_WIDTH, format_count
from oop_engine.values.placeholders import Placeholder
from oop_engine.values.saved_value import get_error_message, source_path_resolver
from pytest_oop.debugger import replay_plan
from pytest_oop.debugger.source_changes import SourceChanges, select_effective_edits

NOT_REPRODUCED_MESSAGE = "the saved code also passes on the saved input: rerun the job to check"


class RecheckResult(NamedTuple):
    failed_record: FailedRecord
    error_message: str
    """Empty if the record passes now."""


class RecordRechecker:
    """Replays every saved record of `failures` on the current code, into `results`."""

    def __init__(self, failures: Failures, options: ReplayOptions) -> None:
        self._options = options
        self._failures = failures
        self._changes = SourceChanges([group.snapshots[0] for group in failures.groups])
        self._redirected_paths: dict[str, str] = {}
        self._unapplied_changes: dict[str, None] = {}
        self.results = [
            result for group in failures.groups for result in self._recheck_group(group)
        ]

    @property
    def is_fixed(self) -> bool:
        """Whether every record passes, and the code that ran has all of the edits."""
        has_failure = any(result.error_message for result in self.results)
        return not (has_failure or self._unapplied_changes)

    def _recheck_group(self, group: Group) -> list[RecheckResult]:
        current_results = self._replay_group(group, apply_edits=True)
        is_partial = (
            group.may_be_mutated
            or group.snapshots[0].operator.kind in OperatorKind.PER_PARTITION_KINDS
        )
        if not is_partial or all(result.error_message for result in current_results):
            return current_results
        # The saved input may be incomplete, so a pass counts only if the saved code fails on it.
        saved_results = self._replay_group(group, apply_edits=False)
        return [
            current
            if current.error_message or saved.error_message
            else current._replace(error_message=NOT_REPRODUCED_MESSAGE)
            for current, saved in zip(current_results, saved_results, strict=True)
        ]

    def _replay_group(self, group: Group, apply_edits: bool) -> list[RecheckResult]:
        snapshot = group.snapshots[0]
        files: set[str] = set()

        def record_code_file(file: str) -> str:
            files.add(file)
            return resolve_file(file)

        with use_saved_sources(snapshot.sources):
            resolve_file = source_path_resolver.get()
            source_path_resolver.set(record_code_file)
            calls = _load_calls(group)
        edits = select_effective_edits(self._changes.read_edits(files)) if apply_edits else []
        _require_source_files(files)
        _require_function_definition(snapshot, edits)
        self._unapplied_changes |= dict.fromkeys(self._changes.iter_ineffective_changes(edits))
        for edit in (edit for edit in edits if edit.old_source):
            self._unapplied_changes |= dict.fromkeys(get_source_diff(edit).unsupported_changes)
        with enter_replay(snapshot, self._options._replace(edits=edits)) as redirected_paths:
            messages = list(map(_try_call, calls))
        self._redirected_paths |= redirected_paths
        return list(map(RecheckResult, group.iter_failed_records(), messages, strict=False))

    def format_report(self) -> Iterator[str]:
        redactor = create_redactor(self._failures.get_failure_set().redaction_config)
        failing_results = [result for result in self.results if result.error_message]
        for failed_record, error_message in failing_results:
            yield f"{failed_record.origin}   {redactor.redact_text(error_message, MAX_LINE_WIDTH)}"
        for reason in self._unapplied_changes:
            yield f"An edit was not applied: {redactor.redact_text(reason)}"
        yield from replay_plan.format_redirected_paths(self._redirected_paths)
        if failing_results and any(map(_has_saved_globals, self._failures.groups)):
            yield "Globals whose source is unchanged have the values that the worker had."
        if redacted_count := sum(
            getattr(recheck_result.failed_record.serialized_record, "is_redacted", False)
            for recheck_result in self.results
        ):
            redacted_text = format_count(redacted_count, "record")
            yield f"Secrets were redacted from {redacted_text}, which may change the result."
        unsaved_count = self._failures.count - len(self.results)
        suffix = f"; {unsaved_count:,} more were not saved" if unsaved_count else ""
        if self._unapplied_changes:
            suffix += "; run the job again to check the edits that were not applied"
        saved_text = format_count(len(self.results), "saved record")
        yield f"Still failing: {len(failing_results):,} of {saved_text}{suffix}"


def _require_source_files(files: set[str]) -> None:
    """Raise `OopError` if one of the user's `files` is missing, so that it has no current code."""
    for file in sorted(
        file for file in files if file.endswith(".py") and not is_library_file(file)
    ):
        if not any(map(os.path.isfile, paths := list_candidate_paths(file))):
            raise OopError(f"{shorten_path(paths[0])} is not in this checkout: run the job again")


def _require_function_definition(snapshot: Snapshot, edits: list[SourceEdit]) -> None:
    """Raise `OopError` if `edits` remove the failing function of `snapshot`.

    Otherwise the saved function would run, and its result be reported for the current code.
    """
    file, _, name = snapshot.stack[0].location
    find_definition = re.compile(rf"\bdef\s+{re.escape(name)}\b").search
    for edit in edits:
        if (
            file in (edit.file, *edit.file_aliases)
            and find_definition(edit.old_source)
            and not find_definition(edit.new_source)
        ):
            raise OopError(
                f"{name} is no longer defined in {shorten_path(edit.file)}: run the job again"
            )


def _has_saved_globals(group: Group) -> bool:
    values = (value for frame in group.snapshots[0].stack for value in frame.globals.values())
    return any(value.type_name not in ("function", "module", "type") for value in values)


def _load_calls(group: Group) -> list[Callable[[], object]]:
    """Return the failing call for each saved record, or for each saved window."""
    if group.snapshots[0].operator.kind in OperatorKind.PER_PARTITION_KINDS:
        return list(map(load_failing_call, group.snapshots))
    operator = rebuild_operator(group.snapshots[0].operator)
    return [partial(_call_on_record, operator, record) for record in group.records]


def _call_on_record(operator: Operator, record: object) -> object:
    if isinstance(record, Placeholder):
        raise OopError(f"there is no record to replay: {record!r}")
    return call_operator(operator, record)


def _try_call(call: Callable[[], object]) -> str:
    """Return the error that `call` raises as text, or "" if it returns."""
    try:
        call()
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # `sys.exit` and `pytest.fail` fail a job too.
        return f"{type(error).__name__}: {get_error_message(error)}"
    return ""
