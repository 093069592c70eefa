"""Finds the secrets in an object graph, and masks them as it is pickled."""

import copy
import dis
import linecache
import pickle
import re
import sys
from collections import UserDict, deque
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import accumulate, islice, pairwise
from string.templatelib import Interpolation, Template
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import IO, Any

from oop_engine.introspection import (
    get_signature,
    has_library_type,
    is_code_value,
    is_library_file,
    is_user_module,
)
from oop_engine.redaction import MASK
from oop_engine.redaction.secret_masker import SecretMasker
from oop_engine.redaction.table_scanner import TableRedactor, get_table_members, reduce_arrow_text
from oop_engine.values.arguments import Arguments
from oop_engine.values.artifact_pickler import ArtifactPickler
from oop_engine.values.placeholders import Placeholder
from oop_engine.values.value_repr import list_attributes

_PARSED_URL_TYPE_NAMES = ("ParseResult", "ParseResultBytes", "SplitResult", "SplitResultBytes")
_SECRET_NUMBERS = range(10**5, 10**100)
"""A smaller number is masked only next to its name, since it would match unrelated values."""
_SAMPLE_VALUE = "a1b2c3d4"
"""Replaces each value of a t-string while its text is scanned."""
_MAX_SCANNED_SETTINGS = 200
_MAX_SETTING_LENGTH = 1000
_NAME_VALUE_KEYS = (
    *(("name", "value"), ("key", "value"), ("Name", "Value"), ("Key", "Value")),
    ("tag", "text"),
)
"""The key pairs of a dict that represents one setting, header or XML element."""
_FIELD_NAME_ATTRIBUTES = (
    "_fields",
    "__slots__",
    "__match_args__",
    "__annotations__",
    "__dataclass_fields__",
)


def is_secret_candidate(obj: object) -> bool:
    """Return whether `obj` could be a secret: it is not code, `None`, a bool or an empty string."""
    if is_code_value(obj) or hasattr(type(obj), "__get__"):  # A property or a slot is not data.
        return False
    return not (obj is None or isinstance(obj, bool) or (type(obj) is str and not obj))


def _is_setting(name: object, value: object) -> bool:
    return isinstance(name, str) and " " not in name and isinstance(value, str | bytes)


def register_nested_secrets(masker: SecretMasker, obj: object, depth: int = 3) -> None:
    """Register with `masker` the strings and long integers in `obj`, up to `depth` levels deep."""
    if isinstance(obj, bytes | bytearray):
        masker.register_secret(obj.decode("latin-1"))
    elif isinstance(obj, str):
        masker.register_secret(obj)
    elif type(obj) is int and obj in _SECRET_NUMBERS:
        masker.register_secret(str(obj))
    elif depth and isinstance(obj, list | tuple | set | frozenset | deque):
        for item in obj:
            register_nested_secrets(masker, item, depth - 1)
    elif depth and isinstance(obj, Template):
        register_nested_secrets(masker, obj.strings + obj.values, depth)
    elif depth and isinstance(obj, Mapping):
        register_nested_secrets(masker, list(obj.values()), depth)
    elif depth and not is_code_value(obj) and not isinstance(obj, Placeholder):
        register_nested_secrets(
            masker, get_table_members(obj) or dict(list_attributes(obj)), depth - 1
        )


def _list_identifiers(obj: object) -> list[object]:
    """Return the names of the files, modules, definitions and attributes that `obj` pickles."""
    if type(obj) is CodeType:
        variables = obj.co_varnames + obj.co_freevars + obj.co_cellvars
        keywords = (
            keyword
            for load, call in pairwise(dis.get_instructions(obj))
            if (load.opname, call.opname) == ("LOAD_CONST", "CALL_KW")
            for keyword in load.argval
        )
        return [obj.co_filename, obj.co_name, obj.co_qualname, *obj.co_names, *variables, *keywords]
    if type(obj) is ModuleType:
        return [vars(obj).get("__name__")]
    if type(obj) is FunctionType:
        return [obj.__module__, obj.__name__, obj.__qualname__]
    if issubclass(type(obj), type | BuiltinFunctionType):
        names = (getattr(obj, name) for name in ("__module__", "__name__", "__qualname__"))
        return [*names, *getattr(obj, "__dict__", ()), *getattr(obj, "__dataclass_fields__", ())]
    return [name for name, _ in list_attributes(obj)]


