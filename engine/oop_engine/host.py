"""The interface of the program that runs the jobs: pytest, a script or a notebook.

The plugin imports this module in every pytest run, so it imports only the standard library.
"""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from pdb import Pdb

    from oop_engine.driver.failures import JobFailed


class SavedArtifact(Protocol):
    """The outcome of saving one failure."""

    @property
    def path(self) -> Path | None:
        """The artifact's path, or `None` if it could not be written."""

    @property
    def note(self) -> str:
        """The command that opens the artifact, or the reason why it was not written."""


class Host(Protocol):
    """Owns the terminal and the artifact directory, and knows how user modules were imported."""

    is_pytest_run: bool

    def has_terminal(self) -> bool:
        """Return whether a user can type at the debugger's prompt."""

    def open_debugger(self) -> AbstractContextManager[Pdb]:
        """Return a context manager that yields a debugger with access to the terminal."""

    def write_line(self, line: str) -> None:
        """Show `line` to the user immediately, bypassing any output capture."""

    def save_failure(self, job_error: JobFailed) -> Sequence[SavedArtifact]:
        """Save `job_error` under the name of the running test or script."""

    def should_pickle_by_value(self, module: ModuleType) -> bool:
        """Return whether a worker could not import `module`."""


class TerminalHost(Host):
    """A process that uses its standard streams directly, and has no artifact directory."""

    is_pytest_run = False

    def __init__(self, debugger_class: type[Pdb] | None = None) -> None:
        self._debugger_class = debugger_class

    def has_terminal(self) -> bool:
        return sys.stdin is not None and sys.stdin.isatty()

    def open_debugger(self) -> AbstractContextManager[Pdb]:
        from pdb import Pdb

        return nullcontext((self._debugger_class or Pdb)())

    def write_line(self, line: str) -> None:
        print(line, file=sys.stderr, flush=True)

    def save_failure(self, job_error: JobFailed) -> Sequence[SavedArtifact]:
        return ()

    def should_pickle_by_value(self, module: ModuleType) -> bool:
        return False
