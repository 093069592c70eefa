"""Keeps the fields of a pickled object readable when its class cannot be imported."""

from collections.abc import Iterable, Iterator
from typing import Any, Self


class _UnresolvedClass(type):
    def __getattr__(cls, name: str) -> object:
        """Return a stub for `name`, since a pickle looks up enum members and methods by name."""
        if name.startswith("_"):
            raise AttributeError(name)
        return cls(name)


class UnresolvedObject(metaclass=_UnresolvedClass):
    """Accepts the arguments, state and items that a pickle gives to an instance."""

    __items: Any

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        self = super().__new__(cls)
        self.__items = list(args)
        vars(self).update(kwargs)
        return self

    def __setstate__(self, state: object) -> None:
        parts = state if type(state) is tuple else ()
        is_slotted = len(parts) == 2 and type(parts[1]) is dict
        for part in parts if is_slotted else [state]:
            vars(self).update(part if type(part) is dict else {"state": part} if part else {})

    def __setitem__(self, key: object, value: object) -> None:
        if type(self.__items) is list:
            self.__items = {}
        self.__items[key] = value

    def extend(self, items: Iterable[object]) -> None:
        self.__items += items

    def __getitem__(self, key: object) -> object:
        return self.__items[key]

    def __iter__(self) -> Iterator[object]:
        yield from self.__items

    def __repr__(self) -> str:
        items = self.__items if type(self.__items) is list else [self.__items]
        fields = [f"{k}={v!r}" for k, v in vars(self).items() if v is not self.__items]
        return f"{type(self).__name__}({', '.join([*map(repr, items), *fields])})"


def create_unresolved_class(module: str, qualname: str) -> type:
    return _UnresolvedClass(qualname, (UnresolvedObject,), {"__module__": module})
