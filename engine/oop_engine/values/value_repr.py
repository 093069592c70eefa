"""Formats the repr of any value without raising, at a cost that `max_length` bounds."""

import gc
import re
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from types import SimpleNamespace

from oop_engine.introspection import is_code_value
from oop_engine.text_format import MAX_LINE_WIDTH, truncate_text

_MAX_DEPTH = 60
_MAX_NATIVE_COST = 5000
"""The number of objects, or hundreds of characters, that one call of `repr` may format."""
_MAX_SHARED_REFERENCES = 10
_ADDRESS_PATTERN = re.compile(r" at 0x[0-9a-fA-F]{6,16}(?=>)")
_BRACKETS: dict[object, str] = {dict.__repr__: "{}", list.__repr__: "[]", tuple.__repr__: "()"}
_TEXT_TYPES = (str, bytes, bytearray)
_COLLECTION_TYPES = (list, tuple, set, frozenset, deque)


def format_repr(value: object, max_length: int = MAX_LINE_WIDTH) -> str:
    """Return the repr of `value`, truncated to `max_length`.

    What varies between processes is normalized: addresses are removed, and sets are sorted.
    """
    writer = _ReprWriter(max_length)
    with suppress(_LengthExceededError):
        writer.write_value(value)
    return truncate_text("".join(writer.chunks), max_length)


def format_repr_line(value: object, max_length: int = MAX_LINE_WIDTH) -> str:
    return format_repr(value, max_length).replace("\n", " ")


class _LengthExceededError(Exception):
    """A `_ReprWriter` has written more than its `max_length`."""


def _list_children(value: object) -> list[object]:
    """Return the objects that the repr of `value` may include."""
    is_array = hasattr(type(value), "__array__")  # NumPy, pandas and Arrow truncate their reprs.
    if is_array or type(value).__repr__ is object.__repr__ or is_code_value(value):
        return []
    return gc.get_referents(value)


def _exceeds_native_cost(root: object) -> bool:
    """Traverse `root` as `repr` would, once for each path, up to `_MAX_NATIVE_COST`."""
    cost = 0
    pending: list[tuple[object, tuple[int, ...]]] = [(root, ())]
    while pending:
        value, ancestor_ids = pending.pop()
        children = [] if id(value) in ancestor_ids else _list_children(value)
        cost += len(children)
        if type(value) in _TEXT_TYPES and isinstance(value, _TEXT_TYPES):
            cost += len(value) // 100
        if cost > _MAX_NATIVE_COST:
            return True
        if children:
            path = (*ancestor_ids, id(value))
            pending += ((child, path) for child in children)
    return False


def _has_many_shared_references(root: object) -> bool:
    """Return whether the number of paths from `root` may be exponential in its size."""
    visited_ids, pending, shared_count = set[int](), [root], 0
    while pending and shared_count <= _MAX_SHARED_REFERENCES:
        value = pending.pop()
        if id(value) in visited_ids:
            shared_count += 1
        elif children := _list_children(value):
            visited_ids.add(id(value))
            pending += children
    return shared_count > _MAX_SHARED_REFERENCES


def _needs_structural_repr(value: object) -> bool:
    """Return whether the `__repr__` of `value` is too costly to call.

    That of a large object is usually a summary, so it is called unless the object is a plain
    container, or has many paths to the same objects.
    """
    return _exceeds_native_cost(value) and (
        isinstance(value, (dict, SimpleNamespace, *_COLLECTION_TYPES))
        or hasattr(type(value), "__dataclass_fields__")
        or _has_many_shared_references(value)
    )


class _ReprWriter:
    """Writes containers item by item, and raises `_LengthExceededError` after `max_length`."""

    def __init__(self, max_length: int) -> None:
        self.chunks: list[str] = []
        self._remaining_length = max_length
        self._ancestor_ids: set[int] = set()

    def _write(self, text: str) -> None:
        self.chunks.append(text)
        self._remaining_length -= len(text)
        if self._remaining_length < 0:
            raise _LengthExceededError

    def write_value(self, value: object) -> None:
        value_type = type(value)
        try:
            if value_type in _TEXT_TYPES and isinstance(value, _TEXT_TYPES):
                self._write(repr(value[: self._remaining_length + 1]))
            elif (
                value_type.__repr__ in _BRACKETS
                or id(value) in self._ancestor_ids
                or _needs_structural_repr(value)
            ):
                self._write_structure(value)
            elif value_type in (set, frozenset) and isinstance(value, set | frozenset) and value:
                max_length = max(self._remaining_length, MAX_LINE_WIDTH)
                items = ", ".join(sorted(format_repr(item, max_length) for item in value))
                self._write(f"{{{items}}}" if value_type is set else f"frozenset({{{items}}})")
            else:
                self._write(_ADDRESS_PATTERN.sub("", repr(value)))
        except _LengthExceededError:
            raise
        except Exception as error:
            self._write(f"<{value_type.__name__} whose repr raised {type(error).__name__}>")

    def _write_structure(self, value: object) -> None:
        name = type(value).__name__
        brackets: Iterable[str] | None = _BRACKETS.get(type(value).__repr__)
        fields = None if brackets else _get_fields(value)
        if fields is not None:
            brackets = f"{name}(", ")"
        elif brackets is None:
            is_braced = isinstance(value, dict | set | frozenset)
            brackets = (f"{name}({{", "})") if is_braced else (f"{name}([", "])")
        opening, closing = "{}" if type(value) is set else brackets
        self._write(opening)
        if id(value) in self._ancestor_ids or len(self._ancestor_ids) >= _MAX_DEPTH:
            self._write(f"...{closing}")
            return
        self._ancestor_ids.add(id(value))
        try:
            self._write_items(value, fields)
        finally:
            self._ancestor_ids.remove(id(value))
        is_singleton = opening == "(" and isinstance(value, tuple) and len(value) == 1
        self._write(",)" if is_singleton else closing)

    def _write_items(self, value: object, fields: Iterable[tuple[str, object]] | None) -> None:
        if fields is not None:
            for index, (name, item) in enumerate(fields):
                self._write(f", {name}=" if index else f"{name}=")
                self.write_value(item)
        elif isinstance(value, dict):
            for index, (key, item) in enumerate(dict.items(value)):
                self._write(", " if index else "")
                self.write_value(key)
                self._write(": ")
                self.write_value(item)
        elif isinstance(value, _COLLECTION_TYPES):
            for index, item in enumerate(value):
                self._write(", " if index else "")
                self.write_value(item)


def _get_fields(value: object) -> Iterable[tuple[str, object]] | None:
    """Return the names and values of the fields of `value`, or `None` if its items are unnamed."""
    if isinstance(value, tuple):
        names = getattr(value, "_fields", None) or getattr(value, "__fields__", None)
        return zip(names, value, strict=False) if names else None
    if isinstance(value, (dict, *_COLLECTION_TYPES)):
        return None
    if isinstance(value, BaseException):
        return [("args", value.args)]
    if fields := getattr(type(value), "__dataclass_fields__", None):
        return ((name, getattr(value, name, None)) for name in fields if fields[name].repr)
    return list_attributes(value)


def list_attributes(value: object) -> list[tuple[str, object]]:
    """Return the names and values in the `__dict__` and the slots of `value`."""
    with suppress(Exception):
        state = object.__getstate__(value)
        namespaces = state if isinstance(state, tuple) else (state,)
        return [item for namespace in namespaces if namespace for item in namespace.items()]
    return []
