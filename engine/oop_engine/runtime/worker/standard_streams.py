"""A worker's `sys.stdout` and `sys.stderr`, which write to files that the driver reads."""

import io
import os
import sys
from collections.abc import Buffer

from oop_engine.errors import OopError, create_write_error, is_disk_full_error

STREAM_NAMES = ("stdout", "stderr")


class _CaptureFile(io.FileIO):
    """Stores a full disk in `stream`, since raising it from `print` would fail the record."""

    def __init__(self, descriptor: int, stream: CapturedStream) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._stream = stream

    def write(self, data: Buffer, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if not is_disk_full_error(error):
                raise
            self._stream.write_error = create_write_error(self._stream.path, error)
            return memoryview(data).nbytes


class CapturedStream:
    """Replaces the stream `name` of `sys`, whose descriptor refers to the file at `path`."""

    def __init__(self, name: str, path: str) -> None:
        self.path = path
        self.write_error: OopError | None = None
        self._name = name
        self._descriptor: int = getattr(sys, name).fileno()
        self._backup_descriptor = os.dup(self._descriptor)
        self._open_stream()

    def _open_stream(self) -> None:
        file = _CaptureFile(self._descriptor, self)
        file.name = f"<{self._name}>"
        buffer = io.BufferedWriter(file)
        stream = io.TextIOWrapper(buffer, "utf-8", "backslashreplace", line_buffering=True)
        setattr(sys, self._name, stream)
        setattr(sys, f"__{self._name}__", stream)

    def finish_task(self) -> OopError | None:
        """Flush the stream, or reopen it if the task closed it. Return any error of a write."""
        os.dup2(self._backup_descriptor, self._descriptor)
        try:
            getattr(sys, self._name).flush()
        except Exception:  # The task may have replaced the stream with any object.
            self._open_stream()
        error, self.write_error = self.write_error, None
        return error
