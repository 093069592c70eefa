"""Decides whether two runs on different input raised the same error."""

import re
from traceback import walk_tb
from typing import NamedTuple

from oop_engine.driver.failures import IgnoreLimitExceeded, JobFailed
from oop_engine.introspection import is_user_frame
from pytest_oop.spark.internals.errors import is_spark_error

_VALUE_PATTERN = re.compile(r"'.*'|\".*\"|-?\b\d[\d.]*")


class ErrorSignature(NamedTuple):
    """The identity of an error. It excludes the message, which often quotes the input."""

    error_type: str
    location: tuple[object, ...]
    detail: str = ""


def list_error_signatures(error: Exception) -> list[ErrorSignature]:
    """Return one signature for each failure group of `error`, in the order of its report."""
    cause: BaseException = error
    if isinstance(error, JobFailed) and _is_explained_spark_error(error):
        cause = error.spark_error or error  # A run without the search raises this one.
    elif isinstance(error, JobFailed) and error.failures.groups:
        violation_reason = "too many" if isinstance(error, IgnoreLimitExceeded) else ""
        return [
            ErrorSignature(
                group.snapshots[0].errors[0].type_name,
                (group.operator, *group.location),
                violation_reason,
            )
            for group in error.failures.groups
        ]
    locations = [
        (frame.f_code.co_filename, line_number)
        for frame, line_number in walk_tb(error.__traceback__)
        if is_user_frame(frame)
    ]
    detail = _get_error_detail(cause)
    return [ErrorSignature(type(cause).__qualname__, tuple(locations[-1:]), detail)]


def _is_explained_spark_error(error: JobFailed) -> bool:
    groups = () if isinstance(error, IgnoreLimitExceeded) else error.failures.groups
    return any(group.is_raised_by_spark for group in groups)


def _get_error_detail(error: BaseException) -> str:
    if isinstance(error, KeyError):  # Removing records can raise KeyError for a different key.
        return str(error)
    if not is_spark_error(error):
        return ""
    from pytest_oop.spark.search.spark_errors import SparkFailure

    failure = SparkFailure.from_error(error)
    return failure.error_class or _VALUE_PATTERN.sub("", failure.message)  # Sail has no classes.
