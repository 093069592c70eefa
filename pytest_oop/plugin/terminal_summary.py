"""Collects the entries attached to pytest's reports, and outputs them at the end of the run."""

from functools import cached_property
from typing import TYPE_CHECKING

import pytest

from pytest_oop.options import Options

if TYPE_CHECKING:
    from pytest_oop.reports.entry import ReportEntry


class SummaryPlugin:
    """Calls `pytest_oop_report`, writes the report files and prints the terminal summary."""

    def __init__(self, config: pytest.Config, options: Options) -> None:
        self.config = config
        self.options = options
        self._serialized_entries: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if str(report.outcome) != "rerun":  # pytest-rerunfailures will report a later attempt.
            self._serialized_entries += getattr(report, "oop_entries", ())

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        entries = getattr(report, "oop_entries", [])
        self._serialized_entries += entries
        # xdist forwards only failed collection reports.
        if entries and hasattr(self.config, "workeroutput"):
            self.config.workeroutput.setdefault("oop_entries", []).extend(entries)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: object) -> None:
        self._serialized_entries += getattr(node, "workeroutput", {}).get("oop_entries", ())

    @cached_property
    def entries(self) -> list[ReportEntry]:
        """The distinct entries, in an order that is independent of xdist's scheduling."""
        from pytest_oop.reports.entry import ReportEntry, sort_entries

        return sort_entries(map(ReportEntry.from_json, dict.fromkeys(self._serialized_entries)))

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        """Call `pytest_oop_report`. `--no-summary` would skip `pytest_terminal_summary`."""
        if not hasattr(self.config, "workerinput"):
            entries = self.entries if self._serialized_entries else []
            self.config.hook.pytest_oop_report(entries=entries, config=self.config)

    def pytest_oop_report(self, entries: list[ReportEntry]) -> None:
        if entries or self.options.html or self.options.json:
            from pytest_oop.reports.writer import write_reports

            lines: list[str] = []
            write_reports(entries, self.options.html, self.options.json, write_line=lines.append)
            if lines:  # End pytest's progress line, since a GitHub annotation must start a line.
                print("", *lines, sep="\n", end="")

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._serialized_entries:
            from pytest_oop.reports import terminal

            terminalreporter.section("failing and ignored records")
            for line in terminal.format_summary(self.entries):
                terminalreporter.line(line)
