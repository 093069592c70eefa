"""Times the stages and tasks of the embedded engine's jobs."""

import itertools
from collections.abc import Iterator
from time import perf_counter

from oop_engine.driver.action import Action
from oop_engine.runtime.scheduler.job_listener import JobListener, JobListenerFactory
from oop_engine.runtime.scheduler.plan import PlanNode, StageOutputStore
from oop_engine.runtime.scheduler.task_planner import TaskPlanner
from oop_engine.runtime.storage.blocks import Block
from oop_engine.runtime.task.task_runner import TaskDescription, TaskResult
from pytest_oop.forecast.run_metrics import MeasuredTask


class TimedStage:
    """The tasks of one stage, with the ids of the stores that it reads and writes."""

    def __init__(
        self,
        job_id: int,
        submission_time: float,
        node: PlanNode,
        planner: TaskPlanner,
        store: StageOutputStore | None,
    ) -> None:
        operators = [
            operator for pipeline in reversed(planner.pipelines) for operator in pipeline.operators
        ]
        user_operators = [operator for operator in operators if not operator.is_builtin]
        names = dict.fromkeys(operator.name for operator in user_operators or operators)
        self.name = ".".join(names) or node.step.name
        self.job_id = job_id
        self.submission_time = submission_time
        self.input_store_ids = [input_store.id for input_store in planner.stores]
        self.output_store_id = store.id if store else None
        self.has_shuffle_read = any(input_store.is_shuffle for input_store in planner.stores)
        self.has_shuffle_write = store is not None and store.is_shuffle
        self.tasks: dict[int, MeasuredTask] = {}
        self.core_count = 1
        self.is_complete = False


class StageTimer(JobListenerFactory):
    """A scope that times every stage that runs inside it."""

    def __init__(self) -> None:
        self.stages: list[TimedStage] = []
        self.start_time = perf_counter()
        """On the clock of `perf_counter`, which all processes of a machine share."""
        self._job_ids = itertools.count()

    @property
    def elapsed_seconds(self) -> float:
        return perf_counter() - self.start_time

    def create_listener(self, action: Action) -> JobListener:
        return _JobTimer(self, next(self._job_ids))


class _JobTimer(JobListener):
    _stage: TimedStage

    def __init__(self, timer: StageTimer, job_id: int) -> None:
        self._timer = timer
        self._job_id = job_id
        self._launch_times: dict[int, float] = {}

    def on_stage_start(
        self, node: PlanNode, planner: TaskPlanner, store: StageOutputStore | None
    ) -> None:
        self._stage = TimedStage(self._job_id, self._timer.elapsed_seconds, node, planner, store)
        self._timer.stages.append(self._stage)
        self._launch_times.clear()

    def on_task_start(self, partition: int) -> None:
        self._launch_times[partition] = self._timer.elapsed_seconds
        self._stage.core_count = max(self._stage.core_count, len(self._launch_times))

    def on_task_end(self, task: TaskDescription, result: TaskResult) -> None:
        if not result.is_complete:
            return
        stage, end_time = self._stage, self._timer.elapsed_seconds
        launch_time = self._launch_times.pop(task.partition)
        work_start_time = min(
            max(result.start_time - self._timer.start_time, launch_time), end_time
        )
        input_blocks = list(_iter_blocks(task.partition_plan))
        input_counts = result.metrics.input_counts
        stage.tasks[task.partition] = MeasuredTask(
            launch_time,
            work_start_time - launch_time,
            end_time - work_start_time,
            # Operator ids increase in creation order, so the lowest is the stage's first operator.
            input_counts[min(input_counts)]
            if input_counts
            else sum(block.record_count for block in input_blocks),
            _sum_block_bytes(input_blocks) if stage.has_shuffle_read else 0,
            sum(map(_sum_block_bytes, result.value.values())) if stage.has_shuffle_write else 0,
        )

    def on_stage_success(self) -> None:
        self._stage.is_complete = True


def _sum_block_bytes(blocks: list[Block]) -> int:
    return sum(block.size for block in blocks)


def _iter_blocks(value: object) -> Iterator[Block]:
    """Yield the blocks nested in `value`. Every reader is a tuple of blocks or other readers."""
    if isinstance(value, Block):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _iter_blocks(item)
