"""External sorting of data that exceeds the memory limit."""

import math
from operator import itemgetter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oop_engine.runtime.shuffle.external_sorter import merge_sorted_runs
from pytest_oop import Context, SparkConf

get_key = itemgetter(0)


def merge_in_batches(runs, batch_size, descending):
    batched_runs = [
        iter([run[n : n + batch_size] for n in range(0, len(run), batch_size)]) for run in runs
    ]
    return [pair for batch in merge_sorted_runs(batched_runs, descending) for pair in batch]


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.lists(st.integers(0, 4))), st.integers(1, 4), st.booleans())
def test_merge_keeps_equal_keys_in_run_order(keys, batch_size, descending):
    runs = [[(key, object()) for key in sorted(run, reverse=descending)] for run in keys]
    expected = sorted((pair for run in runs for pair in run), key=get_key, reverse=descending)
    assert merge_in_batches(runs, batch_size, descending) == expected


def test_merge_of_nan_keys_keeps_every_record():
    runs = [[(math.nan if n % 3 == run else n, (run, n)) for n in range(9)] for run in range(3)]
    values = [value for _, value in merge_in_batches(runs, 2, False)]
    assert sorted(values) == [(run, n) for run in range(3) for n in range(9)]


@pytest.mark.parametrize("ascending", [True, False])
def test_spilled_sort_is_stable(ascending):
    pairs = [(n * 7919 % 101, n) for n in range(20_000)]
    with Context("local[1]", conf=SparkConf().set("spark.python.worker.memory", "1m")) as sc:
        result = sc.parallelize(pairs, 1).sortByKey(ascending).collect()
    assert result == sorted(pairs, key=get_key, reverse=not ascending)
