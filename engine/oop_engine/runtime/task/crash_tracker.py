"""Identifies the record that crashes a worker, using a memory-mapped file that the driver reads."""

import mmap
import os
import pickle
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from oop_engine.capture.input_reader import PartitionKey, RecordBatch
from oop_engine.errors import convert_write_errors
from oop_engine.values.record_serializer import RecordSerializer
from oop_engine.values.saved_value import ATOMIC_TYPES, summarize_value

_HEADER = struct.Struct("qqqq")
_FILE_BYTES = 1 << 20


class _CrashTrackedRecords(Sequence[Any]):
    """The records of a batch. Iteration writes each record to `buffer` before yielding it."""

    def __init__(self, batch: RecordBatch, start_offset: int, buffer: mmap.mmap) -> None:
        self._batch = batch
        self._start_offset = start_offset
        self._buffer = buffer

    def __len__(self) -> int:
        return len(self._batch.records)

    def __getitem__(self, index: Any) -> Any:
        return self._batch.records[index]

    def __iter__(self) -> Iterator[object]:
        record_serializer, max_record_bytes = RecordSerializer(), _FILE_BYTES - _HEADER.size
        for offset, record in enumerate(self._batch.records, self._start_offset):
            data = (
                pickle.dumps(record)
                if type(record) in ATOMIC_TYPES
                else record_serializer.serialize_record(record)[0]
            )
            if len(data) > max_record_bytes:
                data = pickle.dumps(summarize_value(record))
            entry = _HEADER.pack(*self._batch.partition_key, offset, len(data)) + data
            self._buffer[: len(entry)] = entry
            yield record


def create_tracker_file(path: str) -> None:
    """Create the file at `path` without holes, since a write to one crashes on a full disk."""
    with convert_write_errors(path):
        os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
        with open(path, "wb") as file:
            file.write(bytes(_FILE_BYTES))


def track_batches(batches: Iterable[RecordBatch], path: str) -> Iterator[RecordBatch]:
    """Wrap `batches` so that the file at `path` always contains the record being processed."""
    with open(path, "r+b") as file:
        buffer = mmap.mmap(file.fileno(), _FILE_BYTES)
    partition_key, start_offset = None, 0
    for batch in batches:
        if batch.partition_key != partition_key:
            partition_key, start_offset = batch.partition_key, 0
        yield batch._replace(records=_CrashTrackedRecords(batch, start_offset, buffer))
        start_offset += len(batch.records)


def read_last_record(path: str) -> tuple[PartitionKey, int, bytes] | None:
    """Return the partition key, offset and pickle of the last record written to `path`, if any."""
    with open(path, "rb") as file:
        step_id, partition, offset, size = _HEADER.unpack(file.read(_HEADER.size))
        return (PartitionKey(step_id, partition), offset, file.read(size)) if size else None
