"""Finds the fields of a record that the failing line names, which a report shows first."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from oop_engine.capture.stack_frames import SavedFrame
from oop_engine.values.saved_value import restore_value
from oop_engine.values.value_repr import list_attributes

_MAX_FIELDS = 4
_MAX_DEPTH = 4
_STRING_PATTERN = re.compile(r"""(["'])(.*?)\1""")
_SUBSCRIPT_PATTERN = re.compile(r"(?:\[|\.get\()(-?\w+)[],)]")


class Field(NamedTuple):
    path: str
    """Such as `address.zip` or `items[3]`."""
    value: object


def list_field_keys(frame: SavedFrame) -> list[str | int]:
    """Return the names and indexes by which the current line of `frame` may read a field."""
    line, variables = frame.source_line, frame.globals | frame.locals
    keys: list[str | int] = []
    for subscript in _SUBSCRIPT_PATTERN.findall(line):
        if re.fullmatch(r"-?\d{1,9}", subscript):
            keys.append(int(subscript))
        elif (saved := variables.get(subscript)) and saved.type_name in ("str", "int"):
            keys += [key] if isinstance(key := restore_value(saved), str | int) else []
    keys += [text for _, text in _STRING_PATTERN.findall(line)]
    keys += re.findall(r"[^\W\d]\w*", _STRING_PATTERN.sub(" ", line))
    return list(dict.fromkeys(keys))


def find_fields(record: object, keys: Sequence[str | int]) -> list[Field]:
    """Return the innermost fields of `record` that are reached only through `keys`."""
    try:
        fields = list(islice(_iter_fields(record, keys, "", _MAX_DEPTH), _MAX_FIELDS))
        if not fields and type(record) is tuple and len(record) == 2:  # As `mapValues` reads it.
            fields = list(islice(_iter_fields(record[1], keys, "[1]", _MAX_DEPTH), _MAX_FIELDS))
    except Exception:  # The record's own methods may raise anything.
        return []
    return fields


def _iter_fields(
    value: object, keys: Sequence[str | int], path: str, max_depth: int
) -> Iterator[Field]:
    children = _get_named_children(value)
    for key in keys if max_depth else ():
        if key in children:
            child = children[key]
        elif isinstance(key, int) and isinstance(value, list | tuple) and key in _get_range(value):
            child = value[key]
        else:
            continue
        is_name = isinstance(key, str) and key.isidentifier()
        child_path = f"{path}.{key}".removeprefix(".") if is_name else f"{path}[{key!r}]"
        inner_fields = _iter_fields(child, keys, child_path, max_depth - 1)
        yield next(inner_fields, Field(child_path, child))
        yield from inner_fields


def _get_range(items: Sequence[object]) -> range:
    return range(-len(items), len(items))


def _get_named_children(value: object) -> Mapping[str | int, object]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple):
        names = getattr(value, "_fields", None) or getattr(value, "__fields__", ())
        return dict(zip(names, value, strict=False))
    return dict(list_attributes(value))
