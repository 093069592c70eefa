"""Reads the error class, the message and the query context of an error that Spark raised."""

import re
from contextlib import suppress
from typing import NamedTuple

from pyspark.errors import AnalysisException, PySparkException

from pytest_oop.spark.internals.errors import get_java_trace, is_python_error, is_server_error

_CONDITION_PATTERN = re.compile(r"\[(?P<name>[A-Z][A-Z\d]*(?:[_.][A-Z\d]+)+)\] (?P<text>.*)")
_WRAPPER_CLASSES = ("TASK_WRITE_FAILED", "FAILED_READ_FILE.NO_HINT", "STAGE_MATERIALIZATION")
_CANCELLATION_CLASSES = ("SPARK_JOB_CANCELLED", "INVALID_HANDLE", "OPERATION_CANCELED")
# Classes 22 and 23 are data errors, except 22022, which is an invalid setting. P0001 is a user's.
_DATA_ERROR_PATTERN = re.compile(r"SQLSTATE: (22(?!022)|23|P0001)")
_ADVICE_PATTERN = re.compile(r"(?<=\.) (Correct the|Use [`'a-z]|If necessary|To allow|Please ).*")
_JVM_UDF_PREFIX_PATTERN = re.compile(r"User defined function \(.*\) failed due to: (\w+\.)*")
# A quoted string, a long number, or the unquoted text after a colon, which is how Sail shows one.
_VALUE_PATTERN = re.compile(r"(?<!\w)'(.+?)'(?!\w)|(\d{4,})|(?<!error): ([^']+)$")


class SparkFailure(NamedTuple):
    error: BaseException
    error_class: str
    """Of the root cause. Sail has none."""
    message: str
    """One line, with the class, Spark's advice and the SQLSTATE."""

    @classmethod
    def from_error(cls, error: BaseException) -> SparkFailure:
        text = f"{error}\n{get_java_trace(error)}"
        conditions = list(_CONDITION_PATTERN.finditer(text))
        causes = [match for match in conditions if not match["name"].startswith(_WRAPPER_CLASSES)]
        for match in causes or conditions:
            return cls(error, match["name"], match[0])
        cause_lines = re.findall(r"^(?:Caused by)?: (.*)", text, re.MULTILINE)
        return cls(error, "", cause_lines[-1] if cause_lines else text.strip().partition("\n")[0])

    @property
    def summary(self) -> str:
        text = _JVM_UDF_PREFIX_PATTERN.sub("", self.message.partition(" SQLSTATE:")[0])
        return _ADVICE_PATTERN.sub("", text)

    @property
    def is_data_error(self) -> bool:
        """Whether Spark itself says that a value caused it."""
        return bool(_DATA_ERROR_PATTERN.search(self.message))

    def list_message_values(self) -> list[str]:
        """Return the parts of the message that may be data, such as the input of a failed cast."""
        return ["".join(groups) for groups in _VALUE_PATTERN.findall(self.summary)]

    def may_be_caused_by_row(self, is_sail: bool) -> bool:
        """Sail raises `AnalysisException` at run time too, and `PythonException` through a UDF."""
        return (
            is_server_error(self.error)
            and not self.error_class.startswith(_CANCELLATION_CLASSES)
            and (
                is_sail
                or not (is_python_error(self.error) or isinstance(self.error, AnalysisException))
            )
        )

    def find_call_site(self) -> tuple[str, int] | None:
        """Return the file and line of the `Column` call that failed, which Spark often knows."""
        with suppress(Exception):  # Only the contexts of DataFrame calls have one.
            assert isinstance(self.error, PySparkException)
            file, _, line = self.error.getQueryContext()[0].callSite().rpartition(":")
            return file, int(line)
        return None

    def find_sql_span(self, sql_text: str) -> tuple[int, int] | None:
        """Return the start and end offsets of the failing expression, if it is in `sql_text`."""
        with suppress(Exception):  # Only the contexts of SQL text have them.
            assert isinstance(self.error, PySparkException)
            context = self.error.getQueryContext()[0]
            start, end = context.startIndex(), context.stopIndex() + 1
            if sql_text[start:end] == context.fragment():
                return start, end
        return None
