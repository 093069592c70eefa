"""Redacts the secrets of a test's jobs from everything that pytest prints for that test."""

import copy
import inspect
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import pytest
from _pytest._code.code import TerminalRepr

from oop_engine.capture import stack_frames
from oop_engine.driver.failures import Failures, list_chained_errors
from oop_engine.driver.manifest import build_manifest
from oop_engine.introspection import is_framework_frame
from oop_engine.redaction import MASK, RedactionConfig
from oop_engine.redaction.redactor import Redactor, create_redactor
from oop_engine.text_format import escape_lines
from oop_engine.values.value_repr import format_repr
from pytest_oop.reports import terminal
from pytest_oop.spark.session import java_traces

MAX_UNSCANNED_JOBS = 50
_MAX_VARIABLE_LENGTH = 100_000


class OutputRedactor:
    """Redacts one test's output, which may show values of expected, caught or ignored failures."""

    def __init__(self) -> None:
        self.should_strip_java_traces = False
        """Whether to remove Spark's log entries about a failure from the captured output."""
        self._unscanned_failures: deque[Failures] = deque()
        self._redactors: list[Redactor] = []
        self._shared_redactors: dict[RedactionConfig, Redactor] = {}
        """One redactor for all the jobs that have the same settings."""

    def register_failures(self, failures: Failures) -> None:
        """Queue `failures` to be scanned for secrets, only once there is output to redact."""
        if failures not in self._unscanned_failures:
            self._unscanned_failures.append(failures)
        if len(self._unscanned_failures) > MAX_UNSCANNED_JOBS:
            self._scan_oldest_failures()

    def _scan_oldest_failures(self) -> None:
        failure_set = self._unscanned_failures.popleft().get_failure_set()
        settings = failure_set.redaction_config._replace(secrets=frozenset())
        if settings not in self._shared_redactors:
            self._shared_redactors[settings] = create_redactor(settings)
            self._redactors.append(self._shared_redactors[settings])
        redactor = self._shared_redactors[settings]
        for secret in failure_set.secrets:
            redactor.masker.register_secret(secret)
        build_manifest(failure_set, redactor)
        redactor.evict_unused_values()

    def add_redactor(self, redactor: Redactor, scanned_failures: Failures | None = None) -> None:
        self._redactors.append(redactor)
        if scanned_failures is not None and scanned_failures in self._unscanned_failures:
            self._unscanned_failures.remove(scanned_failures)

    def get_redactors(self) -> list[Redactor]:
        while self._unscanned_failures:
            self._scan_oldest_failures()
        self._redactors = self._redactors or [create_redactor()]
        return self._redactors

    def redact_traceback(self, longrepr: Any, error: BaseException, include_locals: bool) -> Any:
        """Return `longrepr`, pytest's representation of `error`, with its secrets masked."""
        error_chain = list_chained_errors(error)
        # Keep the ANSI colors in an assertion's message, which come from pytest.
        escape = terminal.escape_output if isinstance(error, AssertionError) else escape_lines
        # Scan the full reprs: pytest's truncation may separate a secret from its name.
        variables = [
            text
            for chained_error in error_chain
            for text in _iter_variable_reprs(chained_error, include_locals)
        ]
        for redactor in self.get_redactors():
            redactor.register_error_secrets(error_chain)
            for text in variables:
                redactor.masker.mask_text(text)
            longrepr = _redact_longrepr(longrepr, redactor, escape)
        return longrepr

    def redact_output(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        sections = report.sections
        if self.should_strip_java_traces:
            sections = [
                (title, java_traces.strip_failure_log_entries(text)) for title, text in sections
            ]
        for redactor in self.get_redactors() if sections else ():
            sections = [(title, text and redactor.redact_output(text)) for title, text in sections]
        report.sections = [
            (title, terminal.escape_output(text)) for title, text in sections if text
        ]
        if reason := vars(report).get("wasxfail"):
            vars(report)["wasxfail"] = self.mask_text(reason)
        if isinstance(report, pytest.TestReport):
            report.user_properties = list(map(self._mask_property, report.user_properties))

    def _mask_property(self, user_property: tuple[str, object]) -> tuple[str, object]:
        name, value = user_property
        if not isinstance(value, str | dict | list | tuple):
            return user_property
        masked = self.mask_text(self._mask_argument(name, str(value)))
        return user_property if masked == str(value) else (name, masked)

    def redact_subtest(self, report: pytest.SubtestReport) -> None:
        """Redact the heading and captured output, which pytest adds after `report` is made."""
        self.redact_output(report)
        context = copy.copy(report.context)  # Its constructor would take the reprs of the reprs.
        arguments = {name: self._mask_argument(name, text) for name, text in context.kwargs.items()}
        object.__setattr__(context, "kwargs", arguments)
        object.__setattr__(context, "msg", context.msg and self.mask_text(str(context.msg)))
        report.context = context

    def _mask_argument(self, name: str, text: str) -> str:
        """Mask `text`, the repr of the argument `name`, which pytest may have truncated."""
        for redactor in self.get_redactors():
            text = repr(MASK) if redactor.masker.is_secret_name(name) else text
            text = redactor.redact_source(text)
        return text

    def mask_text(self, text: str) -> str:
        for redactor in self.get_redactors():
            text = redactor.masker.mask_text(text)
        return text


def _iter_variable_reprs(error: BaseException, include_locals: bool) -> Iterable[str]:
    for entry in stack_frames.iter_traceback_entries(error.__traceback__):
        if not is_framework_frame(entry.tb_frame):
            arguments, _, _, values = inspect.getargvalues(entry.tb_frame)
            for name in list(values) if include_locals else arguments:
                with suppress(Exception):
                    yield format_repr({name: values[name]}, _MAX_VARIABLE_LENGTH)


def _redact_longrepr(longrepr: Any, redactor: Redactor, escape: Callable[[str], str]) -> Any:
    """Return `longrepr` with every string redacted. A `TerminalRepr` is modified in place."""
    if isinstance(longrepr, str):
        return escape(redactor.redact_source(longrepr).expandtabs())
    if (
        isinstance(longrepr, tuple)
        and len(longrepr) == 2
        and redactor.masker.is_secret_name(longrepr[0])
    ):
        return longrepr[0], repr(MASK)  # An argument of the test.
    if isinstance(longrepr, list | tuple):
        return type(longrepr)(_redact_longrepr(item, redactor, escape) for item in longrepr)
    if isinstance(longrepr, TerminalRepr):
        for name, value in vars(longrepr).items():
            if redactor.should_hide_records and name in ("reprlocals", "reprfuncargs"):
                vars(longrepr)[name] = None
            elif name not in ("style", "path"):
                vars(longrepr)[name] = _redact_longrepr(value, redactor, escape)
    return longrepr
