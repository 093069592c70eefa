"""Deep-copies an object through pickle, substituting selected objects inside it."""

import io
from collections.abc import Callable

from oop_engine import scope
from oop_engine.values import serializer
from oop_engine.values.arguments import MISSING


def copy_with_substitution[T](value: T, get_substitute: Callable[[object], object]) -> T:
    """Return a deep copy of `value` with some components replaced.

    `get_substitute` receives each component and returns its replacement, or `MISSING` to copy it.
    """
    substitutes: list[object] = []

    def get_persistent_id(component: object) -> int | None:
        if (substitute := get_substitute(component)) is MISSING:
            return None
        substitutes.append(substitute)
        return len(substitutes) - 1

    file = io.BytesIO()
    _SubstitutingPickler(file, get_persistent_id).dump(value)
    file.seek(0)
    return _SubstitutingUnpickler(file, substitutes).load()  # type: ignore[no-any-return]


class _SubstitutingPickler(serializer.ClosurePickler):
    def __init__(self, file: io.BytesIO, get_persistent_id: Callable[[object], int | None]) -> None:
        super().__init__(file, scope.get_settings().host.should_pickle_by_value)
        self._get_persistent_id = get_persistent_id

    def persistent_id(self, obj: object) -> int | None:
        return self._get_persistent_id(obj)


class _SubstitutingUnpickler(serializer.ClassPreservingUnpickler):
    def __init__(self, file: io.BytesIO, substitutes: list[object]) -> None:
        super().__init__(file)
        self._substitutes = substitutes

    def persistent_load(self, pid: int) -> object:
        return self._substitutes[pid]
