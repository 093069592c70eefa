"""Serializes failing records for the driver, with no limit on their number or size."""

import io
import pickle
from collections.abc import Sequence
from typing import Any

from oop_engine.values.placeholders import Placeholder
from oop_engine.values.saved_value import (
    ATOMIC_TYPES,
    SavedValue,
    TolerantPickler,
    get_type_name,
    restore_value,
    summarize_value,
)


class RecordSerializer:
    """Serializes failing records. For speed, callers pack those of `ATOMIC_TYPES` as they are."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        self._pickler = TolerantPickler(self._file)

    def serialize_record(self, record: object) -> tuple[bytes]:
        """Pickle `record` now, since it may be mutated later.

        The pickle is returned in a tuple, which distinguishes it from a `bytes` record.
        """
        self._file.seek(0)
        self._file.truncate()
        self._pickler.clear_memo()
        try:
            self._pickler.dump(record)
        except Exception as error:
            reason = f"pickling it raised {type(error).__name__}"
            placeholder = Placeholder(get_type_name(type(record)), reason, summarize_value(record))
            return (pickle.dumps(placeholder),)
        return (self._file.getvalue(),)

    @staticmethod
    def pack_records(records: Sequence[object], messages: Sequence[str]) -> bytes:
        return pickle.dumps((records, messages), pickle.HIGHEST_PROTOCOL)


def unpack_records(packed_records: bytes) -> list[tuple[Any, str]]:
    """Return (record, error message) pairs. Each record is still serialized unless it is atomic."""
    return list(zip(*pickle.loads(packed_records), strict=True))


def deserialize_record(serialized_record: Any) -> Any:
    if type(serialized_record) in ATOMIC_TYPES:
        return serialized_record
    if isinstance(serialized_record, SavedValue):
        return restore_value(serialized_record)
    return restore_value(SavedValue("record", serialized_record[0]))
