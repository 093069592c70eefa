"""Runs the tasks of one stage on the worker pool or inline, and interrupts them on request."""

import select
import sys
import time
from collections import deque
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple, Protocol

from oop_engine.capture.breakpoint_hook import use_breakpoint_hook
from oop_engine.capture.task_messages import FailureBatch
from oop_engine.runtime.pyspark_adapter import patch_pyspark_classes
from oop_engine.runtime.storage.blocks import BlockSerializer
from oop_engine.runtime.task.progress_events import TaskProgress
from oop_engine.runtime.task.task_runner import (
    RestartRequest,
    StageDescription,
    TaskDescription,
    TaskResult,
    run_task,
)
from oop_engine.runtime.worker.coverage_forwarder import merge_coverage
from oop_engine.runtime.worker.environment import DriverEnvironment
from oop_engine.runtime.worker.log_forwarder import ForwardedLogRecord, ForwardedWarning
from oop_engine.runtime.worker.worker_pool import WorkerPool
from oop_engine.runtime.worker.worker_process import FAULT_REPORT_HEADER, WorkerProcess

POLL_INTERVAL_SECONDS = 0.05
INTERRUPT_TIMEOUT_SECONDS = 0.5
"""The time that an interrupted worker has to respond before it is killed."""


class WorkerExit(NamedTuple):
    """The exit code and the last stderr output of a worker that exited unexpectedly."""

    exit_code: int
    stderr_tail: str


class TaskSetListener(Protocol):
    """Creates the tasks of a stage and receives their events."""

    def create_task(self, partition: int) -> TaskDescription: ...
    def handle_task_message(
        self, task: TaskDescription, message: FailureBatch | TaskProgress
    ) -> None: ...
    def handle_task_result(self, task: TaskDescription, result: TaskResult) -> bool:
        """Record the `result` of `task`, and return whether to rerun its partition."""

    def handle_worker_crash(self, task: TaskDescription, worker_exit: WorkerExit) -> bool:
        """Record that the worker of `task` crashed, and return whether to rerun its partition."""

    def should_stop(self) -> bool:
        """Return whether to stop the stage. This is polled even while no event occurs."""

    def handle_interrupt(
        self, interrupt: BaseException, unresponsive_tasks: list[TaskDescription]
    ) -> None: ...


def run_tasks_inline(
    stage: StageDescription,
    partitions: Iterable[int],
    listener: TaskSetListener,
    serializer: BlockSerializer,
) -> None:
    """Run a task for each of `partitions` sequentially, in this process."""
    patch_pyspark_classes()
    pending = deque(partitions)
    while pending and not listener.should_stop():
        task = listener.create_task(pending.popleft())
        with use_breakpoint_hook():
            result = run_task(stage, task, serializer, partial(listener.handle_task_message, task))
        if listener.handle_task_result(task, result):
            pending.appendleft(task.partition)
        if result.interrupt_location:
            interrupt = KeyboardInterrupt()
            listener.handle_interrupt(interrupt, [])
            raise interrupt


