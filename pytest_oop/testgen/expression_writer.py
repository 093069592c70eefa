"""Formats values as Python expressions that reconstruct them, and collects their imports."""

import dataclasses
import datetime
import enum
import importlib.util
import keyword
import math
import pickle
import re
import symtable
import sys
import uuid
from collections import Counter, namedtuple
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path, PurePath
from types import BuiltinMethodType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from oop_engine.text_format import escape_text
from oop_engine.values.placeholders import Placeholder, SavedBroadcast

_INSTANCE_BUILDER_SOURCE = '''\
def build_instance(cls, /, **attributes):
    """Return an instance of `cls` with `attributes`, without calling `__init__`."""
    instance = object.__new__(cls)
    vars(instance).update(attributes)
    return instance'''


class UnrepresentableValueError(Exception):
    """No Python expression can reconstruct a value. The message gives the reason."""


class ImportReference(NamedTuple):
    """A reference to a function or a class, by its import path."""

    module: str
    qualname: str


class ExpressionWriter:
    """Formats values as source. It never calls an unknown `repr`, so data cannot inject code."""

    def __init__(self, reserved_names: Iterable[str] = (), main_module: str | None = None) -> None:
        """Never bind `reserved_names`. `main_module` is the import name of `__main__`, if any."""
        self._main_module = main_module
        self._modules_by_name = dict.fromkeys((*reserved_names, "build_instance"), "")
        self.imports: set[str] = set()
        self.definitions: set[str] = set()

    def format_expression(self, value: object) -> str:
        """Return an expression for `value`, or raise `UnrepresentableValueError`."""
        previous_state = set(self.imports), set(self.definitions)
        try:
            return self._format_value(value)
        except (UnrepresentableValueError, RecursionError) as error:
            self.imports, self.definitions = previous_state
            if isinstance(error, RecursionError):
                raise UnrepresentableValueError(
                    "the value contains itself, or is nested too deeply"
                ) from None
            raise

    def _format_value(self, value: Any) -> str:
        value_type = type(value)
        if value_type in (str, bytes):
            return escape_text(repr(value))  # The added escapes are valid in a literal.
        if value_type is float and not math.isfinite(value):
            return f"float('{value}')"
        if value_type is int and value.bit_length() > 10_000:
            return hex(value)  # Python limits the digits of a decimal literal.
        if value_type in (int, float, bool, range, type(None)):
            return repr(value)
        if value_type is list:
            return f"[{self._format_items(value)}]"
        if value_type is tuple:
            return f"({self._format_items(value)}{',' * (len(value) == 1)})"
        if value_type is dict:
            pairs = (
                f"{self._format_value(key)}: {self._format_value(item)}"
                for key, item in value.items()
            )
            return f"{{{', '.join(pairs)}}}"
        is_frozendict = value_type.__name__ == "frozendict"
        if is_frozendict and value_type.__module__.startswith(("builtins", "pytest_oop")):
            return f"frozendict({self._format_value(dict(value))})"
        if value_type in (set, frozenset):
            items = f"{{{', '.join(sorted(map(self._format_value, value)))}}}" if value else ""
            return items if items and value_type is set else f"{value_type.__name__}({items})"
        if value_type is Placeholder:
            raise UnrepresentableValueError(
                f"{value._description.type_name} is not available: {value._description.reason}"
            )
        return (
            self._format_callable(value)
            or self._format_known_type(value)
            or self._format_instance(value)
        )

    def _format_items(self, values: Iterable[object]) -> str:
        return ", ".join(map(self._format_value, values))

    def _format_call(
        self, function: object, args: Iterable[object], kwargs: Mapping[str, object] | None = None
    ) -> str:
        return f"{self._format_value(function)}({self._format_arguments(args, kwargs or {})})"

    def _format_arguments(self, args: Iterable[object], kwargs: Mapping[str, object]) -> str:
        if all(map(_is_identifier, kwargs)):
            keywords = [f"{name}={self._format_value(value)}" for name, value in kwargs.items()]
        else:
            keywords = [f"**{self._format_value(dict(kwargs))}"]
        return ", ".join([*map(self._format_value, args), *keywords])

    def _format_callable(self, value: object) -> str | None:
        if isinstance(value, ImportReference):
            return self._import_name(*value)
        if isinstance(value, partial):
            return self._format_call(partial, (value.func, *value.args), value.keywords)
        if isinstance(value, MethodType | BuiltinMethodType) and not isinstance(
            value.__self__, ModuleType | None
        ):
            method_name = _mangle_private_name(value.__qualname__)
            return f"{self._format_value(value.__self__)}.{method_name}"
        if callable(value) and hasattr(value, "__qualname__"):
            module = getattr(value, "__objclass__", value).__module__
            public_module = module.lstrip("_")  # `operator.add.__module__` is `_operator`.
            is_public = getattr(sys.modules.get(public_module), value.__qualname__, None) is value
            return self._import_name(public_module if is_public else module, value.__qualname__)
        return None

    def _import_name(self, module: str, qualname: str) -> str:
        top_level_name, name = qualname.partition(".")[0], qualname.rpartition(".")[2]
        if name == "<lambda>":
            raise UnrepresentableValueError(
                "a lambda has no name to import; make it a function of its module"
            )
        if "<locals>" in qualname:
            raise UnrepresentableValueError(
                f"{name} is defined inside {qualname.rpartition('.<locals>')[0]}, so it cannot be "
                "imported; move it to the top level of its module"
            )
        if module == "__main__":
            if self._main_module is None:
                raise UnrepresentableValueError(
                    f"{name} is in a script that would run if it were imported; move it to a "
                    "module, or guard the script with if __name__ == '__main__'"
                )
            module = self._main_module
        if not all(map(_is_identifier, f"{module}.{qualname}".split("."))):
            raise UnrepresentableValueError(
                f"no import statement can name {qualname} of {module!r}"
            )
        if module == "builtins":
            return qualname
        if _is_undefined(module, top_level_name):
            raise UnrepresentableValueError(
                f"{top_level_name} is no longer defined in {module}: run the job again"
            )
        has_conflict = self._modules_by_name.setdefault(top_level_name, module) != module
        # pytest would collect an imported name that looks like a test.
        if has_conflict or top_level_name.lower().startswith("test"):
            self.imports.add(f"import {module}")
            return f"{module}.{qualname}"
        self.imports.add(f"from {module} import {top_level_name}")
        return qualname

    def _format_known_type(self, value: Any) -> str | None:
        """Return a readable expression if `value` has a common record type, or else `None`."""
        value_type = type(value)
        package, name = value_type.__module__.partition(".")[0], value_type.__name__
        if isinstance(value, enum.Enum):
            if _is_identifier(value.name):
                return f"{self._format_value(value_type)}.{value.name}"
            return self._format_call(value_type, [value.value])
        if value_type in (datetime.date, datetime.time, datetime.datetime):
            timezone = getattr(value, "tzinfo", None)
            if timezone is None or type(timezone) is datetime.timezone:
                return self._format_call(value_type.fromisoformat, [value.isoformat()])
            naive_expression = self._format_value(value.replace(tzinfo=None))
            timezone_expression = self._format_value(timezone)
            return f"{naive_expression}.replace(tzinfo={timezone_expression}, fold={value.fold})"
        if value_type is uuid.UUID or (package == "pathlib" and isinstance(value, PurePath)):
            return self._format_call(ImportReference(package, name), [str(value)])
        if name == "ResultIterable":
            return self._format_value(list(value))
        if value_type is SavedBroadcast:
            return self._format_call(SimpleNamespace, (), {"value": value.value})
        if value_type is Counter:
            return self._format_call(value_type, [dict(value)])
        if (package, name) == ("zoneinfo", "ZoneInfo"):
            return self._format_call(value_type, [value.key])
        if (package, name) == ("pyspark", "Row") and hasattr(value, "__fields__"):
            return self._format_call(ImportReference("pyspark.sql", name), (), value.asDict())
        if (package, name) == ("pandas", "Series"):
            options = {"dtype": str(value.dtype), "name": value.name}
            if value.index.tolist() != list(range(len(value))):
                options["index"] = value.index.tolist()
            return self._format_call(ImportReference(package, name), [value.tolist()], options)
        if (package, name) == ("pandas", "DataFrame"):
            return self._format_call(ImportReference(package, name), [dict(value.items())])
        if package == "pandas" and name in ("NAType", "NaTType"):
            return self._import_name(package, name.removesuffix("Type"))
        if package == "numpy" and (expression := self._format_numpy_value(value)):
            return expression
        if isinstance(value, tuple) and hasattr(value_type, "_make"):
            field_values = value._asdict()  # type: ignore[attr-defined]
            if not _is_unimportable_type(value_type):
                return self._format_call(value_type, (), field_values)
            class_expression = self._format_call(
                namedtuple, [name, list(field_values)], {"rename": True}
            )
            return f"{class_expression}({self._format_items(value)})"
        if dataclasses.is_dataclass(value_type) and not hasattr(value_type, "__post_init__"):
            fields = dataclasses.fields(value_type)
            extra_attributes = getattr(value, "__dict__", {}).keys() - {f.name for f in fields}
            if not extra_attributes and all(field.init for field in fields):
                return self._format_call(
                    value_type, (), {f.name: getattr(value, f.name) for f in fields}
                )
        return None

    def _format_numpy_value(self, value: object) -> str | None:
        import numpy

        if value is numpy.ma.masked:
            return self._import_name("numpy.ma", "masked")
        if isinstance(value, numpy.ma.MaskedArray):
            options = {"mask": numpy.ma.getmaskarray(value), "fill_value": value.fill_value}
            function = ImportReference("numpy.ma", "masked_array")
            return self._format_call(function, [value.data], options)
        if isinstance(value, numpy.generic | numpy.ndarray) and value.dtype.kind in "biufU":
            # Python has no wider float, and a list of no elements does not keep the shape.
            is_exact = value.size and (value.dtype.kind != "f" or value.itemsize <= 8)
            if is_exact and isinstance(value, numpy.generic):
                return self._format_call(type(value), [value.item()])
            if is_exact and type(value) is numpy.ndarray:
                arguments = [value.tolist(), str(value.dtype)]
                return self._format_call(ImportReference("numpy", "array"), arguments)
        return None

    def _format_instance(self, value: Any) -> str:
        value_type = type(value)
        if value_type.__module__.startswith("oop_engine"):
            raise UnrepresentableValueError(
                f"its {value_type.__name__.removeprefix('Saved')} exists only inside a job"
            )
        try:
            reduction = value.__reduce_ex__(2)
        except Exception:
            return self._format_pickle(value)
        # A singleton, such as a sentinel or `functools.Placeholder`, reduces to its name.
        if isinstance(reduction, str):
            return self._import_name(value.__module__, reduction)
        constructor, args, *optional_items = reduction
        state, *contents = optional_items or [None]
        is_newobj = constructor.__name__ == "__newobj__"
        if any(item is not None for item in contents):
            return self._format_pickle(value)
        if not is_newobj and state is None:
            return self._format_call(constructor, args)
        if is_newobj and args == (value_type,) and not hasattr(value_type, "__setstate__"):
            if isinstance(state, dict):
                self.definitions.add(_INSTANCE_BUILDER_SOURCE)
                return f"build_instance({self._format_arguments([value_type], state)})"
            if state is None:
                if value_type.__init__ is object.__init__:
                    return self._format_call(value_type, ())
                return f"object.__new__({self._format_value(value_type)})"
        return self._format_pickle(value)

    def _format_pickle(self, value: object) -> str:
        try:
            data = pickle.dumps(value)
        except Exception:
            raise UnrepresentableValueError(
                f"a {type(value).__name__} cannot be written as source"
            ) from None
        self.imports.add("import pickle")
        return f"pickle.loads({self._format_value(data)})"


