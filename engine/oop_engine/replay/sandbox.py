"""Isolates a replay: file writes go to copies, and other side effects end the replay."""

import gc
import io
import logging
import os
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from enum import IntEnum
from functools import cache, partial
from itertools import islice
from types import CodeType, ModuleType
from typing import ClassVar, NoReturn

from oop_engine.capture.task_recorder import TaskKilled
from oop_engine.errors import OopError, SideEffectRefused
from oop_engine.introspection import is_internal_frame, is_library_file, is_user_module
from oop_engine.lineage import shorten_path
from oop_engine.monkeypatch import PatchStack
from oop_engine.replay.file_overlay import OVERLAY_METHOD_NAMES, FileOverlay
from oop_engine.replay.side_effects import AUDITED_EVENTS, SideEffectDetector
from oop_engine.values.saved_value import MAX_RECORD_BYTES, restore_value, save_value

_MONITORING_TOOL_IDS = (3, 4, 5, 2)
"""The unreserved ids, and then those of an optimizer and a profiler."""


class Isolation(IntEnum):
    """How much of the sandbox applies to a thread."""

    NONE = 0
    FILES = 1
    """File writes are redirected, but no call is refused."""
    FULL = 2


class _SandboxThreadState(threading.local):
    isolation = Isolation.NONE


_thread_state = _SandboxThreadState()


class _ReplayAborted(TaskKilled):
    """Unwinds a replay. It is no `Exception`, so that a retry loop or a fallback does not run."""


class _Sandbox:
    """The state of one isolated replay."""

    active: ClassVar[_Sandbox | None] = None

    def __init__(self, directory: str) -> None:
        self.overlay = FileOverlay(directory, self.refuse_call)
        self.detector = SideEffectDetector(self.overlay)
        self.refused_calls: list[str] = []

    def refuse_call(self, description: str) -> NoReturn:
        user_locations = (
            f" at {shorten_path(frame.f_code.co_filename)}:{line}"
            for frame, line in traceback.walk_stack(sys._getframe())
            if not is_internal_frame(frame) and not is_library_file(frame.f_code.co_filename)
        )
        self.refused_calls.append(description + next(user_locations, ""))
        raise _ReplayAborted(description)


def _get_sandbox(min_isolation: Isolation) -> _Sandbox | None:
    """Return the active sandbox, if this thread has at least `min_isolation`.

    A thread may outlive the replay that started it and run work for the next one.
    """
    return _Sandbox.active if _thread_state.isolation >= min_isolation else None


@contextmanager
def enter_sandbox(allow_hint: str) -> Iterator[dict[str, str]]:
    """Isolate this thread, the threads that it starts, and the work that it submits to a pool.

    Yield a dict that maps each redirected path to the path of its copy. If a call was refused, even
    one whose exception was caught, raise `SideEffectRefused` with `allow_hint` as the remedy.
    """
    _install_audit_hook()
    with (
        tempfile.TemporaryDirectory(prefix="pytest-oop-", ignore_cleanup_errors=True) as directory,
        PatchStack() as patches,
    ):
        if gc.isenabled():  # The finalizer of older garbage would be refused as a side effect.
            gc.disable()
            patches.callback(gc.enable)
        sandbox = _Sandbox(directory)
        patches.callback(sandbox.overlay.remove_created_paths)
        _detach_open_files(patches)
        patches.set_attribute(_Sandbox, "active", sandbox)
        patches.set_attribute(sys, "dont_write_bytecode", True)
        patches.wrap_methods(threading.Thread, "start", _start_thread)
        patches.wrap_methods(ThreadPoolExecutor, "submit", _submit_work)
        patches.wrap_methods(logging.FileHandler, "_open", _open_log_file)
        for namespace, name in _find_patch_targets():
            patches.set_item(namespace, name, _create_redirecting_wrapper(namespace[name]))
        _monitor_calls(patches)
        patches.set_attribute(_thread_state, "isolation", Isolation.FULL)
        try:
            yield sandbox.overlay.redirected_paths
        finally:
            if sandbox.refused_calls:
                raise SideEffectRefused(
                    f"the replay stopped before {sandbox.refused_calls[0]}, which could change "
                    f"something outside it; to allow that, {allow_hint}"
                ) from None


def call_with_isolation[**P, T](
    isolation: Isolation, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
) -> T:
    previous_isolation, _thread_state.isolation = _thread_state.isolation, isolation
    try:
        return function(*args, **kwargs)
    finally:
        _thread_state.isolation = previous_isolation


