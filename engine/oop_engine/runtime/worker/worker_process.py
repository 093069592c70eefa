"""The driver's handle to one worker process, including the platform-specific code."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import oop_engine
from oop_engine.channel import Channel
from oop_engine.runtime.task.task_runner import StageDescription
from oop_engine.runtime.worker import reaper
from oop_engine.runtime.worker.environment import DriverEnvironment
from oop_engine.runtime.worker.standard_streams import STREAM_NAMES

_ENGINE_IMPORT_ROOT = os.path.dirname(os.path.dirname(os.path.abspath(oop_engine.__file__)))
_BOOTSTRAP_SOURCE = """\
import _signal, sys
_signal.signal(int(sys.argv[1]), _signal.SIG_IGN)
sys.path += sys.argv[4:]
from oop_engine.runtime.worker.main import main
main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
"""

if sys.platform == "win32":
    _SENT_SIGNAL, _RECEIVED_SIGNAL = signal.CTRL_BREAK_EVENT, signal.SIGBREAK
else:
    _SENT_SIGNAL = _RECEIVED_SIGNAL = signal.SIGINT


def start_python(
    arguments: list[str], environment: Mapping[str, str], **options: Any
) -> subprocess.Popen[bytes]:
    """Start the current Python interpreter with `arguments`, in a new process group.

    Ctrl-C therefore reaches only the driver, which decides what to interrupt.
    """
    python = sys.executable
    if sys.platform == "win32":
        # A virtual environment's python.exe is a launcher, whose pid is not the interpreter's.
        environment = {**environment, "__PYVENV_LAUNCHER__": python}
        python = vars(sys)["_base_executable"]
        options |= {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP, "pass_fds": ()}
    return subprocess.Popen(
        [python, *arguments],
        env=environment,
        stdin=subprocess.PIPE,
        start_new_session=True,
        **options,
    )


FAULT_REPORT_HEADER = "Fatal Python error"
"""The start of what `faulthandler` writes when the interpreter crashes."""


class WorkerProcess:
    """A worker subprocess, with its message channel and its captured stdout and stderr."""

    def __init__(self, output_prefix: str, hash_seed: str) -> None:
        self.environment: DriverEnvironment | None = None
        self.stage: StageDescription | None = None
        # Unlike pipes, files never block the writer, and they retain the output of a crash.
        output_paths = (f"{output_prefix}.{name}" for name in STREAM_NAMES)
        self._output_files = [open(path, "a+b", 0) for path in output_paths]  # noqa: SIM115
        self._read_offsets = [0, 0]
        driver_socket, worker_socket = socket.socketpair()
        driver_socket.settimeout(None)
        environment = {
            **os.environ,
            "PYTHONHASHSEED": hash_seed,
            "PYTHONIOENCODING": "utf-8:backslashreplace",
        }
        for variable_name in ("COVERAGE_PROCESS_START", "COVERAGE_PROCESS_CONFIG", "PYTHONINSPECT"):
            environment.pop(variable_name, None)
        paths = [_ENGINE_IMPORT_ROOT, *map(os.path.abspath, sys.path)]
        with worker_socket:
            arguments = [str(_RECEIVED_SIGNAL.value), str(worker_socket.fileno()), output_prefix]
            self.process = start_python(
                ["-P", "-c", _BOOTSTRAP_SOURCE, *arguments, *paths],
                environment,
                stdout=self._output_files[0],
                stderr=self._output_files[1],
                pass_fds=[worker_socket.fileno()],
            )
            assert self.process.stdin
            with self.process.stdin as stdin:
                if sys.platform == "win32":
                    stdin.write(worker_socket.share(self.process.pid))
        self.channel = Channel(driver_socket)

    def fileno(self) -> int:
        return self.channel.socket.fileno()

    def read_new_output(self, stream_index: int, is_idle: bool) -> str:
        """Return the unread output of stdout (`stream_index` 0) or stderr (1).

        Unless `is_idle` is true, the worker may still be writing, so only complete lines are read,
        and a fault report is left for the crash report.
        """
        file = self._output_files[stream_index]
        if file.seek(0, os.SEEK_END) == self._read_offsets[stream_index]:
            return ""
        file.seek(self._read_offsets[stream_index])
        data = file.read()
        if is_idle:
            file.truncate(0)
            self._read_offsets[stream_index] = 0
        else:
            data = data[: data.rfind(b"\n") + 1].partition(FAULT_REPORT_HEADER.encode())[0]
            self._read_offsets[stream_index] += len(data)
        return data.decode(errors="replace").replace(os.linesep, "\n")

    def forward_output(self, is_idle: bool) -> None:
        """Write the worker's unread output to this process's stdout and stderr."""
        for stream_index, stream in enumerate((sys.stdout, sys.stderr)):
            if text := self.read_new_output(stream_index, is_idle):
                stream.write(text)

    def request_exit(self) -> None:
        """Make this idle worker exit as a script does, with its `atexit` handlers."""
        with suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_WR)

    def wait_for_exit(self, deadline: float) -> None:
        """Wait until the worker has exited, or until the `time.monotonic` value `deadline`."""
        with suppress(OSError):
            while (timeout := deadline - time.monotonic()) > 0:
                self.channel.socket.settimeout(timeout)
                if not self.channel.socket.recv(1 << 16):
                    break

    def send_interrupt(self) -> None:
        # On Windows this fails without a console, and the scheduler then kills the worker.
        with suppress(OSError):
            self.process.send_signal(_SENT_SIGNAL)

    def kill_process(self) -> None:
        reaper.kill_process_group(self.process.pid)
        self.process.wait()
        self.channel.socket.close()
        for file in self._output_files:
            file.close()
            with suppress(OSError):
                os.unlink(file.name)
