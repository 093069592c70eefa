"""Records the progress of one job. Costly processing is deferred to the thread that reads it."""

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from time import monotonic
from typing import NamedTuple

from oop_engine.capture.input_reader import PartitionKey
from oop_engine.capture.task_messages import (
    FAILED,
    IGNORED,
    SKIPPED,
    FailureBatch,
    merge_input_counts,
)
from oop_engine.driver.action import Action
from oop_engine.driver.failure_tracker import FailureTracker
from oop_engine.driver.failures import FailureSet, JobFailed
from oop_engine.introspection import get_call_site
from oop_engine.lineage import Step, StepKind, StepMetrics, sort_steps_topologically
from oop_engine.redaction import RedactionConfig
from oop_engine.redaction.redactor import Redactor
from oop_engine.runtime.scheduler.job_listener import JobListener
from oop_engine.runtime.task.progress_events import (
    SAMPLED_KINDS,
    OperatorSelection,
    RecordSample,
    TaskProgress,
)
from oop_engine.runtime.task.task_runner import TaskDescription, TaskResult
from oop_engine.values.saved_value import SavedValue

MAX_RETAINED_SAMPLES = 20
"""The number of most recent samples retained for each operator."""
RATE_WINDOW_SECONDS = 2.0
_RATE_INTERVAL_SECONDS = 0.25


class _RatePoint(NamedTuple):
    timestamp: float
    input_counts: dict[int, int]


class JobStatusSnapshot(NamedTuple):
    """An unredacted copy of a job's status at one moment."""

    steps: list[StepMetrics]
    rates: dict[int, float]
    """Input records per second over about the last `RATE_WINDOW_SECONDS`, by step id."""
    samples: dict[int, list[RecordSample]]
    functions: list[SavedValue]
    failure_set: FailureSet


