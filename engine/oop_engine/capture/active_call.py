"""Finds the operator call, and its record, that a running frame is executing."""

from types import FrameType
from typing import NamedTuple

from oop_engine.capture.codegen import find_running_operator_index
from oop_engine.capture.failure_collector import BreakpointHit
from oop_engine.capture.operator_chain import FusedSegment
from oop_engine.introspection import FUSED_LOOP_FILENAME
from oop_engine.values.arguments import MISSING


class ActiveCall(NamedTuple):
    """A call of an operator's function that has not returned yet."""

    segment: FusedSegment
    operator_index: int
    """The operator's index in `segment`."""
    record: object
    read_count: int
    counter_value: int

    def record_breakpoint_hit(self, hit: BreakpointHit) -> None:
        self.segment.record_breakpoint_hit(
            self.operator_index, self.record, self.read_count, self.counter_value, hit
        )


def find_active_call(frame: FrameType) -> ActiveCall | None:
    """Return the operator call that `frame` is making, or `None` if it is no frame of a chain."""
    if frame.f_code.co_qualname in ("FusedSegment._iter_results", "FusedSegment._partition_result"):
        segment = frame.f_locals["self"]
        return ActiveCall(segment, len(segment.operators) - 1, MISSING, 0, 0)
    is_fused_loop = frame.f_code.co_filename == FUSED_LOOP_FILENAME
    index = find_running_operator_index(frame) if is_fused_loop else None
    if index is None:
        return None
    variables = frame.f_locals
    segment = variables["segment"]
    counter_value = variables[f"n{segment._counter_indexes[index]}"]
    record = variables.get(f"x{index}", MISSING)
    return ActiveCall(segment, index, record, variables["n0"], counter_value)
