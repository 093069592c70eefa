"""RDD transformations on key-value pairs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from oop_engine.api.call_recorder import record_call
from oop_engine.api.partition_functions import (
    combine_with_zero,
    get_first,
    get_second,
    is_in_all_groups,
    sample_records,
    select_first,
    select_left_only_pairs,
)
from oop_engine.api.rdd_base import RDDBase
from oop_engine.api.transformations import TransformationMixin, resolve_seed
from oop_engine.capture.operators import (
    Operator,
    OperatorKind,
    allocate_step_id,
    create_builtin_operator,
    create_user_operator,
    label_keyed_record,
)
from oop_engine.introspection import get_library_member
from oop_engine.lineage import StepKind
from oop_engine.runtime.scheduler import plan
from oop_engine.runtime.shuffle.partitioner import Partitioner, portable_hash
from oop_engine.runtime.shuffle.shuffle_reader import CoGroupReader, ShufflePairReader

if TYPE_CHECKING:
    from oop_engine.api.rdd import RDD

type PartitionFunction = Callable[[Any], int]
type MergeFunction = Callable[[Any, Any], Any]


def partition_by_key(
    node: plan.PlanNode, partitioner: Partitioner, method: str, is_keyed: bool = False
) -> plan.StageOutputStore:
    """Return the store for the map output of shuffling `node` with `partitioner`.

    `is_keyed` means that the engine has paired each of the user's records with a key.
    """
    partition_count, partition_function = partitioner
    operator = create_builtin_operator(
        OperatorKind.PARTITION_BY_KEY, method, partition_function, partition_count
    )._replace(unwrap_record=label_keyed_record if is_keyed else None)
    return plan.StageOutputStore(plan.PipelineNode(node, operator), is_shuffle=True)


def _project_to_pairs(node: plan.PlanNode, method: str) -> plan.PlanNode:
    """Return a node with the first two fields of each record, as PySpark's joins read them."""
    operator = create_builtin_operator(OperatorKind.MAP, method, itemgetter(0, 1))
    return plan.PipelineNode(node, operator)


