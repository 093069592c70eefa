"""Counts the rows that one UDF ignored in one run of an action.

Equal arguments that fail in one copy of the UDF in one task are distinct rows: that is the lower
bound, which applies while the job runs. All failures together are the upper bound. Where they may
differ, a query counts the input rows that have those arguments.
"""

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

from oop_engine.capture.task_messages import FailureBatch
from oop_engine.driver.action import Action
from oop_engine.values.record_serializer import deserialize_record, unpack_records
from pytest_oop.spark.dataframe.step_operator import StepOperator
from pytest_oop.spark.query.model import Query
from pytest_oop.spark.query.steps import QueryStep
from pytest_oop.spark.session.collector import TaskState

if TYPE_CHECKING:
    from pytest_oop.spark.dataframe.argument_matching import MatchCounts, Record

_UPPER_BOUND_HINT = "the count and the share are upper bounds: Spark may have evaluated a row twice"


class Loss(NamedTuple):
    fraction: Fraction
    input_count: int


class EvaluationShape(NamedTuple):
    """How a query's steps and its action let Spark divide the evaluation of one UDF."""

    call_count: int
    """The calls in the query's steps, or 0 if they are not all known."""
    has_shared_input: bool
    """Whether two branches of the query may each evaluate the same call."""
    has_union: bool
    is_fragmented: bool
    """Whether one evaluation may span several jobs, or several copies of the UDF in one task."""
    count_matches: Callable[[Sequence[Record]], Sequence[MatchCounts] | None]
    """Runs the counting query. Returns None if that is not allowed, or fails."""


class _TaskCounts:
    def __init__(self, task: TaskState, copy_index: int) -> None:
        self.task = task
        self.copy_index = copy_index
        """How many copies of the UDF had started in the same task attempt."""
        self.stage_id, self.partition = task.registration.stage_id, task.registration.partition
        self.failure_counts = Counter[int]()
        self.last_position = -1

    @property
    def row_count(self) -> int:
        """For a killed task, its last failure gives a minimum."""
        input_counts = self.task.metrics.input_counts.values() if self.task.metrics else ()
        return max([self.last_position + 1, *input_counts])


class UdfCounter:
    def __init__(self, action: Action, operator: StepOperator, is_shared: bool) -> None:
        """`is_shared` says that one task may report all copies of the UDF, as on Sail."""
        self.operator = operator
        self._is_shared = is_shared
        self.ignored_batches: list[FailureBatch] = []
        self._action = action
        self._tasks: dict[TaskState, _TaskCounts] = {}
        self._copy_counts = Counter[tuple[int, int, int]]()
        self._first_batches: dict[int, FailureBatch] = {}
        self._row_counts = Counter[int]()
        """By the hash of a record: the rows that have been added to the action."""

    @property
    def tasks(self) -> list[TaskState]:
        return list(self._tasks)

    def add_task(self, task: TaskState) -> None:
        registration = task.registration
        attempt = registration.stage_id, registration.partition, registration.attempt_id
        self._tasks[task] = _TaskCounts(task, self._copy_counts[attempt])
        self._copy_counts[attempt] += 1

    def add_failure(self, task: TaskState, batch: FailureBatch) -> None:
        """Count `batch`, which holds one failure."""
        counts, record_hash = self._tasks[task], hash(_get_serialized_record(batch))
        counts.last_position = max(counts.last_position, batch.positions[0])
        counts.failure_counts[record_hash] += 1
        self._first_batches.setdefault(record_hash, batch)
        lower_bound = 1 if self._is_shared else counts.failure_counts[record_hash]
        self._raise_row_count(record_hash, lower_bound, batch)

    def count_evaluated_rows(self) -> int:
        return sum(counts.row_count for counts in self._list_furthest_attempts())

    def finalize_counts(self, action_kind: Hashable, shape: EvaluationShape) -> Loss:
        """Add the remaining rows to the action, and return the UDF's worst loss.

        Two actions of equal `action_kind` evaluate the same rows in each partition.
        """
        tasks = self._list_furthest_attempts()
        upper_bounds, is_only_kind = self._update_upper_bounds(action_kind, tasks)
        evaluations = _group_evaluations(tasks, should_split_partitions=False)
        is_single = len(evaluations) == 1 and shape.call_count == 1 and not shape.has_shared_input
        is_exact = is_single and is_only_kind and not self._is_shared
        records = map(_get_serialized_record, self._first_batches.values())
        matches = None if is_exact else shape.count_matches([*map(deserialize_record, records)])
        if matches is not None and (row_counts := self._cap_counts(upper_bounds, matches)):
            largest_count = max(map(_sum_row_counts, evaluations))
            evaluated_count = _sum_row_counts(tasks) if shape.is_fragmented else largest_count
            own_counts = sum((counts.failure_counts for counts in tasks), Counter[int]())
            failed_counts = [own_counts[record_hash] for record_hash in self._first_batches]
            loss = _compute_path_loss(matches, failed_counts, evaluated_count)
        else:
            row_counts = upper_bounds
            if not is_exact:
                self._action.tracker.operator_hints[self.operator.step.id] = _UPPER_BOUND_HINT
            evaluations = _group_evaluations(tasks, shape.has_union and not is_single)
            loss = max(map(_compute_evaluation_loss, evaluations))
        for record_hash, row_count in row_counts.items():
            self._raise_row_count(record_hash, row_count, self._first_batches[record_hash])
        return loss

    def _raise_row_count(self, record_hash: int, row_count: int, batch: FailureBatch) -> None:
        """Add copies of the failure in `batch` to the action, until it has `row_count` of them."""
        snapshots = list(batch.snapshots.values())
        for occurrence in range(self._row_counts[record_hash], row_count):
            position = self.operator.get_position(record_hash, occurrence)
            self.ignored_batches += self._action.add_failure_batch(
                batch._replace(
                    partition=0,
                    positions=array("q", [position]),
                    snapshots={position: snapshots.pop()} if snapshots else {},
                )
            )
            self._row_counts[record_hash] += 1

    def _list_furthest_attempts(self) -> list[_TaskCounts]:
        """Return the copies of the UDF in the attempt of each task that read the most rows."""
        attempts_by_task = defaultdict[tuple[int, int], dict[int, list[_TaskCounts]]](dict)
        for counts in self._tasks.values():
            attempts = attempts_by_task[counts.stage_id, counts.partition]
            attempts.setdefault(counts.task.registration.attempt_id, []).append(counts)
        return [
            counts
            for attempts in attempts_by_task.values()
            for counts in max(attempts.values(), key=_sum_row_counts)
        ]

    def _update_upper_bounds(
        self, action_kind: Hashable, tasks: Sequence[_TaskCounts]
    ) -> tuple[Counter[int], bool]:
        """Return the bound of each record in this scope, and whether no other kind adds to it."""
        observations = self.operator.get_observations(self._action.policy_scope)
        run_counts = defaultdict[int, Counter[tuple[Hashable, int]]](Counter)
        for counts in tasks:
            for record_hash, count in counts.failure_counts.items():
                run_counts[record_hash][action_kind, counts.partition] += count
        upper_bounds, is_only_kind = self._row_counts.copy(), True
        for record_hash, counts_by_partition in run_counts.items():
            observations[record_hash] |= counts_by_partition
            total = observations[record_hash].total()
            upper_bounds[record_hash] = max(total, upper_bounds[record_hash])
            is_only_kind &= total == counts_by_partition.total()
        return upper_bounds, is_only_kind

    def _cap_counts(
        self, upper_bounds: Counter[int], matches: Sequence[MatchCounts]
    ) -> Counter[int] | None:
        """Return `upper_bounds` capped by `matches`, or None if they lack a row that failed."""
        matched_counts = Counter[int]()
        for index, record_hash in enumerate(self._first_batches):
            matched_counts[record_hash] = sum(match.counts_by_record[index] for match in matches)
        return matched_counts & upper_bounds if matched_counts >= self._row_counts else None


