"""Binds PySpark's public names to the embedded engine, adding those that pyspark-client lacks."""

import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Any

from oop_engine import scope
from oop_engine.api.accumulators import Accumulator
from oop_engine.api.broadcast import Broadcast
from oop_engine.api.context import Context
from oop_engine.api.rdd import RDD
from oop_engine.api.stat_counter import StatCounter
from oop_engine.driver.pyspark_exception import JavaExceptionProxy
from oop_engine.errors import OopError
from oop_engine.monkeypatch import PatchStack
from oop_engine.runtime.scheduler.context_state import list_active_contexts
from oop_engine.runtime.shuffle.partitioner import portable_hash
from oop_engine.runtime.shuffle.shuffle_reader import ResultIterable
from oop_engine.runtime.task_context import SparkFiles
from pytest_oop.backends.no_jvm.jvm_stub import JavaStub, JavaStubDescriptor
from pytest_oop.options import Options


class _ActiveContextDescriptor:
    def __get__(self, instance: object, owner: type) -> Any:
        contexts = list_active_contexts(owner)
        return contexts[-1] if contexts else None


class SparkContext(Context):
    _active_spark_context = _ActiveContextDescriptor()
    _gateway = JavaStubDescriptor()
    _jvm = JavaStubDescriptor()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._jsc: JavaStub | None = JavaStub("_jsc", self._conf)
        # On Spark, a new context has new workers, which import every module again.
        self._state.pool.environment_tracker.invalidate_modules()

    def stop(self) -> None:
        super().stop()
        self._jsc = None

    @classmethod
    def _ensure_initialized(cls, *args: Any, **kwargs: Any) -> None:
        """Do nothing, since there is no gateway to start."""


_SUBSTITUTES_BY_MODULE: dict[str, dict[str, Any]] = {
    "context": {"SparkContext": SparkContext},
    "rdd": {"RDD": RDD, "PipelinedRDD": RDD, "portable_hash": portable_hash},
    "broadcast": {"Broadcast": Broadcast},
    "files": {"SparkFiles": SparkFiles},
    "accumulators": {"Accumulator": Accumulator},
    "resultiterable": {"ResultIterable": ResultIterable},
    "statcounter": {"StatCounter": StatCounter},
}
_TOP_LEVEL_NAMES = ("SparkContext", "RDD", "Broadcast", "SparkFiles", "Accumulator")


class _ShimScope(scope.Scope):
    visibility = scope.Visibility.PROCESS  # As are the patches of PySpark's modules.

    def __init__(self) -> None:
        self._shim = scope.PySparkShim(_create_job_error_class(), _install_worker_shims)

    def override_settings(self, settings: scope.Settings) -> scope.Settings:
        return settings._replace(pyspark_shim=self._shim)


@contextmanager
def enable_no_jvm_mode(options: Options) -> Iterator[None]:
    if importlib.util.find_spec("pyspark") is None:
        raise OopError(
            "running without a JVM needs the pyspark package: pip install pyspark-client"
        )
    from pytest_oop.backends.no_jvm import lazy_session

    with PatchStack() as patches:
        _install_shims(patches)
        patches.patch_on_import(
            "pyspark", lambda _: lazy_session.install_lazy_session(patches, SparkContext, options)
        )
        with _ShimScope():
            yield


@cache
def _install_worker_shims() -> None:
    """Install the shims in a worker, where the user's modules import PySpark."""
    _install_shims(PatchStack())


def _install_shims(patches: PatchStack) -> None:
    if "py4j" not in sys.modules and importlib.util.find_spec("py4j") is None:
        _install_py4j_stub(patches)
    patches.set_item(os.environ, "SPARK_CONNECT_MODE_ENABLED", "1")
    patches.patch_on_import("pyspark", lambda pyspark: _substitute_pyspark_names(patches, pyspark))
    patches.patch_on_import(
        "findspark",
        lambda findspark: patches.wrap_methods(findspark, "init", lambda *args, **kwargs: None),
    )


def _import_or_create_module(patches: PatchStack, name: str) -> ModuleType:
    """Import the module `name`, or create an empty one if it does not exist."""
    try:
        return importlib.import_module(name)
    except ImportError:
        module = ModuleType(name)
        module.__path__ = []
        patches.set_item(sys.modules, name, module)
        parent_name, _, child_name = name.rpartition(".")
        if parent_name:
            patches.set_attribute(sys.modules[parent_name], child_name, module)
        return module


def _substitute_pyspark_names(patches: PatchStack, pyspark: ModuleType) -> None:
    for module_name, substitutes in _SUBSTITUTES_BY_MODULE.items():
        module = _import_or_create_module(patches, f"pyspark.{module_name}")
        for name, substitute in substitutes.items():
            patches.set_attribute(module, name, substitute)
            if name in _TOP_LEVEL_NAMES:
                patches.set_attribute(pyspark, name, substitute)
    for name in ("SQLContext", "HiveContext"):
        patches.set_attribute(pyspark, name, getattr(importlib.import_module("pyspark.sql"), name))


def _install_py4j_stub(patches: PatchStack) -> None:
    _import_or_create_module(patches, "py4j")
    protocol = _import_or_create_module(patches, "py4j.protocol")
    base_error_class = type("Py4JError", (Exception,), {"__module__": protocol.__name__})
    java_error_class = type("Py4JJavaError", (base_error_class,), {"__module__": protocol.__name__})
    vars(protocol).update(Py4JError=base_error_class, Py4JJavaError=java_error_class)


def _create_job_error_class() -> type[BaseException]:
    """Create a subclass of both `Py4JJavaError` and `PythonException`.

    Which one PySpark raises depends on its version and on whether a session exists.
    """
    from py4j.protocol import Py4JJavaError
    from pyspark.errors import PythonException

    namespace = {
        "java_exception": property(lambda error: JavaExceptionProxy(error.args[0])),
        "getMessage": lambda error: error.args[0],
        **dict.fromkeys(("getCondition", "getErrorClass", "getMessageParameters"), lambda _: None),
    }
    return type("Py4JJavaError", (Py4JJavaError, PythonException), namespace)
