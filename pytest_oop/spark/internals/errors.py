"""Identifies the exceptions of PySpark and Py4J, and reads their Java stack traces."""

from pytest_oop.spark.internals.sessions import is_loaded_instance

_SERVER_ERROR_CLASSES = (
    ("py4j.protocol", "Py4JJavaError"),
    ("pyspark.errors.exceptions.captured", "CapturedException"),
    ("pyspark.errors.exceptions.connect", "SparkConnectGrpcException"),
)


def is_spark_error(error: BaseException) -> bool:
    return is_loaded_instance(error, "pyspark.errors", "PySparkException") or is_loaded_instance(
        error, "py4j.protocol", "Py4JError"
    )


def is_server_error(error: BaseException) -> bool:
    """Return whether the JVM or a Connect server raised `error`, and not PySpark's own checks."""
    return any(is_loaded_instance(error, *class_path) for class_path in _SERVER_ERROR_CLASSES)


def is_python_error(error: BaseException) -> bool:
    """Return whether Spark's `error` reports an exception in a Python worker."""
    return is_loaded_instance(error, "pyspark.errors", "PythonException")


def get_java_trace(error: BaseException) -> str:
    java_trace = getattr(error, "getStackTrace", lambda: None)()
    return str(java_trace or getattr(error, "_stackTrace", None) or "")
