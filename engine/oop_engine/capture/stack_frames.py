"""Filters and links traceback entries, and computes and applies deltas between saved stacks."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType, TracebackType
from typing import NamedTuple

from oop_engine.introspection import Location, is_internal_frame
from oop_engine.values.saved_value import SavedValue


class SavedFrame(NamedTuple):
    """A stack frame's location and pickled variables."""

    location: Location
    source_line: str = ""
    module: str = ""
    first_line: int = 0
    parameters: tuple[str, ...] = ()
    """As in a signature: `a`, `*rest`, `**options`."""
    is_library: bool = False
    locals: dict[str, SavedValue] = {}  # noqa: RUF012
    globals: dict[str, SavedValue] = {}  # noqa: RUF012


type SavedStack = tuple[SavedFrame, ...]


class VariableChange(NamedTuple):
    """One variable in which two stacks differ."""

    frame_index: int
    is_global: bool
    name: str
    value: SavedValue | None
    """The value in the target stack, or `None` if that stack lacks the variable."""


def iter_traceback_entries(traceback: TracebackType | None) -> Iterator[TracebackType]:
    while traceback is not None:
        yield traceback
        traceback = traceback.tb_next


def link_traceback_entries(entries: Iterable[TracebackType]) -> TracebackType | None:
    """Link `entries`, outermost first, into a new traceback."""
    traceback = None
    for entry in reversed(list(entries)):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback


def build_live_traceback(
    frame: FrameType | None, is_boundary: Callable[[FrameType], bool] = lambda frame: False
) -> TracebackType | None:
    """Return a traceback as if `frame` had raised, from below the nearest `is_boundary` caller."""
    traceback = None
    while frame is not None and not is_boundary(frame):
        traceback = TracebackType(traceback, frame, frame.f_lasti, frame.f_lineno)
        frame = frame.f_back
    return traceback


def list_external_entries(traceback: TracebackType | None) -> list[TracebackType]:
    """Return the entries of `traceback` that are not in this package's frames."""
    return [
        entry
        for entry in iter_traceback_entries(traceback)
        if not is_internal_frame(entry.tb_frame)
    ]


def get_entry_location(entry: TracebackType) -> Location:
    code = entry.tb_frame.f_code
    return Location(code.co_filename, entry.tb_lineno or code.co_firstlineno, code.co_name)


def get_traceback_locations(traceback: TracebackType | None) -> tuple[Location, ...]:
    return tuple(map(get_entry_location, list_external_entries(traceback)))


def get_code_parameters(code: CodeType) -> tuple[str, ...]:
    """Return the parameter names of `code` in signature order, with `*` and `**` prefixes."""
    names = list(code.co_varnames)
    positional_count, named_count = code.co_argcount, code.co_argcount + code.co_kwonlyargcount
    variadic_names = iter(names[named_count:])
    var_positional = [f"*{next(variadic_names)}"] if code.co_flags & inspect.CO_VARARGS else []
    var_keyword = [f"**{next(variadic_names)}"] if code.co_flags & inspect.CO_VARKEYWORDS else []
    return (
        *names[:positional_count],
        *var_positional,
        *names[positional_count:named_count],
        *var_keyword,
    )


def has_same_locations(first: SavedStack, second: SavedStack) -> bool:
    return [frame.location for frame in first] == [frame.location for frame in second]


def diff_stacks(base: SavedStack, target: SavedStack) -> tuple[VariableChange, ...]:
    """Return the changes that turn `base` into `target`, which must have the same locations."""
    if not has_same_locations(base, target):
        raise ValueError("base and target must have the same code locations")
    return tuple(
        VariableChange(frame_index, is_global, name, new.get(name))
        for frame_index, (base_frame, target_frame) in enumerate(zip(base, target, strict=True))
        for is_global, old, new in (
            (False, base_frame.locals, target_frame.locals),
            (True, base_frame.globals, target_frame.globals),
        )
        for name in old | new
        if old.get(name) != new.get(name)
    )


def apply_stack_changes(base: SavedStack, changes: Iterable[VariableChange]) -> SavedStack:
    """Return a copy of `base` with `changes` applied. This is the inverse of `diff_stacks`."""
    frames = [frame._replace(locals={**frame.locals}, globals={**frame.globals}) for frame in base]
    for frame_index, is_global, name, value in changes:
        variables = frames[frame_index].globals if is_global else frames[frame_index].locals
        if value is None:
            variables.pop(name, None)
        else:
            variables[name] = value
    return tuple(frames)