def _mangle_private_name(qualname: str) -> str:
    """Return the attribute name of the method `qualname`, mangled if it is private."""
    *class_names, name = qualname.split(".")
    is_private = class_names and name.startswith("__") and not name.endswith("__")
    return f"_{class_names[-1].lstrip('_')}{name}" if is_private else name


def _is_undefined(module: str, name: str) -> bool:
    """Return whether `module` certainly lacks `name`. Its source is read, but not imported."""
    if module in sys.modules:
        return not hasattr(sys.modules[module], name)
    try:
        spec = importlib.util.find_spec(module)
        source = importlib.util.decode_source(Path((spec and spec.origin) or "").read_bytes())
        symbols = symtable.symtable(source, module, "exec").get_symbols()
    except ImportError, OSError, SyntaxError, ValueError:
        return False
    names = {symbol.get_name() for symbol in symbols if symbol.is_local()}
    is_dynamic = "__getattr__" in names or re.search(r"\bimport +\*|\bglobal", source)
    return name not in names and not is_dynamic


def _is_unimportable_type(value_type: type) -> bool:
    """Return whether the module of `value_type` lacks it.

    A named tuple created inside a function, as by `itertuples`, has no `<locals>` in its name.
    """
    module = sys.modules.get(value_type.__module__)
    if module is None:
        return value_type.__module__.startswith("pandas.")
    return not hasattr(module, value_type.__qualname__.partition(".")[0])


def _is_identifier(text: object) -> bool:
    return isinstance(text, str) and text.isidentifier() and not keyword.iskeyword(text)
