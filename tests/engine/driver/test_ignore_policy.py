"""`oop.ignore` and `handle`, on the embedded engine and on real Spark."""

import io
import itertools
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from operator import add

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_oop import SKIP, Context, Harness, IgnoreLimitExceeded, JobFailed, TaskContext, handle

MIXED_TEXTS = ["1", "x", "2", "3", "x", "4", "5", "6", "y", "7"]


@pytest.fixture
def sc(any_sc):
    return any_sc


def test_ignored_records_are_counted_and_listed_in_input_order(oop, sc):
    with oop.ignore(max_count=3) as ignored:
        assert sc.parallelize(MIXED_TEXTS, 3).map(int).sum() == 28
    assert (ignored.count, ignored.fraction, ignored.records) == (3, 0.3, ["x", "x", "y"])
    assert [origin.index for origin in ignored.origins] == [1, 4, 8]


@pytest.mark.parametrize(
    ("limit", "exceeded_limit"),
    [
        ({"max_fraction": 0.3}, None),
        ({"max_fraction": 0.29}, "max_fraction=0.29"),
        ({"max_count": 2}, "max_count=2"),
    ],
)
def test_ignore_limits_are_inclusive(oop, sc, limit, exceeded_limit):
    with oop.ignore(**limit):
        rdd = sc.parallelize(MIXED_TEXTS, 2).map(int)
        if exceeded_limit is None:
            assert rdd.count() == 7
        else:
            with pytest.raises(
                IgnoreLimitExceeded, match=f"3 .*records were ignored.*{exceeded_limit}"
            ):
                rdd.count()


@pytest.mark.parametrize(
    "run_actions",
    [
        lambda rdd: (rdd.count(), rdd.collect()),
        lambda rdd: (rdd.take(2), rdd.count(), rdd.take(3)),
        lambda rdd: (rdd.cache().count(), rdd.count()),
        lambda rdd: rdd.keyBy(abs).sortByKey().collect(),
        lambda rdd: rdd.coalesce(1).map(abs).collect(),
        lambda rdd: (rdd + rdd).map(abs).collect(),
        lambda rdd: (rdd + rdd).coalesce(1).collect(),
        lambda rdd: rdd.cartesian(rdd).count(),
        lambda rdd: rdd.zipWithIndex().collect(),
        lambda rdd: list(rdd.toLocalIterator()),
        lambda rdd: list(ThreadPoolExecutor(2).map(lambda _: rdd.count(), range(2))),
    ],
)
def test_recomputed_failure_is_counted_once(oop, sc, run_actions):
    with oop.ignore(max_count=3) as ignored:
        run_actions(sc.parallelize(MIXED_TEXTS, 3).map(int))
    assert (ignored.records, ignored.fraction) == (["x", "x", "y"], 0.3)


def test_local_iterator_limit_applies_to_all_partitions_together(oop, sc):
    with oop.ignore(max_fraction=0.1):
        assert sum(sc.parallelize(["x", *"1" * 9], 5).map(int).toLocalIterator()) == 9


