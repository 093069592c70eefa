"""Runs a chain of operators over one partition, for workers, Spark executors and replays."""

import itertools
import sys
import threading
import time
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NoReturn

from oop_engine.capture.codegen import (
    MAX_FUSED_FLAT_MAPS,
    CodegenOptions,
    compile_fused_loop,
    compute_counter_indexes,
)
from oop_engine.capture.error_handler import SKIP, CombinerError, create_debugger_skip
from oop_engine.capture.failure_collector import BreakpointHit, FailureCollector
from oop_engine.capture.grouped_values import ValueCounter
from oop_engine.capture.input_reader import InputReader, PartitionKey, RecordWindow
from oop_engine.capture.operators import Operator, OperatorKind
from oop_engine.capture.snapshot import SavedOperator, save_operator
from oop_engine.capture.task_messages import ValueCounts
from oop_engine.capture.task_recorder import TaskRecorder
from oop_engine.capture.watchpoints import get_match_count_key, insert_watchpoints
from oop_engine.errors import OopError, create_uninitialized_error
from oop_engine.values.arguments import MISSING

type RecordIterators = Iterator[Iterator[object]]
type SizeCheck = Callable[[object, int], int]
"""Takes a table's newest pair and its size. Returns the size of the next check, or 0 to flush."""

flatten_batches = itertools.chain.from_iterable


def _skip_size_check(pair: object, size: int) -> int:
    return sys.maxsize


class OperatorChain:
    """One pass of `operators` over the input of `reader`.

    `partitions` gives each operator's own partition number, which differs within a chain that runs
    through a union. Read `records` inside `recorder.run_task`.
    """

    def __init__(
        self,
        operators: Sequence[Operator],
        partitions: Sequence[int],
        reader: InputReader,
        recorder: TaskRecorder,
        get_next_check_size: SizeCheck = _skip_size_check,
    ) -> None:
        config = recorder.config
        if config.watchpoints:
            operators, partitions = insert_watchpoints(operators, partitions, config.watchpoints)
        # Import early in a live job, so that `oop commit` does not wait for the import.
        if config.edits or config.is_live:
            from oop_engine.hot_reload import code_patcher

            code_patcher.apply_edits(config.edits)
        self.operators = operators
        self.partitions = partitions
        self.reader = reader
        self.recorder = recorder
        self.get_next_check_size = get_next_check_size
        self.segments: list[FusedSegment] = []
        batches: RecordIterators = reader
        for start, end in _iter_segment_bounds(operators):
            self.segments.append(FusedSegment(self, start, end, batches))
            batches = self.segments[-1].iter_output_batches()
        self.records: Iterator[Any] = flatten_batches(batches)
        recorder.chains.append(self)

    @cached_property
    def saved_operators(self) -> tuple[SavedOperator, ...]:
        return tuple(map(save_operator, self.operators))

    def stop_and_count_inputs(self) -> Iterator[tuple[PartitionKey, int]]:
        """Stop reading, and yield each operator's input count and each watchpoint's match count."""
        for segment in reversed(self.segments):
            segment.close_loop()
            for index, operator in enumerate(segment.operators):
                partition = segment.partitions[index]
                yield PartitionKey(operator.id, partition), segment.get_input_count(index)
                if operator.kind in OperatorKind.WATCHPOINT_KINDS:
                    yield get_match_count_key(operator, partition), segment.match_counts[index]

    def iter_value_counts(self) -> Iterator[tuple[PartitionKey, ValueCounts]]:
        for segment in self.segments if self.recorder.config.policy.errors else ():
            for index, counts in segment.value_counter.get_counts().items():
                yield PartitionKey(segment.operators[index].id, segment.partitions[index]), counts

    def release_data(self) -> None:
        """Drop every reference to the task's data, and make later attribute reads raise."""
        released_state = {"is_short_circuiting": self.recorder.config.search_limit is not None}
        for instance in (*self.segments, self):
            instance.__class__ = _ReleasedTaskState
            instance.__dict__ = released_state

    def get_last_input_index(self) -> int:
        """Return the input index of the last record that the chain read, or -1."""
        return self.segments[0].counts[0] - 1 if self.segments else -1


