"""The Sail backend, which runs DataFrames without a JVM on an in-process server."""

import importlib.util
import os
import sys
import zoneinfo
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata
from typing import Any

from oop_engine.errors import OopError
from oop_engine.monkeypatch import PatchStack
from pytest_oop.options import Options
from pytest_oop.spark.instrumentation import enable_spark_capture
from pytest_oop.spark.internals.sessions import create_connect_session
from pytest_oop.spark.session.session_state import mark_sail_session

SUPPORTED_PYSPARK_VERSIONS = ("4.1", "4.2")
"""The PySpark versions that Sail accepts. The `sail` extra pins the same."""


class SailBackend:
    def __init__(self, options: Options) -> None:
        self._settings = _get_time_zone_settings() | dict(options.spark_conf)
        self._server: Any = None
        self._sessions: list[Any] = []

    def context(self) -> Any:
        from oop_engine.api.context import Context

        return Context("local[2]")

    @contextmanager
    def session(self) -> Iterator[Any]:
        """Yield a new session. Sail sessions are cheap, so each test has its own."""
        with enable_spark_capture(), PatchStack() as patches:
            patches.set_item(os.environ, "SPARK_CONNECT_MODE_ENABLED", "1")
            session = self.create_session({})
            try:
                yield session
            finally:
                session.stop()

    def create_session(self, settings: Mapping[str, Any]) -> Any:
        """Create a session with `settings`, starting the server on first use."""
        if self._server is None:
            _check_sail_installed()
            from pysail.spark import SparkConnectServer

            self._server = SparkConnectServer("127.0.0.1", 0)
            self._server.start()
        host, port = self._server.listening_address
        session = create_connect_session(f"sc://{host}:{port}")
        self._sessions = [existing for existing in self._sessions if not existing.is_stopped]
        self._sessions.append(session)
        mark_sail_session(session)
        for name, value in {**self._settings, **settings}.items():
            session.conf.set(name, value)
        return session

    def close(self) -> None:
        while self._sessions:  # At exit, an open session would retry the server for minutes.
            self._sessions.pop().stop()
        if self._server is not None:
            self._server.stop()
            self._server = None


def _get_time_zone_settings() -> dict[str, str]:
    """Sail ignores `TZ`, which Python and a JVM obey."""
    time_zone = os.environ.get("TZ", "").removeprefix(":")
    is_known = time_zone and time_zone in zoneinfo.available_timezones()
    return {"spark.sql.session.timeZone": time_zone} if is_known else {}


def _check_sail_installed() -> None:
    if sys.version_info >= (3, 15) and importlib.util.find_spec("pysail") is None:
        raise OopError("DataFrames without a JVM need Sail, and Sail needs Python 3.14")
    install_hint = "pip install 'pytest-oop[sail]', in an environment without another PySpark"
    try:
        metadata.version("pysail")
        from pyspark import __version__
    except ImportError:
        raise OopError(f"DataFrames without a JVM need Sail: {install_hint}") from None
    if ".".join(__version__.split(".")[:2]) not in SUPPORTED_PYSPARK_VERSIONS:
        raise OopError(
            f"Sail accepts the PySpark {' and '.join(SUPPORTED_PYSPARK_VERSIONS)} clients, "
            f"got {__version__}: {install_hint}"
        )