def test_fraction_is_that_of_lineage_path_with_highest_loss(oop, sc):
    numbers = sc.parallelize(range(100), 2)
    with oop.ignore(max_fraction=1) as after_filter:
        numbers.filter(lambda n: n == 0).map(lambda n: 1 / n).count()
    with oop.ignore(max_fraction=1) as chained:
        numbers.map(lambda n: n + 0 // (n % 10)).map(lambda n: 1 // (n % 10 - 1)).count()
    with oop.ignore(max_fraction=1) as joined:
        small = sc.parallelize([0, 1]).map(lambda n: (1 // n, n))
        numbers.map(lambda n: (1 // n, n)).join(small).count()
    assert (after_filter.fraction, chained.fraction, joined.fraction) == (1, 0.2, 0.5)


def test_ignored_flat_map_record_emits_nothing_but_updates_accumulator(oop, sc):
    call_count = sc.accumulator(0)

    def parse_numbers(line):
        call_count.add(1)
        yield from map(int, line.split())

    with oop.ignore(max_count=1):
        assert sc.parallelize(["1 2", "3 x 4"]).flatMap(parse_numbers).collect() == [1, 2]
    assert call_count.value == 2


def test_key_function_and_foreach_failures_are_ignorable(oop, sc):
    rdd = sc.parallelize(["2", "x", "10"])
    with oop.ignore(max_count=4) as ignored:
        assert rdd.sortBy(int).collect() == ["2", "10"]
        assert (rdd.max(key=int), rdd.top(1, key=int)) == ("10", ["10"])
        rdd.foreach(int)
    assert ignored.records == ["x"] * 4


def create_raiser(error):
    def raise_error(*arguments):
        raise error

    return raise_error


@pytest.mark.parametrize(
    "action",
    [
        lambda rdd: rdd.reduce(create_raiser(ValueError())),
        lambda rdd: rdd.reduceByKey(create_raiser(ValueError())).count(),
        lambda rdd: rdd.mapPartitions(create_raiser(ValueError())).count(),
        lambda rdd: rdd.map(create_raiser(MemoryError())).count(),
        lambda rdd: rdd.map(create_raiser(pickle.PicklingError())).count(),
    ],
)
def test_non_ignorable_failure_fails_job_under_ignore(oop, sc, action):
    with oop.ignore(max_fraction=1, errors=BaseException) as ignored, pytest.raises(JobFailed):
        action(sc.parallelize([(1, 1)] * 4))
    assert ignored.count == 0


def test_ignore_applies_only_to_listed_error_types(oop, sc):
    with oop.ignore(max_count=9, errors=ValueError), pytest.raises(JobFailed) as caught:
        sc.parallelize(["x", None, "y"], 1).map(int).count()
    assert caught.value.failures.records == [None]


class InvalidRecordError(Exception):
    pass


def test_error_class_of_test_module_matches_on_workers(oop, sc):
    rdd = sc.parallelize([1]).map(lambda _: create_raiser(InvalidRecordError())())
    with oop.ignore(max_count=1, errors=InvalidRecordError) as ignored:
        assert rdd.count() == 0
    with oop.raises(InvalidRecordError) as failed:
        rdd.count()
    assert type(ignored.groups[0].error) is type(failed.groups[0].error) is InvalidRecordError


def test_job_stops_when_max_count_is_exceeded(oop, sc):
    infinite_rdd = sc.parallelize([0, 1], 2).mapPartitions(lambda _: iter(str, None))
    with oop.ignore(max_count=5), pytest.raises(IgnoreLimitExceeded):
        infinite_rdd.map(int).count()


def test_write_is_not_committed_when_limit_is_exceeded(oop, sc, tmp_path):
    with oop.ignore(max_fraction=0.1), pytest.raises(IgnoreLimitExceeded):
        sc.parallelize(MIXED_TEXTS).map(int).saveAsTextFile(str(tmp_path / "out"))
    assert not (tmp_path / "out").exists()


def test_innermost_scope_applies_to_rdd_built_before_it(oop, sc):
    rdd = sc.parallelize(["1", "x"]).map(int)
    with oop.ignore(max_count=5) as outer:
        with oop.raises(ValueError):
            rdd.count()
        with oop.ignore(max_count=1) as inner:
            rdd.count()
    assert (outer.count, inner.count) == (0, 1)


@pytest.mark.parametrize(
    "materialize", [lambda rdd: rdd.cache(), lambda rdd: rdd.keyBy(abs).reduceByKey(add)]
)
def test_cached_or_shuffled_data_retains_ignored_records(oop, sc, materialize):
    stored = materialize(sc.parallelize(MIXED_TEXTS).map(int))
    with oop.ignore(max_count=3):
        stored.count()
    with oop.ignore(max_count=3) as ignored:
        stored.map(str).count()
    assert (ignored.records, ignored.fraction) == (["x", "x", "y"], 0.3)
    with pytest.raises(JobFailed, match="cached or shuffled data"):
        stored.count()
    with oop.ignore(max_count=2), pytest.raises(IgnoreLimitExceeded):
        stored.count()
    with oop.ignore(max_count=3, errors=KeyError), pytest.raises(JobFailed):
        stored.count()


def test_handler_runs_before_policy_and_skips_are_counted(oop, sc):
    parse = handle(int, ValueError, lambda error, record: SKIP if record == "x" else -1)
    rdd = sc.parallelize(["1", "x", "y"]).map(parse).cache()
    assert rdd.collect() == rdd.collect() == [1, -1]
    assert oop.ignored.records == ["x"]
    with oop.ignore(max_count=0), pytest.raises(IgnoreLimitExceeded):
        rdd.count()
    assert parse("x") is SKIP


def test_handler_applies_to_generator_and_nested_call(oop, sc):
    parse_numbers = handle(
        lambda line: (int(w) for w in line.split()), ValueError, lambda error, record: [0]
    )
    assert sc.parallelize(["1 2", "3 x"]).flatMap(parse_numbers).collect() == [1, 2, 0]
    parse = handle(int, ValueError, lambda error, record: SKIP)
    assert sc.parallelize(["1", "x"]).map(lambda text: [parse(text)]).collect() == [[1]]
    with oop.raises(TypeError, match="cannot SKIP"):
        sc.parallelize([1, "x"], 1).reduce(handle(add, TypeError, lambda error, record: SKIP))


def test_all_of_100_000_ignored_records_are_retrievable(oop, oop_sc):
    with oop.ignore(max_fraction=0.5) as ignored:
        oop_sc.range(200_000).map(lambda n: n % 2 * "x" * 100 + str(n)).map(int).count()
    records = ignored.records
    assert len(records) == ignored.count == 100_000
    assert [int(record[100:]) for record in records] == list(range(1, 200_000, 2))
    assert [records[-1][100:], records[0][100:], records[2:4][1][100:]] == ["199999", "1", "7"]
    assert "x" * 100 + "5" in records and records == list(records)


def test_retried_task_counts_each_ignored_record_once(oop, oop_sc):
    call_count = oop_sc.accumulator(0)

    def parse(text):
        call_count.add(1)
        if text == "6" and TaskContext.get().attemptNumber() == 0:
            os._exit(1)
        return int(text)

    with oop.ignore(max_count=3) as ignored:
        assert oop_sc.parallelize(MIXED_TEXTS, 1).map(parse).sum() == 28
    assert (ignored.count, call_count.value) == (3, 10)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs a limit"),
        ({"max_fraction": 5}, "between 0 and 1"),
        ({"max_fraction": float("nan")}, "between 0 and 1"),
        ({"max_count": -1}, "non-negative integer"),
        ({"max_count": 0.5}, "non-negative integer"),
        ({"max_count": 1, "errors": "ValueError"}, "exception class"),
    ],
)
def test_ignore_rejects_invalid_arguments(oop, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        oop.ignore(**arguments)


STEPS = {
    "map": lambda n, divisor: n + 1 // (n % divisor),
    "filter": lambda n, divisor: n // (n % divisor) % 3,
    "flatMap": lambda n, divisor: range(n, n + 3 // (n % divisor)),
}


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(0, 50), max_size=30),
    st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(3, 9)), min_size=1, max_size=9),
    st.integers(1, 4),
)
def test_ignored_records_and_fraction_match_reference_loop(records, steps, partition_count):
    expected, expected_ignored, retained_fraction = records, [], 1.0
    with Context("local[2]") as sc, Harness() as oop, oop.ignore(max_fraction=1) as ignored:
        rdd = sc.parallelize(records, partition_count)
        for method, divisor in steps:
            fn = STEPS[method]
            rdd = getattr(rdd, method)(lambda n, fn=fn, divisor=divisor: fn(n, divisor))
            valid = [n for n in expected if n % divisor]
            expected_ignored += [n for n in expected if not n % divisor]
            retained_fraction *= len(valid) / len(expected) if expected else 1
            expected = {
                "map": lambda valid, fn, divisor: [fn(n, divisor) for n in valid],
                "filter": lambda valid, fn, divisor: [n for n in valid if fn(n, divisor)],
                "flatMap": lambda valid, fn, divisor: [m for n in valid for m in fn(n, divisor)],
            }[method](valid, fn, divisor)
        assert rdd.take(2) == expected[:2]
        assert (rdd.collect(), rdd.count()) == (expected, len(expected))
    assert sorted(ignored.records) == sorted(expected_ignored)
    assert ignored.fraction == pytest.approx(1 - retained_fraction)


def explode_tags(row):
    for tag in row["tags"]:
        row["tag"] = tag
        yield tag, row


@pytest.mark.parametrize("wrap", [lambda fn: fn, lambda fn: handle(fn, KeyError, print)])
def test_buffering_generator_outputs_preserves_their_values(oop, any_sc, wrap):
    rows = any_sc.parallelize([{"tags": "abc"}]).flatMap(wrap(explode_tags))
    runs = any_sc.parallelize(["aab"]).flatMap(wrap(itertools.groupby))
    with oop.ignore(max_count=0):
        assert rows.map(lambda pair: pair[1]["tag"]).collect() == ["a", "b", "c"]
        assert runs.map(lambda run: len(list(run[1]))).collect() == [2, 1]


def iter_columns(table):
    for name in "ab":
        yield name, (row[name] for row in table)


def yield_open_file(text):
    with io.StringIO(text) as file:
        yield {"lines": (line for line in file)}
    int(text)


@pytest.mark.parametrize("wrap", [lambda fn: fn, lambda fn: handle(fn, ValueError, print)])
def test_unbufferable_output_is_emitted_immediately(oop, any_sc, wrap):
    table = any_sc.parallelize([[{"a": 1, "b": 10}, {"a": 2, "b": 20}]], 1)
    texts = (
        any_sc.parallelize(["1", "x"])
        .flatMap(wrap(yield_open_file))
        .map(lambda output: next(output["lines"]))
    )
    with oop.ignore(max_count=9) as ignored:
        assert table.flatMap(wrap(iter_columns)).mapValues(sum).collect() == [("a", 3), ("b", 30)]
        assert texts.take(1) == ["1"]
        with pytest.raises(JobFailed, match="neither ignored nor handled") as caught:
            texts.collect()
    assert (caught.value.failures.records, ignored.count) == (["x"], 0)


def test_take_cannot_ignore_record_with_emitted_outputs(oop, oop_sc):
    rdd = oop_sc.range(1).flatMap(lambda n: (1 / (10_001 - i) for i in range(10_002)))
    with oop.ignore(max_count=9), pytest.raises(JobFailed, match="buffers at most 10,000"):
        rdd.take(20_000)


def test_take_terminates_on_infinite_generator(oop, oop_sc):
    with oop.ignore(max_count=0):
        assert oop_sc.range(1).flatMap(itertools.count).take(3) == [0, 1, 2]
        counters = oop_sc.range(1).flatMap(lambda n: (itertools.count(i) for i in range(2)))
        assert counters.map(next).collect() == [0, 1]


def test_ignored_record_on_one_side_of_zip_fails_job(oop, any_sc):
    rows = any_sc.parallelize(["11", "x2", "3y", "44"], 1)
    tens, units = rows.map(lambda row: int(row[0])), rows.map(lambda row: int(row[1]))
    with oop.ignore(max_count=2), pytest.raises(JobFailed, match="on one side of a zip"):
        tens.zip(units).collect()
    numbers = rows.map(int)
    with oop.ignore(max_count=2):
        assert numbers.zip(numbers.map(str)).collect() == [(11, "11"), (44, "44")]


def test_skip_returned_from_user_thread_drops_record(oop, oop_sc):
    parse = handle(int, ValueError, lambda error, text: SKIP)

    def parse_in_thread(text):
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(parse, text).result()

    assert oop_sc.parallelize("1x").map(parse_in_thread).collect() == [1]
    assert oop.ignored.records == ["x"]


def test_limit_error_reports_when_few_records_were_read(oop, oop_sc):
    with oop.ignore(max_fraction=0.1), pytest.raises(IgnoreLimitExceeded, match="only a few"):
        oop_sc.parallelize("x" + "1" * 99).map(int).isEmpty()
