"""Restores the shared Spark session to its initial state after each test."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from pytest_oop.spark.dataframe.cache_invalidation import clear_caches
from pytest_oop.spark.internals.catalog import (
    drop_tables,
    get_settings_fingerprint,
    reset_classic_catalog,
)
from pytest_oop.spark.internals.sessions import is_connect
from pytest_oop.spark.query.views import clear_views


class SessionBaseline:
    """The initial settings of a session."""

    def __init__(self, session: Any, warehouse: Path | None) -> None:
        """`warehouse` is given only if it is temporary and no persistent catalog refers to it."""
        self._session = session
        self._warehouse = warehouse
        self._is_connect = is_connect(session)
        self._settings = dict(session.conf.getAll)
        self._settings_fingerprint = self._get_settings_fingerprint()

    def _get_settings_fingerprint(self) -> str | None:
        return None if self._is_connect else get_settings_fingerprint(self._session)

    def restore_session(self) -> None:
        """Stop streams, drop caches, views and `warehouse` tables, and restore the settings."""
        session = self._session
        for query in session.streams.active:
            query.stop()
        clear_caches(session)
        clear_views(session)
        if self._is_connect:
            for view in session.sql("SHOW VIEWS IN global_temp").collect():
                drop_method_name = "dropGlobalTempView" if view.namespace else "dropTempView"
                getattr(session.catalog, drop_method_name)(view.viewName)
            session.catalog.setCurrentDatabase("default")
        else:
            reset_classic_catalog(session)
        if self._warehouse is not None:
            drop_tables(session, self._warehouse)
        if self._is_connect or self._get_settings_fingerprint() != self._settings_fingerprint:
            current_settings = dict(session.conf.getAll)
            for name in current_settings.keys() - self._settings.keys():
                with suppress(Exception):  # Spark adds some settings that cannot be unset.
                    session.conf.unset(name)
            for name, value in self._settings.items():
                if current_settings.get(name) != value:
                    session.conf.set(name, value)
            self._settings_fingerprint = self._get_settings_fingerprint()
