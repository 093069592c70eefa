"""Pickles deferred annotations and the typing objects in them, which cloudpickle does not.

cloudpickle evaluates a function's annotations, which raises for a name that only `TYPE_CHECKING`
imports, and it drops a class's. Here a name with no value is pickled as a `ForwardRef`.
"""

import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, ParamSpec, TypeAliasType, TypeVar, TypeVarTuple
from weakref import WeakKeyDictionary

from oop_engine.introspection import is_lazy_import

_TYPE_PARAMETER_PREFIXES = {TypeVar: "", TypeVarTuple: "*", ParamSpec: "**"}
_FUNCTION_ATTRIBUTES = (
    "__name__",
    "__qualname__",
    "__module__",
    "__doc__",
    "__defaults__",
    "__kwdefaults__",
    "__dict__",
)
_unpicklable_annotations = WeakKeyDictionary[type, dict[str, str]]()


def copy_with_evaluated_annotations(function: FunctionType) -> FunctionType:
    """Return `function`, or a copy of it if reading `__annotations__` would raise or import."""
    if function.__annotate__ is None or _can_evaluate(function):
        return function
    copy = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    for name in _FUNCTION_ATTRIBUTES:
        setattr(copy, name, getattr(function, name))
    copy.__annotations__ = _evaluate_annotations(function.__annotate__)
    return copy


def add_class_annotations(
    cls: type, attributes: dict[str, Any], dumps: Callable[[object], object]
) -> None:
    """Add the annotations of `cls` to `attributes`, the class state that cloudpickle built.

    One for which `dumps` raises is added as a string, since most jobs never read it.
    """
    annotations = attributes.pop("__annotations_cache__", None)
    if annotations is None and (annotate := vars(cls).get("__annotate_func__")):
        can_evaluate = _can_evaluate(cls)
        annotations = cls.__annotations__ if can_evaluate else _evaluate_annotations(annotate)
    if not annotations:
        return
    if cls not in _unpicklable_annotations:
        _unpicklable_annotations[cls] = strings = {}  # First, since an annotation may name `cls`.
        for name, annotation in annotations.items():
            try:
                dumps(annotation)
            except Exception:
                strings[name] = (
                    annotation.__name__ if type(annotation) is type else repr(annotation)
                )
    attributes["__annotations__"] = annotations | _unpicklable_annotations[cls]


def _can_evaluate(owner: Any) -> bool:
    if _list_lazy_names(owner.__annotate__):
        return False
    try:
        owner.__annotations__  # noqa: B018
    except Exception:
        return False
    return True


def _list_lazy_names(evaluator: Any) -> list[str]:
    if type(evaluator) is not FunctionType:
        return []
    namespace = evaluator.__globals__
    return [name for name in evaluator.__code__.co_names if is_lazy_import(namespace.get(name))]


def _evaluate_annotations(annotate: Any) -> Any:
    try:
        return _evaluate_with_forward_refs(annotate)
    except Exception:  # Such as `"Parser" | None`, which no format can evaluate.
        return {}


def _evaluate_with_forward_refs(evaluator: Any) -> Any:
    """Call an `__annotate__` or `evaluate_*` function, with unresolved lazy imports undefined."""
    from annotationlib import Format, call_evaluate_function

    if lazy_names := _list_lazy_names(evaluator):
        namespace = {k: v for k, v in evaluator.__globals__.items() if k not in lazy_names}
        evaluator = FunctionType(
            evaluator.__code__, namespace, None, evaluator.__defaults__, evaluator.__closure__
        )
    return call_evaluate_function(evaluator, Format.FORWARDREF)


def reduce_typing_object(value: Any, is_by_reference: Callable[[object], bool]) -> object:
    """Return the reduction of a type alias, type parameter or `ForwardRef`, else `NotImplemented`.

    `is_by_reference(value)` says whether the reader can import `value` by its name.
    """
    value_type = type(value)
    if value_type is TypeAliasType and not is_by_reference(value):
        parameters = [_TYPE_PARAMETER_PREFIXES[type(p)] + p.__name__ for p in value.__type_params__]
        state = (_evaluate_with_forward_refs(value.evaluate_value),)
        arguments = value.__module__, value.__name__, parameters
        return _create_type_alias, arguments, state, None, None, _set_type_alias_value
    if value_type in (ParamSpec, TypeVarTuple) and not is_by_reference(value):
        return value_type, (value.__name__,)
    if value_type is TypeVar and value.__infer_variance__ and not is_by_reference(value):
        options = {
            option: _evaluate_with_forward_refs(evaluator)
            for option in ("bound", "constraints", "default")
            if (evaluator := getattr(value, f"evaluate_{option}"))
        }
        return _create_type_variable, (value.__name__, options)
    if "annotationlib" in sys.modules and value_type is sys.modules["annotationlib"].ForwardRef:
        # Its own state holds the whole namespace of its module.
        return _create_forward_ref, (value.__forward_arg__, value.__forward_module__)
    return NotImplemented


def _create_type_alias(module: str | None, name: str, parameters: list[str]) -> object:
    """Create an alias with a `type` statement: only that defers the value, as recursion needs."""
    namespace: dict[str, object] = {"__name__": module, "_substitute": _substitute_parameters}
    declaration = f"[{', '.join(parameters)}]" if parameters else ""
    names = ", ".join(parameter.lstrip("*") for parameter in parameters)
    exec(f"type {name}{declaration} = _substitute(_value, [{names}])", namespace)
    return namespace[name]


def _set_type_alias_value(alias: Any, state: tuple[Any]) -> None:
    (alias.evaluate_value.__globals__["_value"],) = state


def _substitute_parameters(value: Any, parameters: list[Any]) -> object:
    """Replace the unpickled type parameters in `value` with the alias's own `parameters`."""
    by_name = {p.__name__: next(iter(p)) if type(p) is TypeVarTuple else p for p in parameters}
    if type(value) is TypeVar:
        return by_name.get(value.__name__, value)
    used = getattr(value, "__parameters__", ()) if parameters else ()
    return value[tuple(by_name.get(p.__name__, p) for p in used)] if used else value


def _create_type_variable(name: str, options: dict[str, Any]) -> object:
    constructor: Any = TypeVar
    return constructor(name, *options.pop("constraints", ()), **options, infer_variance=True)


def _create_forward_ref(source: str, module: str | None) -> object:
    from annotationlib import ForwardRef

    return ForwardRef(source, module=module)
