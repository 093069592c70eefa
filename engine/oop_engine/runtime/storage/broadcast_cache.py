"""A worker's cache of broadcast values, which persists across tasks."""

import os

from oop_engine.errors import OopError
from oop_engine.runtime.storage.blocks import Block, BlockNotFoundError, BlockSerializer

MAX_CACHED_BROADCASTS = 32

_cached_values: dict[str, tuple[int | None, object]] = {}


def load_broadcast(block: Block, serializer: BlockSerializer) -> object:
    """Return the broadcast value stored in `block`, caching it if this process is a worker."""
    path = str(block.data)
    try:
        entry = _cached_values.pop(path, None) or (
            _get_mtime_ns(path),
            serializer.load_block(block)[0],
        )
    except BlockNotFoundError:
        raise OopError(
            "a broadcast was used after destroy(), or after its context stopped"
        ) from None
    if serializer.in_worker:
        _cached_values[path] = entry
    return entry[1]


def evict_stale_broadcasts() -> None:
    """Evict unpersisted and destroyed values, and the least recently used beyond the size limit."""
    for age, path in enumerate(reversed(list(_cached_values))):
        if age >= MAX_CACHED_BROADCASTS or _cached_values[path][0] != _get_mtime_ns(path):
            _cached_values.pop(path, None)


def clear_broadcast_cache() -> None:
    _cached_values.clear()


def _get_mtime_ns(path: str) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return None
