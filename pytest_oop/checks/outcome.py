"""Represents the outcome of a call as a value: its result, or the exception that it raised."""

from collections.abc import Callable
from typing import NamedTuple


class ExceptionOutcome(NamedTuple):
    """The outcome of a call that raised `error`."""

    error: Exception


def capture_outcome[*Args, R](function: Callable[[*Args], R], *args: *Args) -> R | ExceptionOutcome:
    """Return `function(*args)`, or an `ExceptionOutcome` if it raises."""
    try:
        return function(*args)
    except Exception as error:
        return ExceptionOutcome(error)
