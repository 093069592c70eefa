"""Intercepts DataFrame writers, so that no target is touched before the limits are checked."""

from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from oop_engine.attached_state import StateKey
from oop_engine.monkeypatch import PatchStack
from pytest_oop.spark.actions.submissions import DataFrameAction
from pytest_oop.spark.dataframe.cache_invalidation import persist_temporarily
from pytest_oop.spark.internals import Method
from pytest_oop.spark.internals.dataframes import SqlClasses
from pytest_oop.spark.search.collector import TableWrite
from pytest_oop.spark.session.submission import is_policy_relaxed, should_observe_action

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_WRITE_METHODS = (
    *("save", "csv", "jdbc", "json", "orc", "parquet", "text", "xml", "insertInto", "saveAsTable"),
    *("append", "create", "createOrReplace", "overwrite", "overwritePartitions", "replace"),
)
_SETTING_METHODS = (
    *("bucketBy", "clusterBy", "format", "mode", "option", "options", "partitionBy", "sortBy"),
    *("partitionedBy", "tableProperty", "using", "withSchemaEvolution"),
)


class _WriterCall(NamedTuple):
    method: Method
    args: tuple[object, ...]
    kwargs: dict[str, object]


class _WriterHistory(NamedTuple):
    dataframe: DataFrame
    calls: list[_WriterCall]
    """The call that created the writer, then those that configured it."""

    def create_writer(self, dataframe: DataFrame) -> object:
        """Return a writer of `dataframe` with the same settings."""
        writer: object = dataframe
        for method, args, kwargs in self.calls:
            writer = method(writer, *args, **kwargs)
        return writer


_HISTORY_KEY = StateKey[_WriterHistory]("writer_history")


def instrument_writers(patches: PatchStack, classes: SqlClasses) -> None:
    patches.wrap_methods(classes.dataframe, ("write", "writeTo"), _intercept_creation)
    for writer_class in classes.writers:
        patches.wrap_methods(writer_class, _SETTING_METHODS, _intercept_setting)
        patches.wrap_methods(writer_class, _WRITE_METHODS, _intercept_write)


def _intercept_creation(
    original: Method, dataframe: DataFrame, /, *args: object, **kwargs: object
) -> object:
    writer = original(dataframe, *args, **kwargs)
    _HISTORY_KEY.set(writer, _WriterHistory(dataframe, [_WriterCall(original, args, kwargs)]))
    return writer


def _intercept_setting(
    original: Method, writer: object, /, *args: object, **kwargs: object
) -> object:
    result = original(writer, *args, **kwargs)
    if history := _HISTORY_KEY.get(writer):
        history.calls.append(_WriterCall(original, args, kwargs))
    return result


def _intercept_write(
    original: Method, writer: object, /, *args: object, **kwargs: object
) -> object:
    """Under a relaxed policy, compute and persist the rows first, and only then write them."""
    history = _HISTORY_KEY.get(writer)
    if history is None or not should_observe_action():
        return original(writer, *args, **kwargs)

    def write_rows(dataframe: DataFrame) -> object:
        is_rewritten = dataframe is not history.dataframe
        return original(
            history.create_writer(dataframe) if is_rewritten else writer, *args, **kwargs
        )

    with DataFrameAction(history.dataframe) as action:
        if is_policy_relaxed():
            action.run_job(partial(_materialize_rows, action))
            action.can_rewrite = False  # By the time that the write fails, it has begun.
        if original.__name__ in ("insertInto", "saveAsTable"):
            name = args[0] if args else kwargs.get("tableName") or kwargs.get("name")
            session = history.dataframe.sparkSession
            action.table_write = TableWrite(session, original.__name__, str(name))
        return action.run_job(write_rows)


def _materialize_rows(action: DataFrameAction, dataframe: DataFrame) -> None:
    action.enter_context(persist_temporarily(dataframe))()
