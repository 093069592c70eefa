"""Compares two versions of a source file, to find the changes to apply to running code."""

import __future__

import ast
import copy
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

from oop_engine.errors import OopError
from oop_engine.lineage import shorten_path

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef
_BINDING_NODE_TYPES = (ast.Import, ast.ImportFrom, ast.ClassDef, FunctionNode, ast.TypeAlias)


class UnsupportedEditError(OopError):
    """The edit cannot be applied to a running process, and needs a new run."""


class SourceEdit(NamedTuple):
    """The old and new source of one module."""

    file: str
    """The path of the file that contains `new_source`."""
    module: str
    old_source: str
    """Empty if the old source is unknown."""
    new_source: str
    file_aliases: tuple[str, ...] = ()
    """Other values of `co_filename` that the old code has for this file."""
    stale_imports: tuple[str, ...] = ()
    """Names that this module imports from another edited module, in which they were rebound."""


class SourceDiff:
    """The differences between the syntax trees of an edit's old and new source."""

    def __init__(self, edit: SourceEdit) -> None:
        self.edit = edit
        try:
            self._old_tree, self._new_tree = (
                ast.parse(text, edit.file) for text in (edit.old_source, edit.new_source)
            )
            self._old_code_by_name = _index_code_by_qualname(self._old_tree, edit)
            self._new_code_by_name = _index_code_by_qualname(self._new_tree, edit)
        except SyntaxError as error:
            location = f"{shorten_path(edit.file)}:{error.lineno}"
            raise UnsupportedEditError(f"{location}: {type(error).__name__}: {error.msg}") from None
        self.compiler_flags = (
            self._new_code_by_name["<module>"][0].co_flags & __future__.annotations.compiler_flag
        )
        self.binding_statements = {
            name: node for node in self._new_tree.body for name in list_bound_names(node)
        }
        """The top-level statement that binds each name."""
        self.changed_bindings: list[tuple[tuple[str, ...], ast.stmt]] = []
        """New and changed binding statements, each with the names of its enclosing classes."""
        self.removed_members: list[tuple[tuple[str, ...], str]] = []
        """Removed class members, each with the names of its enclosing classes."""
        self.unsupported_changes: list[str] = []
        self._compare_statements(self._old_tree.body, self._new_tree.body, ())
        self.rebound_names = set(edit.stale_imports)
        """The module's existing names that the edit binds to new values."""
        self._propagate_changes()
        old_functions = _index_functions(self._old_tree)
        new_functions = _index_functions(self._new_tree)
        common_names = old_functions.keys() & new_functions.keys()
        self.changed_defaults = {
            n: new_functions[n]
            for n in common_names
            if _dump_defaults(old_functions[n]) != _dump_defaults(new_functions[n])
        }
        self.changed_defaults |= {
            n: new_functions[n]
            for n in common_names
            if find_referenced_names(new_functions[n].args) & self.rebound_names
        }
        self.changed_functions = {
            n
            for n in common_names
            if _dump_statements(old_functions[n].body) != _dump_statements(new_functions[n].body)
        }
        """The functions whose statements differ, ignoring the bodies of nested functions."""
        old_lambdas, new_lambdas = map(_group_lambdas, (self._old_tree, self._new_tree))
        self._new_lambdas: dict[ast.Lambda, ast.Lambda | None] = {
            node: new_lambdas[key][index] if len(new_lambdas[key]) == len(nodes) else None
            for key, nodes in old_lambdas.items()
            for index, node in enumerate(nodes)
        }
        """For each old lambda, the one at its position, unless the statement has changed."""
        old_defaults, new_defaults = map(_dump_lambda_defaults, (self._old_tree, self._new_tree))
        if old_defaults - new_defaults or any(
            new and _dump_defaults(old) != _dump_defaults(new)
            for old, new in self._new_lambdas.items()
        ):
            self._add_unsupported_change(1, "the default values of a lambda cannot change")

    def _add_unsupported_change(self, line: int, reason: str) -> None:
        self.unsupported_changes.append(f"{shorten_path(self.edit.file)}:{line}: {reason}")

    def _propagate_changes(self) -> None:
        """Mark each statement that uses a rebound name as changed, or else as unsupported."""
        changed = [node for class_path, node in self.changed_bindings if not class_path]
        old_names = {name for node in self._old_tree.body for name in list_bound_names(node)}
        for node in self._new_tree.body:
            bound_names = set(list_bound_names(node))
            rebound_names = find_referenced_names(_strip_function_bodies(node)) & self.rebound_names
            stale_names = bound_names & set(self.edit.stale_imports)
            is_stale_import = isinstance(node, ast.ImportFrom) and stale_names
            if node in changed or is_stale_import or (rebound_names and _binds_only_names(node)):
                self.rebound_names |= bound_names & old_names
                self.changed_bindings += [] if node in changed else [((), node)]
            elif rebound_names:
                reason = f"this statement used {min(rebound_names)}, and cannot be executed again"
                self._add_unsupported_change(node.lineno, reason)

    def _compare_statements(
        self, old_body: list[ast.stmt], new_body: list[ast.stmt], class_path: tuple[str, ...]
    ) -> None:
        old_definitions = {
            node.name: node for node in old_body if isinstance(node, ast.ClassDef | FunctionNode)
        }
        old_dumps = set(_dump_statements(old_body))
        old_names = {name for node in old_body for name in list_bound_names(node)}
        removed_names = old_names - {name for node in new_body for name in list_bound_names(node)}
        self.removed_members += [(class_path, name) for name in sorted(removed_names) if class_path]
        for node in new_body:
            old_node = old_definitions.get(getattr(node, "name", ""))
            if isinstance(node, ast.ClassDef) and isinstance(old_node, ast.ClassDef):
                if _dump_header(node) != _dump_header(old_node):
                    self._add_unsupported_change(
                        node.lineno, f"the class {node.name} is declared differently"
                    )
                is_enum = any(re.search("Enum|Flag", ast.dump(base)) for base in node.bases)
                if is_enum and _dump_enum_members(node) != _dump_enum_members(old_node):
                    self._add_unsupported_change(
                        node.lineno, f"the members of {node.name} cannot change"
                    )
                self._compare_statements(old_node.body, node.body, (*class_path, node.name))
            elif _dump_statement(node) in old_dumps or _is_no_op(node):
                continue
            elif isinstance(node, FunctionNode) and isinstance(old_node, FunctionNode):
                if _dump_header(node) != _dump_header(old_node):
                    self._add_unsupported_change(
                        node.lineno, f"the decorators of {node.name} cannot change"
                    )
            elif class_path and isinstance(node, ast.AnnAssign):
                self._add_unsupported_change(
                    node.lineno, f"the fields of {class_path[-1]} cannot change"
                )
            elif isinstance(node, _BINDING_NODE_TYPES) or _binds_only_names(node):
                self.changed_bindings.append((class_path, node))
            else:
                self._add_unsupported_change(
                    node.lineno, "this statement runs at import time, and cannot change"
                )

    def recompile_with_freevars(self, code: CodeType, names: tuple[str, ...]) -> CodeType:
        """Recompile `code` with the free variables `names`, some of which it no longer uses.

        A function's closure is immutable, so its new code must have the same free variables.
        """
        for node in ast.walk(self._new_tree):
            if not isinstance(node, FunctionNode | ast.Lambda):
                continue
            if getattr(node, "name", "<lambda>") != code.co_name:
                continue
            node = copy.deepcopy(node)
            # A reference in unreachable code still makes the compiler keep the variable's cell.
            references = ast.Tuple([ast.Name(name, ast.Load()) for name in names], ast.Load())
            wrapper_module = ast.parse(f"def outer({', '.join(names)}): pass")
            function = wrapper_module.body[0]
            assert isinstance(function, ast.FunctionDef)
            function.body = [ast.Expr(node) if isinstance(node, ast.Lambda) else node]
            candidate = self._compile_inner_function(wrapper_module, code.co_name)
            if candidate is None or _get_code_location(candidate) != _get_code_location(code):
                continue
            if isinstance(node, ast.Lambda):
                node.body = ast.IfExp(ast.Constant(False), references, node.body)
            else:
                node.body.append(ast.If(ast.Constant(False), [ast.Expr(references)], []))
            extended_code = self._compile_inner_function(wrapper_module, code.co_name)
            if extended_code is not None and extended_code.co_freevars == names:
                return extended_code.replace(co_qualname=code.co_qualname)
        raise UnsupportedEditError(
            f"{code.co_name} cannot be recompiled with its closure variables {names}"
        )

    def _compile_inner_function(self, wrapper_module: ast.Module, name: str) -> CodeType | None:
        tree = ast.fix_missing_locations(wrapper_module)
        code = compile(tree, self.edit.file, "exec", self.compiler_flags, dont_inherit=True)
        (function,) = (const for const in code.co_consts if isinstance(const, CodeType))
        return next((c for c in function.co_consts if getattr(c, "co_name", "") == name), None)

    def find_updated_code(self, code: CodeType) -> CodeType | None:
        """Return the code object of the new source that corresponds to `code`.

        If there is none, return `code` itself, or `None` for an edited lambda that cannot be
        matched.
        """
        old_codes, new_codes = (
            codes.get(code.co_qualname, [])
            for codes in (self._old_code_by_name, self._new_code_by_name)
        )
        if code in new_codes:
            # The code objects are equal, but the new one has the current file name.
            return new_codes[new_codes.index(code)]
        if len(new_codes) == 1 and len(old_codes) <= 1:
            return new_codes[0]
        locations = [_get_code_location(candidate) for candidate in old_codes]
        if _get_code_location(code) not in locations:
            return code
        index = locations.index(_get_code_location(code))
        if (new_code := self._find_replacement_lambda(code, new_codes)) is not None:
            return new_code
        # Unchanged functions match by fingerprint, wherever they moved; the rest match by order.
        old_fingerprints = [*map(_get_code_fingerprint, old_codes)]
        new_fingerprints = [*map(_get_code_fingerprint, new_codes)]
        fingerprint = old_fingerprints[index]
        if old_fingerprints.count(fingerprint) == new_fingerprints.count(fingerprint):
            matches = [c for c in new_codes if _get_code_fingerprint(c) == fingerprint]
            return matches[old_fingerprints[:index].count(fingerprint)]
        if len(old_codes) == len(new_codes):
            unchanged = [
                f
                for f in old_fingerprints
                if old_fingerprints.count(f) == new_fingerprints.count(f)
            ]
            remaining = [c for c in new_codes if _get_code_fingerprint(c) not in unchanged]
            return remaining[sum(f not in unchanged for f in old_fingerprints[:index])]
        matcher = SequenceMatcher(None, old_fingerprints, new_fingerprints, False)
        for _, start, end, new_start, new_end in matcher.get_opcodes():
            if start <= index < end and end - start == new_end - new_start:
                return new_codes[new_start + index - start]
        return None if code.co_name == "<lambda>" else code

    def _find_replacement_lambda(
        self, code: CodeType, new_codes: list[CodeType]
    ) -> CodeType | None:
        """Return the one of `new_codes` that has the position of `code` in the same statement."""
        old_node = _find_lambda(code, self._new_lambdas) if code.co_name == "<lambda>" else None
        if (new_node := old_node and self._new_lambdas[old_node]) is None:
            return None
        nodes = [node for node in ast.walk(new_node) if isinstance(node, ast.Lambda)]
        return next((c for c in new_codes if _find_lambda(c, nodes) is new_node), None)


