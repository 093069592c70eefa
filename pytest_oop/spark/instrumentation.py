"""Installs the capture patches on each PySpark module when that module is imported."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING

from oop_engine import scope
from oop_engine.monkeypatch import PatchStack

if TYPE_CHECKING:
    from pytest_oop.spark.internals.dataframes import SqlClasses

_patches = PatchStack()
_reference_count = 0
_lock = threading.RLock()


@contextmanager
def instrument_pyspark() -> Iterator[None]:
    """Patch PySpark so that RDDs and UDFs built inside the block support capture.

    Failures are captured only while the `should_capture_spark` setting is true. Calls may nest: the
    patches are removed when the last block exits.
    """
    global _reference_count
    with _lock:
        if not _reference_count:
            _install_import_hooks()
        _reference_count += 1
    try:
        yield
    finally:
        with _lock:
            _reference_count -= 1
            if not _reference_count:
                _patches.close()


@contextmanager
def enable_spark_capture() -> Iterator[None]:
    """Patch PySpark and capture the failures of the actions that run inside the block."""
    with instrument_pyspark(), scope.SparkCaptureScope(is_enabled=True):
        yield


def _install_import_hooks() -> None:
    try:
        _patches.patch_on_import("pyspark", _instrument_classic)
        _patches.patch_on_import("pyspark.sql.connect.session", _instrument_connect)
        _patches.patch_on_import("pyspark.ml.base", _instrument_mllib)
    except BaseException:
        _patches.close()
        raise


def _instrument_classic(pyspark: ModuleType) -> None:
    from pytest_oop.spark.internals.sessions import has_classic_api

    if not has_classic_api(pyspark):
        return
    from pytest_oop.spark import internals
    from pytest_oop.spark.actions import dataframe_actions, rdd_actions
    from pytest_oop.spark.dataframe.udfs import UdfMonitorWrapper
    from pytest_oop.spark.internals.dataframes import SqlClasses
    from pytest_oop.spark.internals.udfs import instrument_classic_udfs
    from pytest_oop.spark.query.call_recorder import install_broadcast_recorder
    from pytest_oop.spark.rdd.transformations import instrument_rdds

    internals.check_private_names(internals.SHARED_NAMES)
    internals.check_private_names(internals.CLASSIC_NAMES)
    rdd_actions.instrument_rdd_actions(_patches)
    instrument_rdds(_patches)
    install_broadcast_recorder(_patches)
    instrument_classic_udfs(_patches, UdfMonitorWrapper())
    classes = SqlClasses.import_classic()
    _instrument_dataframes(classes)
    dataframe_actions.instrument_implicit_actions(_patches, classes)


def _instrument_connect(session_module: ModuleType) -> None:
    from pytest_oop.spark import internals
    from pytest_oop.spark.actions.dataframe_actions import intercept_foreach
    from pytest_oop.spark.dataframe.udfs import UdfMonitorWrapper
    from pytest_oop.spark.internals.dataframes import SqlClasses
    from pytest_oop.spark.internals.udfs import instrument_connect_udfs

    internals.check_private_names(internals.SHARED_NAMES)
    internals.check_private_names(internals.CONNECT_NAMES)
    instrument_connect_udfs(_patches, UdfMonitorWrapper())
    classes = SqlClasses.import_connect()
    _instrument_dataframes(classes)
    _patches.wrap_methods(classes.dataframe, ("foreach", "foreachPartition"), intercept_foreach)


def _instrument_mllib(base_module: ModuleType) -> None:
    from pytest_oop.spark.query.ml_transformers import install_transformer_recorder

    install_transformer_recorder(_patches, base_module.Transformer)


def _instrument_dataframes(classes: SqlClasses) -> None:
    from pytest_oop.spark.actions.dataframe_actions import instrument_actions
    from pytest_oop.spark.dataframe.udfs import intercept_registration
    from pytest_oop.spark.query.call_recorder import install_call_recorder

    install_call_recorder(_patches, classes)
    instrument_actions(_patches, classes)
    _patches.wrap_methods(classes.udf_registration, "register", intercept_registration)
