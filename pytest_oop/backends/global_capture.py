"""Enables the run-wide capture of `--oop` and `--oop-no-jvm`."""

from contextlib import ExitStack

from pytest_oop.options import Options
from pytest_oop.spark.instrumentation import enable_spark_capture


def enable_global_capture(options: Options) -> ExitStack:
    """Capture in code that builds its own session, until the returned stack is closed."""
    with ExitStack() as stack:
        if options.no_jvm:
            from pytest_oop.backends.no_jvm.pyspark_shim import enable_no_jvm_mode

            stack.enter_context(enable_no_jvm_mode(options))
        stack.enter_context(enable_spark_capture())
        return stack.pop_all()