get_source_diff = lru_cache(maxsize=64)(SourceDiff)


def list_bound_names(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.ClassDef | FunctionNode):
        return [node.name]
    if isinstance(node, ast.TypeAlias):
        return [node.name.id]
    if isinstance(node, ast.Import | ast.ImportFrom):
        return [(alias.asname or alias.name).partition(".")[0] for alias in node.names]
    targets = getattr(node, "targets", [node.target] if isinstance(node, ast.AnnAssign) else [])
    return [
        name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name)
    ]


def _index_code_by_qualname(tree: ast.Module, edit: SourceEdit) -> dict[str, list[CodeType]]:
    code_by_name = defaultdict(list)
    pending = [compile(tree, edit.file, "exec", dont_inherit=True)]
    while pending:
        code = pending.pop()
        code_by_name[code.co_qualname].append(code)
        pending += [const for const in reversed(code.co_consts) if isinstance(const, CodeType)]
    return code_by_name


def _get_code_location(code: CodeType) -> object:
    """Return a key that distinguishes functions with the same qualified name.

    Instruction positions are used only for lambdas, since pytest may rewrite other functions.
    """
    return code.co_firstlineno, code.co_name == "<lambda>" and list(code.co_positions())


def _get_code_fingerprint(code: CodeType) -> object:
    """Return a key that is equal for the same code at different lines."""
    constants = [c.co_code if isinstance(c, CodeType) else repr(c) for c in code.co_consts]
    return code.co_code, code.co_names, *constants


