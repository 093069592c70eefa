"""Implements `handle`: a per-operator error handler, which takes precedence over the policy."""

import enum
import sys
import threading
from typing import TYPE_CHECKING, Any

from oop_engine.capture.output_buffer import buffer_outputs
from oop_engine.capture.policy import ErrorTypes, validate_error_types
from oop_engine.errors import OopError
from oop_engine.introspection import UserFunction

if TYPE_CHECKING:
    from inspect import Signature

    from oop_engine.capture.operators import Operator
    from oop_engine.values.arguments import Arguments


class SkipSentinel(enum.Enum):
    """The type of `SKIP`, which a handler returns to drop the record."""

    SKIP = enum.auto()

    def __repr__(self) -> str:
        return "SKIP"


SKIP = SkipSentinel.SKIP


class SkipSignal(BaseException):
    """Propagates a skipped record's `error` past the user's `except` clauses, to be counted."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class DebuggerSkipError(Exception):
    """`oop skip` dropped the record."""


def create_debugger_skip() -> SkipSignal:
    return SkipSignal(DebuggerSkipError("dropped in the debugger"))


class CombinerError(BaseException):
    """Propagates a combine function's `error` and `operands` through PySpark's own code."""

    def __init__(self, error: BaseException, operator: Operator, operands: Arguments) -> None:
        self.error = error
        self.operator = operator
        self.operands = operands


class _OperatorThreadState(threading.local):
    is_in_operator = False


thread_state = _OperatorThreadState()

UNCOUNTED_SKIP_MESSAGE = (
    "a handler returned SKIP where nothing counts skipped records: run the job under a Harness, "
    "pytest --oop or pytest-oop run"
)


def get_spark_task_context() -> Any:
    """Return the `TaskContext` of the Spark task that this process is running, if any."""
    module = sys.modules.get("pyspark.taskcontext")
    return module and module.TaskContext.get()


class HandledFunction:
    """A function wrapped by `handle`."""

    def __init__(
        self,
        function: UserFunction,
        errors: tuple[type[BaseException], ...],
        handler: UserFunction,
        should_buffer_outputs: bool = False,
    ) -> None:
        self.__wrapped__ = function
        self.__name__ = getattr(function, "__name__", type(function).__name__)
        self.errors = errors
        self.handler = handler
        self.should_buffer_outputs = should_buffer_outputs

    @property
    def __signature__(self) -> Signature:
        """The wrapped function's signature, from which Spark infers the type of a UDF."""
        import inspect
        from annotationlib import Format

        return inspect.signature(self.__wrapped__, annotation_format=Format.FORWARDREF)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__annotations__", "__annotate__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        try:
            result = self.__wrapped__(*args, **kwargs)
            return buffer_outputs(result) if self.should_buffer_outputs else result
        except OopError:
            raise
        except self.errors as error:
            values = (*args, *kwargs.values())
            result = self.handler(error, values[0] if len(values) == 1 else values)
            if result is SKIP and thread_state.is_in_operator:
                raise SkipSignal(error) from None
            if result is SKIP and get_spark_task_context() is not None:
                raise OopError(UNCOUNTED_SKIP_MESSAGE) from error
            return result

    def with_buffered_outputs(self) -> HandledFunction:
        """Return a copy for `flatMap` that drains a generator, which raises only when read."""
        function = self.__wrapped__
        if isinstance(function, HandledFunction):
            function = function.with_buffered_outputs()
        return HandledFunction(function, self.errors, self.handler, should_buffer_outputs=True)


def handle(fn: UserFunction, errors: ErrorTypes, handler: UserFunction) -> UserFunction:
    """Wrap the operator function `fn`, so that `handler(error, record)` handles `errors`.

    The handler returns the result to use, or `SKIP` to drop the record. Skipped records are
    counted, and subject to the limits of `oop.ignore` if there are any.
    """
    for name, argument in (("fn", fn), ("handler", handler)):
        if not callable(argument):
            raise TypeError(
                f"handle(fn, errors, handler): {name} must be a function, "
                f"got {type(argument).__name__}"
            )
    return HandledFunction(fn, validate_error_types(errors, "errors"), handler)
