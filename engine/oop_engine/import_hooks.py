"""Import hooks that run code when the user imports a module, without importing it earlier."""

import sys
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

type ImportContextFactory = Callable[[], AbstractContextManager[object]]


class ImportContextHook:
    """A `sys.meta_path` finder that executes each of `module_names` inside `context_factory()`."""

    def __init__(self, module_names: Container[str], context_factory: ImportContextFactory) -> None:
        self._module_names = module_names
        self._context_factory = context_factory

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._module_names:
            return None
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :] or [PathFinder]
        spec = next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _LoaderWrapper(spec.loader, self._context_factory)  # type: ignore[assignment]
        return spec

    def install_hook(self) -> None:
        sys.meta_path.insert(0, self)

    def remove_hook(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)


class PostImportHook(ImportContextHook):
    """Calls `callback` after `module_name` is imported, or at installation if it already is."""

    def __init__(self, module_name: str, callback: Callable[[], None]) -> None:
        super().__init__({module_name}, self._run_callback_on_exit)
        self._module_name = module_name
        self._callback = callback

    @contextmanager
    def _run_callback_on_exit(self) -> Iterator[None]:
        yield
        self._callback()

    def install_hook(self) -> None:
        if self._module_name in sys.modules:
            self._callback()
        else:
            super().install_hook()


class _LoaderWrapper:
    """Executes a module inside `context_factory()`, after restoring its original loader."""

    def __init__(self, loader: Any, context_factory: ImportContextFactory) -> None:
        self._loader = loader
        self._context_factory = context_factory

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._loader
        with self._context_factory():
            self._loader.exec_module(module)
