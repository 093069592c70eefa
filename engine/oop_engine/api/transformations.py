"""RDD transformations that do not depend on keys."""

import random
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

from oop_engine.api.call_recorder import record_call
from oop_engine.api.partition_functions import (
    aggregate_partition,
    assign_round_robin_partitions,
    pipe_records,
    sample_range,
    sample_records,
    zip_with_indexes,
)
from oop_engine.api.rdd_base import RDDBase
from oop_engine.capture.operators import OperatorKind, create_builtin_operator
from oop_engine.runtime.scheduler import plan
from oop_engine.runtime.shuffle.shuffle_reader import RepartitionReader

if TYPE_CHECKING:
    from oop_engine.api.rdd import RDD


def resolve_seed(seed: int | None) -> int:
    return random.randint(0, sys.maxsize) if seed is None else seed


class TransformationMixin[T](RDDBase[T]):
    """The `RDD` methods that map, filter, sample, combine and repartition records."""

    @record_call
    def map[U](self, f: Callable[[T], U], preservesPartitioning: bool = False) -> RDD[U]:
        return self._apply_user_function(OperatorKind.MAP, "map", f, preservesPartitioning)

    @record_call
    def flatMap[U](
        self, f: Callable[[T], Iterable[U]], preservesPartitioning: bool = False
    ) -> RDD[U]:
        return self._apply_user_function(OperatorKind.FLAT_MAP, "flatMap", f, preservesPartitioning)

    @record_call
    def filter(self, f: Callable[[T], object]) -> RDD[T]:
        return self._apply_user_function(
            OperatorKind.FILTER, "filter", f, preserves_partitioning=True
        )

    @record_call
    def keyBy[U](self, f: Callable[[T], U]) -> RDD[tuple[U, T]]:
        return self._apply_user_function(OperatorKind.KEY_BY, "keyBy", f)

    @record_call
    def mapPartitions[U](
        self, f: Callable[[Iterator[T]], Iterable[U]], preservesPartitioning: bool = False
    ) -> RDD[U]:
        return self._apply_user_function(
            OperatorKind.PARTITION, "mapPartitions", f, preservesPartitioning
        )

    @record_call
    def mapPartitionsWithIndex[U](
        self, f: Callable[[int, Iterator[T]], Iterable[U]], preservesPartitioning: bool = False
    ) -> RDD[U]:
        return self._apply_user_function(
            OperatorKind.INDEXED_PARTITION, "mapPartitionsWithIndex", f, preservesPartitioning
        )

    # Undecorated, so that the warning points at the caller's line.
    def mapPartitionsWithSplit[U](
        self, f: Callable[[int, Iterator[T]], Iterable[U]], preservesPartitioning: bool = False
    ) -> RDD[U]:
        warnings.warn("use mapPartitionsWithIndex, not mapPartitionsWithSplit", FutureWarning, 2)
        return self.mapPartitionsWithIndex(f, preservesPartitioning)

    @record_call
    def glom(self) -> RDD[list[T]]:
        return self._apply_builtin(
            OperatorKind.PARTITION, "glom", partial(aggregate_partition, list)
        )

    @record_call
    def pipe(
        self, command: str, env: dict[str, str] | None = None, checkCode: bool = False
    ) -> RDD[str]:
        run_command = partial(pipe_records, command, env or {}, checkCode)
        return self._apply_builtin(OperatorKind.PARTITION, "pipe", run_command)

    @record_call
    def sample(self, withReplacement: bool, fraction: float, seed: int | None = None) -> RDD[T]:
        if not fraction >= 0:
            raise ValueError(f"fraction must be non-negative, got {fraction}")
        seed = resolve_seed(seed)
        sampler = partial(sample_range, seed, 0, fraction)
        if withReplacement:
            sampler = partial(sample_records, seed, True, fraction)
        return self._apply_builtin(
            OperatorKind.INDEXED_PARTITION, "sample", sampler, preserves_partitioning=True
        )

    @record_call
    def randomSplit(self, weights: Sequence[float], seed: int | None = None) -> list[RDD[T]]:
        total = float(sum(weights))
        if not (all(weight >= 0 for weight in weights) and total > 0):
            raise ValueError(f"weights must be non-negative with a positive sum, got {weights}")
        seed = resolve_seed(seed)
        edges = accumulate((weight / total for weight in weights), initial=0.0)
        samplers = (partial(sample_range, seed, low, high) for low, high in pairwise(edges))
        return [
            self._apply_builtin(OperatorKind.INDEXED_PARTITION, "randomSplit", sampler, True)
            for sampler in samplers
        ]

    @record_call
    def union[U](self, other: RDD[U]) -> RDD[T | U]:
        return self._create_rdd(plan.UnionNode([self._node, self._get_checked_node(other)]))

    @record_call
    def __add__[U](self, other: RDD[U]) -> RDD[T | U]:
        return self.union(other)

    @record_call
    def cartesian[U](self, other: RDD[U]) -> RDD[tuple[T, U]]:
        return self._create_rdd(plan.CartesianNode(self._node, self._get_checked_node(other)))

    @record_call
    def zip[U](self, other: RDD[U]) -> RDD[tuple[T, U]]:
        left_count = self._node.partition_count
        right_count = self._get_checked_node(other).partition_count
        if left_count != right_count:
            raise ValueError(
                "zip requires RDDs with the same number of partitions, "
                f"got {left_count} and {right_count}"
            )
        return self._create_rdd(plan.ZipNode(self._node, other._node))

    @record_call
    def zipWithIndex(self) -> RDD[tuple[T, int]]:
        start_indexes = [0]
        if self._node.partition_count > 1:
            counts = self._apply_builtin(OperatorKind.COUNT, "zipWithIndex", None)
            with counts._create_scheduler() as scheduler:
                start_indexes += accumulate(scheduler.collect_records())
        add_indexes = partial(zip_with_indexes, start_indexes, 1)
        return self._apply_builtin(OperatorKind.INDEXED_PARTITION, "zipWithIndex", add_indexes)

    @record_call
    def zipWithUniqueId(self) -> RDD[tuple[T, int]]:
        partition_count = self._node.partition_count
        add_indexes = partial(zip_with_indexes, range(partition_count), partition_count)
        return self._apply_builtin(OperatorKind.INDEXED_PARTITION, "zipWithUniqueId", add_indexes)

    @record_call
    def repartition(self, numPartitions: int) -> RDD[T]:
        return self.coalesce(numPartitions, shuffle=True)

    @record_call
    def coalesce(self, numPartitions: int, shuffle: bool = False) -> RDD[T]:
        partition_count = self._resolve_partition_count(numPartitions)
        if shuffle:
            return self._repartition_round_robin(partition_count)
        return self._create_rdd(plan.CoalesceNode(self._node, partition_count))

    def _repartition_round_robin(self, partition_count: int) -> RDD[T]:
        batch_size = min(10, self.ctx._batchSize or 10)
        assign_partitions = partial(assign_round_robin_partitions, partition_count, batch_size)
        batches = self._apply_builtin(
            OperatorKind.INDEXED_PARTITION, "repartition", assign_partitions
        )
        operator = create_builtin_operator(
            OperatorKind.PARTITION_BY_KEY, "repartition", int, partition_count
        )
        store = plan.StageOutputStore(batches._apply_operator(operator)._node, is_shuffle=True)
        return self._create_rdd(
            plan.ShuffleNode("repartition()", [store], partition_count, RepartitionReader, None)
        )
