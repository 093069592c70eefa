"""Unpickles an artifact's values, whichever release or version of Python wrote them."""

import dataclasses
import io
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType

from oop_engine import stored_names
from oop_engine.driver.manifest import Manifest
from oop_engine.introspection import is_library_file
from oop_engine.lineage import shorten_path
from oop_engine.values.placeholders import Placeholder
from oop_engine.values.saved_value import (
    PYTHON_VERSION,
    SavedValue,
    SavedValueUnpickler,
    describe_load_error,
    source_path_resolver,
)
from pytest_oop.artifacts import foreign_classes, migrations
from pytest_oop.artifacts.foreign_code import CodeRebuilder, ForeignCode, parse_foreign_code
from pytest_oop.artifacts.unresolved_objects import create_unresolved_class


class _MissingDefault:
    """`dataclasses.MISSING` was an instance of a private class before Python 3.15."""

    def __new__(cls) -> object:  # type: ignore[misc]
        return dataclasses.MISSING


class frozendict(dict[object, object]):
    """A substitute for `frozendict` on Python 3.14, which does not have that type."""

    def __new__(cls, items: Mapping[object, object] | tuple[()] = ()) -> frozendict:
        self = super().__new__(cls)
        self.update(items)
        return self

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


_SUBSTITUTES = {
    ("dataclasses", "_MISSING_TYPE"): _MissingDefault,
    ("typing", "ForwardRef"): create_unresolved_class("typing", "ForwardRef"),
    **({("builtins", "frozendict"): frozendict} if sys.version_info < (3, 15) else {}),
}


def load_value(manifest: Manifest, value: SavedValue, notes: list[str]) -> object:
    """Return the object that `value` holds, or a placeholder. Append any warnings to `notes`."""
    try:
        return _ArtifactUnpickler(manifest, value, notes, allow_unresolved=False).load()
    except (Exception, SystemExit) as error:
        placeholder = Placeholder(value.type_name, describe_load_error(error), value.text)
    with suppress(Exception, SystemExit):
        unpickler = _ArtifactUnpickler(manifest, value, [], allow_unresolved=True)
        placeholder._readable_fields = unpickler.load()
    return placeholder


class _ArtifactUnpickler(SavedValueUnpickler):
    """Unpickles `value`. With `allow_unresolved`, an unimportable class is replaced by a stub."""

    def __init__(
        self, manifest: Manifest, value: SavedValue, notes: list[str], allow_unresolved: bool
    ) -> None:
        super().__init__(io.BytesIO(value.data or b""))
        self._manifest = manifest
        self._value = value
        self._notes = notes
        self._allow_unresolved = allow_unresolved
        self._is_foreign = manifest.python_version != PYTHON_VERSION
        self._rebuilder = CodeRebuilder(
            manifest.source_excerpts | {f: s for f, s in manifest.sources.items() if s}
        )
        self._unavailable: dict[CodeType, str] = {}
        """The stub of each function that has no source, with the reason."""

    def load(self) -> object:
        result = super().load()
        function = result.func if type(result) is partial else result
        if type(function) is FunctionType and self._is_unavailable(function):
            reason = self._unavailable[function.__code__]
            return Placeholder(self._value.type_name, reason, self._value.text)
        return result

    def find_class(self, module: str, name: str) -> object:
        if self._is_foreign and (module, name) in _SUBSTITUTES:
            return _SUBSTITUTES[module, name]
        try:
            definition = migrations.migrate_global(module, name) or super().find_class(module, name)
        except ImportError, AttributeError:
            package = module.partition(".")[0]
            is_private = self._is_foreign and package in sys.stdlib_module_names
            if self._allow_unresolved or is_private or package in ("oop_engine", "pytest_oop"):
                return create_unresolved_class(module, name)
            raise
        if definition is stored_names.get_stored_object:
            return lambda stored_name: self._adapt(stored_names.get_stored_object(stored_name), "")
        return self._adapt(definition, name if module.startswith("cloudpickle") else "")

    def _adapt(self, definition: object, cloudpickle_name: str) -> object:
        """Intercept the functions that build code, functions and classes."""
        if not self._is_foreign:
            return definition
        if definition is stored_names.get_stored_object("load_code"):
            return lambda python, marshalled, constants: parse_foreign_code(marshalled, constants)
        adapters: dict[str, Callable[..., object]] = {
            "_make_function": self._create_function,
            "_class_setstate": self._fill_class,
        }
        if cloudpickle_name in adapters:
            return partial(adapters[cloudpickle_name], definition)
        return definition

    def _create_function(
        self,
        create: Callable[..., object],
        foreign: ForeignCode,
        namespace: dict[str, object],
        *args: object,
    ) -> object:
        module = str(namespace.get("__name__"))
        is_generated = foreign_classes.is_standard_library_code(foreign.file, module)
        file = shorten_path(foreign.file, self._manifest.root_directory)
        code = self._rebuilder.compile_saved(foreign)
        if code is None and (code := self._rebuilder.compile_local(foreign)):
            if not (is_generated or is_library_file(code.co_filename)):
                self._notes.append(
                    f"the source of {foreign.qualname} was not saved: using {file} as it is here, "
                    "with the same names and literals"
                )
        elif code is None:
            reason = (
                f"{foreign.qualname} was compiled by Python {self._manifest.python_version}, "
                f"and its source in {file} is not available"
            )
            code = _create_stub(foreign, reason)
            self._unavailable[code] = reason
            self._notes += [] if is_generated else [reason]
        code = _relocate_code(code, source_path_resolver.get()(code.co_filename))
        return create(code, namespace, *args)

    def _fill_class(
        self, fill: Callable[..., object], cls: type, state: tuple[dict[str, object], object]
    ) -> object:
        foreign_classes.complete_attributes(cls, state[0], self._is_unavailable)
        return fill(cls, state)

    def _is_unavailable(self, function: object) -> bool:
        return type(function) is FunctionType and function.__code__ in self._unavailable


def _create_stub(foreign: ForeignCode, reason: str) -> CodeType:
    """Return code that raises `OopError(reason)`, and fits the closure of `foreign`."""
    cells = ", ".join(f"cell{index}" for index in range(len(foreign.free_variables)))
    source = (
        f"def outer({cells}):\n"
        " def stub(*args, **kwargs):\n"
        f"  raise __import__('pytest_oop').OopError({reason!r}); [{cells}]\n"
    )
    code = compile(source, foreign.file, "exec")
    for _ in range(2):
        code = next(constant for constant in code.co_consts if isinstance(constant, CodeType))
    return code.replace(co_qualname=foreign.qualname, co_firstlineno=foreign.first_line)


def _relocate_code(code: CodeType, file: str) -> CodeType:
    constants = (_relocate_code(c, file) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(co_filename=file, co_consts=tuple(constants))
