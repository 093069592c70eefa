"""`oop.watch` on every backend."""

from operator import add

import pytest


def test_watch_applies_to_pipeline_built_before_it(oop, any_sc):
    call_count = any_sc.accumulator(0)
    lists = any_sc.range(50, numSlices=3).map(lambda n: call_count.add(1) or [n])
    numbers = lists.map(list.pop)
    odd, unfiltered = oop.watch(lists, lambda record: record[0] % 2, limit=3), oop.watch(lists)
    assert (numbers.sum(), call_count.value) == (1225, 50)
    numbers.take(2)
    assert (odd.count, odd.records, odd.origins[2].index) == (25, [[1], [3], [5]], 5)
    assert unfiltered.count == len(unfiltered.records) == 50


@pytest.mark.parametrize(
    "transform",
    [
        lambda pairs: pairs,
        lambda pairs: pairs.partitionBy(2),
        lambda pairs: pairs.reduceByKey(add),
        lambda pairs: pairs.sortByKey(),
        lambda pairs: pairs.union(pairs.filter(lambda pair: False)),
        lambda pairs: (cached := pairs.map(tuple).cache(), cached.count())[0],
    ],
)
@pytest.mark.parametrize("action", [lambda rdd: rdd.collect(), lambda rdd: rdd.keys().count()])
def test_watch_counts_records_of_source_shuffle_or_cache(oop, any_sc, transform, action):
    rdd = transform(any_sc.parallelize([(1, 1), (2, 2), (3, 3)]))
    watched = oop.watch(rdd)
    action(rdd)
    assert (watched.count, sorted(watched.records)) == (3, [(1, 1), (2, 2), (3, 3)])
    assert oop.ignored.count == 0


def test_watch_condition_error_fails_job_under_ignore(oop, oop_sc):
    from pytest_oop import JobFailed

    rdd = oop_sc.range(3)
    oop.watch(rdd, lambda n: 1 / n)
    with oop.ignore(max_count=9), pytest.raises(JobFailed, match=r"failed in watch\(<lambda>\)"):
        rdd.count()
