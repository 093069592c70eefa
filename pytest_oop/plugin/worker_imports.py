"""Determines which of the modules that pytest has imported a worker can import by name."""

import os
import sys
from collections.abc import Collection
from importlib.machinery import PathFinder
from types import ModuleType

from oop_engine.introspection import has_library_type, is_user_module


def _is_driver_only(value: object) -> bool:
    from oop_engine.api.context import Context
    from oop_engine.api.rdd import RDD

    return (
        issubclass(type(value), Context | RDD)
        or has_library_type(value, "pyspark.sql", "SparkSession", "SQLContext")
        or has_library_type(value, "pyspark.sql.connect.session", "SparkSession")
    )


def is_importable_by_workers(module: ModuleType) -> bool:
    """Return whether a worker can import `module` through `sys.path`.

    It cannot if the import starts Spark, which only the driver may do.
    """
    if any(map(_is_driver_only, vars(module).values())):
        return False
    candidate_paths = (
        os.path.join(entry, *module.__name__.split(".")) + ".py" for entry in sys.path
    )
    return os.path.abspath(next(filter(os.path.isfile, candidate_paths), "")) == module.__file__


def is_in_synthetic_package(module: ModuleType, test_files: Collection[str]) -> bool:
    """Return whether `module` is in a package of `test_files` that `sys.path` cannot resolve."""
    package_name = module.__name__.partition(".")[0]
    if package_name == module.__name__ or not is_user_module(module.__name__):
        return False
    directories = tuple(
        os.path.join(path, "") for path in getattr(sys.modules.get(package_name), "__path__", ())
    )
    if not any(file.startswith(directories) for file in test_files):
        return False
    spec = PathFinder.find_spec(package_name)
    search_locations = (spec and spec.submodule_search_locations) or ()
    importable_directories = tuple(os.path.join(path, "") for path in search_locations)
    return not str(module.__file__).startswith(importable_directories)
