"""A task's connection to the driver, for one pass over one partition.

After the TLS handshake, the executor sends a `RegisterTask` and receives a `RegisterTaskResponse`.
It then sends `FailureBatch` and `TaskMetrics` messages. The connection closes when the pass ends,
or when the driver requests the final metrics at the end of the action.
"""

import pickle
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import ModuleType

from oop_engine.capture.breakpoint_hook import install_breakpoint_hook
from oop_engine.capture.error_handler import get_spark_task_context
from oop_engine.capture.task_messages import (
    BREAKPOINT_HIT,
    FAILED,
    CaptureConfig,
    FailureBatch,
    TaskMetrics,
)
from oop_engine.executor.error_payload import UnsentFailures, encode_payload
from oop_engine.executor.rpc_messages import (
    ACTION_TAG_PATTERN,
    ACTION_TAG_PROPERTY,
    DriverAddress,
    RegisterTask,
    RegisterTaskResponse,
    UdfKey,
)
from oop_engine.executor.tls_channel import TlsChannel
from oop_engine.monkeypatch import PatchStack
from oop_engine.values import serializer

_connection_errors: dict[DriverAddress, Exception] = {}


class OopTaskFailed(Exception):
    """Raised to Spark instead of the user's error, whose message may contain secrets."""


@cache
def _extend_cloudpickle(library: ModuleType) -> None:
    """Extend `library`, since pickling a result may require the extended pickler."""
    serializer.extend_library(library, PatchStack())


class DriverClient:
    """Sends one task's failures and metrics. `channel` is None if the driver is unreachable."""

    def __init__(
        self,
        address: DriverAddress,
        registration: RegisterTask,
        response: RegisterTaskResponse,
        channel: TlsChannel | None,
    ):
        self.registration = registration
        self.response = response
        self.is_closed = False
        self.get_final_metrics: Callable[[], TaskMetrics | None] = lambda: None
        self._address = address
        self._channel = channel
        self._unsent_batches: list[FailureBatch] = []
        self._lock = threading.RLock()
        if channel is not None:
            threading.Thread(target=self._wait_for_disconnect, args=[channel], daemon=True).start()

    @classmethod
    def open_connection(
        cls, address: DriverAddress, operator_key: int | UdfKey, split_index: int | None = None
    ) -> DriverClient | None:
        """Register this task with the driver at `address`; return None if no action listens."""
        partition, is_relaxed = split_index or 0, False
        registration = RegisterTask(None, operator_key, partition, 0, 0, address.sender_action_id)
        if task_context := get_spark_task_context():
            property_names = ACTION_TAG_PROPERTY, "spark.job.tags"
            property_values = [task_context.getLocalProperty(name) for name in property_names]
            tag_match = ACTION_TAG_PATTERN.search(str(property_values))
            if tag_match is None:
                return None
            partition = task_context.partitionId() if split_index is None else split_index
            stage_id, attempt_id = task_context.stageId(), task_context.taskAttemptId()
            registration = RegisterTask(
                int(tag_match[1]), operator_key, partition, stage_id, attempt_id
            )
            is_relaxed = bool(tag_match[2])
        install_breakpoint_hook(is_worker=task_context is not None)
        if pyspark_cloudpickle := sys.modules.get("pyspark.cloudpickle.cloudpickle"):
            serializer.register_dynamic_classes(pyspark_cloudpickle)
            if task_context is not None:
                _extend_cloudpickle(pyspark_cloudpickle)
        # After one timeout, later tasks of this process do not try to connect.
        if not isinstance(_connection_errors.get(address), TimeoutError):
            try:
                return cls._register_task(address, registration)
            except (OSError, EOFError) as error:
                _connection_errors[address] = error.with_traceback(None)
        if is_relaxed:
            raise _create_unreachable_error(address)
        response = RegisterTaskResponse(CaptureConfig(should_search=False))
        return cls(address, registration, response, None)

    @classmethod
    def _register_task(
        cls, address: DriverAddress, registration: RegisterTask
    ) -> DriverClient | None:
        channel = TlsChannel.connect_to_driver(address.host, address.port, address.shared_key)
        try:
            channel.send_message(registration)
            response: RegisterTaskResponse | None = pickle.loads(channel.receive_message())
            channel.socket.settimeout(None)
            if response is not None and response.should_stop:
                raise OopTaskFailed(
                    "task stopped: the action has already violated its ignore policy"
                )
        except BaseException:
            channel.socket.close()
            raise
        if response is None:
            channel.socket.close()
        return response and cls(address, registration, response, channel)

    def send_failures(self, batch: FailureBatch) -> None:
        """Send `batch`. Raise `OopTaskFailed` rather than ignore a record without reporting it."""
        if self._channel is None and batch.group_key.outcome in (FAILED, BREAKPOINT_HIT):
            self._unsent_batches.append(batch)
        elif self._channel is None:
            raise _create_unreachable_error(self._address)
        elif not self._try_send_message(batch):
            raise OopTaskFailed("cannot report a failure: the driver connection is closed")

    def send_metrics(self, metrics: TaskMetrics) -> None:
        self._try_send_message(metrics)

    def _try_send_message(self, message: FailureBatch | TaskMetrics) -> bool:
        with self._lock, suppress(OSError):
            if self._channel is not None and not self.is_closed:
                self._channel.send_message(message)
                return True
        return False

    def close_and_build_error(self) -> OopTaskFailed:
        """Close the connection and return the task's error, with unsent failures as its payload."""
        self.close()
        message = "a Python function failed, and pytest-oop has the report"
        if self._unsent_batches:
            payload = UnsentFailures(self.registration, self._unsent_batches)
            message += " " + encode_payload(self._address, payload)
        return OopTaskFailed(message)

    def close(self) -> None:
        with self._lock:
            if not self.is_closed and (metrics := self.get_final_metrics()):
                self.send_metrics(metrics)
            self.is_closed = True
            if self._channel is not None:
                self._channel.disconnect()

    def _wait_for_disconnect(self, channel: TlsChannel) -> None:
        with channel.socket:
            channel.wait_for_final_report_request()
            self.close()


def _create_unreachable_error(address: DriverAddress) -> OopTaskFailed:
    message = (
        "records cannot be ignored or skipped, because they could not be counted: executors cannot "
        f"reach the driver at {address.host}:{address.port} ({_connection_errors[address]!r})"
    )
    return OopTaskFailed(encode_payload(address, message))
