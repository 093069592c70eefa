"""Maps a source partition to its first collection index or line number, on both backends."""

import os
from collections.abc import Callable, Sequence
from functools import partial

from oop_engine.capture.operators import allocate_step_id
from oop_engine.lineage import Origin, Step
from oop_engine.runtime.formats.input_splits import FileSplit


def compute_range_bounds(length: int, slice_count: int) -> list[int]:
    """Return the `slice_count + 1` partition boundaries of a `range` of `length` numbers."""
    return [int(index * length / slice_count) for index in range(slice_count + 1)]


def compute_collection_bounds(length: int, slice_count: int, max_batch_size: int = 0) -> list[int]:
    """Return the `slice_count + 1` partition boundaries of a collection of `length` records.

    PySpark pickles a collection in batches, and Spark assigns whole batches to partitions.
    """
    batch_size = max(1, min(length // slice_count, max_batch_size or 1024))
    batch_count = -(-length // batch_size)
    return [
        min(length, index * batch_count // slice_count * batch_size)
        for index in range(slice_count + 1)
    ]


def create_collection_step(bounds: Sequence[int]) -> Step:
    return Step(allocate_step_id(), "parallelize()", (), partial(_get_collection_origin, bounds))


class LineOriginResolver:
    """Resolves a partition to the file and line number at which its split starts.

    `line_counts` caches the line count of each split, so splits that tasks have read are not read
    again.
    """

    def __init__(
        self, get_splits: Callable[[], Sequence[FileSplit]], count_lines: Callable[[int], int]
    ) -> None:
        self._get_splits = get_splits
        self._count_lines = count_lines
        self.line_counts: dict[int, int] = {}

    def __call__(self, partition: int) -> Origin:
        splits = self._get_splits()
        path, line = splits[partition].path, 1
        while splits[partition].start:
            partition -= 1
            if partition not in self.line_counts:
                self.line_counts[partition] = self._count_lines(partition)
            line += self.line_counts[partition]
        return Origin(file=path, line=line)

    def find_resized_file(self) -> str | None:
        """Return the path of a local file that no longer ends where its last split does."""
        sizes = {split.path: split.end for split in self._get_splits()}
        local_paths = filter(os.path.isfile, sizes)
        return next((path for path in local_paths if os.path.getsize(path) != sizes[path]), None)


def format_file_step_name(method: str, paths: str) -> str:
    return f"{method}({os.path.basename(paths.rstrip('/'))})"


def _get_collection_origin(start_indexes: Sequence[int], partition: int) -> Origin:
    return Origin(index=start_indexes[partition])
