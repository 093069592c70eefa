"""Counts what each step received and ignored, and keeps the loss fraction up to date."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from fractions import Fraction

from oop_engine.capture.input_reader import PartitionKey
from oop_engine.capture.operators import OperatorKind
from oop_engine.capture.task_messages import ValueCounts, merge_input_counts
from oop_engine.lineage import (
    Step,
    StepKind,
    StepMetrics,
    compute_retained_fraction,
    sort_steps_topologically,
)


class StepCounter:
    """The steps of any number of pipelines, with their counts."""

    def __init__(self) -> None:
        self.steps: dict[int, StepMetrics] = {}
        """Each step by id, without its counts."""
        self._child_ids = defaultdict[int, list[int]](list)
        self._partition_counts: dict[PartitionKey, int] = {}
        self._input_counts = Counter[int]()
        self._ignored_counts = Counter[int]()
        self._lossy_partitions = defaultdict[int, set[int]](set)
        self._value_counts = defaultdict[int, dict[int, ValueCounts]](dict)
        self._minimum_loss_fractions: dict[int, Fraction] = {}
        self._changed_ids: set[int] = set()
        self._retained_fractions: dict[int, Fraction] = {}
        self._worst_step_id: int | None = None

    def add_step(self, step: Step) -> None:
        parent_ids = tuple(parent.id for parent in step.parents)
        self._add_step(StepMetrics(step.id, step.name, parent_ids, kind=step.kind))

    def _add_step(self, step: StepMetrics) -> None:
        if self.steps.get(step.id) != step:
            self.steps[step.id] = step
            self._changed_ids.add(step.id)
            for parent_id in step.parent_ids:
                self._child_ids[parent_id].append(step.id)

    def get_input_count(self, step_id: int) -> int:
        return self._input_counts[step_id]

    def update_input_counts(self, input_counts: Mapping[PartitionKey, int]) -> None:
        previous_counts = {key: self._partition_counts.get(key) for key in input_counts}
        merge_input_counts(self._partition_counts, input_counts.items())
        for key, previous_count in previous_counts.items():
            if (count := self._partition_counts[key]) != previous_count:
                self._input_counts[key.step_id] += count - (previous_count or 0)
                self._changed_ids.add(key.step_id)

    def update_value_counts(self, value_counts: Iterable[tuple[PartitionKey, ValueCounts]]) -> None:
        for (step_id, partition), counts in value_counts:
            previous_counts = self._value_counts[step_id].get(partition, counts)
            self._value_counts[step_id][partition] = ValueCounts(
                *map(max, counts, previous_counts, strict=True)
            )
            self._changed_ids.add(step_id)

    def add_ignored_records(self, key: PartitionKey, count: int, replaced_count: int) -> None:
        """Add `count` records. `replaced_count` of them are new input, from a changed source."""
        self._ignored_counts[key.step_id] += count
        if replaced_count:
            self._input_counts[key.step_id] += replaced_count
        self._lossy_partitions[key.step_id].add(key.partition)
        self._changed_ids.add(key.step_id)

    def set_minimum_loss_fraction(self, step_id: int, fraction: Fraction) -> None:
        previous_fraction = self._minimum_loss_fractions.get(step_id, fraction)
        self._minimum_loss_fractions[step_id] = max(fraction, previous_fraction)
        self._changed_ids.add(step_id)

    def merge_counter(self, counter: StepCounter) -> None:
        """Add the steps and counts of `counter`, except its ignored records."""
        for step in counter.steps.values():
            self._add_step(step)
        self.update_input_counts(counter._partition_counts)
        self.update_value_counts(
            (PartitionKey(step_id, partition), counts)
            for step_id, counts_by_partition in counter._value_counts.items()
            for partition, counts in counts_by_partition.items()
        )
        for step_id, fraction in counter._minimum_loss_fractions.items():
            self.set_minimum_loss_fraction(step_id, fraction)

    def build_metrics(self, failure_counts: Mapping[int, int]) -> tuple[StepMetrics, ...]:
        """Return all steps, parents first, with `failure_counts` as their ignored counts."""
        steps, key_producer_ids = [], set[int]()
        for step in sort_steps_topologically(self.steps):
            kind, failure_count = step.kind, failure_counts.get(step.id, 0)
            receives_keys = not key_producer_ids.isdisjoint(step.parent_ids)
            if kind in (OperatorKind.MERGE, StepKind.GROUP) or (
                receives_keys and kind not in OperatorKind.FLAT_MAP_KINDS
            ):
                key_producer_ids.add(step.id)
            step = self._add_counts(step, failure_count)
            counts_keys = receives_keys and self._compute_value_loss(step.id) is None
            steps.append(step._replace(receives_keys=counts_keys and failure_count > 0))
        return tuple(steps)

    def _add_counts(self, step: StepMetrics, failure_count: int) -> StepMetrics:
        fraction = self._minimum_loss_fractions.get(step.id, self._compute_value_loss(step.id))
        return step._replace(
            input_count=self._input_counts.get(step.id),
            ignored_count=failure_count,
            worst_loss_ratio=() if fraction is None else fraction.as_integer_ratio(),
        )

    def _compute_value_loss(self, step_id: int) -> Fraction | None:
        """Return the fraction of grouped values that the step lost, if all its losses are known."""
        counts = self._value_counts.get(step_id, {})
        lost_count = sum(each.lost_count for each in counts.values())
        if not (lost_count and self._lossy_partitions[step_id] <= counts.keys()):
            return None
        return Fraction(lost_count, sum(each.input_count for each in counts.values()))

    def compute_loss_fraction(self) -> Fraction:
        """Return the fraction ignored on the worst path.

        Only changed steps and their descendants are visited, so a block of many actions is linear.
        """
        pending, self._changed_ids = list(self._changed_ids & self.steps.keys()), set()
        changed_steps: dict[int, StepMetrics] = {}
        while pending:
            if (step_id := pending.pop()) not in changed_steps:
                changed_steps[step_id] = self.steps[step_id]
                pending += self._child_ids[step_id]
        retained = self._retained_fractions
        for step in sort_steps_topologically(changed_steps):
            step = self._add_counts(step, self._ignored_counts[step.id])
            retained[step.id] = compute_retained_fraction(step, retained)
        if self._worst_step_id is None or self._worst_step_id in changed_steps:
            candidate_ids = list(retained)
        else:
            candidate_ids = [self._worst_step_id, *changed_steps]
        self._worst_step_id = min(candidate_ids, key=retained.__getitem__, default=None)
        return Fraction(0) if self._worst_step_id is None else 1 - retained[self._worst_step_id]
