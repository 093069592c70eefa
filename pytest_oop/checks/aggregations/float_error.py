"""Determines whether floating-point rounding explains the difference between two results.

A fixed tolerance cannot: a correct sum of 1e16, 1 and -1e16 is 0 or 1, depending on the order. So
both runs are repeated with noise in the low bits of every input and intermediate float. A
difference comparable to the deviation that this noise causes is a rounding error.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from copy import replace
from decimal import Decimal
from typing import Any

from oop_engine.values.arguments import MISSING
from pytest_oop.checks.aggregations.aggregation_model import AggregationModel, Partitioning
from pytest_oop.checks.aggregations.comparison import ValueComparator, ValueDifference, ValuePath
from pytest_oop.checks.aggregations.deep_copy import copy_with_substitution
from pytest_oop.checks.outcome import ExceptionOutcome, capture_outcome

TRIAL_COUNT = 4
ERROR_MARGIN = 8
"""A factor on the observed deviation, since a trial may deviate much less than the worst case."""
PERTURBED_BIT_FRACTION = 0.25
"""The fraction of a float's mantissa bits that noise replaces."""


def is_rounding_error(
    aggregation: AggregationModel,
    partitionings: Sequence[Partitioning],
    outcomes: tuple[object, object],
    comparator: ValueComparator,
) -> bool:
    """Return whether rounding or overflow explains why the `outcomes` of `partitionings` differ."""
    errors = [outcome.error for outcome in outcomes if isinstance(outcome, ExceptionOutcome)]
    differences = [] if errors else list(comparator.iter_differences(*outcomes))
    if not all(isinstance(error, OverflowError) for error in errors):
        return False
    if not all(difference.is_inexact for difference in differences):
        return False
    if errors:
        return True
    rerun_outcomes = [
        capture_outcome(aggregation.aggregate_partitions, partitions)
        for partitions in partitionings
    ]
    exact_comparator = ValueComparator(is_exact=True)
    if not exact_comparator.is_equal(rerun_outcomes, list(outcomes)):
        return False  # The function is impure, so deviations cannot be attributed to the noise.
    max_deviations = defaultdict[ValuePath, float](float)
    for trial in range(TRIAL_COUNT):
        perturber = _FloatPerturber(trial)
        for partitions, result in zip(partitionings, outcomes, strict=True):
            perturbed_outcome = capture_outcome(perturber.run_aggregation, aggregation, partitions)
            for deviation in exact_comparator.iter_differences(result, perturbed_outcome):
                if deviation.is_inexact:
                    max_deviations[deviation.path] = max(
                        max_deviations[deviation.path], deviation.absolute_error
                    )
        if perturber.has_underflowed or all(
            _is_within_margin(difference, max_deviations)
            or (perturber.is_near_limits and _has_zero_or_nonfinite_value(difference))
            for difference in differences
        ):
            return True
    return False


def _is_within_margin(difference: ValueDifference, max_deviations: dict[ValuePath, float]) -> bool:
    return difference.absolute_error <= ERROR_MARGIN * max_deviations[difference.path]


def _has_zero_or_nonfinite_value(difference: ValueDifference) -> bool:
    return not (math.isfinite(difference.absolute_error) and difference.left and difference.right)


class _FloatPerturber:
    """Runs an aggregation with deterministic noise added to its inputs and partial results."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self.is_near_limits = False
        """Whether the square of some number would overflow or underflow."""
        self.has_underflowed = False

    def run_aggregation(self, aggregation: AggregationModel, partitions: Partitioning) -> object:
        perturbed_aggregation = replace(
            aggregation,
            seq=self._wrap_function(aggregation.seq),
            comb=self._wrap_function(aggregation.comb),
            create_combiner=self._wrap_function(aggregation.create_combiner),
        )
        return perturbed_aggregation.aggregate_partitions(
            copy_with_substitution(partitions, self._perturb_value)
        )

    def _wrap_function(self, function: Callable[..., object]) -> Callable[..., object]:
        return lambda *args: copy_with_substitution(function(*args), self._perturb_value)

    def _perturb_value(self, value: Any) -> object:
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "fc":
            limits = numpy.finfo(value.dtype)
            cells = [self._perturb_number(cell, limits.nmant, limits.maxexp) for cell in value.flat]
            array = numpy.array(cells, value.dtype).reshape(value.shape)
            return array if isinstance(value, numpy.ndarray) else array[()]
        if type(value) in (float, complex) or (type(value) is Decimal and value.is_finite()):
            float_info = sys.float_info
            return type(value)(
                self._perturb_number(value, float_info.mant_dig - 1, float_info.max_exp)
            )
        return value if isinstance(value, type) else MISSING

    def _perturb_number(self, number: Any, mantissa_bits: int, max_exponent: int) -> Any:
        """Replace the low bits of `number` with noise.

        The noise depends only on the retained bits, so equal numbers stay equal and ties remain.
        """
        if isinstance(number, complex) or number.imag:
            real = self._perturb_number(number.real, mantissa_bits, max_exponent)
            imaginary = self._perturb_number(number.imag, mantissa_bits, max_exponent)
            return complex(real, imaginary)
        number = float(number.real)
        if not number or not math.isfinite(number):
            return number
        mantissa, exponent = math.frexp(number)
        if abs(exponent) > max_exponent * 0.49:
            self.is_near_limits = True
            self.has_underflowed |= exponent < 3 - max_exponent
        retained_bits = round(mantissa_bits * (1 - PERTURBED_BIT_FRACTION))
        truncated_mantissa = math.trunc(math.ldexp(mantissa, retained_bits))
        noise = hash((self._seed, truncated_mantissa, exponent)) % 251 / 256
        return math.ldexp(
            truncated_mantissa + math.copysign(noise, truncated_mantissa), exponent - retained_bits
        )
