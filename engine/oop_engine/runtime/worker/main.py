"""The main loop of a worker process."""

import faulthandler
import gc
import io
import itertools
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from oop_engine.capture.breakpoint_hook import install_breakpoint_hook
from oop_engine.capture.error_handler import thread_state
from oop_engine.capture.task_messages import TaskMetrics
from oop_engine.channel import Channel
from oop_engine.errors import OopError
from oop_engine.import_hooks import ImportContextHook, PostImportHook
from oop_engine.monkeypatch import PatchStack
from oop_engine.runtime.pyspark_adapter import patch_pyspark_classes
from oop_engine.runtime.storage.blocks import BlockSerializer
from oop_engine.runtime.storage.broadcast_cache import evict_stale_broadcasts
from oop_engine.runtime.task.task_runner import (
    InterruptLocation,
    RestartRequest,
    StageDescription,
    TaskDescription,
    TaskResult,
    WorkerProxyReply,
    run_task,
)
from oop_engine.runtime.worker import environment
from oop_engine.runtime.worker.coverage_forwarder import CoverageCollector
from oop_engine.runtime.worker.environment import DriverEnvironment
from oop_engine.runtime.worker.log_forwarder import install_log_forwarding, reset_warning_filters
from oop_engine.runtime.worker.standard_streams import STREAM_NAMES, CapturedStream

_SERIALIZER = BlockSerializer(in_worker=True)
_GC_INTERVAL_TASKS = 1000
"""Tasks between full collections, which are otherwise rare with the thresholds set in `main`."""


class _WorkerServer:
    """Receives requests from the driver and executes them one at a time."""

    def __init__(self, channel: Channel, streams: list[CapturedStream]) -> None:
        self._streams = streams
        self._channel = channel
        self._send_lock = threading.RLock()
        self._environment: DriverEnvironment | None = None
        self._stage: StageDescription | None = None
        self._coverage_collector: CoverageCollector | None = None
        self._is_in_task = False
        self._has_pending_interrupt = False

    def handle_interrupt(self, signal_number: int, frame: object) -> None:
        """Interrupt the running task, deferring the interrupt while a message is in transfer."""
        if self._channel.has_partial_message:
            self._has_pending_interrupt = True
        elif self._is_in_task:
            self._is_in_task = False
            raise KeyboardInterrupt

    def send_message(self, message: object) -> None:
        with self._send_lock:
            self._channel.send_message(message)
        if self._has_pending_interrupt and threading.current_thread() is threading.main_thread():
            self._has_pending_interrupt = False
            self.handle_interrupt(signal.SIGINT, None)

    @contextmanager
    def restart_on_import_error(self) -> Iterator[None]:
        """Request a new worker process and exit if re-importing a module raises.

        Some modules can be executed only once per process, so the error may not be a user error.
        """
        try:
            yield
        except Exception, SystemExit:
            _flush_open_files()
            self.send_message(RestartRequest())
            os._exit(1)

    def serve_forever(self) -> None:
        for request_count in itertools.count(1):
            new_environment, stage, task = self._channel.receive_message()
            self._has_pending_interrupt = False
            if not isinstance(task, TaskDescription):
                self.send_message(WorkerProxyReply(task.execute_operation()))
                continue
            try:
                self._prepare_task(new_environment, stage)
                result = self._run_task(task)
            except KeyboardInterrupt:
                location = InterruptLocation(None, 0, None, None)
                result = TaskResult(TaskMetrics({}), interrupt_location=location)
            except (OSError, OopError) as error:
                message = f"a worker cannot start the task: {error}"
                result = TaskResult(TaskMetrics({}), error=OopError(message))
            for stream in self._streams:
                if write_error := stream.finish_task():
                    result = TaskResult(result.metrics, error=write_error)
            self.send_message(result)
            if request_count % _GC_INTERVAL_TASKS == 0:
                gc.collect()

    def _prepare_task(
        self, new_environment: DriverEnvironment | None, stage: StageDescription | None
    ) -> None:
        if new_environment is not None:
            old_environment, self._environment = self._environment, new_environment
            environment.apply_environment(new_environment, old_environment)
            options = new_environment.coverage_options
            if options != (self._coverage_collector and self._coverage_collector.options):
                self._coverage_collector = CoverageCollector(options) if options else None
        if stage is not None:
            self._stage = stage
            evict_stale_broadcasts()

    def _run_task(self, task: TaskDescription) -> TaskResult:
        assert self._stage is not None and self._environment is not None
        os.chdir(self._environment.working_directory)
        reset_warning_filters()
        if self._coverage_collector:
            self._coverage_collector.start_measurement()
        try:
            self._is_in_task = True
            return run_task(self._stage, task, _SERIALIZER, self.send_message)
        finally:
            self._is_in_task = False
            if sys.platform == "win32":  # Windows cannot remove a process's working directory.
                os.chdir(sys.prefix)
            if self._coverage_collector:
                self.send_message(self._coverage_collector.stop_measurement())


def _flush_open_files() -> None:
    """Flush the files that user code has left open, in case the interpreter is not finalized."""
    for obj in gc.get_objects():
        if issubclass(type(obj), io.IOBase):
            with suppress(Exception):
                if obj.writable():
                    obj.flush()


def main(interrupt_signal: int, socket_descriptor: int, output_prefix: str) -> None:
    if sys.platform == "win32":
        connection = socket.fromshare(sys.stdin.buffer.read())
    else:
        connection = socket.socket(fileno=socket_descriptor)
    connection.set_inheritable(False)
    connection.settimeout(None)
    del sys.argv[1:]
    streams = [CapturedStream(name, f"{output_prefix}.{name}") for name in STREAM_NAMES]
    server = _WorkerServer(Channel(connection), streams)
    signal.signal(interrupt_signal, server.handle_interrupt)
    faulthandler.enable(all_threads=False)
    install_breakpoint_hook(is_worker=True)
    type(thread_state).is_in_operator = True  # Also applies to threads that user code starts.
    environment.track_environ_access()
    patches = PatchStack()
    install_log_forwarding(server.send_message, patches)
    if sys.platform != "win32":
        # A forked child's messages would interleave with this process's, so it logs to stderr.
        os.register_at_fork(after_in_child=patches.close)
        os.register_at_fork(after_in_child=connection.close)
    PostImportHook("pyspark", patch_pyspark_classes).install_hook()
    ImportContextHook(environment.unloaded_modules, server.restart_on_import_error).install_hook()
    # Tasks allocate millions of acyclic tuples, which the default thresholds would scan constantly.
    gc.freeze()
    gc.set_threshold(20_000, 100, 100)
    with suppress(EOFError, ConnectionError):
        server.serve_forever()
    patches.close()
    _flush_open_files()  # The driver kills a worker whose threads prevent its exit.
    connection.detach()  # The driver detects the end of this process as EOF.
