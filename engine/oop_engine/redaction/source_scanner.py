"""Finds the secrets in the literals and comments of Python source, or of text that quotes some."""

import ast
import re
import warnings
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate

from oop_engine.redaction.secret_names import SecretNameMatcher
from oop_engine.redaction.text_scanner import (
    LITERAL_PATTERN,
    NON_SECRET_VALUES,
    Span,
    find_spans_by_format,
    find_spans_by_name,
)

_STRING_OR_COMMENT_PATTERN = re.compile(r""""(?:\\.|[^"\\\n])*+"|'(?:\\.|[^'\\\n])*+'|#.*""")
_TEMPLATE_TEXT_PATTERN = re.compile(r"""(?:[^\s"'{}\\]|\\[^\nN]){4,}+""")
_ACCESSOR_NAME_PATTERN = re.compile(r"get|getenv|set|setdefault|setenv|option|config")


@lru_cache(maxsize=128)  # Every failure in a file scans the same source.
def find_source_secrets(text: str, matcher: SecretNameMatcher) -> list[Span]:
    spans = find_spans_by_format(text)
    if matcher.has_candidate_name(text):
        spans += find_spans_by_name(text, matcher, (0, len(text)), is_code=True)
        for literal_match in _STRING_OR_COMMENT_PATTERN.finditer(text):
            spans += find_spans_by_name(text, matcher, literal_match.span())
        spans += _find_spans_by_binding(text, matcher)
    return spans


