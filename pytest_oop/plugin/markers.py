"""Applies a test's markers and `--oop-ignore` from its setup to its teardown."""

from collections.abc import Generator

import pytest

from oop_engine import scope
from pytest_oop.options import Options, OptionsScope


class MarkerPlugin:
    """Registers the markers, and opens the scopes that they request for each test."""

    def __init__(self, config: pytest.Config, options: Options) -> None:
        self.options = options
        self.item: pytest.Item | None = None
        self._test_scopes: list[scope.Scope] = []
        for marker in (
            "oop_inline: run tasks in the test's process, where mocks and breakpoints apply",
            "oop_ignore(max_fraction=None, max_count=None, errors=Exception, drop_rows=False): "
            "let this test's jobs drop failing records, within limits",
            "oop_unchecked: exempt this test from --oop-check",
        ):
            config.addinivalue_line("markers", marker)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self.item = item
        if item.get_closest_marker("oop_inline"):
            self._test_scopes.append(OptionsScope(Options(workers=0)).open())
        if item.get_closest_marker("oop_ignore") or self.options.ignore is not None:
            self._test_scopes.append(self._create_policy_scope(item).open())

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        """Set up a shared fixture under its own node's policy, so that test order is irrelevant."""
        __tracebackhide__ = True
        marker = self.item and self.item.get_closest_marker("oop_ignore")
        if not marker or request.node.get_closest_marker("oop_ignore") is marker:
            return (yield)
        with self._create_policy_scope(request.node):
            return (yield)

    def _create_policy_scope(self, node: pytest.Item | pytest.Collector) -> scope.Scope:
        from oop_engine.capture.policy import Policy
        from oop_engine.driver.policy_scope import PolicyScope

        marker = node.get_closest_marker("oop_ignore")
        if marker is None:
            return PolicyScope(
                Policy.parse_limit(self.options.ignore) if self.options.ignore else Policy()
            )
        is_text = marker.args and isinstance(marker.args[0], str)
        create_policy = Policy.parse_limit if is_text else Policy.create_relaxed
        return PolicyScope(create_policy(*marker.args, **marker.kwargs))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        while call.when == "teardown" and self._test_scopes:
            self._test_scopes.pop().close()
