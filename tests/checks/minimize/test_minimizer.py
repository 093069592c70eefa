"""Tests of `oop.minimize` and its delta debugging search."""

import sys
import threading

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_oop import Context, OopError, Unpicklable
from pytest_oop.checks.delta_debugging import find_minimal_subset


def sum_records(rdd):
    return rdd.sum()


def test_minimize_returns_record_causing_wrong_result(oop, oop_sc):
    assert oop.minimize(sum_records, [3, 1, -400, 1], lambda result: result < 0) == [-400]


def test_minimize_returns_records_that_fail_only_together(oop, oop_sc):
    def get_max_frequency(rdd):
        return max(rdd.countByValue().values(), default=0)

    records = [*range(500), 17, *range(500, 900), 17]
    assert oop.minimize(get_max_frequency, records, lambda count: count > 2) == [17, 17, 17]


@pytest.mark.parametrize("failing_index", [0, 333_333, 999_999])
def test_search_of_million_indices_takes_few_runs_on_small_subsets(failing_index):
    subset_sizes = []

    def fails(indices):
        subset_sizes.append(len(indices))
        return failing_index in indices

    assert find_minimal_subset(1_000_000, fails) == [failing_index]
    assert len(subset_sizes) <= 22
    assert sum(subset_sizes) <= 1_000_001


def test_minimize_runs_pipeline_at_most_45_times_for_million_records(oop, oop_sc):
    records, runs = [1] * 1_000_000, []
    records[765_432] = -(10**7)

    def pipeline(rdd):
        runs.append(rdd)
        return rdd.sum()

    assert oop.minimize(pipeline, records, lambda result: result < 0) == [-(10**7)]
    assert len(runs) <= 45


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(st.integers(0, 40), st.integers(1, 9), st.integers())
def test_subset_is_one_minimal_for_non_monotonic_predicate(size, modulus, salt):
    def fails(indices):
        return len(indices) == size or hash((salt, *indices)) % modulus == 0

    subset = find_minimal_subset(size, fails)
    assert fails(subset)
    assert not any(fails([i for i in subset if i != removed]) for removed in subset)


def test_minimize_rejects_subset_on_which_pipeline_raises(oop, oop_sc):
    def compute_spread(rdd):
        first, *others = rdd.collect()
        return max(others) - first

    assert oop.minimize(compute_spread, [1, 2, 3, 900], lambda result: result > 100)[1:] == [900]


def test_minimize_without_fails_preserves_error_of_full_input(oop, oop_sc):
    def compute_max_inverse(rdd):
        return rdd.map(lambda text: 1 / int(text)).reduce(max)

    assert oop.minimize(compute_max_inverse, ["0", "4", "x", "y"]) == ["x"]
    assert oop.minimize(compute_max_inverse, ["x", "4", "0", "0"]) == ["0"]


def test_minimize_distinguishes_driver_errors(oop, oop_sc):
    def look_up_order_price(rdd):
        prices = rdd.collectAsMap()
        return prices[prices["order"]]

    records = [("tea", 2), ("jam", 3), ("order", "ham")]
    assert oop.minimize(look_up_order_price, records) == [("order", "ham")]


def test_minimize_evaluates_lazy_result(oop, sc):
    assert oop.minimize(lambda rdd: rdd.map(int), ["1", "x"]) == ["x"]


def test_minimize_applies_policy_without_counting_ignored_records(oop, oop_sc):
    with oop.ignore(max_count=1) as ignored:
        subset = oop.minimize(lambda rdd: rdd.map(int).sum(), ["x", "1", "-9"], lambda n: n < 0)
    assert subset == ["-9"]
    assert ignored.count == oop.ignored.count == 0


def test_minimize_uses_newest_active_context(oop, oop_sc):
    with Context("local[1]") as newer:
        assert oop.minimize(lambda rdd: rdd.context, [1], lambda context: context is newer) == []
    assert oop.minimize(lambda rdd: rdd.context, [1], lambda context: context is oop_sc) == []


def test_minimize_accepts_rdd_as_records(oop, oop_sc):
    assert oop.minimize(sum_records, oop_sc.parallelize([2, -5, 1]), lambda n: n < 0) == [-5]


def test_minimize_preserves_pandas_index_and_does_not_mutate_input(oop):
    def convert_ages(frame):
        frame["age"] = frame["age"].astype(int)

    people = pd.DataFrame({"age": ["31", "40", "n/a", "7"]}, index=list("abcd"))
    pd.testing.assert_frame_equal(oop.minimize(convert_ages, people), people.loc[["c"]])
    assert people["age"].tolist() == ["31", "40", "n/a", "7"]


def test_minimize_returns_dataframe_row_causing_native_spark_error(oop, spark):
    rows = [(str(n), n + 1) for n in range(4)]
    rows[1], rows[3] = ("n/a", 1), ("5", 0)
    frame = spark.createDataFrame(rows, "text string, parts int")

    minimal_frame = oop.minimize(lambda df: df.selectExpr("cast(text as int)"), frame)
    assert (minimal_frame.schema, minimal_frame.collect()) == (frame.schema, [("n/a", 1)])

    def divide_and_cast(df):
        """Raise a division error for the last row of `df`, and a cast error without that row."""
        return df.selectExpr("1 / parts").collect(), df.selectExpr("int(text)").collect()

    assert oop.minimize(divide_and_cast, frame).collect() == [("5", 0)]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((sum_records, [1, 2], lambda n: n < 0), "fails is false for the whole input"),
        ((sum_records, [1, 2]), "raises no error on the whole input"),
        (([1], sum_records), "pipeline must be a function, not list"),
        ((sum_records, [1], True), "fails must be a function"),
        ((sum_records, "votes.txt"), "records must be a list, an RDD or a DataFrame, not str"),
    ],
)
def test_invalid_argument_raises_descriptive_error(oop, oop_sc, args, message):
    with pytest.raises((TypeError, ValueError), match=message):
        oop.minimize(*args)


def test_minimize_propagates_predicate_error_on_full_input(oop, oop_sc):
    with pytest.raises(TypeError, match="not subscriptable"):
        oop.minimize(sum_records, [1], lambda result: result["total"])


def test_minimize_raises_unpicklable_for_unpicklable_input(oop, oop_sc):
    with pytest.raises(Unpicklable):
        oop.minimize(sum_records, [1, threading.Lock()])


def test_minimize_raises_without_active_context(oop, monkeypatch):
    monkeypatch.delitem(sys.modules, "pyspark", raising=False)
    with pytest.raises(OopError, match="needs a live context"):
        oop.minimize(sum_records, [1])


def test_minimize_raises_if_pipeline_cannot_be_rerun(oop, oop_sc, tmp_path):
    def save_and_sum(rdd):
        rdd.saveAsTextFile(str(tmp_path / "out"))
        return rdd.sum()

    with pytest.raises(FileExistsError, match="only the first run worked"):
        oop.minimize(save_and_sum, [1, -100, 3], lambda result: result < 0)


def test_minimize_raises_error_that_occurs_on_empty_input(oop, oop_sc):
    with pytest.raises(AttributeError, match="no record is to blame"):
        oop.minimize(lambda rdd: rdd.mapp(int), [1, 2])


def test_minimize_preserves_partition_count_of_rdd(oop, oop_sc):
    numbers = oop_sc.parallelize([0, 0, 5], 8)
    assert oop.minimize(lambda rdd: rdd.fold(1, int.__add__), numbers, lambda n: n > 9) == [5]