class _ReleasedTaskState:
    """Replaces a finished task's chain and segments, which a user thread may still read."""

    is_short_circuiting: bool
    """Whether the action needed only some of the records, as `take` does."""

    def __getattr__(self, name: str) -> NoReturn:
        if self.is_short_circuiting and threading.current_thread() is not threading.main_thread():
            # Ends the thread silently; `StopIteration` would look like the end of its input.
            raise SystemExit
        error = create_uninitialized_error(OopError, AttributeError)
        error.args = ("a partition was read after its task had ended: join the reading thread",)
        raise error


def _iter_segment_bounds(operators: Sequence[Operator]) -> Iterator[tuple[int, int]]:
    """Yield the (start, end) indexes of each run of `operators` that is fused into one loop."""
    start = flat_map_count = 0
    for end, operator in enumerate(operators, 1):
        flat_map_count += operator.kind in OperatorKind.FLAT_MAP_KINDS
        if (
            operator.kind not in OperatorKind.PER_RECORD_KINDS
            or flat_map_count == MAX_FUSED_FLAT_MAPS
            or end == len(operators)
        ):
            yield start, end
            start, flat_map_count = end, 0


class FusedSegment:
    """Per-record operators fused into one loop, and any operator that consumes their output."""

    def __init__(
        self, chain: OperatorChain, start: int, end: int, batches: RecordIterators
    ) -> None:
        self.chain = chain
        self.start_index = start
        self.operators = chain.operators[start:end]
        self.partitions = chain.partitions[start:end]
        self.get_next_check_size = chain.get_next_check_size
        self.counts = [0] * (end - start + 1)
        self.last_record: object = MISSING
        self.match_counts = [0] * (end - start)
        self._kinds = tuple([operator.kind for operator in self.operators])
        self._counter_indexes = compute_counter_indexes(self._kinds)
        self.value_counter = ValueCounter(self.operators)
        self._collectors: dict[int, FailureCollector] = {}
        self._input_batches = batches
        self._previous_segment = chain.segments[-1] if chain.segments else None
        self._replacement: object = MISSING
        self._loop: Generator[object] | None = None
        # The unread input, innermost loop first: (index of the operator that reads it, batches).
        self._pending_inputs: list[tuple[int, Iterable[Iterator[object]]]] = [(0, batches)]

    def iter_output_batches(self) -> RecordIterators:
        if self._kinds[-1] in OperatorKind.PER_RECORD_KINDS:
            return self._iter_loops(self._kinds)
        if self._kinds[-1] in OperatorKind.PER_PARTITION_KINDS:
            return self._iter_result_batches()
        return flatten_batches(itertools.islice(self._iter_loops(self._kinds), 1))

    def _iter_loops(self, kinds: tuple[str, ...]) -> Iterator[Generator[Any]]:
        """Yield the fused loop for `kinds`, and then the loops that resume it after each error.

        Spark lets downstream code catch an upstream error and continue reading.
        """
        recorder, exposed_count = self.chain.recorder, 0
        if recorder.on_loop_start:
            has_partition_function = (
                self._kinds[-1] in OperatorKind.PER_PARTITION_KINDS and kinds == self._kinds[:-1]
            )
            exposed_count = len(kinds) + has_partition_function
        options = CodegenOptions(
            bool(recorder.config.policy.errors), bool(recorder.config.replacements), exposed_count
        )
        while self._pending_inputs:
            start, batches = self._pending_inputs.pop(0)
            self._loop = compile_fused_loop(kinds, start, options)(self, batches)
            yield self._loop

    @cached_property
    def _partition_result(self) -> Any:
        """The return value of the partition function, which the first access calls."""
        operator = self.operators[-1]
        try:
            if operator.kind == OperatorKind.INDEXED_PARTITION:
                return operator.function(self.partitions[-1], self._get_partition_input())
            return operator.function(self._get_partition_input())
        except BaseException as error:
            raised_error = self._defer_partition_failure(error)
        raise raised_error

    def _get_partition_input(self) -> Iterable[Any]:
        """Return the argument of the partition function.

        As on Spark, it is the same collection that the previous partition function returned, or a
        `range` if the input is one. Otherwise it is an iterator.
        """
        records = flatten_batches(self._iter_loops(self._kinds[:-1]))
        if len(self.operators) > 1 or self.operators[0].is_builtin:
            return records
        if self._previous_segment is None:
            input_range = self.chain.reader.input_range
            return records if input_range is None else _CountedRange(input_range, records)
        if self._previous_segment._kinds[-1] in OperatorKind.PER_PARTITION_KINDS:
            previous_result = self._previous_segment._partition_result
            if isinstance(previous_result, Collection):
                self.counts[0] = len(previous_result)
                return previous_result
        return records

    def _iter_result_batches(self) -> RecordIterators:
        result = self._partition_result
        yield iter(result) if type(result) is list else self._iter_results()

    def _iter_results(self) -> Iterator[object]:
        try:
            yield from self._partition_result
            return
        except GeneratorExit:
            raise
        except BaseException as error:
            raised_error = self._defer_partition_failure(error)
        raise raised_error

    def _defer_partition_failure(self, error: BaseException) -> BaseException:
        """Make a partition function's `error` pending, and return the exception to raise."""
        recorder, index = self.chain.recorder, len(self.operators) - 1
        if recorder.should_propagate_error(error):
            return error
        self.close_loop()
        position = self.get_input_count(index) - 1
        if not isinstance(error, CombinerError):
            return self._get_collector(index).defer_failure(
                error, self.last_record, position, self.counts[0] - 1
            )
        combiner_operator = error.operator._replace(id=self.operators[-1].id)
        collector = FailureCollector.create_standalone(
            combiner_operator, self.partitions[-1], recorder
        )
        return collector.defer_failure(error.error, error.operands, position, position)

    def get_replacement(self, index: int, record: object, read_count: int) -> object:
        """Return the debugger's replacement for `record`, or `MISSING`. The loop calls this."""
        self._replacement = self._get_collector(index).get_replacement(record, read_count - 1)
        return MISSING if self._replacement is SKIP else self._replacement

    def handle_failure(
        self,
        index: int,
        error: BaseException,
        record: object,
        read_count: int,
        counter_value: int,
        pending_inputs: tuple[tuple[int, Iterator[object]], ...],
    ) -> None:
        """Handle an `error` of operator `index` for the loop. Raise unless it may continue."""
        collector = self._collectors.get(index) or self._get_collector(index)
        position = self._get_record_position(index, counter_value)
        if self._replacement is SKIP:
            error, self._replacement = create_debugger_skip(), MISSING
        if collector.try_record_failure(error, record, position, read_count - 1):
            self.value_counter.count_loss(index)
            return
        if not self.chain.recorder.should_propagate_error(error):
            self._pending_inputs[:0] = [(start, [records]) for start, records in pending_inputs]
            if pending_inputs[-1][0] == 0:
                remaining_batches = itertools.chain([pending_inputs[-1][1]], self._input_batches)
                self._pending_inputs[len(pending_inputs) - 1] = (0, remaining_batches)
            kind = collector.operator.kind
            should_search = kind in OperatorKind.PER_RECORD_KINDS and kind != OperatorKind.FOREACH
            search = partial(self._search_failures, index) if should_search else None
            error = collector.defer_failure(error, record, position, read_count - 1, search)
        raise error

    def _get_record_position(self, index: int, counter_value: int) -> int:
        """Return the current record's position in the input of operator `index`."""
        counter_index = self._counter_indexes[index]
        failure_count = self.count_failures(counter_index, index) if counter_index < index else 0
        return counter_value - 1 - failure_count

    def record_watchpoint_match(
        self, index: int, record: object, read_count: int, counter_value: int
    ) -> None:
        """Count a match of watchpoint `index`, and record it if it is within the limit."""
        self.match_counts[index] += 1
        if self.match_counts[index] <= self.operators[index].parameter:
            self.record_breakpoint_hit(index, record, read_count, counter_value, BreakpointHit())

    def record_breakpoint_hit(
        self, index: int, record: object, read_count: int, counter_value: int, hit: BreakpointHit
    ) -> None:
        self._get_collector(index).record_breakpoint_hit(
            hit, record, self._get_record_position(index, counter_value), read_count - 1
        )

    def _search_failures(self, index: int, limit: int | None) -> bool:
        """Run the remaining input through operator `index`, only to find more failures.

        Stop after `limit` outputs or at the deadline, unless `limit` is `None`. Return whether the
        input was exhausted.
        """
        records = flatten_batches(self._iter_loops(self._kinds[: index + 1]))
        deadline = self.chain.recorder.search_deadline
        for _ in itertools.islice(records, limit):
            if limit is not None and time.monotonic() > deadline:
                return False
        return next(records, MISSING) is MISSING

    def close_loop(self) -> None:
        """Close the running loop, which makes it store its counters in `counts`."""
        # The generator is executing only if a user thread is reading from it.
        if self._loop is not None and not self._loop.gi_running:  # type: ignore[attr-defined]
            self._loop.close()

    def is_at_key_boundary(self) -> bool:
        return self.start_index == 0 and self.chain.reader.is_at_key_boundary()

    def count_failures(self, start: int, end: int = sys.maxsize) -> int:
        """Return the number of failures of the operators with indexes in `range(start, end)`."""
        return sum(
            [
                collector.failure_count
                for index, collector in self._collectors.items()
                if start <= index < end
            ]
        )

    def get_input_count(self, index: int, counts: Sequence[int] = ()) -> int:
        counter_index = self._counter_indexes[index]
        failure_count = self.count_failures(counter_index, index) if self._collectors else 0
        return (counts or self.counts)[counter_index] - failure_count

    def _get_collector(self, index: int) -> FailureCollector:
        if index not in self._collectors:
            self._collectors[index] = FailureCollector(
                self.operators[index],
                self.partitions[index],
                ChainedOperatorContext(self, index),
                self.chain.recorder,
            )
        return self._collectors[index]


