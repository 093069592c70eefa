"""Identifies the failures of one operator and partition, so that each is counted once."""

import io
from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache

from oop_engine.capture.task_messages import FailureBatch
from oop_engine.values.record_serializer import deserialize_record, unpack_records
from oop_engine.values.saved_value import TolerantPickler


class FailureIndex:
    """The known failures by position. If `compares_records`, one position can have several."""

    def __init__(self, compares_records: bool) -> None:
        self._compares_records = compares_records
        self._batches: list[FailureBatch] = []
        self._positions = array("q")
        self._batch_indexes = array("i")
        """For each of the sorted `_positions`, the index of the batch that has its record."""

    def find_new_rows(self, batch: FailureBatch, rows: Sequence[int]) -> Sequence[int]:
        """Return those of `rows`, which are indexes into `batch`, that have not been added."""
        span = self._find_span(batch)
        if span.start == span.stop:
            return rows  # Usually a range; a list would cost 36 bytes a row.
        known_batch_indexes = defaultdict[int, list[int]](list)
        for position, index in zip(self._positions[span], self._batch_indexes[span], strict=True):
            known_batch_indexes[position].append(index)

        @cache
        def read_records(batch_index: int | None) -> dict[int, object]:
            source = batch if batch_index is None else self._batches[batch_index]
            records = (record for record, _ in unpack_records(bytes(source.packed_records)))
            return dict(zip(source.positions, records, strict=True))

        def is_known(position: int) -> bool:
            return any(
                not self._compares_records
                or self._batches[index].packed_records is batch.packed_records
                or _is_same_record(read_records(index)[position], read_records(None)[position])
                for index in known_batch_indexes.get(position, ())
            )

        new_rows = [row for row in rows if not is_known(batch.positions[row])]
        return rows if len(new_rows) == len(rows) else new_rows

    def add_rows(self, batch: FailureBatch, new_rows: Sequence[int]) -> int:
        """Add `new_rows` of `batch`. Return how many are at the position of another record."""
        span, batch_index = self._find_span(batch), len(self._batches)
        self._batches.append(batch)
        positions = array("q", map(batch.positions.__getitem__, new_rows))
        batch_indexes = array("i", [batch_index]) * len(positions)
        replaced_count = 0
        if known_positions := self._positions[span]:
            replaced_count = len(set(positions).intersection(known_positions))
            all_indexes = self._batch_indexes[span] + batch_indexes
            entries = sorted(zip(known_positions + positions, all_indexes, strict=True))
            positions = array("q", (position for position, _ in entries))
            batch_indexes = array("i", (index for _, index in entries))
        self._positions[span], self._batch_indexes[span] = positions, batch_indexes
        return replaced_count

    def _find_span(self, batch: FailureBatch) -> slice:
        """Return the slice of the known positions that are within the range of `batch`."""
        start = bisect_left(self._positions, batch.positions[0])
        return slice(start, bisect_right(self._positions, batch.positions[-1]))


def _is_same_record(first_serialized: object, second_serialized: object) -> bool:
    """Return whether two serialized records are equal, which their pickles need not be."""
    if first_serialized == second_serialized:
        return True
    first, second = deserialize_record(first_serialized), deserialize_record(second_serialized)
    with suppress(Exception):  # An array has no truth value.
        if first == second:
            return True
    with suppress(Exception):  # A cycle cannot be pickled without the memo.
        return _pickle_without_memo(first) == _pickle_without_memo(second)
    return False


def _pickle_without_memo(record: object) -> bytes:
    """Return a pickle that does not depend on which of the equal parts of `record` are shared."""
    pickler = TolerantPickler(file := io.BytesIO())
    pickler.fast = True
    pickler.dump(record)
    return file.getvalue()
