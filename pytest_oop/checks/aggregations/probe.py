"""Samples the input of one aggregation under `--oop-check`, and checks it on those samples."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from math import ceil
from types import FrameType
from typing import Any, NamedTuple, cast

from oop_engine.api.accumulators import AccumulatorParam
from oop_engine.api.rdd import RDD
from oop_engine.capture.operators import get_function_name
from oop_engine.capture.stack_frames import build_live_traceback
from oop_engine.introspection import is_pytest_frame
from oop_engine.lineage import shorten_path
from oop_engine.probes.aggregation_methods import AGGREGATION_METHODS, AggregationKind
from oop_engine.probes.reservoir_sampler import (
    AggregationSampler,
    Reservoir,
    ReservoirAccumulatorParam,
)
from oop_engine.values.arguments import MISSING
from oop_engine.values.placeholders import detach_shared_variable
from oop_engine.values.value_repr import format_repr
from pytest_oop.checks.aggregations.aggregation_model import AggregationModel
from pytest_oop.checks.aggregations.comparison import ValueComparator
from pytest_oop.checks.aggregations.counterexample import (
    NonDeterministic,
    build_nondeterminism_error,
)
from pytest_oop.checks.aggregations.counterexample_search import (
    Counterexample,
    CounterexampleSearch,
)
from pytest_oop.checks.aggregations.deep_copy import copy_with_substitution

_MAX_VALUES_PER_KEY = 256
_MIN_VALUES_PER_KEY = 8
_VALUE_BUDGET = 2048
_EXAMPLE_BUDGET = 400
"""The number of examples for all keys together."""
_MIN_EXAMPLES = 4
_TYPICAL_VALUE_BYTES = 2048
"""Larger values take longer to copy and merge, so they get proportionally fewer examples."""


class CheckResult(NamedTuple):
    """The result of checking one aggregation call."""

    error: NonDeterministic | None = None
    has_only_order_difference: bool = False
    skip_reason: str = ""
    """Why the aggregation could not be checked, or an empty string."""


class AggregationProbe:
    """One call of `method_name` on `rdd`. The caller must run the method on `sampled_rdd`."""

    def __init__(
        self, rdd: RDD[object], method_name: str, args: Sequence[Any], caller_frame: FrameType
    ) -> None:
        kind, function_parameters, self._is_by_key = AGGREGATION_METHODS[method_name]
        has_zero = kind not in (AggregationKind.REDUCE, AggregationKind.COMBINE)
        functions = args[has_zero:][: len(function_parameters)]
        self.call_description = f"{method_name}({', '.join(map(get_function_name, functions))})"
        self.call_site = f"{shorten_path(caller_frame.f_code.co_filename)}:{caller_frame.f_lineno}"
        self._traceback = build_live_traceback(caller_frame, is_pytest_frame)
        # An RDD partitioned by key is not shuffled, so each action sends its samples again.
        self._is_partitioned_by_key = self._is_by_key and rdd.partitioner is not None
        param = cast(AccumulatorParam[list[Reservoir]], ReservoirAccumulatorParam())
        self._accumulator = rdd.context.accumulator([], param)
        self.sampled_rdd = rdd.filter(AggregationSampler(self._accumulator, self._is_by_key))
        self._skip_reason = ""
        try:
            zero, functions = copy_with_substitution(
                (args[0] if has_zero else None, functions),
                lambda value: detach_shared_variable(value) or MISSING,
            )
        except Exception as error:
            self._skip_reason = f"copying its functions raised {type(error).__name__}"
            return
        if kind is AggregationKind.COMBINE:
            self._aggregation = AggregationModel(
                kind, functions[1], functions[2], create_combiner=functions[0]
            )
        else:
            self._aggregation = AggregationModel(kind, functions[0], functions[-1], zero)

    @property
    def has_run(self) -> bool:
        return bool(self._accumulator.value)

    def drain_reservoirs(self) -> list[Reservoir]:
        """Remove and return the samples, since PySpark never frees an accumulator."""
        reservoirs, self._accumulator.value = self._accumulator.value, []
        return reservoirs

    def check_samples(self, repetition: int) -> CheckResult:
        """Search the collected samples for a counterexample.

        The budgets are divided by `repetition`, so that an aggregation in a loop stays cheap.
        """
        reservoirs = self.drain_reservoirs()
        if self._skip_reason:
            return CheckResult(skip_reason=self._skip_reason)
        samples = self._group_samples_by_key(reservoirs, _VALUE_BUDGET // repetition)
        total_bytes = sum(reservoir.size_bytes for reservoir in reservoirs)
        mean_value_bytes = total_bytes / max(1, sum(map(len, samples)))
        size_factor = max(1, mean_value_bytes / _TYPICAL_VALUE_BYTES)
        budget_divisor = repetition * max(1, len(samples)) * size_factor
        max_examples = max(_MIN_EXAMPLES, int(_EXAMPLE_BUDGET / budget_divisor))
        search = CounterexampleSearch(self._aggregation, ValueComparator())
        if _find_first_counterexample(search, samples, max_examples) is None:
            skip_reasons = [entry.skip_reason for entry in reservoirs if entry.skip_reason]
            if search.blocking_error:
                error_name = type(search.blocking_error).__name__
                skip_reasons.append(f"it raised {error_name} on every sample")
            is_partial = any(reservoir.is_partial for reservoir in reservoirs)
            if is_partial and max(map(len, samples), default=0) < 3:
                skip_reasons.append("none of the keys that were sampled had three values")
            return CheckResult(skip_reason=min(skip_reasons, default=""))
        unordered_comparator = ValueComparator(should_ignore_list_order=True)
        search = CounterexampleSearch(self._aggregation, unordered_comparator)
        counterexample = _find_first_counterexample(search, samples, max_examples)
        if counterexample is None:
            return CheckResult(has_only_order_difference=True)
        description = f"{self.call_description} at {self.call_site}"
        error = build_nondeterminism_error(search, counterexample, description)
        return CheckResult(error.with_traceback(self._traceback))

    def _group_samples_by_key(
        self, reservoirs: list[Reservoir], value_budget: int
    ) -> list[list[object]]:
        """Return each key's values, longest list first, downsampled to about `value_budget`."""
        samples_by_key = defaultdict[object, list[list[object]]](list)
        # Sorted so that the result does not depend on the order in which tasks finish.
        for reservoir in sorted(
            reservoirs, key=lambda entry: format_repr(entry.values_by_key, 100_000)
        ):
            for key, values in reservoir.values_by_key.items():
                samples_by_key[key].append(values)
        samples = [
            max(task_samples, key=len)
            if self._is_partitioned_by_key
            else list(chain.from_iterable(task_samples))
            for task_samples in samples_by_key.values()
        ]
        samples = sorted(samples, key=len, reverse=True)[:_EXAMPLE_BUDGET]
        values_per_key = value_budget // max(1, len(samples))
        max_values = min(_MAX_VALUES_PER_KEY, max(_MIN_VALUES_PER_KEY, values_per_key))
        return [values[:: ceil(len(values) / max_values)] for values in samples]


def _find_first_counterexample(
    search: CounterexampleSearch, samples: list[list[object]], max_examples: int
) -> Counterexample | None:
    counterexamples = (
        search.search_samples(values, allow_repeats=False, max_examples=max_examples)
        for values in samples
    )
    return next(filter(None, counterexamples), None)
