"""Makes `breakpoint()` inside an operator take a snapshot without pausing the job."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import is_
from types import FrameType

from oop_engine.capture import comprehension_variables, stack_frames
from oop_engine.capture.active_call import find_active_call
from oop_engine.capture.failure_collector import BreakpointHit
from oop_engine.introspection import UserFunction, is_internal_frame


class _BreakpointHook:
    """A `sys.breakpointhook` that records a hit in an operator, or else calls `fallback_hook`."""

    def __init__(self, fallback_hook: UserFunction | None) -> None:
        self.fallback_hook = fallback_hook

    def __call__(self, *args: object, **kwargs: object) -> None:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if record_hit := is_internal_frame(frame) and _find_breakpoint_handler(frame):
                traceback = stack_frames.build_live_traceback(sys._getframe(1), partial(is_, frame))
                record_hit(BreakpointHit().with_traceback(traceback))
                return
            frame = frame.f_back
        if self.fallback_hook is not None:
            self.fallback_hook(*args, **kwargs)


def _find_breakpoint_handler(frame: FrameType) -> Callable[[BreakpointHit], None] | None:
    """Return the callback that records a hit, if `frame` calls an operator's function."""
    if active_call := find_active_call(frame):
        return active_call.record_breakpoint_hit
    if frame.f_code.co_name == "call_udf" and "_oop_record_breakpoint" in frame.f_globals:
        return partial(frame.f_globals["_oop_record_breakpoint"], frame.f_locals)
    is_udf_wrapper = frame.f_code.co_name in ("call_udf", "call_udtf_method")
    monitor = is_udf_wrapper and frame.f_locals.get("monitor")
    return monitor and (lambda hit: monitor.record_breakpoint_hit(hit, frame.f_locals))  # type: ignore[return-value]


def install_breakpoint_hook(is_worker: bool) -> None:
    """Install the hook in this process.

    If `is_worker`, `breakpoint()` outside an operator does nothing, since there is no terminal.
    """
    comprehension_variables.enable_tracking()
    if not isinstance(sys.breakpointhook, _BreakpointHook):
        sys.breakpointhook = _BreakpointHook(None if is_worker else sys.breakpointhook)


@contextmanager
def use_breakpoint_hook() -> Iterator[None]:
    previous_hook = sys.breakpointhook
    install_breakpoint_hook(is_worker=False)
    try:
        yield
    finally:
        sys.breakpointhook = previous_hook
