"""Plan nodes, which describe how each dataset is computed and never execute anything."""

import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

from oop_engine import scope
from oop_engine.capture.grouped_values import link_operator
from oop_engine.capture.input_reader import PartitionKey
from oop_engine.capture.operators import Operator, allocate_step_id
from oop_engine.capture.task_messages import TaskMetrics
from oop_engine.driver.task_report import TaskReport
from oop_engine.lineage import Step, StepKind
from oop_engine.runtime.shuffle.partitioner import Partitioner
from oop_engine.runtime.shuffle.shuffle_reader import RecomputedReader, ShuffleInput
from oop_engine.runtime.storage.blocks import Block, TemporaryBlockFile
from oop_engine.runtime.task.partition_readers import CartesianReader, ConcatReader, ZipReader
from oop_engine.runtime.task.task_runner import PartitionReader
from oop_engine.values import serializer

if TYPE_CHECKING:
    from oop_engine.runtime.scheduler.task_planner import TaskPlanner


class PlanNode:
    """The base class of the nodes of a plan. Each RDD has one node."""

    step: Step
    partitioner: Partitioner | None = None
    cache: StageOutputStore | None = None

    @cached_property
    def partition_count(self) -> int:
        """The number of partitions."""
        raise NotImplementedError

    def plan_partition(
        self, partition: int, planner: TaskPlanner
    ) -> PartitionReader | tuple[PlanNode, int]:
        """Return the reader of `partition`, or the parent node and partition that it comes from."""
        raise NotImplementedError

    def serialize_closures(self) -> None:
        """Pickle this node's functions, which fixes the values that they refer to."""

    def get_partition_key(self, partition: int) -> PartitionKey:
        return PartitionKey(self.step.id, partition)


def create_child_step(name: str, *parents: PlanNode, kind: str | None = None) -> Step:
    """Serialize the closures of `parents`, and return a step named `name` that follows them."""
    for parent in parents:
        parent.serialize_closures()
    return Step(allocate_step_id(), name, tuple([parent.step for parent in parents]), kind=kind)


class SerializedOperators(NamedTuple):
    """The pickled operators of a pipeline, with the names of the modules that they refer to."""

    pickle: bytes
    modules: frozenset[str]


class PipelineNode(PlanNode):
    """Operators that run in one pass over a parent.

    Their closures are pickled when PySpark would pickle them: at a shuffle, `cache`, a union or an
    action. This determines the value that a lambda defined in a loop captures.
    """

    def __init__(
        self, parent: PlanNode, operator: Operator, preserves_partitioning: bool = False
    ) -> None:
        operator, self.step = link_operator(operator, parent.step)
        can_fuse = isinstance(parent, PipelineNode) and parent.cache is None
        self.base: PlanNode = parent.base if can_fuse else parent  # type: ignore[attr-defined]
        fused_operators = parent.operators if can_fuse else ()  # type: ignore[attr-defined]
        self.operators: tuple[Operator, ...] = (*fused_operators, operator)
        self.partitioner = parent.partitioner if preserves_partitioning else None
        self._serialized_operators: dict[bool, SerializedOperators] = {}

    @cached_property
    def partition_count(self) -> int:
        return self.base.partition_count

    def serialize_closures(self) -> None:
        self.serialize_operators(scope.get_settings())

    def serialize_operators(self, settings: scope.Settings) -> SerializedOperators:
        is_inline = settings.worker_count == 0
        if is_inline not in self._serialized_operators:
            modules: set[str] = set()
            data = serializer.serialize_object(
                self.operators,
                "the job",
                settings.host.should_pickle_by_value,
                is_inline,
                modules,
                functions=(
                    (operator.name, (operator.function, operator.parameter))
                    for operator in self.operators
                ),
            )
            self._serialized_operators[is_inline] = SerializedOperators(data, frozenset(modules))
        return self._serialized_operators[is_inline]

    def plan_partition(self, partition: int, planner: TaskPlanner) -> tuple[PlanNode, int]:
        return self.base, partition


