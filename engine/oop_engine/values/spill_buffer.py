"""Bounds the driver's memory use when many records are ignored."""

import os
import threading
import weakref
from functools import cached_property
from typing import IO, NamedTuple, SupportsBytes

from oop_engine.errors import convert_write_errors

MAX_IN_MEMORY_BYTES = 4 << 20


class SpillBuffer:
    """Stores bytes in memory up to `MAX_IN_MEMORY_BYTES`, then in an anonymous temporary file."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._in_memory_size = 0

    @cached_property
    def _file(self) -> IO[bytes]:
        import tempfile

        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def store_bytes(self, data: SupportsBytes) -> SupportsBytes:
        """Store `data`, unless it is already stored, and return a handle that `bytes()` reads."""
        if not isinstance(data, bytes):
            return data
        with self._lock:
            if self._in_memory_size + len(data) <= MAX_IN_MEMORY_BYTES:
                self._in_memory_size += len(data)
                return _InMemoryBytes(data)
            import tempfile

            with convert_write_errors(f"a temporary file in {tempfile.gettempdir()}"):
                offset, unwritten = self._file.seek(0, os.SEEK_END), memoryview(data)
                while unwritten:
                    unwritten = unwritten[self._file.write(unwritten) :]
            return _SpilledBytes(self, offset, len(data))

    def read_bytes(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)


class _InMemoryBytes(NamedTuple):
    data: bytes

    def __bytes__(self) -> bytes:
        return self.data


class _SpilledBytes(NamedTuple):
    spill_buffer: SpillBuffer
    offset: int
    size: int

    def __bytes__(self) -> bytes:
        return self.spill_buffer.read_bytes(self.offset, self.size)
