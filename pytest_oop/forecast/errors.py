"""The errors raised when no reliable forecast is possible."""

from collections.abc import Iterator
from contextlib import contextmanager

from oop_engine.errors import OopError


class CannotForecast(OopError, ValueError):
    """The measurements or the parameters allow no forecast; the message gives the reason."""

    __module__ = "pytest_oop"


class PoolOverloadedError(CannotForecast):
    """The pool cannot sustain the arrival rate, or its workers fail too often to finish a task."""


@contextmanager
def require_forecast_extra() -> Iterator[None]:
    """Convert a failed import of a library of the `forecast` extra into `CannotForecast`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise CannotForecast(
            f"forecasting needs {error.name}: pip install 'pytest-oop[forecast]'"
        ) from None
