"""Gives the failed calls of an action's UDFs their input rows, and finds the other failing rows."""

import itertools
import time
from array import array
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress

from oop_engine.capture.input_reader import PartitionKey
from oop_engine.capture.operators import OperatorKind
from oop_engine.capture.policy import Policy
from oop_engine.capture.task_messages import FAILED, SKIPPED, FailureBatch
from oop_engine.driver.action import Action
from oop_engine.driver.manifest import MAX_RECORDS_PER_GROUP
from oop_engine.executor.rpc_messages import RegisterTaskResponse, UdfKey
from oop_engine.introspection import get_call_site
from pytest_oop.spark.dataframe.internal_query import can_run_again
from pytest_oop.spark.dataframe.secret_columns import find_secret_arguments
from pytest_oop.spark.dataframe.udf_calls import UdfCall
from pytest_oop.spark.dataframe.udf_collector import UdfCollector, can_compute_arguments
from pytest_oop.spark.dataframe.udfs import is_scalar_udf
from pytest_oop.spark.query.model import Query
from pytest_oop.spark.query.steps import QueryStep
from pytest_oop.spark.search.query_runner import QueryRunner, SearchTimeout, open_query_runner
from pytest_oop.spark.search.udf_failures import (
    CallsByRecord,
    FailedCall,
    UdfRerun,
    group_by_record,
    group_distinct_calls,
    may_skip_rows,
)
from pytest_oop.spark.search.udf_rows import MatchedRow, StepMatches
from pytest_oop.spark.session.collector import TaskState
from pytest_oop.spark.session.task_listener import TaskAcceptor

MAX_FAILURES_PER_RERUN_TASK = 10_000
"""Each is a message to the driver."""


