"""Tracks the task attempts of one stage, and reports their results to the action."""

import sys
import time
from collections import Counter, defaultdict
from collections.abc import Container
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Never

from oop_engine import scope
from oop_engine.capture.task_messages import CaptureConfig, FailureBatch
from oop_engine.driver.action import Action
from oop_engine.driver.task_report import TaskReport
from oop_engine.errors import OopError
from oop_engine.runtime.scheduler.context_state import ActiveJob, ContextState
from oop_engine.runtime.scheduler.plan import MapStatus, PlanNode, StageOutputStore
from oop_engine.runtime.scheduler.reorder import should_retry_task
from oop_engine.runtime.scheduler.task_planner import TaskPlanner
from oop_engine.runtime.scheduler.task_scheduler import TaskScheduler, WorkerExit, run_tasks_inline
from oop_engine.runtime.storage.blocks import BlockSerializer, TemporaryBlockFile
from oop_engine.runtime.task.progress_events import TaskProgress
from oop_engine.runtime.task.task_runner import (
    InterruptLocation,
    PartitionPlan,
    PartitionWriter,
    StageDescription,
    TaskDescription,
    TaskResult,
    get_output_path,
)
from oop_engine.runtime.task_context import StageProperties
from oop_engine.values import serializer

if TYPE_CHECKING:
    from tqdm import tqdm

MAX_TASK_ATTEMPTS = 4
FIRST_TRACKED_ATTEMPT = 2
"""Crash tracking is slow, so it is enabled only after a task has crashed two workers."""
PROGRESS_BAR_DELAY_SECONDS = 1.0


