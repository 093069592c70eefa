"""Rewrites a query so that it drops the rows on which a UDF fails, for `drop_rows=True`.

The UDF never gives a null in its place, so no later step, cache or target sees such a row. The
action stops at the first failure, and runs again once the rows of one UDF in one step are dropped.
"""

from array import array
from collections import Counter
from collections.abc import Hashable, Sequence

from oop_engine.capture.input_reader import PartitionKey
from oop_engine.capture.policy import Policy
from oop_engine.driver.manifest import MAX_RECORDS_PER_GROUP
from oop_engine.executor.rpc_messages import UdfKey
from pytest_oop.spark.dataframe.secret_columns import find_secret_arguments
from pytest_oop.spark.dataframe.step_operator import StepOperator, get_operators, link_operator
from pytest_oop.spark.dataframe.udf_calls import UdfCall, UdfCallIndex, list_udf_calls
from pytest_oop.spark.dataframe.udfs import is_scalar_udf
from pytest_oop.spark.internals.columns import Expression, ExpressionKind
from pytest_oop.spark.query import expressions
from pytest_oop.spark.query.model import Query
from pytest_oop.spark.query.rebuilder import derive_step, substitute_step
from pytest_oop.spark.query.steps import QueryStep
from pytest_oop.spark.search.guards import CannotIgnore, drop_flagged_rows
from pytest_oop.spark.search.udf_failures import CallsByRecord, group_distinct_calls, may_skip_rows
from pytest_oop.spark.search.udf_rows import StepMatches
from pytest_oop.spark.search.udf_search import MAX_FAILURES_PER_RERUN_TASK, UdfSearch
from pytest_oop.spark.session.session_state import is_sail

_UPPER_BOUND_HINT = (
    "the count is an upper bound: of the rows with equal arguments, a later step may remove some"
)
_UNCONDITIONAL_KINDS = (ExpressionKind.ALIAS, ExpressionKind.KEYWORD, ExpressionKind.UDF)


