"""Reads and writes the state of a user's exception, bypassing its attribute hooks.

A frozen dataclass rejects every assignment, and a `__getattr__` may raise or return anything.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from types import TracebackType


def get_notes(error: BaseException) -> list[object]:
    notes = vars(error).get("__notes__")
    return notes if isinstance(notes, list) else []


def add_note(error: BaseException, note: str) -> None:
    vars(error)["__notes__"] = [*get_notes(error), note]


def set_attributes(error: BaseException, attributes: dict[str, object]) -> None:
    for name, value in attributes.items():
        object.__setattr__(error, name, value)


def transparent_contextmanager[**P, T](
    function: Callable[P, Iterator[T]],
) -> Callable[P, AbstractContextManager[T]]:
    """Decorate `function` as `contextmanager` does, for a block that runs the user's code.

    `contextmanager` assigns `__traceback__`, and so replaces a frozen exception with the
    `AttributeError` of that assignment.
    """
    create_context = contextmanager(function)
    return wraps(function)(
        lambda *args, **kwargs: _TransparentContext(create_context(*args, **kwargs))
    )


class _TransparentContext[T](AbstractContextManager[T]):
    def __init__(self, context: AbstractContextManager[T]) -> None:
        self._context = context

    def __enter__(self) -> T:
        return self._context.__enter__()

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        try:
            return self._context.__exit__(error_type, error, traceback)
        except AttributeError:
            if error is None or type(error).__setattr__ is BaseException.__setattr__:
                raise
            error.with_traceback(traceback)
            return False
