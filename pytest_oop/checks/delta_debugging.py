"""Delta debugging: reduces a failing input to a subset in which every record is necessary."""

from collections.abc import Callable, Sequence

type SubsetPredicate = Callable[[Sequence[int]], bool]

_MAX_CACHED_SUBSET_SIZE = 64
"""Larger subsets are rarely tested twice."""


def find_minimal_subset(record_count: int, is_failing: SubsetPredicate) -> list[int]:
    """Return indices for which `is_failing` is true, and false if any one of them is removed.

    `is_failing` must be true for `range(record_count)`.
    """
    cached_results: dict[tuple[int, ...], bool] = {}

    def is_failing_cached(indices: Sequence[int]) -> bool:
        if len(indices) > _MAX_CACHED_SUBSET_SIZE:
            return is_failing(indices)
        key = tuple(indices)
        if key not in cached_results:
            cached_results[key] = is_failing(indices)
        return cached_results[key]

    failing_range = _bisect_range(range(record_count), is_failing_cached)
    return _remove_redundant_chunks(list(failing_range), is_failing_cached)


def _bisect_range(failing_range: range, is_failing: SubsetPredicate) -> range:
    """Bisect `failing_range`, assuming that a single record causes the failure.

    If the first half passes, continue in the second without testing it. Return the smallest range
    that was observed to fail, so a wrong assumption costs only the extra runs.
    """
    candidates = failing_range
    while len(candidates) > 1:
        middle = len(candidates) // 2
        if is_failing(candidates[:middle]):
            failing_range = candidates = candidates[:middle]
        else:
            candidates = candidates[middle:]
    return candidates if candidates == failing_range or is_failing(candidates) else failing_range


def _remove_redundant_chunks(indices: list[int], is_failing: SubsetPredicate) -> list[int]:
    """Remove chunks of halving size from `indices` for as long as `is_failing` stays true."""
    chunk_size = len(indices)
    while indices:
        chunk_size, previous_count, start = (chunk_size + 1) // 2, len(indices), 0
        while start < len(indices):
            complement = indices[:start] + indices[start + chunk_size :]
            if is_failing(complement):
                indices = complement
            else:
                start += chunk_size
        # Removing one record can make another redundant, so repeat until nothing is removed.
        if chunk_size == 1 and len(indices) == previous_count:
            break
    return indices
