"""The open scopes of each thread, which every backend reads when an action starts.

A scope governs the thread that opened it. The scopes of the thread that runs the test or the
`Harness` also govern other threads, as if they enclosed those threads' own scopes.

The plugin imports this module in every pytest run, so it imports only the standard library.
"""

import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple, Self

from oop_engine.host import Host, TerminalHost

_DEFAULT_HOST = TerminalHost()


class PySparkShim(NamedTuple):
    """What the embedded engine needs where it runs under PySpark's names."""

    error_type: type[BaseException]
    """PySpark's exception type for a failed job, which the engine's errors then inherit."""
    install_in_worker: Callable[[], None]
    """Sent to each worker, which calls it before its first task."""


class Settings(NamedTuple):
    """The options that control how jobs run and how their failures are reported."""

    worker_count: int | None = None
    """Worker processes: `None` follows the master URL, and 0 runs tasks in this process."""
    should_stop_at_first_failure: bool = False
    window_size: int = 20
    redaction_rules: tuple[str, ...] = ()
    should_hide_records: bool = False
    reorder_seed: int | None = None
    """The seed for varying every order that Spark leaves unspecified."""
    search_timeout_seconds: float = 30
    """The time limit of the search for a DataFrame's failing rows. 0 disables the search."""
    should_capture_spark: bool = False
    """Whether failures of jobs on real Spark are captured too."""
    pyspark_shim: PySparkShim | None = None
    host: Host = _DEFAULT_HOST

    @property
    def is_pytest_run(self) -> bool:
        return self.host.is_pytest_run

    @property
    def spark_error_type(self) -> type[BaseException] | None:
        return self.pyspark_shim.error_type if self.pyspark_shim else None


class Visibility(Enum):
    """The threads that a scope governs."""

    THREAD = auto()
    """Only the thread that opened it."""
    INHERITED = auto()
    """That thread, and the others too if it runs the test or the `Harness`."""
    PROCESS = auto()
    """Every thread."""


class Scope:
    """Base class for state that applies to actions while it is open."""

    visibility = Visibility.INHERITED

    def override_settings(self, settings: Settings) -> Settings:
        """Return `settings` with this scope's changes, which must be constant while it is open."""
        return settings

    def open(self) -> Self:
        _entries.append(_Entry(self, threading.current_thread()))
        _invalidate_views()
        return self

    def close(self) -> None:
        # Not a pop: fixtures with different pytest scopes may close out of order, or on another
        # thread. One scope may also be open in several threads.
        entries = [entry for entry in _entries.copy() if entry.scope is self]
        own_entry = _Entry(self, threading.current_thread())
        with suppress(ValueError):
            _entries.remove(entries[0] if entries and own_entry not in entries else own_entry)
        _invalidate_views()

    def __enter__(self) -> Self:
        return self.open()

    def __exit__(self, *exception: object) -> None:
        self.close()


class HostScope(Scope):
    """Marks its thread as one that runs tests or a `Harness`. The outermost `host` applies."""

    def __init__(self, host: Host) -> None:
        self.host = host

    def override_settings(self, settings: Settings) -> Settings:
        return settings._replace(host=self.host) if settings.host is _DEFAULT_HOST else settings


class SparkCaptureScope(Scope):
    """Enables the capture of jobs on real Spark, or disables it for the opening thread only."""

    def __init__(self, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        self.visibility = Visibility.INHERITED if is_enabled else Visibility.THREAD

    def override_settings(self, settings: Settings) -> Settings:
        return settings._replace(should_capture_spark=self._is_enabled)


class _Entry(NamedTuple):
    scope: Scope
    thread: threading.Thread


class _ThreadView(threading.local):
    """Caches what governs each thread, until any scope opens or closes."""

    @cached_property
    def scopes(self) -> list[Scope]:
        root_thread, harness_threads = _find_parent_threads()
        # Python does not record which thread started this one. Between several harnesses, a guess
        # could apply another's `ignore` limit.
        return _select_scopes(root_thread, harness_threads if len(harness_threads) == 1 else ())

    @cached_property
    def settings(self) -> Settings:
        settings = Settings()
        # Every candidate's settings apply, so that no redaction rule is lost.
        for scope in _select_scopes(*_find_parent_threads()):
            settings = scope.override_settings(settings)
        return settings


_entries: list[_Entry] = []
_view = _ThreadView()


def _invalidate_views() -> None:
    global _view
    _view = _ThreadView()


def _find_parent_threads() -> tuple[threading.Thread, Collection[threading.Thread]]:
    """Return the root thread, and the other threads whose `Harness` may govern the current one.

    The root thread is the one that runs pytest, or else the main thread.
    """
    hosts = [(s.host, thread) for s, thread in _entries.copy() if isinstance(s, HostScope)]
    pytest_threads = (thread for host, thread in hosts if host.is_pytest_run)
    root_thread = next(pytest_threads, threading.main_thread())
    host_threads = {thread for _, thread in hosts}
    has_host = root_thread in host_threads or threading.current_thread() in host_threads
    return root_thread, () if has_host else host_threads


def _select_scopes(
    root_thread: threading.Thread, harness_threads: Collection[threading.Thread]
) -> list[Scope]:
    """Return the scopes that the current thread inherits from the given threads, then its own."""
    entries, current_thread = _entries.copy(), threading.current_thread()
    scopes = [scope for scope, _ in entries if scope.visibility is Visibility.PROCESS]
    scopes += [
        scope
        for parent_threads in ({root_thread}, harness_threads)
        for scope, thread in entries
        if scope.visibility is Visibility.INHERITED
        and thread in parent_threads
        and thread is not current_thread
    ]
    return scopes + [
        scope
        for scope, thread in entries
        if thread is current_thread and scope.visibility is not Visibility.PROCESS
    ]


def list_scopes[S: Scope](scope_type: type[S]) -> list[S]:
    """Return the scopes of `scope_type` that govern the current thread, outermost first."""
    return [scope for scope in _view.scopes if isinstance(scope, scope_type)]


def get_innermost_scope[S: Scope](scope_type: type[S]) -> S | None:
    scopes = list_scopes(scope_type)
    return scopes[-1] if scopes else None


def get_settings() -> Settings:
    """Return the current thread's settings. A server thread must use its action's instead."""
    return _view.settings
