"""Implements `oop.watch` and `oop.break_when`, which observe records in an unmodified pipeline."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

from oop_engine.capture.operators import create_user_operator, match_any_record
from oop_engine.capture.task_messages import BREAKPOINT_HIT, CaptureConfig
from oop_engine.capture.watchpoints import Watchpoint, get_match_count_key
from oop_engine.driver.action_listener import ActionListener
from oop_engine.driver.failure_tracker import FailureTracker
from oop_engine.driver.failures import Failures
from oop_engine.lineage import Origin
from oop_engine.scope import Visibility
from pytest_oop.spark.rdd.rdd_lineage import get_rdd_step


class WatchedRecords(ActionListener):
    """The matching records that an RDD has produced since it was watched, each counted once."""

    __module__ = "pytest_oop"
    visibility = Visibility.PROCESS  # It follows one RDD, whichever thread computes it.

    def __init__(
        self,
        kind: str,
        method_name: str,
        rdd: object,
        when: Callable[[Any], object] | None,
        limit: int,
    ) -> None:
        if isinstance(limit, bool) or not isinstance(limit, int) or limit < 0:
            raise ValueError(f"limit must be a non-negative integer, got {limit!r}")
        operator = create_user_operator(
            kind, method_name, match_any_record if when is None else when, limit
        )
        self._watchpoint = Watchpoint(get_rdd_step(rdd).id, operator._replace(is_builtin=True))
        self._limit = limit
        self._tracker = FailureTracker()

    def override_capture_config(self, config: CaptureConfig) -> CaptureConfig:
        return config._replace(watchpoints=(*config.watchpoints, self._watchpoint))

    def on_breakpoint_hits(self, breakpoint_tracker: FailureTracker) -> None:
        self._tracker.merge_tracker(breakpoint_tracker)

    @property
    def count(self) -> int:
        """The number of matching records, including those beyond `limit`."""
        match_count_key = get_match_count_key(self._watchpoint.operator, 0)
        return self._tracker.get_input_count(match_count_key.step_id)

    @property
    def records(self) -> list[Any]:
        """Copies of the first `limit` matching records, as they were at the watchpoint."""
        return list(islice(self._get_matches().iter_records(), self._limit))

    @property
    def origins(self) -> Sequence[Origin]:
        return self._get_matches().origins[: self._limit]

    def _get_matches(self) -> Failures:
        failure_set = self._tracker.build_failure_set(BREAKPOINT_HIT)
        operator_id = self._watchpoint.operator.id
        matching_groups = tuple(g for g in failure_set.groups if g.operator_id == operator_id)
        return Failures(lambda: failure_set._replace(groups=matching_groups))

    def __repr__(self) -> str:
        return f"<WatchedRecords count={self.count}>"
