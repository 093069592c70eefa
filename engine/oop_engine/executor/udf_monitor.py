"""Counts the calls of one UDF in one task, and reports their failures to the driver."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, NoReturn

from oop_engine.capture.error_handler import (
    UNCOUNTED_SKIP_MESSAGE,
    SkipSignal,
    get_spark_task_context,
    thread_state,
)
from oop_engine.capture.failure_collector import (
    BreakpointHit,
    FailureCollector,
    StandaloneOperatorContext,
)
from oop_engine.capture.input_reader import PartitionKey, RecordWindow
from oop_engine.capture.operators import Operator, OperatorKind
from oop_engine.capture.task_messages import TaskMetrics
from oop_engine.capture.task_recorder import TaskRecorder
from oop_engine.errors import LimitExceeded, OopError
from oop_engine.executor.driver_client import DriverClient
from oop_engine.executor.rpc_messages import DriverAddress, UdfKey
from oop_engine.values.arguments import Arguments

_IDLE_REPORT_INTERVAL = 1 << 29
"""The report interval in rows when no report is needed. Integers below 2**30 compare faster."""


class RowFailure(NamedTuple):
    """An error, and the record on which the UDF raised it."""

    error: BaseException
    record: object
    position: int
    """The value of `UdfMonitor.row_count` before the record was counted."""
    get_window: Callable[[], RecordWindow]


class UdfMonitor:
    """The state of one UDF in one task. Spark and Sail may call the UDF on several threads.

    A wrapper calls `count_rows` for each call, or inlines it.
    """

    def __init__(
        self, address: DriverAddress, udf_key: UdfKey, function: Callable[..., object]
    ) -> None:
        self.row_count = 0
        self.report_threshold = 0
        self.client: DriverClient | None = None
        self._address = address
        self._udf_key = udf_key
        self._function = function
        self._collector: FailureCollector | None = None
        self._breakpoint_collector: FailureCollector | None = None
        self._row_offset = 0
        """The rows of earlier actions: Sail shares one copy of a function among its threads."""
        self._next_row_offset = 0
        self._metrics_threshold = 0
        self._lock = threading.RLock()

    def count_rows(self, row_count: int) -> int:
        """Count `row_count` rows for the calling thread, and return the position of the first."""
        thread_state.is_in_operator = True
        with self._lock:
            self.row_count += row_count
            if self.row_count >= self.report_threshold:
                self.report_progress()
            return self.row_count - row_count

    def report_progress(self) -> None:
        """Connect if needed, and send the row count periodically, since a worker may be killed."""
        with self._lock:
            if self.client is None or self.client.is_closed:
                self._open_connection()
            if self.client is None:
                self.report_threshold = self.row_count + _IDLE_REPORT_INTERVAL
                self._next_row_offset = self.report_threshold
                return
            if self.row_count >= self._metrics_threshold:
                self.client.send_metrics(self._build_metrics())
                ignored_errors = self.client.response.config.policy.errors
                interval = 1 + self.row_count // 32 if ignored_errors else _IDLE_REPORT_INTERVAL
                self._metrics_threshold = self.row_count + interval
            self.report_threshold = self._metrics_threshold if get_spark_task_context() else 0

    def _open_connection(self) -> None:
        self.client = DriverClient.open_connection(self._address, self._udf_key)
        self._collector = self._breakpoint_collector = None
        self._row_offset, self._metrics_threshold = self._next_row_offset, 0
        if self.client is not None:
            self.client.get_final_metrics = self._build_final_metrics
            if edits := self.client.response.config.edits:
                from oop_engine.hot_reload import code_patcher

                code_patcher.apply_edits(edits)

    def _build_metrics(self) -> TaskMetrics:
        assert self.client is not None
        partition_key = PartitionKey(
            self.client.response.operator_id, self.client.registration.partition
        )
        return TaskMetrics({partition_key: self.row_count - self._row_offset})

    def _build_final_metrics(self) -> TaskMetrics:
        self._next_row_offset = self.row_count
        return self._build_metrics()

    def _get_action_position(self, position: int) -> int:
        """Return `position` relative to the first row of the current action."""
        return max(position - self._row_offset, 0)

    def close(self) -> None:
        if self.client is not None:
            self.client.close()

    def bind_arguments(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Arguments:
        return Arguments.from_call(self._function, args, kwargs)

    def get_row_collector(
        self, error: BaseException, replay_function: Callable[..., object]
    ) -> FailureCollector:
        """Return the collector that applies the policy, or raise `error` if it is not captured.

        `replay_function` is the callable that a replay applies to one record.
        """
        with self._lock:
            self._raise_if_uncaptured(error)
            if self._collector is None:
                self._collector = self._create_collector(OperatorKind.CALL, replay_function)
            return self._collector

    def _raise_if_uncaptured(self, error: BaseException) -> None:
        if self.client is None or isinstance(error, OopError | KeyboardInterrupt | GeneratorExit):
            raise OopError(UNCOUNTED_SKIP_MESSAGE) if isinstance(error, SkipSignal) else error

    def get_replacement(self, collector: FailureCollector, record: object, position: int) -> object:
        return collector.get_replacement(record, self._get_action_position(position))

    def record_breakpoint_hit(
        self, breakpoint_hit: BreakpointHit, frame_locals: Mapping[str, Any]
    ) -> None:
        """Report `breakpoint_hit`, with the `args`, `kwargs` and `position` in `frame_locals`."""
        with self._lock:
            if self.client is None:
                return
            record = self.bind_arguments(frame_locals["args"], frame_locals.get("kwargs", {}))
            self._breakpoint_collector = self._breakpoint_collector or self._create_collector(
                OperatorKind.GROUP_CALL, self._function
            )
            position = self._get_action_position(frame_locals.get("position", self.row_count - 1))
            self._breakpoint_collector.record_breakpoint_hit(
                breakpoint_hit, record, position, position
            )

    def _create_collector(self, kind: str, function: Callable[..., object]) -> FailureCollector:
        assert self.client is not None
        response = self.client.response
        location = self._udf_key.location or response.call_site
        operator = Operator(kind, self._udf_key.name, function, response.operator_id, location)
        recorder = TaskRecorder(response.config._replace(batch_size=1), self.client.send_failures)
        partition = self.client.registration.partition
        collector = FailureCollector.create_standalone(operator, partition, recorder)
        collector.is_concurrent = True
        return collector

    def collect_failure(self, collector: FailureCollector, row_failure: RowFailure) -> bool:
        """Return whether the task may continue after `row_failure`; fail it past a limit."""
        error, record, position, get_window = row_failure
        with self._lock:
            assert self.client is not None
            position = self._get_action_position(position)
            _set_window_provider(collector, get_window)
            with suppress(LimitExceeded):
                return collector.try_record_failure(error, record, position, position)
            raise self.client.close_and_build_error() from None

    def fail_task(
        self, collector: FailureCollector, first_failure: RowFailure, *later_failures: RowFailure
    ) -> NoReturn:
        """Report `first_failure`, with `later_failures` as search results, and fail the task."""
        error, record, position, get_window = first_failure
        with self._lock:
            assert self.client is not None
            position = self._get_action_position(position)
            _set_window_provider(collector, get_window)
            search_failures = partial(self._collect_failures, collector, later_failures)
            collector.recorder.finish_task(
                collector.defer_failure(error, record, position, position, search_failures)
            )
            raise self.client.close_and_build_error() from None

    def _collect_failures(
        self, collector: FailureCollector, row_failures: Sequence[RowFailure], limit: int | None
    ) -> bool:
        for row_failure in row_failures:
            self.collect_failure(collector, row_failure)
        return False

    def fail_batch(
        self,
        error: BaseException,
        replay_function: Callable[..., object],
        record: object,
        position: int,
    ) -> NoReturn:
        """Fail the task for a call on many rows, where no single row causes `error`."""
        with self._lock:
            self._raise_if_uncaptured(error)
            collector = self._create_collector(OperatorKind.GROUP_CALL, replay_function)
            row_failure = RowFailure(error, record, position, lambda: RecordWindow([record], 0))
            self.fail_task(collector, row_failure)


def _set_window_provider(
    collector: FailureCollector, get_window: Callable[[], RecordWindow]
) -> None:
    assert isinstance(collector.context, StandaloneOperatorContext)
    collector.context.window_provider = get_window
