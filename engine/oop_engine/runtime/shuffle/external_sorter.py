"""Sorts a partition that may be too large for memory."""

import itertools
from bisect import bisect
from collections.abc import Iterable, Iterator
from operator import gt, itemgetter, lt
from typing import Any

from oop_engine.runtime.shuffle.shuffle_reader import create_spill_file
from oop_engine.runtime.storage.blocks import Block, BlockWriter, TemporaryBlockFile
from oop_engine.runtime.storage.size_estimator import SizeTracker
from oop_engine.runtime.task_context import TaskContext

type BatchIterator = Iterator[list[Any]]
_get_key = itemgetter(0)
_MERGE_BATCH_SIZE = 4096


def sort_pairs(descending: bool, pairs: Iterator[tuple[object, object]]) -> Iterable[object]:
    """Sort `pairs` stably by key, spilling sorted runs to disk at the task's memory limit."""
    task = TaskContext.get()
    size_tracker = SizeTracker(task.stage_properties.memory_limit if task else 1 << 62)

    def read_sorted_run() -> tuple[list[object], bool]:
        run: list[Any] = []
        next_check_size = 32
        while next_check_size:
            run += itertools.islice(pairs, next_check_size - len(run))
            if len(run) < next_check_size:
                break
            next_check_size = size_tracker(run[-1], len(run))
        run.sort(key=_get_key, reverse=descending)
        return run, bool(next_check_size)

    run, is_last = read_sorted_run()
    if is_last or task is None:
        return run
    spill_file = create_spill_file(task.stage_properties.directory)
    serializer, runs = task.serializer, []

    def read_spilled_run(blocks: list[Block], retained_file: TemporaryBlockFile) -> BatchIterator:
        """Yield the batches of `blocks`. `retained_file` keeps their file from being deleted."""
        yield from map(serializer.load_block, blocks)

    with BlockWriter(spill_file.path) as writer:
        while not is_last:
            blocks = [
                writer.write_block(data, len(batch))
                for batch, data in serializer.serialize_batches(run)
            ]
            runs.append(read_spilled_run(blocks, spill_file))
            del run
            run, is_last = read_sorted_run()
    last_run = (
        run[start : start + _MERGE_BATCH_SIZE] for start in range(0, len(run), _MERGE_BATCH_SIZE)
    )
    return itertools.chain.from_iterable(merge_sorted_runs([*runs, last_run], descending))


def merge_sorted_runs(runs: list[BatchIterator], descending: bool) -> BatchIterator:
    """Merge `runs` like `heapq.merge`, but in batches, so that `sorted` does the comparisons."""
    precedes = gt if descending else lt
    head_batches = {run: batch for run in runs if (batch := next(run, None))}
    while head_batches:
        # No unread record precedes the last record of the bounding run's batch.
        bounding_run = (max if descending else min)(
            head_batches, key=lambda run: head_batches[run][-1][0]
        )
        bound_key = head_batches[bounding_run][-1][0]
        output_batch, is_after_bounding_run = [], False
        for run, batch in list(head_batches.items()):
            if run is bounding_run:
                end, is_after_bounding_run = len(batch), True
            elif is_after_bounding_run:  # Equal keys stay in the order of their runs.
                end = bisect(batch, False, key=lambda pair: not precedes(pair[0], bound_key))
            else:
                end = bisect(batch, False, key=lambda pair: precedes(bound_key, pair[0]))
            output_batch += batch[:end]
            del batch[:end]
            batch += () if batch else next(run, ())
            if not batch:
                del head_batches[run]
        yield sorted(output_batch, key=_get_key, reverse=descending)
