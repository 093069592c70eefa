"""Chooses the values of a swept parameter, and bisects to where a limit stops being met."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

POINT_COUNT = 16
RELATIVE_PRECISION = 0.01


class ParameterSweep(NamedTuple):
    """The values at which to evaluate one parameter."""

    parameter: str
    values: tuple[float, ...]
    """In ascending order."""
    is_range: bool = False
    """Whether values between those of `values` may be evaluated too."""
    is_integer: bool = False

    @classmethod
    def from_range(
        cls, parameter: str, low: float, high: float, is_integer: bool
    ) -> ParameterSweep:
        """Sweep `low` to `high`: a short integer range in full, otherwise at `POINT_COUNT` points.

        The points are spaced geometrically, as run times vary, or linearly if `low` is 0.
        """
        if is_integer and high - low < POINT_COUNT:
            return cls(parameter, tuple(range(int(low), int(high) + 1)), True, is_integer)
        fractions = [point / (POINT_COUNT - 1) for point in range(1, POINT_COUNT - 1)]
        interior_values = [
            low * (high / low) ** fraction if low else high * fraction for fraction in fractions
        ]
        rounded_values = (round(v) if is_integer else float(f"{v:.3g}") for v in interior_values)
        values = sorted(value for value in {low, high, *rounded_values} if low <= value <= high)
        return cls(parameter, tuple(values), True, is_integer)

    def bisect_crossings(self, meets_limit: Callable[[float], bool]) -> ParameterSweep:
        """Return the sweep plus the two values around each point where `meets_limit` changes."""
        values = set(self.values)
        for low, high in pairwise(self.values if self.is_range else ()):
            if meets_limit(low) != meets_limit(high):
                while high - low > (
                    1 if self.is_integer else RELATIVE_PRECISION * max(high, self.values[1])
                ):
                    middle = (low + high) // 2 if self.is_integer else (low + high) / 2
                    if meets_limit(middle) == meets_limit(low):
                        low = middle
                    else:
                        high = middle
                values |= {low, high}
        return self._replace(values=tuple(sorted(values)))
