"""Records a task's first failure, searches for more, and sends them to the driver."""

import math
import sys
import time
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from oop_engine.capture import comprehension_variables
from oop_engine.capture.error_handler import thread_state
from oop_engine.capture.input_reader import PartitionKey
from oop_engine.capture.snapshot import SnapshotBuilder
from oop_engine.capture.task_messages import (
    MAX_FAILURES_PER_TASK,
    CaptureConfig,
    FailureBatch,
    GroupKey,
    TaskMetrics,
    merge_input_counts,
)
from oop_engine.errors import LimitExceeded, OopError
from oop_engine.values.arguments import MISSING, MissingValue

if TYPE_CHECKING:
    from oop_engine.capture.failure_collector import FailureBuffer, FailureCollector
    from oop_engine.capture.operator_chain import OperatorChain

SEARCH_TIMEOUT_SECONDS = 2.0
"""The search timeout in an action that stops early, such as `take`."""


class TaskKilled(BaseException):
    """Unwinds a task that has been cancelled."""


class _SearchLimitReached(TaskKilled):
    """Ends the search for more failures, at the failure limit or the deadline."""


class PendingFailure(NamedTuple):
    """A raised failure that downstream operators may still catch."""

    raised_error: BaseException
    collector: FailureCollector
    record_failure: Callable[[], None]
    search_failures: Callable[[int | None], bool] | None


class TaskRecorder:
    """Collects the failures of one task."""

    def __init__(self, config: CaptureConfig, send_batch: Callable[[FailureBatch], object]) -> None:
        self.config = config
        self.send_batch = send_batch
        self.chains: list[OperatorChain] = []
        self.buffers: dict[tuple[GroupKey, int], FailureBuffer] = {}
        self.pending_failure: PendingFailure | None = None
        self.is_searching = False
        self.snapshot_builder = SnapshotBuilder()
        self.search_deadline = math.inf
        self.recorded_count = 0
        self.next_check_count = self._compute_next_flush_count()
        self.metrics = TaskMetrics({})
        self.on_loop_start: Callable[[Any, Any], None] | None = None
        """Set by the inspector. Takes each loop's segment and a closure over its variables."""

    @classmethod
    def create_null_recorder(cls) -> TaskRecorder:
        """Return a recorder that discards failures, so that a rerun counts nothing twice."""
        return cls(CaptureConfig(), lambda batch: None)

    @cached_property
    def secrets(self) -> frozenset[str]:
        from oop_engine.redaction.secret_names import find_environment_secrets

        return frozenset(find_environment_secrets(self.config.redaction_rules))

    def run_task[T](self, task: Callable[[], T]) -> T | MissingValue:
        """Return `task()`, or `MISSING` if an operator failed or `max_count` was exceeded.

        `metrics` is set afterwards in either case.
        """
        was_in_operator, thread_state.is_in_operator = thread_state.is_in_operator, True
        try:
            try:
                result = task()
            except BaseException as caught_error:
                # Search outside this block, or the error becomes each new error's `__context__`.
                error = caught_error
            else:
                self.finish_task(None)
                return result
            if not self.finish_task(error):
                raise error
            return MISSING
        finally:
            thread_state.is_in_operator = was_in_operator

    def finish_task(self, error: BaseException | None) -> bool:
        """Record the task's metrics and send its buffered failures.

        Return True if `error` is an operator failure or `LimitExceeded`; otherwise the caller must
        re-raise it.
        """
        pending_failure = self.pending_failure
        if pending_failure is not None and pending_failure.raised_error is not error:
            pending_failure = None
        searched_operator_ids = frozenset[int]()
        try:
            if pending_failure is not None:
                searched_operator_ids = self._record_and_search(pending_failure)
        finally:
            input_counts: dict[PartitionKey, int] = {}
            for chain in self.chains:
                merge_input_counts(input_counts, chain.stop_and_count_inputs())
            self.metrics = TaskMetrics(
                input_counts,
                pending_failure is not None,
                searched_operator_ids,
                tuple(counts for chain in self.chains for counts in chain.iter_value_counts()),
            )
        self.flush_buffers()
        return pending_failure is not None or isinstance(error, LimitExceeded)

    def _record_and_search(self, first_failure: PendingFailure) -> frozenset[int]:
        """Record `first_failure`, and search the remaining input for more failures.

        Return the ids of the operators that received all of their input.
        """
        self.flush_buffers()
        self.is_searching, self.recorded_count = True, 0
        self.next_check_count = MAX_FAILURES_PER_TASK
        if self.config.search_limit is not None:
            self.next_check_count = 2
            self.search_deadline = time.monotonic() + SEARCH_TIMEOUT_SECONDS
        first_failure.record_failure()
        if first_failure.search_failures is None or not self.config.should_search:
            return frozenset()
        try:
            if not first_failure.search_failures(self.config.search_limit):
                return frozenset()
        except _SearchLimitReached, OopError:
            return frozenset()
        except BaseException as error:
            if self.pending_failure is None or self.pending_failure.raised_error is not error:
                raise
            self.next_check_count = sys.maxsize
            self.pending_failure.record_failure()
            return frozenset()
        context = first_failure.collector.context
        searched_operators = context.get_saved_operators()[: context.operator_index + 1]
        return frozenset(operator.id for operator in searched_operators)

    def should_propagate_error(self, error: BaseException) -> bool:
        """Return whether `error` is control flow, an `OopError` or an upstream failure."""
        return isinstance(error, OopError | GeneratorExit | KeyboardInterrupt | TaskKilled) or (
            self.pending_failure is not None and self.pending_failure.raised_error is error
        )

    def release_data(self) -> None:
        """Release the task's data now, without waiting for the cyclic garbage collector."""
        for chain in self.chains:
            chain.release_data()
        self.chains, self.buffers, self.pending_failure = [], {}, None
        comprehension_variables.clear_variables()

    def flush_buffers(self) -> None:
        for buffer in self.buffers.values():
            for batch in buffer.drain_batches():
                self.send_batch(batch)

    def check_limits(self) -> None:
        """Raise if the search or the policy has reached its limit, or else set the next check.

        Outside a search, this also sends the buffered failures.
        """
        if self.is_searching:
            has_max_failures = self.recorded_count >= MAX_FAILURES_PER_TASK
            if has_max_failures or time.monotonic() > self.search_deadline:
                raise _SearchLimitReached
            self.next_check_count += 1
            return
        self.flush_buffers()
        max_count = self.config.policy.max_count
        if max_count is not None and self.recorded_count > max_count:
            raise LimitExceeded(f"more than max_count={max_count} records were ignored")
        self.next_check_count = self._compute_next_flush_count()

    def _compute_next_flush_count(self) -> int:
        max_count = self.config.policy.max_count
        if max_count is None:
            return self.recorded_count + self.config.batch_size
        # Small early batches let the driver stop tasks whose combined count exceeds the limit.
        batch_size = min(self.recorded_count + 1, self.config.batch_size)
        return min(self.recorded_count + batch_size, max_count + 1)
