"""Records each public DataFrame call as a step, at the moment that the user makes it.

Recording reads nothing from Spark, and only keeps references that Spark's own plan keeps.
"""

import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from oop_engine.attached_state import StateKey
from oop_engine.introspection import get_call_site
from oop_engine.monkeypatch import PatchStack
from pytest_oop.spark.internals import Method
from pytest_oop.spark.internals.dataframes import DataFrameHandle, SqlClasses
from pytest_oop.spark.query import methods, views
from pytest_oop.spark.query.steps import (
    STEP_KEY,
    FileSource,
    MethodCall,
    ParentReference,
    QueryStep,
    QueryStepKind,
    create_opaque_step,
    get_step,
    map_arguments,
)

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

FILE_FORMATS = ("csv", "json", "orc", "parquet", "text", "xml")

type _Record = Callable[[Any, MethodCall, Any], None]
"""Takes the object whose method was called, the call, and its result."""


class _Grouping(NamedTuple):
    """The calls that led to a `GroupedData`."""

    calls: tuple[MethodCall, ...]
    parents: tuple[QueryStep, ...]


class _RecorderThreadState(threading.local):
    is_in_call = False
    """PySpark implements some methods with others, and only the outermost is the user's."""


_thread_state = _RecorderThreadState()
_GROUPING_KEY = StateKey[_Grouping]("grouping")
_FILE_SOURCE_KEY = StateKey[FileSource]("file_source")


def install_call_recorder(patches: PatchStack, classes: SqlClasses) -> None:
    """Patch `classes`, which are those of classic Spark or of Connect."""

    def patch(owner: type, names: Iterable[str], record: _Record) -> None:
        for name in names:
            patches.wrap_methods(owner, name, partial(_call_and_record, record, name))

    replace = partial(_replace_dataframes, classes.dataframe)
    patch(classes.dataframe, methods.DATAFRAME_RULES, partial(_record_transformation, replace))
    patch(classes.dataframe, methods.OPAQUE_METHODS, partial(_record_opaque_call, replace))
    patch(classes.dataframe, methods.CHECKPOINT_METHODS, _record_opaque_source)
    patch(classes.dataframe, methods.GROUPING_METHODS, _record_grouping)
    patch(classes.grouped_data, ("pivot", "cogroup"), _record_grouping)
    grouped_methods = (*methods.GROUPED_RULES, *methods.OPAQUE_GROUPED_METHODS)
    patch(classes.grouped_data, grouped_methods, _record_grouped_call)
    patch(classes.cogrouped_data, ("applyInArrow", "applyInPandas"), _record_grouped_call)
    patch(classes.reader, ("format", "option", "options", "schema"), _record_reader_setting)
    patch(classes.reader, ("load", *FILE_FORMATS), _record_read)
    patch(classes.reader, ("changes", "jdbc"), _record_opaque_source)
    patch(classes.reader, ("table",), _record_table)
    patch(classes.session, ("table",), _record_table)
    patch(classes.session, ("createDataFrame", "emptyDataFrame", "range"), _record_local_source)
    patch(classes.session, ("sql",), partial(_record_sql, replace))
    views.install_view_tracker(patches, classes)


def install_broadcast_recorder(patches: PatchStack) -> None:
    """Record `functions.broadcast` as the hint that it is. On classic Spark it calls no method."""
    from pyspark.sql import functions

    def record_hint(owner: DataFrame, call: MethodCall, result: DataFrame) -> None:
        calls = (MethodCall("hint", ("broadcast",)),)
        _attach_step(result, QueryStepKind.ANNOTATE, calls, [get_step(owner)])

    def intercept_broadcast(original: Method, df: DataFrame) -> object:
        return _call_and_record(record_hint, "broadcast", original, df)

    patches.wrap_methods(functions, "broadcast", intercept_broadcast)


def _call_and_record(
    record: _Record,
    method: str,
    original: Method,
    owner: object,
    /,
    *args: object,
    **kwargs: object,
) -> object:
    if _thread_state.is_in_call:
        return original(owner, *args, **kwargs)
    _thread_state.is_in_call = True
    try:
        result = original(owner, *args, **kwargs)
    finally:
        _thread_state.is_in_call = False
    with suppress(Exception):  # A mock may lack a plan. A result without a step is opaque.
        record(owner, MethodCall(method, args, kwargs), result)
    return result


type _Replace = Callable[[MethodCall, list[QueryStep]], MethodCall]


def _replace_dataframes(
    dataframe_class: type[DataFrame], call: MethodCall, parents: list[QueryStep]
) -> MethodCall:
    """Return `call` with references in place of DataFrames, whose steps are added to `parents`."""

    def replace_dataframe(value: object) -> object:
        if not isinstance(value, dataframe_class):
            return value
        parents.append(get_step(value))
        return ParentReference(len(parents) - 1)

    return map_arguments(call, replace_dataframe)


def _attach_step(
    dataframe: DataFrame,
    kind: QueryStepKind,
    calls: tuple[MethodCall, ...] = (),
    parents: Iterable[QueryStep] = (),
    label: str = "",
) -> QueryStep:
    handle = DataFrameHandle(dataframe)
    step = QueryStep(kind, calls, tuple(parents), get_call_site(), handle, label)
    STEP_KEY.set(dataframe, step)
    return step


