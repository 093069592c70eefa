"""Writes the map output of a shuffle."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from oop_engine.runtime.storage.blocks import TARGET_BATCH_BYTES, Block, BlockWriter
from oop_engine.runtime.task.task_runner import TaskRunner


class ShuffleWriter(NamedTuple):
    """Writes the `(bucket, flat_pairs)` output of a `PARTITION_BY_KEY` operator as blocks."""

    max_inline_bytes: int

    def write_partition(self, records: Iterator[Any], runner: TaskRunner) -> dict[int, list[Block]]:
        buckets: dict[int, list[Block]] = {}
        pairs_per_block = 256
        with BlockWriter(runner.output_path, self.max_inline_bytes) as writer:
            for bucket, flat_pairs in records:
                blocks = buckets.setdefault(bucket, [])
                start = 0
                while batch := flat_pairs[start : start + 2 * pairs_per_block]:
                    data = runner.serializer.serialize_batch(batch)
                    blocks.append(writer.write_block(data, len(batch) // 2))
                    start += len(batch)
                    pairs_per_block = max(1, len(batch) * 2 * TARGET_BATCH_BYTES // len(data))
        return buckets
