"""The source nodes of a plan, which read collections and files."""

from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import pairwise

from oop_engine.capture.input_reader import PartitionKey
from oop_engine.capture.operators import allocate_step_id
from oop_engine.lineage import Origin, Step, get_partition_origin
from oop_engine.runtime.formats import input_splits, text_files
from oop_engine.runtime.formats.input_splits import FileSplit, InputFile
from oop_engine.runtime.formats.record_origins import (
    LineOriginResolver,
    compute_collection_bounds,
    compute_range_bounds,
    create_collection_step,
    format_file_step_name,
)
from oop_engine.runtime.scheduler.plan import PlanNode
from oop_engine.runtime.scheduler.task_planner import TaskPlanner
from oop_engine.runtime.storage.blocks import BlockSerializer, BlockWriter, TemporaryBlockFile
from oop_engine.runtime.task.partition_readers import BlockReader, RangeReader
from oop_engine.runtime.task.task_runner import PartitionReader

MAX_INLINE_COLLECTION_BYTES = 1 << 16


class EmptyNode(PlanNode):
    """A source with no partitions."""

    def __init__(self) -> None:
        self.step = Step(allocate_step_id(), "emptyRDD()")
        self.partition_count = 0


class RangeNode(PlanNode):
    """A parallelized `range`, which is sliced without being materialized."""

    def __init__(self, numbers: range, slice_count: int) -> None:
        self._numbers = numbers
        self._bounds = compute_range_bounds(len(numbers), slice_count)
        self.step = create_collection_step(self._bounds)
        self.partition_count = slice_count

    def plan_partition(self, partition: int, planner: TaskPlanner) -> PartitionReader:
        start, end = self._bounds[partition : partition + 2]
        return RangeReader(self.get_partition_key(partition), self._numbers[start:end])


class CollectionNode(PlanNode):
    """A parallelized collection, pickled immediately so that later mutations do not affect it."""

    def __init__(
        self,
        records: Iterable[object],
        slice_count: int,
        max_batch_size: int,
        serializer: BlockSerializer,
        path: str,
    ) -> None:
        items = records if type(records) is list else list(records)
        bounds = compute_collection_bounds(len(items), slice_count, max_batch_size)
        self.step = create_collection_step(bounds)
        self.partition_count = slice_count
        self._file = TemporaryBlockFile(path)
        with BlockWriter(path, MAX_INLINE_COLLECTION_BYTES) as writer:
            self._blocks = [
                [
                    writer.write_block(data, len(batch))
                    for batch, data in serializer.serialize_batches(items[start:end])
                ]
                for start, end in pairwise(bounds)
            ]

    def plan_partition(self, partition: int, planner: TaskPlanner) -> PartitionReader:
        return BlockReader(self.get_partition_key(partition), self._blocks[partition])


class _LazyFileListing:
    """Lists the input files once, and as late as Spark does: when partitions are first needed."""

    def __init__(self, patterns: list[str], min_partitions: int) -> None:
        self._patterns = patterns
        self._min_partitions = min_partitions

    @cached_property
    def files(self) -> list[InputFile]:
        return input_splits.list_files(self._patterns, skip_directories=True)

    @cached_property
    def splits(self) -> list[FileSplit]:
        files = input_splits.list_files(self._patterns)
        return input_splits.split_files(files, self._min_partitions)


class SplitFileNode(PlanNode):
    """A file source with one partition per input split."""

    def __init__(
        self,
        method: str,
        paths: str,
        min_partitions: int,
        create_reader: Callable[[PartitionKey, FileSplit], PartitionReader],
    ) -> None:
        patterns = input_splits.parse_glob_patterns(paths, method)
        file_listing = self._listing = _LazyFileListing(patterns, min_partitions)
        self._create_reader = create_reader
        self._line_resolver = LineOriginResolver(
            lambda: file_listing.splits,
            lambda index: text_files.count_lines(file_listing.splits[index]),
        )
        get_origin = self._line_resolver if method == "textFile" else get_partition_origin
        self.step = Step(allocate_step_id(), format_file_step_name(method, paths), (), get_origin)

    @cached_property
    def partition_count(self) -> int:
        return len(self._listing.splits)

    def plan_partition(self, partition: int, planner: TaskPlanner) -> PartitionReader:
        planner.line_counts[self.step.id] = self._line_resolver.line_counts
        split = self._listing.splits[partition]
        return self._create_reader(self.get_partition_key(partition), split)


class WholeFileNode(PlanNode):
    """A file source with one record per file."""

    def __init__(
        self,
        method: str,
        paths: str,
        text_type: type[str] | type[bytes] | None,
        get_partition_bytes: Callable[[list[InputFile]], int],
    ) -> None:
        patterns = input_splits.parse_glob_patterns(paths, method)
        file_listing = self._listing = _LazyFileListing(patterns, 1)
        self._text_type = text_type
        self._get_partition_bytes = get_partition_bytes
        name = format_file_step_name(method, paths)
        self.step = Step(
            allocate_step_id(), name, (), lambda index: Origin(file=file_listing.files[index].path)
        )

    @cached_property
    def _file_ranges(self) -> list[range]:
        files = self._listing.files
        return input_splits.pack_files(files, self._get_partition_bytes(files))

    @cached_property
    def partition_count(self) -> int:
        return len(self._file_ranges)

    def plan_partition(self, partition: int, planner: TaskPlanner) -> PartitionReader:
        files = tuple(
            (index, self._listing.files[index].path) for index in self._file_ranges[partition]
        )
        return text_files.WholeFileReader(self.step.id, files, self._text_type)
