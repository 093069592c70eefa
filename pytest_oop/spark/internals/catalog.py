"""Reads and resets the settings and the catalog of a classic session, in few calls to the JVM."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from oop_engine.runtime.formats.input_splits import convert_url_to_path
from pytest_oop.spark.internals.jvm import JavaObject

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


def get_settings_fingerprint(session: SparkSession) -> str:
    """Return a string that changes with any setting of `session`; far faster than `getAll`."""
    return str(session._jsparkSession.conf().getAll().toString())


def reset_classic_catalog(session: SparkSession) -> None:
    catalog = session._jsparkSession.sessionState().catalog()
    catalog.clearTempTables()
    catalog.globalTempViewManager().clear()
    if catalog.getCurrentDatabase() != "default":
        session.catalog.setCurrentDatabase("default")


def drop_tables(session: SparkSession, warehouse: Path) -> None:
    """Drop every table of `session`, and the databases located in `warehouse`.

    Other databases are kept, because dropping one would delete the contents of its directory.
    """

    def iter_names(scala_sequence: JavaObject) -> Iterator[str]:
        return filter(None, scala_sequence.mkString("\n").split("\n"))

    catalog = session._jsparkSession.sessionState().catalog()
    external_catalog = catalog.externalCatalog()
    for database in iter_names(external_catalog.listDatabases()):
        for table in iter_names(external_catalog.listTables(database)):
            external_catalog.dropTable(database, table, True, False)
            catalog.invalidateAllCachedTables()
        if database != "default":
            location_url = external_catalog.getDatabase(database).locationUri().toString()
            location = Path(convert_url_to_path(location_url))
            if location.parent == warehouse:
                external_catalog.dropDatabase(database, True, True)
