"""Pickles code and data between the driver and workers, raising if any part is unpicklable."""

import copyreg
import io
import marshal
import pickle
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from enum import Enum
from functools import partial, partialmethod
from types import CellType, CodeType, FunctionType, ModuleType
from typing import IO, TYPE_CHECKING, Any

import cloudpickle

from oop_engine.errors import OopError, Unpicklable
from oop_engine.introspection import is_lazy_import
from oop_engine.values import annotation_reducers, sentinels
from oop_engine.values.lazy_imports import reduce_lazy_import

if TYPE_CHECKING:
    from oop_engine.monkeypatch import PatchStack

_REGISTRY_LOCK = threading.RLock()
_SERIALIZED_CLASSES: weakref.WeakSet[type] = weakref.WeakSet()


def _reduce_code_object(code: CodeType) -> tuple[object, ...]:
    """Reduce `code` with its file name, which cloudpickle drops but reports and pdb need."""
    return marshal.loads, (marshal.dumps(code),)


_REDUCERS = {**cloudpickle.Pickler.dispatch_table, CodeType: _reduce_code_object}


def reduce_language_object(obj: object, is_by_reference: Callable[[Any], bool]) -> object:
    """Reduce what Python 3.12 to 3.15 added and cloudpickle lacks, else return `NotImplemented`."""
    if type(obj).__module__ not in ("typing", "annotationlib", "builtins", "functools"):
        return NotImplemented
    if is_lazy_import(obj):
        return reduce_lazy_import(obj)
    if sentinels.is_sentinel(obj) and not is_by_reference(obj):
        return sentinels.reduce_sentinel(obj)
    if type(obj) is partialmethod:  # Its `__new__` has a required argument since Python 3.14.
        return partial(partialmethod, **obj.keywords), (obj.func, *obj.args)
    return annotation_reducers.reduce_typing_object(obj, is_by_reference)


def complete_class_reduction(cls: type, reduction: Any, dumps: Callable[[Any], object]) -> None:
    """Add to cloudpickle's `reduction` of a class what it leaves out."""
    if len(reduction) == 2:  # A built-in type.
        return
    _, arguments, (attributes, _), *_ = reduction
    annotation_reducers.add_class_annotations(cls, attributes, dumps)
    if attributes.get("__slots__") and not issubclass(cls, Enum):
        # Slots take effect only in the class body. Without them the copy's instances have a
        # `__dict__`, which the original class cannot load.
        arguments[3]["__slots__"] = attributes["__slots__"]


def is_registered_by_reference(obj: Any, library: Any) -> bool:
    """Return whether `obj` is importable, and not registered by value with `library`.

    `library` is cloudpickle, or PySpark's copy of it.
    """
    module = obj.__module__
    return (
        module != "__main__"
        and getattr(sys.modules.get(module), obj.__name__, None) is obj
        and module not in library.list_registry_pickle_by_value()
    )


class ClosurePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Also pickles by value the definitions of modules that `should_pickle_by_value` selects."""

    def __init__(
        self, file: IO[bytes], should_pickle_by_value: Callable[[ModuleType], bool] | None = None
    ) -> None:
        # A plain dict is looked up several times faster than cloudpickle's chain of two.
        self.dispatch_table = copyreg.dispatch_table | _REDUCERS
        super().__init__(file, protocol=pickle.HIGHEST_PROTOCOL)
        self.should_pickle_by_value = should_pickle_by_value
        self.last_reduced_object: object = None
        """The last object that needed a reducer. After an error, it is the unpicklable one."""
        self.required_modules: set[str] = set()
        """The names of the modules that unpickling will import."""

    def reducer_override(self, obj: Any) -> object:
        self.last_reduced_object = obj
        object_type = type(obj)
        if object_type is FunctionType or issubclass(object_type, type):
            return self.reduce_function_or_class(obj)
        if object_type is ModuleType:
            self.required_modules.add(obj.__name__)
        return reduce_language_object(obj, self.is_by_reference)

    def is_by_reference(self, obj: object) -> bool:
        """Return whether `obj`, which is neither a function nor a class, is pickled by name."""
        if not is_registered_by_reference(obj, cloudpickle):
            return False
        predicate = self.should_pickle_by_value
        return predicate is None or not predicate(sys.modules[obj.__module__])

    def _dynamic_function_reduce(self, function: FunctionType) -> object:
        evaluated = annotation_reducers.copy_with_evaluated_annotations(function)
        return super()._dynamic_function_reduce(evaluated)

    def reduce_function_or_class(self, obj: object) -> object:
        name = obj.__module__
        module = sys.modules.get(name)
        predicate = self.should_pickle_by_value
        if module is not None and predicate is not None and predicate(module):
            reduced = self.reduce_by_value(obj, module)
        elif is_importable(obj) and not cloudpickle.list_registry_pickle_by_value():
            reduced = NotImplemented
        else:
            reduced = super().reducer_override(obj)
        if reduced is NotImplemented:
            self.required_modules.add(name)
        elif isinstance(obj, type):
            _SERIALIZED_CLASSES.add(obj)
            complete_class_reduction(
                obj, reduced, lambda value: ClosurePickler(io.BytesIO(), predicate).dump(value)
            )
        return reduced

    def reduce_by_value(self, obj: object, module: ModuleType) -> object:
        """Reduce `obj` by value.

        `module` is registered with cloudpickle only during this call, so that the user's own
        pickles are unaffected.
        """
        if not is_importable(obj):
            return super().reducer_override(obj)
        with _REGISTRY_LOCK:
            if module.__name__ in cloudpickle.list_registry_pickle_by_value():
                return super().reducer_override(obj)
            cloudpickle.register_pickle_by_value(module)
            try:
                return super().reducer_override(obj)
            finally:
                cloudpickle.unregister_pickle_by_value(module)


class InlinePickler(ClosurePickler):
    """Pickles tasks for this process: closures are copied, but modules and mocks are shared."""

    def is_by_reference(self, obj: Any) -> bool:
        return getattr(sys.modules.get(obj.__module__), obj.__name__, None) is obj

    def reduce_function_or_class(self, obj: Any) -> object:
        if is_importable(obj, should_allow_main=True):
            return NotImplemented
        module = sys.modules.get(obj.__module__)
        if isinstance(obj, type) or module is None or obj.__globals__ is not vars(module):
            return super().reduce_function_or_class(obj)
        evaluated = annotation_reducers.copy_with_evaluated_annotations(obj)
        names = ("defaults", "kwdefaults", "dict", "name", "qualname", "annotations")
        state = obj.__closure__ or (), {f"__{n}__": getattr(evaluated, f"__{n}__") for n in names}
        arguments = obj.__code__, module.__name__
        return _create_function, arguments, state, None, None, _set_function_state


def _create_function(code: CodeType, module_name: str) -> FunctionType:
    cells = tuple(CellType() for _ in code.co_freevars)
    return FunctionType(code, vars(sys.modules[module_name]), closure=cells)


def _set_function_state(
    function: FunctionType, state: tuple[tuple[CellType, ...], dict[str, object]]
) -> None:
    for cell, saved_cell in zip(function.__closure__ or (), state[0], strict=True):
        if saved_cell != CellType():
            cell.cell_contents = saved_cell.cell_contents
    for name, value in state[1].items():
        setattr(function, name, value)


def is_importable(obj: Any, should_allow_main: bool = False) -> bool:
    """Return whether the module and qualified name of `obj` resolve to `obj` itself."""
    resolved: object = sys.modules.get(obj.__module__)
    if resolved is None or (obj.__module__ == "__main__" and not should_allow_main):
        return False
    for name in obj.__qualname__.split("."):
        resolved = getattr(resolved, name, None)
    return resolved is obj


def serialize_object(
    obj: object,
    root_name: str,
    should_pickle_by_value: Callable[[ModuleType], bool] | None = None,
    is_inline: bool = False,
    required_modules: set[str] | None = None,
    functions: Iterable[tuple[str, tuple[object, ...]]] = (),
) -> bytes:
    """Pickle `obj`, or raise `Unpicklable` with the path from `root_name` to the unpicklable part.

    If `obj` is a chain of operators, `functions` has each one's name and callables, from which the
    path starts instead.
    """
    file = io.BytesIO()
    pickler = InlinePickler(file) if is_inline else ClosurePickler(file, should_pickle_by_value)
    try:
        pickler.dump(obj)
    except Exception as error:
        from oop_engine.values.serialization_debugger import explain_pickling_error

        raise Unpicklable(
            explain_pickling_error(obj, root_name, functions, pickler.last_reduced_object, error)
        ) from None
    if required_modules is not None:
        required_modules |= pickler.required_modules
    return file.getvalue()


def extend_library(library: Any, patches: PatchStack) -> None:
    """Patch `library`, PySpark's copy of cloudpickle, to pickle all that `ClosurePickler` does."""
    is_by_reference = partial(is_registered_by_reference, library=library)

    def reduce_object(original: Any, pickler: Any, obj: Any) -> object:
        reduction = original(pickler, obj)
        if reduction is NotImplemented:
            return reduce_language_object(obj, is_by_reference)
        if isinstance(obj, type):
            complete_class_reduction(obj, reduction, library.dumps)
        return reduction

    def reduce_function(original: Any, pickler: Any, function: FunctionType) -> object:
        return original(pickler, annotation_reducers.copy_with_evaluated_annotations(function))

    patches.wrap_methods(library.Pickler, "reducer_override", reduce_object)
    patches.wrap_methods(library.Pickler, "_dynamic_function_reduce", reduce_function)


def register_dynamic_classes(source_module: Any) -> None:
    """Register the classes that `source_module`, PySpark's copy of cloudpickle, has tracked.

    Each then keeps its identity when it passes through our copy of cloudpickle.
    """
    target_module = cloudpickle.cloudpickle
    for identifier, cls in list(source_module._DYNAMIC_CLASS_TRACKER_BY_ID.items()):
        target_module._DYNAMIC_CLASS_TRACKER_BY_ID[identifier] = cls
        target_module._DYNAMIC_CLASS_TRACKER_BY_CLASS.setdefault(cls, identifier)
        _SERIALIZED_CLASSES.add(cls)


class ClassPreservingUnpickler(pickle.Unpickler):
    """Leaves this process's own classes unmodified when a worker returns copies of them.

    cloudpickle would replace their methods with copies that do not share the module's globals.
    """

    def find_class(self, module: str, name: str) -> object:
        resolved = super().find_class(module, name)
        if name == "_class_setstate" and module.startswith("cloudpickle"):
            return lambda cls, state: cls if cls in _SERIALIZED_CLASSES else resolved(cls, state)
        return resolved


def deserialize_object(data: bytes, is_worker: bool = False) -> Any:
    try:
        if is_worker:
            return pickle.loads(data)
        return ClassPreservingUnpickler(io.BytesIO(data)).load()
    except OopError:
        raise
    except Exception as error:
        process_name = "a worker" if is_worker else "this process"
        error_text = f"{type(error).__name__}: {error}"
        if isinstance(error, ImportError | AttributeError):
            raise Unpicklable(
                f"{process_name} cannot import something that the job needs ({error_text}). "
                "Put it in a module on sys.path, or send its file with addPyFile."
            ) from None
        raise Unpicklable(
            f"{process_name} cannot unpickle the job's code or data ({error_text})"
        ) from None
