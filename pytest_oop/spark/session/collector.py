"""The base class of the objects that each observe one aspect of an action."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from oop_engine.capture.task_messages import CaptureConfig, FailureBatch, TaskMetrics
from oop_engine.driver.action import Action
from oop_engine.executor.rpc_messages import RegisterTask


@dataclass(eq=False)
class TaskState:
    """What one RDD chain, or one copy of a UDF, has reported from one task attempt."""

    registration: RegisterTask
    config: CaptureConfig
    operator_id: int = 0
    """The step id that the driver assigned to the UDF."""
    metrics: TaskMetrics | None = None
    failed_batches: list[FailureBatch] = field(default_factory=list)
    """These count only if the attempt is the task's last."""
    ignored_batches: list[FailureBatch] = field(default_factory=list)
    """Of a UDF: one for each call that was ignored or skipped."""


class Collector:
    """`open` and `close` enclose each run of the action, which the debugger may repeat.

    The methods that take a task are called on the endpoint's threads, one call at a time.
    """

    def __init__(self, action: Action) -> None:
        self.action = action

    def open(self) -> None:
        """Prepare for a run. Raising refuses the action."""

    def accept_task(self, task: TaskState) -> bool:
        """Return whether `task` is this collector's. It may change the task's config."""
        return False

    def receive_ignored(self, task: TaskState, batch: FailureBatch) -> None:
        """Count `batch`, which holds records that `task` ignored or skipped."""

    def is_stage_complete(self, task: TaskState) -> bool:
        """Return whether all input of the stage of the failed `task` is known to have been read."""
        return False

    def close(self, has_failed: bool) -> None:
        """Add the results of the run to the action. Every task has reported by now."""

    def find_all_failures(self, failed_tasks: Sequence[TaskState]) -> list[FailureBatch] | None:
        """Return all failures of the operators that `failed_tasks` ran, or None if unknown."""
        return None

    def explain_failure(self, error: BaseException) -> None:
        """Add to the action what is known of Spark's `error`, before the policy is enforced."""