class UnionNode(PlanNode):
    """The union of `parents`."""

    def __init__(self, parents: Sequence[PlanNode]) -> None:
        self.parents = parents
        self.step = create_child_step("union()", *parents)
        self.partitioner = find_common_partitioner(parents)
        self._partition_offsets = [0, *accumulate(parent.partition_count for parent in parents)]
        self.partition_count = count_union_partitions(parents)

    def plan_partition(
        self, partition: int, planner: TaskPlanner
    ) -> PartitionReader | tuple[PlanNode, int]:
        if self.partitioner:
            parent_plans = [
                planner.plan_partition(parent, partition)
                for parent in self.parents
                if parent.partition_count
            ]
            return ConcatReader(self.get_partition_key(partition), tuple(parent_plans))
        index = bisect_right(self._partition_offsets, partition) - 1
        return self.parents[index], partition - self._partition_offsets[index]


def count_union_partitions(nodes: Sequence[PlanNode]) -> int:
    """Return the partition count of the union of `nodes`.

    If they share a partitioner, Spark concatenates the partitions that have the same index.
    """
    partitioner = find_common_partitioner(nodes)
    if partitioner:
        return partitioner.numPartitions
    return sum([node.partition_count for node in nodes])


def find_common_partitioner(nodes: Sequence[PlanNode]) -> Partitioner | None:
    """Return the partitioner shared by all `nodes` that have partitions, or `None`."""
    first, *remaining = [node.partitioner for node in nodes if node.partition_count] or [None]
    return first if all(partitioner == first for partitioner in remaining) else None


class CoalesceNode(PlanNode):
    """Concatenates adjacent partitions of `parent` into at most `max_partitions`."""

    def __init__(self, parent: PlanNode, max_partitions: int) -> None:
        self.parent = parent
        self.step = create_child_step("coalesce()", parent)
        self._max_partitions = max_partitions

    @cached_property
    def partition_count(self) -> int:
        return min(self._max_partitions, self.parent.partition_count)

    def plan_partition(self, partition: int, planner: TaskPlanner) -> PartitionReader:
        start = partition * self.parent.partition_count // self.partition_count
        end = (partition + 1) * self.parent.partition_count // self.partition_count
        parent_plans = tuple(
            planner.plan_partition(self.parent, parent_partition)
            for parent_partition in range(start, end)
        )
        return ConcatReader(self.get_partition_key(partition), parent_plans)


class ZipNode(PlanNode):
    """Pairs the records of `left` and `right` by partition and index."""

    def __init__(self, left: PlanNode, right: PlanNode) -> None:
        self.parents = left, right
        self.step = create_child_step("zip()", left, right, kind=StepKind.ZIP)
        self.partition_count = left.partition_count

    def plan_partition(self, partition: int, planner: TaskPlanner) -> PartitionReader:
        left, right = (planner.plan_partition(parent, partition) for parent in self.parents)
        return ZipReader(self.get_partition_key(partition), left, right)


class CartesianNode(PlanNode):
    """The Cartesian product of `left` and `right`, with one partition per pair of partitions."""

    def __init__(self, left: PlanNode, right: PlanNode) -> None:
        self.parents = left, right
        self.step = create_child_step("cartesian()", left, right)

    @cached_property
    def partition_count(self) -> int:
        return self.parents[0].partition_count * self.parents[1].partition_count

    def plan_partition(self, partition: int, planner: TaskPlanner) -> PartitionReader:
        parent_partitions = divmod(partition, self.parents[1].partition_count)
        left, right = map(planner.plan_partition, self.parents, parent_partitions, strict=True)
        return CartesianReader(self.get_partition_key(partition), left, right)


class MapStatus(NamedTuple):
    """The output that one task stored for later stages."""

    buckets: dict[int, list[Block]]
    task_report: TaskReport
    file: TemporaryBlockFile

    def is_file_missing(self, missing_path: str) -> bool:
        path = self.file.path
        is_on_disk = any(block.data == path for blocks in self.buckets.values() for block in blocks)
        return is_on_disk and (path == missing_path or not os.path.exists(path))


