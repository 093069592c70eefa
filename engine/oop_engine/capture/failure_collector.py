"""Applies the policy to one operator's failures, and buffers them by group."""

from array import array
from collections.abc import Callable, Iterator
from itertools import groupby
from types import TracebackType
from typing import Protocol

from oop_engine.capture import stack_frames
from oop_engine.capture.error_handler import SkipSignal
from oop_engine.capture.input_reader import PartitionKey, RecordWindow
from oop_engine.capture.operators import Operator, OperatorKind
from oop_engine.capture.output_buffer import has_emitted_output
from oop_engine.capture.snapshot import SavedOperator, Snapshot, save_operator
from oop_engine.capture.task_messages import (
    BREAKPOINT_HIT,
    FAILED,
    IGNORED,
    MAX_FAILURES_PER_TASK,
    MAX_SNAPSHOTS_PER_GROUP,
    SKIPPED,
    FailureBatch,
    GroupKey,
    RecordReplacement,
)
from oop_engine.capture.task_recorder import PendingFailure, TaskRecorder
from oop_engine.errors import is_disk_full_error
from oop_engine.exception_state import add_note
from oop_engine.lineage import DRIVER_PARTITION
from oop_engine.values.arguments import MISSING, Arguments
from oop_engine.values.placeholders import retain_objects
from oop_engine.values.record_serializer import RecordSerializer
from oop_engine.values.saved_value import ATOMIC_TYPES, get_error_message, get_type_name, is_mutable

_STOP_ITERATION_MESSAGE = (
    "[STOP_ITERATION_OCCURRED] Caught StopIteration thrown from user's code; failing the task: "
)
"""PySpark's text, which an existing test may match."""


class BreakpointHit(Exception):
    """The exception that a snapshot records for a breakpoint or watchpoint."""


class OperatorContext(Protocol):
    """Access to the input and the chain around an operator.

    `input_index` is the index, in the task's whole input, of the record being processed.
    """

    operator_index: int

    def get_original_record(self, input_index: int) -> object: ...
    def locate_input(self, input_index: int) -> tuple[PartitionKey, int]: ...
    def get_window(self, input_index: int, size: int) -> RecordWindow: ...
    def get_saved_operators(self) -> tuple[SavedOperator, ...]: ...


class StandaloneOperatorContext:
    """The `OperatorContext` of an operator that is called outside any chain, such as a UDF."""

    operator_index = 0

    def __init__(self, operator: Operator, partition: int) -> None:
        self._operator = operator
        self._partition_key = PartitionKey(operator.id, partition)
        self.window_provider: Callable[[], RecordWindow] = lambda: RecordWindow([], None)

    def get_original_record(self, input_index: int) -> object:
        return MISSING

    def locate_input(self, input_index: int) -> tuple[PartitionKey, int]:
        return self._partition_key, 0

    def get_window(self, input_index: int, size: int) -> RecordWindow:
        return self.window_provider()

    def get_saved_operators(self) -> tuple[SavedOperator, ...]:
        return (save_operator(self._operator),)