class TaskSetManager:
    """Runs one stage, as the `TaskSetListener` that records its results and retries its tasks."""

    def __init__(
        self,
        context_state: ContextState,
        action: Action,
        active_job: ActiveJob,
        node: PlanNode,
        planner: TaskPlanner,
        plans: dict[int, tuple[PartitionPlan, tuple[TaskReport, ...]]],
    ) -> None:
        self._context_state = context_state
        self._action = action
        self._active_job = active_job
        self._listeners = active_job.listeners
        self._node = node
        self._planner = planner
        self._plans = plans
        self._stage_properties = StageProperties(
            next(context_state.pool.id_counter),
            active_job.properties,
            context_state.directory,
            context_state.memory_limit,
        )
        self._store: StageOutputStore | None = None
        self._results: dict[int, object] = {}
        self._task_files: dict[int, list[TemporaryBlockFile]] = {}
        self._failure_batches: defaultdict[int, list[FailureBatch]] = defaultdict(list)
        self._attempt_counts: Counter[int] = Counter()
        self._interrupt_locations: dict[int, InterruptLocation] = {}
        self._error: OopError | None = None
        self._finished_count = 0
        self.accumulated_partitions: Container[int] = ()
        """The result partitions whose accumulator updates have already been applied."""
        self._start_time = time.monotonic()
        self._progress_bar: tqdm[Never] | None = None

    def run_stage(
        self, writer: PartitionWriter, store: StageOutputStore | None, results: dict[int, object]
    ) -> None:
        """Run the tasks, and put their outputs into `store`, or into `results` if it is `None`."""
        self._store, self._results = store, results
        self._previously_finished_count = len(store.outputs if store else results)
        for listener in self._listeners:
            listener.on_stage_start(self._node, self._planner, store)
        action, settings, pool = self._action, self._action.settings, self._context_state.pool
        input_reports = {
            id(report): report for _, reports in self._plans.values() for report in reports
        }
        for task_report in input_reports.values():
            action.inherit_task_report(task_report)
        action.check_inherited_failures()
        slot_count = self._context_state.get_slot_count(settings)
        pipelines = [pipeline for _, pipeline in self._planner.pipelines.values()]
        serialized_config = b""
        if action.config != CaptureConfig():
            serialized_config = serializer.serialize_object(
                action.config, "the policy", settings.host.should_pickle_by_value, not slot_count
            )
        stage = StageDescription(
            self._stage_properties,
            tuple([pipeline.pickle for pipeline in pipelines]),
            writer,
            serialized_config,
        )
        try:
            if slot_count:
                for pipeline in pipelines:
                    pool.environment_tracker.register_modules(pipeline.modules)
                environment = pool.environment_tracker.capture_environment(
                    self._context_state.environment_variables,
                    settings.pyspark_shim.install_in_worker if settings.pyspark_shim else None,
                )
                scheduler = TaskScheduler(pool, slot_count, environment, stage, self)
                for warning in scheduler.run_tasks(self._plans):
                    # A warning that a filter turns into an error must not mask the job's failure.
                    with suppress(*[Warning] * action.has_failed):
                        warning.emit_on_driver()
            else:
                block_serializer = BlockSerializer(False, settings.host.should_pickle_by_value)
                run_tasks_inline(stage, self._plans, self, block_serializer)
        finally:
            self._task_files.clear()
            if self._progress_bar is not None:
                self._progress_bar.close()
        if action.has_failed or action.is_max_count_exceeded:
            action.has_unread_input = (
                self._finished_count + self._previously_finished_count < self._node.partition_count
            )
            self._enforce_policy(stage)
        if self._active_job.is_cancelled:
            raise OopError("the job was cancelled")
        if self._error is not None:
            raise self._error
        if self._interrupt_locations:
            raise OopError("a task was ended by KeyboardInterrupt on its worker")
        for listener in self._listeners:
            listener.on_stage_success()

    def _enforce_policy(self, stage: StageDescription) -> None:
        from oop_engine.runtime.scheduler.debug_requests import (
            InputRereader,
            call_on_worker,
            release_proxied_objects,
        )

        partition_plans = {
            partition: partition_plan for partition, (partition_plan, _) in self._plans.items()
        }
        self._action.reread_input = InputRereader(
            self._context_state, stage, self._planner, partition_plans
        )
        self._action.call_on_worker = partial(call_on_worker, self._context_state)
        try:
            self._action.enforce_policy()
        finally:
            if self._action.pause_handler is not None:
                release_proxied_objects(self._context_state)

    def create_task(self, partition: int) -> TaskDescription:
        selection = None
        for listener in self._listeners:
            selection = listener.on_task_start(partition) or selection
        task_id = next(self._context_state.pool.id_counter)
        attempt = self._attempt_counts[partition]
        path, crash_tracker_path = get_output_path(self._stage_properties, task_id), None
        self._task_files[task_id] = [TemporaryBlockFile(path)] if self._store else []
        if attempt >= FIRST_TRACKED_ATTEMPT:
            from oop_engine.runtime.task.crash_tracker import create_tracker_file

            crash_tracker_path = f"{path}.tracker"
            self._task_files[task_id].append(TemporaryBlockFile(crash_tracker_path))
            create_tracker_file(crash_tracker_path)
        complete_groups = self._action.tracker.complete_groups
        plan = self._plans[partition][0]
        return TaskDescription(
            plan, partition, task_id, complete_groups, attempt, crash_tracker_path, selection
        )

    def handle_task_message(
        self, task: TaskDescription, message: FailureBatch | TaskProgress
    ) -> None:
        if isinstance(message, FailureBatch):
            retained_batches = self._action.add_failure_batch(message)
            self._failure_batches[task.task_id] += retained_batches
            for listener in self._listeners:
                listener.on_task_failures(retained_batches)
        else:
            for listener in self._listeners:
                listener.on_task_progress(message)

    def handle_task_result(self, task: TaskDescription, result: TaskResult) -> bool:
        for listener in self._listeners:
            listener.on_task_end(task, result)
        seed = self._action.settings.reorder_seed
        can_retry = seed is not None and result.is_complete and not task.attempt
        if not (can_retry and should_retry_task(seed or 0, self._node.step.name, task.partition)):
            self._record_result(task, result)
            return False
        # Spark guarantees exactly-once accumulator updates only for the tasks of a result stage.
        if self._store and result.accumulator_updates:
            self._update_accumulators(serializer.deserialize_object(result.accumulator_updates))
        self._attempt_counts[task.partition] += 1
        self._failure_batches.pop(task.task_id, None)
        del self._task_files[task.task_id]
        return True

    def _record_result(self, task: TaskDescription, result: TaskResult) -> None:
        files = self._task_files.pop(task.task_id)
        batches = tuple(self._failure_batches.pop(task.task_id, ()))
        task_report = TaskReport.from_task(result.metrics, batches, self._plans[task.partition][1])
        self._action.add_task_report(task_report)
        for (step_id, partition), line_count in result.line_counts.items():
            self._planner.line_counts[step_id][partition] = line_count
        if result.interrupt_location:
            self._interrupt_locations[task.partition] = result.interrupt_location
            return
        if result.error:
            self._error = self._error or result.error
            return
        self._finished_count += 1
        if not result.is_complete:
            return
        if self._store is None:
            self._results[task.partition] = result.value
        elif not self._store.register_output(
            task.partition, MapStatus(result.value, task_report, files[0])
        ):
            return
        if result.accumulator_updates and (
            self._store or task.partition not in self.accumulated_partitions
        ):
            self._update_accumulators(serializer.deserialize_object(result.accumulator_updates))

    def _update_accumulators(self, updates: dict[int, object]) -> None:
        for context_state in scope.list_scopes(ContextState):
            for accumulator_id in updates.keys() & context_state.accumulators.keys():
                context_state.accumulators[accumulator_id].add(updates[accumulator_id])

    def handle_worker_crash(self, task: TaskDescription, worker_exit: WorkerExit) -> bool:
        self._failure_batches.pop(task.task_id, None)
        self._attempt_counts[task.partition] += 1
        should_retry = self._attempt_counts[task.partition] < MAX_TASK_ATTEMPTS
        if not should_retry:
            from oop_engine.runtime.scheduler.crash_report import report_worker_crash

            report_worker_crash(self._action, self._node, task, worker_exit)
        del self._task_files[task.task_id]
        return should_retry

    def should_stop(self) -> bool:
        if self._progress_bar is not None:
            self._progress_bar.update(self._finished_count - self._progress_bar.n)
        elif (
            not self._action.settings.is_pytest_run
            and time.monotonic() - self._start_time > PROGRESS_BAR_DELAY_SECONDS
        ):
            from tqdm import tqdm

            tqdm.monitor_interval = 0
            self._progress_bar = tqdm(
                desc=self._node.step.name,
                total=len(self._plans),
                initial=self._finished_count,
                unit="task",
                leave=False,
                miniters=0,
                disable=not sys.stderr.isatty(),
            )
        return self._active_job.is_cancelled or self._error is not None or self._action.should_stop

    def handle_interrupt(
        self, interrupt: BaseException, unresponsive_tasks: list[TaskDescription]
    ) -> None:
        from oop_engine.runtime.scheduler.crash_report import describe_interrupted_tasks

        unresponsive_partitions = [task.partition for task in unresponsive_tasks]
        for line in describe_interrupted_tasks(
            self._action, self._interrupt_locations, unresponsive_partitions
        ):
            interrupt.add_note(line)
