"""The driver's side of one action: collects task reports and enforces the policy."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from oop_engine import scope
from oop_engine.capture.input_reader import RecordBatch
from oop_engine.capture.policy import ExceededLimit, Policy
from oop_engine.capture.task_messages import (
    BREAKPOINT_HIT,
    FAILED,
    IGNORED,
    SKIPPED,
    CaptureConfig,
    FailureBatch,
    TaskMetrics,
)
from oop_engine.driver.action_listener import ActionListener
from oop_engine.driver.failure_tracker import FailureTracker
from oop_engine.driver.failures import Failures, FailureSet, IgnoreLimitExceeded, JobFailed
from oop_engine.driver.ignore_hints import add_ignore_hint
from oop_engine.driver.policy_scope import PolicyScope
from oop_engine.driver.task_report import TaskReport
from oop_engine.errors import create_uninitialized_error
from oop_engine.lineage import Step, StepKind
from oop_engine.replay.live_step import LiveStep
from oop_engine.values.spill_buffer import SpillBuffer

MAX_SEARCH_RECORDS = 1_000_000
"""The search limit, in records per task, for an action that would have stopped early anyway."""

type SparkConfProvider = Callable[[], Iterable[tuple[str, str]]]
"""Returns Spark's settings, which may contain secrets that a job has read."""


class ResumeRequest(BaseException):
    """Raised by `enforce_policy` when the user resumes a paused job; the backend reruns tasks."""

    def __init__(self, should_rerun_all: bool) -> None:
        self.should_rerun_all = should_rerun_all


class PauseHandler(ActionListener):
    """A scope that pauses failing jobs for the debugger."""

    def pause_job(self, action: Action, error: JobFailed) -> None:
        """Pause `action` on `error`. Return to fail the job, or raise `ResumeRequest`."""


