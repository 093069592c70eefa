"""Reads and writes the file format of `saveAsPickleFile`, compatibly with Spark.

It is a Hadoop sequence file (version 6, uncompressed) from `NullWritable` to `BytesWritable`.
Each value is a `byte[][]` in Java's serialization, and each `byte[]` is a pickled list of records.
"""

import io
import os
import struct
from collections.abc import Iterable, Iterator
from functools import partial
from typing import IO, NamedTuple

from oop_engine.capture.input_reader import PartitionKey, RecordBatch
from oop_engine.errors import OopError
from oop_engine.runtime.formats.input_splits import FileSplit
from oop_engine.runtime.formats.text_files import open_input_file
from oop_engine.runtime.task.task_runner import TaskRunner
from oop_engine.values import serializer

_HEADER = b'SEQ\x06!org.apache.hadoop.io.NullWritable"org.apache.hadoop.io.BytesWritable' + bytes(6)
_SYNC_ESCAPE = -1
_SYNC_SIZE = 16
_SYNC_INTERVAL_BYTES = 100_000
_OUTER_ARRAY = bytes.fromhex("aced0005 7572 0003 5b5b42 4bfd19156767db37 02 0000 7870")
_FIRST_INNER_ARRAY = bytes.fromhex("7572 0002 5b42 acf317f8060854e0 02 0000 7870")
_LATER_INNER_ARRAY = bytes.fromhex("7571 007e0002")
_INT32 = struct.Struct(">i")


def write_pickles(file: IO[bytes], pickles: Iterable[bytes]) -> None:
    sync_marker = os.urandom(_SYNC_SIZE)
    file.write(_HEADER + sync_marker)
    bytes_since_sync = 0
    for data in pickles:
        if bytes_since_sync > _SYNC_INTERVAL_BYTES:
            file.write(_INT32.pack(_SYNC_ESCAPE) + sync_marker)
            bytes_since_sync = 0
        value = _OUTER_ARRAY + _INT32.pack(1) + _FIRST_INNER_ARRAY + _INT32.pack(len(data)) + data
        bytes_since_sync += file.write(struct.pack(">iii", len(value) + 4, 0, len(value)) + value)


def _read_pickles(file: IO[bytes]) -> Iterator[bytes]:
    _expect_bytes(file, _HEADER)
    _read_exactly(file, _SYNC_SIZE)
    while size_bytes := file.read(_INT32.size):
        (size,) = _INT32.unpack(size_bytes)
        if size == _SYNC_ESCAPE:
            _read_exactly(file, _SYNC_SIZE)
            continue
        value = io.BytesIO(_read_exactly(file, _INT32.size + size)[2 * _INT32.size :])
        _expect_bytes(value, _OUTER_ARRAY)
        for index in range(*_INT32.unpack(value.read(_INT32.size))):
            _expect_bytes(value, _LATER_INNER_ARRAY if index else _FIRST_INNER_ARRAY)
            yield _read_exactly(value, *_INT32.unpack(value.read(_INT32.size)))


def _read_exactly(file: IO[bytes], size: int) -> bytes:
    data = file.read(max(size, 0))
    if len(data) != size:
        raise ValueError
    return data


def _expect_bytes(file: IO[bytes], expected: bytes) -> None:
    if file.read(len(expected)) != expected:
        raise ValueError


class PickleFileReader(NamedTuple):
    """Reads a whole pickle file for the file's first split, and nothing for its other splits."""

    partition_key: PartitionKey
    split: FileSplit

    def read_batches(self, runner: TaskRunner) -> Iterator[RecordBatch]:
        if self.split.start:
            return
        with open_input_file(self.split.path, decompress=False) as file:
            try:
                for data in _read_pickles(file):
                    load_records = partial(
                        serializer.deserialize_object, data, runner.serializer.in_worker
                    )
                    yield RecordBatch(self.partition_key, load_records(), load_records)
            except ValueError, struct.error:
                raise OopError(
                    f"{self.split.path} is corrupt or was not written by saveAsPickleFile"
                ) from None
