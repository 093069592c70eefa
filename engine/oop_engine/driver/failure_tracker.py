"""Tracks exactly how many records each operator received, and which ones failed.

A failure is identified by its operator, partition, position and record. Adding one twice has no
effect, which keeps the counts exact across retries, sampling passes and repeated actions.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from functools import partial
from typing import NamedTuple

from oop_engine.capture.failure_details import GroupDetails, InputRow, RecordDetails
from oop_engine.capture.input_reader import PartitionKey
from oop_engine.capture.task_messages import (
    FAILED,
    MAX_SNAPSHOTS_PER_GROUP,
    FailureBatch,
    GroupKey,
)
from oop_engine.driver.failure_index import FailureIndex
from oop_engine.driver.failures import FailedRecord, FailureSet, Group, SnapshotEntry
from oop_engine.driver.step_counter import StepCounter
from oop_engine.driver.task_report import TaskReport, iter_task_reports
from oop_engine.lineage import (
    DRIVER_PARTITION,
    Origin,
    Step,
    StepKind,
    compute_loss_fraction,
    get_partition_origin,
)
from oop_engine.values.record_serializer import unpack_records

_NO_DETAILS = RecordDetails()


class _PositionKey(NamedTuple):
    """The scope within which a position identifies a failure."""

    operator_id: int
    partition: int
    is_failed: bool
    driver_group: GroupKey | None
    """The driver numbers the failures that it finds separately for each group."""


class _TrackedBatch(NamedTuple):
    batch: FailureBatch
    new_rows: Sequence[int]
    """The indices of the batch's rows that the tracker did not already contain."""


