"""Replaces the code of this process's functions with their edited code, in place.

A function that was pickled by value has its own namespace, with only the globals that it used. Each
namespace gets the names that the new code needs, by executing the statements that bind them.
"""

import ast
import gc
import os
import sys
from collections.abc import Iterable
from functools import lru_cache
from itertools import compress
from types import FunctionType
from typing import Any

from oop_engine.hot_reload.source_diff import (
    FunctionNode,
    SourceDiff,
    SourceEdit,
    UnsupportedEditError,
    find_referenced_names,
    get_source_diff,
    list_bound_names,
)
from oop_engine.introspection import collect_code_names
from oop_engine.lineage import shorten_path
from oop_engine.monkeypatch import PatchStack

type Namespace = dict[str, Any]

_APPLIED_EDITS_KEY = "__oop_applied__"
_LRU_CACHE_TYPE = type(lru_cache(repr))
_PATCHABLE_TYPES = (FunctionType, type, _LRU_CACHE_TYPE)


def apply_edits(edits: Iterable[SourceEdit], is_strict: bool = False) -> PatchStack:
    """Apply `edits`, and return the `PatchStack` that reverts them.

    If `is_strict`, raise `UnsupportedEditError` instead of skipping a change that is unsupported.
    """
    with PatchStack() as patches:
        objects: list[object] | None = None
        for edit in edits:
            if objects is None:
                objects = _find_patchable_objects()
            try:
                CodePatcher(get_source_diff(edit), patches, is_strict).patch_objects(objects)
            except (AttributeError, TypeError, ValueError) as error:
                raise UnsupportedEditError(f"{shorten_path(edit.file)}: {error}") from None
        return patches.pop_all()


def _find_patchable_objects() -> list[object]:
    all_objects = gc.get_objects()
    object_types = {cls for cls in set(map(type, all_objects)) if issubclass(cls, _PATCHABLE_TYPES)}
    return list(compress(all_objects, map(object_types.__contains__, map(type, all_objects))))


