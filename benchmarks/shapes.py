"""Jobs with extreme pipeline shapes, for the `interfaces` benchmark.

Each takes a context and a `size` multiplier. Its docstring is its row label, and describes size 1.
"""

import time
from contextlib import suppress
from operator import add

from pytest_oop import Harness, JobFailed


def shuffle_wide_records(sc, size):
    """2,000 records of 1,000 fields, shuffled"""
    rows = sc.range(int(2000 * size)).map(lambda n: (n, {f"f{i}": i for i in range(1000)}))
    assert rows.partitionBy(2).count() == int(2000 * size)


def read_large_broadcast(sc, size):
    """a broadcast of 1,000,000 entries, in 50 tasks"""
    shared = sc.broadcast(dict.fromkeys(range(int(1_000_000 * size)), "x"))
    assert sc.range(1000, numSlices=50).map(lambda n: shared.value[n]).count() == 1000
    shared.destroy()


def shuffle_many_partitions(sc, size):
    """1,000 partitions, shuffled to 1,000"""
    numbers = sc.range(int(10_000 * size), numSlices=int(1000 * size))
    assert numbers.keyBy(str).reduceByKey(add).count() == int(10_000 * size)


def run_long_chain(sc, size):
    """500 operators over 100,000 records"""
    rdd = sc.range(100_000)
    for _ in range(int(500 * size)):
        rdd = rdd.map(abs)
    assert rdd.count() == 100_000


def run_cached_loop(sc, size):
    """200 rounds of a cached shuffle"""
    rdd = sc.range(1000).keyBy(lambda n: n % 50)
    for _ in range(int(200 * size)):
        rdd = rdd.map(lambda pair: ((pair[0] + 1) % 50, pair[1])).reduceByKey(add).cache()
        assert rdd.count() == 50


def group_hot_key(sc, size):
    """one key for 1,000,000 records, grouped"""
    groups = sc.range(1, 1 + int(1_000_000 * size)).groupBy(bool)
    assert groups.mapValues(len).collect() == [(True, int(1_000_000 * size))]


def fail_all_records(sc, size):
    """1,000,000 records, all failing"""
    with suppress(JobFailed):
        sc.range(int(1_000_000 * size)).map(lambda n: n / 0).count()
        raise AssertionError


def ignore_all_records(sc, size):
    """100,000 records, all ignored"""
    with Harness().ignore(max_fraction=1) as ignored:
        assert sc.range(int(100_000 * size)).map(lambda n: n / 0).count() == 0
    assert ignored.count == int(100_000 * size)


def run_loop_with_ignored_record(sc, size):
    """200 rounds on a cache that has lost a record"""
    with Harness().ignore(max_fraction=0.01):
        rdd = sc.range(1000).map(lambda n: (n % 50, 1 // n))
        for _ in range(int(200 * size)):
            rdd = rdd.map(lambda pair: pair).reduceByKey(add).cache()
            assert rdd.count() == 50


PASSING_JOBS = [
    shuffle_wide_records,
    read_large_broadcast,
    shuffle_many_partitions,
    run_long_chain,
    run_cached_loop,
    group_hot_key,
]
ALL_JOBS = [*PASSING_JOBS, fail_all_records, ignore_all_records, run_loop_with_ignored_record]


def time_jobs(sc, jobs, size):
    """Run each of `jobs` and print its seconds for the parent process to parse."""
    sc.range(2).count()
    for job in jobs:
        start = time.perf_counter()
        job(sc, size)
        print(f"\nSECONDS {time.perf_counter() - start}", flush=True)
