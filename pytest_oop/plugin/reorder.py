"""Implements `--oop-reorder`, with one seed per run that is printed with every failure."""

from collections.abc import Generator
from typing import Protocol

import pytest

from oop_engine import scope


class _XdistWorker(Protocol):
    workerinput: dict[str, object]


class ReorderPlugin(scope.Scope):
    """Applies `seed`, sends it to xdist workers and adds it to failed reports."""

    def __init__(self, config: pytest.Config, seed: int) -> None:
        self._seed = getattr(config, "workerinput", {}).get("oop_reorder", seed)
        config.add_cleanup(self.open().close)

    def override_settings(self, settings: scope.Settings) -> scope.Settings:
        return settings._replace(reorder_seed=self._seed)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: _XdistWorker) -> None:
        node.workerinput["oop_reorder"] = self._seed

    def pytest_report_header(self) -> str:
        return f"oop: --oop-reorder={self._seed}"

    @pytest.hookimpl(specname="pytest_runtest_logreport", wrapper=True, tryfirst=True)
    def pytest_add_seed(self, report: pytest.TestReport) -> Generator[None]:
        title = "orders that Spark leaves open were varied"
        add_section = getattr(report.longrepr, "addsection", None)
        # A report with a `node` comes from an xdist worker, which has added the section already.
        if report.failed and add_section and not hasattr(report, "node"):
            add_section(title, f"reproduce it:  pytest --oop-reorder={self._seed}")
        yield
