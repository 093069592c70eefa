"""Stores records between stages as pickled batches, in a file or, if small, in the message."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from types import ModuleType
from typing import IO, Any, NamedTuple

from oop_engine.errors import OopError, convert_write_errors
from oop_engine.values import serializer

TARGET_BATCH_BYTES = 1 << 18


class Block(NamedTuple):
    """One pickled list of records."""

    data: bytes | str
    """The pickle, or the path of the file that contains it."""
    offset: int
    size: int
    record_count: int


class BlockNotFoundError(OopError):
    """A file of shuffled or cached data is missing or truncated, and must be recomputed."""


class BlockSerializer(NamedTuple):
    """Pickles and unpickles batches of records with the settings of this process."""

    in_worker: bool = False
    should_pickle_by_value: Callable[[ModuleType], bool] | None = None

    def serialize_batch(self, records: Sequence[object]) -> bytes:
        return serializer.serialize_object(records, "records", self.should_pickle_by_value)

    def load_block(self, block: Block) -> list[Any]:
        data = block.data
        if isinstance(data, str):
            try:
                with open(data, "rb") as file:
                    file.seek(block.offset)
                    data = file.read(block.size)
            except FileNotFoundError:
                raise BlockNotFoundError(block.data) from None
            if len(data) < block.size:
                raise BlockNotFoundError(block.data)
        return serializer.deserialize_object(data, self.in_worker)  # type: ignore[no-any-return]

    def serialize_batches[T](
        self, records: Iterable[T], initial_batch_size: int = 64
    ) -> Iterator[tuple[list[T], bytes]]:
        """Yield batches of `records` with their pickles, growing to about `TARGET_BATCH_BYTES`."""
        iterator, batch_size = iter(records), initial_batch_size
        while batch := list(islice(iterator, batch_size)):
            data = self.serialize_batch(batch)
            yield batch, data
            batch_size = max(1, min(batch_size * 16, batch_size * TARGET_BATCH_BYTES // len(data)))


class BlockWriter:
    """Keeps up to `max_inline_bytes` of pickles in memory, and writes the rest to `path`."""

    def __init__(self, path: str, max_inline_bytes: int = 0) -> None:
        self._path = path
        self._remaining_inline_bytes = max_inline_bytes
        self._file: IO[bytes] | None = None

    def write_block(self, data: bytes, record_count: int) -> Block:
        if self._file is None and len(data) <= self._remaining_inline_bytes:
            self._remaining_inline_bytes -= len(data)
            return Block(data, 0, len(data), record_count)
        with convert_write_errors(self._path):
            if self._file is None:
                os.makedirs(os.path.dirname(self._path), mode=0o700, exist_ok=True)
                self._file = open(self._path, "wb")  # noqa: SIM115
            offset = self._file.tell()
            self._file.write(data)
            self._file.flush()
        return Block(self._path, offset, len(data), record_count)

    def __enter__(self) -> BlockWriter:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._file is not None:
            with suppress(OSError):  # It would repeat the write for which `write_block` raised.
                self._file.close()


class TemporaryBlockFile:
    """A path whose file is deleted with the last reference to this object, except in a fork."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._owner_pid = os.getpid()

    def __del__(
        self, getpid: Callable[[], int] = os.getpid, unlink: Callable[[str], None] = os.unlink
    ) -> None:
        try:
            if getpid() == self._owner_pid:
                unlink(self.path)
        except OSError:
            pass
