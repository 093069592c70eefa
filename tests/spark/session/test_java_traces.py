"""The text of Spark's own errors in a report."""

import pytest

from pytest_oop import Harness
from pytest_oop.spark.session.java_traces import override_error_messages


class SparkError(Exception):
    pass


@pytest.mark.parametrize("error_class", ["[DIVIDE_BY_ZERO]", "[INVALID_UTF8_STRING]"])
def test_hidden_records_leave_only_error_class(error_class):
    error = SparkError(f"{error_class} The value 'Rossi' is invalid.")
    with Harness(records="hide"), override_error_messages([error], verbose=False):
        assert str(error) == error_class