def parse_source(text: str) -> ast.Module:
    """Return the syntax tree of `text`, which is empty if `text` is not valid Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except SyntaxError, ValueError, RecursionError, MemoryError:
        return ast.Module()


def _find_spans_by_binding(text: str, matcher: SecretNameMatcher) -> Iterator[Span]:
    """Yield the spans of literals that the Python source `text` binds to secret names."""
    lines = text.split("\n")
    line_offsets = [0, *accumulate(len(line) + 1 for line in lines)]

    def get_text_offset(line: int | None, column: int | None) -> int:
        assert line is not None
        line_prefix = lines[line - 1].encode()[:column].decode(errors="replace")
        return line_offsets[line - 1] + len(line_prefix)

    def get_span(node: ast.expr) -> Span:
        start = get_text_offset(node.lineno, node.col_offset)
        return start, get_text_offset(node.end_lineno, node.end_col_offset)

    for node in ast.walk(parse_source(text)):
        for value in _find_secret_expressions(node, matcher):
            for literal in _iter_literals(value):
                if isinstance(literal, ast.JoinedStr | ast.TemplateStr):
                    parts = (part for part in literal.values if isinstance(part, ast.Constant))
                    spans = [get_span(part) for part in parts]
                    # A part of implicitly concatenated literals includes the quotes between them.
                    yield from (
                        word.span()
                        for span in spans
                        for word in _TEMPLATE_TEXT_PATTERN.finditer(text, *span)
                    )
                    continue
                for literal_match in LITERAL_PATTERN.finditer(text, *get_span(literal)):
                    if literal_match["quoted"] not in NON_SECRET_VALUES:
                        yield literal_match.span("quoted")


def _find_secret_expressions(node: ast.AST, matcher: SecretNameMatcher) -> Iterator[ast.expr]:
    for target, value in _list_bindings(node):
        yield from _unpack_binding(target, value, matcher)
    match node:
        case ast.Dict(keys, values):
            items = zip(keys, values, strict=True)
            yield from (value for key, value in items if _is_secret_name_node(key, matcher, True))
        case ast.Call(_, [ast.Constant() as name, *_]) if _is_secret_name_node(name, matcher):
            yield from _get_default_arguments(node)


def _list_bindings(node: ast.AST) -> list[tuple[ast.expr, ast.expr]]:
    """Return the (target, value) pairs that `node` binds."""
    match node:
        case ast.Assign(targets, value):
            return [(target, value) for target in targets]
        case (
            ast.AnnAssign(target, _, ast.expr() as value)
            | ast.AugAssign(target, _, value)
            | ast.NamedExpr(target, value)
        ):
            return [(target, value)]
        case ast.keyword(str(name), value):
            return [(ast.Name(name), value)]
        case ast.arguments():
            positional = [*node.posonlyargs, *node.args]
            pairs = [
                *zip(reversed(positional), reversed(node.defaults), strict=False),
                *zip(node.kwonlyargs, node.kw_defaults, strict=True),
            ]
            return [(ast.Name(parameter.arg), default) for parameter, default in pairs if default]
        case ast.For(ast.Tuple() as target, ast.List(rows) | ast.Tuple(rows)):
            return [(target, row) for row in rows]
        case ast.Call(
            ast.Attribute(_, "parametrize"), [ast.Constant(str(names)), ast.List(rows), *_]
        ):
            targets = [ast.Name(name.strip()) for name in names.split(",")]
            return [(ast.Tuple(targets) if targets[1:] else targets[0], row) for row in rows]
    return []


def _unpack_binding(
    target: ast.expr, value: ast.expr, matcher: SecretNameMatcher
) -> Iterator[ast.expr]:
    """Yield the parts of `value` that `target` binds to secret names."""
    match target, value:
        case ast.Tuple(targets) | ast.List(targets), ast.Tuple(values) | ast.List(values):
            pairs = [*zip(targets, values, strict=False)]
            if len(targets) != len(values):  # The targets after a starred one align with the end.
                pairs += zip(reversed(targets), reversed(values), strict=False)
            for item_target, item in pairs:
                yield from _unpack_binding(item_target, item, matcher)
        case _ if _is_secret_name_node(target, matcher):
            yield value


def _is_secret_name_node(
    name: ast.expr | None, matcher: SecretNameMatcher, should_require_literal: bool = False
) -> bool:
    match name:
        case ast.Constant(str(text)):
            return " " not in text and matcher.is_secret_name(text)
        case ast.Name(text) | ast.Attribute(_, text):
            return not should_require_literal and matcher.is_secret_name(text)
        case ast.Subscript(ast.Attribute(_, "environ"), ast.Constant(str(text))):
            return matcher.is_secret_variable(text)
        case ast.Subscript(_, key):
            return _is_secret_name_node(key, matcher, should_require_literal=True)
    return False


def _get_callee_name(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", getattr(call.func, "id", "")))


def _get_default_arguments(call: ast.Call) -> list[ast.expr]:
    """Return the `value` of a `call` such as `getenv(name, value)`, and any `default=` argument."""
    is_accessor = _ACCESSOR_NAME_PATTERN.fullmatch(_get_callee_name(call))
    keyword_defaults = [keyword.value for keyword in call.keywords if keyword.arg == "default"]
    return (call.args[1:2] if is_accessor else []) + keyword_defaults


def _iter_literals(value: ast.expr) -> Iterator[ast.expr]:
    """Yield the literals that can be all or part of `value`, excluding lookup keys."""
    children: list[ast.expr] = []
    match value:
        case ast.Constant(str() | bytes()) | ast.JoinedStr() | ast.TemplateStr():
            yield value
        case ast.List(children) | ast.Tuple(children) | ast.Set(children) | ast.Dict(_, children):
            pass
        case ast.BoolOp(_, children):
            pass
        case ast.IfExp(_, left, right) | ast.BinOp(left, ast.Add() | ast.Mod(), right):
            children = [left, right]
        case ast.Call(ast.Attribute(ast.Constant() as text, "encode" | "strip")):
            children = [text]
        case ast.Call() if re.search("Secret|Auth|Credential", _get_callee_name(value)):
            children = value.args
        case ast.Call():
            children = _get_default_arguments(value)
    for child in children:
        yield from _iter_literals(child)
