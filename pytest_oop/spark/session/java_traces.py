"""Strips Java stack traces from Spark's errors and logs."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import dropwhile

from oop_engine import scope
from oop_engine.driver.failures import JobFailed
from oop_engine.executor.error_payload import PAYLOAD_PATTERN
from oop_engine.introspection import is_user_file
from pytest_oop.spark.internals.errors import get_java_trace

_JAVA_FRAME_PATTERN = re.compile(r"\s+(at [\w$.<>/@-]+\(|\.\.\. \d+ more|Suppressed: )")
_JVM_STACKTRACE_PATTERN = re.compile(r"\n+(JVM stacktrace|Driver stacktrace):.*", re.S)
_WORKER_FRAME_PATTERN = re.compile(r' *File "(.*?)", line.*\n(?: {4}.*\n)*')
_TRACE_LINE_PATTERN = re.compile(
    r"\s|\)|Traceback|During handling|The above|Caused by|[\w.$]+(Error|Exception|Failed)\b"
)
_PY4J_PREFIX_PATTERN = re.compile(
    r"(?s)\AAn error occurred while calling .*?\n: (?:Job aborted.*?\): )?"
)
_LOG_ENTRY_PATTERN = re.compile(
    r'^(?=\d\d/\d\d/\d\d \d\d:\d\d:\d\d [A-Z]+ |\{"ts": |(?:ERROR|WARNING) +\w+:)', re.M
)
_FAILURE_LOG_PATTERN = re.compile(
    r"\n\tat |\\n\\tat |QueryContextLogger|Lost task|aborting job|Aborting job|TaskKilled"
    r"|Putting block|could not be removed|Incomplete task"
)
_QUERY_CONTEXT_PATTERN = re.compile(r"^== (DataFrame ==\n.*\n.*\n|SQL.* ==\n(.*\n *\^+\n)+)", re.M)
_CANCELLED_WORKER_PATTERN = re.compile(
    r"(Traceback \(most recent call last\):\n)+"
    r'(  File ".*pyspark[/\\]daemon\.py".*\n( {4}.*\n)*)+(BrokenPipe|ConnectionReset)Error.*\n'
)

JAVA_TRACE_HINT = "The Java stack trace is hidden: --tb=long shows it."


def format_full_message(error: BaseException) -> str:
    """Return the message of `error` with its Java stack trace and without the error payload."""
    java_trace, message = get_java_trace(error), str(error)
    if java_trace and "\n\tat " not in message:
        message += f"\n\nJVM stacktrace:\n{java_trace}"
    return PAYLOAD_PATTERN.sub("", message)


def strip_java_trace(error: BaseException) -> str:
    """Return the messages of `error` and its causes, without Java frames or library frames."""
    message = _PY4J_PREFIX_PATTERN.sub("", _JVM_STACKTRACE_PATTERN.sub("", str(error)))
    message = _WORKER_FRAME_PATTERN.sub(
        lambda match: match[0] if is_user_file(match[1]) else "", message
    )
    message = re.sub(r"Traceback \(most recent call last\):\n(?! +File)", "\n", message)
    lines = [
        line for line in message.split("\n") if line.strip() and not _JAVA_FRAME_PATTERN.match(line)
    ]
    hints = [JAVA_TRACE_HINT] if "\n\tat " in format_full_message(error) else []
    return "\n".join([*dict.fromkeys(lines), "", *hints]).strip()


def parse_error_class(error: BaseException) -> str:
    match = re.search(r"\[[A-Z_][A-Z\d_.]{5,}\]", str(error))
    return match[0] if match else ""


def strip_failure_log_entries(log_text: str) -> str:
    """Remove from `log_text` Spark's entries about task failures, which the report duplicates."""
    retained_text = []
    for entry in _LOG_ENTRY_PATTERN.split(_CANCELLED_WORKER_PATTERN.sub("", log_text)):
        if not (_LOG_ENTRY_PATTERN.match(entry) and _FAILURE_LOG_PATTERN.search(entry)):
            retained_text.append(entry)
            continue
        # Keep what the user's code printed after the entry.
        lines = _QUERY_CONTEXT_PATTERN.sub("", entry).splitlines(keepends=True)
        frame_indices = [
            index for index, line in enumerate(lines) if _JAVA_FRAME_PATTERN.match(line)
        ] or [0]
        retained_text += dropwhile(_TRACE_LINE_PATTERN.match, lines[frame_indices[-1] + 1 :])
    return "".join(retained_text).strip("\n")


@contextmanager
def override_error_messages(errors: Sequence[BaseException], verbose: bool) -> Iterator[None]:
    """Override `str()` of each of `errors` inside the block; `verbose` keeps the Java trace.

    A `JobFailed` is a Spark error too, but its message is already the report.
    """
    with ExitStack() as stack:
        for error in errors:
            if isinstance(error, JobFailed):
                continue
            error_type = type(error)
            text = format_full_message(error) if verbose else strip_java_trace(error)
            if scope.get_settings().should_hide_records:
                text = parse_error_class(error)
            namespace = {"__module__": error_type.__module__, "__str__": lambda _, text=text: text}
            error.__class__ = type(error_type.__name__, (error_type,), namespace)
            stack.callback(setattr, error, "__class__", error_type)
        yield
