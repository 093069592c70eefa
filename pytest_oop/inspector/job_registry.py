"""Tracks the inspector's recent jobs and the operators selected for sampling."""

import itertools
import os
import tempfile
import threading
from time import monotonic

from oop_engine.driver.action import Action
from oop_engine.redaction.secret_names import find_environment_secrets
from oop_engine.runtime.task.progress_events import OperatorSelection
from oop_engine.runtime.task.progress_reporter import REPORT_INTERVAL_SECONDS
from oop_engine.runtime.worker.environment import EnvironCache
from pytest_oop.inspector.job_status import JobStatus

MAX_RETAINED_JOBS = 20
"""Older jobs are retained only while they are running."""


class JobRegistry:
    """Holds each recent job's status, and a file that tells workers which operators to sample."""

    def __init__(self) -> None:
        self.sampled_operator_ids: frozenset[int] = frozenset()
        self._jobs: dict[int, JobStatus] = {}
        self._job_ids = itertools.count(1)
        self._directory = tempfile.TemporaryDirectory(
            prefix="pytest-oop-", ignore_cleanup_errors=True
        )
        self._selection = OperatorSelection(os.path.join(self._directory.name, "selection"))
        self._selection.write_operator_ids(())
        self._selection_lock = threading.Lock()
        self._jobs_lock = threading.Lock()
        self._next_eager_sample_time = 0.0
        self._environ_cache = EnvironCache()
        self._scanned_variables: object = None
        self._secrets: frozenset[str] = frozenset()

    def register_job(self, action: Action) -> JobStatus:
        with self._jobs_lock:
            secrets = self._collect_environment_secrets()
            job = JobStatus(next(self._job_ids), action, secrets, self._get_task_selection)
            self._jobs[job.job_id] = job
            if len(self._jobs) > MAX_RETAINED_JOBS:
                for old_job in list(self._jobs.values())[:-MAX_RETAINED_JOBS]:
                    if not old_job.is_running:
                        del self._jobs[old_job.job_id]
            return job

    def get_jobs(self) -> dict[int, JobStatus]:
        """Return the retained jobs by id, oldest first."""
        return self._jobs.copy()

    def set_sampling(self, operator_id: int, should_sample: bool) -> None:
        with self._selection_lock:
            self.sampled_operator_ids = (
                self.sampled_operator_ids | {operator_id}
                if should_sample
                else self.sampled_operator_ids - {operator_id}
            )
            self._selection.write_operator_ids(self.sampled_operator_ids)

    def _get_task_selection(self) -> OperatorSelection:
        """Return the operator selection for a task that is starting.

        At most one task per report interval is sampled from its first record. Sampling all of them
        would slow down a job of many short tasks.
        """
        if not self.sampled_operator_ids or (now := monotonic()) < self._next_eager_sample_time:
            return self._selection
        self._next_eager_sample_time = now + REPORT_INTERVAL_SECONDS
        return self._selection._replace(initial_ids=self.sampled_operator_ids)

    def _collect_environment_secrets(self) -> frozenset[str]:
        """Return all secrets seen in the environment so far.

        This runs when a job starts, since a test may unset a variable before the job is displayed.
        """
        if (variables := self._environ_cache.get_variables()) is not self._scanned_variables:
            self._scanned_variables = variables
            self._secrets |= find_environment_secrets()
        return self._secrets

    def close(self) -> None:
        self._directory.cleanup()
