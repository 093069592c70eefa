"""Builds the snapshot of a failure: its frames, variables, record, window and operator chain."""

import linecache
import os
import sys
from collections.abc import Iterator
from types import TracebackType
from typing import NamedTuple

from oop_engine.capture import comprehension_variables, stack_frames
from oop_engine.capture.input_reader import RecordWindow
from oop_engine.capture.operators import Operator
from oop_engine.capture.stack_frames import SavedFrame, SavedStack
from oop_engine.exception_state import get_notes
from oop_engine.introspection import (
    Location,
    collect_code_names,
    get_frame_package,
    is_code_value,
    is_framework_frame,
    is_generated_file,
    is_library_file,
    is_native_file,
    is_user_frame,
)
from oop_engine.values.arguments import MISSING
from oop_engine.values.saved_value import (
    MAX_MESSAGE_LENGTH,
    MAX_RECORD_BYTES,
    MAX_UNREFERENCED_VALUE_BYTES,
    MAX_VALUE_BYTES,
    SavedValue,
    get_error_message,
    get_type_name,
    save_value,
)

MAX_FRAMES = 60
"""A deeper stack, as in infinite recursion, is saved without its middle frames."""
MAX_CAUSES = 10
MAX_GROUP_MEMBERS = 20


class SavedException(NamedTuple):
    """One exception of a cause chain."""

    type_name: str
    builtin_base_name: str
    """The nearest built-in base class, for a substitute if the real class cannot be loaded."""
    message: str
    notes: tuple[str, ...]
    """A line for each member if it is an `ExceptionGroup`, then its own notes."""
    value: SavedValue
    """The exception, or only its class if it refers to Spark's JVM."""
    stack: SavedStack = ()
    """Set only for causes. Their library frames are saved without variables."""
    is_explicit_cause: bool = False
    """Whether the previous exception in the chain was raised `from` this one."""
    error_class: str = ""
    """Spark's name for the error condition, such as `DIVIDE_BY_ZERO`."""


class SavedOperator(NamedTuple):
    """An `Operator` whose function and parameter are pickled."""

    kind: str
    name: str
    id: int
    call_site: Location
    is_builtin: bool
    function: SavedValue
    parameter: SavedValue


class Snapshot(NamedTuple):
    """The state that a worker saves for one failure."""

    errors: tuple[SavedException, ...]
    """The exception, then its causes."""
    record: SavedValue | None
    """`None` if a partition function failed before it read any."""
    window: SavedValue
    focus_index: int | None
    """The index in `window` of the record that led to the failure."""
    stack: SavedStack
    chain: tuple[SavedOperator, ...]
    failing_index: int
    """The failing operator's index in `chain`."""
    partition: int
    sources: dict[str, str]
    """The text of the user's files that are on the stack or built the chain."""

    @property
    def operator(self) -> SavedOperator:
        return self.chain[self.failing_index]

    @property
    def user_frame_index(self) -> int:
        """The index in `stack` of the innermost user frame."""
        return max(depth for depth, frame in enumerate(self.stack) if not frame.is_library)


class SnapshotDelta(NamedTuple):
    """A snapshot stored as its difference from the first one of its group.

    `errors` is empty and `chain` is `None` if they are unchanged.
    """

    errors: tuple[SavedException, ...]
    record: SavedValue | None
    window: SavedValue
    focus_index: int | None
    changes: tuple[stack_frames.VariableChange, ...]
    chain: tuple[SavedOperator, ...] | None
    failing_index: int
    partition: int


_PER_SNAPSHOT_FIELDS = ("record", "window", "focus_index", "failing_index", "partition")


def compute_delta(base: Snapshot, snapshot: Snapshot) -> SnapshotDelta:
    return SnapshotDelta(
        changes=stack_frames.diff_stacks(base.stack, snapshot.stack),
        errors=() if snapshot.errors == base.errors else snapshot.errors,
        chain=None if snapshot.chain == base.chain else snapshot.chain,
        **{field: getattr(snapshot, field) for field in _PER_SNAPSHOT_FIELDS},
    )