class JobStatus(JobListener):
    """Stores the counts, samples and failures of `action`."""

    def __init__(
        self,
        job_id: int,
        action: Action,
        secrets: frozenset[str],
        get_selection: Callable[[], OperatorSelection],
    ) -> None:
        self.job_id = job_id
        self.call_site = get_call_site()
        self.state = "running"
        self.tasks_started = self.tasks_ended = 0
        self._settings, self._secrets, self._get_selection = action.settings, secrets, get_selection
        self._lineage: Step | None = action.lineage
        # Store descriptions, because the `Step` objects would keep the job's input alive.
        self._step_descriptions = [
            (step.id, step.name, [parent.id for parent in step.parents], step.kind)
            for step in action.lineage.collect_ancestors().values()
        ]
        self._start_time, self._end_time = monotonic(), 0.0
        self._lock = threading.Lock()
        self._partition_counts: dict[PartitionKey, int] = {}
        self._final_partition_counts: dict[PartitionKey, int] = {}
        self._input_counts: dict[int, int] = {}
        self._rate_points = deque(
            [_RatePoint(self._start_time, {})], int(RATE_WINDOW_SECONDS / _RATE_INTERVAL_SECONDS)
        )
        self._samples = defaultdict[int, deque[RecordSample]](
            lambda: deque(maxlen=MAX_RETAINED_SAMPLES)
        )
        self._functions: dict[int, SavedValue] = {}
        self._pending_batches: deque[FailureBatch] = deque()
        self._live_tracker: FailureTracker | None = None
        self._final_tracker: FailureTracker | None = None

    def on_task_start(self, partition: int) -> OperatorSelection:
        self.tasks_started += 1
        return self._get_selection()

    def on_task_progress(self, progress: TaskProgress) -> None:
        self._update_input_counts(progress.input_counts, self._partition_counts)
        self.on_task_failures(progress.failure_previews)
        with self._lock:
            for sample in progress.samples:
                self._samples[sample.partition_key.step_id].append(sample)
            for operator_id, function in progress.functions.items():
                self._functions.setdefault(operator_id, function)

    def on_task_failures(self, batches: Iterable[FailureBatch]) -> None:
        self._pending_batches += batches

    def on_task_end(self, task: TaskDescription, result: TaskResult) -> None:
        self.tasks_ended += 1
        # These counts override the task's progress reports, which include a record in flight.
        self._update_input_counts(result.metrics.input_counts, self._final_partition_counts)

    def on_job_end(self, action: Action, error_type: type[BaseException] | None) -> None:
        """Record the final state, and switch to the failure tracker of `action`.

        That tracker also has failures that occurred on the driver or killed a worker.
        """
        if action.tracker and (error_type is None or issubclass(error_type, JobFailed)):
            action.tracker.register_lineage(action.lineage)
            self._final_tracker = action.tracker
            self._pending_batches.clear()
        if self._final_tracker or not (self._pending_batches or self._live_tracker):
            self._lineage = None
        self._end_time = monotonic()
        if error_type:
            self.state = "failed" if issubclass(error_type, Exception) else "stopped"
        else:
            self.state = "done"

    def _update_input_counts(
        self, input_counts: dict[PartitionKey, int], previous_counts: dict[PartitionKey, int]
    ) -> None:
        """Set each partition's count to its maximum in `input_counts` and `previous_counts`."""
        with self._lock:
            old_counts = {key: self._partition_counts.get(key, 0) for key in input_counts}
            merge_input_counts(previous_counts, input_counts.items())
            for key, old_count in old_counts.items():
                self._partition_counts[key] = previous_counts[key]
                step_count = self._input_counts.get(key.step_id, 0)
                self._input_counts[key.step_id] = step_count + previous_counts[key] - old_count
            if (now := monotonic()) - self._rate_points[-1].timestamp >= _RATE_INTERVAL_SECONDS:
                self._rate_points.append(_RatePoint(now, self._input_counts.copy()))

    @property
    def is_running(self) -> bool:
        return self.state == "running"

    @property
    def elapsed_seconds(self) -> float:
        return (self._end_time or monotonic()) - self._start_time

    @cached_property
    def steps(self) -> tuple[StepMetrics, ...]:
        return sort_steps_topologically(
            {
                step_id: StepMetrics(step_id, name, tuple(parents), kind=kind)
                for step_id, name, parents, kind in self._step_descriptions
            }
        )

    @cached_property
    def operator_ids(self) -> frozenset[int]:
        return frozenset(
            step.id for step in self.steps if step.kind and step.kind not in StepKind.ALL
        )

    @cached_property
    def sampleable_ids(self) -> frozenset[int]:
        return frozenset(step.id for step in self.steps if step.kind in SAMPLED_KINDS)

    @cached_property
    def redactor(self) -> Redactor:
        """Applies the settings that were active when the job started."""
        rules = frozenset(self._settings.redaction_rules)
        return Redactor(RedactionConfig(self._secrets, rules, self._settings.should_hide_records))

    def take_snapshot(self) -> JobStatusSnapshot:
        """Return the current status. Callers must not call this concurrently."""
        with self._lock:
            input_counts, oldest_point = self._input_counts.copy(), self._rate_points[0]
            samples = {
                operator_id: list(retained_samples)
                for operator_id, retained_samples in self._samples.items()
            }
            functions = list(self._functions.values())
        elapsed = max(monotonic() - oldest_point.timestamp, _RATE_INTERVAL_SECONDS)
        rates = {
            step_id: max(count - oldest_point.input_counts.get(step_id, 0), 0) / elapsed
            for step_id, count in input_counts.items()
        }
        failure_set = self._build_failure_set()
        ignored_counts = Counter[int]()
        for group in failure_set.groups:
            ignored_counts[group.operator_id] += group.count
        steps = [
            step._replace(
                input_count=input_counts.get(step.id), ignored_count=ignored_counts[step.id]
            )
            for step in self.steps
        ]
        return JobStatusSnapshot(
            steps, rates if self.is_running else {}, samples, functions, failure_set
        )

    def _build_failure_set(self) -> FailureSet:
        lineage = self._lineage
        if self._final_tracker is None and lineage is not None and self._pending_batches:
            self._live_tracker = self._live_tracker or FailureTracker()
            with suppress(IndexError):
                while True:
                    self._live_tracker.add_failure_batch(self._pending_batches.popleft())
            self._live_tracker.register_lineage(lineage)
        tracker = self._final_tracker or self._live_tracker
        return tracker.build_failure_set(FAILED, IGNORED, SKIPPED) if tracker else FailureSet()
