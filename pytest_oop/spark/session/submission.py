"""Runs one action on real Spark under its collectors, and enforces the policy."""

import linecache
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice

from oop_engine import scope
from oop_engine.capture.input_reader import PartitionKey
from oop_engine.capture.policy import Policy
from oop_engine.capture.snapshot import Snapshot
from oop_engine.capture.task_messages import (
    BREAKPOINT_HIT,
    FAILED,
    FailureBatch,
    GroupKey,
    TaskMetrics,
)
from oop_engine.driver.action import Action, ResumeRequest
from oop_engine.driver.policy_scope import PolicyScope
from oop_engine.errors import OopError
from oop_engine.executor.error_payload import decode_payload
from oop_engine.executor.rpc_messages import RegisterTask, RegisterTaskResponse
from oop_engine.introspection import get_call_site
from oop_engine.values import serializer
from pytest_oop.spark.internals import import_cloudpickle
from pytest_oop.spark.internals.errors import is_spark_error
from pytest_oop.spark.internals.sessions import SparkOwner
from pytest_oop.spark.session.collector import Collector, TaskState
from pytest_oop.spark.session.session_state import get_driver_endpoint
from pytest_oop.spark.session.task_listener import (
    FINAL_REPORT_TIMEOUT_SECONDS,
    MessageHandler,
    TaskListener,
)


class _SubmissionThreadState(threading.local):
    submission: Submission | None = None
    """The user's running action. The actions that PySpark calls internally are part of it."""


submission_state = _SubmissionThreadState()


def should_observe_action() -> bool:
    """Return whether capture is enabled and this thread is not already inside an action."""
    return submission_state.submission is None and scope.get_settings().should_capture_spark


def is_policy_relaxed() -> bool:
    """Return whether Spark capture is enabled and the current policy ignores some errors."""
    policy_scope = scope.get_innermost_scope(PolicyScope)
    return (
        policy_scope is not None
        and bool(policy_scope.policy.errors)
        and scope.get_settings().should_capture_spark
    )


