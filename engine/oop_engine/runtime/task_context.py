"""`TaskContext` and `SparkFiles`, which give user functions access to the running task."""

import os
import threading
from typing import TYPE_CHECKING, Any, NamedTuple

from oop_engine import scope
from oop_engine.errors import OopError
from oop_engine.runtime.storage.blocks import BlockSerializer

if TYPE_CHECKING:
    from decimal import Decimal


class StageProperties(NamedTuple):
    """Properties shared by all tasks of a stage."""

    stage_id: int
    local_properties: dict[str, str]
    directory: str
    """The context's private temporary directory."""
    memory_limit: int
    """The number of bytes of records that a task may buffer before it spills to disk."""


class TaskContext:
    """PySpark's `TaskContext`, for the embedded engine."""

    __module__ = "pytest_oop"

    def __init__(
        self,
        stage_properties: StageProperties,
        serializer: BlockSerializer,
        partition: int,
        attempt: int,
        task_id: int,
    ) -> None:
        self.stage_properties = stage_properties
        self.serializer = serializer
        self.accumulators: dict[int, Any] = {}
        self._partition = partition
        self._attempt = attempt
        self._task_id = task_id

    @classmethod
    def get(cls) -> TaskContext | None:
        """Return the running task's context, or `None` on the driver."""
        return current_task.thread_context or _CurrentTask.process_context

    def stageId(self) -> int:
        return self.stage_properties.stage_id

    def partitionId(self) -> int:
        return self._partition

    def attemptNumber(self) -> int:
        return self._attempt

    def taskAttemptId(self) -> int:
        return self._task_id

    def getLocalProperty(self, key: str) -> str | None:
        return self.stage_properties.local_properties.get(key)

    def cpus(self) -> int:
        return 1

    def cpuAmount(self) -> Decimal:
        from decimal import Decimal

        return Decimal(1)

    def resources(self) -> dict[str, object]:
        return {}


class _CurrentTask(threading.local):
    """The context of the running task, per thread and per process."""

    thread_context: TaskContext | None = None
    process_context: TaskContext | None = None
    """Set only in a worker, so that threads started by a user function see the task's context."""

    @classmethod
    def set_process_context(cls, context: TaskContext | None) -> None:
        cls.process_context = context


current_task = _CurrentTask()


class ContextDirectoryScope(scope.Scope):
    """The scope of an active `Context`, which provides the directory that `SparkFiles` uses."""

    visibility = scope.Visibility.PROCESS
    directory: str


class SparkFiles:
    """Resolves the paths of files added with `Context.addFile`."""

    __module__ = "pytest_oop"

    @classmethod
    def get(cls, filename: str) -> str:
        return os.path.join(cls.getRootDirectory(), filename)

    @classmethod
    def getRootDirectory(cls) -> str:
        task = TaskContext.get()
        owner = task.stage_properties if task else scope.get_innermost_scope(ContextDirectoryScope)
        if owner is None:
            raise OopError("SparkFiles requires an active Context")
        return os.path.join(owner.directory, "files")