def _compute_evaluation_loss(tasks: Sequence[_TaskCounts]) -> Loss:
    failed_count = sum(counts.failure_counts.total() for counts in tasks)
    return Loss(Fraction(failed_count, _sum_row_counts(tasks) or 1), _sum_row_counts(tasks))


def _compute_path_loss(
    matches: Sequence[MatchCounts], row_counts: Sequence[int], evaluated_count: int
) -> Loss:
    """Compound the losses of the steps that call the UDF, along their worst path.

    `row_counts` has the failed calls by record index. A pushed filter may have left fewer rows than
    a step's input, so none is taken to have received more than `evaluated_count`.
    """
    failed_counts, input_counts = Counter[QueryStep](), {}
    for step, input_count, counts_by_record in matches:
        input_counts[step] = max(min(input_count, evaluated_count), 1)
        failed_counts[step] += (counts_by_record & Counter(dict(enumerate(row_counts)))).total()
    losses: dict[QueryStep, Fraction] = {}
    for step, input_count in input_counts.items():
        upstream_loss = max(losses.get(ancestor, Fraction(0)) for ancestor in Query(step).steps)
        own_loss = Fraction(min(failed_counts[step], input_count), input_count)
        losses[step] = 1 - (1 - upstream_loss) * (1 - own_loss)
    return max(Loss(fraction, input_counts[step]) for step, fraction in losses.items())


def _get_serialized_record(batch: FailureBatch) -> Hashable:
    """Return the record without the error's message, which may differ in each call."""
    ((serialized_record, _),) = unpack_records(bytes(batch.packed_records))
    assert isinstance(serialized_record, Hashable)
    return serialized_record


def _sum_row_counts(tasks: Sequence[_TaskCounts]) -> int:
    return sum(counts.row_count for counts in tasks)


def _group_evaluations(
    tasks: Sequence[_TaskCounts], should_split_partitions: bool
) -> list[list[_TaskCounts]]:
    """Group `tasks` by stage and by copy of the UDF. The branches of a union share a stage."""
    evaluations = defaultdict[object, list[_TaskCounts]](list)
    for counts in tasks:
        partition = counts.partition if should_split_partitions else None
        evaluations[counts.stage_id, partition, counts.copy_index].append(counts)
    return list(evaluations.values())
