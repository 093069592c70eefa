"""Rebuilds frames, exceptions and operators from a snapshot, and replays the failing call."""

import ast
import builtins
import linecache
import os
import re
import sys
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from types import CodeType, FunctionType, TracebackType
from typing import Any

from oop_engine.capture import stack_frames
from oop_engine.capture.operators import Operator
from oop_engine.capture.snapshot import SavedException, SavedOperator, Snapshot
from oop_engine.capture.stack_frames import SavedFrame, SavedStack, iter_traceback_entries
from oop_engine.errors import OopError
from oop_engine.exception_state import set_attributes
from oop_engine.introspection import is_code_value
from oop_engine.redaction import MASK
from oop_engine.replay.checkout import list_candidate_paths
from oop_engine.values.placeholders import Placeholder
from oop_engine.values.saved_value import restore_value, source_path_resolver


def rebuild_error(snapshot: Snapshot) -> BaseException:
    """Return the exception of `snapshot`, with its causes and copies of the worker's frames."""
    with use_saved_sources(snapshot.sources):
        errors = [_restore_exception(saved_error) for saved_error in snapshot.errors]
        for index, (error, saved_error) in enumerate(zip(errors, snapshot.errors, strict=True)):
            error.with_traceback(_rebuild_traceback(saved_error.stack if index else snapshot.stack))
            if index:
                set_attributes(errors[index - 1], {"__context__": error})
                if saved_error.is_explicit_cause:
                    set_attributes(errors[index - 1], {"__cause__": error})
    return errors[0]


def _restore_exception(saved_error: SavedException) -> BaseException:
    """Unpickle `saved_error`, or else build a substitute with its type name, message and notes."""
    error = restore_value(saved_error.value)
    if isinstance(error, BaseException):
        return error
    builtin_base = getattr(builtins, saved_error.builtin_base_name, Exception)
    base: Any = error if isinstance(error, type) else builtin_base
    is_exception_type = isinstance(base, type) and issubclass(base, BaseException)
    if not is_exception_type or issubclass(base, BaseExceptionGroup):
        base = Exception
    module, _, name = saved_error.type_name.rpartition(".")
    attributes = {"__module__": module or "builtins", "__str__": lambda self: saved_error.message}
    if saved_error.error_class:
        attributes["getCondition"] = lambda self: saved_error.error_class
    substitute: BaseException = base.__new__(type(name, (base,), attributes))
    substitute.args = (saved_error.message,)
    for note in saved_error.notes:
        substitute.add_note(note)
    return substitute


def _rebuild_traceback(stack: SavedStack) -> TracebackType | None:
    return stack_frames.link_traceback_entries([_rebuild_traceback_entry(frame) for frame in stack])


def _rebuild_traceback_entry(frame: SavedFrame) -> TracebackType:
    file = source_path_resolver.get()(frame.location.file)
    # Add the local module's functions and classes, but not its data: the worker's could differ.
    module = vars(sys.modules[frame.module]) if frame.module in sys.modules else {}
    namespace = {name: value for name, value in module.items() if is_code_value(value)}
    namespace |= {name: restore_value(value) for name, value in frame.globals.items()}
    namespace |= {"__name__": frame.module, "__file__": file}
    variables = {name: restore_value(value) for name, value in frame.locals.items()}
    relocated_frame = frame._replace(location=frame.location._replace(file=file))
    return build_traceback_entry(relocated_frame, variables, namespace)


@contextmanager
def use_saved_sources(sources: Mapping[str, str]) -> Iterator[None]:
    """Make code that is unpickled in this context refer to `sources`, the worker's source text."""
    files = {file: resolve_source_file(file, text) for file, text in sources.items() if text}
    token = source_path_resolver.set(lambda file: files.get(file, file))
    try:
        yield
    finally:
        source_path_resolver.reset(token)


