"""Reimplements RDD methods on records that are tagged with their source records.

Each method has PySpark's signature and uses the same underlying operation, so partitions and their
order match the real pipeline. A method that is not defined here cannot be traced.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from copy import deepcopy
from itertools import chain
from typing import Any, NamedTuple

from oop_engine.capture.error_handler import HandledFunction
from oop_engine.errors import Unsupported

type Function = Callable[..., Any]
type BackendRDD = Any
"""An RDD of PySpark or of the embedded engine, neither of which this module may import."""


class SourceTag(NamedTuple):
    source_index: int
    partition: int
    position: int


type SourceTags = Collection[SourceTag]
type TaggedRecord = tuple[Any, SourceTags]


def tag_source_records(
    source_index: int, predicate: Function | None, partition: int, records: Iterator[object]
) -> Iterator[TaggedRecord]:
    """Tag each of `records` with its position. Those that `predicate` rejects get no tag."""
    for position, record in enumerate(records):
        is_selected = predicate is None or predicate(record)
        yield record, (SourceTag(source_index, partition, position),) if is_selected else ()


def collect_matching_tags(
    predicate: Function, tagged_records: Iterator[TaggedRecord]
) -> set[SourceTag]:
    return {tag for record, tags in tagged_records if predicate(record) for tag in tags}


def filter_tagged_records(
    partition: int, tagged_records: Iterator[TaggedRecord]
) -> Iterator[tuple[int, int, object]]:
    return (
        (partition, position, record)
        for position, (record, tags) in enumerate(tagged_records)
        if tags
    )


def select_records_by_position[T](
    positions_by_partition: dict[int, set[int]], partition: int, records: Iterator[T]
) -> Iterator[tuple[int, int, T]]:
    if positions := positions_by_partition.get(partition):
        yield from (
            (partition, position, record)
            for position, record in enumerate(records)
            if position in positions
        )


class Tagged:
    """An RDD proxy. `tagged_records` is an RDD of `(record, tags)` pairs."""

    def __init__(self, tagged_records: BackendRDD) -> None:
        self.tagged_records = tagged_records

    def _map_tagged_records(
        self, function: Function, preserves_partitioning: bool = False
    ) -> Tagged:
        return Tagged(self.tagged_records.map(function, preserves_partitioning))

    @property
    def _keyed_values(self) -> BackendRDD:
        """An RDD of `(key, (value, tags))`, for the methods that operate on keys."""
        return self.tagged_records.map(_move_tags_to_value, True)

    # Per-record transformations.

    def map(self, f: Function, preservesPartitioning: bool = False) -> Tagged:
        return self._map_tagged_records(
            lambda tagged: (f(tagged[0]), tagged[1]), preservesPartitioning
        )

    def flatMap(self, f: Function, preservesPartitioning: bool = False) -> Tagged:
        function = _buffer_handled_outputs(f)

        def iter_tagged_outputs(tagged_record: TaggedRecord) -> Iterable[TaggedRecord]:
            return ((output, tagged_record[1]) for output in function(tagged_record[0]))

        return Tagged(self.tagged_records.flatMap(iter_tagged_outputs, preservesPartitioning))

    def filter(self, f: Function) -> Tagged:
        return Tagged(self.tagged_records.filter(lambda tagged_record: f(tagged_record[0])))

    def keyBy(self, f: Function) -> Tagged:
        return self.map(lambda record: (f(record), record))

    def keys(self) -> Tagged:
        return self.map(lambda pair: pair[0])

    def values(self) -> Tagged:
        return self.map(lambda pair: pair[1])

    def mapValues(self, f: Function) -> Tagged:
        return self.map(lambda pair: (pair[0], f(pair[1])), True)

    def flatMapValues(self, f: Function) -> Tagged:
        function = _buffer_handled_outputs(f)
        return self.flatMap(lambda pair: ((pair[0], value) for value in function(pair[1])), True)

    # Transformations that repartition, sample, sort or index records.

    def union(self, other: Tagged) -> Tagged:
        return Tagged(self.tagged_records.union(other.tagged_records))

    __add__ = union

    def coalesce(self, *args: object, **kwargs: object) -> Tagged:
        return Tagged(self.tagged_records.coalesce(*args, **kwargs))

    def repartition(self, numPartitions: int) -> Tagged:
        return Tagged(self.tagged_records.repartition(numPartitions))

    def sample(self, withReplacement: bool, fraction: float, seed: int | None = None) -> Tagged:
        seed = _require_seed(seed, "sample")
        return Tagged(self.tagged_records.sample(withReplacement, fraction, seed))

    def sampleByKey(
        self, withReplacement: bool, fractions: object, seed: int | None = None
    ) -> Tagged:
        seed = _require_seed(seed, "sampleByKey")
        return _drop_keys(self._keyed_records.sampleByKey(withReplacement, fractions, seed))

    @property
    def _keyed_records(self) -> BackendRDD:
        """An RDD of `(key, (record, tags))`, for methods that preserve a pair's own type."""
        return self.tagged_records.map(lambda tagged: (tagged[0][0], tagged), True)

    def partitionBy(self, *args: object, **kwargs: object) -> Tagged:
        return _move_tags_to_record(self._keyed_values.partitionBy(*args, **kwargs))

    def sortByKey(self, *args: object, **kwargs: object) -> Tagged:
        return _move_tags_to_record(self._keyed_values.sortByKey(*args, **kwargs))

    def repartitionAndSortWithinPartitions(self, *args: object, **kwargs: object) -> Tagged:
        sorted_pairs = self._keyed_values.repartitionAndSortWithinPartitions(*args, **kwargs)
        return _move_tags_to_record(sorted_pairs)

    def sortBy(self, keyfunc: Function, *args: object, **kwargs: object) -> Tagged:
        return Tagged(
            self.tagged_records.sortBy(lambda tagged: keyfunc(tagged[0]), *args, **kwargs)
        )

    def zipWithIndex(self) -> Tagged:
        return Tagged(self.tagged_records.zipWithIndex().map(_attach_index))

    def zipWithUniqueId(self) -> Tagged:
        return Tagged(self.tagged_records.zipWithUniqueId().map(_attach_index))

    # Transformations that combine several records into one.

    def zip(self, other: Tagged) -> Tagged:
        return Tagged(self.tagged_records.zip(other.tagged_records).map(_merge_into_tuple))

    def cartesian(self, other: Tagged) -> Tagged:
        return Tagged(self.tagged_records.cartesian(other.tagged_records).map(_merge_into_tuple))

    def glom(self) -> Tagged:
        return Tagged(self.tagged_records.glom().map(_merge_into_list))

    def combineByKey(
        self,
        createCombiner: Function,
        mergeValue: Function,
        mergeCombiners: Function,
        *args: object,
        **kwargs: object,
    ) -> Tagged:
        def create_combiner(tagged_record: TaggedRecord) -> TaggedRecord:
            return createCombiner(tagged_record[0]), set(tagged_record[1])

        merge_functions = _wrap_merge_function(mergeValue), _wrap_merge_function(mergeCombiners)
        pairs = self._keyed_values.combineByKey(create_combiner, *merge_functions, *args, **kwargs)
        return _move_tags_to_record(pairs)

    def reduceByKey(self, func: Function, *args: object, **kwargs: object) -> Tagged:
        return self.combineByKey(lambda value: value, func, func, *args, **kwargs)

    def aggregateByKey(
        self,
        zeroValue: object,
        seqFunc: Function,
        combFunc: Function,
        *args: object,
        **kwargs: object,
    ) -> Tagged:
        def create_combiner(value: object) -> object:
            return seqFunc(deepcopy(zeroValue), value)

        return self.combineByKey(create_combiner, seqFunc, combFunc, *args, **kwargs)

    def foldByKey(
        self, zeroValue: object, func: Function, *args: object, **kwargs: object
    ) -> Tagged:
        return self.aggregateByKey(zeroValue, func, func, *args, **kwargs)

    def distinct(self, numPartitions: int | None = None) -> Tagged:
        return self._key_by_record().reduceByKey(lambda first, _: first, numPartitions).keys()

    def _key_by_record(self) -> Tagged:
        return self.map(lambda record: (record, None))

    def groupByKey(self, *args: object, **kwargs: object) -> Tagged:
        groups = self._keyed_values.groupByKey(*args, **kwargs)
        return _move_tags_to_record(groups.mapValues(_merge_group_tags))

    def groupBy(self, f: Function, *args: object, **kwargs: object) -> Tagged:
        return self.keyBy(f).groupByKey(*args, **kwargs)

    def cogroup(self, other: Tagged, numPartitions: int | None = None) -> Tagged:
        groups = self._keyed_values.cogroup(other._keyed_values, numPartitions)
        return _move_tags_to_record(groups.mapValues(_merge_cogroup_tags))

    def groupWith(self, other: Tagged, *others: Tagged) -> Tagged:
        keyed_rdds = [rdd._keyed_values for rdd in (other, *others)]
        groups = self._keyed_values.groupWith(*keyed_rdds)
        return _move_tags_to_record(groups.mapValues(_merge_cogroup_tags))

    def join(self, other: Tagged, numPartitions: int | None = None) -> Tagged:
        return _merge_join_tags(self._keyed_values.join(other._keyed_values, numPartitions))

    def leftOuterJoin(self, other: Tagged, numPartitions: int | None = None) -> Tagged:
        pairs = self._keyed_values.leftOuterJoin(other._keyed_values, numPartitions)
        return _merge_join_tags(pairs)

    def rightOuterJoin(self, other: Tagged, numPartitions: int | None = None) -> Tagged:
        pairs = self._keyed_values.rightOuterJoin(other._keyed_values, numPartitions)
        return _merge_join_tags(pairs)

    def fullOuterJoin(self, other: Tagged, numPartitions: int | None = None) -> Tagged:
        pairs = self._keyed_values.fullOuterJoin(other._keyed_values, numPartitions)
        return _merge_join_tags(pairs)

    def subtractByKey(self, other: Tagged, numPartitions: int | None = None) -> Tagged:
        pairs = self._keyed_values.subtractByKey(other._keyed_values, numPartitions)
        return _move_tags_to_record(pairs)

    def subtract(self, other: Tagged, numPartitions: int | None = None) -> Tagged:
        return self._key_by_record().subtractByKey(other._key_by_record(), numPartitions).keys()

    def intersection(self, other: Tagged) -> Tagged:
        groups = self._key_by_record().cogroup(other._key_by_record())
        return groups.filter(lambda pair: all(pair[1])).keys()


