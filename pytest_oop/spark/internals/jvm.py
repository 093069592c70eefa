"""Access to the JVM of classic Spark through Py4J."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyspark import SparkContext

type JavaObject = Any
"""A Py4J proxy, whose methods exist only in the JVM."""


def get_jvm(context: SparkContext) -> JavaObject:
    return context._jvm


def get_java_class(context: SparkContext, name: str) -> JavaObject:
    """Look up the class `name` in one call. A chain of attributes makes one for each package."""
    return getattr(context._jvm, name)


@contextmanager
def disable_root_logger(context: SparkContext) -> Iterator[None]:
    """Disable Log4j's root logger inside the block. Unlike `setLogLevel`, this can be undone."""
    package = "org.apache.logging.log4j"
    previous_level = get_java_class(context, f"{package}.LogManager").getRootLogger().getLevel()
    configurator = get_java_class(context, f"{package}.core.config.Configurator")
    configurator.setRootLevel(get_java_class(context, f"{package}.Level").OFF)
    try:
        yield
    finally:
        if previous_level.name() != "OFF":  # Another thread's block may have restored it by now.
            configurator.setRootLevel(previous_level)


def iter_scala(sequence: JavaObject) -> Iterator[JavaObject]:
    return (sequence.apply(index) for index in range(sequence.size()))


def create_scala_sequence(context: SparkContext, items: Iterable[JavaObject]) -> JavaObject:
    return get_java_class(context, "org.apache.spark.api.python.PythonUtils").toSeq(list(items))
