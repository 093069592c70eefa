"""RDD methods that sort."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from oop_engine.api.call_recorder import record_call
from oop_engine.api.pair_functions import KeyValueMixin, PartitionFunction, partition_by_key
from oop_engine.api.partition_functions import (
    get_first,
    get_inner_key,
    get_second,
    sample_sort_keys,
)
from oop_engine.capture.operators import OperatorKind, create_builtin_operator
from oop_engine.introspection import UserFunction
from oop_engine.runtime.scheduler import plan
from oop_engine.runtime.shuffle.external_sorter import sort_pairs
from oop_engine.runtime.shuffle.partitioner import Partitioner, portable_hash
from oop_engine.runtime.shuffle.shuffle_reader import ShufflePairReader

if TYPE_CHECKING:
    from oop_engine.api.rdd import RDD

SAMPLES_PER_PARTITION = 20.0


def _return_unchanged[K](key: K) -> K:
    return key


class SortMixin[T](KeyValueMixin[T]):
    """The `RDD` methods that sort globally or within partitions."""

    @record_call
    def sortBy(
        self,
        keyfunc: Callable[[T], object],
        ascending: bool = True,
        numPartitions: int | None = None,
    ) -> RDD[T]:
        keyed = self._apply_user_function(OperatorKind.KEY_BY, "sortBy", keyfunc)
        sorted_rdd = keyed._sort_by_range(
            "sortBy", ascending, numPartitions, get_first, is_keyed=True
        )
        return sorted_rdd._apply_builtin(OperatorKind.MAP, "sortBy", get_second)

    @record_call
    def sortByKey(
        self,
        ascending: bool | None = True,
        numPartitions: int | None = None,
        keyfunc: UserFunction = _return_unchanged,
    ) -> RDD[T]:
        if keyfunc is _return_unchanged:
            return self._sort_by_range("sortByKey", bool(ascending), numPartitions, get_first)
        keyed = self._apply_user_function(OperatorKind.KEY_BY_KEY, "sortByKey", keyfunc)
        # Match PySpark, which takes the range bounds from the keys before `keyfunc` is applied.
        sorted_rdd = keyed._sort_by_range(
            "sortByKey", bool(ascending), numPartitions, get_inner_key, keyfunc, is_keyed=True
        )
        return sorted_rdd._apply_builtin(
            OperatorKind.MAP, "sortByKey", get_second, preserves_partitioning=True
        )

    @record_call
    def repartitionAndSortWithinPartitions(
        self,
        numPartitions: int | None = None,
        partitionFunc: PartitionFunction = portable_hash,
        ascending: bool = True,
        keyfunc: UserFunction = _return_unchanged,
    ) -> RDD[T]:
        method = "repartitionAndSortWithinPartitions"
        partitioner = self._create_partitioner(numPartitions, partitionFunc)
        partitioned = self._ensure_partitioned(partitioner, method)
        if keyfunc is _return_unchanged:
            return partitioned._sort_within_partitions(method, ascending)
        keyed = partitioned._apply_user_function(
            OperatorKind.KEY_BY_KEY, method, keyfunc, preserves_partitioning=True
        )
        return keyed._sort_within_partitions(method, ascending, is_keyed=True)._apply_builtin(
            OperatorKind.MAP, method, get_second, True
        )

    def _sort_within_partitions(
        self, method: str, ascending: bool, is_keyed: bool = False
    ) -> RDD[Any]:
        sort = partial(sort_pairs, not ascending)
        operator = create_builtin_operator(OperatorKind.PARTITION, method, sort)._replace(
            unwrap_record=get_second if is_keyed else None
        )
        sorted_rdd = self._apply_operator(operator, preserves_partitioning=True)
        if isinstance(self._node, plan.ShuffleNode):
            return self._create_rdd(plan.RecomputedNode(sorted_rdd._node))
        return sorted_rdd

    def _sort_by_range(
        self,
        method: str,
        ascending: bool,
        requested_count: int | None,
        key_function: UserFunction,
        keyfunc: UserFunction = _return_unchanged,
        is_keyed: bool = False,
    ) -> RDD[Any]:
        partition_count = self._resolve_partition_count(requested_count)
        if partition_count == 1:
            coalesced = self.coalesce(1) if self._node.partition_count > 1 else self
            return coalesced._sort_within_partitions(method, ascending, is_keyed)
        sample_size = partition_count * SAMPLES_PER_PARTITION
        keys = self._sample_keys(method, sample_size, key_function, keyfunc)
        if keys is None:
            return self  # type: ignore[return-value]
        bounds = [
            keys[int(len(keys) * index / partition_count)] for index in range(1, partition_count)
        ]
        partitioner = Partitioner(partition_count, partial(bisect_left, bounds))
        store = partition_by_key(self._node, partitioner, method, is_keyed)
        create_reader = partial(ShufflePairReader, is_aggregated=False)
        shuffle_node = plan.ShuffleNode(
            None, [store], partition_count, create_reader, partitioner, not ascending
        )
        return self._create_rdd(shuffle_node)._sort_within_partitions(method, ascending, is_keyed)

    def _sample_keys(
        self,
        method: str,
        sample_size: float,
        key_function: UserFunction,
        keyfunc: UserFunction,
    ) -> list[Any] | None:
        """Return about `sample_size` keys sorted by `keyfunc`, or `None` if the RDD is empty."""
        sampler = partial(sample_sort_keys, sample_size, key_function)
        samples = self._apply_builtin(OperatorKind.INDEXED_PARTITION, method, sampler)
        with samples._create_scheduler() as scheduler:
            partitions = scheduler.collect_records()
            total_count = sum(count for count, _ in partitions)
            if not total_count:
                return None
            keys = [
                key
                for _, candidates in partitions
                for priority, key in candidates
                if priority < sample_size / total_count
            ]
            sort_keys = partial(sorted, key=keyfunc)
            sort_operator = create_builtin_operator(OperatorKind.PARTITION, method, sort_keys)
            return scheduler.fold_results(sort_operator, keys)
