"""Inspects frames, files and functions, and classifies code as internal, library or user code."""

import os
import sys
import types
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAliasType

if TYPE_CHECKING:
    from inspect import Signature

_INTERNAL_PACKAGES = ("oop_engine", "pytest_oop")
_BACKEND_PACKAGES = (*_INTERNAL_PACKAGES, "pyspark")
_API_PACKAGES = (*_BACKEND_PACKAGES, "contextlib")
_PYTEST_PACKAGES = ("_pytest", "pluggy")
_RUNNER_PACKAGES = (*_PYTEST_PACKAGES, "runpy", "unittest", "functools")
_FRAMEWORK_PACKAGES = (*_API_PACKAGES, *_RUNNER_PACKAGES, "py4j", "grpc")
EXECUTOR_BUNDLE_NAME = "pytest_oop_executor.zip"
"""The file name of the zip of this package that is sent to Spark executors."""
FUSED_LOOP_FILENAME = "<fused loop>"
LAZY_IMPORT_TYPE = getattr(types, "LazyImportType", None)
_STDLIB_PREFIX = os.path.dirname(os.__file__) + os.sep
_ENGINE_PREFIX = os.path.dirname(__file__) + os.sep
_NATIVE_SUFFIXES = (".pyx", ".pxi", ".pxd", ".c")
_GENERATED_FILE_PREFIXES = ("<string>", "<attrs generated ")
_CODE_TYPES = (FunctionType, type, ModuleType, type(len), TypeAliasType)

type UserFunction = Callable[..., Any]
"""A function of the user's job. The engine does not know its argument and result types."""


class Location(NamedTuple):
    """A line of source code, and the name of the function that contains it."""

    file: str
    line: int
    function: str


def get_frame_package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_internal_frame(frame: FrameType) -> bool:
    return get_frame_package(frame) in _INTERNAL_PACKAGES


def is_engine_frame(frame: FrameType) -> bool:
    return get_frame_package(frame) == __package__


def is_backend_frame(frame: FrameType) -> bool:
    """Return whether `frame` belongs to this package or to PySpark."""
    return get_frame_package(frame) in _BACKEND_PACKAGES


def is_framework_frame(frame: FrameType) -> bool:
    """Return whether `frame` belongs to this package, Spark's client or a test runner."""
    return get_frame_package(frame) in _FRAMEWORK_PACKAGES


def is_pytest_frame(frame: FrameType) -> bool:
    """Return whether `frame` belongs to pytest, which calls a test or a fixture."""
    return get_frame_package(frame) in _PYTEST_PACKAGES


def is_user_frame(frame: FrameType) -> bool:
    return not is_internal_frame(frame) and is_user_file(frame.f_code.co_filename)


def is_user_file(file: str) -> bool:
    return not (is_engine_file(file) or is_library_file(file))


def is_engine_file(file: str) -> bool:
    return file.startswith((_ENGINE_PREFIX, FUSED_LOOP_FILENAME))


def is_native_file(file: str) -> bool:
    """Return whether `file` is Cython or C, whose frames have a relative path and no variables."""
    return file.endswith(_NATIVE_SUFFIXES)


def is_generated_file(file: str) -> bool:
    """Return whether `file` names code that was compiled from a string, as a dataclass's is."""
    return file.startswith(_GENERATED_FILE_PREFIXES)


@lru_cache(maxsize=4096)
def is_library_file(file: str) -> bool:
    """Return whether `file` is in the standard library, an installed package or an extension."""
    return (
        file.startswith((_STDLIB_PREFIX, "<frozen "))
        or is_native_file(file)
        or "site-packages" in file
        or "dist-packages" in file
        or "pyspark.zip" in file
        or EXECUTOR_BUNDLE_NAME in file
    )


def is_user_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None)
    return (
        isinstance(file, str)
        and not is_library_file(file)
        and name.partition(".")[0] not in (*_BACKEND_PACKAGES, "cloudpickle")
    )


def get_call_site() -> Location:
    """Return the location at which user code called this package or PySpark."""
    frame = sys._getframe(1)
    while frame.f_back and get_frame_package(frame) in _API_PACKAGES:
        frame = frame.f_back
    return Location(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)


def get_library_member(module_name: str, name: str) -> object:
    """Return `name` of the module `module_name`, or `None` if that has not been imported."""
    return getattr(sys.modules.get(module_name), "__dict__", {}).get(name)


def has_library_type(value: object, module_name: str, *type_names: str) -> bool:
    """Return whether `value` has one of the types `type_names` of the module `module_name`.

    This imports nothing: no instance can exist before its module has been imported.
    """
    return any(get_library_member(module_name, name) in type(value).__mro__ for name in type_names)


def is_lazy_import(value: object) -> bool:
    """Return whether `value` is an unresolved `lazy import` of Python 3.15."""
    return type(value) is LAZY_IMPORT_TYPE


def get_signature(function: Callable[..., object], follow_wrapped: bool = True) -> Signature:
    """Return the signature of `function`, with each annotation as a string.

    Evaluating an annotation raises `NameError` for a name that only `TYPE_CHECKING` imports, and
    resolves a `lazy import`.
    """
    import inspect
    from annotationlib import Format

    return inspect.signature(
        function, follow_wrapped=follow_wrapped, annotation_format=Format.STRING
    )


def is_code_value(value: object) -> bool:
    """Return whether `value` is a function, class, module, type alias or lazy import."""
    return issubclass(type(value), _CODE_TYPES) or is_lazy_import(value)


def collect_code_names(code: CodeType) -> set[str]:
    """Return the global and attribute names that `code` and its nested code objects use."""
    nested = (collect_code_names(const) for const in code.co_consts if isinstance(const, CodeType))
    return set(code.co_names).union(*nested)
