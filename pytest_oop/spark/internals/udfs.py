"""Replaces the function of a UDF at the moment that PySpark pickles it."""

import copy
import sys
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple, Protocol

from oop_engine.attached_state import StateKey
from oop_engine.monkeypatch import PatchStack
from pytest_oop.spark.internals import Method
from pytest_oop.spark.internals.jvm import JavaObject
from pytest_oop.spark.internals.sessions import SparkOwner

type _Udf = Any
"""A UDF or UDTF object of classic Spark or of Connect."""


class UdfDefinition(NamedTuple):
    function: Callable[..., object]
    eval_type: int
    return_type: object
    owner: SparkOwner


class UdfWrapper(Protocol):
    def wrap_function(self, definition: UdfDefinition) -> tuple[object, Hashable]:
        """Return the object to pickle in place of the function, and the key that identifies it."""

    def record_use(self, key: Hashable) -> None:
        """Called each time that PySpark uses the UDF of `key` in an expression or registers it."""


class _JavaUdf(NamedTuple):
    cache_key: object
    java_object: JavaObject
    key: Hashable


_JAVA_UDF_KEY = StateKey[_JavaUdf]("java_udf")
_CONNECT_UDF_KEY = StateKey[Hashable]("udf_key")
_keys_by_pickle_hash: dict[int, Hashable] = {}


def instrument_classic_udfs(patches: PatchStack, wrapper: UdfWrapper) -> None:
    """Build the Java object of each classic UDF from the wrapped function.

    It is cached separately from PySpark's own, which holds the unwrapped function.
    """
    from pyspark.sql import SparkSession
    from pyspark.sql.udf import UserDefinedFunction
    from pyspark.sql.udtf import UserDefinedTableFunction

    def get_java_udf(factory_name: str, original: Method, udf: _Udf) -> JavaObject:
        session = SparkSession._getActiveSessionOrCreate()
        cache_key, java_udf = (session.sparkContext, udf.deterministic), _JAVA_UDF_KEY.get(udf)
        if java_udf is None or java_udf.cache_key != cache_key:
            definition = UdfDefinition(udf.func, udf.evalType, udf.returnType, session)
            function, key = wrapper.wrap_function(definition)
            java_object = getattr(udf, factory_name)(function)
            java_udf = _JAVA_UDF_KEY.set(udf, _JavaUdf(cache_key, java_object, key))
            _keys_by_pickle_hash[_hash_pickle(java_object)] = key
        wrapper.record_use(java_udf.key)
        return java_udf.java_object

    patches.wrap_methods(UserDefinedFunction, "_judf", partial(get_java_udf, "_create_judf"))
    patches.wrap_methods(UserDefinedTableFunction, "_judtf", partial(get_java_udf, "_create_judtf"))


def instrument_connect_udfs(patches: PatchStack, wrapper: UdfWrapper) -> None:
    """Wrap the function of each UDF when it is serialized into a Connect plan."""
    from pyspark.sql.connect.expressions import PythonUDF
    from pyspark.sql.connect.plan import PythonUDTF

    def to_plan(original: Method, udf: _Udf, session: SparkOwner) -> object:
        return_type = getattr(udf, "_output_type", None)
        definition = UdfDefinition(udf._func, udf._eval_type, return_type, session)
        monitored_udf = copy.copy(udf)
        monitored_udf._func, key = wrapper.wrap_function(definition)
        wrapper.record_use(_CONNECT_UDF_KEY.set(udf, key))
        return original(monitored_udf, session)

    patches.wrap_methods(PythonUDF, "to_plan", to_plan)
    patches.wrap_methods(PythonUDTF, "to_plan", to_plan)


def is_foreach_adapter(function: object) -> bool:
    """Return whether `function` is the UDF with which Connect calls a `foreach` function."""
    module = sys.modules.get("pyspark.sql.connect.dataframe")
    return module is not None and getattr(function, "__globals__", None) is vars(module)


def get_catalyst_udf_key(expression: JavaObject) -> Hashable:
    """Return the key of the UDF that `expression` calls, or None if it was not wrapped."""
    return _keys_by_pickle_hash.get(_hash_pickle(expression))


def get_connect_udf_key(udf: object) -> Hashable:
    """Return the key of `udf`, or None if no plan that calls it has been serialized yet."""
    return _CONNECT_UDF_KEY.get(udf)


def _hash_pickle(java_udf: JavaObject) -> int:
    return int(java_udf.func().command().hashCode())
