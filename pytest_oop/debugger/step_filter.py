"""Decides where the debugger may stop in a replay: in user code that an operator calls."""

from types import FrameType
from typing import NamedTuple

from oop_engine.capture.active_call import find_active_call
from oop_engine.capture.operators import Operator
from oop_engine.introspection import is_backend_frame, is_internal_frame

# Internal functions that only forward a call to the user's function.
_PASSTHROUGH_FUNCTIONS = frozenset(
    {
        "__call__",
        "call_function",
        "call_operator",
        "buffer_outputs",
        "_iter_unbuffered_outputs",
        "call_udf",
        "apply_function",
        "call_combiner",
        "combine_with_zero",
        "_call_foreach_partition",
    }
)


class OperatorCall(NamedTuple):
    """One call of an operator's function."""

    operator: Operator
    record_key: tuple[int, int]
    """Differs from one record to the next."""


def find_enclosing_call(frame: FrameType) -> OperatorCall | None:
    """Return the operator call that `frame` belongs to.

    Return `None` for an internal or PySpark frame, and for one that this package calls for another
    purpose, such as pickling.
    """
    if is_backend_frame(frame):
        return None
    caller = frame.f_back
    while caller is not None:
        if is_internal_frame(caller):
            if active_call := find_active_call(caller):
                operator = active_call.segment.operators[active_call.operator_index]
                return OperatorCall(operator, (id(active_call.segment), active_call.counter_value))
            if caller.f_code.co_name not in _PASSTHROUGH_FUNCTIONS:
                return None
        caller = caller.f_back
    return None
