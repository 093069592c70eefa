"""Runs one task: reads a partition, applies the stage's operators and writes the output."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any, NamedTuple, Protocol

from oop_engine.capture import stack_frames
from oop_engine.capture.input_reader import InputReader, PartitionKey, RecordBatch
from oop_engine.capture.operator_chain import OperatorChain
from oop_engine.capture.operators import Operator
from oop_engine.capture.task_messages import CaptureConfig, FailureBatch, GroupKey, TaskMetrics
from oop_engine.capture.task_recorder import TaskRecorder
from oop_engine.errors import OopError
from oop_engine.introspection import Location, is_library_file
from oop_engine.runtime.storage.blocks import (
    Block,
    BlockSerializer,
    BlockWriter,
    TemporaryBlockFile,
)
from oop_engine.runtime.storage.size_estimator import SizeTracker
from oop_engine.runtime.task.progress_events import OperatorSelection, TaskProgress
from oop_engine.runtime.task_context import StageProperties, TaskContext, current_task
from oop_engine.values.arguments import MISSING
from oop_engine.values.saved_value import MAX_UNREFERENCED_VALUE_BYTES, SavedValue, save_value
from oop_engine.values.serializer import deserialize_object, serialize_object


class ResultWriter(NamedTuple):
    """Pickles a partition's records for the driver, stopping after `limit` records if it is set."""

    limit: int | None = None

    def write_partition(self, records: Iterator[object], runner: TaskRunner) -> list[bytes]:
        limited_records = records if self.limit is None else islice(records, self.limit)
        return [data for _, data in runner.serializer.serialize_batches(limited_records)]


class CacheWriter(NamedTuple):
    """Stores a partition's records unchanged, as bucket 0."""

    max_inline_bytes: int

    def write_partition(
        self, records: Iterator[object], runner: TaskRunner
    ) -> dict[int, list[Block]]:
        batches = runner.serializer.serialize_batches(records)
        with BlockWriter(runner.output_path, self.max_inline_bytes) as writer:
            return {0: [writer.write_block(data, len(batch)) for batch, data in batches]}


class PartitionReader(Protocol):
    """The input of a task."""

    def read_batches(self, runner: TaskRunner) -> Iterator[RecordBatch]: ...


class PartitionWriter(Protocol):
    """Consumes a task's records and returns the task's result value."""

    def write_partition(self, records: Iterator[object], runner: TaskRunner) -> object: ...


class PartitionPlan(NamedTuple):
    """The reader and the operators that compute one partition."""

    reader: PartitionReader
    layers: tuple[tuple[int, int], ...] = ()
    """For each pipeline, its index in `StageDescription.serialized_pipelines` and its partition.
    A negative index is the bitwise complement of a watchpoint's index."""


class StageDescription(NamedTuple):
    """The data shared by all tasks of a stage, which is sent to each worker once."""

    properties: StageProperties
    serialized_pipelines: tuple[bytes, ...]
    writer: PartitionWriter
    serialized_config: bytes
    """Pickled like the pipelines, so that an ignored exception class is the one that they raise."""


class TaskDescription(NamedTuple):
    """The data specific to one task attempt."""

    partition_plan: PartitionPlan
    partition: int
    task_id: int
    complete_groups: frozenset[GroupKey] = frozenset()
    attempt: int = 0
    crash_tracker_path: str | None = None
    """The file to which each record is written before it is processed, to diagnose a crash."""
    selection: OperatorSelection | None = None
    """Set while an inspector is open, in which case the task sends progress reports."""


class InterruptLocation(NamedTuple):
    """The record and the code location that a task was at when it was interrupted."""

    partition_key: PartitionKey | None
    offset: int
    record: SavedValue | None
    location: Location | None


class TaskResult(NamedTuple):
    """The outcome of one task attempt."""

    metrics: TaskMetrics
    value: Any = None
    """The return value of the stage's writer, if the task completed."""
    is_complete: bool = False
    accumulator_updates: bytes | None = None
    line_counts: dict[PartitionKey, int] = {}  # noqa: RUF012
    """The line count of each text split that was read completely."""
    error: OopError | None = None
    interrupt_location: InterruptLocation | None = None
    start_time: float = 0.0
    """The `perf_counter` time at which the task's code had been loaded."""


class WorkerProxyReply(NamedTuple):
    """A worker's reply to a `WorkerProxyRequest`."""

    value: object


class RestartRequest:
    """Message from a worker that failed to re-import a module and is exiting.

    The scheduler reruns the task without counting an attempt.
    """


