"""Every use of PySpark's private API. The tables list the names, which are checked at start.

A path names a module attribute, a class attribute, or an attribute that the class's methods assign.
"""

import importlib
import inspect
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from oop_engine.errors import Unsupported

type Method = Callable[..., Any]
"""A method of PySpark, before it was patched."""

SHARED_NAMES = {
    "pyspark.cloudpickle.cloudpickle": (
        "_DYNAMIC_CLASS_TRACKER_BY_ID",
        "Pickler._dynamic_function_reduce",
    ),
    "pyspark.sql.session": (
        "SparkSession._activeSession",
        "SparkSession._instantiatedSession",
        "SparkSession.Builder._options",
    ),
}
CLASSIC_NAMES = {
    "pyspark.core.context": (
        "SparkContext._active_spark_context",
        "SparkContext._batchSize",
        "SparkContext._do_init",
        "SparkContext._jsc",
        "SparkContext._jvm",
    ),
    "pyspark.rdd": (
        "PipelinedRDD._is_pipelinable",
        "PipelinedRDD._jrdd",
        "PipelinedRDD._prev_jrdd",
        "PipelinedRDD.func",
        "PipelinedRDD.prev",
        "_wrap_function",
    ),
    "pyspark.traceback_utils": ("CallSite", "first_spark_call"),
    "pyspark.sql.catalog": ("Catalog._sparkSession",),
    "pyspark.sql.classic.column": ("Column._jc",),
    "pyspark.sql.classic.dataframe": ("DataFrame._jdf",),
    "pyspark.sql.group": ("GroupedData._df",),
    "pyspark.sql.session": (
        "SparkSession._getActiveSessionOrCreate",
        "SparkSession._jsparkSession",
        "SparkSession._sc",
    ),
    "pyspark.sql.udf": ("UserDefinedFunction._create_judf", "UserDefinedFunction._judf"),
    "pyspark.sql.udtf": (
        "UserDefinedTableFunction._create_judtf",
        "UserDefinedTableFunction._judtf",
    ),
    "pyspark.errors.exceptions.captured": ("CapturedException._stackTrace",),
}
CONNECT_NAMES = {
    "pyspark.sql.connect.catalog": ("Catalog._sparkSession",),
    "pyspark.sql.connect.column": ("Column._expr",),
    "pyspark.sql.connect.dataframe": ("DataFrame._plan",),
    "pyspark.sql.connect.expressions": (
        "CallFunction._name",
        "ColumnAlias._alias",
        "ColumnReference._unparsed_identifier",
        "CommonInlineUserDefinedFunction._deterministic",
        "CommonInlineUserDefinedFunction._function",
        "CommonInlineUserDefinedFunction._function_name",
        "LiteralExpression._value",
        "NamedArgumentExpression._key",
        "PythonUDF._eval_type",
        "PythonUDF._func",
        "PythonUDF._output_type",
        "PythonUDF.to_plan",
        "SQLExpression._expr",
        "UnresolvedFunction._name",
    ),
    "pyspark.sql.connect.plan": (
        "LogicalPlan._plan_id",
        "LogicalPlan._root_plan_id",
        "PythonUDTF._eval_type",
        "PythonUDTF._func",
        "PythonUDTF.to_plan",
    ),
    "pyspark.sql.connect.session": ("SparkSession._default_session",),
}


def check_private_names(paths_by_module: Mapping[str, tuple[str, ...]]) -> None:
    """Raise `Unsupported` if the installed PySpark lacks a name of `paths_by_module`."""
    for module_name, paths in paths_by_module.items():
        module = importlib.import_module(module_name)
        for path in paths:
            if not _has_attribute_path(module, path):
                import pyspark

                raise Unsupported(
                    f"pytest-oop cannot capture failures on PySpark {pyspark.__version__}, which "
                    f"lacks {module_name}.{path}: upgrade pytest-oop, or use PySpark 4.0 to 4.3"
                )


def import_cloudpickle() -> ModuleType:
    """Return the copy of cloudpickle that PySpark includes."""
    check_private_names(SHARED_NAMES)
    return importlib.import_module("pyspark.cloudpickle.cloudpickle")


def _has_attribute_path(owner: object, path: str) -> bool:
    *class_names, name = path.split(".")
    for class_name in class_names:
        owner = inspect.getattr_static(owner, class_name, None)
    return any(
        name in vars(namespace) or name in getattr(namespace, "__static_attributes__", ())
        for namespace in getattr(owner, "__mro__", [owner] if owner else [])
    )