def iter_definitions(
    node: ast.AST, prefix: str = ""
) -> Iterator[tuple[str, ast.ClassDef | FunctionNode]]:
    """Yield each class and function under `node`, with its qualified name."""
    for child in ast.iter_child_nodes(node):
        child_prefix = prefix
        if isinstance(child, ast.ClassDef | FunctionNode):
            yield prefix + child.name, child
            child_prefix += child.name + ("." if isinstance(child, ast.ClassDef) else ".<locals>.")
        yield from iter_definitions(child, child_prefix)


def _index_functions(tree: ast.Module) -> dict[str, FunctionNode]:
    return {name: node for name, node in iter_definitions(tree) if isinstance(node, FunctionNode)}


def _group_lambdas(tree: ast.Module) -> dict[tuple[str, str], list[ast.Lambda]]:
    """Group the lambdas of `tree` by their scope and by their statement, apart from its bodies."""
    scope_names: dict[ast.AST, str] = {node: name for name, node in iter_definitions(tree)}
    groups = defaultdict(list)

    def visit_children(node: ast.AST, scope_name: str, statement: ast.stmt | None) -> None:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.Lambda) and statement:
                groups[scope_name, _dump_statement(statement)].append(child)
            child_statement = child if isinstance(child, ast.stmt) else statement
            visit_children(child, scope_names.get(child, scope_name), child_statement)

    visit_children(tree, "", None)
    return groups