class FailureCollector:
    """Classifies and records the failures of one operator on one partition."""

    def __init__(
        self, operator: Operator, partition: int, context: OperatorContext, recorder: TaskRecorder
    ) -> None:
        self.operator = operator
        self.partition = partition
        self.context = context
        self.recorder = recorder
        self.failure_count = 0
        self.is_concurrent = False
        """Whether several threads call the operator, so that positions arrive in any order."""
        self._breakpoint_hit_count = 0
        self._unused_replacements: dict[tuple[int, ...], list[RecordReplacement]] = {}
        self._buffers_by_fingerprint: dict[object, FailureBuffer] = {}
        # Keeps the code objects alive, so that the ids in the fingerprints are not reused.
        self._tracebacks: list[TracebackType] = []

    @classmethod
    def create_standalone(
        cls, operator: Operator, partition: int, recorder: TaskRecorder
    ) -> FailureCollector:
        return cls(operator, partition, StandaloneOperatorContext(operator, partition), recorder)

    def is_ignorable_error(self, error: BaseException) -> bool:
        """Return whether `try_record_failure` would let the task continue after `error`."""
        cause = error.error if isinstance(error, SkipSignal) else error
        return self._classify_error(cause, cause is not error) is not None

    def try_record_failure(
        self, error: BaseException, record: object, position: int, input_index: int
    ) -> bool:
        """Record the failure and return True if the task may continue without `record`."""
        is_skipped = type(error) is SkipSignal
        cause: BaseException = error.error if is_skipped else error  # type: ignore[attr-defined]
        # This runs for every ignored record, so a cheap fingerprint replaces the group key.
        fingerprint: object = (type(cause), is_skipped, type(cause) is OSError and cause.errno)
        traceback = cause.__traceback__
        while traceback := traceback and traceback.tb_next:
            fingerprint = (fingerprint, id(traceback.tb_frame.f_code), traceback.tb_lasti)
        buffer = self._buffers_by_fingerprint.get(fingerprint)
        if buffer is None:
            outcome = self._classify_error(cause, is_skipped)
            if outcome is None:
                return False
            buffer = self._get_buffer(cause, cause.__traceback__, outcome)
            self._buffers_by_fingerprint[fingerprint] = buffer
            self._tracebacks.append(cause.__traceback__)  # type: ignore[arg-type]
        self.failure_count += 1
        buffer.add_failure(self, cause, cause.__traceback__, record, position, input_index)
        return True

    def get_replacement(self, record: object, input_index: int) -> object:
        """Return the debugger's replacement for the failed `record`, or `MISSING`."""
        source, start = self.context.locate_input(input_index)
        key = (*source, input_index - start, self.operator.id, self.partition)
        replacements = self.recorder.config.replacements
        if key not in replacements:
            return MISSING
        unused = self._unused_replacements.setdefault(key, list(replacements[key]))
        if type(record) not in ATOMIC_TYPES:
            original = _find_original_record(self.context, record, input_index)
            record = RecordSerializer().serialize_record(
                record if original is MISSING else original
            )
        for index, replacement in enumerate(unused):
            if replacement.expected_repr in (None, repr(record)):
                return unused.pop(index).record
        return MISSING

    def record_breakpoint_hit(
        self, hit: BreakpointHit, record: object, position: int, input_index: int
    ) -> None:
        """Record that `record` reached a breakpoint or watchpoint. It is still processed."""
        self._breakpoint_hit_count += 1
        if (
            self._breakpoint_hit_count <= MAX_FAILURES_PER_TASK
            or self.operator.kind in OperatorKind.WATCHPOINT_KINDS
        ):
            buffer = self._get_buffer(hit, hit.__traceback__, BREAKPOINT_HIT)
            buffer.add_failure(self, hit, hit.__traceback__, record, position, input_index)
            if self.recorder.config.batch_size == 1:
                self.recorder.flush_buffers()

    def _classify_error(self, error: BaseException, is_skipped: bool) -> str | None:
        """Return the outcome under which to record `error`, or `None` if it must be raised."""
        recorder = self.recorder
        if recorder.should_propagate_error(error):
            return None
        if self.operator.is_ignorable and is_skipped:
            return SKIPPED
        is_ignorable = self.operator.is_ignorable and not (
            has_emitted_output(error) or is_disk_full_error(error)
        )
        if is_ignorable and recorder.config.policy.can_ignore(type(error)):
            return IGNORED
        return FAILED if recorder.is_searching and isinstance(error, Exception) else None

    def defer_failure(
        self,
        error: BaseException,
        record: object,
        position: int,
        input_index: int,
        search_failures: Callable[[int | None], bool] | None = None,
    ) -> BaseException:
        """Make `error` the recorder's pending failure, and return the exception to raise.

        The failure is recorded only if it ends the task, since downstream code may catch it.
        """
        error, raised_error = convert_operator_error(self.operator, self.partition, error)
        traceback = error.__traceback__

        def record_failure() -> None:
            buffer = self._get_buffer(error, traceback, FAILED)
            buffer.add_failure(self, error, traceback, record, position, input_index)

        self.failure_count += 1
        search = search_failures if isinstance(error, Exception) else None
        self.recorder.pending_failure = PendingFailure(raised_error, self, record_failure, search)
        return raised_error

    def _get_buffer(
        self, error: BaseException, traceback: TracebackType | None, outcome: str
    ) -> FailureBuffer:
        group_key = GroupKey(
            self.operator.id,
            outcome,
            get_type_name(type(error)),
            stack_frames.get_traceback_locations(traceback),
        )
        buffers = self.recorder.buffers
        if (group_key, self.partition) not in buffers:
            buffers[group_key, self.partition] = FailureBuffer(group_key, self)
        return buffers[group_key, self.partition]


def convert_operator_error(
    operator: Operator, partition: int, error: BaseException
) -> tuple[BaseException, BaseException]:
    """Return the exception to record and the one to raise, for an `error` that fails the job."""
    raised_error = error
    if isinstance(error, SkipSignal):
        raised_error = error = error.error
        add_note(error, f"{operator.name} cannot SKIP: the error has no single record")
    if isinstance(error, StopIteration):  # It would look like the end of the input.
        message = _STOP_ITERATION_MESSAGE + get_error_message(error)
        if operator.kind not in OperatorKind.PER_PARTITION_KINDS and partition != DRIVER_PARTITION:
            add_note(error, message)
        raised_error = RuntimeError(message)
        raised_error.__cause__ = error
    return error, raised_error


