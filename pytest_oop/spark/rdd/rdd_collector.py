"""Collects the reports of an action's RDD chains, and keeps them with the data that Spark keeps."""

from collections.abc import Callable

from oop_engine.capture.input_reader import PartitionKey
from oop_engine.capture.operators import allocate_step_id
from oop_engine.capture.task_messages import FailureBatch, TaskMetrics
from oop_engine.driver.action import Action
from oop_engine.driver.task_report import TaskReport
from oop_engine.lineage import Step
from pytest_oop.spark.internals.sessions import SparkOwner
from pytest_oop.spark.rdd.rdd_lineage import RDDLineageNode, get_exported_nodes
from pytest_oop.spark.session.collector import Collector, TaskState

_UDF_REPORT_KEY = -1
"""The key in `RDDLineageNode.task_reports` for the UDF failures of a whole action."""


class RDDCollector(Collector):
    """`root_node` is the RDD of the action, or None if that is a DataFrame, which may read RDDs."""

    def __init__(self, action: Action, owner: SparkOwner, root_node: RDDLineageNode | None) -> None:
        super().__init__(action)
        self._owner = owner
        self._root_node = root_node

    def open(self) -> None:
        self._partition_counters: dict[object, Callable[[], int]] = {}
        """The partition count getter of each known chain, by the id of its last operator."""
        self._stored_nodes: dict[object, RDDLineageNode] = {}
        self._ignored_batches: dict[TaskState, list[FailureBatch]] = {}
        if self._root_node is not None:
            self._add_lineage(self._root_node)
            self.action.check_inherited_failures()

    def extend_lineage(self, node: RDDLineageNode) -> None:
        """Add `node`, an operator that PySpark appends to execute the action, to the lineage."""
        self._add_lineage(node)
        if self.action.lineage.id in node.step.collect_ancestors():
            self.action.lineage = node.step

    def accept_task(self, task: TaskState) -> bool:
        chain_id = task.registration.operator_key
        if not isinstance(chain_id, int):
            return False
        if chain_id not in self._partition_counters:
            self._add_exported_rdd(chain_id)
        if chain_id in self._partition_counters:
            self._ignored_batches[task] = []
        return task in self._ignored_batches

    def receive_ignored(self, task: TaskState, batch: FailureBatch) -> None:
        self._ignored_batches[task] += self.action.add_failure_batch(batch)

    def close(self, has_failed: bool) -> None:
        for task, batches in self._ignored_batches.items():
            # For a killed task, its last failure gives a minimum input count.
            min_input_counts = {
                PartitionKey(batch.group_key.operator_id, batch.partition): batch.positions[-1] + 1
                for batch in batches
            }
            metrics = task.metrics or TaskMetrics(min_input_counts)
            task_report = TaskReport.from_task(metrics, tuple(batches), ())
            self.action.add_task_report(task_report)
            stored_node = self._stored_nodes.get(task.registration.operator_key)
            if stored_node and task.metrics and not task.metrics.has_failed:
                stored_node.task_reports[task.registration.partition] = task_report

    def is_stage_complete(self, task: TaskState) -> bool:
        """Spark cancels the other tasks of a failed stage, but they may already have finished."""
        chain_id = task.registration.operator_key
        finished_partitions = {
            other.registration.partition
            for other in self._ignored_batches
            if other.registration.operator_key == chain_id and other.metrics
        }
        return len(finished_partitions) == self._partition_counters[chain_id]()

    def store_udf_report(self, task_report: TaskReport, step: Step) -> None:
        """Attach `task_report` to each retained RDD that derives from a DataFrame."""
        for node in self._stored_nodes.values():
            if any(source.query_step for source, _ in node.iter_upstream_nodes()):
                attach_udf_report(node, task_report, step)

    def _add_lineage(self, root_node: RDDLineageNode) -> None:
        """Register `root_node` and its ancestors, and inherit the reports of the retained ones."""
        for node, is_retained in root_node.iter_upstream_nodes():
            if node.get_partition_count is not None:
                self._partition_counters[node.step.id] = node.get_partition_count
            if is_retained and node.step.id not in self._stored_nodes:
                self._stored_nodes[node.step.id] = node
                for task_report in node.task_reports.values():
                    self.action.inherit_task_report(task_report)
                for step in node.udf_steps:
                    self.action.tracker.register_lineage(step)
        # The JVM computes a source such as `df.rdd`, with shuffles and caches that are unknown.
        reused_names = dict.fromkeys(
            node.step.name
            for node, _ in root_node.iter_upstream_nodes()
            if node.is_stored or node.query_step
        )
        names = ", ".join(reused_names)
        self.action.reused_outputs = names and f"what Spark has shuffled or cached for {names}"

    def _add_exported_rdd(self, chain_id: int) -> None:
        """Add the RDD of `chain_id` to the lineage, as a source of a DataFrame of the action."""
        if node := get_exported_nodes(self._owner).get(chain_id):
            self._add_lineage(node)
            self.action.lineage = join_steps(self.action.lineage, node.step)


def join_steps(*steps: Step) -> Step:
    """Return a step for the DataFrame that is computed from all of `steps`."""
    return Step(allocate_step_id(), "DataFrame", steps)


def attach_udf_report(node: RDDLineageNode, task_report: TaskReport, step: Step) -> None:
    """Merge `task_report`, from the UDF chain that ends at `step`, into `node`'s UDF report."""
    previous_reports = filter(None, [node.task_reports.get(_UDF_REPORT_KEY)])
    node.task_reports[_UDF_REPORT_KEY] = TaskReport.from_task(
        task_report.metrics, task_report.failure_batches, (*previous_reports,)
    )
    node.udf_steps.append(step)
