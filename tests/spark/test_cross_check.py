"""Generated pipelines return the same results on the embedded engine and on PySpark.

`OOP_PIPELINES=5000 pytest tests/spark/test_cross_check.py` runs a longer search.
"""

import os
from operator import add
from typing import Any, NamedTuple

import pytest
from hypothesis import HealthCheck, Phase, example, given, seed, settings
from hypothesis import strategies as st

from pytest_oop import Context, JobFailed
from pytest_oop.backends.spark import pickle_test_modules_by_value

PIPELINE_COUNT = int(os.environ.get("OOP_PIPELINES", "60"))


def format_key(record):
    return repr(record[0])


def append_value(values, value):
    values.append(value)
    return values


def extend_values(values, other_values):
    values.extend(other_values)
    return values


def hash_values(values):
    """Return an order-sensitive checksum of `values`."""
    return sum(index * (value or 0) for index, value in enumerate(values, 1)) % 1009


def create_failing_fn(n):
    return lambda value: value + 0 // (value % 11 - n)


class Step(NamedTuple):
    """A transformation of `(key, int)` pairs.

    `apply(rdd, other, n)` takes the input RDD, a second RDD and an integer from 1 to 5.
    """

    apply: Any
    requires_order: bool = False
    has_deterministic_order: bool = True


def create_join_step(method):
    def apply_join(rdd, other, n):
        return getattr(rdd, method)(other, n if n > 2 else None).mapValues(hash_values)

    return Step(apply_join)


