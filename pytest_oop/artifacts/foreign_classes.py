"""Completes a class that another version of Python saved by value.

The methods that `dataclass` and `namedtuple` generate have no source, so they are generated again.
"""

import dataclasses
import inspect
import sys
from collections import namedtuple
from collections.abc import Callable
from enum import Enum
from types import FunctionType
from typing import Any, ClassVar

_DATACLASS_OPTIONS = ("init", "repr", "eq", "order", "unsafe_hash", "frozen")
_FIELD_OPTIONS = ("default", "default_factory", "init", "repr", "hash", "compare", "kw_only")
_PSEUDO_FIELD_TYPES = {"_FIELD_CLASSVAR": ClassVar, "_FIELD_INITVAR": dataclasses.InitVar}
_METHODS_NEEDED_TO_OPEN = frozenset(
    f"__{name}__"
    for name in (
        *("new", "init_subclass", "del", "getstate", "setstate", "reduce", "reduce_ex"),
        *("getattr", "getattribute", "setattr", "hash", "eq", "repr", "str"),
    )
)


def complete_attributes(
    cls: type, attributes: dict[str, Any], is_unavailable: Callable[[object], bool]
) -> None:
    """Change `attributes`, the saved members of `cls`, to members that work on this Python.

    `is_unavailable(function)` says whether no source was found for `function`.
    """
    if issubclass(cls, Enum):  # This Python's enum metaclass has set its own private members.
        for name in [name for name in attributes if name.startswith("_") and name in vars(cls)]:
            del attributes[name]
    for name in _METHODS_NEEDED_TO_OPEN & attributes.keys():
        if is_unavailable(_get_function(attributes[name])) and not _is_generated(attributes[name]):
            del attributes[name]
    if "__dataclass_fields__" in attributes:
        _copy_generated_members(_create_dataclass(cls, attributes), cls, attributes)
    elif tuple in cls.__bases__ and "_field_defaults" in attributes:
        defaults = attributes["_field_defaults"].values()
        template = namedtuple(cls.__name__, attributes["_fields"], rename=True, defaults=defaults)  # type: ignore[misc]
        _copy_generated_members(template, cls, attributes)
    elif "__repr__" not in attributes and any(map(is_unavailable, attributes.values())):
        attributes["__repr__"] = format_fields


def format_fields(instance: object) -> str:
    fields = ", ".join(f"{name}={value!r}" for name, value in vars(instance).items())
    return f"{type(instance).__name__}({fields})"


def _get_function(member: object) -> object:
    function = getattr(member, "__func__", member)
    return inspect.unwrap(function) if callable(function) else function


def _is_generated(member: object) -> bool:
    function = _get_function(member)
    return type(function) is FunctionType and is_standard_library_code(
        function.__code__.co_filename, function.__module__
    )


def is_standard_library_code(file: str, module: str) -> bool:
    """Return whether the standard library defined or generated the code of `file`."""
    return file == "<string>" or module in sys.stdlib_module_names


def _create_dataclass(cls: type, attributes: dict[str, Any]) -> type:
    fields = [
        (
            name,
            _PSEUDO_FIELD_TYPES.get(field._field_type.name, field.type),
            dataclasses.field(
                metadata=field.metadata,
                **{option: getattr(field, option) for option in _FIELD_OPTIONS},
            ),
        )
        for name, field in attributes.pop("__dataclass_fields__").items()
    ]
    options = attributes.pop("__dataclass_params__")
    has_post_init = "__post_init__" in attributes or hasattr(cls, "__post_init__")
    return dataclasses.make_dataclass(
        cls.__name__,
        fields,
        namespace={"__post_init__": None} if has_post_init else {},
        **{option: getattr(options, option) for option in _DATACLASS_OPTIONS},
    )


def _copy_generated_members(template: type, cls: type, attributes: dict[str, object]) -> None:
    for name, member in vars(template).items():
        is_replaced = _is_generated(attributes[name]) if name in attributes else True
        if name.startswith("__dataclass_") or (is_replaced and _is_generated(member)):
            attributes[name] = member
            for cell in getattr(member, "__closure__", None) or ():
                if cell.cell_contents is template:  # As in a frozen class's `__setattr__`.
                    cell.cell_contents = cls
