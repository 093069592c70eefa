"""The debugger's access to a paused job: re-reading input and calling objects on workers."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from oop_engine.capture.input_reader import RecordBatch
from oop_engine.capture.task_recorder import TaskRecorder
from oop_engine.errors import OopError
from oop_engine.runtime.scheduler.context_state import ContextState
from oop_engine.runtime.scheduler.task_planner import TaskPlanner
from oop_engine.runtime.storage.blocks import BlockSerializer
from oop_engine.runtime.task.task_runner import (
    PartitionPlan,
    StageDescription,
    TaskDescription,
    TaskRunner,
)
from oop_engine.values import placeholders, saved_value
from oop_engine.values.saved_value import MAX_RECORD_BYTES


@dataclass
class InputRereader:
    """Re-reads the input of the operator chain in which an operator ran on one partition."""

    context_state: ContextState
    stage: StageDescription
    planner: TaskPlanner
    partition_plans: Mapping[int, PartitionPlan]

    def __call__(self, operator_id: int, partition: int) -> Iterator[RecordBatch]:
        if self.context_state.is_stopped:
            raise OopError("cannot re-read the job's input: its context has been stopped")
        layers = {
            (index, partition)
            for pipeline, (index, _) in self.planner.pipelines.items()
            if any(operator.id == operator_id for operator in pipeline.operators)
        }
        for partition_plan in _iter_partition_plans(tuple(self.partition_plans.values())):
            if layers.intersection(partition_plan.layers):
                task = TaskDescription(partition_plan, partition, 0)
                recorder = TaskRecorder.create_null_recorder()
                runner = TaskRunner(self.stage, task, BlockSerializer(), recorder)
                return partition_plan.reader.read_batches(runner)
        raise OopError(f"cannot re-read the input of this failure from partition {partition}")


def _iter_partition_plans(value: tuple[object, ...]) -> Iterator[PartitionPlan]:
    if isinstance(value, PartitionPlan):
        yield value
    for item in value:
        if isinstance(item, tuple):
            yield from _iter_partition_plans(item)


class WorkerProxyRequest(NamedTuple):
    """One operation on an object retained by a worker. With no `handle`, releases all objects."""

    handle: int | None = None
    operation: str = ""
    arguments: saved_value.SavedValue | None = None

    def execute_operation(self) -> tuple[bool, saved_value.SavedValue] | None:
        """Return whether the operation raised, with its result or error; `None` after a release."""
        if self.handle is None or self.arguments is None:
            placeholders.retained_objects.clear()
            return None
        try:
            target = placeholders.retained_objects[self.handle]
            args, kwargs = saved_value.restore_value(self.arguments)
            if self.operation == "__getattr__":
                has_raised, result = False, getattr(target, *args)
            else:
                has_raised, result = False, getattr(target, self.operation)(*args, **kwargs)
        except Exception as error:
            has_raised, result = True, error
        with placeholders.retain_objects():
            result = placeholders.replace_routine_with_proxy(result)
            return has_raised, saved_value.save_value(result, MAX_RECORD_BYTES)


def call_on_worker(
    context_state: ContextState,
    handle: placeholders.RemoteHandle,
    operation: str,
    *arguments: object,
) -> object:
    """Call the method `operation` of the object `handle`, in the process that owns the object."""
    pid, key = handle
    saved_arguments = saved_value.save_value(arguments, MAX_RECORD_BYTES)
    request = WorkerProxyRequest(key, operation, saved_arguments)
    reply = (
        request.execute_operation()
        if pid == os.getpid()
        else context_state.pool.send_request(pid, request)
    )
    assert reply is not None
    has_raised, result = reply[0], saved_value.restore_value(reply[1])
    if has_raised:
        raise result
    return result


def release_proxied_objects(context_state: ContextState) -> None:
    placeholders.retained_objects.clear()
    for pid in context_state.pool.list_idle_pids():
        context_state.pool.send_request(pid, WorkerProxyRequest())
