"""Fits `fixed + variable * size ** exponent` to a few noisy timings.

A forecast extrapolates far beyond its samples: an error of 0.1 in the exponent is an error of 40%
at 30 times the data. So the exponent is chosen from a few common complexity classes, and one above
1 only if it fits significantly better.
"""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, median, stdev
from typing import NamedTuple

RELATIVE_NOISE = 0.05

type SizeSamples = Sequence[tuple[float, float]]
"""Pairs of a relative input size and the value measured at that size."""


class Complexity(NamedTuple):
    """A complexity class that a curve can have."""

    name: str
    exponent: float
    penalty: float
    """Added to the chi-squared error when classes are compared."""

    @property
    def is_steep(self) -> bool:
        return self.exponent >= 1.5


CONSTANT = Complexity("constant", 0, 0)
LINEAR = Complexity("linear", 1, 0)
QUADRATIC = Complexity("quadratic", 2, 8)
_SUPERLINEAR = (
    Complexity("n log n", 1.12, 5),  # Its effective exponent from 1,000 to 1,000,000 records.
    QUADRATIC,
    Complexity("n^1.5", 1.5, 18),
    Complexity("cubic", 3, 14),
)
_SIGNIFICANCE_THRESHOLD = 4
_FIXED_COST_PENALTY = 6
"""The extra penalty of a superlinear curve that treats the whole smallest run as fixed cost."""
_CACHE_MISS_EXPONENT = 1.6
"""The apparent exponent that linear work can reach while its records outgrow the CPU caches."""


class GrowthCurve(NamedTuple):
    """The function `fixed_seconds + variable_seconds * scale ** complexity.exponent`."""

    complexity: Complexity
    fixed_seconds: float
    variable_seconds: float
    """The variable part at scale 1, the largest measured size."""
    is_possibly_quadratic: bool = False
    """Whether a quadratic curve fits better, but not by enough to be chosen."""

    def compute_scale_factor(self, scale: float) -> float:
        return float(scale**self.complexity.exponent)

    def predict_seconds(self, scale: float) -> float:
        return self.fixed_seconds + self.variable_seconds * self.compute_scale_factor(scale)


def compute_medians_by_size(samples: SizeSamples) -> dict[float, float]:
    return {size: median(values) for size, values in _group_by_size(samples).items()}


def fit_growth_curve(
    samples: SizeSamples,
    noise: float,
    is_likely_constant: bool = False,
    is_memory_bound: bool = False,
) -> GrowthCurve:
    """Return the curve with the smallest penalized error on `samples`.

    `noise` is the absolute error of a timing, in seconds. `is_likely_constant` prefers a constant
    curve. `is_memory_bound` excludes steep curves while cache misses can explain the growth.
    """
    seconds_by_size = compute_medians_by_size(samples)
    if len(seconds_by_size) == 1:
        return GrowthCurve(LINEAR, 0.0, max(0.0, *seconds_by_size.values()))
    relative_noise = max(RELATIVE_NOISE, _estimate_relative_noise(samples, noise))
    # Small runs get less weight: they fit in CPU caches, and average over fewer random delays.
    weights = {
        size: len(repeats) / (noise**2 + (relative_noise * seconds_by_size[size]) ** 2 / size)
        for size, repeats in _group_by_size(samples).items()
    }
    min_size, max_size = min(seconds_by_size), max(seconds_by_size)
    baseline_seconds = max(seconds_by_size[min_size], noise)

    def compute_chi_squared(curve: GrowthCurve) -> float:
        return sum(
            weights[size] * (curve.predict_seconds(size) - seconds) ** 2
            for size, seconds in seconds_by_size.items()
        )

    def compute_penalized_error(curve: GrowthCurve) -> float:
        error = compute_chi_squared(curve) + curve.complexity.penalty
        if curve.complexity in _SUPERLINEAR:
            error += _FIXED_COST_PENALTY * min(1.0, curve.fixed_seconds / baseline_seconds)
        return error

    constant_curve = _fit_least_squares(CONSTANT, seconds_by_size, weights)
    curves = {
        complexity: _fit_least_squares(complexity, seconds_by_size, weights)
        for complexity in (LINEAR, *_SUPERLINEAR)
    }
    max_linear_seconds = baseline_seconds * (max_size / min_size) ** _CACHE_MISS_EXPONENT
    allow_steep = not is_memory_bound or seconds_by_size[max_size] > max_linear_seconds
    candidates = [
        curve for curve in curves.values() if allow_steep or not curve.complexity.is_steep
    ]
    best = min(candidates, key=compute_penalized_error)
    if not best.variable_seconds or (
        is_likely_constant
        and compute_penalized_error(constant_curve)
        < compute_penalized_error(best) + 2 * _SIGNIFICANCE_THRESHOLD
    ):
        return constant_curve
    is_possibly_quadratic = not best.complexity.is_steep and (
        compute_chi_squared(curves[QUADRATIC]) + _SIGNIFICANCE_THRESHOLD < compute_chi_squared(best)
    )
    return best._replace(is_possibly_quadratic=is_possibly_quadratic)


def _group_by_size(samples: SizeSamples) -> dict[float, list[float]]:
    repeats = defaultdict(list)
    for size, value in samples:
        repeats[size].append(value)
    return repeats


def _estimate_relative_noise(samples: SizeSamples, noise: float) -> float:
    """Return the standard deviation of repeats in excess of `noise`, relative to their mean."""
    repeated = [values for values in _group_by_size(samples).values() if len(values) > 1]
    total = sum(abs(fmean(values)) for values in repeated)
    return sum(max(0, stdev(values) - noise) for values in repeated) / total if total else 0.0


def _fit_least_squares(
    complexity: Complexity, seconds_by_size: dict[float, float], weights: dict[float, float]
) -> GrowthCurve:
    """Fit a curve of `complexity` by weighted least squares, with both terms non-negative."""
    points = [(size**complexity.exponent, y, weights[size]) for size, y in seconds_by_size.items()]
    total_weight = sum(weights.values())
    mean_x = sum(w * x for x, _, w in points) / total_weight
    mean_y = sum(w * y for _, y, w in points) / total_weight
    covariance = sum(w * (x - mean_x) * (y - mean_y) for x, y, w in points)
    if complexity is CONSTANT or covariance <= 0:
        return GrowthCurve(complexity, max(0.0, mean_y), 0.0)
    slope = covariance / sum(w * (x - mean_x) ** 2 for x, _, w in points)
    if mean_y >= slope * mean_x:
        return GrowthCurve(complexity, mean_y - slope * mean_x, slope)
    slope = sum(w * x * y for x, y, w in points) / sum(w * x * x for x, _, w in points)
    return GrowthCurve(complexity, 0.0, max(0.0, slope))
