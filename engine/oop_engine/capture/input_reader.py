"""Reads a stage's input in batches, so that a failing record can be shown unmodified."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from oop_engine.values.arguments import MISSING
from oop_engine.values.saved_value import is_mutable


class PartitionKey(NamedTuple):
    """One partition of one step of the pipeline."""

    step_id: int
    partition: int


class RecordBatch(NamedTuple):
    """Consecutive records of one input partition."""

    partition_key: PartitionKey
    records: Sequence[Any]
    reread_records: Callable[[], Sequence[object]] | None = None
    """Returns unmodified copies. Without it, only immutable records are known to be unmodified."""
    is_key_boundary: bool = False
    """Whether no key of this batch or an earlier one occurs in a later batch."""
    can_prefetch: bool = True
    """Whether the next batch can be read early, to fill a window, without running user code."""


class RecordWindow(NamedTuple):
    """The input records around a failing one."""

    records: list[Any]
    focus_index: int | None
    """The index in `records` of the record that led to the failure."""


class _BufferedBatch:
    """A batch that has been read, with its range of input indexes."""

    def __init__(self, batch: RecordBatch, start_index: int) -> None:
        self.batch = batch
        self.start_index = start_index
        self.end_index = start_index + len(batch.records)
        self._original_records: Sequence[object] | None = None

    def get_original_records(self) -> Sequence[object]:
        if self._original_records is None:
            self._original_records = (
                self.batch.reread_records() if self.batch.reread_records else self.batch.records
            )
        return self._original_records


class InputReader:
    """Yields an iterator over each batch's records, and retains the last two batches.

    An `input_index` is a record's index in the concatenation of all batches.
    """

    def __init__(self, batches: Iterable[RecordBatch], input_range: range | None = None) -> None:
        self.input_range = input_range
        """The whole input, if it is a `range`."""
        self._batches = iter(batches)
        self._recent_batches: list[_BufferedBatch] = []
        self._prefetched: _BufferedBatch | Exception | None = None
        self._read_count = 0
        self._partition_keys: list[PartitionKey] = []
        self._partition_starts: list[int] = []

    def __iter__(self) -> Iterator[Iterator[object]]:
        return self

    def __next__(self) -> Iterator[object]:
        buffered, self._prefetched = self._prefetched or self._read_next_batch(), None
        if isinstance(buffered, Exception):
            raise buffered
        self._recent_batches = [*self._recent_batches[-1:], buffered]
        return iter(buffered.batch.records)

    def _read_next_batch(self) -> _BufferedBatch:
        buffered = _BufferedBatch(next(self._batches), self._read_count)
        if not self._partition_keys or self._partition_keys[-1] != buffered.batch.partition_key:
            self._partition_keys.append(buffered.batch.partition_key)
            self._partition_starts.append(buffered.start_index)
        self._read_count = buffered.end_index
        return buffered

    @property
    def last_input_index(self) -> int:
        return self._recent_batches[-1].end_index - 1 if self._recent_batches else -1

    def is_at_key_boundary(self) -> bool:
        return self._recent_batches[-1].batch.is_key_boundary

    def locate_input(self, input_index: int) -> tuple[PartitionKey, int]:
        """Return the partition that contains `input_index`, and the index of its first record."""
        index = bisect_right(self._partition_starts, input_index) - 1
        return self._partition_keys[index], self._partition_starts[index]

    def get_original_record(self, input_index: int) -> object:
        """Return the unmodified record at `input_index`, or `MISSING` if it is unavailable."""
        for buffered in reversed(self._recent_batches):
            if buffered.start_index <= input_index < buffered.end_index:
                record = buffered.get_original_records()[input_index - buffered.start_index]
                may_be_mutated = buffered.batch.reread_records is None and is_mutable(record)
                return MISSING if may_be_mutated else record
        return MISSING

    def get_window(self, input_index: int, size: int) -> RecordWindow:
        """Return up to `size` original records, with the one at `input_index` near the middle."""
        batches = self._recent_batches
        if not batches or not batches[0].start_index <= input_index < self._read_count:
            return RecordWindow([], None)
        needs_next_batch = input_index + size > self._read_count
        if batches[-1].batch.can_prefetch and self._prefetched is None and needs_next_batch:
            try:
                self._prefetched = self._read_next_batch()
            except Exception as error:  # `__next__` re-raises it, `StopIteration` included.
                self._prefetched = error
        if isinstance(self._prefetched, _BufferedBatch):
            batches = [*batches, self._prefetched]
        start = max(batches[0].start_index, min(input_index - size // 2, self._read_count - size))
        records = [
            record
            for buffered in batches
            if buffered.start_index < start + size and start < buffered.end_index
            for record in buffered.get_original_records()[
                max(start - buffered.start_index, 0) : start + size - buffered.start_index
            ]
        ]
        return RecordWindow(records, input_index - start if records else None)
