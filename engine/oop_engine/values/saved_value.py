"""Pickles values for a snapshot, with a placeholder for each part that cannot be pickled."""

import datetime
import io
import marshal
import pickle
import reprlib
import sys
from collections.abc import Buffer, Callable
from contextlib import suppress
from contextvars import ContextVar
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import IO, Any, NamedTuple

from oop_engine.exception_state import set_attributes
from oop_engine.introspection import is_user_module
from oop_engine.stored_names import find_stored_name
from oop_engine.values.placeholders import Placeholder, reduce_resource, register_remote_object
from oop_engine.values.serializer import ClassPreservingUnpickler, ClosurePickler
from oop_engine.values.value_repr import format_repr

MAX_VALUE_BYTES = 1 << 20
"""The pickle size limit for a variable that a user frame uses."""
MAX_UNREFERENCED_VALUE_BYTES = 1 << 14
"""The limit for a library frame's variable, or a global that the frame's code does not name."""
MAX_RECORD_BYTES = 1 << 23
"""The limit for the record, its window, and an operator's function with all that it refers to."""
MAX_MESSAGE_LENGTH = 20_000
ATOMIC_TYPES = frozenset({str, bytes, int, float, bool, complex, type(None)})
PYTHON_VERSION = "{}.{}".format(*sys.version_info)

source_path_resolver: ContextVar[Callable[[str], str]] = ContextVar("source_path", default=str)
"""Maps the file name in saved code to the path at which its source is available now."""


class SavedValue(NamedTuple):
    """A value's pickle and repr, or the reason why it has no pickle."""

    type_name: str
    data: bytes | None
    """Its pickle, or `None` for a placeholder."""
    text: str = ""
    """Its repr. A worker fills this in only for a placeholder; a manifest always has it."""
    placeholder_reason: str = ""
    """Why there is no pickle."""
    is_redacted: bool = False


class StoredPickle(bytes):
    """A pickle that was read from an artifact, whose sources are needed to load it."""

    load: Callable[[SavedValue, list[str]], object]


def get_error_message(error: BaseException) -> str:
    try:
        is_argument_repr = type(error).__str__ in (BaseException.__str__, KeyError.__str__)
        if is_argument_repr and error.args:
            content = error.args[0] if len(error.args) == 1 else error.args
            if type(content).__str__ is object.__str__:
                return format_repr(content, MAX_MESSAGE_LENGTH)
        return str(error)[:MAX_MESSAGE_LENGTH]
    except Exception as str_error:
        return f"<str() raised {type(str_error).__name__}>"


def get_type_name(cls: type) -> str:
    if cls.__module__ == "builtins":
        return cls.__qualname__
    stored_name = find_stored_name(cls)
    return f"pytest_oop.{stored_name}" if stored_name else f"{cls.__module__}.{cls.__qualname__}"


def is_mutable(value: object) -> bool:
    if isinstance(value, tuple | frozenset):
        return any(map(is_mutable, value))
    return type(value) not in ATOMIC_TYPES and not isinstance(
        value, datetime.date | datetime.time | datetime.timedelta
    )


def save_value(value: object, max_bytes: int) -> SavedValue:
    """Pickle `value`. If that raises or exceeds `max_bytes`, return a placeholder instead."""
    name = get_type_name(type(value))
    reason = ""
    # Pickle user functions by value if they fit, so that a replay runs the code that failed.
    for should_embed_code in (True, False):
        file = SizeLimitedBuffer(max_bytes)
        pickler = TolerantPickler(file, should_embed_code)
        try:
            pickler.dump(value)
        except PickleSizeExceededError:
            reason = f"it is larger than {max_bytes >> 10:,} KiB"
        except Exception as error:
            reason = f"pickling it raised {type(error).__name__}"
        else:
            return SavedValue(name, file.getvalue())
        if not pickler.has_embedded_code:
            break
    return SavedValue(name, None, summarize_value(value), reason)


def restore_value(value: SavedValue, notes: list[str] | None = None) -> Any:
    """Return a fresh copy of `value`, or a placeholder that says why there is none.

    Appends to `notes` each function in it that could not be rebuilt from its saved source.
    """
    if value.data is None:
        return Placeholder(value.type_name, value.placeholder_reason, value.text)
    if isinstance(value.data, StoredPickle):
        return value.data.load(value, [] if notes is None else notes)
    try:
        return SavedValueUnpickler(io.BytesIO(value.data)).load()
    except (Exception, SystemExit) as error:
        return Placeholder(value.type_name, describe_load_error(error), value.text)


def describe_load_error(error: BaseException) -> str:
    return f"loading it raised {type(error).__name__}: {error}"


class _SummaryRepr(reprlib.Repr):
    """Shows only the structure of a value that was not saved, and cannot be scanned for secrets."""

    def repr_instance(self, x: object, level: int) -> str:
        return repr(x) if type(x) in (float, bool, type(None)) else f"<{type(x).__name__}>"

    def repr_str(self, x: str, level: int) -> str:
        # Truncate between words, since part of a secret would not be recognized and masked.
        return repr(x if len(x) <= 200 else x[:200].rpartition(" ")[0] + "...")