def _buffer_handled_outputs(function: Function) -> Function:
    return function.with_buffered_outputs() if isinstance(function, HandledFunction) else function


def _require_seed(seed: int | None, method_name: str) -> int:
    if seed is None:
        raise Unsupported(
            f"{method_name} without a seed cannot be traced: a rerun would select different records"
        )
    return seed


def _move_tags_to_value(tagged_record: TaggedRecord) -> tuple[object, TaggedRecord]:
    (key, value), tags = tagged_record
    return key, (value, tags)


def _move_tags_to_record(pairs: BackendRDD) -> Tagged:
    return Tagged(pairs.map(lambda pair: ((pair[0], pair[1][0]), pair[1][1]), True))


def _drop_keys(pairs: BackendRDD) -> Tagged:
    return Tagged(pairs.map(lambda pair: pair[1], True))


def _attach_index(pair: tuple[TaggedRecord, int]) -> TaggedRecord:
    (record, tags), index = pair
    return (record, index), tags


def _merge_into_list(tagged_records: Iterable[TaggedRecord | None]) -> TaggedRecord:
    """Return the list of records and the union of their tags. An outer join may supply None."""
    padded_records = [tagged_record or (None, ()) for tagged_record in tagged_records]
    merged_tags = set(chain.from_iterable(tags for _, tags in padded_records))
    return [record for record, _ in padded_records], merged_tags


def _merge_into_tuple(tagged_records: Iterable[TaggedRecord | None]) -> TaggedRecord:
    records, tags = _merge_into_list(tagged_records)
    return tuple(records), tags


def _merge_join_tags(pairs: BackendRDD) -> Tagged:
    return _move_tags_to_record(pairs.mapValues(_merge_into_tuple))


def _merge_group_tags(tagged_records: Any) -> TaggedRecord:
    values, tags = _merge_into_list(tagged_records)
    return type(tagged_records)(values), tags  # The backend's own `ResultIterable`.


def _merge_cogroup_tags(groups: Iterable[Iterable[TaggedRecord]]) -> TaggedRecord:
    return _merge_into_tuple(map(_merge_group_tags, groups))


def _wrap_merge_function(function: Function) -> Function:
    def merge_with_tags(
        combiner: tuple[object, set[SourceTag]], tagged_record: TaggedRecord
    ) -> TaggedRecord:
        combiner[1].update(tagged_record[1])
        return function(combiner[0], tagged_record[0]), combiner[1]

    return merge_with_tags
