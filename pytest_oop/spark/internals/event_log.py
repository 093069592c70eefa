"""Attaches Spark's event log writer to a running context."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_oop.spark.internals.jvm import get_jvm

if TYPE_CHECKING:
    from pyspark import SparkContext


@contextmanager
def record_event_log(log_path: Path, context: SparkContext) -> Iterator[None]:
    """Write the event log of `context` to `log_path` for the duration of the block.

    Spark's own listener writes it, so one parser reads both live runs and saved logs.
    """
    jvm, scala_context = get_jvm(context), context._jsc.sc()
    spark_conf = jvm.org.apache.spark.SparkConf(False)
    spark_conf.set("spark.eventLog.compress", "false")
    spark_conf.set("spark.eventLog.rolling.enabled", "false")
    listener = jvm.org.apache.spark.scheduler.EventLoggingListener(
        log_path.name,
        jvm.scala.Option.empty(),
        jvm.java.net.URI(log_path.parent.as_uri()),
        spark_conf,
        scala_context.hadoopConfiguration(),
    )
    # Drain the bus, or the log would include the last events of an earlier job.
    scala_context.listenerBus().waitUntilEmpty()
    listener.start()
    scala_context.addSparkListener(listener)
    try:
        yield
    finally:
        try:
            if not scala_context.isStopped():
                scala_context.listenerBus().waitUntilEmpty()
                scala_context.removeSparkListener(listener)
        finally:
            listener.stop()
