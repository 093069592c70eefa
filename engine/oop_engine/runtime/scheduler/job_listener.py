"""The events of a job on the embedded engine, for the inspector and the profiler."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from oop_engine.capture.task_messages import FailureBatch
from oop_engine.driver.action import Action
from oop_engine.driver.action_listener import ActionListener
from oop_engine.runtime.task.progress_events import OperatorSelection, TaskProgress

if TYPE_CHECKING:
    from oop_engine.runtime.scheduler.plan import PlanNode, StageOutputStore
    from oop_engine.runtime.scheduler.task_planner import TaskPlanner
    from oop_engine.runtime.task.task_runner import TaskDescription, TaskResult


class JobListener:
    """Receives the events of one job, whose stages run one at a time. No method may block."""

    def on_stage_start(
        self, node: PlanNode, planner: TaskPlanner, store: StageOutputStore | None
    ) -> None:
        """Handle the start of the stage that computes `node` into `store`, or as the result."""

    def on_task_start(self, partition: int) -> OperatorSelection | None:
        """Return the operators that the task for `partition` should sample, if it should report."""
        return None

    def on_task_progress(self, progress: TaskProgress) -> None:
        """Handle the `progress` of a running task. This may be called from any thread."""

    def on_task_failures(self, batches: Iterable[FailureBatch]) -> None:
        """Handle the failure `batches` that a running task has sent."""

    def on_task_end(self, task: TaskDescription, result: TaskResult) -> None:
        """Handle the `result` of an attempt of `task`, which may be incomplete or retried."""

    def on_stage_success(self) -> None:
        """Handle the completion of every task of the current stage."""

    def on_job_end(self, action: Action, error_type: type[BaseException] | None) -> None:
        """Handle the end of `action`, which raised `error_type` unless that is `None`."""


class JobListenerFactory(ActionListener):
    """An `ActionListener` that also follows each job's stages and tasks."""

    def create_listener(self, action: Action) -> JobListener:
        raise NotImplementedError


def create_job_listeners(action: Action) -> list[JobListener]:
    return [
        factory.create_listener(action)
        for factory in action.listeners
        if isinstance(factory, JobListenerFactory)
    ]
