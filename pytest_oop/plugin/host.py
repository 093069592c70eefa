"""pytest as the `Host` of the jobs that its tests run."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import ModuleType
from typing import TYPE_CHECKING

import pytest

from oop_engine.host import Host, SavedArtifact

if TYPE_CHECKING:
    from pdb import Pdb

    from _pytest.capture import CaptureManager

    from oop_engine.driver.failures import JobFailed


class PytestHost(Host):
    """Reaches the terminal through pytest's output capture, and knows pytest's test modules."""

    is_pytest_run = True

    def __init__(
        self,
        config: pytest.Config,
        is_no_jvm: bool,
        save_test_failure: Callable[[JobFailed], Sequence[SavedArtifact]],
    ) -> None:
        self.test_files: set[str] = set()
        """The paths of the test modules that pytest has collected."""
        self._config = config
        self._is_no_jvm = is_no_jvm
        self._save_test_failure = save_test_failure

    @property
    def _capture_manager(self) -> CaptureManager | None:
        return self._config.pluginmanager.get_plugin("capturemanager")

    def has_terminal(self) -> bool:
        if self._capture_manager:
            self._capture_manager.suspend(in_=True)
        try:
            return sys.stdin is not None and sys.stdin.isatty()
        finally:
            self._resume_capture()

    @contextmanager
    def open_debugger(self) -> Iterator[Pdb]:
        from _pytest.debugging import pytestPDB

        try:
            yield pytestPDB._init_pdb("post_mortem")  # type: ignore[no-untyped-call]
        finally:
            self._resume_capture()

    def _resume_capture(self) -> None:
        if self._capture_manager:
            self._capture_manager.resume()

    def write_line(self, line: str) -> None:
        capture_manager = self._capture_manager
        terminal_reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        with capture_manager.global_and_fixture_disabled() if capture_manager else nullcontext():
            # xdist forwards only a worker's stderr.
            if terminal_reporter is None or hasattr(self._config, "workerinput"):
                sys.stderr.write(f"\n{line}\n")
                sys.stderr.flush()
            else:
                terminal_reporter.write_line(line)
                terminal_reporter.flush()

    def save_failure(self, job_error: JobFailed) -> Sequence[SavedArtifact]:
        return self._save_test_failure(job_error)

    def should_pickle_by_value(self, module: ModuleType) -> bool:
        file = getattr(module, "__file__", None) or ""
        if file in self.test_files or os.path.basename(file) == "conftest.py":
            if not self._is_no_jvm:
                return True
            from pytest_oop.plugin.worker_imports import is_importable_by_workers

            # As on the real Spark that the suite was written for.
            return not is_importable_by_workers(module)
        if not file.endswith(".py") or self._config.option.importmode != "importlib":
            return False
        from pytest_oop.plugin.worker_imports import is_in_synthetic_package

        return is_in_synthetic_package(module, self.test_files)