def _record_transformation(
    replace: _Replace, owner: DataFrame, call: MethodCall, result: DataFrame | list[DataFrame]
) -> None:
    parents = [get_step(owner)]
    calls, kind = (replace(call, parents),), methods.DATAFRAME_RULES[call.method].kind
    if isinstance(result, list):
        for index, dataframe in enumerate(result):
            _attach_step(dataframe, kind, calls, parents).output_index = index
    elif result is not owner:
        _attach_step(result, kind, calls, parents)


def _record_opaque_call(
    replace: _Replace, owner: DataFrame, call: MethodCall, result: DataFrame
) -> None:
    parents = [get_step(owner)]
    replace(call, parents)
    _attach_opaque_step(result, call, parents)


def _record_opaque_source(owner: object, call: MethodCall, result: DataFrame) -> None:
    _attach_opaque_step(result, call)


def _attach_opaque_step(
    dataframe: DataFrame, call: MethodCall, parents: Iterable[QueryStep] = ()
) -> None:
    reason = f"rows cannot be followed through {call.method}()"
    STEP_KEY.set(dataframe, create_opaque_step(dataframe, f"{call.method}()", reason, (*parents,)))


def _record_grouping(owner: DataFrame, call: MethodCall, result: object) -> None:
    is_first = call.method in methods.GROUPING_METHODS
    grouping = _Grouping((), (get_step(owner),)) if is_first else _GROUPING_KEY.get(owner)
    if grouping is None:
        return
    parents = grouping.parents
    if call.method == "cogroup":
        (other,) = (*call.args, *call.kwargs.values())
        if (other_grouping := _GROUPING_KEY.get(other)) is None:
            return
        parents, call = parents + other_grouping.parents, MethodCall(call.method)
    calls = (*grouping.calls, map_arguments(call, lambda value: value))
    _GROUPING_KEY.set(result, _Grouping(calls, parents))


def _record_grouped_call(owner: object, call: MethodCall, result: DataFrame) -> None:
    if (grouping := _GROUPING_KEY.get(owner)) is None:
        return
    if rule := methods.GROUPED_RULES.get(call.method):
        calls = (*grouping.calls, map_arguments(call, lambda value: value))
        _attach_step(result, rule.kind, calls, grouping.parents)
    else:
        _attach_opaque_step(result, call, grouping.parents)


def _update_file_source(reader: object, call: MethodCall) -> FileSource:
    """Add the arguments of `call` to the settings of `reader`, which keeps them for later reads."""
    arguments = methods.bind_reader_arguments(call)
    source = _FILE_SOURCE_KEY.get(reader) or FileSource()
    file_format = call.method if call.method in FILE_FORMATS else arguments.pop("format", None)
    file_format = arguments.pop("source", file_format)
    if call.method == "option":
        arguments = {str(arguments["key"]): arguments["value"]}
    paths = arguments.pop("path", None) or arguments.pop("paths", ())
    schema = arguments.pop("schema", None)
    options = {name.lower(): value for name, value in arguments.items() if value is not None}
    source = FileSource(
        str(file_format).lower() if file_format else source.format,
        tuple(map(str, paths if isinstance(paths, list | tuple) else [paths])) or source.paths,
        {**source.options, **options},
        source.schema if schema is None else schema,
    )
    _FILE_SOURCE_KEY.set(reader, source)
    return source


def _record_reader_setting(reader: object, call: MethodCall, result: object) -> None:
    _update_file_source(reader, call)


def _record_read(reader: object, call: MethodCall, result: DataFrame) -> None:
    path = call.args[0] if call.args else call.kwargs.get("path")
    if not isinstance(path, str | list | None):  # An RDD or a DataFrame of lines.
        _attach_opaque_step(result, MethodCall(f"read.{call.method}"))
        return
    source = _update_file_source(reader, call)
    file_name = os.path.basename(source.paths[0].rstrip("/")) if source.paths else ""
    label = f"read.{source.format or call.method}({file_name})"
    _attach_step(result, QueryStepKind.FILE_SOURCE, label=label).file_source = source


def _record_table(owner: object, call: MethodCall, result: DataFrame) -> None:
    name = str(next(iter((*call.args, *call.kwargs.values())))).replace("`", "")
    if view := views.get_views(result.sparkSession).get(name.lower()):
        calls = (MethodCall("alias", (name.rpartition(".")[2],)),)
        step = _attach_step(result, QueryStepKind.ANNOTATE, calls, [view], f"table({name})")
        views.track_view_references(step, {name.lower(): view})
    else:
        STEP_KEY.set(result, views.create_table_step(result, name))


def _record_local_source(session: object, call: MethodCall, result: DataFrame) -> None:
    data = call.args[0] if call.args else call.kwargs.get("data")
    if hasattr(type(data), "mapPartitions"):
        reason = "its rows come from an RDD"
        STEP_KEY.set(result, create_opaque_step(result, "createDataFrame(rdd)", reason))
    else:
        _attach_step(result, QueryStepKind.LOCAL_SOURCE, label=f"{call.method}()")


def _record_sql(
    replace: _Replace, session: SparkSession, call: MethodCall, result: DataFrame
) -> None:
    parents: list[QueryStep] = []
    step = _attach_step(result, QueryStepKind.SQL, (replace(call, parents),), parents, "sql()")
    step.views = views.get_views(session)
    views.track_sql_command(session, step)
