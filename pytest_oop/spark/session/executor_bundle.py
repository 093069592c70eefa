"""Builds the zip of this package for executors that do not have it installed."""

import atexit
import operator
import os
import shutil
import tempfile
import zipfile
from functools import cache
from pathlib import Path

from oop_engine.introspection import EXECUTOR_BUNDLE_NAME

_EXTRACT_BUNDLE_SOURCE = f"""
import importlib.util, os, sys, tempfile
if importlib.util.find_spec("oop_engine") is None:
    local_directory = os.environ.get("SPARK_LOCAL_DIRS", "").split(",")[0]
    bundle_directory = tempfile.mkdtemp(dir=local_directory or None)
    sys.path.append(os.path.join(bundle_directory, "{EXECUTOR_BUNDLE_NAME}"))
    with open(sys.path[-1], "wb") as file:
        file.write(data)
"""


@cache
def build_executor_bundle() -> str:
    """Write a zip of the modules that executors import, and return its path."""
    import cloudpickle

    import oop_engine
    import pytest_oop

    directory = tempfile.mkdtemp(prefix="pytest-oop-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    bundle_path = os.path.join(directory, EXECUTOR_BUNDLE_NAME)
    with zipfile.ZipFile(
        bundle_path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False
    ) as archive:
        archive.write(str(pytest_oop.__file__), "pytest_oop/__init__.py")
        for package in (oop_engine, cloudpickle):
            package_directory = Path(str(package.__file__)).parent
            for file in sorted(package_directory.rglob("*.py")):
                archive.write(file, file.relative_to(package_directory.parent))
    return bundle_path


class _BundleExtractor:
    """When unpickled, adds the bundle to `sys.path` unless `oop_engine` is importable."""

    def __reduce__(self) -> tuple[object, ...]:
        return exec, (_EXTRACT_BUNDLE_SOURCE, {"data": Path(build_executor_bundle()).read_bytes()})


class BundledFunction:
    """Unpickles as `function`, after installing the bundle that the same pickle contains."""

    def __init__(self, function: object) -> None:
        self._function = function

    def __reduce__(self) -> tuple[object, ...]:
        return operator.getitem, ((_BundleExtractor(), self._function), 1)
