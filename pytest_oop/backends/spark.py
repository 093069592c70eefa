"""The real Spark backend: one session per run, configured for fast tests."""

import importlib.util
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from oop_engine import scope
from oop_engine.errors import OopError, Unsupported
from oop_engine.introspection import is_library_file
from oop_engine.monkeypatch import PatchStack
from oop_engine.values import serializer
from pytest_oop.backends import DirectoryProvider
from pytest_oop.backends.session_reset import SessionBaseline
from pytest_oop.options import Options
from pytest_oop.spark.instrumentation import enable_spark_capture
from pytest_oop.spark.internals import import_cloudpickle
from pytest_oop.spark.internals.sessions import ActiveSessionState, get_classic_context, is_stopped

SQL_SETTINGS = {
    "spark.sql.shuffle.partitions": "1",
    # Adaptive execution and code generation cost more than they save on test-sized data.
    "spark.sql.adaptive.enabled": "false",
    "spark.sql.codegen.wholeStage": "false",
    "spark.sql.codegen.factoryMode": "NO_CODEGEN",
}
_CONTEXT_SETTINGS = {
    "spark.app.name": "pytest-oop",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
}
_LOCAL_SETTINGS = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.broadcast.compress": "false",
    "spark.shuffle.compress": "false",
    "spark.shuffle.spill.compress": "false",
}
_JAVA_OPTIONS_KEY = "spark.driver.extraJavaOptions"
_WAREHOUSE_KEY, _CATALOG_KEY = "spark.sql.warehouse.dir", "spark.sql.catalogImplementation"


class SparkBackend:
    def __init__(self, options: Options, directory_provider: DirectoryProvider) -> None:
        self._master = options.master or "local[2]"
        self._settings = dict(options.spark_conf)
        self._directory_provider = directory_provider
        self._is_connect = self._master.startswith("sc://")
        self._active_state = ActiveSessionState()
        self._session: Any = None
        self._baseline: SessionBaseline | None = None

    @contextmanager
    def session(self) -> Iterator[Any]:
        if importlib.util.find_spec("pyspark") is None:
            raise OopError("real Spark needs PySpark: pip install 'pytest-oop[spark]'")
        if not self._is_connect and self._baseline is None:
            # Check first, because pyspark-client lacks the modules that are imported below.
            _check_java_installed()
        with enable_spark_capture(), pickle_test_modules_by_value(), ExitStack() as stack:
            if not self._is_connect:  # Restore the suite's own active session after the test.
                stack.callback(ActiveSessionState.capture_current().restore_session)
                self._active_state.restore_session()
            if self._baseline is None or is_stopped(self._session):
                self._session, warehouse = self._start_session()
                self._baseline = SessionBaseline(self._session, warehouse)
            try:
                yield self._session
            finally:
                if not is_stopped(self._session):
                    self._baseline.restore_session()

    @contextmanager
    def context(self) -> Iterator[Any]:
        if self._is_connect:
            raise Unsupported("Spark Connect has no RDDs: set --oop-master to a classic master URL")
        with self.session() as session:
            yield session.sparkContext

    def close(self) -> None:
        """Stop a remote session. A local JVM exits with this process, faster than `stop()`."""
        is_remote = not self._master.startswith("local")
        if is_remote and self._session is not None and not is_stopped(self._session):
            self._session.stop()

    def _start_session(self) -> tuple[Any, Path | None]:
        """Return a new session, and its warehouse directory if its tables may be dropped."""
        from pyspark.sql import SparkSession

        if self._is_connect:
            builder = SparkSession.builder.remote(self._master)
            return builder.config(map={**SQL_SETTINGS, **self._settings}).getOrCreate(), None
        directory = self._directory_provider.create_temporary_directory()
        if get_classic_context() is None:
            self._start_context(directory)
        # No session is active, so this creates one that shares no caches or tables with the
        # suite's.
        settings = {
            **SQL_SETTINGS,
            _WAREHOUSE_KEY: str(directory / "warehouse"),
            _CATALOG_KEY: "in-memory",
        }
        session = SparkSession.builder.config(map={**settings, **self._settings}).getOrCreate()
        self._active_state = ActiveSessionState.capture_current()
        is_temporary_warehouse = not self._settings.keys() & {_WAREHOUSE_KEY, _CATALOG_KEY}
        return session, directory / "warehouse" if is_temporary_warehouse else None

    def _start_context(self, directory: Path) -> None:
        from pyspark import SparkConf, SparkContext

        settings = dict(_CONTEXT_SETTINGS)
        with PatchStack() as patches:
            if self._master.startswith("local"):
                patches.set_item(os.environ, "PYSPARK_PYTHON", sys.executable)
                settings |= _build_local_settings()
            settings |= self._settings | {_JAVA_OPTIONS_KEY: self._build_jvm_options(directory)}
            SparkContext(self._master, conf=SparkConf().setAll(list(settings.items())))

    def _build_jvm_options(self, directory: Path) -> str:
        user_options = self._settings.get(_JAVA_OPTIONS_KEY, "")
        options = [f'"-Dderby.system.home={directory.as_posix()}"']
        if "-XX:" not in user_options:  # The user's JVM flags might conflict with these.
            options += ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
        return " ".join([*options, user_options])


def _build_local_settings() -> dict[str, str]:
    directories = [os.path.abspath(entry) for entry in sys.path]
    python_path = os.pathsep.join(
        directory for directory in directories if not is_library_file(os.path.join(directory, ""))
    )
    settings = _LOCAL_SETTINGS | {"spark.executorEnv.PYTHONPATH": python_path}
    if _is_pyspark_in_site_packages():
        settings["spark.python.daemon.module"] = "oop_engine.executor.daemon"
    if os.name == "posix":  # Over TCP, a Python task often stalls for 40 ms.
        settings["spark.python.unix.domain.socket.enabled"] = "true"
    return settings


def _is_pyspark_in_site_packages() -> bool:
    """Return whether a new interpreter can import PySpark without the zips that Spark adds."""
    specs = [importlib.util.find_spec(name) for name in ("pyspark", "py4j")]
    return all(
        spec and "-packages" in str(spec.origin) and ".zip" not in str(spec.origin)
        for spec in specs
    )


def _check_java_installed() -> None:
    import pyspark

    if not hasattr(pyspark, "SparkContext"):
        raise OopError(
            "pyspark-client cannot start Spark: pip install 'pytest-oop[spark]', or use "
            "--oop-master=sc://HOST or --oop-backend=sail"
        )
    java_home = os.environ.get("JAVA_HOME")
    if shutil.which("java", path=java_home and os.path.join(java_home, "bin")) is None:
        search_location = f"in JAVA_HOME ({java_home})" if java_home else "on PATH"
        raise OopError(
            f"Spark needs Java 17 or later, and there is none {search_location}. Install one "
            "(apt install openjdk-17-jre-headless, brew install openjdk@17, conda install "
            "openjdk=17), or run without Java: --oop-no-jvm"
        )


@contextmanager
def pickle_test_modules_by_value() -> Iterator[None]:
    """Pickle test modules by value inside the block, since executors may fail to import them."""
    from pyspark import cloudpickle

    is_test_module = scope.get_settings().host.should_pickle_by_value
    registered_names = cloudpickle.list_registry_pickle_by_value()
    modules = [
        module
        for name, module in list(sys.modules.items())
        if name not in registered_names and type(module) is ModuleType
        if vars(module).get("__name__") == name and is_test_module(module)
    ]
    with PatchStack() as patches:
        library = import_cloudpickle()
        serializer.extend_library(library, patches)
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
            patches.callback(cloudpickle.unregister_pickle_by_value, module)
        yield
