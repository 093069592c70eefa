"""Collects the counts, the lineage and the secrets of the UDFs that one action runs."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

from oop_engine.capture.input_reader import PartitionKey
from oop_engine.capture.policy import Policy
from oop_engine.capture.task_messages import FailureBatch, TaskMetrics
from oop_engine.driver.action import Action
from oop_engine.driver.task_report import TaskReport
from oop_engine.executor.rpc_messages import UdfKey
from oop_engine.lineage import Step
from pytest_oop.spark.dataframe.internal_query import can_run_again, run_unobserved
from pytest_oop.spark.dataframe.secret_columns import find_secret_arguments
from pytest_oop.spark.dataframe.step_operator import StepOperator, get_operators, link_operator
from pytest_oop.spark.dataframe.udf_calls import UdfCall, UdfCallIndex, find_udf_calls
from pytest_oop.spark.dataframe.udf_counts import EvaluationShape, UdfCounter
from pytest_oop.spark.dataframe.udfs import is_scalar_udf
from pytest_oop.spark.internals.errors import is_python_error
from pytest_oop.spark.query.model import Query
from pytest_oop.spark.query.steps import QueryStep, QueryStepKind
from pytest_oop.spark.rdd.rdd_collector import RDDCollector, join_steps
from pytest_oop.spark.session.collector import Collector, TaskState
from pytest_oop.spark.session.session_state import is_sail

if TYPE_CHECKING:
    from pytest_oop.spark.dataframe.argument_matching import MatchCounts, Record

_NOT_IGNORED_NOTE = (
    "ignore did not apply, because this error was not raised inside a captured function. "
    "A DataFrame or RDD must be built while capture is on: at import time, that takes --oop"
)


class UdfReport(NamedTuple):
    """The rows that one UDF ignored in one action."""

    operator: StepOperator
    task_report: TaskReport


class UdfCollector(Collector):
    """`get_outputs` returns the steps that the action computes.

    `partial_scan` identifies an action that may evaluate only some of their rows or columns.
    """

    def __init__(
        self,
        action: Action,
        rdd_collector: RDDCollector,
        get_outputs: Callable[[], Sequence[QueryStep]],
        partial_scan: str = "",
    ) -> None:
        super().__init__(action)
        self.cached_reports: Sequence[UdfReport] = ()
        """The scope's earlier reports, whose ignored rows this action may read from a cache."""
        self._rdd_collector = rdd_collector
        self._get_outputs = get_outputs
        self.partial_scan = partial_scan

    @cached_property
    def call_index(self) -> UdfCallIndex:
        return UdfCallIndex(Query(*self._get_outputs()))

    def open(self) -> None:
        self.new_reports: list[UdfReport] = []
        self.reports: list[UdfReport] = []
        """`new_reports`, and those of `cached_reports` whose UDF the query calls."""
        self.counters: dict[UdfKey, UdfCounter] = {}
        if self.action.policy.errors:
            self.call_index  # noqa: B018 (splitting SQL runs PySpark, so do it on this thread)

    def accept_task(self, task: TaskState) -> bool:
        key = task.registration.operator_key
        if not isinstance(key, UdfKey):
            return False
        is_shared = any(is_sail(output.handle.session) for output in self._get_outputs()[:1])
        if key not in self.counters:
            operators = get_operators(self._find_anchor(key))
            self.counters[key] = UdfCounter(
                self.action, operators.setdefault(key, StepOperator(key, key.name)), is_shared
            )
        self.counters[key].add_task(task)
        task.operator_id = self.counters[key].operator.step.id
        if self._must_drop_rows(key):  # The task stops at its first failure, and returns no null.
            task.config = task.config._replace(
                policy=Policy(self.action.policy.errors, max_count=0)
            )
        elif is_shared:  # The task's own count may include a row twice.
            task.config = task.config._replace(policy=task.config.policy._replace(max_count=None))
        return True

    def _must_drop_rows(self, key: UdfKey) -> bool:
        return self.action.policy.should_drop_rows and is_scalar_udf(key)

    def list_interrupted_keys(self) -> list[UdfKey]:
        """Return the UDFs that stopped the job at a row that `drop_rows` must remove."""
        return [
            key
            for key, counter in self.counters.items()
            if self._must_drop_rows(key) and any(task.ignored_batches for task in counter.tasks)
        ]

    def receive_ignored(self, task: TaskState, batch: FailureBatch) -> None:
        key = task.registration.operator_key
        assert isinstance(key, UdfKey)
        task.ignored_batches.append(batch)
        if not self._must_drop_rows(key):
            self.counters[key].add_failure(task, batch)

    def close(self, has_failed: bool) -> None:
        inherited_reports = [
            report
            for report in self.cached_reports
            if report.operator.key in self.call_index.calls_by_key
        ]
        if self.counters or inherited_reports:
            self._link_operators([report.operator for report in inherited_reports])
        for key, counter in self.counters.items():
            self._finalize_counter(key, counter, has_failed)
        if self.action.tracker or self.counters:
            self.action.tracker.register_lineage(self.action.lineage)
        self.reports = [*inherited_reports, *self.new_reports]
        for report in self.reports:
            self._rdd_collector.store_udf_report(report.task_report, self.action.lineage)

    def explain_failure(self, error: BaseException) -> None:
        is_unexplained = not (self.action.has_failed or self.action.is_policy_violated)
        if self.action.policy.errors and is_unexplained and is_python_error(error):
            error.add_note(_NOT_IGNORED_NOTE)

    def _find_anchor(self, key: Hashable) -> object:
        """Return the first step that calls the UDF, so that all queries over it share its counts.

        A strict action, which should not pay for reading the query, uses its output step.
        """
        calls = self.call_index.calls_by_key.get(key) if self.action.policy.errors else None
        return calls[0].step if calls else (self, *self._get_outputs())[-1]

    def _link_operators(self, cached_operators: Sequence[StepOperator]) -> None:
        """Order the operators as their steps are, and make them the action's lineage."""
        operators = sorted((c.operator for c in self.counters.values()), key=lambda o: o.step.id)
        cached_operators = [other for other in cached_operators if other.key not in self.counters]
        for index, operator in enumerate(operators):
            anchor, upstream_operators = self._find_anchor(operator.key), cached_operators
            if self.action.policy.errors and isinstance(anchor, QueryStep):
                link_operator(operator, anchor)
            else:  # The query was not read, so take them all as one chain.
                upstream_operators = [*cached_operators, *operators[:index]]
            for other in upstream_operators:
                operator.add_parent(other.step)
        rdd_lineage = self.action.lineage
        for operator in operators:
            if not operator.step.parents or rdd_lineage.parents:
                operator.add_parent(rdd_lineage)
        steps = [operator.step for operator in (*cached_operators, *operators)]
        self.action.lineage = _join_last_steps(steps if operators else [*steps, rdd_lineage])

    def _finalize_counter(self, key: UdfKey, counter: UdfCounter, has_failed: bool) -> None:
        operator, tracker = counter.operator, self.action.tracker
        input_count = counter.count_evaluated_rows()
        if counter.ignored_batches:
            action_kind = (*map(id, self._get_outputs()), self.partial_scan)
            shape = self._get_evaluation_shape(key, can_query=not has_failed)
            loss_fraction, input_count = counter.finalize_counts(action_kind, shape)
            if not has_failed:  # Otherwise it is the share of only the rows that were read.
                tracker.set_minimum_loss_fraction(operator.step.id, loss_fraction)
        metrics = TaskMetrics({PartitionKey(operator.step.id, 0): input_count})
        # In a run that stopped early, the copies of a UDF may add up to more than its step's input.
        if counter.ignored_batches or not (has_failed or self._must_drop_rows(key)):
            tracker.update_input_counts(metrics.input_counts)
        if counter.ignored_batches:
            task_report = TaskReport.from_task(metrics, tuple(counter.ignored_batches), ())
            self.new_reports.append(UdfReport(operator, task_report))
        failed_batches = [batch for task in counter.tasks for batch in task.failed_batches]
        if batches := counter.ignored_batches + failed_batches:
            tracker.secrets |= find_secret_arguments(self.call_index, key, batches)

    def _get_evaluation_shape(self, key: Hashable, can_query: bool) -> EvaluationShape:
        query = self.call_index.query
        calls = (
            [] if self.call_index.has_hidden_calls else self.call_index.calls_by_key.get(key, [])
        )
        child_counts = Counter(parent for step in query.steps for parent in step.parents)
        downstream = query.find_descendants(call.step for call in calls)
        return EvaluationShape(
            call_count=len(calls),
            has_shared_input=any(child_counts[step] > 1 for step in downstream),
            has_union=not calls or query.has_step(lambda step: step.kind is QueryStepKind.UNION),
            is_fragmented=bool(self.partial_scan)
            or query.has_step(
                lambda step: step.kind in (QueryStepKind.REPARTITION, QueryStepKind.LIMIT)
            )
            or any(is_sail(call.step.handle.session) for call in calls),
            count_matches=partial(self._count_matches, calls if can_query else []),
        )

    def _count_matches(
        self, calls: Sequence[UdfCall], records: Sequence[Record]
    ) -> Sequence[MatchCounts] | None:
        from pytest_oop.spark.dataframe.argument_matching import count_matching_rows

        if not calls or not all(map(can_compute_arguments, calls)):
            return None
        # If Spark cannot run this query, the upper bound applies, and the report says so.
        with suppress(Exception), run_unobserved(calls[0].step.handle.session, self.action.policy):
            return count_matching_rows(calls, records)
        return None


def can_compute_arguments(call: UdfCall) -> bool:
    inner_calls = find_udf_calls(call.step, call.arguments)
    return len(call.step.parents) == 1 and can_run_again(Query(*call.step.parents), inner_calls)


def _join_last_steps(steps: Sequence[Step]) -> Step:
    """Return the one of `steps` that descends from all others, or a new step that does."""
    inner_ids = {key for step in steps for key in step.collect_ancestors() if key != step.id}
    last_steps = [step for step in dict.fromkeys(steps) if step.id not in inner_ids]
    return last_steps[0] if len(last_steps) == 1 else join_steps(*last_steps)