def summarize_value(value: Any) -> str:
    try:
        formatter = _SummaryRepr()
        formatter.maxlevel = 2
        has_length = type(value) in (str, bytes, list, tuple, dict, set)
        return formatter.repr(value) + (f" (length {len(value):,})" if has_length else "")
    except Exception:
        return ""


class PickleSizeExceededError(Exception):
    """A write would exceed the `max_bytes` of a `SizeLimitedBuffer`."""


class SizeLimitedBuffer(io.BytesIO):
    """A buffer that raises `PickleSizeExceededError` instead of growing beyond `max_bytes`."""

    def __init__(self, max_bytes: int) -> None:
        super().__init__()
        self._max_bytes = max_bytes

    def write(self, data: Buffer) -> int:
        if self.tell() + memoryview(data).nbytes > self._max_bytes:
            raise PickleSizeExceededError
        return super().write(data)


class TolerantPickler(ClosurePickler):
    """Substitutes a placeholder for each part of an object that cannot be pickled."""

    def __init__(self, file: IO[bytes], should_embed_code: bool = False) -> None:
        super().__init__(file)
        self._should_embed_code = should_embed_code
        self.has_embedded_code = False

    def reducer_override(self, obj: Any) -> object:
        try:
            return self._reduce_object(obj)
        except Exception as error:
            reason = f"pickling it raised {type(error).__name__}"
            if isinstance(error, TypeError):
                reason = "it cannot be pickled"
            return Placeholder, (get_type_name(type(obj)), reason, "", register_remote_object(obj))

    def _reduce_object(self, obj: Any) -> object:
        object_type = type(obj)
        if (
            object_type is FunctionType
            and self._should_embed_code
            and is_user_module(obj.__module__)
        ):
            self.has_embedded_code = True
            return self.reduce_by_value(obj, sys.modules[obj.__module__])
        if object_type is FunctionType or issubclass(object_type, type | ModuleType):
            return super().reducer_override(obj)
        if object_type is CodeType:
            # The constants are pickled apart from the bytecode, so that they can be redacted.
            # Marshal version 2 is the last that writes equal code as equal bytes.
            bytecode = marshal.dumps(obj.replace(co_consts=()), 2)
            return _load_code, (PYTHON_VERSION, bytecode, obj.co_consts)
        if issubclass(object_type, BaseException):
            return _reduce_error(obj)
        if (reduced := super().reducer_override(obj)) is not NotImplemented:
            return reduced
        reducer = self.dispatch_table.get(object_type)
        return reduce_resource(obj) or (
            reducer(obj) if reducer else obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        )


class SavedValueUnpickler(ClassPreservingUnpickler):
    """Loads the pickle of a `SavedValue`, which may have been redacted."""

    def persistent_load(self, pid: object) -> object:
        """Return `pid`: `RedactingPickler` stores a value's replacement as its persistent id."""
        return pid


def _load_code(python_version: str, bytecode: bytes, constants: tuple[object, ...]) -> CodeType:
    if python_version != PYTHON_VERSION:  # Another version's bytecode can crash the interpreter.
        raise pickle.UnpicklingError(
            f"its code is for Python {python_version}, and this is {PYTHON_VERSION}"
        )
    code: CodeType = marshal.loads(bytecode)
    return code.replace(
        co_consts=constants, co_filename=source_path_resolver.get()(code.co_filename)
    )


def _reduce_error(error: BaseException) -> object:
    """Return a reduction that rebuilds `error` without `__init__`, whose signature is unknown."""
    error_type = type(error)
    base = next(c for c in error_type.__mro__ if c.__module__ == "builtins")
    class_namespaces = [vars(cls) for cls in error_type.__mro__ if cls.__module__ != "builtins"]
    if any("__reduce__" in namespace for namespace in class_namespaces) and not any(
        isinstance(namespace.get("__init__"), FunctionType) for namespace in class_namespaces
    ):
        return error.__reduce__()  # An extension type, whose state is not otherwise accessible.
    state = dict(vars(error))
    for cls in error_type.__mro__:
        for name, member in vars(cls).items():
            if isinstance(member, MemberDescriptorType) and not name.startswith("__"):
                with suppress(AttributeError):
                    # `obj` can be a whole module or table, and is saved with the frames anyway.
                    value = member.__get__(error)
                    if value is not None and name not in ("obj", "exceptions", "message"):
                        state[name] = value
    arguments = (
        (error.message, error.exceptions) if isinstance(error, BaseExceptionGroup) else error.args
    )
    return _create_error, (error_type, base, arguments), state, None, None, _set_error_state


def _create_error(
    error_type: type[BaseException], base: type[BaseException], arguments: tuple[object, ...]
) -> BaseException:
    is_group = issubclass(error_type, BaseExceptionGroup)
    error: BaseException = base.__new__(error_type, *(arguments if is_group else ()))
    BaseException.__init__(error, *arguments)
    return error


def _set_error_state(error: BaseException, state: dict[str, object]) -> None:
    set_attributes(error, state)
