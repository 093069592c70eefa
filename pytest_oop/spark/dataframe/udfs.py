"""Selects the wrapper for each function that a DataFrame sends to the executors."""

import inspect
import threading
import zlib
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from oop_engine.attached_state import StateKey
from oop_engine.capture.operators import get_function_name
from oop_engine.executor import udf_wrappers
from oop_engine.executor.rpc_messages import UdfKey
from oop_engine.introspection import Location
from oop_engine.values.serializer import is_importable
from pytest_oop.spark.internals import Method
from pytest_oop.spark.internals.sessions import SparkOwner, is_connect
from pytest_oop.spark.internals.udfs import UdfDefinition, is_foreach_adapter
from pytest_oop.spark.session.executor_bundle import BundledFunction
from pytest_oop.spark.session.session_state import ensure_udf_address, is_sail

if TYPE_CHECKING:
    from pyspark.sql import UDFRegistration

_WRAP_GROUPED_MAP = partial(udf_wrappers.wrap_group_udf, table_count=1)
_WRAP_COGROUPED_MAP = partial(udf_wrappers.wrap_group_udf, table_count=2)

# Keyed by `PythonEvalType`. The omitted types run only in streaming queries.
_WRAPPERS_BY_EVAL_TYPE: dict[int, tuple[str, udf_wrappers.WrapperFactory]] = {
    100: ("udf", udf_wrappers.wrap_row_udf),
    101: ("udf", udf_wrappers.wrap_row_udf),
    200: ("pandas_udf", udf_wrappers.wrap_batch_udf),
    201: ("applyInPandas", _WRAP_GROUPED_MAP),
    202: ("pandas_udf", udf_wrappers.wrap_group_udf),
    204: ("pandas_udf", udf_wrappers.wrap_iterator_udf),
    205: ("mapInPandas", udf_wrappers.wrap_iterator_udf),
    206: ("applyInPandas", _WRAP_COGROUPED_MAP),
    207: ("mapInArrow", udf_wrappers.wrap_iterator_udf),
    209: ("applyInArrow", _WRAP_GROUPED_MAP),
    210: ("applyInArrow", _WRAP_COGROUPED_MAP),
    215: ("applyInArrow", udf_wrappers.wrap_group_iterator_udf),
    216: ("applyInPandas", udf_wrappers.wrap_group_iterator_udf),
    217: ("pandas_udf", udf_wrappers.wrap_group_iterator_udf),
    250: ("arrow_udf", udf_wrappers.wrap_batch_udf),
    251: ("arrow_udf", udf_wrappers.wrap_iterator_udf),
    252: ("arrow_udf", udf_wrappers.wrap_group_udf),
    254: ("arrow_udf", udf_wrappers.wrap_group_iterator_udf),
    300: ("udtf", udf_wrappers.wrap_udtf),
    301: ("udtf", udf_wrappers.wrap_udtf),
    302: ("arrow_udtf", udf_wrappers.wrap_udtf),
}
_SCALAR_EVAL_TYPES = (100, 101, 200, 250)
_PANDAS_SERIES_EVAL_TYPES = (200, 204)
_FOREACH_WRAPPERS: dict[str, udf_wrappers.WrapperFactory] = {
    "foreach": udf_wrappers.wrap_row_udf,
    "foreachPartition": udf_wrappers.wrap_group_iterator_udf,
}
_TABLE_METHODS = {"applyInArrow", "applyInPandas", "mapInArrow", "mapInPandas", *_FOREACH_WRAPPERS}


class RegisteredUdf(NamedTuple):
    key: Hashable
    is_deterministic: bool


class _ThreadState(threading.local):
    last_used_key: Hashable = None


_thread_state = _ThreadState()
_REGISTERED_UDFS_KEY = StateKey[dict[str, RegisteredUdf]]("registered_udfs")
_table_function_keys: set[UdfKey] = set()
_eval_types_by_key: dict[object, int] = {}


class UdfMonitorWrapper:
    """Wraps each UDF so that its calls are counted and its failures are reported."""

    def wrap_function(self, definition: UdfDefinition) -> tuple[object, UdfKey | None]:
        function, eval_type, return_type, owner = definition
        if eval_type not in _WRAPPERS_BY_EVAL_TYPE or is_foreach_adapter(function):
            return function, None
        method_name, create_wrapper = _WRAPPERS_BY_EVAL_TYPE[eval_type]
        if create_wrapper is udf_wrappers.wrap_batch_udf and hasattr(return_type, "names"):
            create_wrapper = partial(create_wrapper, field_names=tuple(return_type.names))
        monitored_udf, key = _create_monitored_udf(method_name, create_wrapper, function, owner)
        _eval_types_by_key[key] = eval_type
        # Connect runs a window function without the files that its session has added.
        should_bundle = eval_type in (202, 252) and is_connect(owner) and not is_sail(owner)
        return BundledFunction(monitored_udf) if should_bundle else monitored_udf, key

    def record_use(self, key: Hashable) -> None:
        _thread_state.last_used_key = key


def get_registered_udfs(session: SparkOwner) -> dict[str, RegisteredUdf]:
    """Return the UDFs that SQL text can call in `session`, by lowercase name."""
    return _REGISTERED_UDFS_KEY.ensure(session, dict)


def takes_named_columns(key: UdfKey) -> bool:
    """Return whether the function of `key` receives rows or tables, which name their columns."""
    return key in _table_function_keys


def is_scalar_udf(key: object) -> bool:
    """Return whether the function of `key` computes one cell, which is null if it is ignored."""
    return _eval_types_by_key.get(key) in _SCALAR_EVAL_TYPES


def takes_pandas_series(key: object) -> bool:
    return _eval_types_by_key.get(key) in _PANDAS_SERIES_EVAL_TYPES


def intercept_registration(
    original: Method, registration: UDFRegistration, /, name: str, *args: object, **kwargs: object
) -> object:
    udf = original(registration, name, *args, **kwargs)
    registered_udf = RegisteredUdf(_thread_state.last_used_key, udf.deterministic)
    get_registered_udfs(registration.sparkSession)[name.lower()] = registered_udf
    return udf


def wrap_foreach_function(
    method_name: str, function: Callable[..., object], session: SparkOwner
) -> object:
    return _create_monitored_udf(method_name, _FOREACH_WRAPPERS[method_name], function, session)[0]


def _create_monitored_udf(
    method_name: str,
    create_wrapper: udf_wrappers.WrapperFactory,
    function: Callable[..., object],
    owner: SparkOwner,
) -> tuple[udf_wrappers.MonitoredUdf, UdfKey]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    location = code and Location(code.co_filename, code.co_firstlineno, code.co_name)
    name = f"{method_name}({get_function_name(function)})"
    key = UdfKey(name, location, _compute_closure_digest(function))
    if method_name in _TABLE_METHODS:
        _table_function_keys.add(key)
    address = ensure_udf_address(owner)
    return udf_wrappers.MonitoredUdf(create_wrapper, address, key, function), key


def _compute_closure_digest(function: object) -> int:
    """Return a checksum of the pickle of `function`, or 0 if it is importable or unpicklable."""
    from pyspark import cloudpickle

    if not (inspect.isfunction(function) and is_importable(function, should_allow_main=True)):
        with suppress(Exception):  # PySpark reports the pickling error itself.
            return zlib.crc32(cloudpickle.dumps(function))
    return 0