class RedactingPickler(ArtifactPickler):
    """Masks secrets through `persistent_id`, which pickle calls for every object, even strings."""

    def __init__(self, file: IO[bytes], masker: SecretMasker) -> None:
        super().__init__(file)
        self._masker = masker
        self._replacements: dict[int, tuple[object, object]] = {}
        self._identifiers: set[str] = set()
        """The names that the pickle needs in order to load, even if one equals a secret."""
        self.has_redacted = False
        self.code_lines: dict[str, set[int]] = {}
        """For each of the user's files, the first line of each function in the pickle."""

    def persistent_id(self, obj: Any) -> object:
        object_type = type(obj)
        if object_type in (float, bool, type(None)) or (object_type is list and len(obj) != 2):
            return None
        if object_type is int and not (
            obj in _SECRET_NUMBERS and str(obj) in self._masker.known_secrets
        ):
            return None
        if object_type is str and (obj in self._identifiers or self._masker.mask_text(obj) is obj):
            return None
        if id(obj) not in self._replacements:
            if self._masker.known_secrets:
                self._identifiers |= self._masker.exempt_identifiers(_list_identifiers(obj))
            self._replacements[id(obj)] = (obj, self._find_replacement(obj))
        replacement = self._replacements[id(obj)][1]
        self.has_redacted = self.has_redacted or replacement is not None
        return replacement

    def _find_replacement(self, obj: Any) -> object:
        """Return the redacted substitute for `obj`, or `None` to pickle `obj` itself."""
        object_type = type(obj)
        if object_type is int:
            return MASK
        if object_type is Template:
            return self._redact_template(obj)
        if issubclass(object_type, str):
            masked = self._masker.mask_text(obj)
            return None if masked == obj else masked
        if issubclass(object_type, bytes | bytearray | pickle.PickleBuffer):
            data = bytes(memoryview(obj))
            masked_data = self._masker.mask_bytes(data)
            if masked_data != data and object_type is pickle.PickleBuffer:
                raise ValueError("cannot mask a secret in an array buffer, whose length is fixed")
            return None if masked_data == data else masked_data
        if issubclass(object_type, dict | UserDict):
            return self._redact_mapping(obj)
        if object_type is list:  # A (name, value) pair, as JSON represents it.
            is_secret = isinstance(obj[1], str) and self._register_if_secret(*obj)
            return [obj[0], MASK] if is_secret else None
        if issubclass(object_type, tuple):
            return self._redact_tuple(obj)
        if object_type is FunctionType:
            self._mask_bindings(obj)
        elif object_type is CodeType:
            self._scan_constants(obj)
        elif issubclass(object_type, type):
            self._exempt_containers(*(vars(obj).get(name) for name in _FIELD_NAME_ATTRIBUTES))
            self._scan_namespace(obj)
        elif object_type is ModuleType:
            self._scan_namespace(obj)
        elif not is_code_value(obj):
            self._scan_attributes(obj)
        return TableRedactor(self._masker, self._register_if_secret).redact_table(obj)

    def _redact_mapping(self, mapping: dict[object, object] | UserDict[object, object]) -> object:
        """Return a copy of `mapping` with its secret values masked, or `None` if it has none."""
        secret_keys = filter(self._masker.is_secret_name, mapping)
        masked_keys = [key for key in secret_keys if self._register_if_secret(key, mapping[key])]
        # Without "user", the key "pass" is as likely to be the opposite of "fail".
        is_login = "pass" in mapping and "user" in mapping
        if is_login and self._register_if_secret("password", mapping["pass"]):
            masked_keys.append("pass")
        for name_key, value_key in _NAME_VALUE_KEYS:
            if name_key in mapping and value_key in mapping:
                name, value = mapping[name_key], mapping[value_key]
                if _is_setting(name, value) and self._register_if_secret(name, value):
                    masked_keys.append(value_key)
        if not masked_keys:
            return None
        masked = copy.copy(mapping)
        for key in masked_keys:
            masked[key] = MASK
        return masked

    def _redact_template(self, template: Template) -> Template | None:
        """Mask a t-string, whose names are in its expressions and in the text before its values."""
        parts = list(template)
        texts = [part if isinstance(part, str) else _SAMPLE_VALUE for part in parts]
        spans = self._masker.find_secret_spans("".join(texts))
        for index, (part, end) in enumerate(
            zip(template, accumulate(map(len, texts)), strict=True)
        ):
            if isinstance(part, Interpolation) and is_secret_candidate(part.value):
                name = "".join(re.findall(r"[\w-]+", part.expression)[-1:])
                if self._masker.is_secret_name(name) or any(a < end <= b for a, b in spans):
                    register_nested_secrets(self._masker, part.value)
                    parts[index] = Interpolation(MASK, part.expression, part.conversion)
        return None if parts == list(template) else Template(*parts)

    def _exempt_containers(self, *containers: object) -> None:
        """Exempt `containers` of field names or constants, which resemble (name, secret) pairs."""
        self._replacements.update((id(container), (container, None)) for container in containers)

    def reducer_override(self, obj: Any) -> object:
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(obj, numpy.dtype) and obj.names:
            # NumPy does not validate a dtype's state, and crashes if part of it is masked.
            pickled_dtype = pickle.dumps(obj)
            self._exempt_containers(pickled_dtype)
            return pickle.loads, (pickled_dtype,)
        reduction = reduce_arrow_text(obj) or super().reducer_override(obj)
        if type(obj) is CodeType and isinstance(reduction, tuple):
            self._exempt_containers(*reduction[1])  # Masking would corrupt the marshalled code.
        return reduction

    def _scan_namespace(self, namespace: type | ModuleType, depth: int = 2) -> None:
        """Register the secrets among the attributes of a user's module or class.

        `namespace` is pickled by name, but its values may have been copied into other objects.
        """
        module = namespace.__name__ if isinstance(namespace, ModuleType) else namespace.__module__
        for name, value in list(vars(namespace).items()) if is_user_module(module) else ():
            if isinstance(value, type):
                if depth:
                    self._scan_namespace(value, depth - 1)
            elif not (name.startswith("__") or self._register_if_secret(name, value)):
                with suppress(Exception):
                    self._scan_values(value)

    def _scan_values(self, value: object, depth: int = 2) -> None:
        if type(value) is str:
            self._masker.mask_text(value[:_MAX_SETTING_LENGTH])
        elif depth and not is_code_value(value):
            members = value if type(value) is dict else getattr(value, "__dict__", {})
            for name, member in list(islice(members.items(), _MAX_SCANNED_SETTINGS)):
                if not self._register_if_secret(name, member):
                    self._scan_values(member, depth - 1)

    def _scan_constants(self, code: CodeType) -> None:
        """Register the secrets in the source of `code`, since its constants have no names."""
        file = code.co_filename
        if not is_library_file(file):
            if file not in self.code_lines:
                self._masker.mask_text("".join(linecache.getlines(file)), is_source=True)
            self.code_lines.setdefault(file, set()).add(code.co_firstlineno)
            self._scan_assignments(code)
        self._exempt_containers(code.co_consts, *(c for c in code.co_consts if type(c) is tuple))

    def _scan_assignments(self, code: CodeType) -> None:
        """Register the constants that `code` assigns to secret names, which may be folded."""
        if any(map(self._masker.is_secret_name, code.co_varnames + code.co_cellvars)):
            for load, store in pairwise(dis.get_instructions(code)):
                if load.opname == "LOAD_CONST" and store.opname.startswith("STORE_"):
                    name = store.argval[0] if isinstance(store.argval, tuple) else store.argval
                    self._register_if_secret(name, load.argval)

    def _mask_bindings(self, function: FunctionType) -> None:
        """Mask the secrets in `function`'s closure and defaults, which are pickled unnamed."""
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty.
                if self._register_if_secret(name, cell.cell_contents):
                    self._replacements[id(cell)] = (cell, CellType(MASK))
        defaults = function.__defaults__ or ()
        names = code.co_varnames[: code.co_argcount][-len(defaults) :]
        for name, default in zip(names, defaults, strict=False):
            self._register_if_secret(name, default)

    def _scan_attributes(self, obj: object) -> None:
        """Register secret attributes of `obj`, which may pickle them unnamed, as slots can be."""
        for name, value in list_attributes(obj):
            with suppress(Exception):
                self._register_if_secret(name, value)
        with suppress(Exception):
            if isinstance(obj, partial):
                obj = get_signature(obj.func).bind_partial(*obj.args).arguments
            if isinstance(obj, Mapping):
                for name in filter(self._masker.is_secret_name, obj):
                    self._register_if_secret(name, obj[name])

    def _register_if_secret(self, name: object, value: object) -> bool:
        """Return whether `value` is a secret under `name`, and register it if so."""
        is_secret = (
            self._masker.is_secret_name(name) and is_secret_candidate(value) and value is not MASK
        )
        if is_secret:
            register_nested_secrets(self._masker, value)
        return is_secret

    def _redact_tuple(self, values: tuple[object, ...]) -> object:
        names = getattr(values, "_fields", None) or getattr(values, "__fields__", None)
        # The separate fields of a parsed URL do not match as a URL.
        if has_library_type(values, "urllib.parse", *_PARSED_URL_TYPE_NAMES):
            self._register_if_secret("password", getattr(values, "password", None))
        if not names and len(values) == 2 and isinstance(values[1], str | bytes):
            names = (None, values[0])  # A setting or a header.
        secret_flags = [
            self._register_if_secret(name, value)
            for name, value in zip(names or (), values, strict=False)
        ]
        if not any(secret_flags):
            return None
        masked = [
            MASK if is_secret else value
            for is_secret, value in zip(secret_flags, values, strict=True)
        ]
        if isinstance(values, Arguments):
            return values.replace_values(masked)
        replacement = tuple.__new__(type(values), masked)
        getattr(replacement, "__dict__", {}).update(getattr(values, "__dict__", {}))
        return replacement
