"""Intercepts the DataFrame and writer methods that run a job, on classic Spark and Connect."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import TYPE_CHECKING, NoReturn

from oop_engine import scope
from oop_engine.errors import Unsupported
from oop_engine.monkeypatch import PatchStack
from pytest_oop.spark.actions.submissions import (
    DataFrameAction,
    create_dataframe_submission,
    create_query_submission,
)
from pytest_oop.spark.actions.writers import instrument_writers
from pytest_oop.spark.dataframe import cache_invalidation
from pytest_oop.spark.dataframe.udf_collector import UdfCollector
from pytest_oop.spark.dataframe.udfs import wrap_foreach_function
from pytest_oop.spark.internals import Method
from pytest_oop.spark.internals.dataframes import SqlClasses, get_grouped_dataframe
from pytest_oop.spark.internals.physical_plan import retains_intermediate_rows
from pytest_oop.spark.query import sql_commands, views
from pytest_oop.spark.query.methods import CHECKPOINT_METHODS
from pytest_oop.spark.query.steps import QueryStep, get_step
from pytest_oop.spark.rdd.rdd_collector import attach_udf_report
from pytest_oop.spark.rdd.rdd_lineage import get_lineage_node, is_rdd
from pytest_oop.spark.search.collector import SearchTarget, TableWrite
from pytest_oop.spark.session.submission import is_policy_relaxed, should_observe_action

if TYPE_CHECKING:
    from pyspark import RDD
    from pyspark.sql import DataFrame, GroupedData, SparkSession

_COLUMN_SUBSET_ACTIONS = ("approxQuantile", "corr", "cov", "crosstab", "freqItems")
_PARTIAL_SCAN_ACTIONS = ("first", "head", "isEmpty", "show", "tail", "take")
_ROW_COUNT_ACTIONS = ("count", "isEmpty")
ACTION_METHODS = (
    *("collect", "count", "toArrow", "toPandas", "transpose"),
    *_PARTIAL_SCAN_ACTIONS,
    *_COLUMN_SUBSET_ACTIONS,
)


def instrument_actions(patches: PatchStack, classes: SqlClasses) -> None:
    dataframe, reject_only = classes.dataframe, partial(_reject_under_ignore, _call_original)
    patches.wrap_methods(dataframe, ACTION_METHODS, run_action)
    patches.wrap_methods(dataframe, "toLocalIterator", _intercept_local_iterator)
    patches.wrap_methods(
        dataframe, CHECKPOINT_METHODS, partial(_reject_under_ignore, _intercept_checkpoint)
    )
    patches.wrap_methods(dataframe, "mergeInto", reject_only)
    instrument_writers(patches, classes)
    patches.wrap_methods(classes.stream_writer, ("start", "toTable"), reject_only)
    patches.wrap_methods(classes.session, "sql", _intercept_sql)
    cache_invalidation.track_caches(patches, classes)


def instrument_implicit_actions(patches: PatchStack, classes: SqlClasses) -> None:
    """Intercept the classic methods that run jobs implicitly.

    They execute the stages of an adaptive plan, or infer columns and their types.
    """
    patches.wrap_methods(classes.dataframe, ("rdd", "toJSON"), _intercept_rdd_conversion)
    patches.wrap_methods(classes.dataframe, "toPandas", _suppress_error_warning)
    patches.wrap_methods(classes.grouped_data, "pivot", _intercept_pivot)
    patches.wrap_methods(classes.reader, ("csv", "json", "xml"), _intercept_read)


def _suppress_error_warning(original: Method, /, *args: object, **kwargs: object) -> object:
    """Before `toPandas` raises, it warns with the text of the error, which is not redacted."""
    with warnings.catch_warnings():
        if should_observe_action():
            warnings.filterwarnings("ignore", "toPandas attempted .* has reached the error below")
        return original(*args, **kwargs)


def _call_original(original: Method, /, *args: object, **kwargs: object) -> object:
    return original(*args, **kwargs)


def run_action(
    original: Method, dataframe: DataFrame, /, *args: object, **kwargs: object
) -> object:
    if not should_observe_action():
        return original(dataframe, *args, **kwargs)
    method = original.__name__
    is_partial = method in _PARTIAL_SCAN_ACTIONS or method in _COLUMN_SUBSET_ACTIONS
    partial_scan = repr((method, args, kwargs)) if is_partial else ""
    with DataFrameAction(dataframe, partial_scan, method in _ROW_COUNT_ACTIONS) as action:
        return action.run_job(lambda current: original(current, *args, **kwargs))


def intercept_foreach(original: Method, dataframe: DataFrame, f: Callable[..., object]) -> object:
    """Run Connect's `foreach` as an action on `dataframe`, so that no search calls `f` again.

    PySpark implements it as a `collect` of a query that calls `f`.
    """
    job = partial(
        original, dataframe, wrap_foreach_function(original.__name__, f, dataframe.sparkSession)
    )
    if not should_observe_action():
        return job()
    return create_dataframe_submission(dataframe).run_job(job)


def _intercept_local_iterator(
    original: Method, dataframe: DataFrame, /, *args: object, **kwargs: object
) -> Iterator[object]:
    job: partial[Iterator[object]] = partial(original, dataframe, *args, **kwargs)
    if not should_observe_action():
        return job()
    if not is_policy_relaxed():
        return create_dataframe_submission(dataframe, original.__name__).run_iterator_job(job)
    with DataFrameAction(dataframe, original.__name__) as action:
        return iter(action.run_job(lambda current: list(original(current, *args, **kwargs))))


def _intercept_checkpoint(
    original: Method, dataframe: DataFrame, /, *args: object, **kwargs: object
) -> DataFrame:
    job: partial[DataFrame] = partial(original, dataframe, *args, **kwargs)
    if not should_observe_action():
        return job()
    checkpointed = create_dataframe_submission(dataframe).run_job(job)
    if not (args[0] if args else kwargs.get("eager", True)):
        cache_invalidation.register_lazy_checkpoint(dataframe, checkpointed)
    return checkpointed


def _intercept_rdd_conversion(
    original: Method, dataframe: DataFrame, /, *args: object, **kwargs: object
) -> object:
    job = partial(original, dataframe, *args, **kwargs)
    submission = create_dataframe_submission(dataframe) if should_observe_action() else None
    rdd = submission.run_job(job) if submission else job()
    if is_rdd(rdd):
        node = get_lineage_node(rdd)
        node.query_step, node.is_stored = get_step(dataframe), retains_intermediate_rows(dataframe)
        if submission and node.is_stored:
            for report in submission.get_collector(UdfCollector).reports:
                attach_udf_report(node, report.task_report, submission.action.lineage)
    return rdd


def _intercept_pivot(
    original: Method, grouped_data: GroupedData, /, *args: object, **kwargs: object
) -> object:
    job = partial(original, grouped_data, *args, **kwargs)
    if not should_observe_action():
        return job()
    dataframe = get_grouped_dataframe(grouped_data)
    return create_dataframe_submission(dataframe, repr(("pivot", args, kwargs))).run_job(job)


def _intercept_read(
    original: Method, reader: object, /, path: RDD[str], *args: object, **kwargs: object
) -> object:
    job = partial(original, reader, path, *args, **kwargs)
    if not (is_rdd(path) and should_observe_action()):
        return job()
    return create_query_submission(path.context, tuple).run_job(job)


def _raise_unsupported_under_ignore(operation: str) -> NoReturn:
    raise Unsupported(
        f"{operation} cannot run under ignore, because it stores rows before the limit can be "
        "checked: call it outside the oop.ignore block, or write with DataFrame.write"
    )


def _reject_under_ignore(
    interceptor: Method, original: Method, owner: object, /, *args: object, **kwargs: object
) -> object:
    if is_policy_relaxed():
        _raise_unsupported_under_ignore(f"{type(owner).__name__}.{original.__name__}")
    return interceptor(original, owner, *args, **kwargs)


def _intercept_sql(
    original: Method, session: SparkSession, /, sqlQuery: str, *args: object, **kwargs: object
) -> object:
    """Run `session.sql`, which executes a command immediately.

    Under a relaxed policy, a recognized write is rejected. Any other command uses the strict
    policy.
    """
    job = partial(original, session, sqlQuery, *args, **kwargs)
    keyword = sql_commands.find_write_keyword(sqlQuery)
    if keyword and is_policy_relaxed():
        _raise_unsupported_under_ignore(f"{keyword} in SQL")
    if should_observe_action():
        get_outputs = cache(partial(_list_command_inputs, session, sqlQuery))
        write = TableWrite(session, "sql", sqlQuery) if keyword else None
        target = SearchTarget(get_outputs, write=write)
        submission = create_query_submission(
            session, get_outputs, is_strict=True, search_target=target
        )
        result = submission.run_job(job)
    else:
        result = job()
    if (table_name := sql_commands.find_cached_table(sqlQuery)) is not None:
        cache_invalidation.register_cached_table(session, table_name)
    return result


def _list_command_inputs(session: SparkSession, text: str) -> list[QueryStep]:
    """Return the query whose result the command `text` stores, or else all that it might read."""
    with suppress(Exception), scope.SparkCaptureScope(is_enabled=False):
        if query_text := sql_commands.find_source_query(text):
            return [get_step(session.sql(query_text))]
    return list(views.get_views(session).values())
