"""Forwards a worker's log records and warnings to the driver, for the current test to capture."""

import logging
import sys
import warnings
from collections.abc import Callable
from typing import NamedTuple

from oop_engine.monkeypatch import PatchStack
from oop_engine.values.saved_value import ATOMIC_TYPES

type MessageSender = Callable[[ForwardedLogRecord | ForwardedWarning], None]


class ForwardedLogRecord(NamedTuple):
    """The attributes of a worker's `LogRecord`, in picklable form."""

    fields: dict[str, object]

    def emit_on_driver(self) -> None:
        record = logging.makeLogRecord(self.fields)
        logger = logging.getLogger(record.name)
        if logger.isEnabledFor(record.levelno):
            logger.handle(record)


class ForwardedWarning(NamedTuple):
    """A warning that was issued on a worker."""

    message: str
    categories: tuple[tuple[str, str], ...]
    """The module and name of each class in the category's MRO. The driver uses the first it has."""
    file: str
    line: int

    def emit_on_driver(self) -> None:
        candidates = (
            getattr(sys.modules.get(module), name, None) for module, name in self.categories
        )
        category = next(filter(None, candidates))
        # Bypass `__init__`, whose signature is unknown.
        warning = category.__new__(category, self.message)
        try:
            warnings.warn_explicit(warning, category, self.file, self.line)
        except Warning as error:
            error.add_note(f"on a worker, at {self.file}:{self.line}")
            raise error.with_traceback(None) from None


class LogForwarder(logging.Handler):
    """A handler that passes each log record to `send` as a `ForwardedLogRecord`."""

    def __init__(self, send: MessageSender) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # Fills in `message` and `exc_text`.
            fields = {
                name: value if type(value) in ATOMIC_TYPES else str(value)
                for name, value in vars(record).items()
            }
            fields |= {"msg": record.message, "args": None, "exc_info": None}
            self._send(ForwardedLogRecord(fields))
        except Exception:
            self.handleError(record)


def install_log_forwarding(send: MessageSender, patches: PatchStack) -> None:
    """Pass every log record and warning of this process to `send`, until `patches` is closed."""

    def forward_warning(
        message: Warning | str, category: type, file: str, line: int, *args: object
    ) -> None:
        categories = tuple((cls.__module__, cls.__name__) for cls in category.__mro__)
        send(ForwardedWarning(str(message), categories, file, line))

    def call_handlers(logger: logging.Logger, record: logging.LogRecord) -> None:
        forwarder.handle(record)
        if logger.hasHandlers():
            original_call_handlers(logger, record)

    # Patch `callHandlers`, since a handler on the root logger would make `basicConfig` a no-op.
    forwarder, original_call_handlers = LogForwarder(send), logging.Logger.callHandlers
    patches.set_attribute(logging.Logger, "callHandlers", call_handlers)
    patches.set_attribute(warnings, "showwarning", forward_warning)
    patches.callback(warnings.simplefilter, "ignore", ResourceWarning)  # Python's default.
    warnings.resetwarnings()


def reset_warning_filters() -> None:
    """Forward the next occurrence of each warning, so that the driver's filters apply to it."""
    warnings.simplefilter("default")
