"""Gives `JobFailed` the interface of the PySpark exception that it replaces.

The user's message is never sent to Spark, so Spark's own exception cannot provide it.
"""

from typing import Protocol


class _JavaThrowable(Protocol):
    def getCause(self) -> _JavaThrowable | None: ...


def copy_spark_error_attributes(error: BaseException, spark_error: BaseException) -> None:
    """Copy the attributes of `spark_error` to `error`, keeping the message of `error`."""
    message = str(error)
    vars(error).update(vars(spark_error))
    if hasattr(spark_error, "getMessage"):
        vars(error)["getMessage"] = lambda: message
    if "java_exception" in vars(spark_error):
        java_exception = vars(spark_error)["java_exception"]
        vars(error)["java_exception"] = JavaExceptionProxy(message, java_exception)


class JavaExceptionProxy:
    """Returns `message` as its message, and delegates the rest to `java_exception`, if any."""

    def __init__(self, message: str, java_exception: _JavaThrowable | None = None) -> None:
        self._message = message
        self._java_exception = java_exception

    def getMessage(self) -> str:
        return self._message

    getLocalizedMessage = toString = __str__ = getMessage

    def getCause(self) -> JavaExceptionProxy | None:
        cause = None if self._java_exception is None else self._java_exception.getCause()
        return None if cause is None else JavaExceptionProxy(self._message, cause)

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self).get("_java_exception"), name)
