"""Invalidates Spark caches that hold the nulls of ignored UDF calls when their scope exits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from oop_engine import scope
from oop_engine.attached_state import StateKey
from oop_engine.driver.action import Action
from oop_engine.driver.policy_scope import PolicyScope
from oop_engine.errors import Unsupported
from oop_engine.monkeypatch import PatchStack
from pytest_oop.spark.dataframe.udf_calls import may_run_python
from pytest_oop.spark.dataframe.udf_collector import UdfCollector, UdfReport
from pytest_oop.spark.internals import Method, physical_plan, sessions
from pytest_oop.spark.internals.dataframes import SqlClasses, reset_query_execution
from pytest_oop.spark.internals.sessions import SparkOwner, get_context_or_client
from pytest_oop.spark.query.model import Query
from pytest_oop.spark.query.steps import QueryStep, get_step
from pytest_oop.spark.session.collector import Collector
from pytest_oop.spark.session.session_state import is_sail

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_REGISTRY_KEY = StateKey["_CacheRegistry"]("cache_registry")


class _CacheRegistry:
    """The cached DataFrames of one `SparkContext` or Connect client."""

    def __init__(self) -> None:
        self.dataframes: dict[int, DataFrame] = {}
        self.has_cached_data = False
        self.has_unresolved_table = False
        """Whether a table was cached under a name that could not be resolved."""
        self.has_unchecked_skips = False
        """Whether rows were skipped outside a relaxed policy, and so not checked against a limit.
        """
        self.lazy_checkpoint_ids: set[int] = set()


def _get_cache_registry(session: SparkOwner) -> _CacheRegistry:
    return _REGISTRY_KEY.ensure(get_context_or_client(session), _CacheRegistry)


def track_caches(patches: PatchStack, classes: SqlClasses) -> None:
    patches.wrap_methods(
        classes.dataframe, ("cache", "persist", "unpersist"), _intercept_persistence
    )
    patches.wrap_methods(classes.catalog, "cacheTable", _intercept_cache_table)


def _intercept_persistence(
    original: Method, dataframe: DataFrame, *args: object, **kwargs: object
) -> object:
    dataframes = _get_cache_registry(dataframe.sparkSession).dataframes
    _get_cache_registry(dataframe.sparkSession).has_cached_data = True
    if original.__name__ == "unpersist":
        dataframes.pop(id(dataframe), None)
    else:
        dataframes[id(dataframe)] = dataframe
    return original(dataframe, *args, **kwargs)


def register_cached_table(session: SparkOwner, table_name: str) -> None:
    """Register the table or view `table_name`, which has just been cached."""
    _get_cache_registry(session).has_cached_data = True
    try:
        dataframe = session.table(table_name)
        dataframe.columns  # noqa: B018 (Connect resolves the name lazily)
        _get_cache_registry(session).dataframes[id(dataframe)] = dataframe
    except Exception:
        _get_cache_registry(session).has_unresolved_table = True


def _intercept_cache_table(
    original: Method, catalog: SparkOwner, tableName: str, *args: object, **kwargs: object
) -> None:
    original(catalog, tableName, *args, **kwargs)
    register_cached_table(sessions.get_session(catalog), tableName)


def clear_caches(session: SparkOwner) -> None:
    session.catalog.clearCache()
    registry = _get_cache_registry(session)
    registry.dataframes = {
        key: dataframe
        for key, dataframe in registry.dataframes.items()
        if dataframe.sparkSession is not session
    }


def list_cached_steps(session: SparkOwner) -> set[QueryStep]:
    return set(map(get_step, _get_cache_registry(session).dataframes.values()))


def register_lazy_checkpoint(dataframe: DataFrame, checkpointed: DataFrame) -> None:
    if not sessions.is_connect(dataframe) and _may_run_python(dataframe):
        registry = _get_cache_registry(dataframe.sparkSession)
        registry.lazy_checkpoint_ids |= physical_plan.get_leaf_rdds(checkpointed).keys()


class _CacheInvalidator:
    """A scope's cleanup: invalidates the caches of one Spark that its ignored rows may taint."""

    def __init__(self, owner: SparkOwner) -> None:
        self.dataframes: dict[int, DataFrame] = {}
        self.has_ignored_records = False
        self.cached_reports: list[UdfReport] = []
        """The reports of the actions that ran while a DataFrame was cached."""
        self.clean_ids: set[int] = set()
        """The ids of the cached DataFrames that were materialized before any row was ignored."""
        self._owner = owner

    def __call__(self) -> None:
        if self.has_ignored_records:
            _invalidate_caches(self._owner, self.clean_ids)
            for dataframe in self.dataframes.values():
                call_ignoring_errors(reset_query_execution, dataframe)