STEPS = {
    "map": Step(lambda rdd, other, n: rdd.map(lambda p: (p[1] % n, p[1] + 1))),
    "filter": Step(lambda rdd, other, n: rdd.filter(lambda p: p[1] % (n + 1))),
    "flatMap": Step(lambda rdd, other, n: rdd.flatMap(lambda p: [p] * (p[1] % 3))),
    "mapValues": Step(lambda rdd, other, n: rdd.mapValues(lambda v: v * n % 101)),
    "flatMapValues": Step(lambda rdd, other, n: rdd.flatMapValues(lambda v: range(v % 3))),
    "keyBy": Step(lambda rdd, other, n: rdd.values().keyBy(lambda v: (v % n, str(v % 2), None))),
    "failing": Step(lambda rdd, other, n: rdd.mapValues(create_failing_fn(n))),
    "failingMerge": Step(
        lambda rdd, other, n: rdd.reduceByKey(lambda a, b: create_failing_fn(n)(a + b)), True
    ),
    "mapPartitions": Step(
        lambda rdd, other, n: rdd.mapPartitions(lambda pairs: list(pairs)[::-1][:4]), True
    ),
    "withIndex": Step(
        lambda rdd, other, n: rdd.mapPartitionsWithIndex(
            lambda i, pairs: ((k, v + i) for k, v in pairs)
        ),
        True,
    ),
    "reduceByKey": Step(lambda rdd, other, n: rdd.reduceByKey(add)),
    "subtracting": Step(lambda rdd, other, n: rdd.reduceByKey(lambda a, b: a - b, n), True),
    "foldByKey": Step(lambda rdd, other, n: rdd.foldByKey(1, add, n), True),
    "aggregateByKey": Step(
        lambda rdd, other, n: rdd.aggregateByKey([7], append_value, extend_values).mapValues(
            hash_values
        ),
        True,
    ),
    "combineByKey": Step(
        lambda rdd, other, n: rdd.combineByKey(
            lambda v: [v], append_value, extend_values, n
        ).mapValues(hash_values),
        True,
    ),
    "groupByKey": Step(lambda rdd, other, n: rdd.groupByKey(n).mapValues(hash_values), True),
    "groupBy": Step(lambda rdd, other, n: rdd.groupBy(lambda p: p[1] % n).mapValues(len)),
    "partitionBy": Step(lambda rdd, other, n: rdd.partitionBy(n)),
    "customPartitioner": Step(
        lambda rdd, other, n: rdd.partitionBy(n, lambda k: len(repr(k))), False, False
    ),
    "distinct": Step(lambda rdd, other, n: rdd.distinct(n)),
    "join": create_join_step("join"),
    "leftOuterJoin": create_join_step("leftOuterJoin"),
    "rightOuterJoin": create_join_step("rightOuterJoin"),
    "fullOuterJoin": create_join_step("fullOuterJoin"),
    "copartitionedJoin": Step(
        lambda rdd, other, n: (
            rdd.partitionBy(n).join(other.reduceByKey(add, n)).mapValues(hash_values)
        )
    ),
    "cogroup": Step(
        lambda rdd, other, n: rdd.cogroup(other).mapValues(
            lambda groups: hash_values(map(sum, groups))
        )
    ),
    "groupWith": Step(
        lambda rdd, other, n: rdd.groupWith(other, other).mapValues(
            lambda groups: hash_values(map(len, groups))
        )
    ),
    "subtract": Step(lambda rdd, other, n: rdd.subtract(other, n)),
    "subtractByKey": Step(lambda rdd, other, n: rdd.subtractByKey(other)),
    "intersection": Step(
        lambda rdd, other, n: rdd.intersection(other + rdd.filter(lambda p: p[1] % 2))
    ),
    "union": Step(lambda rdd, other, n: rdd.union(other)),
    "selfUnion": Step(lambda rdd, other, n: rdd + rdd),
    "cartesian": Step(
        lambda rdd, other, n: rdd.cartesian(other.filter(lambda p: p[1] % 4 == 0).coalesce(2)).map(
            lambda pair: (pair[0][0], pair[0][1] - pair[1][1])
        ),
        has_deterministic_order=False,
    ),
    "zip": Step(lambda rdd, other, n: rdd.keys().zip(rdd.values().map(abs))),
    "zipWithIndex": Step(lambda rdd, other, n: rdd.keys().zipWithIndex(), True),
    "zipWithUniqueId": Step(lambda rdd, other, n: rdd.keys().zipWithUniqueId(), True),
    "coalesce": Step(lambda rdd, other, n: rdd.coalesce(n), has_deterministic_order=False),
    "repartition": Step(lambda rdd, other, n: rdd.repartition(n)),
    "sortBy": Step(lambda rdd, other, n: rdd.sortBy(lambda p: p[1] % 7, n % 2 == 0, n)),
    "sortByKey": Step(
        lambda rdd, other, n: rdd.map(lambda p: (format_key(p), p[1])).sortByKey(n > 2)
    ),
    "sortByKeyFunc": Step(
        lambda rdd, other, n: rdd.map(lambda p: (format_key(p), p[1])).sortByKey(
            True, n, str.swapcase
        )
    ),
    "sortMixedKeys": Step(lambda rdd, other, n: rdd.sortByKey(numPartitions=1), True),
    "sortWithin": Step(
        lambda rdd, other, n: rdd.repartitionAndSortWithinPartitions(n, keyfunc=repr)
    ),
    "sample": Step(lambda rdd, other, n: rdd.sample(n % 2 == 0, n / 6, n), True),
    "sampleMany": Step(lambda rdd, other, n: rdd.sample(True, 21.0, n).distinct(), True),
    "sampleByKey": Step(
        lambda rdd, other, n: rdd.map(lambda p: (p[1] % 2, p[1])).sampleByKey(
            n > 3, {0: 0.3, 1: 0.9}, n
        ),
        True,
    ),
    "randomSplit": Step(lambda rdd, other, n: rdd.randomSplit([1, n], n)[1], True),
    "cache": Step(lambda rdd, other, n: rdd.map(lambda p: p, True).cache()),
}
# A pipeline has at most one of these steps, to bound the size of its data.
EXPANDING_STEPS = {
    "join",
    "leftOuterJoin",
    "rightOuterJoin",
    "fullOuterJoin",
    "cartesian",
    "groupWith",
}

UNORDERED_ACTIONS = {
    "sorted": lambda rdd, n: sorted(map(repr, rdd.collect())),
    "count": lambda rdd, n: rdd.count(),
    "countByKey": lambda rdd, n: dict(rdd.countByKey()),
    "countByValue": lambda rdd, n: dict(rdd.countByValue()),
    "sum": lambda rdd, n: rdd.values().sum(),
    "max": lambda rdd, n: rdd.values().max(),
    "stats": lambda rdd, n: {k: f"{v:.6f}" for k, v in rdd.values().stats().asDict().items()},
    "histogram": lambda rdd, n: rdd.values().histogram(n),
    "buckets": lambda rdd, n: rdd.values().histogram([-5, 0, n, 40]),
    "reduceByKeyLocally": lambda rdd, n: rdd.reduceByKeyLocally(add),
    "top": lambda rdd, n: rdd.values().top(n),
}
ORDERED_ACTIONS = {
    "glom": lambda rdd, n: rdd.glom().collect(),
    "collectAsMap": lambda rdd, n: rdd.collectAsMap(),
    "toLocalIterator": lambda rdd, n: list(rdd.toLocalIterator()),
    "reduce": lambda rdd, n: rdd.values().reduce(lambda a, b: a * 2 - b),
    "treeReduce": lambda rdd, n: rdd.values().treeReduce(lambda a, b: a * 2 - b, n),
    "fold": lambda rdd, n: rdd.values().fold(n, add),
    "aggregate": lambda rdd, n: rdd.values().aggregate([n], append_value, extend_values),
    "treeAggregate": lambda rdd, n: rdd.values().treeAggregate([0], append_value, extend_values, n),
    "min": lambda rdd, n: rdd.min(key=lambda p: p[1] % 3),
    "takeOrdered": lambda rdd, n: rdd.takeOrdered(n, key=lambda p: p[1] % 5),
    "takeSample": lambda rdd, n: rdd.takeSample(n > 3, n, n),
}
# The number of records that Spark reads beyond those that it returns depends on timing.
SHORT_CIRCUIT_ACTIONS = {
    "take": lambda rdd, n: rdd.take(n),
    "first": lambda rdd, n: rdd.first(),
    "isEmpty": lambda rdd, n: rdd.isEmpty(),
}

