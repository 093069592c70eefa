"""Lists the failed calls of a UDF by their arguments, and reruns a query to find all of them."""

from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from oop_engine.capture.policy import Policy
from oop_engine.capture.task_messages import FAILED, CaptureConfig, FailureBatch, TaskMetrics
from oop_engine.executor.rpc_messages import RegisterTask, RegisterTaskResponse
from oop_engine.values.record_serializer import unpack_records
from pytest_oop.spark.dataframe.udf_calls import UdfCall, list_udf_calls
from pytest_oop.spark.query.model import Query
from pytest_oop.spark.query.rebuilder import reapply_step, rebuild_query
from pytest_oop.spark.query.steps import QueryStep, QueryStepKind
from pytest_oop.spark.search.query_runner import QueryRunner
from pytest_oop.spark.session.collector import TaskState
from pytest_oop.spark.session.submission import fill_missing_sources
from pytest_oop.spark.session.task_listener import MessageHandler

_ROW_SKIPPING_KINDS = (
    QueryStepKind.FILTER,
    QueryStepKind.JOIN,
    QueryStepKind.LIMIT,
    QueryStepKind.SAMPLE,
    QueryStepKind.SET_OPERATION,
)


class FailedCall(NamedTuple):
    batch: FailureBatch
    row: int
    """Its index in `batch`."""

    @property
    def sort_key(self) -> tuple[int, int]:
        return self.batch.partition, self.batch.positions[self.row]


type CallsByRecord = dict[Hashable, list[FailedCall]]
"""By serialized arguments, in input order."""


def group_by_record(batches: Iterable[FailureBatch]) -> CallsByRecord:
    calls_by_record = defaultdict[Hashable, list[FailedCall]](list)
    for batch in batches:
        for row, (record, _) in enumerate(unpack_records(bytes(batch.packed_records))):
            calls_by_record[record].append(FailedCall(batch, row))
    for calls in calls_by_record.values():
        calls.sort(key=lambda call: call.sort_key)
    return dict(calls_by_record)


def group_distinct_calls(tasks: Iterable[TaskState], should_merge_copies: bool) -> CallsByRecord:
    """Group the failed calls of `tasks`, which ran one UDF, without those of a repeated attempt.

    Unless `should_merge_copies`, keep for each record only the copy of the UDF that failed on it
    most often. Those calls are on distinct rows, whereas another copy may have repeated them.
    """
    copy_counts = Counter[tuple[int, int, int]]()
    last_attempts: dict[tuple[tuple[int, int], int], TaskState] = {}
    for task in tasks:
        registration = task.registration
        stage_id, partition = registration.stage_id, registration.partition
        attempt_id = registration.attempt_id
        last_attempts[(stage_id, copy_counts[stage_id, partition, attempt_id]), partition] = task
        copy_counts[stage_id, partition, attempt_id] += 1
    batches_by_copy = defaultdict[object, list[FailureBatch]](list)
    for (copy, _), task in last_attempts.items():
        batches = task.ignored_batches + task.failed_batches
        batches_by_copy[None if should_merge_copies else copy] += batches
    distinct_calls: CallsByRecord = {}
    for batches in batches_by_copy.values():
        for record, calls in group_by_record(batches).items():
            distinct_calls[record] = max(distinct_calls.get(record, []), calls, key=len)
    return distinct_calls


def may_skip_rows(query: Query, calls: Sequence[UdfCall]) -> bool:
    """Return whether Spark may remove a step's input rows before it evaluates `calls` on them."""
    downstream = query.find_descendants(call.step for call in calls)
    return any(step.kind in _ROW_SKIPPING_KINDS for step in downstream)


class UdfRerun:
    """Computes a query again while its UDFs report each failure and return null for it."""

    def __init__(self, configs: Mapping[Hashable, RegisterTaskResponse]) -> None:
        """A UDF that is not in `configs` is strict."""
        self.tasks_by_key = defaultdict[Hashable, list[TaskState]](list)
        self._configs = configs

    def accept_task(
        self, registration: RegisterTask
    ) -> tuple[RegisterTaskResponse, MessageHandler]:
        strict_response = RegisterTaskResponse(CaptureConfig(Policy(), 0, should_search=False))
        response = self._configs.get(registration.operator_key, strict_response)
        task = TaskState(registration, response.config)
        self.tasks_by_key[registration.operator_key].append(task)

        def receive_message(message: FailureBatch | TaskMetrics) -> None:
            if isinstance(message, FailureBatch) and message.group_key.outcome != FAILED:
                task.ignored_batches.append(fill_missing_sources(message))

        return response, receive_message

    def run_query(
        self, runner: QueryRunner, query: Query, calls: Sequence[UdfCall], is_count_only: bool
    ) -> bool:
        """Evaluate `calls` as the action on `query` did, and return whether the job finished."""
        last_step = _find_last_step(query, query.find_descendants(call.step for call in calls))
        rows = rebuild_query(Query(last_step), _bypass_caches)[last_step]
        if is_count_only and last_step is query.output:
            return runner.find_failure(rows.count) is None
        return runner.find_failure(lambda: runner.compute_all_columns(rows)) is None


def _find_last_step(query: Query, downstream: Container[QueryStep]) -> QueryStep:
    """Stop before a function such as that of `mapInPandas`, which may store the nulls it gets."""
    table_inputs = (
        parent
        for step in query.steps
        if step.kind is QueryStepKind.MAP_TABLE
        for parent in step.parents
        if parent in downstream
    )
    return next(table_inputs, query.output)


def _bypass_caches(step: QueryStep, parents: Sequence[DataFrame | None]) -> DataFrame | None:
    """Change the plan below each UDF call, so that no cache matches it and keeps the nulls."""
    if list_udf_calls(step):
        parents = [
            (original.dataframe if parent is None else parent).where(F.lit(True))
            for original, parent in zip(step.parents, parents, strict=True)
        ]
    return reapply_step(step, parents)