def _find_original_record(context: OperatorContext, record: object, input_index: int) -> object:
    return MISSING if isinstance(record, Arguments) else context.get_original_record(input_index)


class FailureBuffer:
    """The unsent failures of one group on one partition."""

    def __init__(self, group_key: GroupKey, collector: FailureCollector) -> None:
        self._group_key = group_key
        self._collector = collector
        self._rows: list[tuple[int, int, object, str]] = []
        self._snapshots: dict[int, Snapshot] = {}
        needs_single_snapshot = (
            group_key in collector.recorder.config.complete_groups
            or collector.operator.kind == OperatorKind.WATCHPOINT
        )
        self._remaining_snapshot_count = 1 if needs_single_snapshot else MAX_SNAPSHOTS_PER_GROUP
        self._serializer = RecordSerializer()
        self._may_be_mutated = False
        self._last_position = -2
        self._counted_outcome = None if group_key.outcome is BREAKPOINT_HIT else group_key.outcome

    def add_failure(
        self,
        collector: FailureCollector,
        error: BaseException,
        traceback: TracebackType | None,
        record: object,
        position: int,
        input_index: int,
    ) -> None:
        # A self-union may read this partition twice.
        if position <= self._last_position and not collector.is_concurrent:
            return
        self._last_position = position
        recorder = collector.recorder
        serialized_record = record
        if type(record) not in ATOMIC_TYPES:
            record = self._get_original_record(collector.context, record, input_index)
            if collector.operator.unwrap_record and record is not MISSING:
                record = collector.operator.unwrap_record(record)
            serialized_record = self._serializer.serialize_record(record)
        if self._remaining_snapshot_count:
            self._remaining_snapshot_count -= 1
            context = collector.context
            window = context.get_window(input_index, recorder.config.window_size)
            with retain_objects(recorder.config.is_live):
                self._snapshots[position] = recorder.snapshot_builder.build_snapshot(
                    error,
                    traceback,
                    record,
                    window,
                    context.get_saved_operators(),
                    context.operator_index,
                    collector.partition,
                )
        self._rows.append((position, input_index, serialized_record, get_error_message(error)))
        if self._group_key.outcome is (FAILED if recorder.is_searching else self._counted_outcome):
            recorder.recorded_count += 1
            if recorder.recorded_count >= recorder.next_check_count:
                recorder.check_limits()

    def _get_original_record(
        self, context: OperatorContext, record: object, input_index: int
    ) -> object:
        original = _find_original_record(context, record, input_index)
        if original is MISSING:
            self._may_be_mutated = self._may_be_mutated or is_mutable(record)
            return record
        return original

    def drain_batches(self) -> Iterator[FailureBatch]:
        """Yield the buffered failures, and empty the buffer."""
        rows, self._rows = self._rows, []
        if rows:
            yield from self._build_batches(rows)
            self._snapshots = {}

    def peek_batches(self, after: int, limit: int) -> Iterator[FailureBatch]:
        """Yield at most `limit` buffered failures whose position is greater than `after`.

        The buffer is not modified, so any thread may call this.
        """
        if rows := [row for row in self._rows.copy() if row[0] > after][:limit]:
            yield from self._build_batches(rows)

    def _build_batches(self, rows: list[tuple[int, int, object, str]]) -> Iterator[FailureBatch]:
        """Yield one batch for each run of `rows` that came from the same input partition."""
        locate_input = self._collector.context.locate_input
        if locate_input(rows[0][1]) == locate_input(rows[-1][1]):
            runs = [(locate_input(rows[0][1]), rows)]
        else:
            runs = [(key, list(run)) for key, run in groupby(rows, lambda r: locate_input(r[1]))]
        for (source, start), run in runs:
            positions, input_indexes, records, messages = zip(*run, strict=True)
            first_position, last_position = positions[0], positions[-1]
            offsets = [index - start for index in input_indexes] if start else input_indexes
            yield FailureBatch(
                self._group_key,
                self._collector.partition,
                array("q", positions),
                source,
                array("q", offsets),
                self._serializer.pack_records(records, messages),
                {
                    position: snapshot
                    for position, snapshot in self._snapshots.items()
                    if first_position <= position <= last_position
                },
                self._may_be_mutated,
                self._collector.recorder.secrets,
            )
