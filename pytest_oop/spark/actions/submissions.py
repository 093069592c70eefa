"""Builds the `Submission` of an action. Any action may run both RDD chains and UDFs."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import TYPE_CHECKING

from oop_engine.driver.action import Action
from pytest_oop.spark.dataframe.cache_invalidation import CacheGuard, invalidate_outer_scope_caches
from pytest_oop.spark.dataframe.udf_collector import UdfCollector
from pytest_oop.spark.internals.sessions import SparkOwner
from pytest_oop.spark.query.steps import QueryStep, get_step
from pytest_oop.spark.rdd.rdd_collector import RDDCollector, join_steps
from pytest_oop.spark.rdd.rdd_lineage import RDDLineageNode
from pytest_oop.spark.search.collector import (
    RerunRequest,
    SearchCollector,
    SearchTarget,
    TableWrite,
    UdfSearchCollector,
)
from pytest_oop.spark.session.collector import Collector
from pytest_oop.spark.session.session_state import get_spark_settings
from pytest_oop.spark.session.submission import Submission

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def create_rdd_submission(
    owner: SparkOwner, root_node: RDDLineageNode, can_stop_early: bool
) -> Submission:
    def list_outputs() -> list[QueryStep]:
        return [node.query_step for node, _ in root_node.iter_upstream_nodes() if node.query_step]

    invalidate_outer_scope_caches()
    action = Action(root_node.step, cache(partial(get_spark_settings, owner)), can_stop_early)
    rdds = RDDCollector(action, owner, root_node)
    get_outputs = cache(list_outputs)
    udfs = UdfCollector(action, rdds, get_outputs, "take" if can_stop_early else "")
    searches = _create_searches(action, udfs, SearchTarget(get_outputs))
    collectors = [rdds, udfs, CacheGuard(action, owner, udfs), *searches]
    return Submission(owner, action, collectors, can_stop_early)


def create_dataframe_submission(dataframe: DataFrame, partial_scan: str = "") -> Submission:
    outputs = [get_step(dataframe)]
    return create_query_submission(dataframe.sparkSession, lambda: outputs, dataframe, partial_scan)


def create_query_submission(
    owner: SparkOwner,
    get_outputs: Callable[[], Sequence[QueryStep]],
    dataframe: DataFrame | None = None,
    partial_scan: str = "",
    is_strict: bool = False,
    search_target: SearchTarget | None = None,
) -> Submission:
    """Create the submission of an action that computes some steps, as `dataframe`'s if given."""
    invalidate_outer_scope_caches()
    action = Action(join_steps(), cache(partial(get_spark_settings, owner)), True, is_strict)
    # Any DataFrame action may stop early, so only an RDD action counts as short-circuiting.
    action.is_short_circuiting = False
    rdds = RDDCollector(action, owner, None)
    udfs = UdfCollector(action, rdds, get_outputs, partial_scan)
    searches = _create_searches(action, udfs, search_target or SearchTarget(get_outputs))
    collectors = [rdds, udfs, CacheGuard(action, owner, udfs, dataframe), *searches]
    return Submission(owner, action, collectors, can_stop_early=True)


def _create_searches(action: Action, udfs: UdfCollector, target: SearchTarget) -> list[Collector]:
    return [UdfSearchCollector(action, udfs, target), SearchCollector(action, target)]


class DataFrameAction(ExitStack):
    """Runs jobs on `dataframe`. Under `ignore`, it is rewritten to omit the rows that fail."""

    def __init__(
        self, dataframe: DataFrame, partial_scan: str = "", is_count_only: bool = False
    ) -> None:
        super().__init__()
        self.dataframe = dataframe
        """The user's DataFrame, or the rewritten one."""
        self.can_rewrite = True
        self.table_write: TableWrite | None = None
        self._original = self._output = get_step(dataframe)
        self._partial_scan = partial_scan
        self._is_count_only = is_count_only

    def run_job[T](self, job: Callable[[DataFrame], T]) -> T:
        while True:
            submission = create_query_submission(
                self.dataframe.sparkSession,
                lambda: [self._original],
                self.dataframe,
                self._partial_scan,
                search_target=SearchTarget(
                    lambda: [self._output], self._is_count_only, self.can_rewrite, self.table_write
                ),
            )
            try:
                return submission.run_job(partial(job, self.dataframe))
            except RerunRequest as request:
                self._output, self.dataframe = request.output, request.output.dataframe
                self.enter_context(request.settings)