def apply_delta(base: Snapshot, delta: SnapshotDelta) -> Snapshot:
    return base._replace(
        stack=stack_frames.apply_stack_changes(base.stack, delta.changes),
        errors=delta.errors or base.errors,
        chain=delta.chain or base.chain,
        **{field: getattr(delta, field) for field in _PER_SNAPSHOT_FIELDS},
    )


def save_operator(operator: Operator) -> SavedOperator:
    kind, name, function, identifier, call_site, parameter, is_builtin, *_ = operator
    saved = save_value(function, MAX_RECORD_BYTES), save_value(parameter, MAX_RECORD_BYTES)
    return SavedOperator(kind, name, identifier, call_site, is_builtin, *saved)


class SnapshotBuilder:
    """Builds the snapshots of one task, saving each function, class and source file only once."""

    def __init__(self) -> None:
        self._code_cache: dict[int, tuple[object, SavedValue]] = {}
        self._source_cache: dict[str, str] = {}

    def build_snapshot(
        self,
        error: BaseException,
        traceback: TracebackType | None,
        record: object,
        window: RecordWindow,
        chain: tuple[SavedOperator, ...],
        failing_index: int,
        partition: int,
    ) -> Snapshot:
        saved_record = None if record is MISSING else save_value(record, MAX_RECORD_BYTES)
        stack = self._save_stack(traceback, is_cause=False)
        if all(frame.is_library for frame in stack):
            # A builtin such as `int` has no frame, so add one at the operator's call site.
            operator = chain[failing_index]
            call_site = operator.call_site._replace(function=operator.name)
            variables = {"record": saved_record} if saved_record else {}
            line = self._get_source_line(call_site)
            stack = (
                SavedFrame(call_site, line, parameters=tuple(variables), locals=variables),
                *stack,
            )
        files = [frame.location.file for frame in stack if not frame.is_library]
        files += [
            saved.call_site.file for saved in chain if not is_library_file(saved.call_site.file)
        ]
        return Snapshot(
            tuple(self._save_cause_chain(error)),
            saved_record,
            save_value(window.records, MAX_RECORD_BYTES),
            window.focus_index,
            stack,
            chain,
            failing_index,
            partition,
            {file: self._get_source(file) for file in files},
        )

    def _save_cause_chain(self, error: BaseException) -> Iterator[SavedException]:
        visited: list[BaseException] = []
        current: BaseException | None = error
        is_explicit_cause = False
        while current is not None and len(visited) <= MAX_CAUSES:
            if any(current is previous for previous in visited):
                break
            notes = [*_describe_group_members(current), *map(str, get_notes(current))]
            yield SavedException(
                get_type_name(type(current)),
                next(c.__name__ for c in type(current).__mro__ if c.__module__ == "builtins"),
                get_error_message(current),
                tuple(note[:MAX_MESSAGE_LENGTH] for note in notes),
                save_value(current, MAX_VALUE_BYTES),
                self._save_stack(current.__traceback__, is_cause=True) if visited else (),
                is_explicit_cause,
            )
            visited.append(current)
            is_explicit_cause = current.__suppress_context__
            current = current.__cause__ if is_explicit_cause else current.__context__

    def _save_stack(self, traceback: TracebackType | None, is_cause: bool) -> SavedStack:
        entries = stack_frames.list_external_entries(traceback)
        if len(entries) > MAX_FRAMES:
            del entries[MAX_FRAMES // 2 : -MAX_FRAMES // 2]
        frames = []
        for entry, is_library in zip(entries, _classify_entries(entries), strict=True):
            live_frame, location = entry.tb_frame, stack_frames.get_entry_location(entry)
            linecache.lazycache(location.file, live_frame.f_globals)  # The source may be in a zip.
            frame = SavedFrame(
                location,
                self._get_source_line(location),
                str(live_frame.f_globals.get("__name__", "")),
                live_frame.f_code.co_firstlineno,
                stack_frames.get_code_parameters(live_frame.f_code),
                is_library,
            )
            frames.append(frame if is_cause and is_library else self._save_variables(frame, entry))
        return tuple(frames)

    def _save_variables(self, frame: SavedFrame, entry: TracebackType) -> SavedFrame:
        live_frame = entry.tb_frame
        max_bytes = MAX_UNREFERENCED_VALUE_BYTES if frame.is_library else MAX_VALUE_BYTES
        frame_locals = (
            {} if live_frame.f_locals is live_frame.f_globals else dict(live_frame.f_locals)
        )
        frame_locals |= comprehension_variables.get_variables(entry)
        referenced_names = set() if frame.is_library else collect_code_names(live_frame.f_code)
        frame_globals = {} if frame.is_library else dict(live_frame.f_globals)
        return frame._replace(
            locals={
                n: self._save_value(v, max_bytes)
                for n, v in frame_locals.items()
                if not _is_generated_name(n)
            },
            globals={
                name: self._save_value(
                    value, max_bytes if name in referenced_names else MAX_UNREFERENCED_VALUE_BYTES
                )
                for name, value in frame_globals.items()
                if not _is_generated_name(name)
                and (name in referenced_names or not is_code_value(value))
            },
        )

    def _save_value(self, value: object, max_bytes: int) -> SavedValue:
        if not is_code_value(value):
            return save_value(value, max_bytes)
        if id(value) not in self._code_cache:
            self._code_cache[id(value)] = (value, save_value(value, max_bytes))
        return self._code_cache[id(value)][1]

    def _get_source(self, file: str) -> str:
        if file not in self._source_cache:
            linecache.checkcache(file)
            self._source_cache[file] = "".join(linecache.getlines(file))
        return self._source_cache[file]

    def _get_source_line(self, location: Location) -> str:
        self._get_source(location.file)
        return linecache.getline(location.file, location.line).strip()


def _classify_entries(entries: list[TracebackType]) -> Iterator[bool]:
    """Yield whether each of `entries`, outermost first, is library code."""
    files = [entry.tb_frame.f_code.co_filename for entry in entries]
    packages = [get_frame_package(entry.tb_frame) for entry in entries]
    # If every frame is installed code, treat the outermost frame's package as user code.
    is_all_installed = bool(entries) and all(map(is_library_file, files))
    is_user_package = is_all_installed and not is_framework_frame(entries[0].tb_frame)
    user_package = packages[0] if is_user_package else None
    for file, package in zip(files, packages, strict=True):
        if is_generated_file(file):  # Unless the operator's function is, as under `python -c`.
            yield file != files[0]
        elif package == user_package and package not in sys.stdlib_module_names:
            yield is_native_file(file)
        else:
            yield is_library_file(file)


def _describe_group_members(error: BaseException) -> Iterator[str]:
    """Yield the type, message and user's line of each leaf of `error`, if it is a group."""
    pending = list(reversed(error.exceptions)) if isinstance(error, BaseExceptionGroup) else []
    line_count = 0
    while pending and line_count < MAX_GROUP_MEMBERS:
        member = pending.pop()
        if isinstance(member, BaseExceptionGroup):
            pending += reversed(member.exceptions)
            continue
        line = ": ".join(filter(None, [type(member).__name__, get_error_message(member)]))
        entries = stack_frames.iter_traceback_entries(member.__traceback__)
        if user_entries := [entry for entry in entries if is_user_frame(entry.tb_frame)]:
            file, line_number, function = stack_frames.get_entry_location(user_entries[-1])
            line = f"{os.path.basename(file)}:{line_number} in {function}: {line}"
        line_count += 1
        yield line
    if pending:
        yield f"... and {len(pending):,} more"


def _is_generated_name(name: object) -> bool:
    """Return whether Python or pytest's assertion rewriting added `name` to a namespace."""
    return not isinstance(name, str) or name.startswith("@py") or name[:2] == name[-2:] == "__"
