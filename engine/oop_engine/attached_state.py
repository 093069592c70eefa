"""Typed state that is stored on objects of other packages, such as PySpark's RDDs."""

from collections.abc import Callable


class StateKey[T]:
    """Stores one value of type `T` in the `__dict__` of any object, for the object's lifetime.

    A `WeakKeyDictionary` cannot do this: PySpark's classes overload `==`, and a value that
    refers to its owner would keep the owner alive.
    """

    def __init__(self, name: str) -> None:
        self._attribute_name = f"<pytest-oop {name}>"

    def get(self, owner: object) -> T | None:
        # Not `getattr`: a DataFrame resolves an unknown attribute as a column.
        value: T | None = getattr(owner, "__dict__", {}).get(self._attribute_name)
        return value

    def ensure(self, owner: object, create_value: Callable[[], T]) -> T:
        """Return the value of `owner`, after storing a new one if it has none."""
        value = self.get(owner)
        return self.set(owner, create_value()) if value is None else value

    def set(self, owner: object, value: T) -> T:
        vars(owner)[self._attribute_name] = value
        return value
