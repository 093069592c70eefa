"""Finds the values that a function would have bound to secret names, had it not failed first."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache

from oop_engine.redaction.field_layout import select_candidates
from oop_engine.redaction.secret_masker import SecretMasker
from oop_engine.redaction.source_scanner import parse_source
from oop_engine.values.saved_value import SavedValue, restore_value

_TEXT_METHODS = ("split", "rsplit", "partition", "rpartition", "strip", "rstrip", "lstrip")


def find_unbound_secrets(
    source: str, first_line: int, variables: Mapping[str, SavedValue], masker: SecretMasker
) -> Iterator[str]:
    """Yield each text that the function at `first_line` of `source` may assign to a secret name.

    Only assignments to names that are missing from `variables`, its frame's locals, are evaluated.
    """

    def is_unbound_secret(target: ast.expr) -> bool:
        name = target.id if isinstance(target, ast.Name) else ""
        return name not in variables and masker.is_secret_name(name)

    if not masker.has_candidate_name(source):
        return
    for assignment in _iter_assignments(source, first_line):
        candidates: list[object] = []
        with suppress(Exception):  # The expression may be the one that failed, or be unsupported.
            match assignment.targets[0]:
                case ast.Tuple(targets) | ast.List(targets):
                    for index in (i for i, item in enumerate(targets) if is_unbound_secret(item)):
                        items = _evaluate_expression(assignment.value, variables)
                        if isinstance(items, list | tuple):
                            candidates += select_candidates(items, index, len(targets))
                case target if is_unbound_secret(target):
                    candidates.append(_evaluate_expression(assignment.value, variables))
        yield from filter(None, (text.strip() for text in candidates if isinstance(text, str)))


def _iter_assignments(source: str, first_line: int) -> Iterator[ast.Assign]:
    function = _index_functions(source).get(first_line)
    nodes = ast.walk(function) if function else ()
    return (node for node in nodes if isinstance(node, ast.Assign))


@lru_cache(maxsize=16)
def _index_functions(source: str) -> dict[int, ast.AST]:
    """Return the functions of `source` by their first line, which may be a decorator's."""
    return {
        min(part.lineno for part in (node, *node.decorator_list)): node
        for node in ast.walk(parse_source(source))
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    }


def _evaluate_expression(node: ast.expr, variables: Mapping[str, SavedValue]) -> object:
    """Evaluate a variable, an item or a method of `str`. Return `None` for any other `node`."""
    match node:
        case ast.Name(name):
            return restore_value(variables[name])
        case ast.Subscript(container_node, key_node):
            container = _evaluate_expression(container_node, variables)
            if isinstance(container, Sequence | dict):
                return container[ast.literal_eval(key_node)]
        case ast.Call(ast.Attribute(text_node, method), arguments, []) if method in _TEXT_METHODS:
            text = _evaluate_expression(text_node, variables)
            return getattr(str, method)(text, *map(ast.literal_eval, arguments))
    return None
