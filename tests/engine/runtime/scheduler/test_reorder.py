"""`--oop-reorder` varies only the behaviour that Spark leaves unspecified."""

import re
from operator import add

import pytest

from pytest_oop import Context, Harness, SparkConf, TaskContext


def collect_results_across_seeds(job, workers=0):
    results = []
    for seed in range(12):
        with Harness(reorder=seed, workers=workers), Context("local[2]") as sc:
            results.append(repr(job(sc)))
            assert repr(job(sc)) == results[-1]
    return set(results)


@pytest.mark.parametrize(
    "job",
    [
        lambda sc: sc.range(20).getNumPartitions(),
        lambda sc: sc.parallelize("abcd", 4).reduce(add),
        lambda sc: sc.parallelize("abcd", 4).aggregate("", add, add),
        lambda sc: sc.parallelize("abcd", 4).keyBy(len).reduceByKey(add).collect(),
        lambda sc: sc.parallelize("abcd", 4).groupBy(len).mapValues(list).collect(),
        lambda sc: sc.parallelize("abcd", 4).sortBy(len).collect(),
        lambda sc: sc.range(4, numSlices=4).map(lambda _: TaskContext.get().attemptNumber()).sum(),
    ],
)
def test_reorder_seed_varies_results_that_spark_leaves_unspecified(job):
    assert len(collect_results_across_seeds(job)) > 1


def accumulate_in_action(sc):
    total = sc.accumulator(0)
    sc.range(100).foreach(total.add)
    return total.value


def run_with_default_parallelism(_):
    with Context("local[2]", conf=SparkConf().set("spark.default.parallelism", 3)) as sc:
        return sc.range(9).glom().collect()


def run_with_ignored_records(sc):
    with Harness() as oop, oop.ignore(max_count=5) as ignored:
        rdd = sc.range(20).keyBy(lambda n: n % 4).partitionBy(3).map(lambda p: 1 // p[0])
        return rdd.count(), rdd.count(), ignored.count, ignored.fraction


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "job",
    [
        lambda sc: sc.parallelize("abcdefg").map(str.upper).zipWithIndex().collect(),
        lambda sc: sc.parallelize("abcdefg", 3).glom().collect(),
        lambda sc: (sc.range(9) + sc.range(3)).take(11),
        lambda sc: sc.parallelize([3, 1, 2, 5, 4]).sortBy(abs).collect(),
        lambda sc: sorted(sc.range(50).keyBy(lambda n: n % 3).reduceByKey(add).collect()),
        accumulate_in_action,
        run_with_default_parallelism,
        run_with_ignored_records,
    ],
)
def test_reorder_seed_preserves_results_that_spark_guarantees(job, workers):
    with Context("local[2]") as sc:
        assert collect_results_across_seeds(job, workers) == {repr(job(sc))}


@pytest.mark.parametrize("extra_args", [[], ["-n2"]])
def test_failure_report_prints_seed_that_reproduces_order(project, extra_args):
    project.makepyfile(
        test_it="""
        def test_it(oop_sc):
            assert not oop_sc.parallelize("abcdefghij", 10).reduce(lambda a, b: a + b)
        """
    )
    output = str(project.run_pytest(*extra_args, "--oop-reorder", "test_it.py").stdout)
    (option,) = re.findall(r"reproduce it:  pytest (\S+)", output)
    (order,) = set(re.findall(r"assert not '(\w{10})'", output))
    assert f"oop: {option}" in output and order in str(project.run_pytest(option).stdout)
