"""Runs the queries of one search within its time limit, and leaves the session as it was."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

from pyspark.logger import PySparkLogger
from pyspark.sql import DataFrame, SparkSession

from oop_engine.capture.policy import Policy
from oop_engine.monkeypatch import PatchStack
from pytest_oop.spark.dataframe.internal_query import accept_unobserved_task, run_unobserved
from pytest_oop.spark.internals.errors import is_spark_error
from pytest_oop.spark.internals.jvm import disable_root_logger
from pytest_oop.spark.search.spark_errors import SparkFailure
from pytest_oop.spark.session.session_state import allow_cancellation, is_sail
from pytest_oop.spark.session.task_listener import TaskAcceptor

_FLAG_SETTINGS = {"spark.sql.subexpressionElimination.enabled": "false"}
"""Otherwise Spark may evaluate a repeated expression ahead of the code that catches its error."""
_INTERPRETER_SETTINGS = {
    "spark.sql.codegen.wholeStage": "false",
    "spark.sql.codegen.factoryMode": "NO_CODEGEN",
}
_ERROR_LOGGERS = ("DataFrameQueryContextLogger", "SQLQueryContextLogger")


class SearchTimeout(BaseException):
    """Not an `Exception`, so that no fallback for a failed query catches it."""


class QueryRunner:
    def __init__(self, session: SparkSession) -> None:
        self.session = session
        self.query_count = 0
        self.timeout_event = threading.Event()
        self.is_strict = False

    @contextmanager
    def raise_udf_errors(self) -> Iterator[None]:
        """Let the UDFs of the block's queries raise, also under `ignore`."""
        with PatchStack() as stack:
            stack.set_attribute(self, "is_strict", True)
            yield

    def run_query[T](self, query: Callable[[], T]) -> T:
        if self.timeout_event.is_set():
            raise SearchTimeout
        self.query_count += 1
        try:
            return query()
        except Exception:
            if self.timeout_event.is_set():  # The error is the cancellation, and not a row's.
                raise SearchTimeout from None
            raise

    def find_failure(self, query: Callable[[], object]) -> SparkFailure | None:
        """Return the error that `query` raises in Spark, if any."""
        try:
            self.run_query(query)
        except Exception as error:
            if not is_spark_error(error):
                raise
            return SparkFailure.from_error(error)
        return None

    def compute_all_columns(self, dataframe: DataFrame) -> None:
        """Compute every row and column, as `collect` would, without keeping them."""
        if is_sail(self.session):
            dataframe.toArrow()
        else:
            dataframe.write.format("noop").mode("overwrite").save()


def is_resolvable(build_dataframe: Callable[[], DataFrame]) -> bool:
    """Return whether Spark's analyzer accepts the query. Connect asks it only for a schema."""
    try:
        build_dataframe().columns  # noqa: B018
    except Exception as error:
        if not is_spark_error(error):
            raise
        return False
    return True


@contextmanager
def open_query_runner(
    session: SparkSession,
    policy: Policy,
    failure: SparkFailure | None,
    timeout_seconds: float,
    accept_task: TaskAcceptor | None = None,
) -> Iterator[QueryRunner]:
    runner = QueryRunner(session)
    accept_task = accept_task or (
        lambda _: accept_unobserved_task(Policy() if runner.is_strict else policy)
    )
    with ExitStack() as stack:
        stack.enter_context(suppress_spark_logs(session))
        if failure is not None:
            stack.enter_context(apply_flag_settings(session, failure))
        # A `limit` would otherwise read its first partition alone, and only then the others.
        stack.enter_context(
            _override_settings(session, {"spark.sql.limit.initialNumPartitions": "16"})
        )
        tag = stack.enter_context(run_unobserved(session, policy, accept_task))
        cancel_jobs = stack.enter_context(allow_cancellation(session, tag))

        def cancel_search() -> None:
            runner.timeout_event.set()
            with suppress(Exception):  # The running query then finishes first.
                cancel_jobs()

        timer = threading.Timer(timeout_seconds, cancel_search)
        timer.daemon = True
        timer.start()
        stack.callback(timer.cancel)
        yield runner


@contextmanager
def suppress_spark_logs(session: SparkSession) -> Iterator[None]:
    """Disable the logs of PySpark and of the driver's JVM, for queries that are meant to fail."""
    with PatchStack() as stack:
        for name in _ERROR_LOGGERS:  # PySpark logs each error that has a query context.
            stack.set_attribute(PySparkLogger.getLogger(name), "disabled", True)
        with suppress(Exception):  # Connect has no JVM, and a JVM may use another logging library.
            stack.enter_context(disable_root_logger(session.sparkContext))
        yield


def apply_flag_settings(
    session: SparkSession, failure: SparkFailure
) -> AbstractContextManager[None]:
    """Set what a flag needs in order to catch errors like `failure`, inside the block."""
    # Generated code builds a map outside the expression that would catch its error.
    needs_interpreter = failure.error_class == "DUPLICATED_MAP_KEY"
    settings = _FLAG_SETTINGS | (_INTERPRETER_SETTINGS if needs_interpreter else {})
    return _override_settings(session, settings)


@contextmanager
def _override_settings(session: SparkSession, settings: Mapping[str, str]) -> Iterator[None]:
    with ExitStack() as stack:
        for name, value in () if is_sail(session) else settings.items():
            if (previous_value := session.conf.get(name, None)) is None:
                stack.callback(session.conf.unset, name)
            else:
                stack.callback(session.conf.set, name, previous_value)
            session.conf.set(name, value)
        yield
