"""Assigns each key to the same partition as PySpark does."""

import os
import sys
from collections.abc import Callable
from datetime import date, datetime
from functools import lru_cache
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

_UINT64_MASK = (1 << 64) - 1

# Workers hash strings with seed 0. A driver that runs tasks inline may have a random seed.
_HAS_RANDOM_SEED = bool(sys.flags.hash_randomization) and "PYTHONHASHSEED" not in os.environ
_STRING_HASH_METHODS: tuple[object, ...] = (str.__hash__, bytes.__hash__)
_NATIVE_HASH_TYPES = frozenset(
    {int, float, bool, *(() if _HAS_RANDOM_SEED else (str, bytes, date, datetime))}
)
_NAMED_TYPES = (type, FunctionType, BuiltinFunctionType)
_ADDRESS_HASH_METHODS: tuple[object, ...] = (object.__hash__, BuiltinFunctionType.__hash__)


def portable_hash(x: object) -> int:
    """Return a hash of `x` that is equal in all processes, which `hash(None)` may not be."""
    if isinstance(x, tuple):
        # Unroll the loop below for the most common case, a pair.
        if len(x) == 2 and type(x[0]) in _NATIVE_HASH_TYPES and type(x[1]) in _NATIVE_HASH_TYPES:
            return ((0x345678 ^ hash(x[0])) * 1000003 ^ hash(x[1])) * 1000003 & sys.maxsize ^ 2
        hash_value = 0x345678
        for item in x:
            item_hash = hash(item) if type(item) in _NATIVE_HASH_TYPES else portable_hash(item)
            hash_value = (hash_value ^ item_hash) * 1000003
        return (hash_value & sys.maxsize) ^ len(x)
    if _HAS_RANDOM_SEED and isinstance(x, str | bytes) and type(x).__hash__ in _STRING_HASH_METHODS:
        return _hash_with_seed_zero(x)
    if x is None:
        return 0
    if type(x).__hash__ in _ADDRESS_HASH_METHODS:
        # A class or a singleton has one address in Spark's forked workers, but not in ours.
        return portable_hash(
            x.__qualname__ if isinstance(x, _NAMED_TYPES) else type(x).__qualname__
        )
    return hash(x)


portable_hash.native_hash_types = _NATIVE_HASH_TYPES  # type: ignore[attr-defined]


@lru_cache(maxsize=1 << 16, typed=True)
def _hash_with_seed_zero(text: str | bytes) -> int:
    """Return the SipHash-1-3, with a zero key, of CPython's internal representation of `text`."""
    if not text:
        return 0
    if isinstance(text, str):
        max_code_point = ord(max(text))
        wide_encoding = "utf-16-le" if max_code_point < 0x10000 else "utf-32-le"
        encoding = "latin-1" if max_code_point < 0x100 else wide_encoding
        text = text.encode(encoding, "surrogatepass")
    padded = text + bytes(7 - len(text) % 8) + bytes([len(text) & 0xFF])
    a, b, c, d = 0x736F6D6570736575, 0x646F72616E646F6D, 0x6C7967656E657261, 0x7465646279746573
    for word in memoryview(padded).cast("Q"):
        a, b, c, d = _apply_sip_round(a, b, c, d ^ word)
        a ^= word
    a, b, c, d = _apply_sip_round(*_apply_sip_round(*_apply_sip_round(a, b, c ^ 0xFF, d)))
    signed_hash = int.from_bytes((a ^ b ^ c ^ d).to_bytes(8), signed=True)
    return -2 if signed_hash == -1 else signed_hash


def _apply_sip_round(a: int, b: int, c: int, d: int) -> tuple[int, int, int, int]:
    a, c = (a + b) & _UINT64_MASK, (c + d) & _UINT64_MASK
    b, d, a = _rotate_left(b, 13) ^ a, _rotate_left(d, 16) ^ c, _rotate_left(a, 32)
    a, c = (a + d) & _UINT64_MASK, (c + b) & _UINT64_MASK
    return a, _rotate_left(b, 17) ^ c, _rotate_left(c, 32), _rotate_left(d, 21) ^ a


def _rotate_left(word: int, bits: int, width: int = 64) -> int:
    return ((word << bits) | (word >> (width - bits))) & ((1 << width) - 1)


class Partitioner(NamedTuple):
    """PySpark's `Partitioner`, which maps a key to a partition index."""

    numPartitions: int
    partitionFunc: Callable[[Any], int]

    def __call__(self, k: object) -> int:
        return self.partitionFunc(k) % self.numPartitions


def compute_round_robin_start(partition: int, target_count: int) -> int:
    """Return the index before the first target of `partition` in Spark's `repartition`.

    It is the first value of an xorshift generator that is seeded with two MurmurHash3 passes.
    """
    low_bits = _hash_murmur3(partition, 0x3C074A61)
    state = _hash_murmur3(partition, low_bits) << 32 | low_bits
    state ^= (state << 21) & _UINT64_MASK
    state ^= state >> 35
    state ^= state << 4
    random_value = state & 0x7FFFFFFF
    is_power_of_two = target_count & (target_count - 1) == 0
    return (target_count * random_value) >> 31 if is_power_of_two else random_value % target_count


def _hash_murmur3(number: int, seed: int) -> int:
    for block in memoryview(number.to_bytes(8, "big")).cast("I"):
        block = _rotate_left(block * 0xCC9E2D51 & 0xFFFFFFFF, 15, 32) * 0x1B873593 & 0xFFFFFFFF
        seed = _rotate_left(seed ^ block, 13, 32) * 5 + 0xE6546B64 & 0xFFFFFFFF
    seed ^= 8
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        seed = (seed ^ seed >> shift) * factor & 0xFFFFFFFF
    return seed
