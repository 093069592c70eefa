"""Intercepts the PySpark RDD methods that run a job."""

from functools import partial

from oop_engine import scope
from oop_engine.capture.input_reader import PartitionKey, RecordBatch
from oop_engine.errors import OopError, Unsupported
from oop_engine.monkeypatch import PatchStack
from pytest_oop.spark.actions.submissions import create_rdd_submission
from pytest_oop.spark.internals import Method
from pytest_oop.spark.internals.rdds import SparkRDD
from pytest_oop.spark.rdd.rdd_lineage import RDDLineageNode, get_lineage_node
from pytest_oop.spark.session.submission import (
    Submission,
    is_policy_relaxed,
    should_observe_action,
)

_FULL_SCAN_ACTIONS = ("collect", "collectWithJobGroup", "countApproxDistinct")
_PARTIAL_SCAN_ACTIONS = ("take", "sumApprox", "meanApprox")


def instrument_rdd_actions(patches: PatchStack) -> None:
    from pyspark import RDD, SparkContext

    patches.wrap_methods(RDD, (*_FULL_SCAN_ACTIONS, *_PARTIAL_SCAN_ACTIONS), _run_action)
    patches.wrap_methods(RDD, "toLocalIterator", _intercept_local_iterator)
    patches.wrap_methods(
        RDD, [name for name in vars(RDD) if name.startswith("saveAs")], _intercept_save
    )
    patches.wrap_methods(SparkContext, "runJob", _intercept_run_job)


def _create_submission(rdd: SparkRDD, can_stop_early: bool) -> Submission:
    """Create the `Submission` for an action on `rdd`.

    Raise `Unsupported` if the records of a watched RDD never pass through a Python worker.
    """
    root_node = get_lineage_node(rdd)
    submission = create_rdd_submission(rdd.context, root_node, can_stop_early)
    submission.action.reread_input = partial(_reread_partition, root_node)
    watched_step_ids = {watchpoint.step_id for watchpoint in submission.action.config.watchpoints}
    for node, _ in root_node.iter_upstream_nodes() if watched_step_ids else ():
        jvm_parents = [
            parent
            for parent in node.inputs
            if parent.is_stored or parent.get_partition_count is None
        ]
        if node.get_partition_count is None and any(
            parent.step.id in watched_step_ids for parent in jvm_parents
        ):
            raise Unsupported(
                f"cannot watch the input of {node.step.name} on Spark, because its records do not "
                f"pass through Python: watch the result of {node.step.name} instead"
            )
    return submission


def _reread_partition(
    root_node: RDDLineageNode, operator_id: int, partition: int
) -> list[RecordBatch]:
    """Run a Spark job that recomputes `partition` of the input of `operator_id`'s chain."""
    for node, _ in root_node.iter_upstream_nodes():
        if node.input_rdd is not None and operator_id in node.operator_ids:
            with scope.SparkCaptureScope(is_enabled=False):
                records = node.input_rdd.context.runJob(node.input_rdd, iter, [partition])
            source_step_id = get_lineage_node(node.input_rdd).step.id
            return [RecordBatch(PartitionKey(source_step_id, partition), records)]
    raise OopError(f"cannot re-read partition {partition}: operator {operator_id} has no input RDD")


def _run_action(original: Method, rdd: SparkRDD, *args: object, **kwargs: object) -> object:
    if not should_observe_action():
        return original(rdd, *args, **kwargs)
    submission = _create_submission(rdd, original.__name__ in _PARTIAL_SCAN_ACTIONS)
    if submission.action.config.watchpoints:
        # A watchpoint sees only records that pass through a Python worker.
        return submission.run_job(lambda: original(rdd.mapPartitions(iter, True), *args, **kwargs))
    return submission.run_job(partial(original, rdd, *args, **kwargs))


def _intercept_run_job(
    original: Method, sc: object, rdd: SparkRDD, *args: object, **kwargs: object
) -> object:
    job = partial(original, sc, rdd, *args, **kwargs)
    return (
        _create_submission(rdd, can_stop_early=True).run_job(job)
        if should_observe_action()
        else job()
    )


def _intercept_local_iterator(
    original: Method, rdd: SparkRDD, *args: object, **kwargs: object
) -> object:
    job = partial(original, rdd, *args, **kwargs)
    if not should_observe_action():
        return job()
    return _create_submission(rdd, can_stop_early=False).run_iterator_job(job)


def _intercept_save(original: Method, rdd: SparkRDD, *args: object, **kwargs: object) -> None:
    """Run a `saveAs*` method of `rdd`.

    Under a relaxed policy, persist and count the records first, so that nothing is written if a
    limit is exceeded.
    """
    if not should_observe_action() or not is_policy_relaxed():
        _run_action(original, rdd, *args, **kwargs)
        return
    from pyspark import StorageLevel

    persisted_rdd = rdd.mapPartitions(iter, True).persist(StorageLevel.MEMORY_AND_DISK)
    try:
        persisted_rdd.count()
        _run_action(original, persisted_rdd, *args, **kwargs)
    finally:
        persisted_rdd.unpersist()
