"""Keeps the variables of a comprehension that raised, which Python clears as the error unwinds.

In `[int(field) for field in row]`, `field` is a variable of the enclosing frame only until the
exception leaves the comprehension. A `RAISE` callback of `sys.monitoring` runs before that.
"""

import atexit
import sys
from functools import cache, lru_cache
from opcode import opmap
from types import CodeType, TracebackType
from typing import Any

_UNRESERVED_TOOL_IDS = (4, 3)
_COMPREHENSION_OPCODE = opmap["LOAD_FAST_AND_CLEAR"]
_MAX_ENTRIES = 256
"""More than the failures of one vectorized batch, which are raised before any is saved."""

_variables_by_frame: dict[tuple[int, int], dict[str, object]] = {}
"""By frame id and instruction offset. A later raise overwrites the entry of a reused id."""


@cache
def enable_tracking() -> None:
    """Start tracking in this process, unless other tools hold every unreserved id."""
    monitoring = sys.monitoring
    tool_id = next((id_ for id_ in _UNRESERVED_TOOL_IDS if not monitoring.get_tool(id_)), None)
    if tool_id is not None:
        monitoring.use_tool_id(tool_id, "pytest-oop")
        monitoring.register_callback(tool_id, monitoring.events.RAISE, _save_variables)
        monitoring.set_events(tool_id, monitoring.events.RAISE)
        atexit.register(monitoring.free_tool_id, tool_id)


def get_variables(entry: TracebackType) -> dict[str, object]:
    """Return the variables of the comprehensions in which the traceback `entry` raised."""
    if entry.tb_lasti not in _find_names_by_offset(entry.tb_frame.f_code):
        return {}
    return _variables_by_frame.get((id(entry.tb_frame), entry.tb_lasti), {})


def clear_variables() -> None:
    _variables_by_frame.clear()


def _save_variables(code: CodeType, offset: int, error: BaseException) -> None:
    if _COMPREHENSION_OPCODE not in code.co_code:  # Runs for every frame of every exception.
        return
    try:
        frame = sys._getframe(1)  # `offset` may point into an inline cache, unlike `f_lasti`.
        if names := _find_names_by_offset(code).get(frame.f_lasti):
            variables = frame.f_locals
            if len(_variables_by_frame) >= _MAX_ENTRIES:
                del _variables_by_frame[next(iter(_variables_by_frame))]
            _variables_by_frame[id(frame), frame.f_lasti] = {
                name: variables[name] for name in names if name in variables
            }
    except Exception:  # A RecursionError, or a race with a thread, must not replace `error`.
        pass


@lru_cache(maxsize=256)
def _find_names_by_offset(code: CodeType) -> dict[int, list[str]]:
    """Map each instruction inside a comprehension to the variables that are in scope there."""
    if _COMPREHENSION_OPCODE not in code.co_code[::2]:
        return {}
    import dis

    spans: list[Any] = [
        (instruction, (at.lineno, at.col_offset), (at.end_lineno, at.end_col_offset))
        for instruction in dis.get_instructions(code)
        if (at := instruction.positions) and None not in at
    ]
    names_by_offset: dict[int, list[str]] = {}
    for declaration, start, end in spans:
        if declaration.opcode == _COMPREHENSION_OPCODE:
            for instruction, inner_start, inner_end in spans:
                if start <= inner_start and inner_end <= end:
                    names_by_offset.setdefault(instruction.offset, []).append(declaration.argval)
    return names_by_offset
