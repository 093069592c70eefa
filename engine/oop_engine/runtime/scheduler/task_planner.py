"""Derives each task's `PartitionPlan` from the plan, and finds the stages that must run first."""

from collections.abc import Sequence
from typing import Any

from oop_engine import scope
from oop_engine.capture.input_reader import PartitionKey
from oop_engine.capture.watchpoints import Watchpoint
from oop_engine.driver.task_report import TaskReport
from oop_engine.runtime.scheduler.plan import (
    PipelineNode,
    PlanNode,
    RecomputedNode,
    SerializedOperators,
    StageOutputStore,
)
from oop_engine.runtime.scheduler.reorder import permute_outputs
from oop_engine.runtime.storage.blocks import Block
from oop_engine.runtime.task.partition_readers import BlockReader
from oop_engine.runtime.task.task_runner import PartitionPlan


class TaskPlanner:
    """Plans the tasks of one stage, and collects the missing partitions that they depend on."""

    def __init__(self, settings: scope.Settings, watchpoints: Sequence[Watchpoint] = ()) -> None:
        self._settings = settings
        self._watchpoints = watchpoints
        self.pipelines: dict[PipelineNode, tuple[int, SerializedOperators]] = {}
        self.missing_partitions: dict[StageOutputStore, set[int]] = {}
        self.stores: set[StageOutputStore] = set()
        self.task_reports: list[TaskReport] = []
        """The reports of the stored data read by the plans made since `pop_task_reports`."""
        self.line_counts: dict[int, dict[int, int]] = {}
        """By step id, the dict in which to record the line count of each split that is read."""

    def plan_partition(
        self, node: PlanNode, partition: int, target_store: StageOutputStore | None = None
    ) -> PartitionPlan:
        """Return the plan of `partition` of `node`, using every cache except `target_store`."""
        layers: list[tuple[int, int]] = []
        while True:  # Not recursive: a loop in user code may have nested thousands of unions.
            is_cached = node.cache is not None and node.cache is not target_store
            if self._watchpoints and (
                is_cached or not isinstance(node, PipelineNode | RecomputedNode)
            ):
                # `OperatorChain` inserts the watchpoints that follow its own operators.
                layers += [
                    (~index, partition)
                    for index, watchpoint in enumerate(self._watchpoints)
                    if watchpoint.step_id == node.step.id
                ]
            if is_cached and node.cache is not None:
                partition_key = PartitionKey(node.cache.id, partition)
                source: Any = BlockReader(partition_key, self.resolve_blocks(node.cache, partition))
            else:
                source = node.plan_partition(partition, self)
                if isinstance(node, PipelineNode):
                    if node not in self.pipelines:
                        serialized_operators = node.serialize_operators(self._settings)
                        self.pipelines[node] = len(self.pipelines), serialized_operators
                    layers.append((self.pipelines[node][0], partition))
            if type(source) is not tuple:
                return PartitionPlan(source, tuple(reversed(layers)))
            node, partition = source

    def resolve_blocks(self, store: StageOutputStore, partition: int) -> Sequence[Block]:
        """Return the blocks of `partition` in `store`.

        If they are not computed yet, update `missing_partitions` and return an empty sequence.
        """
        needs_all_partitions = store.is_shuffle or (
            store.is_checkpoint and len(store.outputs) < store.node.partition_count
        )
        if needs_all_partitions and store in self.missing_partitions:
            return ()
        self.stores.add(store)
        required_partitions = (
            range(store.node.partition_count) if needs_all_partitions else (partition,)
        )
        is_inline = self._settings.worker_count == 0
        if missing := store.find_missing_partitions(required_partitions, is_inline):
            self.missing_partitions.setdefault(store, set()).update(missing)
            return ()
        buckets, task_report = (
            store.merge_outputs() if store.is_shuffle else store.outputs[partition][:2]
        )
        self.task_reports.append(task_report)
        if store.is_shuffle and (seed := self._settings.reorder_seed) is not None:
            map_partitions = permute_outputs(seed, range(store.node.partition_count), partition)
            return [
                block
                for map_index in map_partitions
                for block in store.outputs[map_index].buckets.get(partition, ())
            ]
        return buckets.get(partition if store.is_shuffle else 0, ())

    def pop_task_reports(self) -> tuple[TaskReport, ...]:
        task_reports, self.task_reports = self.task_reports, []
        return tuple(task_reports)


def clear_stores_recursively(stores: set[StageOutputStore], settings: scope.Settings) -> None:
    """Remove the outputs of `stores` and of every store that they depend on."""
    pending, visited = list(stores), set(stores)
    while pending:
        store = pending.pop()
        store.remove_outputs(lambda output: True)
        planner = TaskPlanner(settings)
        for partition in range(store.node.partition_count):
            planner.plan_partition(store.node, partition, store)
        pending += planner.stores - visited
        visited |= planner.stores
