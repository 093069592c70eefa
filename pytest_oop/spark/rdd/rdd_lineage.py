"""Tracks each PySpark RDD's step, its inputs and the records ignored in its stored data."""

import os
from bisect import bisect_right
from collections.abc import Callable, Container, Iterator, Sequence
from functools import cache
from itertools import accumulate

from oop_engine import scope
from oop_engine.attached_state import StateKey
from oop_engine.capture.operators import allocate_step_id
from oop_engine.driver.task_report import TaskReport
from oop_engine.lineage import Origin, Step, StepKind, get_partition_origin
from pytest_oop.spark.internals import rdds
from pytest_oop.spark.internals.rdds import SparkRDD
from pytest_oop.spark.internals.sessions import (
    SparkOwner,
    get_context_or_client,
    is_loaded_instance,
)
from pytest_oop.spark.query.steps import QueryStep

NODE_KEY = StateKey["RDDLineageNode"]("lineage_node")
_EXPORTED_NODES_KEY = StateKey[dict[int, "RDDLineageNode"]]("exported_nodes")


def is_rdd(value: object) -> bool:
    """Return whether `value` is an RDD of PySpark or of the embedded engine."""
    return hasattr(type(value), "mapPartitions")


def get_rdd_step(rdd: SparkRDD) -> Step:
    """Return the step that created `rdd`, an RDD of PySpark or of the embedded engine."""
    if is_loaded_instance(rdd, "oop_engine.api.rdd", "RDD"):
        return rdd._node.step  # type: ignore[no-any-return]
    if not is_rdd(rdd):
        raise TypeError(f"expected an RDD, got {type(rdd).__name__}")

    return get_lineage_node(rdd).step


class RDDLineageNode:
    """The lineage and the stored task reports of one PySpark RDD."""

    def __init__(
        self, step: Step, inputs: Sequence[RDDLineageNode] = (), is_stored: bool = False
    ) -> None:
        self.step = step
        self.inputs = inputs
        self.is_stored = is_stored
        """Whether Spark retains the partitions: the RDD is cached, checkpointed or shuffled."""
        self.get_partition_count: Callable[[], int] | None = None
        """This, `input_rdd` and `operator_ids` are set only if the RDD runs an operator chain."""
        self.input_rdd: SparkRDD = None
        self.operator_ids: Container[int] = ()
        self.task_reports: dict[int, TaskReport] = {}
        """By partition, the reports of the action that computed the stored data."""
        self.query_step: QueryStep | None = None
        """The step of the DataFrame that the RDD was converted from, if any."""
        self.udf_steps: list[Step] = []
        """The last UDF step of each upstream DataFrame whose UDFs had failures ignored."""

    def iter_upstream_nodes(self) -> Iterator[tuple[RDDLineageNode, bool]]:
        """Yield `(node, is_retained)` for this node and its ancestors.

        `is_retained` is true if the node, or a node on the path from it to this one, is stored.
        """
        pending, visited = [(self, self.is_stored)], set()
        while pending:
            node, is_retained = entry = pending.pop()
            if entry not in visited:
                visited.add(entry)
                yield entry
                pending += [(parent, is_retained or parent.is_stored) for parent in node.inputs]


def get_lineage_node(rdd: SparkRDD) -> RDDLineageNode:
    """Return the node of `rdd`, creating a source node if it has none."""
    return NODE_KEY.ensure(rdd, lambda: RDDLineageNode(Step(allocate_step_id(), "RDD")))


def get_exported_nodes(owner: SparkOwner) -> dict[int, RDDLineageNode]:
    """Return the chains that PySpark passed to the JVM of `owner`, such as to create a DataFrame.

    Each node is keyed by its own step id and by those of its ancestors. The references are strong,
    because the JVM's objects may outlive the RDDs.
    """
    return _EXPORTED_NODES_KEY.ensure(get_context_or_client(owner), dict)


def attach_lineage_node(
    rdd: SparkRDD, method_name: str, parents: Sequence[SparkRDD], is_stored: bool
) -> None:
    """Create the node of `rdd`, which the JVM derives from `parents` by `method_name`."""
    inputs = [get_lineage_node(parent) for parent in parents]
    get_origin: Callable[[int], Origin] = get_partition_origin
    if method_name == "union" and rdd.partitioner is None:
        get_offsets = cache(
            lambda: [0, *accumulate(parent.getNumPartitions() for parent in parents)]
        )

        def get_origin(partition: int) -> Origin:
            index = bisect_right(get_offsets(), partition) - 1
            first_origin = inputs[index].step.get_first_origin(partition - get_offsets()[index])
            if first_origin.partition is not None:
                return get_partition_origin(partition)
            return first_origin

    step = Step(
        allocate_step_id(),
        f"{method_name}()",
        tuple(node.step for node in inputs),
        get_origin,
        StepKind.ZIP if method_name == "zip" else None,
    )
    NODE_KEY.set(rdd, RDDLineageNode(step, inputs, is_stored))


def create_line_number_resolver(rdd: SparkRDD) -> Callable[[int], Origin]:
    """Return a function that maps a partition of the `textFile` `rdd` to its first origin.

    The lines of a file's earlier splits are counted only on demand, after a failure.
    """
    from oop_engine.runtime.formats import text_files
    from oop_engine.runtime.formats.input_splits import FileSplit, convert_url_to_path
    from oop_engine.runtime.formats.record_origins import LineOriginResolver

    @cache
    def list_splits() -> list[FileSplit]:
        return [
            FileSplit(convert_url_to_path(url), start, start + length)
            for url, start, length in rdds.list_input_splits(rdd)
        ]

    def count_split_lines(partition: int) -> int:
        split = list_splits()[partition]
        if os.path.isabs(split.path) and not split.path.endswith(".bz2"):
            return text_files.count_lines(split)
        with scope.SparkCaptureScope(is_enabled=False):
            counts = rdd.context.runJob(rdd, lambda lines: [sum(1 for _ in lines)], [partition])
            return int(counts[0])

    return LineOriginResolver(list_splits, count_split_lines)
