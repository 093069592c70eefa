"""What only Catalyst's plan objects know. Connect cannot tell, and gets the safe answer."""

from typing import TYPE_CHECKING

from pytest_oop.spark.internals.jvm import JavaObject, iter_scala
from pytest_oop.spark.internals.sessions import is_connect

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

# A plan is adaptive only if it has a shuffle, a broadcast or a subquery.
_RETAINING_NODES = {
    *("AdaptiveSparkPlan", "BroadcastExchange", "Exchange", "ReusedExchange"),
    *("CollectLimit", "CollectTail", "TakeOrderedAndProject"),
}


def retains_intermediate_rows(dataframe: DataFrame) -> bool:
    """Return whether a second job on `dataframe.rdd` reuses rows that the first one computed."""
    pending = [dataframe._jdf.queryExecution().executedPlan()]
    while pending:
        node = pending.pop()
        if node.nodeName() in _RETAINING_NODES or node.subqueries().nonEmpty():
            return True
        pending += iter_scala(node.children())
    return False


def is_cache_materialized(dataframe: DataFrame) -> bool:
    """Return whether all rows of `dataframe` are known to be cached."""
    if is_connect(dataframe):
        return False
    cache_manager = dataframe.sparkSession._jsparkSession.sharedState().cacheManager()
    cached_data = cache_manager.lookupCachedData(dataframe._jdf)
    return bool(
        cached_data.isDefined()
        and cached_data.get().cachedRepresentation().cacheBuilder().isCachedColumnBuffersLoaded()
    )


def get_leaf_rdds(dataframe: DataFrame) -> dict[int, JavaObject]:
    """Return by id the JVM RDDs that a classic `dataframe` reads, such as a checkpoint."""
    leaves = iter_scala(dataframe._jdf.queryExecution().analyzed().collectLeaves())
    rdds = (leaf.rdd() for leaf in leaves if leaf.nodeName() == "LogicalRDD")
    return {rdd.id(): rdd for rdd in rdds}
