"""RDD actions, which run a job and return records or an aggregate to the driver."""

import math
import random
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from operator import index
from typing import Any

from oop_engine.api.ordered_functions import SortMixin
from oop_engine.api.pair_functions import MergeFunction
from oop_engine.api.partition_functions import (
    add_counts,
    aggregate_partition,
    get_first,
    get_second,
    has_key,
    key_by_target_partition,
    merge_top,
    select_top,
)
from oop_engine.capture.operators import (
    Operator,
    OperatorKind,
    allocate_step_id,
    create_builtin_operator,
    create_foreach_partition_operator,
    create_user_operator,
    label_keyed_operands,
)
from oop_engine.introspection import UserFunction
from oop_engine.values.arguments import MISSING


class ActionMixin[T](SortMixin[T]):
    """The `RDD` methods that collect, count and aggregate records."""

    def collect(self) -> list[T]:
        with self._create_scheduler() as scheduler:
            return scheduler.collect_records()

    def collectWithJobGroup(
        self, groupId: str, description: str, interruptOnCancel: bool = False
    ) -> list[T]:
        warnings.warn("collectWithJobGroup is deprecated in PySpark", FutureWarning, 2)
        self.ctx.setJobGroup(groupId, description, interruptOnCancel)
        return self.collect()

    def collectAsMap(self) -> dict[Any, Any]:
        return dict(self.collect())  # type: ignore[arg-type]

    def toLocalIterator(self, prefetchPartitions: bool = False) -> Iterator[T]:
        # The limits of an ignore policy apply to the whole job, not to each partition.
        if self._create_scheduler().action.policy.errors:
            return iter(self.collect())
        self._node.serialize_closures()
        return self._iter_records_by_partition()

    def _iter_records_by_partition(self) -> Iterator[T]:
        for partition in range(self._node.partition_count):
            with self._create_scheduler() as scheduler:
                records = scheduler.collect_records([partition])
            yield from records

    def count(self) -> int:
        return sum(self._apply_builtin(OperatorKind.COUNT, "count", None).collect())

    def foreach(self, f: Callable[[T], object]) -> None:
        self._apply_user_function(OperatorKind.FOREACH, "foreach", f).count()

    def foreachPartition(self, f: Callable[[Iterator[T]], object]) -> None:
        self._apply_operator(create_foreach_partition_operator(f)).count()

    def take(self, num: int) -> list[T]:
        records: list[T] = []
        scanned_count, num = 0, index(num)
        with self._create_scheduler(stops_early=True) as scheduler:
            while len(records) < num and scanned_count < self._node.partition_count:
                # Scan the same partitions as PySpark, since a bad record in them fails the job.
                scan_size = scanned_count * 4 or 1
                if records:
                    estimated_size = int(1.5 * num * scanned_count / len(records)) - scanned_count
                    scan_size = min(scan_size, max(1, estimated_size))
                scan_end = min(scanned_count + scan_size, self._node.partition_count)
                partitions = range(scanned_count, scan_end)
                records += scheduler.collect_records(partitions, limit=num - len(records))
                scanned_count += scan_size
        return records[:num] if records else []

    def first(self) -> T:
        for record in self.take(1):
            return record
        raise ValueError("RDD is empty")

    def isEmpty(self) -> bool:
        return not self.take(1)

    def lookup(self, key: object) -> list[Any]:
        matches = self._apply_builtin(OperatorKind.FILTER, "lookup", partial(has_key, key))
        return matches.values().collect()

    def takeSample(self, withReplacement: bool, num: int, seed: int | None = None) -> list[T]:
        if not 0 <= num < sys.maxsize - 10 * math.isqrt(sys.maxsize):
            raise ValueError(f"num must be non-negative and well below sys.maxsize, got {num}")
        total_count = num and self.count()
        if not total_count:
            return []
        rng = random.Random(seed)
        if num >= total_count and not withReplacement:
            records = self.collect()
        else:
            fraction = _compute_sample_fraction(num, total_count, withReplacement)
            while len(records := self.sample(withReplacement, fraction, seed).collect()) < num:
                seed = rng.randint(0, sys.maxsize)
        rng.shuffle(records)
        return records[:num]

    def _merge_on_driver(
        self, merge_operator: Operator, empty_message: str = "Can not reduce() empty RDD"
    ) -> Any:
        """Fold this RDD's records, one per partition, on the driver with `merge_operator`."""
        with self._create_scheduler() as scheduler:
            results = scheduler.collect_and_merge(merge_operator)
        if not results:
            raise ValueError(empty_message)
        return results[0]

    def _fold_records(self, operator: Operator) -> Any:
        return self._apply_operator(operator)._merge_on_driver(operator)

    def reduce(self, f: Callable[[T, T], T]) -> T:
        operator = create_user_operator(OperatorKind.FOLD, "reduce", f, MISSING)
        return self._fold_records(operator)  # type: ignore[no-any-return]

    def fold[U](self, zeroValue: U, op: Callable[[U, U], U]) -> U:
        operator = create_user_operator(OperatorKind.FOLD, "fold", op, zeroValue)
        return self._fold_records(operator)  # type: ignore[no-any-return]

    def aggregate[U](
        self, zeroValue: U, seqOp: Callable[[U, T], U], combOp: Callable[[U, U], U]
    ) -> U:
        partial_results = self._apply_operator(
            create_user_operator(OperatorKind.FOLD, "aggregate", seqOp, zeroValue)
        )
        return partial_results._merge_on_driver(  # type: ignore[no-any-return]
            create_user_operator(OperatorKind.FOLD, "aggregate", combOp, zeroValue)
        )

    def treeReduce(self, f: Callable[[T, T], T], depth: int = 2) -> T:
        operator = create_user_operator(OperatorKind.FOLD, "treeReduce", f, MISSING)
        return self._apply_operator(operator)._merge_as_tree(  # type: ignore[no-any-return]
            operator, depth, "Cannot reduce empty RDD."
        )

    def treeAggregate[U](
        self,
        zeroValue: U,
        seqOp: Callable[[U, T], U],
        combOp: Callable[[U, U], U],
        depth: int = 2,
    ) -> U:
        if self._node.partition_count == 0 and depth >= 1:
            return zeroValue
        partial_results = self._apply_operator(
            create_user_operator(OperatorKind.FOLD, "treeAggregate", seqOp, zeroValue)
        )
        return partial_results._merge_as_tree(  # type: ignore[no-any-return]
            create_user_operator(OperatorKind.FOLD, "treeAggregate", combOp, MISSING), depth, ""
        )

    def _merge_as_tree(self, merge_operator: Operator, depth: int, empty_message: str) -> Any:
        if depth < 1:
            raise ValueError(f"depth must be at least 1, got {depth}")
        level: ActionMixin[Any] = self
        partition_count: float = self._node.partition_count
        fan_in = max(math.ceil(partition_count ** (1 / depth)), 2)
        while partition_count > fan_in + partition_count / fan_in:
            partition_count /= fan_in
            add_keys = partial(key_by_target_partition, int(partition_count))
            keyed = level._apply_builtin(OperatorKind.INDEXED_PARTITION, "tree", add_keys)
            combine_operator = merge_operator._replace(
                kind=OperatorKind.COMBINE, id=allocate_step_id(), parameter=None
            )
            level = keyed._reduce_by_key(combine_operator, int(partition_count)).values()
        final_operator = merge_operator._replace(id=allocate_step_id())
        return level._apply_operator(final_operator)._merge_on_driver(final_operator, empty_message)

    def max(self, key: Callable[[T], object] | None = None) -> T:
        return self._find_extremum(max, key)  # type: ignore[no-any-return]

    def min(self, key: Callable[[T], object] | None = None) -> T:
        return self._find_extremum(min, key)  # type: ignore[no-any-return]

    def _find_extremum(self, select: UserFunction, key: UserFunction | None) -> Any:
        if key is None:
            return self._fold_records(
                create_builtin_operator(OperatorKind.FOLD, select.__name__, select, MISSING)
            )
        fold_operator = create_builtin_operator(
            OperatorKind.FOLD, select.__name__, partial(select, key=get_first), MISSING
        )._replace(unwrap_record=label_keyed_operands)
        keyed = self._apply_user_function(OperatorKind.KEY_BY, select.__name__, key)
        return keyed._fold_records(fold_operator)[1]

    def top(self, num: int, key: Callable[[T], object] | None = None) -> list[T]:
        return self._take_top("top", num, key)

    def takeOrdered(self, num: int, key: Callable[[T], object] | None = None) -> list[T]:
        if num < 0:
            raise ValueError(f"num must be non-negative, got {num}")
        return self._take_top("takeOrdered", num, key) if num and self._node.partition_count else []

    def _take_top(self, method: str, count: int, key: UserFunction | None) -> list[Any]:
        source = (
            self if key is None else self._apply_user_function(OperatorKind.KEY_BY, method, key)
        )
        top_arguments = count, method == "top", key and get_first
        select_partition_top = partial(aggregate_partition, partial(select_top, *top_arguments))
        operator = create_builtin_operator(OperatorKind.PARTITION, method, select_partition_top)
        partition_tops = source._apply_operator(operator._replace(unwrap_record=key and get_second))
        merge_operator = create_builtin_operator(
            OperatorKind.FOLD, method, partial(merge_top, *top_arguments), MISSING
        )._replace(unwrap_record=key and label_keyed_operands)
        top_records: list[Any] = partition_tops._merge_on_driver(merge_operator)
        return top_records if key is None else [record for _, record in top_records]

    def countByValue(self) -> dict[T, int]:
        counts = self._apply_builtin(
            OperatorKind.PARTITION, "countByValue", partial(aggregate_partition, Counter)
        )
        merge_operator = create_builtin_operator(
            OperatorKind.FOLD, "countByValue", add_counts, MISSING
        )
        return defaultdict(int, counts._merge_on_driver(merge_operator))

    def countByKey(self) -> dict[Any, int]:
        return self.keys().countByValue()

    def reduceByKeyLocally(self, func: MergeFunction) -> dict[Any, Any]:
        combine_operator = create_user_operator(OperatorKind.COMBINE, "reduceByKeyLocally", func)
        merge_operator = combine_operator._replace(kind=OperatorKind.MERGE)
        with self._apply_operator(combine_operator)._create_scheduler() as scheduler:
            return dict(scheduler.collect_and_merge(merge_operator))


def _compute_sample_fraction(sample_size: int, total_count: int, with_replacement: bool) -> float:
    """Return a sampling rate that yields at least `sample_size` records with probability 0.9999.

    The constants are Spark's, so that a seed selects the same records.
    """
    fraction = sample_size / total_count
    if with_replacement:
        return fraction + (9 if sample_size < 12 else 5) * math.sqrt(fraction / total_count)
    gamma = -math.log(0.00005) / total_count
    return min(1, fraction + gamma + math.sqrt(gamma * gamma + 2 * gamma * fraction))
