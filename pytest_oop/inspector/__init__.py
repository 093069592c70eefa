"""The live inspector: a web page and a JSON API that show the embedded engine's running jobs."""

from contextlib import AbstractContextManager, nullcontext

from oop_engine import scope
from oop_engine.driver.action import Action
from oop_engine.runtime.scheduler.job_listener import JobListener, JobListenerFactory
from pytest_oop.inspector.job_registry import JobRegistry
from pytest_oop.inspector.server import InspectorServer


class Inspector(JobListenerFactory):
    """Serves on `port` from construction until `close`. Port 0 selects any free port."""

    def __init__(self, port: int) -> None:
        self._job_registry = JobRegistry()
        try:
            self._server = InspectorServer(port, self._job_registry)
        except BaseException:
            self._job_registry.close()
            raise
        self.url = self._server.url

    def create_listener(self, action: Action) -> JobListener:
        return self._job_registry.register_job(action)

    def close(self) -> None:
        super().close()
        self._server.stop_serving()
        self._job_registry.close()


def open_inspector(port: int) -> AbstractContextManager[object]:
    """Start an inspector on `port` and print its URL, unless an inspector is already open."""
    if scope.get_innermost_scope(Inspector):
        return nullcontext()
    inspector = Inspector(port)
    scope.get_settings().host.write_line(f"pytest-oop inspector: {inspector.url}")
    return inspector
