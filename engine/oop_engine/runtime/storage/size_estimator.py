"""Estimates the memory size of records, which determines when a task spills.

Estimates depend only on the data, never on the state of the process, so a retried task spills at
the same points and emits its records in the same order.
"""

from collections.abc import Iterable

from oop_engine.errors import Unpicklable
from oop_engine.runtime.storage.blocks import Block
from oop_engine.values import serializer

_MEMORY_PER_PICKLED_BYTE = 3
_RECORD_OVERHEAD_BYTES = 150


def estimate_memory_bytes(blocks: Iterable[Block]) -> int:
    return sum(
        _MEMORY_PER_PICKLED_BYTE * block.size + _RECORD_OVERHEAD_BYTES * block.record_count
        for block in blocks
    )


class SizeTracker:
    """Samples the records added to a buffer, to detect when it reaches `memory_limit` bytes."""

    def __init__(self, memory_limit: int) -> None:
        self._memory_limit = memory_limit
        self._sample_count = 0
        self._sampled_bytes = 0

    def __call__(self, record: object, record_count: int) -> int:
        """Sample `record`, and return the next `record_count` to check at, or 0 to spill now."""
        try:
            self._sampled_bytes += len(serializer.serialize_object(record, "record"))
        except Unpicklable:  # The writer reports the error if the record reaches it.
            self._sampled_bytes += _RECORD_OVERHEAD_BYTES
        self._sample_count += 1
        capacity = self._memory_limit // (
            _MEMORY_PER_PICKLED_BYTE * self._sampled_bytes // self._sample_count
            + _RECORD_OVERHEAD_BYTES
        )
        if record_count >= capacity:
            return 0
        return min(capacity, record_count + min(2 * record_count, 8192))
