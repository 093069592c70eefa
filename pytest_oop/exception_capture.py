"""Implements `oop.capture()`, which saves any exception as the failure of one call."""

import inspect
from collections.abc import Callable, Generator, Iterator
from functools import wraps
from types import TracebackType
from typing import Any, cast

from oop_engine.capture import comprehension_variables
from oop_engine.capture.operators import Operator, OperatorKind, allocate_step_id, get_function_name
from oop_engine.capture.task_messages import FAILED
from oop_engine.driver.driver_failures import DriverFailure, build_failure_batch
from oop_engine.driver.failure_tracker import FailureTracker
from oop_engine.driver.failures import Failures, FailureSet, JobFailed, find_job_failures
from oop_engine.exception_state import transparent_contextmanager
from oop_engine.introspection import Location, UserFunction, get_call_site
from oop_engine.lineage import Step
from oop_engine.values.arguments import Arguments
from oop_engine.values.placeholders import Placeholder


def build_failure_set_from_error(
    error: BaseException,
    name: str,
    call_site: Location,
    function: UserFunction,
    arguments: Arguments,
) -> FailureSet:
    """Return a failure set whose only failure is `error`, raised by `function` on `arguments`."""
    tracker = FailureTracker()
    operator = Operator(OperatorKind.GROUP_CALL, name, function, allocate_step_id(), call_site)
    tracker.add_failure_batch(build_failure_batch(operator, error, [DriverFailure(arguments)]))
    tracker.register_lineage(Step(operator.id, name))
    return tracker.build_failure_set(FAILED)


class ExceptionCapture:
    """A context manager and decorator that passes each propagating error to `save_failure`.

    Only the failure of a decorated function can be replayed.
    """

    def __init__(self, save_failure: Callable[[BaseException, JobFailed], None]) -> None:
        self._save_failure = save_failure
        self._call_site = get_call_site()
        comprehension_variables.enable_tracking()

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, error_type: object, error: BaseException | None, _: TracebackType | None
    ) -> None:
        placeholder = Placeholder(
            "with block", "only a function that oop.capture() decorates can be replayed"
        )
        self._save_exception(error, "capture()", placeholder, Arguments(()))

    def __call__[F: Callable[..., Any]](self, function: F) -> F:
        @transparent_contextmanager
        def capture_errors(args: tuple[object, ...], kwargs: dict[str, object]) -> Iterator[None]:
            try:
                yield
            except Exception as error:
                record = Arguments.from_call(function, args, kwargs)
                operator_name = f"capture({get_function_name(function)})"
                self._save_exception(error, operator_name, function, record)
                raise

        @wraps(function)
        def sync_wrapper(*args: object, **kwargs: object) -> object:
            with capture_errors(args, kwargs):
                return function(*args, **kwargs)

        @wraps(function)
        async def async_wrapper(*args: object, **kwargs: object) -> object:
            with capture_errors(args, kwargs):
                return await function(*args, **kwargs)

        @wraps(function)
        def generator_wrapper(*args: object, **kwargs: object) -> Generator[object, object, object]:
            with capture_errors(args, kwargs):
                return (yield from function(*args, **kwargs))

        if inspect.iscoroutinefunction(function):
            return cast(F, async_wrapper)
        return cast(F, generator_wrapper if inspect.isgeneratorfunction(function) else sync_wrapper)

    def _save_exception(
        self,
        error: BaseException | None,
        operator_name: str,
        function: UserFunction,
        record: Arguments,
    ) -> None:
        if not isinstance(error, Exception):
            return
        for job_error in find_job_failures(error):
            self._save_failure(error, job_error)
        if not find_job_failures(error):
            failure_set = build_failure_set_from_error(
                error, operator_name, self._call_site, function, record
            )
            self._save_failure(error, JobFailed("", Failures(lambda: failure_set)))
