"""The pool of worker processes that all contexts of a driver share."""

import atexit
import itertools
import os
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from typing import Protocol, cast

from oop_engine.errors import OopError, convert_write_errors
from oop_engine.runtime.task.task_runner import RestartRequest, WorkerProxyReply
from oop_engine.runtime.worker import reaper
from oop_engine.runtime.worker.environment import EnvironmentTracker
from oop_engine.runtime.worker.worker_process import WorkerProcess, start_python

EXIT_TIMEOUT_SECONDS = 5.0
"""The time that an idle worker has to run its exit handlers before it is killed."""


class WorkerRequest[T](Protocol):
    """An operation that an idle worker executes outside any task."""

    def execute_operation(self) -> T: ...


class WorkerPool:
    """Starts, reuses and kills worker processes, and owns their temporary directory."""

    def __init__(self) -> None:
        with convert_write_errors(tempfile.gettempdir()):
            self.directory = tempfile.mkdtemp(prefix="pytest-oop-")
        self.id_counter = itertools.count()
        self.environment_tracker = EnvironmentTracker()
        # Never changed: workers with different hash seeds would send one key to two partitions.
        seed = os.environ.get("PYTHONHASHSEED") or "0"
        self._hash_seed = str(int.from_bytes(os.urandom(3))) if seed == "random" else seed
        self._workers: set[WorkerProcess] = set()
        self._idle_workers: list[WorkerProcess] = []
        self._waiter_count = 0
        self._condition = threading.Condition()
        self._reaper = start_python(
            ["-I", "-S", reaper.__file__, self.directory],
            os.environ,
            bufsize=0,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

    def prestart_workers(self, worker_count: int) -> None:
        """Grow the pool to `worker_count` workers, so that they are ready for the first task."""
        with self._condition:
            while len(self._workers) < worker_count:
                self._idle_workers.append(self._start_worker())

    def acquire_worker(self, max_workers: int, timeout: float) -> WorkerProcess | None:
        """Return an idle worker, or a new one if the pool has fewer than `max_workers`.

        Return `None` if neither is available after waiting at most `timeout` seconds.
        """
        with self._condition:
            if self._waiter_count and not timeout:  # Jobs without any worker have priority.
                return None
            if timeout and not self._idle_workers and len(self._workers) >= max_workers:
                self._waiter_count += 1
                try:
                    self._condition.wait(timeout)
                finally:
                    self._waiter_count -= 1
            if self._idle_workers:
                return self._idle_workers.pop()
            return self._start_worker() if len(self._workers) < max_workers else None

    def release_worker(self, worker: WorkerProcess) -> None:
        with self._condition:
            if worker in self._workers and worker not in self._idle_workers:
                self._idle_workers.append(worker)
                self._condition.notify()

    def discard_idle_workers(self) -> None:
        """End the idle workers, letting those that have run user code exit normally."""
        with self._condition:
            workers, self._idle_workers = self._idle_workers, []
        used_workers = [worker for worker in workers if worker.stage is not None]
        deadline = time.monotonic() + EXIT_TIMEOUT_SECONDS
        try:
            for worker in used_workers:
                worker.request_exit()
            for worker in used_workers:
                worker.wait_for_exit(deadline)
                with suppress(
                    OSError, ValueError
                ):  # At exit, this process's streams may be closed.
                    worker.forward_output(is_idle=True)
        finally:
            for worker in workers:
                self.discard_worker(worker)

    def list_idle_pids(self) -> list[int]:
        return [
            worker.process.pid for worker in self._idle_workers if worker.process.poll() is None
        ]

    def send_request[T](self, pid: int, request: WorkerRequest[T]) -> T:
        """Send `request` to the idle worker `pid`, and return the value of its reply."""
        with self._condition:
            worker = next((idle for idle in self._idle_workers if idle.process.pid == pid), None)
            if worker is None:
                raise OopError(f"worker {pid}, which owns this object, is busy or has exited")
            self._idle_workers.remove(worker)
        try:
            worker.channel.send_message((None, None, request))
            while not isinstance(reply := worker.channel.receive_message(), WorkerProxyReply):
                if isinstance(reply, RestartRequest):
                    raise OopError(f"worker {pid}, which owned this object, has exited")
                reply.emit_on_driver()  # A log record or a warning.
        except BaseException:
            self.discard_worker(worker)
            raise
        self.release_worker(worker)
        return cast("T", reply.value)

    def discard_worker(self, worker: WorkerProcess) -> None:
        with self._condition:
            if worker in self._workers:
                self._workers.remove(worker)
                worker.kill_process()
                self._notify_reaper(-worker.process.pid)
                self._condition.notify()

    def _start_worker(self) -> WorkerProcess:
        with convert_write_errors(self.directory):
            os.makedirs(self.directory, mode=0o700, exist_ok=True)
        output_prefix = os.path.join(self.directory, f"worker-{next(self.id_counter)}")
        worker = WorkerProcess(output_prefix, self._hash_seed)
        self._workers.add(worker)
        self._notify_reaper(worker.process.pid)
        return worker

    def _notify_reaper(self, signed_pid: int) -> None:
        assert self._reaper.stdin
        with suppress(OSError):
            self._reaper.stdin.write(b"%d\n" % signed_pid)

    def close(self) -> None:
        import shutil

        self.discard_idle_workers()
        for worker in list(self._workers):
            self.discard_worker(worker)
        shutil.rmtree(self.directory, ignore_errors=True)
        self._reaper.kill()
        self._reaper.communicate()


_pools_by_pid: dict[int, WorkerPool] = {}
_creation_lock = threading.Lock()


def get_shared_pool() -> WorkerPool:
    """Return this process's pool, creating it on first use. A forked child gets its own pool."""
    pid = os.getpid()
    if pid not in _pools_by_pid:
        with _creation_lock:
            if pid not in _pools_by_pid:
                _pools_by_pid[pid] = WorkerPool()
    return _pools_by_pid[pid]


@atexit.register
def _close_shared_pool() -> None:
    if pool := _pools_by_pid.pop(os.getpid(), None):
        pool.close()
