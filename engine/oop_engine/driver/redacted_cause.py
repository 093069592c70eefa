"""Builds the `__cause__` of a `JobFailed`, whose text any logger may print."""

from collections.abc import Iterator
from contextlib import suppress

from oop_engine.driver.failures import Group, list_chained_errors
from oop_engine.exception_state import get_notes, set_attributes
from oop_engine.redaction.redactor import Redactor, save_redacted_value
from oop_engine.replay.frame_builder import rebuild_error
from oop_engine.values.saved_value import MAX_MESSAGE_LENGTH, get_error_message, restore_value
from oop_engine.values.value_repr import format_repr


def build_redacted_cause(group: Group, redactor: Redactor) -> BaseException:
    """Return `group.error`, or a copy with redacted text. Its frames keep their real values."""
    if not any(_has_secret(error, redactor) for error in list_chained_errors(group.error)):
        return group.error
    return _redact_chain(rebuild_error(group.snapshots[0]), redactor)


def _list_notes(error: BaseException) -> list[str]:
    return list(map(_format_text, get_notes(error)))


def _format_text(value: object) -> str:
    return value if isinstance(value, str) else format_repr(value, MAX_MESSAGE_LENGTH)


def _iter_texts(error: BaseException) -> Iterator[str]:
    yield get_error_message(error)
    yield from _list_notes(error)
    yield from map(_format_text, vars(BaseException)["args"].__get__(error))
    for member in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
        yield from _iter_texts(member)


def _has_secret(error: BaseException, redactor: Redactor) -> bool:
    return any(text and redactor.redact_output(text) != text for text in _iter_texts(error))


def _redact_chain(error: BaseException, redactor: Redactor) -> BaseException:
    redacted = _redact_error(error, redactor)
    if error.__context__ is not None:  # `rebuild_error` also makes each cause the context.
        context = _redact_chain(error.__context__, redactor)
        set_attributes(redacted, {"__context__": context})
        if error.__cause__ is not None:
            set_attributes(redacted, {"__cause__": context})
    return redacted.with_traceback(error.__traceback__)


def _redact_error(error: BaseException, redactor: Redactor) -> BaseException:
    """Return an instance of the type of `error`, with no secret in its text."""
    if not _has_secret(error, redactor):
        return error
    masked_copy = restore_value(save_redacted_value(redactor, error))
    if isinstance(masked_copy, type(error)) and not _has_secret(masked_copy, redactor):
        return masked_copy
    with suppress(Exception):
        return _override_text(error, type(error), redactor)
    return _override_text(error, Exception, redactor)


def _override_text(
    error: BaseException, base: type[BaseException], redactor: Redactor
) -> BaseException:
    """Return a copy of `error` in a subclass of `base` whose `str` and `repr` are redacted."""
    error_type, message = type(error), redactor.redact_output(get_error_message(error))
    namespace = {
        "__module__": error_type.__module__,
        "__qualname__": error_type.__qualname__,
        "__str__": lambda self: message,
        "__repr__": BaseException.__repr__,
    }
    subclass: type[BaseException] = type(error_type.__name__, (base,), namespace)
    arguments: tuple[object, ...] = (message,)
    if isinstance(error, BaseExceptionGroup):
        arguments += ([_redact_chain(member, redactor) for member in error.exceptions],)
    builtin_base: type[BaseException] = next(c for c in base.__mro__ if c.__module__ == "builtins")
    substitute: BaseException = builtin_base.__new__(subclass, *arguments)
    BaseException.__init__(substitute, *arguments)
    notes = list(map(redactor.redact_output, _list_notes(error)))
    vars(substitute).update(vars(error), __notes__=notes)
    return substitute
