"""Traces output records back to their source records, or source records to their outputs."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

from oop_engine.api.rdd import RDD
from oop_engine.errors import Unsupported
from oop_engine.lineage import Origin
from oop_engine.probes.fingerprint import compute_partition_fingerprint
from oop_engine.probes.tagged_rdd import (
    collect_matching_tags,
    filter_tagged_records,
    select_records_by_position,
)
from oop_engine.redaction.redactor import create_redactor_for_values, format_redacted_line
from oop_engine.runtime.formats.input_splits import convert_url_to_path
from oop_engine.text_format import escape_text, format_count
from pytest_oop.checks.isolated_scope import IsolatedPolicyScope
from pytest_oop.checks.trace.tagged_pipeline import build_tagged_pipeline, get_rdd_call
from pytest_oop.spark.rdd.rdd_lineage import get_rdd_step, is_rdd

type RecordPredicate = Callable[[Any], object]

_MAX_DISPLAYED_RECORDS = 10


class TracedRecord(NamedTuple):
    """A record and its origin. The repr is redacted."""

    record: Any
    origin: Origin

    def __repr__(self) -> str:
        record = format_redacted_line(create_redactor_for_values([self.record]), self.record)
        return f"<Traced {escape_text(str(self.origin))}   {record}>"


class Trace(list[TracedRecord]):
    """Records with their origins, in order. The repr is redacted."""

    @property
    def records(self) -> list[Any]:
        return [traced_record.record for traced_record in self]

    @property
    def origins(self) -> list[Origin]:
        return [traced_record.origin for traced_record in self]

    def __repr__(self) -> str:
        displayed = self[:_MAX_DISPLAYED_RECORDS]
        redactor = create_redactor_for_values(traced_record.record for traced_record in displayed)
        lines = [
            f"{escape_text(str(origin))}   {format_redacted_line(redactor, record)}"
            for record, origin in displayed
        ]
        if len(self) > _MAX_DISPLAYED_RECORDS:
            lines.append(f"... and {len(self) - _MAX_DISPLAYED_RECORDS:,} more")
        return "\n    ".join([f"<Trace of {format_count(len(self), 'record')}", *lines]) + ">"


def trace_records(
    rdd: RDD[object], when: RecordPredicate | None = None, source: RecordPredicate | None = None
) -> Trace:
    """Trace the records of `rdd` in one direction.

    Return the source records of the outputs that match `when`, or the outputs derived from the
    source records that match `source`.
    """
    if not is_rdd(rdd):
        raise TypeError(f"trace needs an RDD, not {type(rdd).__name__}")
    if (when is None) == (source is None):
        raise TypeError("give either when, to go back from outputs, or source, to go forwards")
    if not callable(predicate := source if when is None else when):
        raise TypeError(f"trace needs a function of a record, not {type(predicate).__name__}")
    with IsolatedPolicyScope():
        expected_fingerprint = _compute_rdd_fingerprint(rdd)
    with IsolatedPolicyScope():
        tagged_rdd, source_rdds = build_tagged_pipeline(rdd, source)
        if _compute_rdd_fingerprint(tagged_rdd.map(itemgetter(0))) != expected_fingerprint:
            raise Unsupported(
                "this RDD cannot be traced, since rebuilding it gave other records. One of its "
                "functions is random, or refers to a variable that has changed since it was built."
            )
        # Predicates run as partition functions, whose errors no policy ignores.
        if when is None:
            outputs = tagged_rdd.mapPartitionsWithIndex(filter_tagged_records).collect()
            return Trace(
                TracedRecord(record, Origin(partition=partition, position=position))
                for partition, position, record in outputs
            )
        tags = tagged_rdd.mapPartitions(partial(collect_matching_tags, when)).collect()
    requested_positions = defaultdict[int, dict[int, set[int]]](dict)
    for source_index, partition, position in tags:
        requested_positions[source_index].setdefault(partition, set()).add(position)
    return Trace(
        traced_record
        for index in sorted(requested_positions)
        for traced_record in _read_source_records(source_rdds[index], requested_positions[index])
    )


def _compute_rdd_fingerprint[T](rdd: RDD[T]) -> int:
    return sum(rdd.mapPartitions(compute_partition_fingerprint).collect())


def _read_source_records(
    source_rdd: RDD[Any], requested_positions: dict[int, set[int]]
) -> Iterator[TracedRecord]:
    """Yield the records of `source_rdd` at `requested_positions`, which is keyed by partition."""
    select_records = partial(select_records_by_position, requested_positions)
    matches: list[tuple[int, int, Any]] = source_rdd.mapPartitionsWithIndex(
        select_records
    ).collect()
    if get_rdd_call(source_rdd).method in ("wholeTextFiles", "binaryFiles"):
        for *_, record in matches:
            yield TracedRecord(record, Origin(file=_convert_url_to_path(os.fsdecode(record[0]))))
        return
    first_origins = {
        partition: get_rdd_step(source_rdd).get_first_origin(partition)
        for partition in requested_positions
    }
    for partition, position, record in matches:
        yield TracedRecord(record, first_origins[partition].add_offset(position))


def _convert_url_to_path(url: str) -> str:
    return os.path.normpath(convert_url_to_path(url)) if url.startswith("file:") else url