def resolve_source_file(file: str, text: str) -> str:
    """Return a file name under which `linecache` has `text`, the saved source of `file`.

    That is `file` or its counterpart in this checkout if the text matches, or else the name of an
    in-memory copy.
    """
    for candidate in list_candidate_paths(file):
        if candidate in linecache.cache or os.path.isfile(candidate):
            linecache.checkcache(candidate)
            if is_same_source(text, "".join(linecache.getlines(candidate))):
                return candidate
    digest = zlib.crc32(text.encode(errors="replace"))
    basename = list_candidate_paths(file)[-1].rpartition(os.sep)[2]
    name = os.path.abspath(os.path.join(f"<saved {digest:08x}>", basename))
    # `checkcache` never evicts an entry whose modification time is `None`.
    linecache.cache[name] = (len(text), None, [f"{line}\n" for line in text.split("\n")], name)
    return name


def is_same_source(saved_source: str, current_source: str) -> bool:
    """Return whether the sources are equal, where each mask in `saved_source` matches any text."""
    if MASK not in saved_source:
        return saved_source == current_source
    lines = saved_source.split("\n"), current_source.split("\n")
    return len(lines[0]) == len(lines[1]) and all(
        saved_line == current_line
        or fnmatchcase(current_line, re.sub(r"[*?[]", r"[\g<0>]", saved_line).replace(MASK, "*"))
        for saved_line, current_line in zip(*lines, strict=True)
    )


def rebuild_operator(saved: SavedOperator) -> Operator:
    function, parameter = restore_value(saved.function), restore_value(saved.parameter)
    for component in (function, parameter):
        if isinstance(component, Placeholder):
            raise OopError(f"{saved.name} cannot be run again: {component!r}")
    return Operator(
        saved.kind, saved.name, function, saved.id, saved.call_site, parameter, saved.is_builtin
    )


def build_traceback_entry(
    frame: SavedFrame, variables: Mapping[str, object], namespace: dict[str, object]
) -> TracebackType:
    """Return a traceback entry with a real frame that matches `frame`, for use by any debugger.

    A stub with the same name, parameters and lines raises with `namespace` as its globals, and
    `variables` then become the locals of its frame.
    """
    stub = _compile_stub(frame)
    arguments = [None] * stub.co_argcount
    keywords = dict.fromkeys(stub.co_varnames[len(arguments) :][: stub.co_kwonlyargcount])
    try:
        FunctionType(stub, namespace)(*arguments, **keywords)
    except TypeError as error:
        *_, entry = iter_traceback_entries(error.__traceback__)
    entry.tb_frame.f_locals.update(variables)
    return entry


def _compile_stub(frame: SavedFrame) -> CodeType:
    # Built as an AST, since names such as `.0` and `<lambda>` cannot be parsed.
    signature = ast.arguments([], [], None, [], [], None, [])
    body: list[ast.stmt] = []
    for parameter in frame.parameters:
        argument = ast.arg(parameter.lstrip("*"))
        if parameter.startswith("**"):
            signature.kwarg = argument
        elif parameter.startswith("*"):
            signature.vararg = argument
        elif signature.vararg:
            signature.kwonlyargs.append(argument)
            signature.kw_defaults.append(None)
        else:
            signature.args.append(argument)
        body.append(ast.Delete([ast.Name(argument.arg, ast.Del())]))
    body.append(ast.Raise(ast.Constant(None)))  # A TypeError that needs no name in `namespace`.

    module = ast.parse("def stub(): pass")
    function = module.body[0]
    assert isinstance(function, ast.FunctionDef)
    function.args, function.body = signature, body
    file, line, name = frame.location
    for node in ast.walk(function):  # No columns, so that no traceback draws carets.
        vars(node).update(lineno=line, end_lineno=line, col_offset=-1, end_col_offset=-1)
    function.lineno = min(frame.first_line or line, line)
    (code,) = (c for c in compile(module, file, "exec").co_consts if isinstance(c, CodeType))
    return code.replace(co_name=name, co_qualname=name)
