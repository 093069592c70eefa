"""Reads shuffled data as plain, grouped or joined pairs.

A shuffle block is a flat list, `[key, value, key, value, ...]`, which pickles faster than pairs.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from oop_engine.capture.grouped_values import GroupedValues
from oop_engine.capture.input_reader import PartitionKey, RecordBatch
from oop_engine.capture.operator_chain import flatten_batches
from oop_engine.runtime.shuffle.partitioner import portable_hash
from oop_engine.runtime.storage.blocks import (
    Block,
    BlockSerializer,
    BlockWriter,
    TemporaryBlockFile,
)
from oop_engine.runtime.storage.size_estimator import estimate_memory_bytes
from oop_engine.runtime.task.partition_readers import iter_rereadable_batches
from oop_engine.runtime.task.task_runner import PartitionPlan, TaskRunner
from oop_engine.values.arguments import MISSING


class ResultIterable[T](GroupedValues, Iterable[T]):
    """The values of one key. As in PySpark, it has a length but is not a list."""

    __slots__ = ("data",)

    def __init__(self, data: list[T]) -> None:
        self.data = data

    def __iter__(self) -> Iterator[T]:
        return iter(self.data)

    def __len__(self) -> int:
        return len(self.data)

    def __reduce__(self) -> tuple[object, ...]:
        return ResultIterable, (self.data,)

    def __repr__(self) -> str:
        return f"ResultIterable({self.data!r})"


class ShuffleInput(NamedTuple):
    """The blocks that one parent RDD contributes to a partition."""

    blocks: Sequence[Block]
    is_flat: bool = True
    """False if the RDD already had the required partitioner, so its blocks contain tuples."""

    def load_pairs(self, block: Block, serializer: BlockSerializer) -> Iterable[tuple[Any, Any]]:
        items = iter(serializer.load_block(block))
        return zip(items, items, strict=True) if self.is_flat else items


class ShufflePairReader(NamedTuple):
    """Reads the key-value pairs of one shuffle partition without grouping them."""

    partition_key: PartitionKey
    shuffle_input: ShuffleInput
    is_aggregated: bool
    """Whether the consumer aggregates by key, and so needs spill partitions that fit in memory."""

    def read_batches(self, runner: TaskRunner) -> Iterator[RecordBatch]:
        inputs = [self.shuffle_input]
        spill_partitions = (
            _iter_spill_partitions(inputs, runner) if self.is_aggregated else [inputs]
        )
        for (shuffle_input,) in spill_partitions:
            for block_number, block in enumerate(shuffle_input.blocks, 1):
                load_records = partial(_load_pair_sequence, shuffle_input, block, runner.serializer)
                is_last = block_number == len(shuffle_input.blocks)
                yield RecordBatch(
                    self.partition_key, load_records(), load_records, is_key_boundary=is_last
                )


def _load_pair_sequence(
    shuffle_input: ShuffleInput, block: Block, serializer: BlockSerializer
) -> Sequence[object]:
    items = serializer.load_block(block)
    return _FlatPairSequence(items) if shuffle_input.is_flat else items


class _FlatPairSequence(Sequence[Any]):
    """A view of a flat list that creates each pair on access, so that a merge retains no pairs."""

    def __init__(self, flat_pairs: list[object]) -> None:
        self._flat_pairs = flat_pairs

    def __len__(self) -> int:
        return len(self._flat_pairs) // 2

    def __iter__(self) -> Iterator[object]:
        items = iter(self._flat_pairs)
        return zip(items, items, strict=False)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        return self._flat_pairs[2 * index], self._flat_pairs[2 * index + 1]


class RepartitionReader(NamedTuple):
    """Reads the output of `repartition`, in which each value is a list of records."""

    partition_key: PartitionKey
    shuffle_input: ShuffleInput

    def read_batches(self, runner: TaskRunner) -> Iterator[RecordBatch]:
        for block in self.shuffle_input.blocks:
            load_records = partial(self._load_records, block, runner.serializer)
            yield RecordBatch(self.partition_key, load_records(), load_records)

    def _load_records(self, block: Block, serializer: BlockSerializer) -> list[object]:
        return list(flatten_batches(serializer.load_block(block)[1::2]))


class CoGroupReader(NamedTuple):
    """Groups or joins the pairs of `shuffle_inputs` by key."""

    partition_key: PartitionKey
    shuffle_inputs: tuple[ShuffleInput, ...]
    method: str
    """The name of the RDD method."""

    @classmethod
    def from_inputs(
        cls, method: str, partition_key: PartitionKey, *shuffle_inputs: ShuffleInput
    ) -> CoGroupReader:
        return cls(partition_key, shuffle_inputs, method)

    def read_batches(self, runner: TaskRunner) -> Iterator[RecordBatch]:
        return iter_rereadable_batches(self.partition_key, self._iter_records, runner)

    def _iter_records(self, runner: TaskRunner) -> Iterator[object]:
        return flatten_batches(
            self._group_spill_partition(shuffle_inputs, runner.serializer)
            for shuffle_inputs in _iter_spill_partitions(self.shuffle_inputs, runner)
        )

    def _group_spill_partition(
        self, shuffle_inputs: Sequence[ShuffleInput], serializer: BlockSerializer
    ) -> Iterable[object]:
        tables = [_build_hash_table(shuffle_input, serializer) for shuffle_input in shuffle_inputs]
        if self.method == "groupByKey":
            return zip(tables[0], map(ResultIterable, tables[0].values()), strict=True)
        if self.method == "join":
            left, right = tables
            return (
                (k, (v, w))
                for k, values in left.items()
                if k in right
                for v in values
                for w in right[k]
            )
        keys = dict.fromkeys(flatten_batches(tables))
        if self.method == "cogroup":
            return (
                (k, tuple([ResultIterable(table.get(k) or []) for table in tables])) for k in keys
            )
        left, right = tables
        left_default = () if self.method == "leftOuterJoin" else (None,)
        right_default = () if self.method == "rightOuterJoin" else (None,)
        return (
            (k, (v, w))
            for k in keys
            for v in left.get(k, left_default)
            for w in right.get(k, right_default)
        )


def _build_hash_table(
    shuffle_input: ShuffleInput, serializer: BlockSerializer
) -> dict[object, list[object]]:
    table = defaultdict(list)
    for block in shuffle_input.blocks:
        for key, value in shuffle_input.load_pairs(block, serializer):
            table[key].append(value)
    return table


def _iter_spill_partitions(
    shuffle_inputs: Sequence[ShuffleInput], runner: TaskRunner
) -> Iterator[Sequence[ShuffleInput]]:
    """Yield `shuffle_inputs` split by key hash into spill partitions that fit in memory.

    If their estimated size is below the memory limit, yield them unchanged and write nothing.
    """
    all_blocks = flatten_batches(shuffle_input.blocks for shuffle_input in shuffle_inputs)
    spill_count = estimate_memory_bytes(all_blocks) // runner.stage.properties.memory_limit
    if not spill_count:
        yield shuffle_inputs
        return
    spill_count = min(2 * spill_count + 1, 500)
    spill_file = create_spill_file(runner.stage.properties.directory)
    spill_partitions: list[list[list[Block]]] = [
        [[] for _ in shuffle_inputs] for _ in range(spill_count)
    ]
    with BlockWriter(spill_file.path) as writer:
        for input_index, shuffle_input in enumerate(shuffle_inputs):
            for block in shuffle_input.blocks:
                buckets = defaultdict[int, list[Any]](list)
                previous_key: object = MISSING
                bucket: list[object] = []
                for pair in shuffle_input.load_pairs(block, runner.serializer):
                    if pair[0] is not previous_key:  # A frequent key is often the same object.
                        previous_key = pair[0]
                        # Rehash, since all these hashes are equal modulo the partition count.
                        bucket = buckets[hash((portable_hash(previous_key),)) % spill_count]
                    bucket += pair
                for spill_index, flat_pairs in buckets.items():
                    data = runner.serializer.serialize_batch(flat_pairs)
                    spilled_block = writer.write_block(data, len(flat_pairs) // 2)
                    spill_partitions[spill_index][input_index].append(spilled_block)
    runner.spill_files.append(spill_file)
    yield from (
        [ShuffleInput(blocks) for blocks in spill_partition] for spill_partition in spill_partitions
    )


def create_spill_file(directory: str) -> TemporaryBlockFile:
    return TemporaryBlockFile(os.path.join(directory, f"spill-{os.urandom(8).hex()}"))


class RecomputedReader(NamedTuple):
    """Reads the output of built-in operators, such as a sort, and recomputes it to re-read it."""

    partition_key: PartitionKey
    partition_plan: PartitionPlan

    def read_batches(self, runner: TaskRunner) -> Iterator[RecordBatch]:
        return iter_rereadable_batches(
            self.partition_key, lambda runner: runner.compute_partition(self.partition_plan), runner
        )