class CacheGuard(Collector):
    """Keeps the ignored rows of an action, on `dataframe` if given, from outliving their scope."""

    def __init__(
        self,
        action: Action,
        owner: SparkOwner,
        udf_collector: UdfCollector,
        dataframe: DataFrame | None = None,
    ) -> None:
        super().__init__(action)
        self._owner = owner
        self._udf_collector = udf_collector
        self._dataframe = dataframe
        self._registry = _get_cache_registry(owner)
        self._invalidator: _CacheInvalidator | None = None

    def open(self) -> None:
        registry, policy_scope = self._registry, self.action.policy_scope
        if policy_scope is None or not policy_scope.policy.errors:
            return
        invalidator = policy_scope.cleanups.setdefault(id(registry), _CacheInvalidator(self._owner))
        assert isinstance(invalidator, _CacheInvalidator)
        self._invalidator = invalidator
        if registry.has_unchecked_skips:
            _invalidate_caches(self._owner, set())
        if self._dataframe is not None:
            self._prepare_dataframe(self._dataframe, invalidator)
        registry.has_unchecked_skips = False
        self._udf_collector.cached_reports = invalidator.cached_reports.copy()
        materialized_ids = {key for key, df in registry.dataframes.items() if _is_materialized(df)}
        if invalidator.has_ignored_records:
            materialized_ids &= invalidator.clean_ids
        invalidator.clean_ids = materialized_ids

    def _prepare_dataframe(self, dataframe: DataFrame, invalidator: _CacheInvalidator) -> None:
        registry = self._registry
        if registry.lazy_checkpoint_ids:
            _reject_lazy_checkpoints(dataframe, registry.lazy_checkpoint_ids)
        # A stale plan could fill a cache that Spark no longer tracks and so cannot clear.
        may_be_stale = registry.has_cached_data and id(dataframe) not in invalidator.dataframes
        if may_be_stale or registry.has_unchecked_skips:
            call_ignoring_errors(reset_query_execution, dataframe)
        # It may read another DataFrame's ignored rows from a cache.
        invalidator.dataframes[id(dataframe)] = dataframe

    def close(self, has_failed: bool) -> None:
        registry, has_ignored_records = self._registry, bool(self.action.tracker.ignored_count)
        if self._invalidator is None:
            registry.has_unchecked_skips |= has_ignored_records
        else:
            self._invalidator.has_ignored_records |= has_ignored_records
            if registry.dataframes or registry.has_unresolved_table:
                self._invalidator.cached_reports += self._udf_collector.new_reports
        if self._dataframe is not None:
            call_ignoring_errors(
                get_step(self._dataframe).handle.release_execution, self._dataframe
            )
            if has_failed:  # The next action would raise this error again without running a task.
                call_ignoring_errors(reset_query_execution, self._dataframe)


def _is_materialized(dataframe: DataFrame) -> bool:
    with suppress(Exception):
        return physical_plan.is_cache_materialized(dataframe)
    return False


def _reject_lazy_checkpoints(dataframe: DataFrame, checkpoint_ids: set[int]) -> None:
    for rdd_id, rdd in physical_plan.get_leaf_rdds(dataframe).items():
        if rdd_id in checkpoint_ids and not rdd.isCheckpointed():
            raise Unsupported(
                "a lazy checkpoint cannot be materialized under ignore, because the nulls of "
                "ignored rows could not be removed from it: use cache(), or materialize it "
                "before the oop.ignore block"
            )


def invalidate_outer_scope_caches() -> None:
    """Invalidate the caches tainted in outer scopes, whose policy the innermost does not share."""
    for policy_scope in scope.list_scopes(PolicyScope)[:-1]:
        policy_scope.run_cleanups()


def call_ignoring_errors[T](function: Callable[[T], object], argument: T) -> None:
    """Call `function(argument)`, suppressing any `Exception`.

    A stopped session, or a DataFrame whose input was deleted, raises but has nothing to invalidate.
    """
    with suppress(Exception):
        function(argument)


def _invalidate_caches(owner: SparkOwner, clean_ids: set[int]) -> None:
    """Empty each cache of `owner` that may hold ignored rows, except those in `clean_ids`."""
    session = sessions.get_session(owner)
    if session is None or sessions.is_stopped(session):
        return
    registry = _get_cache_registry(session)
    tainted_dataframes = [
        dataframe
        for key, dataframe in registry.dataframes.items()
        if registry.has_unresolved_table or (key not in clean_ids and _may_run_python(dataframe))
    ]
    storage_levels = [dataframe.storageLevel for dataframe in tainted_dataframes]
    if registry.has_unresolved_table:
        registry.has_unresolved_table = False
        session.catalog.clearCache()
    for dataframe in tainted_dataframes:
        dataframe.unpersist(blocking=True)
    for dataframe, storage_level in zip(tainted_dataframes, storage_levels, strict=True):
        call_ignoring_errors(reset_query_execution, dataframe)
        # The next action that uses the DataFrame refills the cache.
        if storage_level.useDisk or storage_level.useMemory:
            call_ignoring_errors(dataframe.persist, storage_level)


def _may_run_python(dataframe: DataFrame) -> bool:
    with suppress(Exception):  # Its session may have stopped.
        return may_run_python(Query.from_dataframe(dataframe))
    return True


@contextmanager
def persist_temporarily(dataframe: DataFrame) -> Iterator[Callable[[], object]]:
    """Persist `dataframe` inside the block, and yield a function that computes every column."""
    storage_level = dataframe.storageLevel
    should_persist = not (storage_level.useDisk or storage_level.useMemory)
    if should_persist:
        dataframe.persist()
    try:
        # Sail has no cache, so its `count` would skip the UDFs.
        yield dataframe.count if not is_sail(dataframe.sparkSession) else dataframe.toArrow
    finally:
        if should_persist:
            dataframe.unpersist()
