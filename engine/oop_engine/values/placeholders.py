"""Placeholders and proxies for objects that cannot be pickled or used outside their process."""

import inspect
import io
import operator
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from oop_engine.errors import OopError
from oop_engine.introspection import has_library_type
from oop_engine.shared_key import SharedKey
from oop_engine.values.saved_file import save_open_file


class PlaceholderAccessError(OopError, AttributeError):
    """A placeholder was used as if it were the real object."""


type RemoteHandle = tuple[int, int]
"""A process id, and the object's key in that process's `retained_objects`."""

retained_objects: dict[int, object] = {}
"""In a worker of a paused job: the objects that placeholders refer to, by id."""
proxy_callers: dict[RemoteHandle, Callable[..., object]] = {}
"""In the debugger: for each connected object, the function that calls it on its worker."""

_should_retain: ContextVar[bool] = ContextVar("should_retain", default=False)


@contextmanager
def retain_objects(is_enabled: bool = True) -> Iterator[None]:
    """Make `register_remote_object` retain objects inside this context, if `is_enabled`."""
    token = _should_retain.set(is_enabled)
    try:
        yield
    finally:
        _should_retain.reset(token)


def register_remote_object(obj: object) -> RemoteHandle | None:
    """Retain `obj` and return its handle, or return `None` outside `retain_objects`."""
    if not _should_retain.get():
        return None
    retained_objects[id(obj)] = obj
    return os.getpid(), id(obj)


def replace_routine_with_proxy(result: object) -> object:
    """Return `result`, or a placeholder if it is a routine, which must run on this worker."""
    if not inspect.isroutine(result):
        return result
    return Placeholder("method", "it stays on its worker", "", register_remote_object(result))


_READ_OPERATIONS: dict[str, Callable[..., object]] = {
    "__getattr__": getattr,
    "__getitem__": operator.getitem,
    "__iter__": iter,
}


def _create_proxy_method(operation: str) -> Callable[..., object]:
    """Return the `Placeholder` method for the special method named `operation`."""

    def forward_call(self: Placeholder, *args: Any, **kwargs: object) -> object:
        type_name, reason, _ = self._description
        is_private_lookup = operation == "__getattr__" and args[0].startswith("_")
        if (
            self._readable_fields is not None
            and operation in _READ_OPERATIONS
            and not is_private_lookup
        ):
            return _READ_OPERATIONS[operation](self._readable_fields, *args)
        if self._handle not in proxy_callers or is_private_lookup:
            hint = "; `oop connect` creates a proxy for it" if self._handle else ""
            raise PlaceholderAccessError(f"this is a placeholder for a {type_name}: {reason}{hint}")
        assert self._handle is not None
        call_on_worker = proxy_callers[self._handle]
        result = call_on_worker(self._handle, operation, args, kwargs)
        if isinstance(result, Placeholder) and result._handle:
            proxy_callers[result._handle] = call_on_worker
        return result

    return forward_call


class _PlaceholderDescription(NamedTuple):
    type_name: str
    reason: str
    text: str


class Placeholder:
    """Replaces an unavailable object. Using it raises, unless `oop connect` has made it a proxy."""

    _readable_fields: object = None
    """The object's state as loaded without its classes. Its attributes and items can be read."""

    def __init__(
        self, type_name: str, reason: str, text: str = "", handle: RemoteHandle | None = None
    ) -> None:
        self._description = _PlaceholderDescription(type_name, reason, text)
        self._handle = handle

    def __reduce__(self) -> tuple[object, ...]:
        return Placeholder, (*self._description, self._handle)

    def __repr__(self) -> str:
        type_name, reason, text = self._description
        if self._handle in proxy_callers:
            return f"<proxy for the {type_name} on its worker>"
        if self._readable_fields is not None and text.endswith(" object>"):
            text = repr(self._readable_fields)
        return f"<placeholder for {type_name}: {reason}>" + (f" {text}" if text else "")

    __getattr__ = _create_proxy_method("__getattr__")
    __call__ = _create_proxy_method("__call__")
    __getitem__ = _create_proxy_method("__getitem__")
    __setitem__ = _create_proxy_method("__setitem__")
    __contains__ = _create_proxy_method("__contains__")
    __iter__ = _create_proxy_method("__iter__")
    __next__ = _create_proxy_method("__next__")
    __enter__ = _create_proxy_method("__enter__")
    __exit__ = _create_proxy_method("__exit__")


class SavedBroadcast:
    """Replaces a `Broadcast` in a snapshot, and contains its value."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"Broadcast({self.value!r})"


class SavedAccumulator:
    """Replaces an `Accumulator` in a snapshot, and records the terms that a replay adds."""

    def __init__(self) -> None:
        self.added_terms: list[object] = []

    def add(self, term: object) -> None:
        self.added_terms.append(term)

    def __iadd__(self, term: object) -> SavedAccumulator:
        self.add(term)
        return self

    def __repr__(self) -> str:
        return f"Accumulator(added={self.added_terms!r})"


class BroadcastBase:
    """Identifies the embedded engine's `Broadcast`."""


class AccumulatorBase:
    """Identifies the embedded engine's `Accumulator`."""


def detach_shared_variable(obj: Any) -> SavedBroadcast | SavedAccumulator | None:
    """Return a substitute that needs no context if `obj` is a broadcast or an accumulator."""
    if issubclass(type(obj), BroadcastBase) or has_library_type(obj, "pyspark", "Broadcast"):
        return SavedBroadcast(obj.value)
    if issubclass(type(obj), AccumulatorBase) or has_library_type(obj, "pyspark", "Accumulator"):
        return SavedAccumulator()
    return None


_SESSION_BOUND_TYPES = (
    ("py4j.java_gateway", "JavaObject"),
    ("pyspark.sql", "DataFrame", "Column", "SparkSession"),
    ("pyspark.sql.connect.session", "SparkSession"),
)


def reduce_resource(obj: Any) -> tuple[object, ...] | None:
    """Return the reduction of a broadcast, accumulator, file, key or DataFrame, or else `None`.

    Their own pickles would be unusable after the job has ended, or would disclose the key.
    """
    object_type = type(obj)
    if object_type is SharedKey:
        return Placeholder, ("SharedKey", "it is a secret")
    if any(has_library_type(obj, *type_path) for type_path in _SESSION_BOUND_TYPES):
        return Placeholder, (object_type.__name__, "it needs its Spark session")
    match detach_shared_variable(obj):
        case SavedBroadcast(value=value):
            return SavedBroadcast, (value,)
        case SavedAccumulator():
            return SavedAccumulator, ()
    if issubclass(object_type, io.IOBase) and not issubclass(object_type, io.StringIO | io.BytesIO):
        if saved := save_open_file(obj):
            return saved.__reduce__()
        reason = "it was closed" if obj.closed else "it stays on its worker"
        name = repr(getattr(obj, "name", None))
        return Placeholder, (object_type.__name__, reason, name, register_remote_object(obj))
    return None
