"""The driver's TCP server, which receives failures and metrics from executors."""

import pickle
import socket
import socketserver
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from typing import Protocol

from oop_engine.capture.task_messages import FailureBatch, TaskMetrics
from oop_engine.executor.rpc_messages import DriverAddress, RegisterTask
from oop_engine.executor.tls_channel import TlsChannel
from oop_engine.shared_key import SharedKey


class TaskConnection(Protocol):
    """The driver's end of one task's connection."""

    receive_message: Callable[[FailureBatch | TaskMetrics], None]
    mark_closed: Callable[[], None]


class TaskRegistrationListener(Protocol):
    """A running action, which accepts the registrations of its tasks."""

    def register_task(
        self, registration: RegisterTask, channel: TlsChannel
    ) -> TaskConnection | None:
        """Send a `RegisterTaskResponse` on `channel`, or return None if the action has ended."""


listeners: dict[int, TaskRegistrationListener] = {}
"""The running actions by id. An action may start before its session has an endpoint."""


def _get_listener(registration: RegisterTask) -> TaskRegistrationListener | None:
    """Return the listener of the task's action; on Sail, of its sender or else the newest one."""
    running = listeners.copy()
    if registration.action_id is not None:
        return running.get(registration.action_id)
    return running.get(registration.sender_action_id) or running.get(max(running, default=0))


class DriverEndpoint(socketserver.ThreadingTCPServer):
    """Authenticates each task and routes it to the listener of its action."""

    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, bind_address: str, host: str) -> None:
        self.address_family = socket.getaddrinfo(bind_address, 0)[0][0]
        super().__init__((bind_address, 0), _TaskRequestHandler)
        can_decrypt = find_spec("cryptography") is not None
        self.address = DriverAddress(host, self.server_address[1], SharedKey(), can_decrypt)
        threading.Thread(target=self.serve_forever, args=[60], name="oop", daemon=True).start()


@cache
def get_or_start_endpoint(bind_address: str, host: str) -> DriverEndpoint:
    """Return the endpoint that listens on `bind_address` and that executors reach at `host`.

    It runs until the process exits, because Spark retains functions that contain its address.
    """
    return DriverEndpoint(bind_address, host)


class _TaskRequestHandler(socketserver.BaseRequestHandler):
    server: DriverEndpoint

    def handle(self) -> None:
        with suppress(OSError, EOFError):
            channel = TlsChannel.accept_task(self.request, self.server.address.shared_key)
            with channel.socket:
                self._serve_task(channel)

    def _serve_task(self, channel: TlsChannel) -> None:
        registration = channel.receive_message()
        listener = _get_listener(registration)
        connection = listener.register_task(registration, channel) if listener else None
        if connection is None:
            channel.send_message(pickle.dumps(None))
            return
        try:
            while True:
                connection.receive_message(channel.receive_message())
        finally:
            connection.mark_closed()
