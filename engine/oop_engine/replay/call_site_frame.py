"""Finds the frame of a recorded call site. Recording keeps no frame alive."""

import ast
import linecache
import sys
from contextlib import suppress
from traceback import walk_stack
from types import FrameType

from oop_engine.capture.stack_frames import SavedFrame
from oop_engine.introspection import Location
from oop_engine.replay.frame_builder import build_traceback_entry


def find_call_site_frame(location: Location) -> FrameType:
    """Return the innermost running frame of the function at `location`.

    If that function has returned, return a substitute with its module's globals and no locals.
    """
    file_frames = [
        frame
        for frame, _ in walk_stack(sys._getframe())
        if frame.f_code.co_filename == location.file
    ]
    for frame in file_frames:
        lines = (line for _, _, line in frame.f_code.co_lines())
        if frame.f_code.co_name == location.function and location.line in lines:
            return frame
    namespace = file_frames[0].f_globals if file_frames else _find_module_globals(location.file)
    function = None
    with suppress(SyntaxError, ValueError):  # The file may have been edited.
        function = find_function_node("".join(linecache.getlines(location.file)), location)
    saved_frame = SavedFrame(location, first_line=function.lineno if function else 0)
    return build_traceback_entry(saved_frame, {}, namespace).tb_frame


def find_function_node(source: str, location: Location) -> ast.FunctionDef | None:
    """Return the definition in `source` of the function at `location`."""
    for node in ast.walk(ast.parse(source)):
        if (
            isinstance(node, ast.FunctionDef)
            and node.name == location.function
            and node.lineno <= location.line <= (node.end_lineno or 0)
        ):
            return node
    return None


def _find_module_globals(file: str) -> dict[str, object]:
    for module in list(sys.modules.values()):
        with suppress(AttributeError):  # Not `vars`, which would load a lazy module.
            namespace: dict[str, object] = object.__getattribute__(module, "__dict__")
            if namespace.get("__file__") == file:
                return namespace
    return {}
