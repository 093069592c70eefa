"""Accepts the connections of the tasks of one action. It opens no port by itself."""

import sys
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

from oop_engine.capture.operators import allocate_step_id
from oop_engine.capture.task_messages import FailureBatch, TaskMetrics
from oop_engine.executor.rpc_messages import RegisterTask, RegisterTaskResponse, format_action_tag
from oop_engine.executor.tls_channel import TlsChannel
from pytest_oop.spark.internals.sessions import SparkOwner
from pytest_oop.spark.session import driver_endpoint
from pytest_oop.spark.session.session_state import apply_job_tag

FINAL_REPORT_TIMEOUT_SECONDS = 20.0
"""How long executors may take to finish reporting after Spark has ended the job."""

type MessageHandler = Callable[[FailureBatch | TaskMetrics], None]
type TaskAcceptor = Callable[[RegisterTask], tuple[RegisterTaskResponse, MessageHandler]]


class _Connection:
    def __init__(self, channel: TlsChannel, receive_message: MessageHandler) -> None:
        self.channel = channel
        self.receive_message = receive_message
        self.closed_event = threading.Event()
        self.mark_closed: Callable[[], None] = self.closed_event.set


class TaskListener:
    """Passes each task to `accept_task` from creation until `close`, one call at a time."""

    def __init__(self, owner: SparkOwner, is_relaxed: bool, accept_task: TaskAcceptor) -> None:
        self._owner = owner
        self._accept_task = accept_task
        self._action_id = allocate_step_id()
        self.tag = format_action_tag(self._action_id, is_relaxed)
        self._connections: list[_Connection] = []
        self._lock = threading.RLock()
        driver_endpoint.listeners[self._action_id] = self

    def tag_jobs(self) -> AbstractContextManager[None]:
        """Direct to this listener the tasks of the jobs that this thread starts in the block."""
        return apply_job_tag(self._owner, self.tag)

    def register_task(self, registration: RegisterTask, channel: TlsChannel) -> _Connection | None:
        with self._lock:
            if self._action_id not in driver_endpoint.listeners:
                return None
            response, handle_message = self._accept_task(registration)

            def receive_message(message: FailureBatch | TaskMetrics) -> None:
                with self._lock:
                    handle_message(message)

            self._connections.append(_Connection(channel, receive_message))
            with suppress(OSError):
                channel.send_message(sys.modules["pyspark.cloudpickle"].dumps(response))
            return self._connections[-1]

    def close(self) -> bool:
        """Wait for the final report of every task, and return whether all of them arrived."""
        with self._lock:
            del driver_endpoint.listeners[self._action_id]
        for connection in self._connections:
            if not connection.closed_event.is_set():
                connection.channel.request_final_report()
        deadline = time.monotonic() + FINAL_REPORT_TIMEOUT_SECONDS
        return all(
            connection.closed_event.wait(deadline - time.monotonic())
            for connection in self._connections
        )
