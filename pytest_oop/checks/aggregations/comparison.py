"""Structural comparison of arbitrary values, with tolerances for floats and times."""

import sys
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from numbers import Number, Rational
from typing import Any, NamedTuple, TypeIs

RELATIVE_TOLERANCE = 1e-12
"""For double precision. Narrower types must match in the same fraction of their digits."""
TIME_TOLERANCE = timedelta(microseconds=16)
"""A mean of times has an error of up to 0.5 microseconds for each of at most 32 input values."""

type ValuePath = tuple[Hashable, ...]


class ValueDifference(NamedTuple):
    """Two unequal components, and the keys, indices or field names that lead to them."""

    path: ValuePath
    left: object
    right: object

    @property
    def is_inexact(self) -> bool:
        """Whether both operands are numbers and at least one may have been rounded."""
        operands = self.left, self.right
        return all(isinstance(operand, Number) for operand in operands) and not all(
            isinstance(operand, Rational) for operand in operands
        )

    @property
    def absolute_error(self) -> float:
        return abs(_convert_to_complex(self.left) - _convert_to_complex(self.right))


@dataclass(frozen=True)
class ValueComparator:
    """Compares values recursively.

    NaN equals NaN. Order is ignored in dicts, sets and pandas objects with unique labels.
    """

    is_exact: bool = False
    should_ignore_list_order: bool = False

    def is_equal(self, left: object, right: object) -> bool:
        return next(self.iter_differences(left, right), None) is None

    def iter_differences(
        self, left: object, right: object, path: ValuePath = ()
    ) -> Iterator[ValueDifference]:
        if _is_directly_equal(left, right):
            return
        difference = ValueDifference(path, left, right)
        if isinstance(left, Number) and isinstance(right, Number):
            if not (_is_nan(left) and _is_nan(right)) and not self._is_close(difference):
                yield difference
        elif isinstance(left, datetime | timedelta):
            if self.is_exact or not _is_time_close(left, right):
                yield difference
        elif isinstance(left, Set) and isinstance(right, Set):
            if not self._is_equal_unordered(left, right):
                yield difference
        elif _is_list(left) and _is_list(right) and self.should_ignore_list_order:
            if not self._is_equal_unordered(left, right):
                yield from self._iter_component_differences(difference)
        else:
            yield from self._iter_component_differences(difference)

    def _iter_component_differences(self, parent: ValueDifference) -> Iterator[ValueDifference]:
        left, right = _decompose_value(parent.left), _decompose_value(parent.right)
        if not (left and right and left.has_same_shape(right)):
            yield parent
        else:
            for label, component in left.by_label.items():
                yield from self.iter_differences(
                    component, right.by_label[label], (*parent.path, label)
                )

    def _is_close(self, difference: ValueDifference) -> bool:
        if self.is_exact or not difference.is_inexact:
            return False
        operands = difference.left, difference.right
        tolerance: float = RELATIVE_TOLERANCE ** min(map(_get_precision_ratio, operands))
        return difference.absolute_error <= tolerance * min(
            abs(_convert_to_complex(operand)) for operand in operands
        )

    def _is_equal_unordered(self, left: Iterable[object], right: Iterable[object]) -> bool:
        unmatched = list(right)
        for item in left:
            for index, candidate in enumerate(unmatched):
                if self.is_equal(item, candidate):
                    del unmatched[index]
                    break
            else:
                return False
        return not unmatched


class _ValueComponents(NamedTuple):
    """A container's components. Only containers of equal `kind` are compared by component."""

    kind: object
    by_label: Mapping[Any, object]

    def has_same_shape(self, other: _ValueComponents) -> bool:
        return self.kind == other.kind and self.by_label.keys() == other.by_label.keys()


def _decompose_value(value: Any) -> _ValueComponents | None:
    """Return the components of `value`, or None if it is a scalar or cannot be pickled."""
    numpy, pandas = sys.modules.get("numpy"), sys.modules.get("pandas")
    if value is None or isinstance(value, str | bytes | Number):
        return None
    if isinstance(value, Mapping):
        return _ValueComponents(Mapping, {_normalize_key(key): item for key, item in value.items()})
    if isinstance(value, tuple) or _is_list(value):
        return _ValueComponents(isinstance(value, tuple), dict(enumerate(value)))
    if numpy and isinstance(value, numpy.ndarray):
        return _ValueComponents(value.shape, dict(enumerate(value.flat)))
    if pandas and isinstance(value, pandas.Series | pandas.DataFrame):
        labels = value.columns if value.ndim == 2 else value.index
        cells = [(_normalize_key(label), cell) for label, cell in value.items()]
        return _ValueComponents(type(value), dict(cells if labels.is_unique else enumerate(cells)))
    if is_dataclass(value):
        field_names = [field.name for field in fields(value) if field.compare]
        return _ValueComponents(
            type(value).__qualname__, {name: getattr(value, name) for name in field_names}
        )
    try:
        # Compare what pickle would save: the constructor arguments, the state and any items.
        pickle_state = [
            list(item) if isinstance(item, Iterator) else item
            for item in value.__reduce_ex__(2)[1:]
        ]
    except Exception:
        return None
    return _ValueComponents(type(value).__qualname__, dict(enumerate(pickle_state)))


def _is_time_close(left: Any, right: Any) -> bool:
    with suppress(TypeError, OverflowError, ValueError):  # Incompatible types, or centuries apart.
        return bool(abs(left - right) <= TIME_TOLERANCE)
    return False


def _is_list(value: object) -> TypeIs[list[object] | deque[object]]:
    return isinstance(value, list | deque)


def _normalize_key(key: object) -> object:
    return (float, "nan") if isinstance(key, Number) and _is_nan(key) else key


def _is_directly_equal(left: object, right: object) -> bool:
    if left is right:
        return True
    try:
        equal = left == right
    except Exception:  # A container's `==` called bool() on an array that it holds.
        return False
    return equal is True or (getattr(equal, "shape", None) == () and bool(equal))


def _is_nan(number: object) -> bool:
    return number.is_nan() if isinstance(number, Decimal) else bool(number != number)


def _convert_to_complex(number: Any) -> complex:
    try:
        return complex(number)
    except OverflowError, ValueError:
        return complex("nan")


def _get_precision_ratio(number: object) -> float:
    """Return the mantissa width of `number` relative to that of a double, at most 1."""
    dtype = getattr(number, "dtype", None)
    if dtype is None or dtype.kind not in "fc":
        return 1
    return min(1.0, float(sys.modules["numpy"].finfo(dtype).nmant / 52))