class TaskRunner:
    """Computes partitions, and provides the running task's state to readers and writers."""

    def __init__(
        self,
        stage: StageDescription,
        task: TaskDescription,
        serializer: BlockSerializer,
        recorder: TaskRecorder,
    ) -> None:
        self.stage = stage
        self.task = task
        self.serializer = serializer
        self.recorder = recorder
        self.line_counts: dict[PartitionKey, int] = {}
        self.start_time = 0.0
        self.spill_files: list[TemporaryBlockFile] = []
        """References that keep the spill files on disk until the task ends."""

    @property
    def output_path(self) -> str:
        return get_output_path(self.stage.properties, self.task.task_id)

    def compute_partition(self, partition_plan: PartitionPlan) -> Iterator[Any]:
        operators: list[Operator] = []
        partitions: list[int] = []
        for index, partition in partition_plan.layers:
            if index >= 0:
                serialized_pipeline = self.stage.serialized_pipelines[index]
                layer = deserialize_object(serialized_pipeline, self.serializer.in_worker)
            else:
                watchpoints = self.recorder.config.watchpoints[~index:][:1]
                layer = [watchpoint.operator for watchpoint in watchpoints]
            operators += layer
            partitions += [partition] * len(layer)
        self.start_time = self.start_time or perf_counter()
        batches: Iterable[RecordBatch] = partition_plan.reader.read_batches(self)
        if self.task.crash_tracker_path is not None:
            from oop_engine.runtime.task.crash_tracker import track_batches

            batches = track_batches(batches, self.task.crash_tracker_path)
        reader = InputReader(batches, getattr(partition_plan.reader, "numbers", None))
        size_tracker = SizeTracker(self.stage.properties.memory_limit // 3)
        return OperatorChain(operators, partitions, reader, self.recorder, size_tracker).records

    def copy_with_null_recorder(self) -> TaskRunner:
        recorder = TaskRecorder.create_null_recorder()
        return TaskRunner(self.stage, self.task, self.serializer, recorder)


def get_output_path(stage_properties: StageProperties, task_id: int) -> str:
    return f"{stage_properties.directory}{os.sep}{task_id}"


def run_task(
    stage: StageDescription,
    task: TaskDescription,
    block_serializer: BlockSerializer,
    send: Callable[[FailureBatch | TaskProgress], None],
) -> TaskResult:
    """Run `task`, passing its failure batches and progress reports to `send`.

    Engine errors and interrupts are returned in the result instead of being raised.
    """
    config = (
        deserialize_object(stage.serialized_config, block_serializer.in_worker)
        if stage.serialized_config
        else CaptureConfig()
    )
    recorder = TaskRecorder(config._replace(complete_groups=task.complete_groups), send)
    runner = TaskRunner(stage, task, block_serializer, recorder)
    context = TaskContext(
        stage.properties, block_serializer, task.partition, task.attempt, task.task_id
    )
    previous_context, current_task.thread_context = current_task.thread_context, context
    if block_serializer.in_worker:
        current_task.set_process_context(context)
    create_result = partial(TaskResult, line_counts=runner.line_counts)
    reporter = None
    try:
        if task.selection:
            from oop_engine.runtime.task.progress_reporter import ProgressReporter

            reporter = ProgressReporter(task.selection, recorder, send)
        value = recorder.run_task(
            lambda: stage.writer.write_partition(
                runner.compute_partition(task.partition_plan), runner
            )
        )
        if value is MISSING:
            return create_result(recorder.metrics)
        updates = {
            accumulator_id: accumulator.local_value
            for accumulator_id, accumulator in context.accumulators.items()
        }
        serialized_updates = (
            serialize_object(updates, "accumulators", block_serializer.should_pickle_by_value)
            if updates
            else None
        )
        return create_result(
            recorder.metrics, value, True, serialized_updates, start_time=runner.start_time
        )
    except OopError as engine_error:
        return create_result(recorder.metrics, error=engine_error.with_traceback(None))
    except KeyboardInterrupt as interrupt:
        return create_result(
            recorder.metrics, interrupt_location=_locate_interrupt(recorder, interrupt)
        )
    except Exception as error:
        message = f"a task failed outside of any operator: {type(error).__name__}: {error}"
        return create_result(recorder.metrics, error=OopError(message))
    finally:
        if reporter:
            reporter.close()
        current_task.thread_context = previous_context
        recorder.release_data()
        runner.spill_files.clear()


def _locate_interrupt(recorder: TaskRecorder, interrupt: KeyboardInterrupt) -> InterruptLocation:
    locations = stack_frames.get_traceback_locations(interrupt.__traceback__)
    user_locations = [location for location in locations if not is_library_file(location.file)]
    location = user_locations[-1] if user_locations else None
    for chain in reversed(recorder.chains):
        input_index = chain.get_last_input_index()
        if (
            input_index >= 0
            and (record := chain.reader.get_original_record(input_index)) is not MISSING
        ):
            partition_key, start = chain.reader.locate_input(input_index)
            saved_record = save_value(record, MAX_UNREFERENCED_VALUE_BYTES)
            return InterruptLocation(partition_key, input_index - start, saved_record, location)
    return InterruptLocation(None, 0, None, location)