class Action:
    """The failures and the policy of one action.

    The backend calls `add_failure_batch` and `add_task_report` as tasks report, and
    `enforce_policy` before it returns any result.
    """

    def __init__(
        self,
        lineage: Step,
        get_spark_conf: SparkConfProvider,
        is_short_circuiting: bool = False,
        is_strict: bool = False,
    ) -> None:
        self.lineage = lineage
        self._get_spark_conf = get_spark_conf
        self.settings = scope.get_settings()
        self.policy_scope = None if is_strict else scope.get_innermost_scope(PolicyScope)
        self.policy = self.policy_scope.policy if self.policy_scope else Policy()
        self.pause_handler = scope.get_innermost_scope(PauseHandler)
        # Read now, since another thread may consume the action's iterator or receive its reports.
        self.listeners = scope.list_scopes(ActionListener)
        self.error: JobFailed | None = None
        self.breakpoint_tracker = FailureTracker()
        self.reread_input: Callable[[int, int], Iterable[RecordBatch]] | None = None
        """Set by the backend: re-reads a chain's input, given an operator id and a partition."""
        self.call_on_worker: Callable[..., object] | None = None
        """Set by the backend: executes an operation of a proxy on the proxy's worker."""
        self.spark_message = ""
        """Set by the backend: the text of an error of Spark's own, which a suite may match."""
        self.live_steps: dict[int, LiveStep] = {}
        """Set by the backend: the DataFrame steps that failed, by operator id."""
        self.reused_outputs = "the shuffles and caches of this job"
        """Set by the backend: the data that a resumed job cannot compute again, or "" if none."""
        self._search_limit = MAX_SEARCH_RECORDS if is_short_circuiting else None
        self.is_short_circuiting = is_short_circuiting
        self._spill_buffer = SpillBuffer()
        self._reset_state()

    def _reset_state(self) -> None:
        self.tracker = FailureTracker()
        self.has_failed = False
        self.has_unread_input = False
        """Set by the backend if some of the failing stage's input was never read."""
        should_search, is_live = (
            not self.settings.should_stop_at_first_failure,
            self.pause_handler is not None,
        )
        config = CaptureConfig(
            self.policy,
            self.settings.window_size,
            should_search,
            self._search_limit,
            is_live=is_live,
            redaction_rules=self.settings.redaction_rules,
        )
        for listener in self.listeners:
            config = listener.override_capture_config(config)
        self.config = config
        self.task_reports: list[TaskReport] = []
        self._inherited_batch_ids: set[int] = set()
        self._failed_task_metrics: list[TaskMetrics] = []
        self._new_failure_count = 0

    def prepare_resume(self, should_rerun_all: bool) -> None:
        """Discard the reports of the tasks that will rerun, and rebuild the capture config."""
        previous_reports = [] if should_rerun_all else self.task_reports
        self._reset_state()
        for task_report in previous_reports:
            if not task_report.metrics.has_failed:
                self.inherit_task_report(task_report)

    @property
    def is_max_count_exceeded(self) -> bool:
        max_count, policy_scope = self.policy.max_count, self.policy_scope
        if (
            policy_scope is None
            or max_count is None
            or policy_scope.tracker.ignored_count + self._new_failure_count <= max_count
        ):
            return False
        # Recount, since another thread's action may have recorded the same failures.
        with policy_scope.lock:
            self._new_failure_count = self.tracker.count_new_failures(policy_scope.tracker)
            return policy_scope.tracker.ignored_count + self._new_failure_count > max_count

    @property
    def should_stop(self) -> bool:
        """Whether the running tasks should be cancelled too."""
        return (
            self.has_failed
            and self.settings.should_stop_at_first_failure
            and not self.pause_handler
        ) or self.is_max_count_exceeded

    def add_failure_batch(self, batch: FailureBatch) -> tuple[FailureBatch, ...]:
        """Record `batch`, and return the batches that its `TaskReport` should retain."""
        batch = batch._replace(packed_records=self._spill_buffer.store_bytes(batch.packed_records))
        if batch.group_key.outcome == BREAKPOINT_HIT:
            self.breakpoint_tracker.add_failure_batch(batch)
            return ()
        if batch.group_key.outcome == FAILED:
            self.has_failed = True
        elif self.policy_scope is not None and self.policy.max_count is not None:
            rows = self.tracker.find_new_rows(batch)
            with self.policy_scope.lock:
                self._new_failure_count += len(self.policy_scope.tracker.find_new_rows(batch, rows))
        self.tracker.add_failure_batch(batch)
        return (batch,)

    def add_task_report(self, task_report: TaskReport) -> None:
        """Add `task_report`, whose batches have already been passed to `add_failure_batch`."""
        self.task_reports.append(task_report)
        if task_report.metrics.has_failed:
            self._failed_task_metrics.append(task_report.metrics)

    def inherit_task_report(self, task_report: TaskReport) -> None:
        """Add the `task_report` and the failures of data that an earlier action computed."""
        self.task_reports.append(task_report)
        if (
            task_report.cumulative_batches
            and id(task_report.cumulative_batches) not in self._inherited_batch_ids
        ):
            self._inherited_batch_ids.add(id(task_report.cumulative_batches))
            for batch in task_report.cumulative_batches:
                self.add_failure_batch(batch)

    @property
    def is_policy_violated(self) -> bool:
        """Whether `max_count` is exceeded, or the policy disallows an inherited failure."""
        return bool(self.tracker) and (
            self.is_max_count_exceeded or self._find_disallowed_failures() is not None
        )

    def check_inherited_failures(self) -> None:
        """Raise `JobFailed` before any task runs if inherited failures violate the policy."""
        if self.is_policy_violated:
            self.enforce_policy()

    def enforce_policy(self, spark_error: BaseException | None = None) -> None:
        """Raise `JobFailed` if a task failed or the ignored records violate the policy.

        The error is also an instance of the type of `spark_error`, if that is given.
        """
        if self.breakpoint_tracker or self.config.watchpoints:
            self._notify_breakpoint_hits()
        if not self.tracker and not (self.policy_scope and self.policy.errors):
            return
        if self.has_failed:
            self._set_job_error(JobFailed, self._build_job_failure_set(), spark_error)
            self._pause_job()
        else:
            self._collect_secrets()
        if self.policy_scope is not None:
            self.policy_scope.merge_action(self)
        if not self.has_failed:
            self._check_ignored_records(spark_error)
        self._notify_action_end()
        if self.error is not None:
            try:
                raise self.error
            finally:
                self.error = None  # Avoid a reference cycle through this frame.

    def handle_backend_error(self) -> None:
        """Record the ignored records after a backend error, since a cache may omit them now."""
        if self.tracker.ignored_count:
            self._collect_secrets()
            if self.policy_scope is not None:
                self.policy_scope.merge_action(self)
            self._notify_action_end()

    def _notify_action_end(self) -> None:
        if self.policy_scope is None or self.policy_scope.should_report:
            for listener in self.listeners:
                listener.on_action_end(self)

    def _build_job_failure_set(self) -> FailureSet:
        failure_set = self._build_failure_set(FAILED)
        for group in failure_set.groups if self.policy.errors else ():
            add_ignore_hint(group, self.policy)
        reread_input = self.reread_input and partial(
            _iter_failing_inputs, self.tracker, self.reread_input
        )
        return failure_set._replace(
            is_lower_bound=self._has_unsearched_input(failure_set),
            reread_inputs=reread_input,
            live_steps=self.live_steps,
        )

    def _pause_job(self) -> None:
        if self.pause_handler is not None and self.error is not None:
            error, self.error = self.error, None
            self.pause_handler.pause_job(self, error)
            self.error = error

    def _check_ignored_records(self, spark_error: BaseException | None) -> None:
        if violation := self._find_disallowed_failures() or self._find_zip_misalignment():
            self._set_job_error(JobFailed, violation, spark_error)
        elif self.policy_scope is not None and (limit := self.policy_scope.find_exceeded_limit()):
            hint = self._format_limit_hint(limit)
            failure_set = self.policy_scope.get_failure_set()._replace(
                violation_reason=f"which is more than {limit.description} allows{hint}",
                is_lower_bound=self.has_unread_input or limit.is_count,
            )
            self._set_job_error(IgnoreLimitExceeded, failure_set, spark_error)

    def _format_limit_hint(self, limit: ExceededLimit) -> str:
        if self.is_short_circuiting and not limit.is_count:
            return ". take, first and isEmpty read only a few records, so give them a max_count"
        return ""

    def _find_zip_misalignment(self) -> FailureSet | None:
        """Return the ignored records if a step on only one side of a `zip` has any, or None."""
        if not self.tracker.ignored_count or (
            self.policy_scope and not self.policy_scope.tracker.has_zip
        ):
            return None
        one_sided_step_ids: set[int] = set()
        for step in self.lineage.collect_ancestors().values():
            if step.kind == StepKind.ZIP:
                left_ids = step.parents[0].collect_ancestors().keys()
                one_sided_step_ids |= left_ids ^ step.parents[-1].collect_ancestors().keys()
        if not any(map(self.tracker.list_failed_partitions, one_sided_step_ids)):
            return None
        violation_reason = (
            "on one side of a zip, which would pair the wrong records. Zip first, then map"
        )
        return self._build_failure_set(IGNORED, SKIPPED)._replace(violation_reason=violation_reason)

    def _notify_breakpoint_hits(self) -> None:
        breakpoint_tracker, self.breakpoint_tracker = self.breakpoint_tracker, FailureTracker()
        breakpoint_tracker.add_task_reports(self.task_reports, self.lineage)
        self._register_watchpoint_steps(breakpoint_tracker)
        for listener in self.listeners:
            listener.on_breakpoint_hits(breakpoint_tracker)

    def _register_watchpoint_steps(self, tracker: FailureTracker) -> None:
        for step_id, operator in self.config.watchpoints:
            if tracker.list_failed_partitions(operator.id):
                watched_step = self.lineage.collect_ancestors()[step_id]
                tracker.register_lineage(Step(operator.id, operator.name, (watched_step,)))

    def _build_failure_set(self, *outcomes: str) -> FailureSet:
        self.tracker.add_task_reports(self.task_reports, self.lineage)
        self._register_watchpoint_steps(self.tracker)
        self._collect_secrets()
        return self.tracker.build_failure_set(*outcomes)

    def _collect_secrets(self) -> None:
        if self.tracker:
            from oop_engine.redaction import secret_names

            self.tracker.secrets |= (
                secret_names.find_environment_secrets() | secret_names.find_caller_secrets()
            )
            self.tracker.secrets |= secret_names.find_setting_secrets(self._get_spark_conf())
            self.tracker.redaction_rules |= set(self.settings.redaction_rules)
            self.tracker.should_hide_records |= self.settings.should_hide_records

    def _has_unsearched_input(self, failure_set: FailureSet) -> bool:
        return self.has_unread_input or any(
            group.operator_id
            in {partition_key.step_id for partition_key in metrics.input_counts}
            - metrics.searched_operator_ids
            for group in failure_set.groups
            for metrics in self._failed_task_metrics
        )

    def _find_disallowed_failures(self) -> FailureSet | None:
        """Return the failures inherited from cached or shuffled data, if the policy rejects any."""
        allowed_groups = self.policy_scope.allowed_groups if self.policy_scope else set()
        unchecked_groups = self.tracker.get_group_keys(IGNORED) - allowed_groups
        if not (unchecked_groups and self._inherited_batch_ids):
            return None
        failure_set = self._build_failure_set(IGNORED)
        if all(self.policy.can_ignore(type(group.error)) for group in failure_set.groups):
            allowed_groups |= unchecked_groups
            return None
        return failure_set._replace(
            violation_reason="when the cached or shuffled data that this action reads was made. "
            "Run this action under a matching oop.ignore too, or build the RDD again"
        )

    def _set_job_error(
        self,
        error_type: type[JobFailed],
        failure_set: FailureSet,
        spark_error: BaseException | None,
    ) -> None:
        from oop_engine.driver import excepthook, manifest
        from oop_engine.driver.failure_message import MAX_DISPLAYED_RECORDS, format_failure_message
        from oop_engine.driver.pyspark_exception import copy_spark_error_attributes
        from oop_engine.driver.redacted_cause import build_redacted_cause
        from oop_engine.redaction.redactor import create_redactor
        from oop_engine.text_format import escape_lines

        redactor = create_redactor(failure_set.redaction_config)
        summary = manifest.build_manifest(
            failure_set, redactor, max_records=MAX_DISPLAYED_RECORDS, max_snapshots=1
        )
        base_type = type(spark_error) if spark_error else self.settings.spark_error_type
        self.error = create_uninitialized_error(error_type, base_type)
        text = format_failure_message(summary)
        if base_type is not None:  # A PySpark suite may match any part of the user's message.
            message = self.spark_message or failure_set.groups[0].snapshots[0].errors[0].message
            full_message = redactor.redact_output(message)
            if full_message not in text:
                text += "\n\n" + escape_lines(full_message)
        JobFailed.__init__(self.error, text, Failures(lambda: failure_set))
        if spark_error:
            copy_spark_error_attributes(self.error, spark_error)
            self.error.spark_error = spark_error
        self.error.__cause__ = build_redacted_cause(failure_set.groups[0], redactor)
        if not self.settings.is_pytest_run:
            excepthook.install_excepthooks()


def _iter_failing_inputs(
    tracker: FailureTracker,
    reread_input: Callable[[int, int], Iterable[RecordBatch]],
    operator_id: int,
) -> Iterator[tuple[int, Iterable[RecordBatch]]]:
    return (
        (partition, reread_input(operator_id, partition))
        for partition in tracker.list_failed_partitions(operator_id)
    )
