"""Finds and identifies sessions, contexts and Connect clients."""

import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from pytest_oop.spark.internals.jvm import get_jvm

if TYPE_CHECKING:
    from pyspark import SparkContext
    from pyspark.sql import SparkSession

type SparkOwner = Any
"""A session, a catalog, a `SparkContext` or a Connect client: they share no base class."""

_CONNECT_CLASSES = (
    ("pyspark.sql.connect.session", "SparkSession"),
    ("pyspark.sql.connect.client.core", "SparkConnectClient"),
    ("pyspark.sql.connect.dataframe", "DataFrame"),
    ("pyspark.sql.connect.column", "Column"),
)


def is_loaded_instance(value: object, module_name: str, class_name: str) -> bool:
    """Return `isinstance(value, cls)` for a class whose module may not have been imported."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))


def is_connect(value: object) -> bool:
    """Return whether the session, client, DataFrame or column `value` is Spark Connect's."""
    return any(is_loaded_instance(value, *class_path) for class_path in _CONNECT_CLASSES)


def has_classic_api(pyspark: ModuleType) -> bool:
    """False if only pyspark-client is installed, or the embedded engine replaces `SparkContext`."""
    context_class = getattr(pyspark, "SparkContext", None)
    return hasattr(context_class, "_do_init")


def get_context_or_client(owner: SparkOwner) -> SparkOwner:
    """Return the `SparkContext` or Connect client of `owner`, or `owner` if it is one."""
    return getattr(owner, "client" if is_connect(owner) else "sparkContext", owner)


def get_session(owner: SparkOwner) -> SparkOwner:
    """Return the session of `owner`, a catalog, context or session. A context may have none."""
    from pyspark.sql import SparkSession

    if hasattr(type(owner), "parallelize"):
        return SparkSession._instantiatedSession
    return vars(owner).get("_sparkSession", owner)


def get_active_context() -> SparkContext | None:
    """Return the active instance of `pyspark.SparkContext`, or None."""
    context_class = getattr(sys.modules.get("pyspark"), "SparkContext", None)
    return getattr(context_class, "_active_spark_context", None)


def is_stopped(owner: SparkOwner) -> bool:
    """Return whether the session or `SparkContext` `owner` has been stopped."""
    return (
        bool(owner.is_stopped) if is_connect(owner) else get_context_or_client(owner)._jsc is None
    )


class ActiveSessionState(NamedTuple):
    """The classic session that `getOrCreate`, `getActiveSession` and `rdd.toDF` use, if any."""

    session: SparkSession | None = None
    to_dataframe: object = None

    @classmethod
    def capture_current(cls) -> ActiveSessionState:
        from pyspark import RDD
        from pyspark.sql import SparkSession

        return cls(SparkSession._instantiatedSession, RDD.toDF)

    def restore_session(self) -> None:
        from pyspark import RDD
        from pyspark.sql import SparkSession

        session = None if self.session is None or is_stopped(self.session) else self.session
        SparkSession._instantiatedSession = SparkSession._activeSession = session
        RDD.toDF = self.to_dataframe or RDD.toDF  # type: ignore[assignment,method-assign]
        if context := get_classic_context():
            java_session_class = get_jvm(context).org.apache.spark.sql.SparkSession
            if session is None:
                java_session_class.clearDefaultSession()
                java_session_class.clearActiveSession()
            else:
                java_session_class.setDefaultSession(session._jsparkSession)
                java_session_class.setActiveSession(session._jsparkSession)


def get_builder_settings(builder: SparkSession.Builder) -> dict[str, object]:
    return dict(builder._options)


def create_connect_session(url: str) -> SparkOwner:
    from pyspark.sql.connect.session import SparkSession

    return SparkSession.builder.remote(url).create()


def get_classic_context() -> SparkContext | None:
    """Return the active JVM-backed `SparkContext` or None, without importing or starting Spark."""
    context = get_active_context()
    # With --oop-no-jvm, the active context is the embedded engine.
    java_context = getattr(context, "_jsc", None)
    return context if is_loaded_instance(java_context, "py4j.java_gateway", "JavaObject") else None


def has_connect_session() -> bool:
    """Return whether a default Spark Connect session exists. Sail also uses Connect."""
    module = sys.modules.get("pyspark.sql.connect.session")
    return module is not None and module.SparkSession._default_session is not None
