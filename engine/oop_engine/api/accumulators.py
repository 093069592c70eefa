"""Accumulators, which tasks update and the driver reads."""

from typing import Any, Self

from oop_engine.capture.operators import allocate_step_id
from oop_engine.errors import OopError
from oop_engine.runtime.scheduler.context_state import ContextState
from oop_engine.runtime.task_context import TaskContext
from oop_engine.values.placeholders import AccumulatorBase


class AccumulatorParam[T]:
    """Defines the zero value and the addition of an accumulator's type."""

    __module__ = "pytest_oop"

    def zero(self, value: T) -> T:
        raise NotImplementedError

    def addInPlace(self, value1: T, value2: T) -> T:
        raise NotImplementedError


class AddingAccumulatorParam(AccumulatorParam[Any]):
    """The default `AccumulatorParam`, for `int`, `float` and `complex` values."""

    def zero(self, value: object) -> Any:
        return value * 0 if isinstance(value, int) else type(value)()

    def addInPlace(self, value1: Any, value2: Any) -> Any:
        return value1 + value2


class Accumulator[T](AccumulatorBase):
    """A total that tasks add to and the driver reads. Each finished task counts once."""

    __module__ = "pytest_oop"

    def __init__(self, aid: int, value: T, accum_param: AccumulatorParam[T]) -> None:
        self.aid = aid
        self.accum_param = accum_param
        self.local_value = value
        self._is_in_task = False

    @classmethod
    def _create_on_driver(
        cls, value: T, param: AccumulatorParam[T] | None, context_state: ContextState
    ) -> Self:
        if param is None and not isinstance(value, int | float | complex):
            raise TypeError(f"accum_param is required for a value of type {type(value).__name__}")
        accumulator = cls(allocate_step_id(), value, param or AddingAccumulatorParam())
        context_state.accumulators[accumulator.aid] = accumulator
        return accumulator

    @property
    def value(self) -> T:
        self._check_on_driver()
        return self.local_value

    @value.setter
    def value(self, value: T) -> None:
        self._check_on_driver()
        self.local_value = value

    def _check_on_driver(self) -> None:
        if self._is_in_task:
            raise OopError(
                "a task can add to an accumulator, but only the driver can use its value"
            )

    def add(self, term: T) -> None:
        self.local_value = self.accum_param.addInPlace(self.local_value, term)

    def __iadd__(self, term: T) -> Self:
        self.add(term)
        return self

    def __reduce__(self) -> tuple[object, ...]:
        zero = self.accum_param.zero(self.local_value)
        return _deserialize_accumulator, (self.aid, zero, self.accum_param)

    def __str__(self) -> str:
        return str(self.local_value)

    def __repr__(self) -> str:
        return f"Accumulator<id={self.aid}, value={self.local_value}>"


def _deserialize_accumulator[T](aid: int, zero: T, param: AccumulatorParam[T]) -> Accumulator[T]:
    """Return the running task's copy of accumulator `aid`, initialized to `zero` on first use."""
    accumulator = Accumulator(aid, zero, param)
    accumulator._is_in_task = True
    task = TaskContext.get()
    return task.accumulators.setdefault(aid, accumulator) if task else accumulator
