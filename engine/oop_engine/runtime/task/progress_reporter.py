"""Counts and samples the records of a running task, without adding a branch to its fused loop.

While an inspector is open, a fused loop stores its counters and functions in closure cells, which
are nearly as fast as local variables and, unlike a frame, safe to access from another thread. A
timer thread reads the counters a few times per second. To take a sample, it replaces an operator's
function with a wrapper that restores the function, copies one record and makes the call. Records
are therefore accessed only by the task's own thread, and only between two operators.
"""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic, sleep
from types import CellType, FrameType, FunctionType

from oop_engine.capture.input_reader import PartitionKey
from oop_engine.capture.operator_chain import FusedSegment
from oop_engine.capture.operators import Operator, OperatorKind
from oop_engine.capture.task_messages import BREAKPOINT_HIT, FailureBatch, merge_input_counts
from oop_engine.capture.task_recorder import TaskRecorder
from oop_engine.runtime.task.progress_events import (
    SAMPLED_KINDS,
    OperatorSelection,
    RecordSample,
    TaskProgress,
)
from oop_engine.values.saved_value import SavedValue, save_value

REPORT_INTERVAL_SECONDS = 0.2
MAX_IDLE_INTERVALS = 10
MAX_SAMPLING_TIME_FRACTION = 0.01
"""The maximum fraction of a task's run time that is spent copying sampled records."""
MAX_SAMPLE_BYTES = 1 << 16
MAX_FUNCTION_BYTES = 1 << 20
MAX_PREVIEW_FAILURES = 100
"""The maximum failures per group in one report. The rest arrive in the task's regular batches."""


class _LoopCells:
    """The closure cells of the fused loop that `segment` is running."""

    def __init__(self, segment: FusedSegment, closure: FunctionType) -> None:
        self.segment = segment
        self._cells = dict(
            zip(closure.__code__.co_freevars, closure.__closure__ or (), strict=True)
        )
        self.functions = {
            index: (cell, cell.cell_contents)
            for index, cell in self._iter_cells("f")
            if segment.operators[index].kind in SAMPLED_KINDS
        }
        self._counter_cells = list(self._iter_cells("n"))

    def _iter_cells(self, prefix: str) -> Iterator[tuple[int, CellType]]:
        return ((int(name[1:]), cell) for name, cell in self._cells.items() if name[0] == prefix)

    def get_partition_key(self, index: int) -> PartitionKey:
        return PartitionKey(self.segment.operators[index].id, self.segment.partitions[index])

    def get_input_count(self, index: int) -> int:
        counts = self.segment.counts.copy()
        for counter_index, cell in self._counter_cells:
            counts[counter_index] = cell.cell_contents
        return self.segment.get_input_count(index, counts)