class UdfSearch:
    """The queries about the UDFs of one run of `action`. They share one time limit."""

    def __init__(self, action: Action, udfs: UdfCollector, is_count_only: bool) -> None:
        self.action = action
        self.udfs = udfs
        self._is_count_only = is_count_only
        self._deadline = time.monotonic() + action.settings.search_timeout_seconds

    def open_runner(
        self, accept_task: TaskAcceptor | None = None
    ) -> AbstractContextManager[QueryRunner]:
        if (remaining_seconds := self._deadline - time.monotonic()) <= 0:
            raise SearchTimeout
        session = self.udfs.call_index.query.output.handle.session
        return open_query_runner(session, self.action.policy, None, remaining_seconds, accept_task)

    def rerun_query(
        self, query: Query, calls: Sequence[UdfCall], keys: Container[Hashable], policy: Policy
    ) -> tuple[UdfRerun, bool]:
        """Evaluate `calls` again, with `policy` for the UDFs of `keys`. Also return if it finished.

        The other UDFs ignore every error, since they may receive the null of a failed call.
        """
        config = self.action.config._replace(watchpoints=(), replacements={}, is_live=False)
        other_policy = Policy((Exception,), max_count=MAX_FAILURES_PER_RERUN_TASK)
        responses: dict[Hashable, RegisterTaskResponse] = {
            key: RegisterTaskResponse(
                config._replace(policy=policy if key in keys else other_policy),
                counter.operator.step.id if (counter := self.udfs.counters.get(key)) else 0,
                get_call_site(),
            )
            for key in self.udfs.call_index.calls_by_key
            if isinstance(key, UdfKey) and is_scalar_udf(key)
        }
        rerun = UdfRerun(responses)
        with self.open_runner(rerun.accept_task) as runner:
            is_finished = rerun.run_query(runner, query, calls, self._is_count_only)
        return rerun, is_finished

    def name_ignored_rows(self, key: UdfKey) -> None:
        """Attach its input row to each call of `key` that the action ignored."""
        counter, calls = self.udfs.counters[key], self._list_calls(key)
        if not calls:
            return
        failures = group_by_record(counter.ignored_batches)
        distinct_calls = group_distinct_calls(counter.tasks, self._should_merge_copies(calls))
        # The count of a record may be an upper bound.
        certain_failures = {
            record: failed_calls[: len(distinct_calls.get(record, ()))]
            for record, failed_calls in failures.items()
        }
        with self.open_runner() as runner:
            self._attach_rows(certain_failures, self._match_steps(runner, calls, failures))

    def name_failed_rows(self, key: UdfKey, tasks: Sequence[TaskState]) -> None:
        """Attach its input row to each call of `key` that failed one of `tasks`."""
        batches = (batch for task in tasks for batch in task.failed_batches)
        failures = group_by_record(filter(_has_row_records, batches))
        if failures and (calls := self._list_calls(key)):
            with self.open_runner() as runner:
                self._attach_rows(failures, self._match_steps(runner, calls, failures))

    def find_all_failures(
        self, key: UdfKey, tasks: Sequence[TaskState]
    ) -> list[FailureBatch] | None:
        """Return a failure for each row on which the UDF of `key` fails, or None if unknown."""
        query, calls = self.udfs.call_index.query, self._list_calls(key)
        own_batches = [batch for task in tasks for batch in task.failed_batches]
        is_per_row = is_scalar_udf(key) and all(map(_has_row_records, own_batches))
        if not (calls and is_per_row and can_run_again(query)):
            return None
        policy = Policy((Exception,), max_count=MAX_FAILURES_PER_RERUN_TASK)
        rerun, is_finished = self.rerun_query(query, calls, {key}, policy)
        for task in rerun.tasks_by_key[key]:
            task.ignored_batches = [
                batch._replace(group_key=batch.group_key._replace(outcome=FAILED))
                for batch in task.ignored_batches
                if batch.group_key.outcome != SKIPPED
            ]
        should_merge_copies = not may_skip_rows(query, calls)
        failures = group_distinct_calls(rerun.tasks_by_key[key], should_merge_copies)
        if not (is_finished and failures.keys() >= group_by_record(own_batches).keys()):
            return None
        with self.open_runner() as runner:
            matches = self._match_steps(runner, calls, failures)
            input_counts = [each.count_input_rows() for each in matches if each.rows]
        rows_by_record = _group_rows(matches)
        # An unmatched call may have failed only on the null of an earlier one.
        if not rows_by_record.keys() >= failures.keys():
            return None
        # Another copy of the UDF may have failed on the rows that the kept copy did not.
        for record, all_calls in group_distinct_calls(
            rerun.tasks_by_key[key], should_merge_copies=True
        ).items():
            if len(failures[record]) < min(len(all_calls), len(rows_by_record[record])):
                return None
        tracker, operator_id = self.action.tracker, self.udfs.counters[key].operator.step.id
        all_batches = [batch for task in rerun.tasks_by_key[key] for batch in task.ignored_batches]
        tracker.secrets |= find_secret_arguments(self.udfs.call_index, key, all_batches)
        for batch in all_batches:
            tracker.add_fallback_snapshot(batch)
        failures = {
            record: each[: len(rows_by_record[record])] for record, each in failures.items()
        }
        failures = _make_positions_unique(failures)
        calls_by_row = self._attach_rows(failures, matches)
        source = PartitionKey(operator_id, 0)
        tracker.update_input_counts({source: max(input_counts)})
        paired_ids = {id(call) for row_calls in calls_by_row for call in row_calls}
        unpaired_batches = [
            call.batch for each in failures.values() for call in each if id(call) not in paired_ids
        ]
        # A row counts once, even if several calls fail in it. The offset orders it by origin.
        return unpaired_batches + [
            row_calls[0].batch._replace(source=source, offsets=array("q", [index]))
            for index, row_calls in enumerate(calls_by_row)
        ]

    def _list_calls(self, key: UdfKey) -> list[UdfCall]:
        """Return the calls of `key`, or none if we may not compute the arguments of them all."""
        call_index = self.udfs.call_index
        calls = [] if call_index.has_hidden_calls else call_index.calls_by_key.get(key, [])
        return calls if all(map(can_compute_arguments, calls)) else []

    def _should_merge_copies(self, calls: Sequence[UdfCall]) -> bool:
        return not (self.udfs.partial_scan or may_skip_rows(self.udfs.call_index.query, calls))

    def _match_steps(
        self, runner: QueryRunner, calls: Sequence[UdfCall], failures: CallsByRecord
    ) -> list[StepMatches]:
        """Match `failures` in each step of `calls`. Return none if too many rows match."""
        max_count = sum(map(len, failures.values())) + MAX_RECORDS_PER_GROUP
        matches = []
        for step_calls in _group_by_step(calls):
            with suppress(Exception):  # Its input may depend on a call that fails.
                matches.append(StepMatches(runner, step_calls, list(failures), max_count))
        return [] if any(each.is_truncated for each in matches) else matches

    def _attach_rows(
        self, failures: CallsByRecord, matches: Sequence[StepMatches]
    ) -> list[list[FailedCall]]:
        """Pair calls with rows, for each record on which all of the matching rows failed.

        Return the calls of each paired row, in the order of origin.
        """
        tracker, calls_by_row = self.action.tracker, []
        tracker.secrets.update(*(each.secrets for each in matches))
        pending_calls = {
            record: iter(failures[record])
            for record, rows in _group_rows(matches).items()
            if len(rows) == len(failures[record])
        }
        for input_row, records in (row for each in matches for row in each.rows):
            if calls := [next(pending_calls[each]) for each in records if each in pending_calls]:
                calls_by_row.append(calls)
            for call in calls:
                tracker.set_input_row(call.batch, call.row, input_row)
        return calls_by_row


def _group_by_step(calls: Iterable[UdfCall]) -> Iterator[list[UdfCall]]:
    calls_by_step = defaultdict[QueryStep, list[UdfCall]](list)
    for call in calls:
        calls_by_step[call.step].append(call)
    return iter(calls_by_step.values())


def _group_rows(matches: Iterable[StepMatches]) -> dict[Hashable, list[MatchedRow]]:
    rows_by_record = defaultdict[Hashable, list[MatchedRow]](list)
    for row in (row for each in matches for row in each.rows):
        for record in row.records:
            rows_by_record[record].append(row)
    return dict(rows_by_record)


def _make_positions_unique(failures: CallsByRecord) -> CallsByRecord:
    """Two calls of one UDF may fail at the same position, which would make them one failure.

    Each batch holds one call. The position that a report shows is its offset, which stays.
    """
    positions = itertools.count()

    def move_call(call: FailedCall) -> FailedCall:
        position = next(positions)
        snapshots = dict(zip([position], call.batch.snapshots.values(), strict=False))
        return FailedCall(
            call.batch._replace(positions=array("q", [position]), snapshots=snapshots), 0
        )

    return {record: list(map(move_call, calls)) for record, calls in failures.items()}


def _has_row_records(batch: FailureBatch) -> bool:
    """Return whether the records of `batch` are the arguments of rows, and not of whole batches."""
    return all(each.operator.kind == OperatorKind.CALL for each in batch.snapshots.values())