class Submission:
    """One action on classic Spark or Spark Connect.

    `run_job` suits an action that ends with its call. One that outlives it, as an iterator does,
    calls `open` and `close` itself.
    """

    def __init__(
        self,
        owner: SparkOwner,
        action: Action,
        collectors: Sequence[Collector],
        can_stop_early: bool,
    ) -> None:
        self.action = action
        self._collectors = collectors
        self._owner = owner
        self._can_stop_early = can_stop_early
        self._call_site = get_call_site()
        self._interned_group_keys: dict[GroupKey, GroupKey] = {}

    def get_collector[C: Collector](self, collector_type: type[C]) -> C:
        return next(each for each in self._collectors if isinstance(each, collector_type))

    def open(self) -> None:
        for collector in self._collectors:
            collector.open()
        self._collectors_by_task: dict[TaskState, Collector] = {}
        self._listener = TaskListener(
            self._owner, bool(self.action.policy.errors), self._accept_task
        )

    def close(self, error: BaseException | None = None) -> None:
        """End the run that raised `error`, if any, and enforce the policy.

        Raises `JobFailed` if a record caused `error`; otherwise the caller raises `error` itself.
        """
        is_complete = self._listener.close()
        spark_error = error if error is not None and is_spark_error(error) else None
        if spark_error is not None:
            self._receive_error_payload(spark_error)
        if self._collectors_by_task:
            serializer.register_dynamic_classes(import_cloudpickle())
        for collector in self._collectors:
            collector.close(has_failed=error is not None)
        if self.action.policy.errors and not is_complete:
            raise OopError(
                "cannot count the ignored records: an executor did not finish reporting within "
                f"{FINAL_REPORT_TIMEOUT_SECONDS:g} seconds"
            )
        if spark_error is not None:
            self._raise_captured_failure(spark_error)
        if error is None:
            self.action.enforce_policy()
        else:
            self.action.handle_backend_error()

    def run_job[T](self, job: Callable[[], T]) -> T:
        """Call `job` and enforce the policy. Call it again each time that the debugger resumes."""
        while True:
            try:
                with self._observe_run(), self._tag_jobs():
                    return job()
            except ResumeRequest:  # Spark decides which stages to recompute.
                self.action.prepare_resume(should_rerun_all=True)

    def run_iterator_job[T](self, start_job: Callable[[], Iterator[T]]) -> Iterator[T]:
        """Run `start_job` for `toLocalIterator`, and return an iterator over its records.

        Under a relaxed policy or a pause handler, collect all records first, so that none is
        returned before the policy is enforced.
        """
        if self.action.policy.errors or self.action.pause_handler:
            return iter(self.run_job(lambda: list(start_job())))

        def iter_records() -> Iterator[T]:
            with self._observe_run():
                with self._tag_jobs():
                    records = iter(start_job())
                yield None  # type: ignore[misc]
                with self._tag_jobs():  # Connect starts the job on the first `next`.
                    first_records = list(islice(records, 1))
                yield from first_records
                yield from records

        iterator = iter_records()
        next(iterator)  # Bind the query at call time, as unpatched PySpark does.
        return iterator

    @contextmanager
    def _observe_run(self) -> Iterator[None]:
        self.open()
        try:
            yield
        except BaseException as error:
            self.close(None if isinstance(error, GeneratorExit) else error)
            raise
        self.close()

    @contextmanager
    def _tag_jobs(self) -> Iterator[None]:
        submission_state.submission = self
        try:
            with self._listener.tag_jobs():
                yield
        finally:
            submission_state.submission = None

    def _accept_task(
        self, registration: RegisterTask
    ) -> tuple[RegisterTaskResponse, MessageHandler]:
        action = self.action
        config = action.config._replace(complete_groups=action.tracker.complete_groups)
        if self._can_stop_early:  # Spark kills unneeded tasks, so send failures unbuffered.
            config = config._replace(batch_size=1)
        task = TaskState(registration, config)
        collector = next((each for each in self._collectors if each.accept_task(task)), None)
        if collector is None:  # Nothing would report the records that it ignores.
            collector, task.config = Collector(action), config._replace(policy=Policy())
        self._collectors_by_task[task] = collector
        response = RegisterTaskResponse(
            task.config, task.operator_id, self._call_site, action.is_policy_violated
        )
        return response, partial(self._receive_message, task)

    def _receive_message(self, task: TaskState, message: FailureBatch | TaskMetrics) -> None:
        if isinstance(message, TaskMetrics):
            task.metrics = message
            return
        group_key = self._interned_group_keys.setdefault(message.group_key, message.group_key)
        batch = fill_missing_sources(message._replace(group_key=group_key))
        if group_key.outcome == FAILED:
            task.failed_batches.append(batch)
        elif group_key.outcome == BREAKPOINT_HIT:
            self.action.add_failure_batch(batch)
        else:
            self._collectors_by_task[task].receive_ignored(task, batch)

    def _list_failed_tasks(self) -> list[TaskState]:
        """Return the tasks whose last attempt failed."""
        last_attempts = {
            _get_task_key(task): task.registration.attempt_id for task in self._collectors_by_task
        }
        return [
            task
            for task in self._collectors_by_task
            if task.failed_batches
            and last_attempts[_get_task_key(task)] == task.registration.attempt_id
        ]

    def _receive_error_payload(self, error: BaseException) -> None:
        """Receive the failures that a task without a connection embedded in Spark's `error`."""
        endpoint = get_driver_endpoint(self._owner)
        if endpoint is None or self._list_failed_tasks() or self.action.is_policy_violated:
            return
        payload = decode_payload(endpoint.address.shared_key, str(error))
        if isinstance(payload, str):
            raise OopError(payload) from None
        if payload is None:
            return
        registration, batches = payload
        response, receive_message = self._accept_task(registration)
        for batch in batches:
            if operator_id := response.operator_id:  # The executor never learned the UDF's id.
                batch = batch._replace(
                    group_key=batch.group_key._replace(operator_id=operator_id),
                    source=PartitionKey(operator_id, batch.partition),
                )
            receive_message(batch)

    def _raise_captured_failure(self, error: BaseException) -> None:
        """Raise `JobFailed` instead of Spark's `error` if a record is known to have caused it."""
        failed_tasks = self._list_failed_tasks()
        results = (each.find_all_failures(failed_tasks) for each in self._collectors)
        all_batches = next(filter(None, results), None)
        for batch in all_batches or (each for task in failed_tasks for each in task.failed_batches):
            self.action.add_failure_batch(batch)
        self.action.has_unread_input = not all_batches and not (
            failed_tasks
            and all(self._collectors_by_task[task].is_stage_complete(task) for task in failed_tasks)
        )
        for collector in self._collectors:
            collector.explain_failure(error)
        if self.action.has_failed or self.action.is_policy_violated:
            self.action.enforce_policy(error)


def _get_task_key(task: TaskState) -> tuple[int, int, object]:
    registration = task.registration
    return registration.stage_id, registration.partition, registration.operator_key


def fill_missing_sources(batch: FailureBatch) -> FailureBatch:
    """Add to the snapshots of `batch` the source files that only the driver has."""
    snapshots = {position: _fill_sources(each) for position, each in batch.snapshots.items()}
    return batch._replace(snapshots=snapshots)


def _fill_sources(snapshot: Snapshot) -> Snapshot:
    missing_files = {file for file, text in snapshot.sources.items() if not text}
    if not missing_files:
        return snapshot
    stack = tuple(
        frame._replace(source_line=linecache.getline(*frame.location[:2]).strip())
        if frame.location.file in missing_files
        else frame
        for frame in snapshot.stack
    )
    driver_sources = {file: "".join(linecache.getlines(file)) for file in missing_files}
    return snapshot._replace(stack=stack, sources=snapshot.sources | driver_sources)
