"""The backends on which jobs run: the embedded engine, Spark and Sail."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol


class Backend(Protocol):
    """Created once per pytest run. Each context manager is entered for one test."""

    def context(self) -> AbstractContextManager[Any]:
        """Return a context manager that yields the value of `oop_sc`."""

    def session(self) -> AbstractContextManager[Any]:
        """Return a context manager that yields the value of `oop_spark`."""

    def close(self) -> None: ...


class DirectoryProvider(Protocol):
    def create_temporary_directory(self) -> Path:
        """Create a directory that is deleted when the run ends."""
