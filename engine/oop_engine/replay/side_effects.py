"""Recognizes the calls that would change something outside a replay."""

import os
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodType, ModuleType
from typing import Any

from oop_engine.replay.file_overlay import WRITE_FLAGS, FileOverlay, is_non_regular_file

_REFUSED_EVENTS = {
    "socket.connect": 1,
    "socket.sendto": 1,
    "subprocess.Popen": 0,
    "_posixsubprocess.fork_exec": 0,
    "_winapi.CreateProcess": 0,
    "os.system": 0,
    "os.exec": 0,
    "os.posix_spawn": 0,
    "os.spawn": 1,
    "os.startfile": 0,
    "os.fork": None,
    "os.forkpty": None,
    "os.kill": 0,
    "os.killpg": 0,
}
"""For each audit event that is always refused, the index of the argument that is its target.

A command's arguments are not shown, since they may contain a secret.
"""

_FILE_EVENTS = {
    **dict.fromkeys(("open", "os.truncate", "os.remove", "os.mkdir", "os.rmdir"), (0,)),
    **dict.fromkeys(("os.chmod", "os.chown", "os.chflags", "os.utime"), (0,)),
    **dict.fromkeys(("os.setxattr", "os.removexattr", "sqlite3.connect"), (0,)),
    **dict.fromkeys(("os.rename", "os.link"), (0, 1)),
    "os.symlink": (1,),
}
"""For each audit event that modifies files, the indexes of their paths among its arguments."""

_HANDLE_EVENTS = ("socket.__new__", "sqlite3.connect/handle")
AUDITED_EVENTS = frozenset({*_REFUSED_EVENTS, *_FILE_EVENTS, *_HANDLE_EVENTS})

_DATABASE_FUNCTIONS = frozenset({"connect", "Connect", "execute", "executemany"})
_ARROW_OPENERS = frozenset(
    {"OSFile", "output_stream", "create_memory_map", "CSVWriter", "ORCWriter"}
    | {"RecordBatchFileWriter", "RecordBatchStreamWriter"}
)
"""PyArrow's callables that truncate their first argument, unless it is an open stream."""
_UNAUDITED_FUNCTIONS = {
    **dict.fromkeys(("posix", "nt"), frozenset({"_exit", "mkfifo", "mknod"})),
    "_socket": frozenset({"send", "sendall", "sendmsg"}),
    "_ssl": frozenset({"write"}),
    "sqlite3": frozenset({"execute", "executemany", "executescript", "blobopen", "commit"}),
    **dict.fromkeys(("_dbm", "_gdbm"), frozenset({"open"})),
    **dict.fromkeys(("psycopg", "psycopg2", "MySQLdb", "pyodbc"), _DATABASE_FUNCTIONS),
    **dict.fromkeys(("duckdb", "_duckdb"), _DATABASE_FUNCTIONS | {"sql"}),
    "grpc": frozenset({"insecure_channel", "secure_channel"}),
    "pyarrow": frozenset(
        {"open_output_stream", "open_append_stream", "create_dir", *_ARROW_OPENERS}
        | {"copy_file", "move", "delete_file", "delete_dir", "delete_dir_contents"}
        | {"write_csv", "write_feather", "write_dataset"}
    ),
}
"""By package, the callables whose C code has side effects but raises no audit event."""

_UNAUDITED_NAMES = frozenset[str]().union(*_UNAUDITED_FUNCTIONS.values())
_CALLABLE_TYPES = (FunctionType, BuiltinFunctionType, MethodDescriptorType, type)


class SideEffectDetector:
    """Describes each audit event or call that has a side effect which `overlay` cannot redirect."""

    def __init__(self, overlay: FileOverlay) -> None:
        self._overlay = overlay
        self._handle_ids: set[int] = set()
        """The ids of the sockets and SQLite connections that the replay was allowed to create."""

    def describe_event(self, event: str, args: tuple[Any, ...]) -> str | None:
        """Return the call that raised `event`, one of `AUDITED_EVENTS`, if it has a side effect."""
        if event in _HANDLE_EVENTS:
            self._handle_ids.add(id(args[0]))
            return None
        if event in _REFUSED_EVENTS:
            index = _REFUSED_EVENTS[event]
            return f"{event}({'' if index is None else _format_target(args[index])})"
        if event == "open" and (not args[2] & WRITE_FLAGS or is_non_regular_file(args[0])):
            return None
        if event == "sqlite3.connect" and os.fsdecode(args[0]) in ("", ":memory:"):
            return None
        if event == "os.mkdir" and os.path.lexists(args[0]):
            return None
        for path in (args[index] for index in _FILE_EVENTS[event]):
            if not (isinstance(path, int) or self._overlay.claim_path(path)):
                return f"{event}({os.fsdecode(path)!r})"
        return None

    def describe_call(self, function: Callable[..., object], first_argument: object) -> str | None:
        """Return the name of `function` if it is one of `_UNAUDITED_FUNCTIONS`."""
        if type(function) is MethodType:
            function = function.__func__
        function_type = type(function)
        # Reading an attribute of any other callable, such as a mock, could run the user's code.
        is_cython = function_type.__name__ == "cython_function_or_method"
        if not (function_type in _CALLABLE_TYPES or is_cython):
            return None
        if (name := function.__name__) not in _UNAUDITED_NAMES:
            return None
        if name in _ARROW_OPENERS and hasattr(type(first_argument), "write"):
            return None
        receiver = getattr(function, "__self__", None)
        if function_type is MethodDescriptorType:
            receiver = first_argument
        if receiver is None or isinstance(receiver, ModuleType):
            return _match_function(str(function.__module__), name, function.__qualname__)
        owner = next((cls for cls in type(receiver).__mro__[::-1] if name in vars(cls)), object)
        description = _match_function(owner.__module__, name, f"{owner.__name__}.{name}")
        # A cursor may be used if its connection may.
        if description and id(getattr(receiver, "connection", receiver)) not in self._handle_ids:
            return description
        return None


def _match_function(module: str, name: str, qualname: str) -> str | None:
    package = module.partition(".")[0]
    return f"{package}.{qualname}()" if name in _UNAUDITED_FUNCTIONS.get(package, ()) else None


def _format_target(target: object) -> str:
    """Return the repr of an address or a process id, or of the first word of a command."""
    if isinstance(target, str | bytes | os.PathLike):
        target = next(iter(os.fsdecode(target).split()), "")
    return repr(target)