class FailureTracker:
    """Deduplicated failures and input counts. A tracker is true if it has any failure.

    Records are compared only if it `spans_actions`: the source of one action does not change, but
    the record of a retried task may differ, as by a timestamp.
    """

    def __init__(self, spans_actions: bool = False) -> None:
        self._spans_actions = spans_actions
        self.ignored_count = 0
        """The number of ignored or skipped records."""
        self.complete_groups: frozenset[GroupKey] = frozenset()
        self.secrets: set[str] = set()
        """Secret values of the environments in which the jobs ran."""
        self.redaction_rules: frozenset[str] = frozenset()
        self.should_hide_records = False
        self.has_zip = False
        self.operator_hints: dict[int, str] = {}
        """By operator id: a hint for each of its groups."""
        self._counter = StepCounter()
        self._entries: dict[GroupKey, list[_TrackedBatch]] = {}
        self._snapshot_counts: Counter[GroupKey] = Counter()
        self._fallback_batches: dict[GroupKey, FailureBatch] = {}
        self._indexes: dict[_PositionKey, FailureIndex] = {}
        self._input_rows: dict[tuple[GroupKey, int, int], InputRow] = {}
        self._omitted_counts: Counter[GroupKey] = Counter()
        self._origins: dict[PartitionKey, Origin] = {}
        self._unresolved_sources: set[PartitionKey] = set()
        self._visited_reports: dict[int, TaskReport] = {}

    def __bool__(self) -> bool:
        return bool(self._entries)

    def get_group_keys(self, outcome: str) -> set[GroupKey]:
        return {key for key in self._entries if key.outcome == outcome}

    def find_new_rows(
        self, batch: FailureBatch, rows: Sequence[int] | None = None
    ) -> Sequence[int]:
        """Return the indices of the rows of `batch`, or those of `rows`, that are not added yet."""
        rows = range(len(batch.positions)) if rows is None else rows
        index = self._indexes.get(_get_position_key(batch))
        return rows if index is None else index.find_new_rows(batch, rows)

    def count_new_failures(self, baseline: FailureTracker) -> int:
        """Return the number of this tracker's ignored or skipped records that `baseline` lacks."""
        return sum(
            len(baseline.find_new_rows(batch, rows))
            for key, entries in self._entries.items()
            if key.outcome != FAILED
            for batch, rows in entries
        )

    def get_input_count(self, step_id: int) -> int:
        return self._counter.get_input_count(step_id)

    def list_failed_partitions(self, operator_id: int) -> list[int]:
        """Return the sorted partitions in which `operator_id` has failures."""
        return sorted({key.partition for key in self._indexes if key.operator_id == operator_id})

    def add_failure_batch(self, batch: FailureBatch, rows: Sequence[int] | None = None) -> None:
        """Add the new failures of `batch`, or only those among `rows`."""
        key = batch.group_key
        self.secrets |= batch.secrets
        self.add_fallback_snapshot(batch)
        if batch.source not in self._origins:
            self._unresolved_sources.add(batch.source)
        rows = self.find_new_rows(batch, rows)
        new_count, replaced_count = len(rows), 0
        if batch.omitted_count or key in self._omitted_counts:
            new_count += self._update_omitted_count(batch, len(rows))
        if rows:
            self._entries.setdefault(key, []).append(_TrackedBatch(batch, rows))
            self._snapshot_counts[key] += len(batch.snapshots)
            if batch.snapshots and self._snapshot_counts[key] >= MAX_SNAPSHOTS_PER_GROUP:
                self.complete_groups |= {key}
            new_index = FailureIndex(compares_records=self._spans_actions)
            index = self._indexes.setdefault(_get_position_key(batch), new_index)
            replaced_count = index.add_rows(batch, rows)
        if new_count and key.outcome != FAILED:
            self.ignored_count += new_count
            partition_key = PartitionKey(key.operator_id, batch.partition)
            self._counter.add_ignored_records(partition_key, new_count, replaced_count)

    def add_fallback_snapshot(self, batch: FailureBatch) -> None:
        """Keep the snapshot of `batch` in case none of the failures of its group has one."""
        if batch.snapshots:
            self._fallback_batches.setdefault(batch.group_key, batch)

    def set_input_row(self, batch: FailureBatch, row: int, input_row: InputRow) -> None:
        """Attach `input_row` to the failure at index `row` of `batch`."""
        self._input_rows[batch.group_key, batch.partition, batch.positions[row]] = input_row

    def _get_input_row(self, batch: FailureBatch, row: int) -> InputRow | None:
        return self._input_rows.get((batch.group_key, batch.partition, batch.positions[row]))

    def _update_omitted_count(self, batch: FailureBatch, new_count: int) -> int:
        """Keep the group's highest total, since each search may collect other rows of it.

        Return the change in the group's omitted count.
        """
        key = batch.group_key
        collected_count = sum(len(entry.new_rows) for entry in self._entries.get(key, ()))
        previous_count = self._omitted_counts[key]
        total = max(collected_count + previous_count, len(batch.positions) + batch.omitted_count)
        self._omitted_counts[key] = max(total - collected_count - new_count, 0)
        return self._omitted_counts[key] - previous_count

    def update_input_counts(self, input_counts: Mapping[PartitionKey, int]) -> None:
        self._counter.update_input_counts(input_counts)

    def set_minimum_loss_fraction(self, step_id: int, fraction: Fraction) -> None:
        """Set a lower bound on the loss fraction of `step_id`, regardless of its input count."""
        self._counter.set_minimum_loss_fraction(step_id, fraction)

    def compute_loss_fraction(self) -> Fraction:
        """Return the fraction of the data that was ignored or skipped on the worst path."""
        return self._counter.compute_loss_fraction()

    def add_task_reports(self, task_reports: list[TaskReport], lineage: Step) -> None:
        """Add the input counts of `task_reports` and their ancestors, and register `lineage`.

        Visited reports are skipped, so each iteration of an iterative job adds only its new ones.
        """
        for task_report in iter_task_reports(task_reports, self._visited_reports):
            self._counter.update_input_counts(task_report.metrics.input_counts)
            self._counter.update_value_counts(task_report.metrics.value_counts)
        self.register_lineage(lineage)
        for source in self._unresolved_sources:  # Not in any lineage, so do not search again.
            self._origins[source] = get_partition_origin(source.partition)
        self._unresolved_sources.clear()

    def register_lineage(self, lineage: Step) -> None:
        """Record the steps of `lineage`, and resolve origins while the input still exists."""
        known_ids = () if self._unresolved_sources else self._counter.steps
        steps = lineage.collect_ancestors(known_ids)
        for step in steps.values():
            self._counter.add_step(step)
            self.has_zip |= step.kind == StepKind.ZIP
        for source in sorted(self._unresolved_sources):
            if source.step_id in steps:
                self._origins[source] = steps[source.step_id].get_first_origin(source.partition)
                self._unresolved_sources.discard(source)

    def merge_tracker(self, tracker: FailureTracker) -> None:
        """Add the input counts and the ignored or skipped records of `tracker`."""
        for source, origin in tracker._origins.items():
            self._origins.setdefault(source, origin)
        for key, batch in tracker._fallback_batches.items():
            self._fallback_batches.setdefault(key, batch)
        for key, entries in tracker._entries.items():
            for batch, rows in entries if key.outcome != FAILED else ():
                self.add_failure_batch(batch, rows)
        self._input_rows |= tracker._input_rows
        self._counter.merge_counter(tracker._counter)
        self.has_zip |= tracker.has_zip
        self.operator_hints |= tracker.operator_hints
        self.secrets |= tracker.secrets
        self.redaction_rules |= tracker.redaction_rules
        self.should_hide_records |= tracker.should_hide_records

    def build_failure_set(self, *outcomes: str) -> FailureSet:
        """Return the current groups that have one of `outcomes`, largest first."""
        groups = [
            self._build_group(key, entries, step_details)
            for key in self._entries
            if key.outcome in outcomes
            for step_details, entries in self._split_entries_by_step(key).items()
        ]
        groups.sort(key=lambda group: (-group.count, group.first_sort_key))
        failure_counts: Counter[int] = Counter()
        for group in groups:
            failure_counts[group.operator_id] += group.count
        steps = self._counter.build_metrics(failure_counts)
        return FailureSet(
            tuple(groups),
            steps,
            compute_loss_fraction(steps),
            secrets=frozenset(self.secrets),
            redaction_rules=self.redaction_rules,
            should_hide_records=self.should_hide_records,
        )

    def _split_entries_by_step(
        self, key: GroupKey
    ) -> dict[GroupDetails | None, list[_TrackedBatch]]:
        """Split the failures of a UDF that several steps call, since each step has its own schema.

        Failures without an input row join those of the first step.
        """
        entries_by_step: dict[GroupDetails | None, list[_TrackedBatch]] = {}
        first_details: dict[GroupDetails, GroupDetails] = {}
        for entry in self._entries[key]:
            rows = entry.new_rows if self._input_rows else ()
            input_row = next(
                filter(None, (self._get_input_row(entry.batch, r) for r in rows)), None
            )
            details = input_row.details if input_row else None
            if details:  # Two searches of one step may give different hints.
                details = first_details.setdefault(details._replace(hints=()), details)
            entries_by_step.setdefault(details, []).append(entry)
        if len(entries_by_step) > 1 and (unmatched_entries := entries_by_step.pop(None, None)):
            next(iter(entries_by_step.values())).extend(unmatched_entries)
        return entries_by_step

    def _build_group(
        self, key: GroupKey, entries: list[_TrackedBatch], step_details: GroupDetails | None
    ) -> Group:
        entries.sort(key=lambda entry: _get_sort_key(entry.batch, entry.new_rows[0]))
        details = step_details or entries[0].batch.details
        snapshot_entries = [
            SnapshotEntry(self._get_origin(batch, row), snapshot)
            for batch, rows in entries
            for position, snapshot in batch.snapshots.items()
            if (row := bisect_left(batch.positions, position)) in rows
        ]
        # The rows that have snapshots were first recorded with a different error.
        if not snapshot_entries:
            fallback_batch = self._fallback_batches[key]
            snapshot = fallback_batch.snapshots[fallback_batch.positions[0]]
            snapshot_entries = [SnapshotEntry(self._get_origin(fallback_batch, 0), snapshot)]
        hints = [hint for entry in entries for hint in entry.batch.details.hints]
        hints += filter(None, [self.operator_hints.get(key.operator_id)])
        retained_count = sum(len(entry.new_rows) for entry in entries)
        return Group(
            key.operator_id,
            key.outcome,
            retained_count + self._omitted_counts[key],
            _get_sort_key(entries[0].batch, entries[0].new_rows[0]),
            tuple(snapshot_entries[:MAX_SNAPSHOTS_PER_GROUP]),
            partial(self._iter_failed_records, entries),
            any(entry.batch.may_be_mutated for entry in entries),
            retained_count,
            details._replace(hints=tuple(dict.fromkeys((*details.hints, *hints)))),
        )

    def _iter_failed_records(self, entries: list[_TrackedBatch]) -> Iterator[FailedRecord]:
        for batch, rows in entries:
            records = unpack_records(bytes(batch.packed_records))
            for row in rows:
                details = batch.record_details[row] if batch.record_details else _NO_DETAILS
                input_row = self._get_input_row(batch, row)
                yield FailedRecord(
                    _get_sort_key(batch, row),
                    self._get_origin(batch, row),
                    *records[row],
                    (input_row or details).serialized_row,
                    details.serialized_return_value,
                )

    def _get_origin(self, batch: FailureBatch, row: int) -> Origin:
        if input_row := self._get_input_row(batch, row):
            return input_row.origin
        if batch.record_details and (origin := batch.record_details[row].origin):
            return origin
        source = batch.source
        first_origin = self._origins.get(source) or get_partition_origin(source.partition)
        return first_origin.add_offset(batch.offsets[row])


def _get_position_key(batch: FailureBatch) -> _PositionKey:
    key = batch.group_key
    driver_group = key if batch.partition == DRIVER_PARTITION else None
    return _PositionKey(key.operator_id, batch.partition, key.outcome == FAILED, driver_group)


def _get_sort_key(batch: FailureBatch, row: int) -> tuple[int, ...]:
    identity = batch.group_key.operator_id, batch.partition, batch.positions[row]
    return (*batch.source, batch.offsets[row], *identity)
