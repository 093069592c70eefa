"""`StatCounter`: the mergeable count, mean, variance and range of a set of numbers."""

import copy
import math
from collections.abc import Iterable
from typing import Any, Self

type Numeric = Any
"""A number of any type, or a NumPy array. They share no static type that has arithmetic."""


def _compute_extremum(ufunc_name: str, left: Numeric, right: Numeric) -> Numeric:
    if getattr(left, "ndim", 0) or getattr(right, "ndim", 0):
        import numpy

        return getattr(numpy, ufunc_name)(left, right)
    if left != left or right != right:
        return math.nan
    return float(max(left, right) if ufunc_name == "maximum" else min(left, right))


class StatCounter:
    """Welford's running variance, and the pairwise merge of Chan, Golub and LeVeque."""

    def __init__(self, values: Iterable[Numeric] | None = None) -> None:
        self.n = 0
        self.mu: Numeric = 0.0
        self.m2: Numeric = 0.0
        self.maxValue: Numeric = -math.inf
        self.minValue: Numeric = math.inf
        for value in values or ():
            self.merge(value)

    def merge(self, value: Numeric) -> Self:
        delta = value - self.mu
        self.n += 1
        self.mu = self.mu + delta / self.n
        self.m2 = self.m2 + delta * (value - self.mu)
        if type(value) not in (int, float) or not self.minValue <= value <= self.maxValue:
            self._update_range(value, value)
        return self

    def _update_range(self, low: Numeric, high: Numeric) -> None:
        self.minValue = _compute_extremum("minimum", self.minValue, low)
        self.maxValue = _compute_extremum("maximum", self.maxValue, high)

    def mergeStats(self, other: StatCounter) -> Self:
        if not isinstance(other, StatCounter):
            raise TypeError(f"cannot merge a {type(other).__name__} into a StatCounter")
        n, m, delta = self.n, other.n, other.mu - self.mu
        if not n:
            vars(self).update(vars(other))
        elif m:
            self.m2 = self.m2 + (other.m2 + delta * delta * n * m / (n + m))
            # Adjusting the mean of the larger sample minimizes the rounding error.
            if n > 10 * m:
                self.mu = self.mu + delta * m / (n + m)
            elif m > 10 * n:
                self.mu = other.mu - delta * n / (n + m)
            else:
                self.mu = (self.mu * n + other.mu * m) / (n + m)
            self.n = n + m
            self._update_range(other.minValue, other.maxValue)
        return self

    def copy(self) -> Self:
        return copy.deepcopy(self)

    def count(self) -> int:
        return self.n

    def mean(self) -> Numeric:
        return self.mu

    def sum(self) -> Numeric:
        return self.n * self.mu

    def min(self) -> Numeric:
        return self.minValue

    def max(self) -> Numeric:
        return self.maxValue

    def variance(self) -> Numeric:
        return self.m2 / self.n if self.n else math.nan

    def sampleVariance(self) -> Numeric:
        return self.m2 / (self.n - 1) if self.n > 1 else math.nan

    def stdev(self) -> Numeric:
        return _compute_stdev(self.variance())

    def sampleStdev(self) -> Numeric:
        return _compute_stdev(self.sampleVariance())

    def asDict(self, sample: bool = False) -> dict[str, Numeric]:
        # Match PySpark, which returns the population statistics when `sample` is true.
        variance = self.variance() if sample else self.sampleVariance()
        statistics = {
            name: getattr(self, name)() for name in ("count", "mean", "sum", "min", "max")
        }
        return statistics | {"stdev": _compute_stdev(variance), "variance": variance}

    def __repr__(self) -> str:
        statistic_names = ("count", "mean", "stdev", "max", "min")
        return f"({', '.join(f'{name}: {getattr(self, name)()}' for name in statistic_names)})"


def _compute_stdev(variance: Numeric) -> Numeric:
    return variance**0.5 if getattr(variance, "ndim", 0) else math.sqrt(variance)
