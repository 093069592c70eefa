"""Compiles again, from its source, a function that another version of Python saved.

Foreign bytecode can crash the interpreter, so it is never unmarshalled, let alone run.
"""

import ast
import dis
import io
import linecache
import marshal
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

from oop_engine.redaction import MASK
from oop_engine.replay.checkout import list_candidate_paths

type _Position = tuple[int, int]

_HEADER_BYTES = 21
"""A marshalled code object starts with a type code and five 32-bit counts."""
_FREE_VARIABLE = 0x80
_COMPREHENSION_SCOPE = re.compile(r"<(?:list|set|dict)comp>\.(?:<locals>\.)?")
_MASKED_INTERPOLATION = re.compile(rf"""\b(?:[ft]r?|r[ft])["'].*{MASK}""", re.IGNORECASE)
"""Masking an f-string may remove expressions, so the source would compile to other code."""
_STATEMENT_START = re.compile(r"(?!else|elif|except|finally)[\w@]")


class ForeignCode(NamedTuple):
    """The metadata of a code object from another Python version, without its instructions."""

    file: str
    qualname: str
    first_line: int
    end_position: _Position
    free_variables: tuple[str, ...]
    names: frozenset[str]
    """The identifiers that it and its nested functions use."""
    literals: frozenset[object]


def parse_foreign_code(marshalled: bytes, constants: Sequence[object]) -> ForeignCode:
    """Read a code object in marshal format 2, whose layout is the same from Python 3.11 to 3.15.

    A nested function among `constants` is a `ForeignCode` already.
    """
    stream = io.BytesIO(marshalled[_HEADER_BYTES:])
    fields = [marshal.load(stream, allow_code=False) for _ in range(8)]
    _, _, names, variables, variable_kinds, file, _, qualname = fields
    first_line = int.from_bytes(stream.read(4), "little")
    line_table = marshal.load(stream, allow_code=False)
    positions = _get_span.__code__.replace(co_firstlineno=first_line, co_linetable=line_table)
    nested = [constant for constant in constants if type(constant) is ForeignCode]
    return ForeignCode(
        file,
        _COMPREHENSION_SCOPE.sub("", qualname),
        first_line,
        _get_span(positions)[1],
        tuple(v for v, k in zip(variables, variable_kinds, strict=True) if k & _FREE_VARIABLE),
        _select_identifiers([*names, *variables]).union(*(code.names for code in nested)),
        frozenset(_iter_literals(constants)),
    )


class CodeRebuilder:
    """Compiles a `ForeignCode` for this Python, from the saved `sources` or a local file."""

    def __init__(self, sources: Mapping[str, str]) -> None:
        self._sources = sources

    def compile_saved(self, foreign: ForeignCode) -> CodeType | None:
        """Return the code that the artifact's own source gives for `foreign`, if it has that."""
        source = self._sources.get(foreign.file, "")
        lines = source.split("\n")[foreign.first_line - 1 : foreign.end_position[0]]
        if any(map(_MASKED_INTERPOLATION.search, lines)):
            return None
        candidates = _list_candidates(source, foreign.file, foreign)
        on_line = [code for code in candidates if code.co_firstlineno == foreign.first_line]
        return _select_by_position(on_line, foreign) or _select_equivalent(candidates, foreign)

    def compile_local(self, foreign: ForeignCode) -> CodeType | None:
        """Return the code from this checkout or environment, if its names and literals match."""
        parts = foreign.file.replace("\\", "/").split("/")
        suffixes = [os.path.join(*parts[start:]) for start in range(1, len(parts))]
        installed = (os.path.join(entry, suffix) for suffix in suffixes for entry in sys.path)
        for path in filter(os.path.isfile, (*list_candidate_paths(foreign.file), *installed)):
            candidates = _list_candidates("".join(linecache.getlines(path)), path, foreign)
            if code := _select_equivalent(candidates, foreign):
                return code
        return None


def _list_candidates(source: str, file: str, foreign: ForeignCode) -> list[CodeType]:
    return [
        code
        for code in _compile_functions(source, file)
        if (code.co_qualname, code.co_freevars) == (foreign.qualname, foreign.free_variables)
    ]


@lru_cache(maxsize=32)
def _compile_functions(source: str, file: str) -> list[CodeType]:
    """Return the code objects of `source`, skipping top-level statements with a syntax error."""
    lines = source.split("\n")
    while True:
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse("\n".join(lines), file)
                return list(_iter_code(compile(tree, file, "exec", dont_inherit=True)))
        except SyntaxError as error:
            starts = [index for index, line in enumerate(lines) if _STATEMENT_START.match(line)]
            start = max((index for index in starts if index < (error.lineno or 0)), default=None)
            if start is None:
                return []
            end = min((index for index in starts if index > start), default=len(lines))
            lines[start:end] = [""] * (end - start)


def _iter_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_code(constant)


def _get_span(code: CodeType) -> tuple[_Position, _Position]:
    """Return the first and last (line, column) of the instructions of `code`."""
    positions = [
        position
        for line, end_line, column, end_column in code.co_positions()
        if line and end_line and column is not None and end_column
        for position in ((line, column), (end_line, end_column))
    ]
    return min(positions, default=(0, 0)), max(positions, default=(0, 0))


def _select_by_position(candidates: list[CodeType], foreign: ForeignCode) -> CodeType | None:
    """Return the only candidate, or the one that ends where `foreign` does.

    This distinguishes the lambdas of one line. It fails after a masked secret, which shifts
    columns.
    """
    if len(candidates) > 1:
        candidates = [code for code in candidates if _get_span(code)[1] == foreign.end_position]
    return candidates[0] if len(candidates) == 1 else None


def _select_equivalent(candidates: list[CodeType], foreign: ForeignCode) -> CodeType | None:
    return _select_by_position([c for c in candidates if _is_equivalent(c, foreign)], foreign)


def _is_equivalent(code: CodeType, foreign: ForeignCode) -> bool:
    functions = [nested for nested in _iter_code(code) if nested.co_name != "__annotate__"]
    names = [
        name
        for function in functions
        for group in (function.co_names, function.co_varnames, function.co_cellvars)
        for name in (*group, *function.co_freevars)
    ]
    # Python 3.14 keeps small integers in the instructions, and 3.13 dedents docstrings.
    operands = [step.argval for function in functions for step in dis.get_instructions(function)]
    constants = [constant for function in functions for constant in function.co_consts]
    literals = set(_iter_literals([*operands, *constants]))
    return _select_identifiers(names) == foreign.names and foreign.literals <= literals


def _select_identifiers(names: Sequence[str]) -> frozenset[str]:
    """Return `names` without compiler-generated ones, which differ between Python versions."""
    return frozenset(name for name in names if name.isidentifier() and not name.startswith("__"))


def _iter_literals(constants: Iterable[object]) -> Iterator[object]:
    for constant in constants:
        if type(constant) is ForeignCode:
            yield from constant.literals
        elif type(constant) is tuple or type(constant) is frozenset:
            yield from _iter_literals(constant)
        elif type(constant) is str and MASK not in constant and "\n" not in constant:
            yield constant.strip()
        elif type(constant) in (int, float, bytes):
            yield constant