class TaskScheduler:
    """Assigns the tasks of one stage to workers.

    It runs in the thread that called the action, so a task's result needs no thread switch.
    """

    def __init__(
        self,
        pool: WorkerPool,
        slot_count: int,
        environment: DriverEnvironment,
        stage: StageDescription,
        listener: TaskSetListener,
    ) -> None:
        self._pool = pool
        self._slot_count = slot_count
        self._environment = environment
        self._stage = stage
        self._listener = listener
        self._pending_partitions: deque[int] = deque()
        self._running_tasks: dict[WorkerProcess, TaskDescription] = {}
        self._warnings: dict[ForwardedWarning, None] = {}

    def run_tasks(self, partitions: Iterable[int]) -> list[ForwardedWarning]:
        """Run a task for each of `partitions`, and return the warnings that the workers issued.

        The caller emits the warnings, since a filter may turn one into an exception.
        """
        self._pending_partitions.extend(partitions)
        try:
            while (
                self._pending_partitions or self._running_tasks
            ) and not self._listener.should_stop():
                self._launch_tasks()
                self._poll_workers(POLL_INTERVAL_SECONDS)
        except BaseException as interrupt:
            self._listener.handle_interrupt(interrupt, self._interrupt_tasks())
            raise
        self._interrupt_tasks()
        return list(self._warnings)

    def _launch_tasks(self) -> None:
        while self._pending_partitions and len(self._running_tasks) < self._slot_count:
            worker = self._pool.acquire_worker(
                self._slot_count, timeout=0 if self._running_tasks else POLL_INTERVAL_SECONDS
            )
            if worker is None:
                return
            task = self._running_tasks[worker] = self._listener.create_task(
                self._pending_partitions.popleft()
            )
            message = (
                None if worker.environment == self._environment else self._environment,
                None if worker.stage is self._stage else self._stage,
                task,
            )
            try:
                worker.channel.send_message(message)
            except OSError:  # The worker exited while idle, so this task is not the cause.
                self._handle_worker_exit(worker, should_count_attempt=worker.stage is None)
            worker.environment, worker.stage = self._environment, self._stage

    def _poll_workers(self, timeout: float) -> None:
        ready_workers = (
            _select_readable_workers(list(self._running_tasks), timeout)
            if self._running_tasks
            else []
        )
        for worker in ready_workers:
            self._receive_message(worker)
        if not ready_workers:
            for worker in list(self._running_tasks):
                if worker.process.poll() is None:
                    worker.forward_output(is_idle=False)
                elif not _select_readable_workers([worker], 0):
                    # No EOF arrives while a child of the exited worker keeps the socket open.
                    self._handle_worker_exit(worker)

    def _receive_message(self, worker: WorkerProcess) -> None:
        try:
            message = worker.channel.receive_message()
        except EOFError, ConnectionError:
            self._handle_worker_exit(worker)
            return
        if isinstance(message, TaskResult):
            worker.forward_output(is_idle=True)
            self._pool.release_worker(worker)
            task = self._running_tasks.pop(worker)
            if self._listener.handle_task_result(task, message):
                self._pending_partitions.appendleft(task.partition)
        elif isinstance(message, FailureBatch | TaskProgress):
            self._listener.handle_task_message(self._running_tasks[worker], message)
        elif isinstance(message, RestartRequest):
            self._handle_worker_exit(worker, should_count_attempt=False)
        elif isinstance(message, ForwardedLogRecord):
            message.emit_on_driver()
        elif isinstance(message, ForwardedWarning):
            self._warnings[message] = None
        else:
            merge_coverage(message)

    def _handle_worker_exit(self, worker: WorkerProcess, should_count_attempt: bool = True) -> None:
        sys.stdout.write(worker.read_new_output(0, is_idle=True))
        stderr_text = worker.read_new_output(1, is_idle=True)
        stderr_prefix, marker, fault_report = stderr_text.partition(FAULT_REPORT_HEADER)
        self._pool.discard_worker(worker)
        if marker:
            sys.stderr.write(stderr_prefix)
        task = self._running_tasks.pop(worker)
        worker_exit = WorkerExit(worker.process.returncode, marker + fault_report or stderr_prefix)
        if not should_count_attempt or self._listener.handle_worker_crash(task, worker_exit):
            self._pending_partitions.appendleft(task.partition)

    def _interrupt_tasks(self) -> list[TaskDescription]:
        """Interrupt the running tasks, and return those whose workers did not respond in time."""
        try:
            for worker in list(self._running_tasks):
                if worker.channel.has_partial_message:
                    self._pool.discard_worker(worker)
                    del self._running_tasks[worker]
            deadline, next_signal_time = time.monotonic() + INTERRUPT_TIMEOUT_SECONDS, 0.0
            while self._running_tasks and (now := time.monotonic()) < deadline:
                # Repeat the signal, since a worker ignores it until its task has started.
                if now >= next_signal_time:
                    next_signal_time = now + 2 * POLL_INTERVAL_SECONDS
                    for worker in self._running_tasks:
                        worker.send_interrupt()
                self._poll_workers(POLL_INTERVAL_SECONDS)
            return list(self._running_tasks.values())
        finally:
            for worker in self._running_tasks:
                self._pool.discard_worker(worker)
            self._running_tasks.clear()


def _select_readable_workers(workers: list[WorkerProcess], timeout: float) -> list[WorkerProcess]:
    if sys.platform == "win32" or not hasattr(select, "poll"):
        return select.select(workers, [], [], timeout)[0]
    poller = select.poll()  # `select` cannot take a descriptor above 1023.
    workers_by_descriptor = {worker.fileno(): worker for worker in workers}
    for descriptor in workers_by_descriptor:
        poller.register(descriptor, select.POLLIN)
    return [workers_by_descriptor[descriptor] for descriptor, _ in poller.poll(timeout * 1000)]
