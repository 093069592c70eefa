"""Helpers for tests of failed jobs, on the embedded engine and on Spark."""

from operator import add

import pytest

from oop_engine.capture import stack_frames
from pytest_oop import JobFailed

OPERATOR_ACTIONS = [
    lambda rdd, fn: rdd.filter(fn).count(),
    lambda rdd, fn: rdd.groupBy(fn).count(),
    lambda rdd, fn: rdd.sortBy(fn).count(),
    lambda rdd, fn: rdd.sortByKey(keyfunc=fn).count(),
    lambda rdd, fn: rdd.repartitionAndSortWithinPartitions(keyfunc=fn).count(),
    lambda rdd, fn: rdd.partitionBy(2, fn).count(),
    lambda rdd, fn: rdd.mapPartitions(fn).count(),
    lambda rdd, fn: rdd.mapPartitionsWithIndex(fn).count(),
    lambda rdd, fn: rdd.foreach(fn),
    lambda rdd, fn: rdd.foreachPartition(fn),
    lambda rdd, fn: rdd.context.runJob(rdd, fn),
    lambda rdd, fn: rdd.reduce(fn),
    lambda rdd, fn: rdd.treeReduce(fn),
    lambda rdd, fn: rdd.fold(0, fn),
    lambda rdd, fn: rdd.foldByKey(0, fn).count(),
    lambda rdd, fn: rdd.aggregateByKey(0, add, fn).count(),
    lambda rdd, fn: rdd.combineByKey(fn, add, add).count(),
    lambda rdd, fn: rdd.reduceByKeyLocally(fn),
    lambda rdd, fn: rdd.top(1, fn),
    lambda rdd, fn: rdd.takeOrdered(1, fn),
    lambda rdd, fn: rdd.max(fn),
]
"""Functions that each run an action on the pair RDD `rdd`, through an operator that calls `fn`."""


def capture_job_failure(action):
    """Call `action` and return the `JobFailed` that it must raise."""
    with pytest.raises(JobFailed) as caught:
        action()
    return caught.value


def get_innermost_frame(error):
    return list(stack_frames.iter_traceback_entries(error.__traceback__))[-1].tb_frame
