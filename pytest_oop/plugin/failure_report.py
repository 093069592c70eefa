"""Shortens and redacts pytest's report of a failed job, and attaches the saved failures to it."""

import dis
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import pytest

from oop_engine import scope
from oop_engine.capture import stack_frames
from oop_engine.driver.failures import JobFailed, list_chained_errors
from oop_engine.driver.manifest import restore_failures
from oop_engine.driver.policy_scope import IgnoredRecordScope
from oop_engine.errors import OopError
from oop_engine.exception_state import set_attributes
from oop_engine.introspection import (
    is_engine_frame,
    is_framework_frame,
    is_internal_frame,
    is_user_frame,
)
from pytest_oop.reports import junit
from pytest_oop.reports.entry_builder import SavedFailure
from pytest_oop.spark.internals.errors import is_spark_error
from pytest_oop.spark.session import java_traces

if TYPE_CHECKING:
    from pytest_oop.plugin.capture_plugin import CapturePlugin


def strip_internal_frames(call: pytest.CallInfo[None]) -> None:
    """Remove this package's frames from `call.excinfo` if it holds a `JobFailed`.

    pytest would take longer to format them than the job took, and that text is replaced anyway.
    """
    error = call.excinfo.value if call.excinfo else None
    if not isinstance(error, JobFailed):
        return
    external_entries = stack_frames.list_external_entries(error.__traceback__)
    if stripped_traceback := stack_frames.link_traceback_entries(external_entries):
        call.excinfo = pytest.ExceptionInfo.from_exc_info((type(error), error, stripped_traceback))


def attach_saved_failures(
    plugin: CapturePlugin,
    node: pytest.Item | pytest.Collector,
    report: pytest.TestReport | pytest.CollectReport,
    error: BaseException | None,
    ignored_scope: IgnoredRecordScope | None,
) -> None:
    """Save the failures of `error` and `ignored_scope`, and add their entries to `report`."""
    saved_failures = plugin.save_failures(node, error, ignored_scope)
    if error is not None:
        failed_jobs = [saved for saved in saved_failures if saved.error]
        _rewrite_longrepr(plugin, node, report, error, failed_jobs)
    if saved_failures:
        report.oop_entries = [saved.entry.to_json() for saved in saved_failures]  # type: ignore[union-attr]
    for saved_failure in saved_failures:
        if isinstance(node, pytest.Item) and isinstance(report, pytest.TestReport):
            properties = junit.build_properties(saved_failure.entry)
            node.user_properties += properties
            report.user_properties += properties
        if saved_failure.warning:
            _record_warning(node, saved_failure.warning)


def _rewrite_longrepr(
    plugin: CapturePlugin,
    node: pytest.Item | pytest.Collector,
    report: pytest.TestReport | pytest.CollectReport,
    error: BaseException,
    saved_failures: Sequence[SavedFailure],
) -> None:
    """Format `error` again for `report`, without framework frames and Java stack traces."""
    error_chain, options = list_chained_errors(error), node.config.option
    spark_errors = (
        list(filter(is_spark_error, error_chain))
        if scope.get_settings().should_capture_spark
        else []
    )
    if not (spark_errors or any(map(_is_intentional_internal_error, error_chain))):
        return
    verbose = options.fulltrace or options.tbstyle == "long"
    with (
        _sanitize_error_chain(error, saved_failures, verbose, options.fulltrace),
        java_traces.override_error_messages(spark_errors, verbose),
    ):
        report.longrepr = node.repr_failure(pytest.ExceptionInfo.from_exception(error))
    underlying_errors = [
        e.error.spark_error for e in saved_failures if e.error and e.error.spark_error
    ]
    underlying_errors = list(filter(is_spark_error, underlying_errors))
    if verbose:
        report.sections += [
            ("Spark's own error", java_traces.format_full_message(e)) for e in underlying_errors
        ]
    plugin.get_output_redactor().should_strip_java_traces |= (
        bool(underlying_errors or spark_errors) and not verbose
    )


def _record_warning(node: pytest.Item | pytest.Collector, text: str) -> None:
    """Add `text` to the warnings summary. Under `-W error`, `warn()` would hide the failure."""
    import warnings

    warning = warnings.WarningMessage(
        pytest.PytestWarning(text), pytest.PytestWarning, str(node.path), 0
    )
    node.ihook.pytest_warning_recorded.call_historic(
        kwargs={
            "warning_message": warning,
            "when": "runtest",
            "nodeid": node.nodeid,
            "location": None,
        }
    )


def _is_intentional_internal_error(error: BaseException) -> bool:
    """Return whether this package raised `error` deliberately, or was interrupted by it.

    An accidental error is a bug in this package, so its internal frames stay in the report.
    """
    entries = list(stack_frames.iter_traceback_entries(error.__traceback__))
    if isinstance(error, JobFailed | OopError):
        return True
    if not isinstance(error, Exception):  # A timeout can interrupt any frame.
        return any(is_engine_frame(e.tb_frame) for e in entries)
    return bool(entries) and (
        is_internal_frame(entries[-1].tb_frame)
        and dis.opname[entries[-1].tb_frame.f_code.co_code[entries[-1].tb_lasti]] == "RAISE_VARARGS"
    )


@contextmanager
def _sanitize_error_chain(
    error: BaseException,
    saved_failures: Sequence[SavedFailure],
    include_causes: bool,
    include_internal_frames: bool,
) -> Iterator[None]:
    """Temporarily strip framework frames and unredacted causes from the chain of `error`."""
    error_chain = list_chained_errors(error)
    attribute_names = ("__traceback__", "__cause__", "__suppress_context__")
    original_states = [{name: getattr(e, name) for name in attribute_names} for e in error_chain]
    for chained_error in error_chain if not include_internal_frames else ():
        user_entries = [
            e
            for e in stack_frames.iter_traceback_entries(chained_error.__traceback__)
            if not is_framework_frame(e.tb_frame)
        ]
        # PySpark appends its worker's frames to the driver's.
        if is_spark_error(chained_error):
            user_entries = [e for e in user_entries if is_user_frame(e.tb_frame)]
        chained_error.with_traceback(
            stack_frames.link_traceback_entries(user_entries) or chained_error.__traceback__
        )
    for saved_failure in saved_failures:
        assert saved_failure.error is not None
        redacted_cause = (
            restore_failures(saved_failure.entry.manifest).groups[0].error
            if include_causes
            else None
        )
        saved_failure.error.__cause__ = redacted_cause
    try:
        yield
    finally:
        for chained_error, state in zip(error_chain, original_states, strict=True):
            set_attributes(chained_error, state)
