"""The hooks by which a plugin or a `conftest.py` adds a backend, a report or a redaction rule."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_oop.backends import Backend
    from pytest_oop.reports.entry import ReportEntry


@pytest.hookspec(firstresult=True)
def pytest_oop_backend(name: str, config: pytest.Config) -> Backend | None:
    """Return the backend for `--oop-backend=NAME`, or `None` if this plugin does not provide it.

    Called once for each `name`, when a fixture first needs it.
    """


@pytest.hookspec
def pytest_oop_redact(config: pytest.Config) -> Iterable[str]:  # type: ignore[empty-body]
    """Return more field names and regular expressions to redact, as in `oop_redact`."""


@pytest.hookspec
def pytest_oop_report(entries: Sequence[ReportEntry], config: pytest.Config) -> None:
    """Report `entries`, the run's failed jobs and ignored records, which are already redacted.

    Called once at the end of the run, in the main process even under xdist.
    """
