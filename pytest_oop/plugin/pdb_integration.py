"""Passes the rebuilt stack to pytest's debugger, which handles output capture and `--pdbcls`."""

import pdb
from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest
from _pytest import debugging
from _pytest.skipping import evaluate_xfail_marks

from oop_engine.driver.failures import find_job_failures
from pytest_oop.debugger.debug_session import DebugSession
from pytest_oop.debugger.paused_job import LiveDebugScope
from pytest_oop.debugger.pdb_mixin import install_pdb_mixin
from pytest_oop.debugger.post_mortem import BreakpointScope
from pytest_oop.debugger.source_changes import record_imported_sources

if TYPE_CHECKING:
    from pytest_oop.plugin.capture_plugin import CapturePlugin


def register_debugger_plugins(config: pytest.Config, plugin: CapturePlugin) -> None:
    config.pluginmanager.register(PostMortemPlugin(), "oop-debug")
    if plugin.options.debug:
        config.add_cleanup(BreakpointScope().open().close)
    if plugin.options.live:
        live_scope = LiveDebugScope(
            should_pause=lambda: plugin.item is None or not evaluate_xfail_marks(plugin.item)
        )
        config.add_cleanup(live_scope.open().close)
        config.pluginmanager.register(ResumedTestPlugin(live_scope), "oop-live")


class PostMortemPlugin:
    """Opens pdb on a failed job's rebuilt stack. Registered for `--oop-debug` and `--pdb`."""

    def __init__(self) -> None:
        self._session: DebugSession | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_exception_interact(
        self,
        node: pytest.Item | pytest.Collector,
        call: pytest.CallInfo[object],
        report: pytest.TestReport | pytest.CollectReport,
    ) -> None:
        for job_error in find_job_failures(call.excinfo and call.excinfo.value)[:1]:
            if job_error.is_debugged:
                return
            self._session = DebugSession(job_error.failures, job_error.__traceback__)
            call.excinfo = pytest.ExceptionInfo.from_exception(self._session.error)
            if not node.config.option.usepdb:
                debugging.PdbInvoke().pytest_exception_interact(node, call, report)

    def pytest_enter_pdb(self, pdb: pdb.Pdb) -> None:
        if self._session is not None:
            install_pdb_mixin(pdb, self._session)
            self._session = None


class ResumedTestPlugin:
    """Reports a resumed test as RESUMED and fails the run, since the test partly ran old code."""

    def __init__(self, live_scope: LiveDebugScope) -> None:
        self._live_scope = live_scope
        self._resumed_nodeids: list[str] = []
        self._last_resume_count = 0

    def pytest_collection_finish(self) -> None:
        record_imported_sources(self._live_scope.imported_sources)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._live_scope.resume_count > self._last_resume_count:
            self._last_resume_count = self._live_scope.resume_count
            self._resumed_nodeids.append(item.nodeid)
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(
        self, report: pytest.TestReport
    ) -> tuple[str, str, tuple[str, dict[str, bool]]] | None:
        if report.when == "call" and report.passed and report.nodeid in self._resumed_nodeids:
            return "resumed", "R", ("RESUMED", {"yellow": True})
        return None

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._resumed_nodeids:
            terminalreporter.section("resumed: run these again on the new code", yellow=True)
            for nodeid in dict.fromkeys(self._resumed_nodeids):
                terminalreporter.line(nodeid)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._live_scope.resume_count and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
