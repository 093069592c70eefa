"""The RDD methods that combine records with the user's functions, on every backend."""

import enum
from typing import NamedTuple


class AggregationKind(enum.Enum):
    """Where an aggregation uses its zero value, which determines the laws that it must satisfy."""

    REDUCE = enum.auto()
    """There is no zero value."""
    AGGREGATE = enum.auto()
    """In every partition, even an empty one, and once more on the driver."""
    TREE = enum.auto()
    """In every partition, even an empty one."""
    BY_KEY = enum.auto()
    """In each partition that has the key, so the zero value is never passed to `comb`."""
    COMBINE = enum.auto()
    """There is no zero value: `create_combiner` converts a partition's first value."""


class AggregationMethod(NamedTuple):
    """How one RDD method aggregates."""

    kind: AggregationKind
    function_parameters: tuple[str, ...]
    """PySpark's names of the parameters that take functions, in order."""
    is_by_key: bool = False


AGGREGATION_METHODS = {
    "reduce": AggregationMethod(AggregationKind.REDUCE, ("f",)),
    "treeReduce": AggregationMethod(AggregationKind.REDUCE, ("f",)),
    "fold": AggregationMethod(AggregationKind.AGGREGATE, ("op",)),
    "aggregate": AggregationMethod(AggregationKind.AGGREGATE, ("seqOp", "combOp")),
    "treeAggregate": AggregationMethod(AggregationKind.TREE, ("seqOp", "combOp")),
    "reduceByKey": AggregationMethod(AggregationKind.REDUCE, ("func",), is_by_key=True),
    "reduceByKeyLocally": AggregationMethod(AggregationKind.REDUCE, ("func",), is_by_key=True),
    "foldByKey": AggregationMethod(AggregationKind.BY_KEY, ("func",), is_by_key=True),
    "aggregateByKey": AggregationMethod(
        AggregationKind.BY_KEY, ("seqFunc", "combFunc"), is_by_key=True
    ),
    "combineByKey": AggregationMethod(
        AggregationKind.COMBINE, ("createCombiner", "mergeValue", "mergeCombiners"), is_by_key=True
    ),
}