class StageOutputStore:
    """The computed partitions of a node: a cache, or the map output of a shuffle."""

    def __init__(self, node: PlanNode, is_shuffle: bool = False) -> None:
        node.serialize_closures()
        self.node = node
        self.is_shuffle = is_shuffle
        self.is_checkpoint = False
        """If true, a request for one partition computes all partitions."""
        self.id = allocate_step_id()
        self.outputs: dict[int, MapStatus] = {}
        self._computed_partitions: set[int] = set()
        self._is_inline = False
        self._merged_output: tuple[dict[int, list[Block]], TaskReport] | None = None

    def find_missing_partitions(self, partitions: Sequence[int], is_inline: bool) -> list[int]:
        # Some keys, such as dates, hash differently in this process than in a worker.
        if is_inline != self._is_inline:
            self.remove_outputs(lambda output: True)
            self._is_inline = is_inline
        return [] if self._merged_output else [p for p in partitions if p not in self.outputs]

    def register_output(self, partition: int, output: MapStatus) -> bool:
        """Store `output`, and return whether `partition` was computed for the first time.

        The accumulator updates of a recomputed partition must not be applied again.
        """
        self.outputs.setdefault(partition, output)
        is_first_computation = partition not in self._computed_partitions
        self._computed_partitions.add(partition)
        return is_first_computation

    def remove_outputs(self, predicate: Callable[[MapStatus], bool]) -> None:
        self.outputs = {p: output for p, output in self.outputs.items() if not predicate(output)}
        self._merged_output = None

    def merge_outputs(self) -> tuple[dict[int, list[Block]], TaskReport]:
        """Return the blocks of a completed shuffle by bucket, and the report of all its tasks."""
        if self._merged_output is None:
            outputs = [self.outputs[partition] for partition in range(self.node.partition_count)]
            buckets = defaultdict[int, list[Block]](list)
            for output in outputs:
                for bucket, blocks in output.buckets.items():
                    buckets[bucket] += blocks
            task_reports = tuple([output.task_report for output in outputs])
            self._merged_output = buckets, TaskReport.from_task(TaskMetrics({}), (), task_reports)
        return self._merged_output


class ShuffleNode(PlanNode):
    """Reads one bucket of each of `stores` per partition.

    `create_reader` is called with the `PartitionKey` and one `ShuffleInput` per store. `name` is
    `None` for a `StepKind.SHUFFLE`.
    """

    def __init__(
        self,
        name: str | None,
        stores: Sequence[StageOutputStore],
        partition_count: int,
        create_reader: Callable[..., PartitionReader],
        partitioner: Partitioner | None,
        is_descending: bool = False,
    ) -> None:
        self.stores = stores
        self.step = create_child_step(
            name or "shuffle",
            *(store.node for store in stores),
            kind=None if name else StepKind.SHUFFLE,
        )
        self.partition_count = partition_count
        self.partitioner = partitioner
        self._create_reader = create_reader
        self._is_descending = is_descending

    def plan_partition(self, partition: int, planner: TaskPlanner) -> PartitionReader:
        bucket = self.partition_count - 1 - partition if self._is_descending else partition
        shuffle_inputs = [
            ShuffleInput(planner.resolve_blocks(store, bucket), store.is_shuffle)
            for store in self.stores
        ]
        return self._create_reader(self.get_partition_key(partition), *shuffle_inputs)


class RecomputedNode(PlanNode):
    """Marks the output of built-in operators as input that can be re-read by recomputing it."""

    def __init__(self, parent: PlanNode) -> None:
        self.parent = parent
        self.step = parent.step
        self.partitioner = parent.partitioner

    @cached_property
    def partition_count(self) -> int:
        return self.parent.partition_count

    def plan_partition(self, partition: int, planner: TaskPlanner) -> PartitionReader:
        parent_plan = planner.plan_partition(self.parent, partition)
        return RecomputedReader(self.get_partition_key(partition), parent_plan)
