"""Runs the stages of one action in dependency order, and then enforces the failure policy."""

import gc
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from oop_engine.capture.operators import Operator
from oop_engine.driver.action import Action, ResumeRequest
from oop_engine.driver.driver_merge import fold_on_driver
from oop_engine.errors import OopError
from oop_engine.runtime.scheduler.context_state import ActiveJob, ContextState
from oop_engine.runtime.scheduler.job_listener import create_job_listeners
from oop_engine.runtime.scheduler.plan import PlanNode, StageOutputStore
from oop_engine.runtime.scheduler.reorder import permute_outputs
from oop_engine.runtime.scheduler.task_planner import TaskPlanner, clear_stores_recursively
from oop_engine.runtime.scheduler.task_set_manager import TaskSetManager
from oop_engine.runtime.shuffle.shuffle_writer import ShuffleWriter
from oop_engine.runtime.storage.blocks import BlockNotFoundError
from oop_engine.runtime.task.task_runner import CacheWriter, PartitionWriter, ResultWriter
from oop_engine.values import serializer

MAX_INLINE_BYTES_PER_TASK = 1 << 15
MAX_INLINE_BYTES_PER_STAGE = 1 << 24
"""Shuffled or cached data within both limits is sent in messages, which is faster than a file."""
MAX_RECOVERIES = 100


class _PendingStage(NamedTuple):
    """The `partitions` of `node` to compute. `store` is `None` for the result stage."""

    node: PlanNode
    partitions: Sequence[int]
    store: StageOutputStore | None


class DAGScheduler:
    """Runs the jobs of one action and recomputes lost blocks.

    Exiting the `with` block enforces the failure policy, so results must not reach user code before
    that.
    """

    def __init__(
        self, context_state: ContextState, node: PlanNode, stops_early: bool = False
    ) -> None:
        context_state.check_not_stopped()
        self.context_state = context_state
        self.node = node
        self.action = Action(node.step, context_state.get_configuration, stops_early)
        self.action.reused_outputs = ""
        properties = context_state.thread_local.properties.copy()
        self.active_job = ActiveJob(properties, create_job_listeners(self.action))
        self._recovery_count = 0

    def __enter__(self) -> DAGScheduler:
        self.context_state.active_jobs.add(self.active_job)
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: object, traceback: object
    ) -> None:
        self.context_state.active_jobs.discard(self.active_job)
        try:
            if error is None:
                self.action.enforce_policy()
            elif isinstance(error, RecursionError):
                raise OopError(
                    "the lineage is nested too deeply: call cache() on intermediate RDDs"
                ) from None
        except BaseException as raised_error:
            error_type = type(raised_error)
            raise
        finally:
            for listener in self.active_job.listeners:
                listener.on_job_end(self.action, error_type)

    def collect_records(
        self, partitions: Sequence[int] | None = None, limit: int | None = None
    ) -> list[Any]:
        records: list[Any] = []
        serialized_partitions = self.run_job(ResultWriter(limit), partitions)
        with _disable_gc():
            for partition in serialized_partitions:
                for data in partition:
                    records += serializer.deserialize_object(data)
        return records

    def collect_and_merge(self, operator: Operator) -> list[Any]:
        """Run the job, and merge the results of its partitions on the driver with `operator`."""
        seed = None if operator.is_builtin else self.action.settings.reorder_seed
        partitions = permute_outputs(seed, range(self.node.partition_count))
        return self.fold_results(operator, self.collect_records(partitions))

    def fold_results(self, operator: Operator, values: Iterable[object]) -> list[object]:
        """Apply `operator` to `values` on the driver, capturing failures as a worker does."""
        return fold_on_driver(self.action, operator, list(values))

    def run_job(
        self, writer: PartitionWriter, partitions: Sequence[int] | None = None
    ) -> list[Any]:
        """Return the result of `writer` for each of `partitions` (default: all partitions)."""
        requested_partitions = (
            range(self.node.partition_count) if partitions is None else partitions
        )
        results: dict[int, object] = {}
        accumulated_partitions: set[int] = set()
        used_stores: set[StageOutputStore] = set()
        pending_stages = [_PendingStage(self.node, list(dict.fromkeys(requested_partitions)), None)]
        # Use an explicit stack, since a loop in user code may have chained thousands of shuffles.
        while pending_stages:
            node, stage_partitions, store = pending_stages[-1]
            completed = results if store is None else store.outputs
            missing_partitions = [index for index in stage_partitions if index not in completed]
            if not missing_partitions:
                pending_stages.pop()
                continue
            planner = TaskPlanner(self.action.settings, self.action.config.watchpoints)
            plans = {
                index: (planner.plan_partition(node, index, store), planner.pop_task_reports())
                for index in missing_partitions
            }
            if planner.missing_partitions:
                pending_stages += [
                    _PendingStage(parent_store.node, sorted(indexes), parent_store)
                    for parent_store, indexes in reversed(planner.missing_partitions.items())
                ]
                continue
            stage_writer = writer if store is None else _create_store_writer(store)
            task_set = TaskSetManager(
                self.context_state, self.action, self.active_job, node, planner, plans
            )
            task_set.accumulated_partitions = accumulated_partitions
            used_stores |= planner.stores | ({store} if store else set())
            try:
                task_set.run_stage(stage_writer, store, results)
            except ResumeRequest as request:
                self.action.prepare_resume(request.should_rerun_all)
                if request.should_rerun_all:
                    accumulated_partitions |= results.keys()
                    results.clear()
                    del pending_stages[1:]
                    # The modules of existing workers retain state from the first attempt.
                    self.context_state.pool.discard_idle_workers()
                    clear_stores_recursively(used_stores, self.action.settings)
            except BlockNotFoundError as error:
                self._recover_missing_block(str(error), planner)
        self.action.reused_outputs = "the results that the driver has already collected"
        return [results[partition] for partition in requested_partitions]

    def _recover_missing_block(self, path: str, planner: TaskPlanner) -> None:
        """Remove the stage outputs whose files are missing, so that they are recomputed."""
        self.context_state.check_not_stopped()
        self._recovery_count += 1
        output_paths = (
            output.file.path for store in planner.stores for output in store.outputs.values()
        )
        if path not in output_paths or self._recovery_count > MAX_RECOVERIES:
            raise OopError(f"the job's temporary file {path} was removed while in use") from None
        for store in planner.stores:
            store.remove_outputs(lambda output: output.is_file_missing(path))


def _create_store_writer(store: StageOutputStore) -> PartitionWriter:
    max_inline_bytes = min(
        MAX_INLINE_BYTES_PER_TASK, MAX_INLINE_BYTES_PER_STAGE // store.node.partition_count
    )
    return ShuffleWriter(max_inline_bytes) if store.is_shuffle else CacheWriter(max_inline_bytes)


@contextmanager
def _disable_gc() -> Iterator[None]:
    """Disable the garbage collector, which makes unpickling a large result several times slower."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