class ProgressReporter:
    """Sends the input counts, samples and failure previews of one task until it is closed."""

    def __init__(
        self,
        selection: OperatorSelection,
        recorder: TaskRecorder,
        send: Callable[[TaskProgress], None],
    ) -> None:
        self._selection = selection
        self._recorder = recorder
        self._send = send
        self._loops: dict[FusedSegment, _LoopCells] = {}
        self._samples: deque[RecordSample] = deque()
        self._functions: deque[tuple[int, SavedValue]] = deque()
        self._saved_function_ids: set[int] = set()
        self._last_preview_positions: dict[object, int] = {}
        self._next_sample_time = 0.0
        self._report_lock = threading.Lock()
        self._is_closed = False
        recorder.on_loop_start = self._register_loop

    def _register_loop(self, segment: FusedSegment, closure: FunctionType) -> None:
        """Register a loop that is starting. A user's thread may start one after `close`."""
        if self._is_closed:
            return
        self._loops[segment] = loop = _LoopCells(segment, closure)
        self._update_sampling_wrappers(loop, self._selection.initial_ids)
        _progress_timer.add_reporter(self)

    def report_progress(self) -> None:
        with self._report_lock:
            if self._is_closed:
                return
            loops = list(self._loops.values())
            selected_ids = self._selection.read_operator_ids()
            input_counts: dict[PartitionKey, int] = {}
            for loop in loops:
                self._update_sampling_wrappers(loop, selected_ids)
                indices = range(len(loop.segment.operators))
                merge_input_counts(
                    input_counts,
                    (
                        (loop.get_partition_key(index), loop.get_input_count(index))
                        for index in indices
                    ),
                )
            self._send_progress(input_counts, list(self._iter_failure_previews()))

    def close(self) -> None:
        """Stop reporting and send the remaining samples. No report may follow the task's result."""
        self._is_closed = True
        _progress_timer.reporters.discard(self)
        with self._report_lock:
            for loop in self._loops.values():
                self._update_sampling_wrappers(loop, frozenset())
            self._loops.clear()
            if self._samples:
                self._send_progress({}, [])

    def _send_progress(
        self, input_counts: dict[PartitionKey, int], failure_previews: list[FailureBatch]
    ) -> None:
        # Drain the samples first, so that no sample is sent before its functions.
        samples = _drain_queue(self._samples)
        functions = dict(_drain_queue(self._functions))
        self._send(TaskProgress(input_counts, samples, functions, failure_previews))

    def _iter_failure_previews(self) -> Iterator[FailureBatch]:
        for key, buffer in self._recorder.buffers.copy().items():
            if key[0].outcome != BREAKPOINT_HIT:
                last_position = self._last_preview_positions.get(key, -2)
                for batch in buffer.peek_batches(last_position, MAX_PREVIEW_FAILURES):
                    self._last_preview_positions[key] = batch.positions[-1]
                    yield batch

    def _update_sampling_wrappers(self, loop: _LoopCells, selected_ids: frozenset[int]) -> None:
        is_sample_due = monotonic() >= self._next_sample_time
        for index, (cell, function) in loop.functions.items():
            if loop.segment.operators[index].id not in selected_ids:
                cell.cell_contents = function
            elif is_sample_due:
                cell.cell_contents = partial(self._call_and_sample, loop, index)

    def _call_and_sample(self, loop: _LoopCells, index: int, *arguments: object) -> object:
        """Restore the function of operator `index`, call it with `arguments` and save a sample."""
        cell, function = loop.functions[index]
        cell.cell_contents = function
        record, source_record = _get_frame_records(sys._getframe(1), index)
        saved_record = self._save_value(record)
        saved_source = saved_record if source_record is record else self._save_value(source_record)
        position, result = loop.get_input_count(index) - 1, None
        self._save_functions(loop.segment.chain.operators[: loop.segment.start_index + index + 1])
        try:
            # The loop does not call a partition function; it only exposes that function's input.
            return_value = None if function is None else function(*arguments)
            if _should_sample_result(loop.segment.operators[index].kind, return_value):
                result = self._save_value(return_value)
            return return_value
        except BaseException as error:
            # Drop this frame, so that the failure is identical to one in an unsampled call.
            error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)
            raise
        finally:
            key = loop.get_partition_key(index)
            self._samples.append(RecordSample(key, position, saved_record, result, saved_source))

    def _save_functions(self, operators: Sequence[Operator]) -> None:
        for operator in operators:
            if not operator.is_builtin and operator.id not in self._saved_function_ids:
                self._saved_function_ids.add(operator.id)
                saved_function = self._save_value(operator.function, MAX_FUNCTION_BYTES)
                self._functions.append((operator.id, saved_function))

    def _save_value(self, value: object, max_bytes: int = MAX_SAMPLE_BYTES) -> SavedValue:
        """Save `value`, and delay the next sample in proportion to the time that this took."""
        start_time = monotonic()
        saved_value = save_value(value, max_bytes)
        self._next_sample_time = (
            max(self._next_sample_time, start_time)
            + (monotonic() - start_time) / MAX_SAMPLING_TIME_FRACTION
        )
        return saved_value


def _drain_queue[T](queue: deque[T]) -> list[T]:
    """Remove and return the items in `queue`. Another thread may append concurrently."""
    return [queue.popleft() for _ in range(len(queue))]


def _get_frame_records(frame: FrameType, index: int) -> tuple[object, object]:
    """Return the input records of operator `index` and of the whole loop running in `frame`.

    The operator's function may receive only a part of the record, as in `mapValues`.
    """
    variables = frame.f_locals
    record = variables[f"x{index}"]
    return record, variables.get("x0", record)


def _should_sample_result(kind: str, return_value: object) -> bool:
    if kind in OperatorKind.FLAT_MAP_KINDS:
        return type(return_value) in (list, tuple)
    return kind in OperatorKind.PER_RECORD_KINDS and kind != OperatorKind.FOREACH


class _ProgressTimer:
    """One reporting thread for all tasks of a process; one per task would slow small jobs down."""

    def __init__(self) -> None:
        self.reporters: set[ProgressReporter] = set()
        self._thread: threading.Thread | None = None
        self._idle_interval_count = 0
        self._lock = threading.Lock()

    def add_reporter(self, reporter: ProgressReporter) -> None:
        with self._lock:
            self.reporters.add(reporter)
            self._idle_interval_count = 0
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(
                    target=self._run_report_loop, name="oop-progress-reporter", daemon=True
                )
                self._thread.start()

    def _run_report_loop(self) -> None:
        while self._should_continue():
            sleep(REPORT_INTERVAL_SECONDS)
            for reporter in self.reporters.copy():
                # The driver disconnected, or a dict grew during iteration. Skip this report.
                with suppress(OSError, RuntimeError):
                    reporter.report_progress()

    def _should_continue(self) -> bool:
        with self._lock:
            self._idle_interval_count = 0 if self.reporters else self._idle_interval_count + 1
            if self._idle_interval_count > MAX_IDLE_INTERVALS:
                self._thread = None
            return self._thread is not None


_progress_timer = _ProgressTimer()
