"""Prints redacted tracebacks for uncaught job failures, since Python's would expose secrets."""

import sys
import threading
import traceback
from types import TracebackType

from oop_engine.capture import stack_frames
from oop_engine.driver.failures import FailureSet, find_job_failures, list_chained_errors
from oop_engine.driver.manifest import build_manifest
from oop_engine.introspection import is_framework_frame
from oop_engine.redaction.redactor import create_redactor


def print_redacted_traceback(error: BaseException) -> None:
    """Print `error` with only the user's frames, and without the `__cause__` of a failed job."""
    job_errors = find_job_failures(error)
    for job_error in job_errors:
        job_error.__cause__ = None
    entries = stack_frames.iter_traceback_entries(error.__traceback__)
    user_entries = [entry for entry in entries if not is_framework_frame(entry.tb_frame)]
    user_traceback = stack_frames.link_traceback_entries(user_entries)
    text = "".join(traceback.format_exception(type(error), error, user_traceback))
    failure_sets = [job_error.failures.get_failure_set() for job_error in job_errors]
    for failure_set in failure_sets or [FailureSet()]:
        redactor = create_redactor(failure_set.redaction_config)
        build_manifest(failure_set, redactor)  # Registers the secrets of its records and frames.
        redactor.register_error_secrets(list_chained_errors(error))
        text = redactor.redact_source(text)
    sys.stderr.write(text)


def install_excepthooks() -> None:
    """Print uncaught job failures with `print_redacted_traceback`, in every thread."""
    previous_hook, previous_thread_hook = sys.excepthook, threading.excepthook

    def handle_uncaught_error(
        error_type: type[BaseException], error: BaseException, error_traceback: TracebackType | None
    ) -> None:
        if find_job_failures(error):
            print_redacted_traceback(error)
        else:
            previous_hook(error_type, error, error_traceback)

    def handle_thread_error(hook_args: threading.ExceptHookArgs) -> None:
        error = hook_args.exc_value
        if error and find_job_failures(error):
            print_redacted_traceback(error)
        else:
            previous_thread_hook(hook_args)

    if getattr(previous_hook, "__module__", "") != __name__:
        sys.excepthook = handle_uncaught_error
    if getattr(previous_thread_hook, "__module__", "") != __name__:
        threading.excepthook = handle_thread_error
