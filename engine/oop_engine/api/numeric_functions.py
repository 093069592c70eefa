"""RDD actions on numeric records."""

import math
import operator
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Self

from oop_engine.api.actions import ActionMixin
from oop_engine.api.partition_functions import (
    aggregate_partition,
    create_point_range,
    find_bucket,
    is_comparable,
    merge_ranges,
)
from oop_engine.api.stat_counter import Numeric, StatCounter
from oop_engine.capture.operators import OperatorKind, create_builtin_operator
from oop_engine.values.arguments import MISSING


class BoundedFloat(float):
    """An estimate with its bounds, which are equal since the embedded engine is exact."""

    confidence: float
    low: float
    high: float

    @classmethod
    def from_exact_value(cls, value: float) -> Self:
        self = cls(value)
        self.confidence, self.low, self.high = 1.0, float(value), float(value)
        return self


class StatisticsMixin[T](ActionMixin[T]):
    """The `RDD` methods that compute sums, statistics, approximations and histograms."""

    def sum(self) -> Numeric:
        sums = self._apply_builtin(OperatorKind.PARTITION, "sum", partial(aggregate_partition, sum))
        return sums._merge_on_driver(
            create_builtin_operator(OperatorKind.FOLD, "sum", operator.add, 0)
        )

    def stats(self) -> StatCounter:
        counters = self._apply_builtin(
            OperatorKind.PARTITION, "stats", partial(aggregate_partition, StatCounter)
        )
        return counters._merge_on_driver(  # type: ignore[no-any-return]
            create_builtin_operator(OperatorKind.FOLD, "stats", StatCounter.mergeStats, MISSING)
        )

    def mean(self) -> Numeric:
        return self.stats().mean()

    def variance(self) -> Numeric:
        return self.stats().variance()

    def stdev(self) -> Numeric:
        return self.stats().stdev()

    def sampleStdev(self) -> Numeric:
        return self.stats().sampleStdev()

    def sampleVariance(self) -> Numeric:
        return self.stats().sampleVariance()

    def countApprox(self, timeout: int, confidence: float = 0.95) -> int:
        return self.count()

    def sumApprox(self, timeout: int, confidence: float = 0.95) -> BoundedFloat:
        return BoundedFloat.from_exact_value(self.sum())

    def meanApprox(self, timeout: int, confidence: float = 0.95) -> BoundedFloat:
        return BoundedFloat.from_exact_value(
            self._apply_builtin(OperatorKind.MAP, "meanApprox", float).mean()
        )

    def countApproxDistinct(self, relativeSD: float = 0.05) -> int:
        if relativeSD < 0.000017:
            raise ValueError(f"relativeSD must be at least 0.000017, got {relativeSD}")
        return self.distinct().count()

    def histogram(
        self, buckets: int | list[Numeric] | tuple[Numeric, ...]
    ) -> tuple[Sequence[Numeric], list[int]]:
        if isinstance(buckets, int):
            edges, width = self._compute_even_edges(buckets)
        elif isinstance(buckets, list | tuple):
            edges, width = buckets, _find_uniform_width(buckets)
        else:
            raise TypeError(f"buckets must be an int, list or tuple, got {type(buckets).__name__}")
        indexes = self._apply_builtin(
            OperatorKind.FLAT_MAP, "histogram", partial(find_bucket, edges, width)
        )
        counts = Counter(indexes.countByValue())
        return edges, [counts[index] for index in range(len(edges) - 1)]

    def _compute_even_edges(self, bucket_count: int) -> tuple[Sequence[Numeric], Numeric]:
        """Return the edges and width of `bucket_count` equal buckets that span the RDD's values."""
        if bucket_count < 1:
            raise ValueError(f"buckets must be at least 1, got {bucket_count}")
        values = self._apply_builtin(OperatorKind.FILTER, "histogram", is_comparable)
        ranges = values._apply_builtin(OperatorKind.MAP, "histogram", create_point_range)
        low, high = ranges._fold_records(
            create_builtin_operator(OperatorKind.FOLD, "histogram", merge_ranges, MISSING)
        )
        if low == high or bucket_count == 1:
            return [low, high], None
        width = (high - low) / bucket_count
        if math.isinf(width):
            raise ValueError(f"the range of a histogram must be finite, got [{low}, {high}]")
        if int(width) * bucket_count == high - low:
            width = int(width)
        return [*(index * width + low for index in range(bucket_count)), high], width


def _find_uniform_width(edges: Sequence[Numeric]) -> Numeric:
    """Validate `edges`, and return the width of their buckets, or `None` if the widths differ."""
    is_valid = len(edges) > 1 and all(map(is_comparable, edges))
    if not (is_valid and all(low < high for low, high in pairwise(edges))):
        raise ValueError(f"buckets must be two or more values in ascending order, got {edges}")
    try:
        widths = [high - low for low, high in pairwise(edges)]
    except TypeError:
        return None
    return (edges[-1] - edges[0]) / len(widths) if max(widths) - min(widths) < 1e-10 else None