def iter_without_isolation[T](items: Iterable[T]) -> Iterator[T]:
    """Yield `items`, whose iterator may use a connection of its own, such as the one to Spark."""
    iterator = call_with_isolation(Isolation.NONE, lambda: iter(items))
    while batch := call_with_isolation(Isolation.NONE, lambda: list(islice(iterator, 1))):
        yield batch[0]


def check_side_effect(description: str) -> None:
    """End the replay that this thread belongs to, if any, before the call `description`."""
    if sandbox := _get_sandbox(Isolation.FULL):
        sandbox.refuse_call(description)


def _detach_open_files(patches: PatchStack) -> None:
    """Replace each user module's global that is a writable file with a copy in memory."""
    for module_name in filter(is_user_module, list(sys.modules)):
        namespace = vars(sys.modules[module_name])
        for name, file in list(namespace.items()):
            is_file = type(file) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
            path = getattr(file, "name", None) if is_file else None
            if (
                isinstance(path, str)
                and os.path.isfile(path)
                and not file.closed
                and file.writable()
            ):
                patches.set_item(namespace, name, restore_value(save_value(file, MAX_RECORD_BYTES)))


def _find_patch_targets() -> list[tuple[dict[str, Callable[..., object]], str]]:
    """Return (namespace, name) for each module global that is a function to redirect.

    Besides `builtins` and `os`, modules such as `bz2` and `tarfile` have their own references.
    """
    target_ids = set(map(id, OVERLAY_METHOD_NAMES))
    modules = {id(m): vars(m) for m in list(sys.modules.values()) if type(m) is ModuleType}
    return [
        (namespace, name)
        for namespace in modules.values()
        if not target_ids.isdisjoint(map(id, namespace.values()))
        for name, value in namespace.copy().items()
        if id(value) in target_ids
    ]


def _start_thread(original: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
    vars(thread)["run"] = partial(call_with_isolation, _thread_state.isolation, thread.run)
    original(thread)


def _submit_work(
    original: Callable[..., object],
    executor: ThreadPoolExecutor,
    /,
    *args: object,
    **kwargs: object,
) -> object:
    return original(executor, call_with_isolation, _thread_state.isolation, *args, **kwargs)


def _open_log_file(original: Callable[..., object], handler: logging.FileHandler) -> object:
    """Open `handler`'s file, bypassing the overlay if the handler predates the replay."""
    is_preexisting = getattr(handler, "_builtin_open", None) in OVERLAY_METHOD_NAMES
    isolation = Isolation.NONE if is_preexisting else _thread_state.isolation
    return call_with_isolation(isolation, original, handler)


def _create_redirecting_wrapper(original: Callable[..., object]) -> Callable[..., object]:
    def redirect_call(*args: object, **kwargs: object) -> object:
        sandbox = _get_sandbox(Isolation.FILES)
        if sandbox is None:
            return original(*args, **kwargs)
        if callable(opener := kwargs.get("opener")):  # Redirect the opener's calls instead.
            kwargs["opener"] = partial(call_with_isolation, _thread_state.isolation, opener)
            return call_with_isolation(Isolation.NONE, original, *args, **kwargs)
        method = getattr(sandbox.overlay, OVERLAY_METHOD_NAMES[original])
        return call_with_isolation(Isolation.NONE, method, original, *args, **kwargs)

    return redirect_call


@cache
def _install_audit_hook() -> None:
    """Refuse the audited side effects, including file writes that bypass the overlay.

    A reference to `open` in an object or a closure cannot be patched, but its call can be refused.
    """

    def check_event(event: str, args: tuple[object, ...]) -> None:
        sandbox = _get_sandbox(Isolation.FULL) if event in AUDITED_EVENTS else None
        if sandbox and (description := sandbox.detector.describe_event(event, args)):
            sandbox.refuse_call(description)

    sys.addaudithook(check_event)


def _monitor_calls(patches: PatchStack) -> None:
    """Refuse the side effects that raise no audit event, such as a query on an open connection."""

    def check_call(
        code: CodeType, offset: int, function: Callable[..., object], first_argument: object
    ) -> None:
        sandbox = _get_sandbox(Isolation.FULL)
        if sandbox and (description := sandbox.detector.describe_call(function, first_argument)):
            sandbox.refuse_call(description)

    monitoring = sys.monitoring
    tool_id = next((id_ for id_ in _MONITORING_TOOL_IDS if not monitoring.get_tool(id_)), None)
    if tool_id is None:
        raise OopError("a replay needs a sys.monitoring tool id, but all are in use")
    monitoring.use_tool_id(tool_id, "pytest-oop replay")
    patches.callback(monitoring.free_tool_id, tool_id)
    monitoring.register_callback(tool_id, monitoring.events.CALL, check_call)
    monitoring.set_events(tool_id, monitoring.events.CALL)
