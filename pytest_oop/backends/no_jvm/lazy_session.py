"""A `SparkSession` whose context is the embedded engine, and which starts Sail on first use."""

from typing import Any

from oop_engine.api.conf import SparkConf
from oop_engine.api.context import Context
from oop_engine.api.rdd import RDD
from oop_engine.api.unsupported import raise_unsupported
from oop_engine.monkeypatch import PatchStack
from pytest_oop.backends.no_jvm.jvm_stub import JavaStub
from pytest_oop.backends.sail import SailBackend
from pytest_oop.options import Options
from pytest_oop.spark.internals.sessions import get_builder_settings
from pytest_oop.spark.session.session_state import get_spark_settings


class _LazySessionMixin:
    """A `SparkSession` mixin that delegates every attribute that it does not define to Sail."""

    def _init_lazy_session(self, context: Context, backend: SailBackend) -> None:
        self._sc = context
        self._jvm, self._jsparkSession = JavaStub("_jvm"), JavaStub("_jsparkSession")
        self._jsc = JavaStub("_jsc", context._conf)
        self._sail_backend = backend
        self._sail_session: Any = None
        self._pending_settings = {
            name: value
            for name, value in context.getConf().getAll()
            if name.startswith("spark.sql.")
        }
        context._state.config_providers.append(self._list_settings)

    def _list_settings(self) -> list[tuple[str, str]]:
        if self._sail_session is None:
            return [(name, str(value)) for name, value in self._pending_settings.items()]
        return get_spark_settings(self._sail_session)

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("__") or name in vars(_LazySessionMixin) or name in vars(self):
            return object.__getattribute__(self, name)
        return getattr(self._ensure_sail_session(), name)

    def _ensure_sail_session(self) -> Any:
        if self._sail_session is None:
            self._sail_session = self._sail_backend.create_session(self._pending_settings)
        return self._sail_session

    @property
    def sparkContext(self) -> Context:
        return self._sc

    @property
    def conf(self) -> Any:
        return _LazyRuntimeConfig(self) if self._sail_session is None else self._sail_session.conf

    @property
    def version(self) -> str:
        return self.sparkContext.version

    def createDataFrame(self, data: Any, *args: Any, **kwargs: Any) -> Any:
        rows = data.collect() if isinstance(data, RDD) else data
        return self._ensure_sail_session().createDataFrame(rows, *args, **kwargs)

    def stop(self) -> None:
        self.sparkContext.stop()
        if self._sail_session is not None:
            self._sail_session.stop()

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()


class _LazyRuntimeConfig:
    """A `spark.conf` that buffers `set` calls, so that they do not start Sail."""

    def __init__(self, session: _LazySessionMixin) -> None:
        self._session = session

    def set(self, key: str, value: Any) -> None:
        if self._session._sail_session is None:
            self._session._pending_settings[key] = value
        else:
            self._session._sail_session.conf.set(key, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session._ensure_sail_session().conf, name)


def install_lazy_session(
    patches: PatchStack, context_class: type[Context], options: Options
) -> None:
    """Patch PySpark so that every `SparkSession` is a lazy session on a `context_class`."""
    from pyspark.sql import SparkSession, SQLContext

    backend = SailBackend(options)
    patches.callback(backend.close)
    lazy_session_class = type("SparkSession", (_LazySessionMixin, SparkSession), {})
    sessions: list[Any] = []

    def create_session(context: Context) -> SparkSession:
        return SparkSession(context)  # type: ignore[arg-type]

    def get_active_session(*_: Any) -> Any:
        sessions[:] = [session for session in sessions if session.sparkContext._jsc is not None]
        return sessions[-1] if sessions else None

    def init_session(
        original: Any, session: Any, sparkContext: Context, *args: Any, **kwargs: Any
    ) -> None:
        session.__class__ = lazy_session_class
        session._init_lazy_session(sparkContext, backend)
        sessions.append(session)

    def get_or_create_session(original: Any, builder: Any) -> Any:
        settings = get_builder_settings(builder)
        session = original.__name__ == "getOrCreate" and get_active_session()
        if not session:
            return create_session(context_class.getOrCreate(SparkConf().setAll(settings.items())))
        for name in filter(lambda name: name.startswith("spark.sql."), settings):
            session.conf.set(name, settings[name])
        return session

    def get_connect_session(cls: type) -> Any:
        return cls.getActiveSession() or SparkSession.active()._ensure_sail_session()  # type: ignore[attr-defined]

    def convert_to_dataframe(
        rdd: RDD[Any], schema: Any = None, sampleRatio: float | None = None
    ) -> Any:
        return (get_active_session() or create_session(rdd.context)).createDataFrame(rdd, schema)

    def init_sql_context(
        original: Any, sql_context: Any, sparkContext: Context, sparkSession: Any = None
    ) -> None:
        session = sparkSession or get_active_session() or create_session(sparkContext)
        sql_context.sparkSession, sql_context._sc = session, sparkContext
        sql_context._jsc, sql_context._jvm = session._jsc, session._jvm
        sql_context._jsqlContext = JavaStub("_jsqlContext")

    patches.wrap_methods(SparkSession, "__init__", init_session)
    patches.wrap_methods(SQLContext, "__init__", init_sql_context)
    patches.wrap_methods(SparkSession.Builder, ("getOrCreate", "create"), get_or_create_session)
    patches.set_attribute(SparkSession, "getActiveSession", classmethod(get_active_session))
    patches.set_attribute(
        SparkSession, "active", classmethod(lambda cls: cls.builder.getOrCreate())
    )
    # PySpark's own functions look up the active Connect session, for example to parse a type.
    patches.patch_on_import(
        "pyspark.sql.connect.session",
        lambda module: patches.set_attribute(
            module.SparkSession, "active", classmethod(get_connect_session)
        ),
    )
    patches.set_attribute(RDD, "toDF", convert_to_dataframe)
    patches.patch_on_import(
        "pyspark.sql.connect.dataframe",
        lambda module: patches.set_attribute(
            module.DataFrame, "rdd", property(_raise_rdd_unsupported)
        ),
    )


def _raise_rdd_unsupported(dataframe: Any) -> None:
    raise_unsupported("DataFrame.rdd")
