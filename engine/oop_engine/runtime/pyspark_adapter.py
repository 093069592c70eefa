"""Patches PySpark's `TaskContext` and `SparkFiles` to work on the embedded engine.

This module never imports PySpark; the patches apply only once user code has imported it.
"""

import sys
from collections.abc import Callable

from oop_engine import scope
from oop_engine.runtime.task_context import ContextDirectoryScope, SparkFiles, TaskContext


def patch_pyspark_classes() -> None:
    """Patch both classes if PySpark is imported. The patches affect only the embedded engine."""
    pyspark = sys.modules.get("pyspark")
    _override_classmethod(getattr(pyspark, "TaskContext", None), "get", TaskContext.get)
    _override_classmethod(
        getattr(pyspark, "SparkFiles", None), "getRootDirectory", _get_root_directory
    )


def _get_root_directory() -> str | None:
    spark_context = getattr(sys.modules["pyspark"].SparkFiles, "_sc", None)
    is_real_spark = getattr(spark_context, "_jsc", None) is not None
    is_embedded = TaskContext.get() or (
        scope.get_innermost_scope(ContextDirectoryScope) and not is_real_spark
    )
    return SparkFiles.getRootDirectory() if is_embedded else None


def _override_classmethod(cls: type | None, name: str, override: Callable[[], object]) -> None:
    """Patch `cls.<name>` to return `override()`, or the original result if that is falsy."""
    if cls is None or cls in (TaskContext, SparkFiles) or getattr(cls, name).__module__ == __name__:
        return
    original = vars(cls)[name].__func__
    setattr(cls, name, classmethod(lambda cls: override() or original(cls)))
