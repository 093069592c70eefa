"""Captures the state of the driver process and applies it to workers."""

import importlib
import logging
import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from logging import Logger
from typing import NamedTuple

from oop_engine.errors import OopError
from oop_engine.introspection import is_user_module
from oop_engine.runtime.storage.broadcast_cache import clear_broadcast_cache
from oop_engine.runtime.worker.coverage_forwarder import get_coverage_options

_HASH_SEED = os.environ.get("PYTHONHASHSEED", "0")
_CURRENT_TEST_VARIABLE = "PYTEST_CURRENT_TEST"

_accessed_variables: set[str] = set()
"""The environment variables that code in this worker has read, and may have cached."""
unloaded_modules: set[str] = set()
"""The modules that this worker has executed and unloaded, so that an import runs them again."""


class DriverEnvironment(NamedTuple):
    """The state of the driver process that a worker must match before it runs a task."""

    sys_path: list[str]
    working_directory: str
    variables: dict[str, str]
    log_levels: dict[str, int]
    modules_version: int
    coverage_options: dict[str, object] | None
    worker_setup: Callable[[], None] | None


class EnvironCache:
    """Avoids decoding every entry of `os.environ`, which would take 10% of a small job's time."""

    def __init__(self) -> None:
        self._raw_environ: object = None
        self._variables: dict[str, str] = {}

    def get_variables(self) -> dict[str, str]:
        """Return a copy of `os.environ`: the same object for as long as no variable changes."""
        raw_environ = getattr(os.environ, "_data", os.environ)
        if raw_environ != self._raw_environ:
            self._raw_environ, self._variables = dict(raw_environ), dict(os.environ)
        return self._variables


class EnvironmentTracker:
    """Captures the driver's environment, and tracks when workers must re-import modules."""

    def __init__(self) -> None:
        self._module_specs: dict[str, object] = {}
        self._modules_version = 0
        self._environ_cache = EnvironCache()

    def invalidate_modules(self) -> None:
        """Make the workers re-import the user's modules before their next task."""
        self._modules_version += 1

    def register_modules(self, names: Iterable[str]) -> None:
        """Increment `modules_version` if any module in `names` has a new `__spec__`.

        Workers outlive jobs, so they would otherwise keep using the module that was replaced.
        """
        for name in names:
            spec = getattr(sys.modules.get(name), "__spec__", None)
            if self._module_specs.setdefault(name, spec) is not spec:
                self._module_specs[name] = spec
                self.invalidate_modules()

    def capture_environment(
        self, variables: Mapping[str, str], worker_setup: Callable[[], None] | None
    ) -> DriverEnvironment:
        driver_variables = self._environ_cache.get_variables()
        loggers = [*logging.root.manager.loggerDict.values()]
        levels = {
            logger.name: logger.level
            for logger in loggers
            if isinstance(logger, Logger) and logger.level
        }
        try:
            directory = os.getcwd()
        except FileNotFoundError:
            raise OopError("cannot run a job: the working directory has been removed") from None
        return DriverEnvironment(
            sys.path.copy(),
            directory,
            {**driver_variables, **variables} if variables else driver_variables,
            levels | {"root": logging.root.level},
            self._modules_version,
            get_coverage_options(),
            worker_setup,
        )


def apply_environment(new: DriverEnvironment, old: DriverEnvironment | None) -> None:
    """Apply the driver's `new` environment to this worker, whose previous one was `old`."""
    os.chdir(new.working_directory)
    variables = {**new.variables, "PYTHONHASHSEED": _HASH_SEED}
    accessed_variables, old_variables = _accessed_variables.copy(), dict(os.environ)
    # Copying `os.environ` read every variable, which must not count as an access by user code.
    _accessed_variables.intersection_update(accessed_variables)
    for name in old_variables.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(
        {key: value for key, value in variables.items() if old_variables.get(key) != value}
    )
    if old_variables.get("TZ") != variables.get("TZ") and hasattr(time, "tzset"):
        time.tzset()

    sys.path[:] = new.sys_path
    if old is not None and _are_modules_stale(old, new):
        _unload_user_modules()
    for name in old.log_levels if old else ():
        logging.getLogger(name).setLevel(logging.NOTSET)
    for name, level in new.log_levels.items():
        logging.getLogger(name).setLevel(level)
    if new.worker_setup is not None:
        new.worker_setup()


def track_environ_access() -> None:
    """Patch `os.environ` to add the name of each variable that is read to `_accessed_variables`."""

    class AccessTrackingEnviron(type(os.environ)):  # type: ignore[misc]
        def __getitem__(self, name: str) -> object:
            _accessed_variables.add(name)
            return super().__getitem__(name)

    os.environ.__class__ = AccessTrackingEnviron


def _are_modules_stale(old: DriverEnvironment, new: DriverEnvironment) -> bool:
    """Return whether importing a module under `new` could give another result than under `old`."""
    if (old.sys_path, old.modules_version) != (new.sys_path, new.modules_version):
        return True
    names = _accessed_variables - {_CURRENT_TEST_VARIABLE}
    return any(old.variables.get(name) != new.variables.get(name) for name in names)


def _unload_user_modules() -> None:
    """Unload the user's modules, except extension modules, which cannot be loaded twice."""
    names = [name for name in list(sys.modules) if name != "__main__" and is_user_module(name)]
    for name in names:
        if str(sys.modules[name].__file__).endswith((".py", ".pyc")):
            del sys.modules[name]
            unloaded_modules.add(name)
    if names:
        clear_broadcast_cache()  # Cached values may contain instances of the old classes.
        for logger in (logging.root, *logging.root.manager.loggerDict.values()):
            if isinstance(logger, Logger) and logger.name.partition(".")[0] not in sys.modules:
                logger.handlers.clear()  # The next import would add duplicate handlers.
    importlib.invalidate_caches()
