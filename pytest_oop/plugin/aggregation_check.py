"""Implements `--oop-check`, which checks aggregations after each test's call and teardown."""

from collections import Counter
from collections.abc import Generator

import pytest

from oop_engine.monkeypatch import PatchStack
from oop_engine.text_format import escape_text, format_count
from pytest_oop.checks.aggregations.counterexample import NonDeterministic
from pytest_oop.checks.aggregations.interceptor import AggregationInterceptor
from pytest_oop.checks.aggregations.probe import AggregationProbe


class AggregationCheckPlugin:
    """Fails a test that ran a nondeterministic aggregation. Registered for `--oop-check`."""

    def __init__(self, config: pytest.Config) -> None:
        self._probes: list[AggregationProbe] = []
        self._interceptor = AggregationInterceptor(self._probes.append)
        self._unsent_results: list[tuple[str, str]] = []
        """The (name, message) of each checked aggregation, to attach to the next test report."""
        self._reported_results: set[tuple[str, str]] = set()
        patches = PatchStack()
        config.add_cleanup(patches.close)
        self._interceptor.install_patches(patches)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._interceptor.is_paused = item.get_closest_marker("oop_unchecked") is not None

    @pytest.hookimpl(wrapper=True, trylast=True)  # Runs while output is captured.
    def pytest_runtest_call(self) -> Generator[None, object, object]:
        fixture_probes = self._probes.copy()
        try:
            return (yield from self._check_after_phase())
        finally:
            # A fixture's RDD may first run in a later test. Drop the test's probes, which would
            # leak.
            self._probes[:] = [probe for probe in self._probes if probe in fixture_probes]

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self) -> Generator[None, object, object]:
        return (yield from self._check_after_phase())

    def _check_after_phase(self) -> Generator[None, object, object]:
        """Run a test phase, then raise the check errors, or add them as notes if it failed."""
        try:
            result = yield
        except BaseException as phase_error:
            for error in self._check_aggregations() if isinstance(phase_error, Exception) else ():
                phase_error.add_note(f"\n--oop-check: {error}")
            raise
        if errors := self._check_aggregations():
            for additional_error in errors[1:]:
                errors[0].add_note(f"\n{additional_error}")
            raise errors[0]
        return result

    def _check_aggregations(self) -> list[NonDeterministic]:
        errors: dict[str, NonDeterministic] = {}
        repetition_counts = Counter[str]()
        for probe in [probe for probe in self._probes if probe.has_run]:
            self._probes.remove(probe)
            name = f"{probe.call_site}: {probe.call_description}"
            if self._interceptor.is_paused or name in errors:
                probe.drain_reservoirs()
                continue
            repetition_counts[name] += 1
            check_result = probe.check_samples(repetition_counts[name])
            message = check_result.skip_reason and f"was not checked: {check_result.skip_reason}"
            if check_result.has_only_order_difference:
                message = "gives a list whose order depends on the partitioning"
            if check_result.error:
                errors[name], message = check_result.error, "is not deterministic"
            self._unsent_results.append((name, message))
        return list(errors.values())

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._unsent_results:
            vars(report)["oop_aggregations"], self._unsent_results = self._unsent_results, []
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reported_results.update(map(tuple, getattr(report, "oop_aggregations", ())))

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        names = {name for name, _ in self._reported_results}
        terminalreporter.section(f"--oop-check: {format_count(len(names), 'aggregation')} ran")
        for name, message in sorted(self._reported_results):
            if message:
                terminalreporter.line(escape_text(f"{name} {message}"))
