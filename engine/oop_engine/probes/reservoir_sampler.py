"""Samples the input of an aggregation, and returns the samples through an accumulator."""

import heapq
import random
from copy import deepcopy
from typing import Protocol

from oop_engine.values import serializer
from oop_engine.values.saved_value import ATOMIC_TYPES

MAX_INITIAL_KEYS = 256
"""The number of a task's first keys to sample; a frequent key is likely to be among them."""
MAX_MIN_HASH_KEYS = 128
"""The number of later keys to sample, by lowest hash, so that all tasks select the same keys."""
MAX_VALUES_PER_KEY = 64
SOFT_LIMIT_BYTES = 1 << 20
"""A task stops sampling once it has copied this many bytes and `MIN_VALUE_COUNT` values."""
MIN_VALUE_COUNT = 4
HARD_LIMIT_BYTES = 16 << 20
"""The limit for a task that still has too few values for a counterexample."""
MAX_RESERVOIRS = 256


class Reservoir:
    """One task's samples: a uniform random sample of the values of a subset of its keys."""

    def __init__(self) -> None:
        self.values_by_key: dict[object, list[object]] = {}
        self.size_bytes = 0
        self.skip_reason = ""
        self._value_counts: dict[object, int] = {}
        self._random = random.Random(0)
        self._min_hash_heap: list[tuple[int, int, object]] = []
        self._admitted_key_count = 0
        self.is_closed = False
        self.is_partial = False
        """Whether some keys were not sampled."""

    def sample_value(self, key: object, value: object) -> None:
        value_count = self._value_counts.get(key, 0)
        if not (value_count or self._admit_key(key)):
            return
        self._value_counts[key] = value_count + 1
        index = value_count
        if value_count >= MAX_VALUES_PER_KEY:
            index = int(self._random.random() * (value_count + 1))
        if index < MAX_VALUES_PER_KEY:
            value_copy = self._copy_value(value)
            stored_key = key if value_count else self._copy_value(key)
            self.values_by_key.setdefault(stored_key, [])[index : index + 1] = [value_copy]
            if self.size_bytes > SOFT_LIMIT_BYTES:
                has_min_values = sum(map(len, self.values_by_key.values())) >= MIN_VALUE_COUNT
                self.is_closed = has_min_values or self.size_bytes > HARD_LIMIT_BYTES

    def _admit_key(self, key: object) -> bool:
        if self._admitted_key_count >= MAX_INITIAL_KEYS:
            entry = -hash((key,)), self._admitted_key_count, key
            if len(self._min_hash_heap) < MAX_MIN_HASH_KEYS:
                heapq.heappush(self._min_hash_heap, entry)
            else:
                self.is_partial = True
                if entry[0] <= self._min_hash_heap[0][0]:
                    return False
                *_, evicted_key = heapq.heapreplace(self._min_hash_heap, entry)
                del self._value_counts[evicted_key]
                self.values_by_key.pop(evicted_key, None)
        self._admitted_key_count += 1
        return True

    def _copy_value(self, value: object) -> object:
        """Copy `value`, which the aggregation may mutate.

        An unpicklable value raises here, rather than failing the task when the accumulator is sent.
        """
        if type(value) in ATOMIC_TYPES:
            self.size_bytes += len(value) if isinstance(value, str | bytes) else 8
            return value
        self.size_bytes += len(serializer.serialize_object(value, "a sample"))
        return deepcopy(value)

    def __getstate__(self) -> dict[str, object]:
        names = "values_by_key", "size_bytes", "skip_reason", "is_partial"
        return {name: vars(self)[name] for name in names}


class ReservoirAccumulatorParam:
    """An `AccumulatorParam` that concatenates reservoirs, up to `MAX_RESERVOIRS`."""

    def zero(self, value: list[Reservoir]) -> list[Reservoir]:
        return []

    def addInPlace(self, value1: list[Reservoir], value2: list[Reservoir]) -> list[Reservoir]:
        return (value1 + value2)[:MAX_RESERVOIRS]


class _ReservoirAccumulator(Protocol):
    def add(self, term: list[Reservoir], /) -> None: ...


class AggregationSampler:
    """A sampling `filter` predicate. It is always true, so partitions and origins are unchanged."""

    __name__ = "oop_check"
    _reservoir: Reservoir | None = None

    def __init__(self, accumulator: _ReservoirAccumulator, is_keyed: bool) -> None:
        self._accumulator = accumulator
        self._is_keyed = is_keyed

    def __call__(self, record: object) -> bool:
        reservoir = self._reservoir
        if reservoir is None:
            # Added once and filled afterwards: an accumulator is sent when its task ends.
            reservoir = self._reservoir = Reservoir()
            self._accumulator.add([reservoir])
        if reservoir.skip_reason or reservoir.is_closed:
            return True
        # The aggregation itself reports an invalid pair.
        try:
            if not self._is_keyed:
                reservoir.sample_value(None, record)
            elif isinstance(record, tuple | list):
                reservoir.sample_value(*record)
            else:
                # The pair may be an iterator, which unpacking would exhaust.
                reservoir.skip_reason = "its pairs are not tuples"
        except Exception as error:
            reservoir.skip_reason = f"copying a value raised {type(error).__name__}"
        return True
