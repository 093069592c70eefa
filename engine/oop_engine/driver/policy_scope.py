"""The scopes that set a policy and track the records ignored under it."""

import threading
from collections.abc import Callable
from fractions import Fraction
from functools import cached_property
from typing import TYPE_CHECKING

from oop_engine import scope
from oop_engine.capture.policy import ExceededLimit, Policy
from oop_engine.capture.task_messages import IGNORED, SKIPPED, CaptureConfig, GroupKey
from oop_engine.driver.action_listener import ActionListener
from oop_engine.driver.failure_tracker import FailureTracker
from oop_engine.driver.failures import Failures, FailureSet

if TYPE_CHECKING:
    from oop_engine.driver.action import Action


class TrackingScope(scope.Scope):
    """A scope that accumulates the ignored and skipped records of its actions."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.tracker = FailureTracker(spans_actions=True)
        self.lock = threading.RLock()
        self._failure_set: FailureSet | None = None

    @cached_property
    def failures(self) -> Failures:
        """A live view of the scope's failures, which reflects later actions."""
        return Failures(self.get_failure_set)

    def merge_action(self, action: Action) -> None:
        with self.lock:
            self.tracker.merge_tracker(action.tracker)
            self.tracker.add_task_reports(action.task_reports, action.lineage)
            self._failure_set = None

    def get_failure_set(self) -> FailureSet:
        with self.lock:
            if self._failure_set is None:
                failure_set = self.tracker.build_failure_set(IGNORED, SKIPPED)
                self._failure_set = failure_set._replace(policy=self.policy)
            return self._failure_set


class PolicyScope(TrackingScope):
    """A scope whose `policy` applies to the actions that run inside it."""

    is_failure_expected = False
    should_report = True
    """Whether `ActionListener.on_action_end` is called for this scope's actions."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.cleanups: dict[object, Callable[[], None]] = {}
        """Callbacks with which backends invalidate data that must not outlive the scope."""
        self.allowed_groups: set[GroupKey] = set()
        """The groups inherited from stored data that the policy is known to allow."""

    def find_exceeded_limit(self) -> ExceededLimit | None:
        """Return the limit that the ignored records exceed, or None."""
        with self.lock:
            if not self.tracker.ignored_count:
                return None
            is_count_only = self.policy.max_fraction is None
            fraction = Fraction(0) if is_count_only else self.tracker.compute_loss_fraction()
            return self.policy.find_exceeded_limit(self.tracker.ignored_count, fraction)

    def close(self) -> None:
        super().close()
        self.run_cleanups()

    def run_cleanups(self) -> None:
        while self.cleanups:
            self.cleanups.popitem()[1]()


class IgnoredRecordScope(TrackingScope, ActionListener):
    """Collects the records that actions ignore under any policy, so that all are reported."""

    def __init__(self) -> None:
        super().__init__(Policy())
        self.has_run_job = False
        self._policies: dict[int, Policy] = {}

    def override_capture_config(self, config: CaptureConfig) -> CaptureConfig:
        self.has_run_job = True
        return config

    def on_action_end(self, action: Action) -> None:
        if action.error is None:
            if action.tracker.ignored_count and action.policy.errors:
                # Keyed by identity, as each scope has its own. No limit applies across scopes.
                self._policies[id(action.policy)] = action.policy
                self.policy = action.policy if len(self._policies) == 1 else Policy()
            self.merge_action(action)