class CodePatcher:
    """Applies one `SourceDiff` to live objects, recording each change in `patches`."""

    def __init__(self, diff: SourceDiff, patches: PatchStack, is_strict: bool) -> None:
        self._diff = diff
        self._edit = diff.edit
        self._patches = patches
        self._is_strict = is_strict
        self._changed_statements = [
            node for class_path, node in diff.changed_bindings if not class_path
        ]

    def _raise_if_strict(self, reason: str) -> None:
        if self._is_strict:
            raise UnsupportedEditError(reason)

    def _is_in_edited_file(self, function: FunctionType) -> bool:
        file, edit = function.__code__.co_filename, self._edit
        if function.__globals__.get("__name__") == edit.module:
            return os.path.basename(file) == os.path.basename(edit.file)
        return file == edit.file or file in edit.file_aliases

    def patch_objects(self, objects: list[object]) -> None:
        for reason in self._diff.unsupported_changes:
            self._raise_if_strict(reason)
        non_functions = [obj for obj in objects if type(obj) is not FunctionType]
        functions_by_namespace: dict[int, list[FunctionType]] = {}
        for function in objects:
            if type(function) is FunctionType and self._is_in_edited_file(function):
                functions_by_namespace.setdefault(id(function.__globals__), []).append(function)
        module = vars(sys.modules[self._edit.module]) if self._edit.module in sys.modules else None
        if module is not None:
            functions_by_namespace.setdefault(id(module), [])
        for functions in functions_by_namespace.values():
            namespace = functions[0].__globals__ if functions else module
            assert namespace is not None
            if namespace is module and not self._edit.old_source:
                continue  # The module was imported from the new source.
            if hash(self._edit) not in namespace.get(_APPLIED_EDITS_KEY, ()):
                applied = (*namespace.get(_APPLIED_EDITS_KEY, ()), hash(self._edit))
                self._patches.set_item(namespace, _APPLIED_EDITS_KEY, applied)
                self._patch_namespace(
                    namespace, functions, non_functions, is_module_namespace=namespace is module
                )

    def _patch_namespace(
        self,
        namespace: Namespace,
        functions: list[FunctionType],
        objects: list[object],
        is_module_namespace: bool,
    ) -> None:
        executed: set[ast.stmt] = set()
        is_script = is_module_namespace and namespace.get("__name__") == "__main__"
        # A script's assignments may run its jobs, so they are executed only when needed.
        if is_module_namespace and self._edit.module != "__main__":
            for node in self._changed_statements:
                self._execute_statement(node, namespace, executed)
        for function in functions:
            self._replace_code(function, namespace, executed)
        for node in self._changed_statements if is_script else ():
            if node not in executed and any(isinstance(n, ast.Call) for n in ast.walk(node)):
                location = f"{shorten_path(self._edit.file)}:{node.lineno}"
                self._raise_if_strict(f"{location}: this statement has already been executed")
        module_objects = [
            o for o in objects if getattr(o, "__module__", "") == namespace.get("__name__")
        ]
        for class_path, node in self._diff.changed_bindings:
            for cls in _find_classes(module_objects, class_path):
                self._add_member(cls, node, namespace, executed)
        for class_path, name in self._diff.removed_members:
            for cls in _find_classes(module_objects, class_path):
                if name in vars(cls):
                    self._patches.callback(setattr, cls, name, vars(cls)[name])
                    delattr(cls, name)
        for cached_function in (obj for obj in module_objects if isinstance(obj, _LRU_CACHE_TYPE)):
            cached_function.cache_clear()
            self._patches.callback(cached_function.cache_clear)

    def _replace_code(
        self, function: FunctionType, namespace: Namespace, executed: set[ast.stmt]
    ) -> None:
        old_code = function.__code__
        if old_code.co_name == "__annotate__":  # An edit of annotations alone changes no result.
            return
        new_code = self._diff.find_updated_code(old_code)
        line = (new_code or old_code).co_firstlineno
        location = f"{shorten_path(self._edit.file)}:{line}: {old_code.co_name}"
        if new_code is None:
            return self._raise_if_strict(f"{location} matches no single lambda in the new source")
        if added_freevars := set(new_code.co_freevars) - set(old_code.co_freevars):
            names = ", ".join(sorted(added_freevars))
            return self._raise_if_strict(
                f"{location} was made without {names}, and a closure cannot gain variables"
            )
        if new_code.co_freevars != old_code.co_freevars:
            new_code = self._diff.recompile_with_freevars(new_code, old_code.co_freevars)
        self._bind_names(collect_code_names(new_code), namespace, executed)
        self._set_function_attribute(function, "__code__", new_code)
        if node := self._diff.changed_defaults.get(new_code.co_qualname):
            self._replace_defaults(function, node, namespace, executed)

    def _replace_defaults(
        self,
        function: FunctionType,
        node: FunctionNode,
        namespace: Namespace,
        executed: set[ast.stmt],
    ) -> None:
        def evaluate_default(default: ast.expr) -> object:
            self._bind_names(find_referenced_names(default), namespace, executed)
            return self._evaluate_tree(ast.Expression(default), default.lineno, namespace)

        defaults = tuple(map(evaluate_default, node.args.defaults))
        self._set_function_attribute(function, "__defaults__", defaults or None)
        keywords = zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)
        keyword_defaults = {arg.arg: evaluate_default(value) for arg, value in keywords if value}
        self._set_function_attribute(function, "__kwdefaults__", keyword_defaults or None)

    def _bind_names(self, names: set[str], namespace: Namespace, executed: set[ast.stmt]) -> None:
        """Execute the statement that binds each of `names`, if it is changed or unbound."""
        for name in sorted(names & self._diff.binding_statements.keys()):
            node = self._diff.binding_statements[name]
            if name not in namespace or node in self._changed_statements:
                self._execute_statement(node, namespace, executed)

    def _execute_statement(
        self, node: ast.stmt, namespace: Namespace, executed: set[ast.stmt]
    ) -> None:
        if node in executed:
            return
        executed.add(node)
        self._bind_names(find_referenced_names(node), namespace, executed)
        for name in list_bound_names(node):
            self._patches.set_item(namespace, name, namespace.get(name))
        self._evaluate_tree(ast.Module([node], []), node.lineno, namespace)

    def _add_member(
        self, cls: type, node: ast.stmt, namespace: Namespace, executed: set[ast.stmt]
    ) -> None:
        """Add to `cls` the members that `node` defines.

        `node` is executed in a stub class, so that private names are mangled and `super()` works.
        """
        self._bind_names(find_referenced_names(node) - {cls.__name__}, namespace, executed)
        module = ast.parse(f"class {cls.__name__}: pass")
        module.body[0].body = [node]  # type: ignore[attr-defined]
        local_namespace: Namespace = {}
        self._evaluate_tree(module, node.lineno, namespace, local_namespace)
        stub_class = local_namespace.get(cls.__name__)
        for name, member in vars(stub_class).items() if stub_class else ():
            if name in list_bound_names(node) or not name.startswith("__"):
                for cell in getattr(getattr(member, "__func__", member), "__closure__", None) or ():
                    if cell.cell_contents is stub_class:
                        cell.cell_contents = cls
                self._patches.set_attribute(cls, name, member)

    def _evaluate_tree(
        self, tree: ast.Module | ast.Expression, line: int, *namespaces: Namespace
    ) -> object:
        mode = "eval" if isinstance(tree, ast.Expression) else "exec"
        flags = self._diff.compiler_flags
        try:
            return eval(compile(tree, self._edit.file, mode, flags, True), *namespaces)
        except Exception as error:
            location = f"{shorten_path(self._edit.file)}:{line}"
            raise UnsupportedEditError(f"{location}: {type(error).__name__}: {error}") from None

    def _set_function_attribute(self, function: FunctionType, name: str, value: object) -> None:
        self._patches.callback(setattr, function, name, getattr(function, name))
        setattr(function, name, value)


def _find_classes(objects: list[object], class_path: tuple[str, ...]) -> list[type]:
    return [o for o in objects if isinstance(o, type) and o.__qualname__ == ".".join(class_path)]