def _find_lambda(code: CodeType, nodes: Iterable[ast.Lambda]) -> ast.Lambda | None:
    """Return the innermost of `nodes` whose body contains the instructions of `code`."""
    spans = [
        ((line, column), (end_line, end_column))
        for line, end_line, column, end_column in code.co_positions()
        if line and end_line and column is not None and end_column
    ]
    enclosing_nodes = [
        node
        for node in nodes
        if node.lineno == code.co_firstlineno
        and all(
            (node.body.lineno, node.body.col_offset) <= start
            and end <= (node.body.end_lineno or 0, node.body.end_col_offset or 0)
            for start, end in spans
        )
    ]
    return max(enclosing_nodes, key=lambda node: node.col_offset, default=None) if spans else None


def _dump_nodes(nodes: Sequence[ast.AST | None]) -> tuple[str, ...]:
    return tuple(ast.dump(node) if node else "" for node in nodes)


def _dump_defaults(node: FunctionNode | ast.Lambda) -> tuple[str, ...]:
    return _dump_nodes([*node.args.defaults, *filter(None, node.args.kw_defaults)])


def _dump_lambda_defaults(tree: ast.Module) -> set[tuple[str, ...]]:
    return {_dump_defaults(node) for node in ast.walk(tree) if isinstance(node, ast.Lambda)} - {()}


def _dump_header(node: ast.ClassDef | FunctionNode) -> tuple[str, ...]:
    bases = (
        [*node.bases, *node.keywords, *node.type_params] if isinstance(node, ast.ClassDef) else []
    )
    return _dump_nodes([*node.decorator_list, None, *bases])


def _is_no_op(node: ast.stmt) -> bool:
    is_constant = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_constant or isinstance(node, ast.Pass)


def find_referenced_names(node: ast.AST) -> set[str]:
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}


def _binds_only_names(node: ast.stmt) -> bool:
    """Return whether `node` is a type alias, or assigns only to names, not items or attributes."""
    targets = getattr(node, "targets", [node.target] if isinstance(node, ast.AnnAssign) else [])
    target_nodes = (part for target in targets for part in ast.walk(target))
    is_plain = not any(isinstance(part, ast.Subscript | ast.Attribute) for part in target_nodes)
    return isinstance(node, ast.TypeAlias) or (bool(targets) and is_plain)


def _dump_enum_members(node: ast.ClassDef) -> list[str]:
    return _dump_statements(
        [statement for statement in node.body if not isinstance(statement, FunctionNode)]
    )


def _dump_statement(statement: ast.stmt) -> str:
    return ast.dump(_strip_function_bodies(statement))


def _strip_function_bodies(statement: ast.stmt) -> ast.stmt:
    """Return a copy of `statement` without the bodies and signatures of its functions."""
    statement = copy.deepcopy(statement)
    for node in list(ast.walk(statement)):
        if isinstance(node, FunctionNode | ast.Lambda):
            vars(node).update(body=[], args=None, returns=None)
    return statement


def _dump_statements(statements: list[ast.stmt]) -> list[str]:
    return [_dump_statement(node) for node in statements if not _is_no_op(node)]
