"""Reversible patches of other packages' classes and modules."""

import inspect
import sys
from collections.abc import Callable, Iterable, MutableMapping
from contextlib import ExitStack
from functools import cached_property, wraps
from types import ModuleType
from typing import cast

from oop_engine.import_hooks import PostImportHook

_UNSET = object()


class PatchStack(ExitStack):
    """Applies patches, and reverts them in reverse order when it is closed."""

    def set_attribute(self, target: object, name: str, value: object) -> None:
        original = vars(target).get(name, _UNSET)
        setattr(target, name, value)
        if original is _UNSET:
            self.callback(delattr, target, name)
        else:
            self.callback(setattr, target, name, original)

    def set_item[V](self, mapping: MutableMapping[str, V], key: str, value: V) -> None:
        if key in mapping:
            self.callback(mapping.__setitem__, key, mapping[key])
        else:
            self.callback(mapping.pop, key, None)
        mapping[key] = value

    def wrap_methods(
        self, target: object, names: str | Iterable[str], wrapper: Callable[..., object]
    ) -> None:
        """Replace each method or property in `names` with `wrapper(original, *args, **kwargs)`.

        A name that `target` lacks is skipped, since it may exist only in another library version.
        """
        for name in [names] if isinstance(names, str) else names:
            original = inspect.getattr_static(target, name, None)
            if isinstance(original, property) and original.fget:
                getter = _wrap_function(original.fget, wrapper)
                self.set_attribute(target, name, property(getter, original.fset))
            elif isinstance(original, cached_property):
                cached = cached_property(_wrap_function(original.func, wrapper))
                self.set_attribute(target, name, cached)
                cached.__set_name__(cast(type, target), name)
            elif isinstance(original, classmethod):
                function = _wrap_function(original.__func__, wrapper)
                self.set_attribute(target, name, classmethod(function))
            elif inspect.isfunction(original):
                self.set_attribute(target, name, _wrap_function(original, wrapper))

    def patch_on_import(self, module_name: str, patch: Callable[[ModuleType], None]) -> None:
        hook = PostImportHook(module_name, lambda: patch(sys.modules[module_name]))
        self.callback(hook.remove_hook)
        hook.install_hook()


def _wrap_function(
    original: Callable[..., object], wrapper: Callable[..., object]
) -> Callable[..., object]:
    @wraps(original)
    def call_wrapper(*args: object, **kwargs: object) -> object:
        return wrapper(original, *args, **kwargs)

    return call_wrapper