keys = st.sampled_from(
    [None, 0, 1, -1, 7, 2**61, "a", "B", "é", "", b"x", 2.5, (1, None), ("a", (2,))]
)
pairs = st.one_of(
    st.lists(st.tuples(keys, st.integers(-9, 40)), max_size=6),
    st.lists(st.tuples(keys, st.integers(-9, 40)), min_size=10, max_size=70),
    st.lists(
        st.tuples(st.sampled_from(["hot"] * 9 + [3]), st.integers(0, 9)), min_size=5, max_size=30
    ),
)
small_integers = st.integers(1, 5)


@st.composite
def pipelines(draw):
    steps, is_ordered = [], True
    for _ in range(draw(st.integers(1, 4))):
        allowed = [name for name, step in STEPS.items() if is_ordered or not step.requires_order]
        if any(name in EXPANDING_STEPS for name, _ in steps):
            allowed = [name for name in allowed if name not in EXPANDING_STEPS]
        steps.append((draw(st.sampled_from(allowed)), draw(small_integers)))
        # Spark's second repartition reuses the batches of the first: see compatibility.md.
        step_names = [name for name, _ in steps if name != "selfUnion"]
        repartitions_twice = step_names[-2:] == ["repartition"] * 2
        is_ordered = (
            is_ordered and STEPS[steps[-1][0]].has_deterministic_order and not repartitions_twice
        )
    actions = [*UNORDERED_ACTIONS, *["sorted"] * 10]
    if is_ordered:
        actions = [*UNORDERED_ACTIONS, *ORDERED_ACTIONS, *["glom"] * 20]
        if not any(name.startswith(("failing", "sortMixed")) for name, _ in steps):
            actions += SHORT_CIRCUIT_ACTIONS
    sources = [(draw(pairs), draw(st.integers(1, 4))), (draw(pairs)[:12], draw(st.integers(1, 2)))]
    return sources, steps, (draw(st.sampled_from(actions)), draw(small_integers))


def run_pipeline(sc, pipeline, job_errors):
    sources, steps, (action, argument) = pipeline
    try:
        rdd, other = (sc.parallelize(*source) for source in sources)
        for name, n in steps:
            rdd = STEPS[name].apply(rdd, other, n)
        return (UNORDERED_ACTIONS | ORDERED_ACTIONS | SHORT_CIRCUIT_ACTIONS)[action](rdd, argument)
    except job_errors:
        return "the job failed"
    except ValueError:
        return "raised ValueError"


@pytest.mark.timeout(PIPELINE_COUNT * 5)
@pytest.mark.xdist_group("spark")
@pytest.mark.spark
@pytest.mark.parametrize("session_fixture", ["plain_spark", "captured_spark"])
def test_generated_pipelines_match_pyspark(request, session_fixture):
    from py4j.protocol import Py4JJavaError
    from pyspark.errors import PySparkException

    spark = request.getfixturevalue(session_fixture)
    outcomes = []

    @seed(int(os.environ.get("OOP_SEED", "1")) + (session_fixture == "captured_spark"))
    @settings(
        max_examples=PIPELINE_COUNT,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.explicit, Phase.generate],
    )
    # The examples for a seed depend on the imported modules and may include no failing job.
    @example(([([("a", 1)], 1), ([], 1)], [("failing", 1)], ("count", 1)))
    @given(pipelines())
    def check_pipeline(pipeline):
        expected = run_pipeline(spark.sparkContext, pipeline, (Py4JJavaError, PySparkException))
        with Context("local[2]") as sc:
            assert run_pipeline(sc, pipeline, JobFailed) == expected
        outcomes.append(expected)

    with pickle_test_modules_by_value():
        check_pipeline()
    assert len(outcomes) >= PIPELINE_COUNT
    assert 0 < outcomes.count("the job failed") < PIPELINE_COUNT / 2
