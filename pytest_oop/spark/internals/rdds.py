"""The private API of classic RDDs: how PySpark pipelines functions, and names its stages."""

import importlib
import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from oop_engine.introspection import is_framework_frame
from oop_engine.monkeypatch import PatchStack
from pytest_oop.spark.internals import Method

if TYPE_CHECKING:
    from pyspark import SparkContext

type SparkRDD = Any
"""A `pyspark.RDD`. Only its subclass `PipelinedRDD`, which is private, has most of what is used."""


def instrument_pipelined_rdds(
    patches: PatchStack,
    build_function: Callable[[SparkRDD, SparkRDD, object, bool], object],
    wrap_deserializer: Callable[[object, object], object],
) -> None:
    """Replace the function and the deserializer of each pipelined RDD.

    `build_function(rdd, parent, function, is_fused)` returns the whole function of a new RDD.
    `wrap_deserializer(function, deserializer)` returns the deserializer that is sent with it.
    """
    module = importlib.import_module("pyspark.rdd")

    def init_pipelined_rdd(
        original: Method,
        rdd: SparkRDD,
        prev: SparkRDD,
        func: object,
        *args: object,
        **kwargs: object,
    ) -> None:
        original(rdd, prev, func, *args, **kwargs)
        is_fused = isinstance(prev, module.PipelinedRDD) and prev._is_pipelinable()
        rdd.func = build_function(rdd, prev, func, is_fused)

    def wrap_function(
        original: Method, sc: object, func: object, deserializer: object, *args: object
    ) -> object:
        return original(sc, func, wrap_deserializer(func, deserializer), *args)

    patches.wrap_methods(module.PipelinedRDD, "__init__", init_pipelined_rdd)
    patches.wrap_methods(module, "_wrap_function", wrap_function)


def preserve_call_sites(patches: PatchStack) -> None:
    """Keep the user's call site in stage names.

    Spark uses the first frame outside PySpark, which would otherwise be one of the interceptors.
    """
    module = importlib.import_module("pyspark.traceback_utils")

    def find_first_spark_call(original: Method) -> object:
        frame = sys._getframe()
        while frame.f_back and is_framework_frame(frame.f_back):
            frame = frame.f_back
        method_name = getattr(frame.f_locals.get("original"), "__name__", frame.f_code.co_name)
        caller = frame.f_back or frame
        return module.CallSite(method_name, caller.f_code.co_filename, caller.f_lineno)

    patches.wrap_methods(module, "first_spark_call", find_first_spark_call)


def get_pipelined_function(rdd: SparkRDD) -> object:
    """Return the function that `rdd` runs on each partition, or None if it is not pipelined."""
    return vars(rdd).get("func")


def set_pipelined_function(rdd: SparkRDD, function: object) -> None:
    rdd.func = function


def create_pipelined_rdd(parent: SparkRDD, function: Any, preserves_partitioning: bool) -> SparkRDD:
    from pyspark.core.rdd import PipelinedRDD

    return PipelinedRDD(parent, function, preserves_partitioning)


def get_pipelined_parent(rdd: SparkRDD) -> object:
    return vars(rdd).get("prev")


def is_shuffle_key_function(function: object) -> bool:
    return getattr(function, "__name__", "") == "add_shuffle_key"


def create_partition_counter(rdd: SparkRDD) -> Callable[[], int]:
    """Return a partition count getter for the pipelined `rdd` that does not keep it alive."""
    java_rdd = rdd._prev_jrdd
    return lambda: int(java_rdd.partitions().size())


def get_max_batch_size(sc: SparkContext) -> int:
    return max(int(sc._batchSize), 0)


def list_input_splits(rdd: SparkRDD) -> list[tuple[str, int, int]]:
    """Return the URL, start offset and length of each partition of the `textFile` `rdd`."""
    descriptions = (partition.inputSplit().toString() for partition in rdd._jrdd.partitions())
    matches = (re.fullmatch(r"(?s)(.*):(\d+)\+(\d+)", description) for description in descriptions)
    return [(match[1], int(match[2]), int(match[3])) for match in matches if match]
