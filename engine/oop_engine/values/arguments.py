"""Defines `Arguments`, the record of a multi-argument call, and the `MISSING` sentinel."""

import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any, Self

from oop_engine.introspection import get_signature


class MissingValue(enum.Enum):
    """The absence of a value, where `None` would be a value."""

    MISSING = enum.auto()


MISSING = MissingValue.MISSING


def _get_positional_names(function: Callable[..., object]) -> Sequence[str]:
    if type(function) is FunctionType and not vars(function):  # Faster than `get_signature`.
        return function.__code__.co_varnames[: function.__code__.co_argcount]
    with suppress(TypeError, ValueError):
        parameters = get_signature(function).parameters.values()
        return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return []


class Arguments(tuple[Any, ...]):
    """The record of a function that takes several arguments: a tuple with their names."""

    _fields: tuple[str, ...]
    keyword_count: int
    """The number of trailing values that are passed by keyword."""

    def __new__(
        cls, values: Iterable[object], fields: Iterable[str] = (), keyword_count: int = 0
    ) -> Self:
        self = super().__new__(cls, values)
        self._fields, self.keyword_count = tuple(fields), keyword_count
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return Arguments, (tuple(self), self._fields, self.keyword_count)

    @classmethod
    def from_call(
        cls, function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Self:
        names = list(_get_positional_names(function)[: len(args)])
        names += [f"_{index}" for index in range(len(names), len(args))]
        return cls((*args, *kwargs.values()), (*names, *kwargs), keyword_count=len(kwargs))

    def replace_values(self, values: Iterable[object]) -> Arguments:
        return Arguments(values, self._fields, self.keyword_count)

    def apply_function[T](self, function: Callable[..., T]) -> T:
        positional_count = len(self) - self.keyword_count
        keywords = zip(self._fields[positional_count:], self[positional_count:], strict=True)
        return function(*self[:positional_count], **dict(keywords))

    def __repr__(self) -> str:
        if len(self._fields) != len(self):
            return super().__repr__()
        return ", ".join(
            f"{name}=({value!r})" if isinstance(value, Arguments) else f"{name}={value!r}"
            for name, value in zip(self._fields, self, strict=True)
        )