class KeyValueMixin[T](TransformationMixin[T]):
    """The `RDD` methods that partition, combine, group and join by key."""

    @record_call
    def keys(self) -> RDD[Any]:
        return self._apply_builtin(OperatorKind.MAP, "keys", get_first)

    @record_call
    def values(self) -> RDD[Any]:
        return self._apply_builtin(OperatorKind.MAP, "values", get_second)

    @record_call
    def mapValues[U](self, f: Callable[[Any], U]) -> RDD[tuple[Any, U]]:
        return self._apply_user_function(
            OperatorKind.MAP_VALUES, "mapValues", f, preserves_partitioning=True
        )

    @record_call
    def flatMapValues[U](self, f: Callable[[Any], Iterable[U]]) -> RDD[tuple[Any, U]]:
        return self._apply_user_function(
            OperatorKind.FLAT_MAP_VALUES, "flatMapValues", f, preserves_partitioning=True
        )

    @record_call
    def sampleByKey(
        self, withReplacement: bool, fractions: Mapping[Any, float], seed: int | None = None
    ) -> RDD[T]:
        if not all(fraction >= 0 for fraction in fractions.values()):
            # PySpark raises `AssertionError` here too.
            raise AssertionError(f"fractions must be non-negative, got {fractions}")
        sampler = partial(sample_records, resolve_seed(seed), withReplacement, fractions)
        return self._apply_builtin(
            OperatorKind.INDEXED_PARTITION, "sampleByKey", sampler, preserves_partitioning=True
        )

    def _create_partitioner(
        self,
        requested_count: int | None,
        partition_function: PartitionFunction,
        default_count: int | None = None,
    ) -> Partitioner:
        is_pyspark_hash = partition_function is get_library_member(
            "pyspark.core.rdd", "portable_hash"
        )
        return Partitioner(
            self._resolve_partition_count(requested_count, default_count),
            portable_hash if is_pyspark_hash else partition_function,
        )

    def _ensure_partitioned(
        self, partitioner: Partitioner, method: str, is_aggregated: bool = False
    ) -> RDD[Any]:
        if self.partitioner == partitioner:
            return self  # type: ignore[return-value]
        store = partition_by_key(self._node, partitioner, method)
        create_reader = partial(ShufflePairReader, is_aggregated=is_aggregated)
        return self._create_rdd(
            plan.ShuffleNode(None, [store], partitioner[0], create_reader, partitioner)
        )

    @record_call
    def partitionBy(
        self, numPartitions: int | None, partitionFunc: PartitionFunction = portable_hash
    ) -> RDD[T]:
        partitioner = self._create_partitioner(numPartitions, partitionFunc)
        return self._ensure_partitioned(partitioner, "partitionBy")

    def _combine_by_key(
        self,
        combine_operator: Operator,
        merge_operator: Operator,
        requested_count: int | None,
        partition_function: PartitionFunction,
    ) -> RDD[Any]:
        partitioner = self._create_partitioner(requested_count, partition_function)
        partial_results = self._apply_operator(combine_operator, preserves_partitioning=True)
        partitioned = partial_results._ensure_partitioned(
            partitioner, combine_operator.name.partition("(")[0], is_aggregated=True
        )
        return partitioned._apply_operator(merge_operator, preserves_partitioning=True)

    def _reduce_by_key(
        self,
        combine_operator: Operator,
        requested_count: int | None,
        partition_function: PartitionFunction = portable_hash,
    ) -> RDD[Any]:
        merge_operator = combine_operator._replace(
            kind=OperatorKind.MERGE, id=allocate_step_id(), parameter=None
        )
        return self._combine_by_key(
            combine_operator, merge_operator, requested_count, partition_function
        )

    @record_call
    def reduceByKey(
        self,
        func: MergeFunction,
        numPartitions: int | None = None,
        partitionFunc: PartitionFunction = portable_hash,
    ) -> RDD[T]:
        combine_operator = create_user_operator(OperatorKind.COMBINE, "reduceByKey", func)
        return self._reduce_by_key(combine_operator, numPartitions, partitionFunc)

    @record_call
    def foldByKey(
        self,
        zeroValue: object,
        func: MergeFunction,
        numPartitions: int | None = None,
        partitionFunc: PartitionFunction = portable_hash,
    ) -> RDD[T]:
        create_combiner = partial(combine_with_zero, zeroValue, func)
        combine_operator = create_user_operator(
            OperatorKind.COMBINE, "foldByKey", func, create_combiner
        )
        return self._reduce_by_key(combine_operator, numPartitions, partitionFunc)

    @record_call
    def aggregateByKey[U](
        self,
        zeroValue: U,
        seqFunc: Callable[[U, Any], U],
        combFunc: Callable[[U, U], U],
        numPartitions: int | None = None,
        partitionFunc: PartitionFunction = portable_hash,
    ) -> RDD[tuple[Any, U]]:
        create_combiner = partial(combine_with_zero, zeroValue, seqFunc)
        combine_operator = create_user_operator(
            OperatorKind.COMBINE, "aggregateByKey", seqFunc, create_combiner
        )
        merge_operator = create_user_operator(OperatorKind.MERGE, "aggregateByKey", combFunc)
        return self._combine_by_key(combine_operator, merge_operator, numPartitions, partitionFunc)

    @record_call
    def combineByKey[U](
        self,
        createCombiner: Callable[[Any], U],
        mergeValue: Callable[[U, Any], U],
        mergeCombiners: Callable[[U, U], U],
        numPartitions: int | None = None,
        partitionFunc: PartitionFunction = portable_hash,
    ) -> RDD[tuple[Any, U]]:
        combine_operator = create_user_operator(
            OperatorKind.COMBINE, "combineByKey", mergeValue, createCombiner
        )
        merge_operator = create_user_operator(OperatorKind.MERGE, "combineByKey", mergeCombiners)
        return self._combine_by_key(combine_operator, merge_operator, numPartitions, partitionFunc)

    @record_call
    def distinct(self, numPartitions: int | None = None) -> RDD[T]:
        pairs = self._convert_records_to_keys("distinct")
        combine_operator = create_builtin_operator(OperatorKind.COMBINE, "distinct", select_first)
        unique = pairs._reduce_by_key(combine_operator, numPartitions)
        return unique._apply_builtin(OperatorKind.MAP, "distinct", get_first)

    def _group_by_key(
        self,
        method: str,
        additional_rdds: Sequence[RDDBase[Any]],
        requested_count: int | None,
        partition_function: PartitionFunction = portable_hash,
        is_keyed: bool = False,
    ) -> RDD[Any]:
        nodes = [self._node, *map(self._get_checked_node, additional_rdds)]
        partitioner = self._create_partitioner(
            requested_count, partition_function, plan.count_union_partitions(nodes)
        )
        stores = []
        for node in nodes:
            if node.partitioner == partitioner:  # Already partitioned, so it needs no shuffle.
                stores.append(node.cache or plan.StageOutputStore(node))
            else:
                pair_node = node if method == "groupByKey" else _project_to_pairs(node, method)
                stores.append(partition_by_key(pair_node, partitioner, method, is_keyed))
        create_reader = partial(CoGroupReader.from_inputs, method)
        node = plan.ShuffleNode(f"{method}()", stores, partitioner[0], create_reader, partitioner)
        if method in ("groupByKey", "cogroup"):
            node.step.kind = StepKind.GROUP
        return self._create_rdd(node)

    @record_call
    def groupByKey(
        self, numPartitions: int | None = None, partitionFunc: PartitionFunction = portable_hash
    ) -> RDD[tuple[Any, Iterable[Any]]]:
        return self._group_by_key("groupByKey", (), numPartitions, partitionFunc)

    @record_call
    def groupBy[U](
        self,
        f: Callable[[T], U],
        numPartitions: int | None = None,
        partitionFunc: PartitionFunction = portable_hash,
    ) -> RDD[tuple[U, Iterable[T]]]:
        keyed = self._apply_user_function(OperatorKind.KEY_BY, "groupBy", f)
        return keyed._group_by_key("groupByKey", (), numPartitions, partitionFunc, is_keyed=True)

    @record_call
    def cogroup(self, other: RDD[Any], numPartitions: int | None = None) -> RDD[Any]:
        return self._group_by_key("cogroup", [other], numPartitions)

    @record_call
    def groupWith(self, other: RDD[Any], *others: RDD[Any]) -> RDD[Any]:
        return self._group_by_key("cogroup", [other, *others], None)

    @record_call
    def join(self, other: RDD[Any], numPartitions: int | None = None) -> RDD[Any]:
        return self._group_by_key("join", [other], numPartitions)

    @record_call
    def leftOuterJoin(self, other: RDD[Any], numPartitions: int | None = None) -> RDD[Any]:
        return self._group_by_key("leftOuterJoin", [other], numPartitions)

    @record_call
    def rightOuterJoin(self, other: RDD[Any], numPartitions: int | None = None) -> RDD[Any]:
        return self._group_by_key("rightOuterJoin", [other], numPartitions)

    @record_call
    def fullOuterJoin(self, other: RDD[Any], numPartitions: int | None = None) -> RDD[Any]:
        return self._group_by_key("fullOuterJoin", [other], numPartitions)

    @record_call
    def subtractByKey[U](self, other: RDD[U], numPartitions: int | None = None) -> RDD[T]:
        grouped = self.cogroup(other, numPartitions)
        return grouped._apply_builtin(
            OperatorKind.FLAT_MAP, "subtractByKey", select_left_only_pairs, True
        )

    @record_call
    def subtract[U](self, other: RDD[U], numPartitions: int | None = None) -> RDD[T]:
        left, right = self._convert_both_to_keys(other, "subtract")
        return left.subtractByKey(right, numPartitions).keys()

    @record_call
    def intersection[U](self, other: RDD[U]) -> RDD[T]:
        left, right = self._convert_both_to_keys(other, "intersection")
        grouped = left.cogroup(right)
        return grouped._apply_builtin(OperatorKind.FILTER, "intersection", is_in_all_groups).keys()

    def _convert_both_to_keys[U](self, right: RDD[U], method: str) -> list[RDD[Any]]:
        self._get_checked_node(right)
        return [self._convert_records_to_keys(method), right._convert_records_to_keys(method)]

    def _convert_records_to_keys(self, method: str) -> RDD[tuple[T, None]]:
        # A lookup raises the error that PySpark's own dict would.
        return self._apply_builtin(OperatorKind.AS_KEY, method, {}.get)
