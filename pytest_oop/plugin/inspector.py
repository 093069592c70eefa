"""Implements `--oop-inspect`, which starts one inspector in each process that runs tests."""

import pytest

from oop_engine import scope
from oop_engine.errors import OopError
from pytest_oop.inspector import Inspector


class InspectorPlugin:
    """Opens the inspector for the session, on `port` plus the xdist worker's index."""

    def __init__(self, port: int) -> None:
        self._port = port

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        """Open the inspector and print its URL. `-q` would skip `pytest_report_header`."""
        config, host = session.config, scope.get_settings().host
        if config.pluginmanager.has_plugin("dsession"):  # xdist's controller runs no jobs.
            return
        worker_id = getattr(config, "workerinput", {}).get("workerid", "")
        worker_index = worker_id.removeprefix("gw")
        port_offset = int(worker_index) if worker_index.isdecimal() else 0
        try:
            inspector = Inspector(self._port and self._port + port_offset).open()
        except OopError as error:
            if not worker_id:
                raise pytest.UsageError(f"--oop-inspect: {error}") from None
            # If this raised, xdist would only start another worker.
            host.write_line(f"--oop-inspect on {worker_id}: {error}")
            return
        config.add_cleanup(inspector.close)
        host.write_line(f"pytest-oop inspector{worker_id and f' of {worker_id}'}: {inspector.url}")
