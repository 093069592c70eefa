"""Finds, from the source, the code that the driver has run to build a pipeline.

The pipeline holds that code's results, such as a `partial` or a callable object, so an edit of the
code cannot take effect. Names are matched without resolving them, which errs towards a refusal.
"""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from oop_engine.hot_reload.source_diff import (
    FunctionNode,
    SourceEdit,
    find_referenced_names,
    iter_definitions,
)
from oop_engine.introspection import Location
from oop_engine.lineage import shorten_path

_CONSTRUCTOR_NAMES = ("__new__", "__init__", "__post_init__")


class ExecutedCode:
    """What ran as the old source of `modules` was imported, and before each of `locations`."""

    def __init__(self, modules: Sequence[SourceEdit], locations: Iterable[Location]) -> None:
        self.call_sites: dict[tuple[str, str], str] = {}
        """Where each function was called, by its file and qualified name."""
        self.read_sites: dict[str, str] = {}
        """Where a function read each global or attribute name."""
        self._definitions: dict[str, list[tuple[str, str, ast.ClassDef | FunctionNode]]]
        self._definitions = defaultdict(list)
        self._original_names: dict[tuple[str, str], str] = {}
        trees = {module: self._index_module(module) for module in modules}
        for module, tree in trees.items():
            if module.module != "__main__":
                self._visit_calls(module.file, [n for n in tree.body if not _is_main_guard(n)])
        for file, line, name in locations:
            for module, tree in trees.items():
                if file in (module.file, *module.file_aliases):
                    self._visit_until(module.file, tree, name, line)

    def _index_module(self, module: SourceEdit) -> ast.Module:
        tree = ast.Module([], [])
        with suppress(SyntaxError):  # Masking a secret may have broken the saved source.
            tree = ast.parse(module.old_source)
        for qualname, definition in iter_definitions(tree):
            self._definitions[definition.name].append((module.file, qualname, definition))
        for node in ast.walk(tree):
            if isinstance(node, ast.alias) and node.asname:
                self._original_names[module.file, node.asname] = node.name
        return tree

    def _visit_until(self, file: str, tree: ast.Module, function_name: str, line: int) -> None:
        """Visit the statements of a running function, up to the one that contains `line`."""
        if function_name == "<module>":
            self._visit_body(file, [node for node in tree.body if node.lineno <= line])
        for _, function in iter_definitions(tree):
            is_match = function.name == function_name and contains_line(function, line)
            if is_match and isinstance(function, FunctionNode):
                self._visit_function(file, function, line)

    def _visit_function(self, file: str, function: FunctionNode, last_line: int) -> None:
        parameters = [node for node in ast.walk(function.args) if isinstance(node, ast.arg)]
        for parameter in parameters:  # A decorated function with its name may be a fixture.
            if any(node.decorator_list for _, _, node in self._definitions[parameter.arg]):
                self._visit_callee(parameter.arg, _format_site(file, parameter))
        statements = [node for node in function.body if node.lineno <= last_line]
        self._visit_body(file, statements, {parameter.arg for parameter in parameters})

    def _visit_body(
        self, file: str, statements: Sequence[ast.stmt], parameters: Iterable[str] = ()
    ) -> None:
        nodes = list(_iter_evaluated_nodes(statements))
        local_names = {
            node.id for node in nodes if isinstance(node, ast.Name) and type(node.ctx) is ast.Store
        }.union(parameters)
        for node in nodes:
            if isinstance(node, ast.Attribute):
                self.read_sites.setdefault(node.attr, _format_site(file, node))
            elif isinstance(node, ast.Name) and node.id not in local_names:
                self.read_sites.setdefault(node.id, _format_site(file, node))
        self._visit_calls(file, statements)

    def _visit_calls(self, file: str, statements: Sequence[ast.stmt]) -> None:
        for node in _iter_evaluated_nodes(statements):
            callees = [node.func] if isinstance(node, ast.Call) else []
            for callee in (*callees, *getattr(node, "decorator_list", ())):
                self._visit_callee(self._get_name(file, callee), _format_site(file, callee))

    def _visit_callee(self, name: str, site: str) -> None:
        # `super().__init__()` would match every class, so base classes are visited instead.
        for file, qualname, node in () if name in _CONSTRUCTOR_NAMES else self._definitions[name]:
            if (file, qualname) in self.call_sites:
                continue
            self.call_sites[file, qualname] = site
            if isinstance(node, FunctionNode):
                self._visit_function(file, node, node.end_lineno or 0)
                if any(self._get_name(file, d) == "classmethod" for d in node.decorator_list):
                    self._visit_callee(qualname.rpartition(".")[0].rpartition(".")[2], site)
                continue
            self.call_sites |= {(file, f"{qualname}.{name}"): site for name in _CONSTRUCTOR_NAMES}
            for member in node.body:
                if isinstance(member, FunctionNode) and member.name in _CONSTRUCTOR_NAMES:
                    self._visit_function(file, member, member.end_lineno or 0)
            for base in node.bases:
                self._visit_callee(self._get_name(file, base), site)

    def _get_name(self, file: str, node: ast.expr) -> str:
        if isinstance(node, ast.Name):
            return self._original_names.get((file, node.id), node.id)
        return node.attr if isinstance(node, ast.Attribute) else ""


def contains_line(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or 0)


def _format_site(file: str, node: ast.expr | ast.arg) -> str:
    return f"{shorten_path(file)}:{node.lineno}"


def _is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__name__" in find_referenced_names(statement.test)


def _iter_evaluated_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield `nodes` and their descendants, except for the bodies of the functions they define."""
    for node in nodes:
        yield node
        if isinstance(node, FunctionNode | ast.Lambda):
            yield from _iter_evaluated_nodes([node.args, *getattr(node, "decorator_list", ())])
        else:
            yield from _iter_evaluated_nodes(ast.iter_child_nodes(node))
