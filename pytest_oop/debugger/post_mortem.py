"""Opens the post-mortem prompt on the host's terminal."""

import sys
import threading
from types import TracebackType
from typing import TYPE_CHECKING

from oop_engine import scope
from oop_engine.capture import stack_frames
from oop_engine.capture.operators import OperatorKind
from oop_engine.capture.task_messages import BREAKPOINT_HIT
from oop_engine.driver import manifest
from oop_engine.driver.action_listener import ActionListener
from oop_engine.driver.failure_message import MAX_DISPLAYED_RECORDS, format_failure_message
from oop_engine.driver.failure_tracker import FailureTracker
from oop_engine.driver.failures import Failures, FailureSet
from oop_engine.errors import OopError
from pytest_oop.debugger.debug_session import DebugSession
from pytest_oop.debugger.pdb_mixin import install_pdb_mixin

if TYPE_CHECKING:
    from pytest_oop.debugger.paused_job import PausedJob

_prompt_lock = threading.RLock()


def build_caller_traceback() -> TracebackType | None:
    """Return the current call stack as a traceback."""
    return stack_frames.build_live_traceback(sys._getframe(1))


def start_post_mortem(
    failures: Failures,
    caller_traceback: TracebackType | None,
    intro: str = "",
    paused_job: PausedJob | None = None,
) -> None:
    """Open the prompt on the first of `failures`, with `caller_traceback` above its frames."""
    if not failures.groups:
        raise OopError("there is nothing to debug: no record failed")
    session = DebugSession(failures, caller_traceback, paused_job)
    intro = intro or format_failure_message(
        manifest.build_manifest(failures.get_failure_set(), None, MAX_DISPLAYED_RECORDS, 1)
    )
    with _prompt_lock, scope.get_settings().host.open_debugger() as debugger:
        install_pdb_mixin(debugger, session)
        debugger.message(f"{intro}\n")
        debugger.interaction(None, session.error)


class BreakpointScope(ActionListener):
    """Opens the prompt on the breakpoints that an action's functions hit."""

    def on_breakpoint_hits(self, breakpoint_tracker: FailureTracker) -> None:
        all_hits = breakpoint_tracker.build_failure_set(BREAKPOINT_HIT)
        groups = tuple(
            g for g in all_hits.groups if g.snapshots[0].operator.kind != OperatorKind.WATCHPOINT
        )
        if groups and scope.get_innermost_scope(BreakpointScope) is self:
            failure_set: FailureSet = all_hits._replace(groups=groups)
            start_post_mortem(Failures(lambda: failure_set), build_caller_traceback())