class _CountedRange(Sequence[int]):
    """A `range` whose first iteration uses `counting_iterator`, so that its records are counted."""

    def __init__(self, input_range: range, counting_iterator: Iterator[int]) -> None:
        self._range = input_range
        self._counting_iterators = [counting_iterator]

    def __len__(self) -> int:
        return len(self._range)

    def __getitem__(self, index: Any) -> Any:
        return self._range[index]

    def __iter__(self) -> Iterator[int]:
        return self._counting_iterators.pop() if self._counting_iterators else iter(self._range)


class ChainedOperatorContext:
    """The `OperatorContext` of operator `index` of `segment`."""

    def __init__(self, segment: FusedSegment, index: int) -> None:
        self._segment = segment
        self._chain = segment.chain
        self.operator_index = segment.start_index + index
        self._is_first_segment = segment.start_index == 0
        self._has_unmodified_input = self._is_first_segment and all(
            operator.kind in (OperatorKind.FILTER, *OperatorKind.WATCHPOINT_KINDS)
            for operator in segment.operators[:index]
        )

    def get_original_record(self, input_index: int) -> object:
        if not self._has_unmodified_input:
            return MISSING
        return self._chain.reader.get_original_record(input_index)

    def locate_input(self, input_index: int) -> tuple[PartitionKey, int]:
        if self._is_first_segment and input_index >= 0:
            return self._chain.reader.locate_input(input_index)
        return PartitionKey(self._segment.operators[0].id, self._segment.partitions[0]), 0

    def get_window(self, input_index: int, size: int) -> RecordWindow:
        reader = self._chain.reader
        if self._is_first_segment:
            return reader.get_window(input_index, size)
        return RecordWindow(reader.get_window(reader.last_input_index, size).records, None)

    def get_saved_operators(self) -> tuple[SavedOperator, ...]:
        return self._chain.saved_operators