class UdfRowDropper:
    """`output` is the last step of the query that the UDFs of `keys` stopped with `error`."""

    def __init__(
        self, search: UdfSearch, output: QueryStep, keys: Sequence[UdfKey], error: BaseException
    ) -> None:
        self._search = search
        self._action = search.action
        self._call_index = UdfCallIndex(Query(output))
        self._keys = keys
        self._error = error

    def drop_rows(self) -> QueryStep:
        """Report the first step's failing rows as ignored, and return the output without them."""
        query, policy = self._call_index.query, self._action.policy
        calls_by_key = self._call_index.calls_by_key
        if self._call_index.has_hidden_calls or not calls_by_key.keys() >= {*self._keys}:
            raise CannotIgnore("an opaque step or a subquery may call it")
        if not all(call.is_deterministic for calls in calls_by_key.values() for call in calls):
            raise CannotIgnore("the query would have to call a non-deterministic UDF again")
        stopped_calls = [call for key in self._keys for call in calls_by_key[key]]
        # An earlier UDF may fail in a partition that it had not reached.
        candidates = _list_calls_in_order(Query(*(call.step for call in stopped_calls)))
        max_count = MAX_FAILURES_PER_RERUN_TASK if policy.max_count is None else policy.max_count
        rerun, _ = self._search.rerun_query(
            query,
            stopped_calls,
            {key for key, _ in candidates},
            Policy(policy.errors, None, max_count),
        )
        for key, calls in candidates:
            should_merge_copies = not may_skip_rows(query, calls)
            counter = self._search.udfs.counters.get(key)
            own_tasks = counter.tasks if counter else []
            failures = group_distinct_calls(own_tasks, should_merge_copies)
            failures |= group_distinct_calls(rerun.tasks_by_key[key], should_merge_copies)
            if failures and (guarded_step := self._drop_step_rows(key, calls, failures)):
                return substitute_step(query.output, calls[0].step, guarded_step)
        raise CannotIgnore("no input row has the arguments on which it failed")

    def _drop_step_rows(
        self, key: UdfKey, calls: Sequence[UdfCall], failures: CallsByRecord
    ) -> QueryStep | None:
        """Return the step of `calls` without the input rows that match `failures`, if any do."""
        step, policy = calls[0].step, self._action.policy
        if len(step.parents) > 1:
            raise CannotIgnore("it is called in a join condition")
        with self._search.open_runner() as runner:
            input_count = runner.run_query(step.parents[0].dataframe.count)
            allowed_count = int(
                input_count * (1 if policy.max_fraction is None else policy.max_fraction)
            )
            if policy.max_count is not None:
                allowed_count = min(allowed_count, policy.max_count)
            # More rows than this exceed a limit, so they need not be collected.
            max_count = max(allowed_count, MAX_RECORDS_PER_GROUP)
            matches = StepMatches(runner, calls, list(failures), max_count)
        if not matches.rows:
            return None
        match_counts = Counter(record for row in matches.rows for record in row.records)
        is_uncertain = any(count > len(failures[record]) for record, count in match_counts.items())
        if is_uncertain and _may_skip_calls(calls):
            raise CannotIgnore("Sail may have called it on only some rows with equal arguments")
        is_upper_bound = is_uncertain and may_skip_rows(self._call_index.query, calls)
        valid_rows = drop_flagged_rows(step.parents[0], matches.create_flag())
        guarded_step = derive_step(step, [valid_rows], step.calls)
        self._report_rows(key, matches, failures, input_count, is_upper_bound)
        return guarded_step

    def _report_rows(
        self,
        key: UdfKey,
        matches: StepMatches,
        failures: CallsByRecord,
        input_count: int,
        is_upper_bound: bool,
    ) -> None:
        action, tracker, step = (
            self._action,
            self._action.tracker,
            matches.step.original or matches.step,
        )
        operator = get_operators(step).setdefault(key, StepOperator(key, key.name))
        link_operator(operator, step)
        action.lineage, source = operator.step, PartitionKey(operator.step.id, 0)
        batches = [call.batch for calls in failures.values() for call in calls]
        for batch in batches:
            group_key = batch.group_key._replace(operator_id=operator.step.id)
            tracker.add_fallback_snapshot(batch._replace(group_key=group_key))
        occurrences = Counter[Hashable]()
        for index, (input_row, (record, *_)) in enumerate(matches.rows):
            batch = failures[record][min(occurrences[record], len(failures[record]) - 1)].batch
            position = operator.get_position(hash(record), occurrences[record])
            occurrences[record] += 1
            batch = batch._replace(
                group_key=batch.group_key._replace(operator_id=operator.step.id),
                partition=0,
                positions=array("q", [position]),
                source=source,
                offsets=array("q", [index]),
                snapshots=dict(zip([position], batch.snapshots.values(), strict=False)),
                details=batch.details._replace(
                    hints=(_UPPER_BOUND_HINT,) if is_upper_bound else ()
                ),
            )
            tracker.set_input_row(batch, 0, input_row)
            action.add_failure_batch(batch)
        tracker.secrets |= matches.secrets | find_secret_arguments(
            self._search.udfs.call_index, key, batches
        )
        tracker.register_lineage(operator.step)
        tracker.update_input_counts({source: input_count})
        action.has_unread_input = matches.is_truncated
        action.enforce_policy(self._error)


def _list_calls_in_order(query: Query) -> list[tuple[UdfKey, list[UdfCall]]]:
    """Return the calls of each scalar UDF in each step, after those that compute its arguments."""
    calls_by_use: dict[tuple[QueryStep, UdfKey], list[UdfCall]] = {}
    for step in query.steps:
        for call in reversed(list_udf_calls(step)):
            if isinstance(key := call.get_key(), UdfKey) and is_scalar_udf(key):
                calls_by_use.setdefault((step, key), []).insert(0, call)
    return [(key, calls) for (_, key), calls in calls_by_use.items()]


def _may_skip_calls(calls: Sequence[UdfCall]) -> bool:
    """Unlike Spark, Sail evaluates a UDF inside `when`, `coalesce` or `|` only where it must."""

    def count_unconditional(node: Expression) -> int:
        is_call = any(node is call.function for call in calls)
        children = node.children if node.kind in _UNCONDITIONAL_KINDS else ()
        return is_call + sum(map(count_unconditional, children))

    step = calls[0].step
    roots = expressions.list_expressions(step)
    return is_sail(step.handle.session) and sum(map(count_unconditional, roots)) < len(calls)
