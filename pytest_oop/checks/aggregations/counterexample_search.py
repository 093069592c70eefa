"""Searches for an input on which two runs of an aggregation have different outcomes.

Only runs that Spark could execute are compared, so a function is never reported for arguments that
it cannot receive.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import replace
from functools import cache
from itertools import chain, combinations, islice, pairwise, permutations, product
from math import comb
from typing import TYPE_CHECKING, Any, NamedTuple

from oop_engine.probes.aggregation_methods import AggregationKind
from pytest_oop.checks.aggregations.aggregation_model import (
    AggregationModel,
    Partitioning,
)
from pytest_oop.checks.aggregations.comparison import ValueComparator
from pytest_oop.checks.aggregations.float_error import is_rounding_error
from pytest_oop.checks.delta_debugging import find_minimal_subset
from pytest_oop.checks.outcome import ExceptionOutcome, capture_outcome

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

MAX_EXAMPLES = 300
"""The number of inputs to draw from a strategy, or from a list for each short input length."""
MAX_INPUT_LENGTH = 32
_MAX_EXHAUSTIVE_LENGTH = 3
"""Up to this many values, every partitioning is merged in every order."""
_RANDOM_LAYOUT_COUNT = 6
_SIMPLEST_VALUE_COUNT = 5

type EqualityFunction = Callable[[Any, Any], object]
type PartitionLayout = tuple[slice, ...]


class Counterexample(NamedTuple):
    """An input, and two partitionings of it whose outcomes differ."""

    aggregation: AggregationModel
    values: list[object]
    partitionings: tuple[Partitioning, Partitioning]
    outcomes: tuple[object, object]


class CounterexampleSearch:
    """Runs `aggregation` on different partitionings of an input and compares with `equal`."""

    def __init__(
        self, aggregation: AggregationModel, equal: ValueComparator | EqualityFunction
    ) -> None:
        self.aggregation = aggregation
        self._equal = equal
        self._first_error: Exception | None = None
        self._has_merged_values = False
        self._tree_counterexample: Counterexample | None = None

    @property
    def blocking_error(self) -> Exception | None:
        """The first error raised, if no run merged two values and so nothing was checked."""
        return None if self._has_merged_values else self._first_error

    def is_same_outcome(self, left: object, right: object) -> bool:
        """Return whether `left` and `right` are equal. Any two errors are: both fail the job."""
        if isinstance(left, ExceptionOutcome) or isinstance(right, ExceptionOutcome):
            return isinstance(left, ExceptionOutcome) and isinstance(right, ExceptionOutcome)
        if isinstance(self._equal, ValueComparator):
            return self._equal.is_equal(left, right)
        return bool(self._equal(left, right))

    def check_input(self, values: list[object]) -> Counterexample | None:
        """Compare the outcome of `values` in one partition with that of other partitionings."""
        aggregation = self.aggregation
        if not values and not aggregation.should_fold_empty_partitions:
            return None
        baseline_outcome = capture_outcome(aggregation.aggregate_partitions, [values])
        if isinstance(baseline_outcome, ExceptionOutcome):
            self._first_error = self._first_error or baseline_outcome.error
        elif len(values) > 1:
            self._has_merged_values = True
        layouts = _list_partition_layouts(len(values), aggregation.should_fold_empty_partitions)
        for layout in layouts:
            partitionings = [values], [values[partition_slice] for partition_slice in layout]
            if counterexample := self._compare_partitionings(
                aggregation, values, partitionings, baseline_outcome
            ):
                return counterexample
        if aggregation.kind is AggregationKind.AGGREGATE and self._tree_counterexample is None:
            # Merging left to right from the zero value can hide a violation: in `fold(0, sub)`,
            # the two negations cancel out.
            tree_aggregation = replace(aggregation, kind=AggregationKind.TREE)
            self._tree_counterexample = self._compare_partitionings(
                tree_aggregation, values, ([[], values], [values, []]), baseline_outcome
            )
        return None

    def _compare_partitionings(
        self,
        aggregation: AggregationModel,
        values: list[object],
        partitionings: tuple[Partitioning, Partitioning],
        baseline_outcome: object,
    ) -> Counterexample | None:
        outcome = capture_outcome(aggregation.aggregate_partitions, partitionings[1])
        outcomes = baseline_outcome, outcome
        is_tolerated = self.is_same_outcome(*outcomes) or (
            isinstance(self._equal, ValueComparator)
            and not self._equal.is_exact
            and is_rounding_error(aggregation, partitionings, outcomes, self._equal)
        )
        if is_tolerated:
            return None
        return Counterexample(aggregation, values, partitionings, outcomes)

    def search_samples(
        self, samples: Sequence[object], allow_repeats: bool, max_examples: int = MAX_EXAMPLES
    ) -> Counterexample | None:
        """Check inputs built from `samples`, using each at most once unless `allow_repeats`."""
        for indices in _iter_input_indices(len(samples), allow_repeats, max_examples):
            if counterexample := self.check_input([samples[index] for index in indices]):
                return self._shrink_counterexample(counterexample)
        return self._tree_counterexample

    def search_strategy(self, strategy: SearchStrategy[object]) -> Counterexample | None:
        """Check lists of values drawn from the Hypothesis `strategy`."""
        from hypothesis.strategies import lists

        counterexamples: list[Counterexample] = []

        def has_counterexample(values: list[object]) -> bool:
            counterexample = self.check_input(values)
            counterexamples.extend([counterexample] if counterexample else [])
            return counterexample is not None

        for min_size, max_size, budget_divisor in (
            (1, _MAX_EXHAUSTIVE_LENGTH, 1),
            (_MAX_EXHAUSTIVE_LENGTH, MAX_INPUT_LENGTH, 4),
        ):
            inputs = lists(strategy, min_size=min_size, max_size=max_size)
            _find_example(inputs, has_counterexample, MAX_EXAMPLES // budget_divisor)
            if counterexamples:
                return self._shrink_counterexample(counterexamples[-1])
        # Ties, such as 1 and -1 by magnitude, are rare in one draw but common among simple values.
        return self.search_samples(_find_simplest_values(strategy), allow_repeats=False)

    def _shrink_counterexample(self, counterexample: Counterexample) -> Counterexample:
        counterexamples = [counterexample]

        def has_counterexample(indices: Sequence[int]) -> bool:
            reduced = self.check_input([counterexample.values[index] for index in indices])
            counterexamples.extend([reduced] if reduced else [])
            return reduced is not None

        find_minimal_subset(len(counterexample.values), has_counterexample)
        return min(counterexamples, key=lambda candidate: len(candidate.values))


def _find_example[T](
    strategy: SearchStrategy[T], condition: Callable[[T], bool], max_examples: int
) -> list[T]:
    """Return a list with the simplest value that satisfies `condition`, or an empty list."""
    import hypothesis

    settings = hypothesis.settings(
        max_examples=max_examples,
        database=None,
        deadline=None,
        derandomize=True,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    # Hypothesis reports an impure function as flaky, but its differing runs are a counterexample.
    with suppress(hypothesis.errors.NoSuchExample, hypothesis.errors.Flaky):
        return [hypothesis.find(strategy, condition, settings=settings, random=random.Random(0))]
    return []


def _find_simplest_values(strategy: SearchStrategy[object]) -> list[object]:
    values_by_repr: dict[str, object] = {}
    for _ in range(_SIMPLEST_VALUE_COUNT):
        for example in _find_example(strategy, lambda value: repr(value) not in values_by_repr, 20):
            values_by_repr[repr(example)] = example
    return list(values_by_repr.values())


def _iter_input_indices(
    sample_count: int, allow_repeats: bool, max_examples: int
) -> Iterator[Sequence[int]]:
    """Yield the sample indices of each input: short inputs first, exhaustively if they are few."""
    rng, indices = random.Random(0), range(sample_count)
    for size in range(1, _MAX_EXHAUSTIVE_LENGTH + 1):
        if comb(sample_count, size) <= max_examples:
            yield from combinations(indices, size)
        else:
            if size == 2:  # Adjacent records are the most likely to tie.
                yield from islice(pairwise(indices), max_examples)
            yield from (sorted(rng.sample(indices, size)) for _ in range(max_examples))
        if allow_repeats:
            yield from islice(product(indices, repeat=size), max_examples // 4)
    max_length = MAX_INPUT_LENGTH if allow_repeats else min(sample_count, MAX_INPUT_LENGTH)
    if max_length > _MAX_EXHAUSTIVE_LENGTH:
        draw_indices = rng.choices if allow_repeats else rng.sample
        for _ in range(max_examples // 20):
            yield draw_indices(indices, k=rng.randint(_MAX_EXHAUSTIVE_LENGTH + 1, max_length))
        # Use every sample at least once, since a single outlier may cause the difference.
        yield from (indices[start : start + max_length] for start in indices[::max_length])


@cache
def _list_partition_layouts(value_count: int, include_empty: bool) -> list[PartitionLayout]:
    """Return ordered partitionings of `value_count` values as slices, simplest first."""

    def split_at_points(points: Sequence[int]) -> PartitionLayout:
        return tuple(slice(*bounds) for bounds in pairwise([0, *points, value_count]))

    interior_points = range(1, value_count)
    layouts = [split_at_points([value_count]), split_at_points([0])] if include_empty else []
    if value_count <= _MAX_EXHAUSTIVE_LENGTH:
        split_point_sets = chain.from_iterable(
            combinations(interior_points, split_count) for split_count in interior_points
        )
        return layouts + [
            order for points in split_point_sets for order in permutations(split_at_points(points))
        ]
    for points in ([1], [value_count // 2], [value_count - 1], interior_points):
        layouts += [split_at_points(points), split_at_points(points)[::-1]]
    rng = random.Random(value_count)
    for _ in range(_RANDOM_LAYOUT_COUNT):
        split_count = rng.randint(1, min(value_count - 1, 4))
        slices = split_at_points(sorted(rng.sample(interior_points, split_count)))
        layouts.append(tuple(rng.sample(slices, len(slices))))
    return layouts
