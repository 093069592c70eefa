"""The functions of built-in operators, which run on the workers."""

import copy
import heapq
import itertools
import math
import random
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

from oop_engine.api.stat_counter import Numeric
from oop_engine.errors import convert_write_errors
from oop_engine.introspection import UserFunction
from oop_engine.runtime.shuffle.partitioner import compute_round_robin_start

get_first, get_second = itemgetter(0), itemgetter(1)


def aggregate_partition[T, U](
    function: Callable[[Iterator[T]], U], records: Iterator[T]
) -> list[U]:
    return [function(records)]


def pair_with_none[T](record: T) -> tuple[T, None]:
    """Return `record` as a key. Only the chains in older artifacts call this."""
    return record, None


def select_first[T](left: T, right: T) -> T:
    return left


def is_in_all_groups(grouped: tuple[object, Sequence[object]]) -> bool:
    return all(grouped[1])


def select_left_only_pairs[K, V](grouped: tuple[K, Sequence[Iterable[V]]]) -> Iterable[tuple[K, V]]:
    key, (left, right) = grouped
    return () if right else zip(itertools.repeat(key), left)


def has_key(key: object, pair: Sequence[object]) -> bool:
    return pair[0] == key


def combine_with_zero[T, U](zero: U, function: Callable[[U, T], U], value: T) -> U:
    return function(copy.deepcopy(zero), value)


def zip_with_indexes[T](
    start_indexes: Sequence[int], step: int, partition: int, records: Iterator[T]
) -> Iterator[tuple[T, int]]:
    return zip(records, itertools.count(start_indexes[partition], step))


def key_by_target_partition[T](
    target_count: int, partition: int, records: Iterator[T]
) -> Iterator[tuple[int, T]]:
    return zip(itertools.repeat(partition % target_count), records)


def assign_round_robin_partitions[T](
    target_count: int, batch_size: int, partition: int, records: Iterator[T]
) -> Iterator[tuple[int, list[T]]]:
    """Pair batches of `records` with consecutive target indexes, as Spark's `repartition` does."""
    target_indexes = itertools.count(compute_round_robin_start(partition, target_count) + 1)
    batches = iter(lambda: list(itertools.islice(records, batch_size)), [])
    return zip(target_indexes, batches, strict=False)


def select_top[T](count: int, largest: bool, key: Any, records: Iterable[T]) -> list[T]:
    return (heapq.nlargest if largest else heapq.nsmallest)(count, records, key)


def merge_top[T](
    count: int, largest: bool, key: UserFunction | None, left: list[T], right: list[T]
) -> list[T]:
    return select_top(count, largest, key, left + right)


def add_counts[T](left: Counter[T], right: Counter[T]) -> Counter[T]:
    left.update(right)
    return left


def encode_line(record: object) -> bytes:
    if isinstance(record, bytes):
        return record.decode(errors="replace").encode()
    return (record if isinstance(record, str) else str(record)).encode()


def create_partition_rng(seed: int, partition: int) -> random.Random:
    """Return an RNG seeded as in PySpark's samplers, so that `seed` selects the same records."""
    rng = random.Random(seed ^ partition)
    for _ in range(10):
        rng.randint(0, 1)
    return rng


def sample_range[T](
    seed: int, low: float, high: float, partition: int, records: Iterator[T]
) -> Iterator[T]:
    """Return the `records` whose uniform random number is in `[low, high)`."""
    next_random = create_partition_rng(seed, partition).random
    return (record for record in records if low <= next_random() < high)


def sample_records(
    seed: int,
    with_replacement: bool,
    rate: float | Mapping[Any, float],
    partition: int,
    records: Iterator[Any],
) -> Iterator[Any]:
    """Yield a sample of `records`. `rate` is a sampling rate, or a mapping of rates by key."""
    rng = create_partition_rng(seed, partition)
    for record in records:
        mean = rate[record[0]] if isinstance(rate, Mapping) else rate
        copy_count = _sample_poisson(rng, mean) if with_replacement else rng.random() < mean
        yield from itertools.repeat(record, copy_count)


def _sample_poisson(rng: random.Random, mean: float) -> int:
    """Return a random number from the Poisson distribution with the given `mean`."""
    if mean < 20:
        threshold = math.exp(-mean)
        products = itertools.accumulate(iter(rng.random, None), float.__mul__)
        return next(n for n, product in enumerate(products) if product <= threshold)
    arrival_times = itertools.accumulate(iter(lambda: rng.expovariate(mean), None))
    return next(n for n, time in enumerate(arrival_times) if time >= 1)


def sample_sort_keys[T, K](
    sample_size: float, key_function: Callable[[T], K], partition: int, records: Iterator[T]
) -> list[tuple[int, list[tuple[float, K]]]]:
    """Return the record count, and every key that a global sample of `sample_size` could select.

    Each key is paired with its random priority. PySpark counts in one pass and samples in another;
    this produces the same sample in one pass.
    """
    next_random = create_partition_rng(1, partition).random
    candidates: list[tuple[float, K]] = []
    count = 0
    while batch := list(itertools.islice(records, min(count + 64, 2048))):
        count += len(batch)
        threshold = sample_size / count
        candidates += [
            (priority, key_function(record))
            for record in batch
            if (priority := next_random()) < threshold
        ]
    return [(count, [candidate for candidate in candidates if candidate[0] < sample_size / count])]


def get_inner_key[K](keyed: tuple[object, tuple[K, object]]) -> K:
    return keyed[1][0]


def is_comparable(value: object) -> bool:
    return value is not None and not (isinstance(value, float) and math.isnan(value))


def create_point_range[T](value: T) -> tuple[T, T]:
    return value, value


def merge_ranges(left: Sequence[Numeric], right: Sequence[Numeric]) -> tuple[Numeric, Numeric]:
    return min(left[0], right[0]), max(left[1], right[1])


def find_bucket(edges: Sequence[Numeric], width: Numeric, value: Numeric) -> tuple[int, ...]:
    """Return a tuple of the index of the histogram bucket of `value`, or `()` if it has none."""
    if not is_comparable(value) or value > edges[-1] or value < edges[0]:
        return ()
    index = int((value - edges[0]) / width) if width else bisect_right(edges, value) - 1
    return (min(index, len(edges) - 2),)


def pipe_records(
    command: str, env: dict[str, str], check: bool, records: Iterator[object]
) -> Iterator[str]:
    import shlex
    import subprocess
    import tempfile

    # Write the input to a file, so that upstream operators run, and raise, in this thread.
    with tempfile.TemporaryFile(buffering=0) as input_file:
        lines = (str(record).rstrip("\n").encode() + b"\n" for record in records)
        for batch in itertools.batched(lines, 1024, strict=False):
            with (
                convert_write_errors(f"a temporary file in {tempfile.gettempdir()}"),
                open(input_file.fileno(), "wb", closefd=False) as writer,
            ):
                writer.writelines(batch)
        input_file.seek(0)
        with subprocess.Popen(
            shlex.split(command), env=env, stdin=input_file, stdout=subprocess.PIPE
        ) as process:
            assert process.stdout
            try:
                yield from (line.rstrip(b"\n").decode() for line in process.stdout)
            except BaseException:
                process.kill()
                raise
    if check and process.returncode:
        raise RuntimeError(f"command {command!r} failed with exit code {process.returncode}")
