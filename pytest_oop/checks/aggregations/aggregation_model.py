"""A sequential model of Spark's aggregations, for a given partitioning and merge order."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import reduce
from typing import Any

from oop_engine.probes.aggregation_methods import AggregationKind

type AggregationFunction = Callable[[Any, Any], object]
type Partitioning = list[list[object]]
"""Partitions, in the order in which their partial results are merged."""


@dataclass(frozen=True)
class AggregationModel:
    """An aggregation's functions and zero value. The functions get copies and may mutate them."""

    kind: AggregationKind
    seq: AggregationFunction
    comb: AggregationFunction
    zero: object = None
    create_combiner: Callable[[object], object] = lambda value: value

    @property
    def has_zero(self) -> bool:
        return self.kind not in (AggregationKind.REDUCE, AggregationKind.COMBINE)

    @property
    def should_fold_empty_partitions(self) -> bool:
        return self.kind in (AggregationKind.AGGREGATE, AggregationKind.TREE)

    def fold_partition(self, partition: Sequence[object]) -> object:
        values = map(deepcopy, partition)
        initial_value = deepcopy(self.zero) if self.has_zero else self.create_combiner(next(values))
        return reduce(self.seq, values, initial_value)

    def aggregate_partitions(self, partitions: Partitioning) -> object:
        driver_partitions: Partitioning = [[]] if self.kind is AggregationKind.AGGREGATE else []
        return reduce(self.comb, map(self.fold_partition, driver_partitions + partitions))
