"""Actions that run at the same time on several threads each receive their own failures."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from pyspark.sql import functions as F

from pytest_oop.spark.session.task_listener import TaskListener
from tests.spark.conftest import CLASSIC, IS_SAIL


@pytest.mark.parametrize("session", ["sail" if IS_SAIL else CLASSIC], indirect=True)
def test_ignore_block_of_each_thread_counts_its_own_rows(oop, session, monkeypatch):
    barrier, tag_jobs = threading.Barrier(2, timeout=60), TaskListener.tag_jobs
    waiting_threads = set()

    def tag_jobs_when_both_listen(listener):
        if threading.get_ident() not in waiting_threads:
            waiting_threads.add(threading.get_ident())
            barrier.wait()
        return tag_jobs(listener)

    monkeypatch.setattr(TaskListener, "tag_jobs", tag_jobs_when_both_listen)
    divide_by_zero = F.udf(lambda number: number // 0, "long")
    dataframes = [session.range(row_count).select(divide_by_zero("id")) for row_count in (2, 3)]

    def count_ignored_rows(dataframe):
        with oop.ignore(max_count=5) as ignored:
            dataframe.collect()
        return ignored.count

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(count_ignored_rows, dataframes)) == [2, 3]
