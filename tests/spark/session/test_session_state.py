"""The state that capture keeps for each session."""

import pyspark
import pytest

from pytest_oop.spark.session.session_state import apply_job_tag


@pytest.mark.skipif(not hasattr(pyspark, "SparkContext"), reason="needs classic PySpark")
def test_job_on_stopped_context_raises_its_own_error():
    stopped_context = object.__new__(pyspark.SparkContext)
    stopped_context._jsc = None  # As `stop` leaves it.
    with pytest.raises(RuntimeError, match="stopped"), apply_job_tag(stopped_context, "tag"):
        raise RuntimeError("the context is stopped")
