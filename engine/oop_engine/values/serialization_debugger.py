"""Names the path from a function to the object in it that cannot be pickled."""

import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType

from oop_engine.errors import OopError
from oop_engine.introspection import collect_code_names, get_signature, is_user_module

_MAX_VISITED_OBJECTS = 200_000


def explain_pickling_error(
    root: object,
    root_name: str,
    functions: Iterable[tuple[str, tuple[object, ...]]],
    unpicklable_object: object,
    error: Exception,
) -> str:
    """Return the message of `Unpicklable`, for the arguments of `serialize_object`."""
    operators = [(name, [("", part) for part in parts]) for name, parts in functions]
    is_operator = bool(operators)
    for name, start_nodes in operators or [(root_name, [(root_name, root)])]:
        path = _find_reference_path(start_nodes, lambda obj: obj is unpicklable_object)
        if path is None:
            continue
        test_case_path = _find_reference_path(start_nodes, _is_test_case)
        # A private attribute of a `TestCase` refers to the test runner.
        if test_case_path is not None and path.startswith(f"{test_case_path}._"):
            return (
                f"{name} cannot be sent to the workers: it uses {test_case_path}, the whole test "
                "case. Copy the attributes that it needs to local variables."
            )
        object_type = type(unpicklable_object)
        description = f"{path or 'it'} is a {object_type.__module__}.{object_type.__qualname__}"
        description = description.replace(" builtins.", " ")
        if isinstance(error, OopError):
            return f"{name} uses {path or 'it'}: {error}"
        if is_operator:
            return (
                f"{name} cannot be sent to the workers: {description}, which cannot be pickled. "
                "Create it inside the function, or refer only to the values that you need."
            )
        is_generator = inspect.isgenerator(unpicklable_object)
        hint = "; flatMap, or a list, would give its items" if is_generator else ""
        return f"{description}, which cannot be pickled{hint}"
    return f"{root_name} cannot be pickled: {error}"


def _is_test_case(obj: object) -> bool:
    return "unittest" in sys.modules and issubclass(type(obj), sys.modules["unittest"].TestCase)


def _find_reference_path(
    start_nodes: list[tuple[str, object]], is_target: Callable[[object], bool]
) -> str | None:
    """Return the shortest expression from `start_nodes` to an object that satisfies `is_target`."""
    queue = deque(start_nodes)
    visited: dict[int, object] = {}
    while queue and len(visited) < _MAX_VISITED_OBJECTS:
        path, obj = queue.popleft()
        if is_target(obj):
            return path
        if id(obj) not in visited:
            visited[id(obj)] = obj
            with suppress(Exception):
                queue.extend(islice(_iter_referents(path, obj), _MAX_VISITED_OBJECTS))
    return None


def _iter_referents(path: str, obj: object) -> Iterator[tuple[str, object]]:
    """Yield (expression, object) for each object that `obj`, reached by `path`, refers to."""
    if isinstance(obj, FunctionType):
        for name, cell in zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True):
            with suppress(ValueError):
                yield name, cell.cell_contents
        for name, parameter in get_signature(obj, follow_wrapped=False).parameters.items():
            yield name, parameter.default
        if is_user_module(obj.__module__) or obj.__module__ == "__main__":
            yield from (
                (n, obj.__globals__.get(n)) for n in sorted(collect_code_names(obj.__code__))
            )
    elif isinstance(obj, MethodType):
        yield from (("self", obj.__self__), (path, obj.__func__))
    elif isinstance(obj, partial):
        yield from (
            (path, obj.func),
            (f"{path or 'partial'}.args", obj.args),
            *obj.keywords.items(),
        )
    elif callable(obj) and "__wrapped__" in getattr(obj, "__dict__", ()):
        yield from ((path, member) for member in vars(obj).values())
    elif isinstance(obj, dict):
        for index, (key, value) in enumerate(obj.items()):
            is_literal_key = isinstance(key, int) or (isinstance(key, str) and key.isidentifier())
            value_path = f"{path}[{key!r}]" if is_literal_key else f"list({path}.values())[{index}]"
            yield value_path, value
    elif isinstance(obj, list | tuple | set | frozenset | deque):
        yield from ((f"{path}[{index}]", item) for index, item in enumerate(obj))
    elif not isinstance(obj, ModuleType | str | bytes | int | float):
        names = [*getattr(obj, "__dict__", ()), *getattr(type(obj), "__slots__", ())]
        yield from ((f"{path or 'self'}.{name}", getattr(obj, name, None)) for name in names)
        if is_user_module(type(obj).__module__):
            yield type(obj).__name__, type(obj)
