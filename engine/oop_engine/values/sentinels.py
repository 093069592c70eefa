"""Pickles a `sentinel` of Python 3.15 that the reader cannot import, keeping its identity."""

import builtins
import os
from typing import Any

_SENTINEL_TYPE = getattr(builtins, "sentinel", None)
_sentinels_by_token: dict[bytes, object] = {}
_tokens_by_id: dict[int, bytes] = {}


def is_sentinel(value: object) -> bool:
    return type(value) is _SENTINEL_TYPE


def reduce_sentinel(sentinel: Any) -> tuple[object, ...]:
    token = _tokens_by_id.setdefault(id(sentinel), os.urandom(16))
    _sentinels_by_token[token] = sentinel
    return _get_sentinel, (token, sentinel.__name__)


def _get_sentinel(token: bytes, name: str) -> object:
    """Return this process's one object for `token`. On Python 3.14 it only has the same repr."""
    if token not in _sentinels_by_token:
        create = _SENTINEL_TYPE or (lambda _: type("sentinel", (), {"__repr__": lambda _: name})())
        _sentinels_by_token[token] = sentinel = create(name)
        _tokens_by_id[id(sentinel)] = token
    return _sentinels_by_token[token]
