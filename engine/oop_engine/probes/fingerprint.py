"""Hashes records to one number, to detect whether two runs of a pipeline differ."""

import datetime
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from numbers import Number

_MAX_DEPTH = 8


def compute_partition_fingerprint(records: Iterator[object]) -> list[int]:
    """Return the sum of the digests of `records`. An RDD's total is independent of partitioning."""
    return [sum(_compute_digest(record, _MAX_DEPTH) for record in records)]


def _compute_digest(value: object, max_depth: int) -> int:
    canonical_bytes = _format_canonical_value(value, max_depth - 1).encode(errors="replace")
    return int.from_bytes(hashlib.blake2b(canonical_bytes, digest_size=8).digest())


def _format_canonical_value(value: object, max_depth: int) -> str:
    """Format `value` without what may vary on Spark: order within groups, and last float digits."""
    if isinstance(value, float):
        return f"{value:.6g}"
    if value is None or isinstance(value, str | bytes | Number | datetime.date):
        return repr(value)
    if not max_depth:
        return ""
    if isinstance(value, tuple):
        items = [_format_canonical_value(element, max_depth - 1) for element in value]
        return f"({','.join(items)})"
    if hasattr(value, "shape") and hasattr(value, "tolist"):
        return _format_canonical_value(value.tolist(), max_depth - 1)
    if isinstance(value, Iterable) and not isinstance(value, Iterator):
        elements = value.items() if isinstance(value, Mapping) else value
        return str(sum(_compute_digest(element, max_depth) for element in elements))
    attributes = getattr(value, "__dict__", None)
    return type(value).__name__ + _format_canonical_value(attributes, max_depth - 1)
