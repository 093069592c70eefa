"""Partition readers for ranges, stored blocks and combinations of other partitions."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice, product
from typing import NamedTuple

from oop_engine.capture.input_reader import PartitionKey, RecordBatch
from oop_engine.errors import OopError
from oop_engine.runtime.storage.blocks import Block
from oop_engine.runtime.task.task_runner import PartitionPlan, TaskRunner
from oop_engine.values import serializer


class RangeReader(NamedTuple):
    """Reads one slice of a parallelized `range`."""

    partition_key: PartitionKey
    numbers: range

    def read_batches(self, runner: TaskRunner) -> Iterator[RecordBatch]:
        yield RecordBatch(self.partition_key, self.numbers)


class BlockReader(NamedTuple):
    """Reads the stored blocks of a parallelized collection or of a cached partition."""

    partition_key: PartitionKey
    blocks: Sequence[Block]

    def read_batches(self, runner: TaskRunner) -> Iterator[RecordBatch]:
        for block in self.blocks:
            load_records = partial(runner.serializer.load_block, block)
            yield RecordBatch(self.partition_key, load_records(), load_records)


class ConcatReader(NamedTuple):
    """Reads several parent partitions in sequence, for `union` and `coalesce`."""

    partition_key: PartitionKey
    parent_plans: tuple[PartitionPlan, ...]

    def read_batches(self, runner: TaskRunner) -> Iterator[RecordBatch]:
        has_computed_parent = any(
            parent_plan.layers
            or isinstance(parent_plan.reader, ConcatReader | ZipReader | CartesianReader)
            for parent_plan in self.parent_plans
        )
        for parent_plan in self.parent_plans:
            for batch in _read_parent_batches(parent_plan, self.partition_key, runner):
                yield batch._replace(can_prefetch=not has_computed_parent)


class ZipReader(NamedTuple):
    """Pairs the records of two parent partitions by index."""

    partition_key: PartitionKey
    left: PartitionPlan
    right: PartitionPlan

    def read_batches(self, runner: TaskRunner) -> Iterator[RecordBatch]:
        return copy_into_batches(self.partition_key, self._iter_pairs(runner), runner)

    def _iter_pairs(self, runner: TaskRunner) -> Iterator[tuple[object, object]]:
        end_marker = object()
        right_records = runner.compute_partition(self.right)
        for left in runner.compute_partition(self.left):
            if (right := next(right_records, end_marker)) is end_marker:
                break
            yield left, right
        else:
            if next(right_records, end_marker) is end_marker:
                return
        raise OopError("zip requires RDDs with the same number of records in each partition")


class CartesianReader(NamedTuple):
    """Reads the Cartesian product of two parent partitions."""

    partition_key: PartitionKey
    left: PartitionPlan
    right: PartitionPlan

    def read_batches(self, runner: TaskRunner) -> Iterator[RecordBatch]:
        return copy_into_batches(self.partition_key, self._iter_pairs(runner), runner)

    def _iter_pairs(self, runner: TaskRunner) -> Iterator[tuple[object, object]]:
        right_records = None
        for left_batch in _read_parent_batches(self.left, self.partition_key, runner):
            if right_records is None:
                right_records = list(runner.compute_partition(self.right))
            yield from product(left_batch.records, right_records)


def _read_parent_batches(
    partition_plan: PartitionPlan, partition_key: PartitionKey, runner: TaskRunner
) -> Iterator[RecordBatch]:
    if partition_plan.layers:
        return copy_into_batches(partition_key, runner.compute_partition(partition_plan), runner)
    return partition_plan.reader.read_batches(runner)


def copy_into_batches(
    partition_key: PartitionKey, records: Iterable[object], runner: TaskRunner
) -> Iterator[RecordBatch]:
    """Yield batches of pickled copies of `records`, as Spark does between Python pipelines."""
    for _, data in runner.serializer.serialize_batches(records, initial_batch_size=1):
        load_records = partial(serializer.deserialize_object, data, runner.serializer.in_worker)
        yield RecordBatch(partition_key, load_records(), load_records, can_prefetch=False)


def iter_rereadable_batches(
    partition_key: PartitionKey,
    produce_records: Callable[[TaskRunner], Iterable[object]],
    runner: TaskRunner,
) -> Iterator[RecordBatch]:
    """Yield the output of `produce_records` in batches that can be re-read after a failure.

    A re-read calls `produce_records` again, so it must not run user code.
    """
    reread_iterator: Iterator[tuple[int, list[object]]] | None = None
    recent_batches: dict[int, list[object]] = {}

    def reread_batch(batch_index: int) -> list[object]:
        nonlocal reread_iterator
        reread_iterator = reread_iterator or enumerate(
            _split_into_batches(produce_records(runner.copy_with_null_recorder()))
        )
        while batch_index not in recent_batches:
            current_index, records = next(reread_iterator)
            recent_batches[current_index] = records
            recent_batches.pop(current_index - 3, None)
        return recent_batches[batch_index]

    for batch_index, records in enumerate(_split_into_batches(produce_records(runner))):
        yield RecordBatch(partition_key, records, partial(reread_batch, batch_index))


def _split_into_batches[T](records: Iterable[T]) -> Iterator[list[T]]:
    iterator = iter(records)
    return iter(lambda: list(islice(iterator, 512)), [])
