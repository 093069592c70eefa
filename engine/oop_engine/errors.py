"""Errors that no record caused. They are never ignored and never grouped."""

import errno
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from oop_engine import scope


class OopError(Exception):
    """Base class for errors in the job itself; the message names the cause."""

    __module__ = "pytest_oop"


class Unpicklable(OopError, pickle.PicklingError):
    """A function or a value cannot be serialized between the driver and a worker."""

    __module__ = "pytest_oop"


class Unsupported(OopError, NotImplementedError):
    """The backend in use does not support the operation."""

    __module__ = "pytest_oop"


class MissingInput(OopError, FileNotFoundError):
    """An input path matches no file."""

    __module__ = "pytest_oop"


class OutputExists(OopError, FileExistsError):
    """The output directory already exists."""

    __module__ = "pytest_oop"


class SideEffectRefused(OopError, PermissionError):
    """A replay ended before a call that could change something outside it."""

    __module__ = "pytest_oop"


class LimitExceeded(OopError):
    """Ends a task that has ignored more than `max_count` records by itself."""


def is_disk_full_error(error: BaseException) -> bool:
    """Return whether `error` reports a full disk, an exceeded quota or a file size limit."""
    return type(error) is OSError and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def create_write_error(path: str, error: OSError) -> OopError:
    return OopError(f"cannot write {path}: {error.strerror or error}")


@contextmanager
def convert_write_errors(path: str) -> Iterator[None]:
    """Raise any `OSError` of the block as an `OopError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise create_write_error(path, error) from None


def create_uninitialized_error[E: BaseException](
    error_type: type[E], mixin_type: type[BaseException] | None
) -> E:
    """Return an instance of `error_type` without calling its `__init__`.

    It is also an instance of `mixin_type`, if one class can inherit from both.
    """
    if not (
        mixin_type is None
        or issubclass(error_type, mixin_type)
        or issubclass(mixin_type, BaseExceptionGroup)
    ):
        with suppress(TypeError):
            error_type = type(
                error_type.__name__, (error_type, mixin_type), {"__module__": error_type.__module__}
            )
    return error_type.__new__(error_type)


def create_spark_compatible_error[E: BaseException](error_type: type[E], message: str) -> E:
    """Return an `error_type` with `message` that is also a `Settings.spark_error_type`.

    Where the embedded engine replaces PySpark, a suite may expect PySpark's exception type.
    """
    error = create_uninitialized_error(error_type, scope.get_settings().spark_error_type)
    error.args = (message,)
    return error
