"""Writes functions and values as source code that a user can paste."""

import ast
import inspect
import linecache
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from types import CodeType

from oop_engine import scope
from oop_engine.redaction.redactor import Redactor, save_redacted_value
from oop_engine.values.saved_value import restore_value
from pytest_oop.testgen.expression_writer import ExpressionWriter, UnrepresentableValueError


class ReproSnippet:
    """Formats expressions, and collects the imports and definitions that they need."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._expression_writer = ExpressionWriter(reserved_names=["run"])
        self._expression_writer.format_expression(reduce)
        self._definitions: list[str] = []

    def build_preamble(self) -> list[str]:
        definition_lines = [
            line for text in self._expression_writer.definitions for line in text.split("\n")
        ]
        return [*sorted(self._expression_writer.imports), *definition_lines, *self._definitions]

    def format_function(self, function: Callable[..., object], fallback_name: str) -> str:
        """Return the name of `function`, or define `fallback_name` if it has no usable name."""
        name = getattr(function, "__qualname__", "").rpartition("<locals>.")[2]
        is_usable = name not in ("reduce", "run") and not inspect.ismethod(function)
        if is_usable and all(component.isidentifier() for component in name.split(".")):
            self._add_import(function)
            return name
        is_lambda = inspect.isfunction(function) and function.__code__.co_name == "<lambda>"
        source = _find_lambda_source(function.__code__) if is_lambda else None
        for alias in function.__code__.co_names if source else ():
            if inspect.ismodule(module := function.__globals__.get(alias)):
                alias_clause = "" if alias == module.__name__ else f" as {alias}"
                self._expression_writer.imports.add(f"import {module.__name__}{alias_clause}")
        self._definitions.append(
            f"{fallback_name} = {self._redactor.redact_source(source)}"
            if source
            else f"# {fallback_name}: your function"
        )
        return fallback_name

    def format_value(self, value: object) -> str:
        redacted_value = save_redacted_value(self._redactor, value)
        if redacted_value.data is not None:
            with suppress(UnrepresentableValueError):
                expression = self._expression_writer.format_expression(
                    restore_value(redacted_value) if redacted_value.is_redacted else value
                )
                return self._redactor.masker.mask_text(expression)
        return redacted_value.text

    def _add_import(self, function: object) -> None:
        module = sys.modules.get(getattr(function, "__module__", None) or "builtins")
        is_test_module = scope.get_settings().host.should_pickle_by_value
        # A test module's function is already in scope where the snippet is pasted.
        if not (module and is_test_module(module)):
            with suppress(UnrepresentableValueError):
                self._expression_writer.format_expression(function)


def _find_lambda_source(code: CodeType) -> str | None:
    """Return the source of the innermost lambda that starts on `code`'s line and spans it."""
    try:
        module = ast.parse("".join(linecache.getlines(code.co_filename)))
    except SyntaxError, ValueError:
        return None
    spans = [
        ((line, column), (end_line, end_column))
        for line, end_line, column, end_column in code.co_positions()
        if end_column
    ]
    candidates = [
        node
        for node in ast.walk(module)
        if isinstance(node, ast.Lambda)
        and node.lineno == code.co_firstlineno
        and all(
            (node.lineno, node.col_offset) <= start
            and end <= (node.end_lineno, node.end_col_offset)
            for start, end in spans
        )
    ]
    return ast.unparse(candidates[-1]) if candidates and (spans or len(candidates) == 1) else None
