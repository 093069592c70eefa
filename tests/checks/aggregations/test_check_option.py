"""Tests of the `--oop-check` option."""

import importlib.util
import re
import sys
from textwrap import dedent

import pytest

PRELUDE = """
from operator import add, sub
import pytest

PAIRS = [("a", 5), ("b", 1), ("a", 3), ("b", 2), ("a", 1)]

def mean(a, b):
    return (a + b) / 2

def append(items, item):
    items.append(item)
    return items
"""

BACKEND_INDEPENDENT_TESTS = """
NONDETERMINISTIC = {
    "reduce": lambda rdd: rdd.values().reduce(sub),
    "treeReduce": lambda rdd: rdd.values().treeReduce(mean, depth=3),
    "fold": lambda rdd: rdd.values().fold(1, add),
    "aggregate": lambda rdd: rdd.values().aggregate(0, add, combOp=lambda a, b: b),
    "treeAggregate": lambda rdd: rdd.values().treeAggregate(0, add, max),
    "reduceByKey": lambda rdd: rdd.reduceByKey(mean).collect(),
    "reduceByKeyLocally": lambda rdd: rdd.reduceByKeyLocally(sub),
    "foldByKey": lambda rdd: rdd.foldByKey(1, add).collect(),
    "aggregateByKey": lambda rdd: rdd.aggregateByKey(0, add, max, 2).collect(),
    "combineByKey": lambda rdd: rdd.combineByKey(lambda v: 1, add, add).collect(),
}

@pytest.mark.parametrize("method", NONDETERMINISTIC)
def test_nondeterministic_aggregation(sc, method):
    NONDETERMINISTIC[method](sc.parallelize(PAIRS, 1))

def test_check_does_not_reevaluate_records(sc):
    read_count, merge_count, step = sc.accumulator(0), sc.accumulator(0), sc.broadcast(1)

    def add_and_count(a, b):
        merge_count.add(step.value)
        return a + b

    pairs = sc.parallelize(PAIRS, 2).map(lambda pair: read_count.add(1) or pair)
    totals = pairs.reduceByKey(add_and_count, 2)
    assert totals.collectAsMap() == {"a": 9, "b": 3}
    COUNTERS.extend([read_count, merge_count])

COUNTERS = []

def test_accumulators_are_unchanged_after_check():
    assert [counter.value for counter in COUNTERS] == [5, 3]

def test_values_of_different_keys_are_not_merged(sc):
    names = sc.parallelize([(1, "one"), (2, "two")] * 3, 2)
    assert names.reduceByKey(lambda a, b: a).count() == 2

def test_list_order_difference_does_not_fail(sc):
    assert sc.parallelize(PAIRS, 2).aggregateByKey([], append, add).count() == 2

def test_builtin_aggregations_are_not_checked(sc):
    assert sc.parallelize([1, 1.0, 2], 1).distinct().max(key=lambda n: 0) == 1
"""


def run_with_check_option(project, tests, *options):
    project.makepyfile(test_jobs=PRELUDE + dedent(tests))
    return project.run_pytest("--oop-check", *options)


def assert_only_nondeterministic_tests_fail(result):
    result.assert_outcomes(failed=10, passed=5)
    output = result.stdout.str()
    pattern = r"^test_jobs.py:\d+: (\w+)\(.*\) is not deterministic$"
    reported_methods = re.findall(pattern, output, re.M)
    assert len(set(reported_methods)) == 10
    assert "--oop-check: 13 aggregations ran" in output
    assert "aggregateByKey(append, add) gives a list whose order depends on" in output
    assert "not checked" not in output


def test_check_option_covers_every_aggregation_method(project):
    project.makeconftest("import pytest\n@pytest.fixture\ndef sc(oop_sc):\n    return oop_sc")
    result = run_with_check_option(project, BACKEND_INDEPENDENT_TESTS)
    assert_only_nondeterministic_tests_fail(result)


def test_check_option_covers_user_context_without_jvm(project, require_dependency):
    require_dependency(importlib.util.find_spec("pyspark"), "PySpark")
    tests = """
        def test_user_context():
            import pyspark

            pyspark.SparkContext("local[1]").parallelize([1, 2]).reduce(sub)
        """
    result = run_with_check_option(project, tests, "--oop-no-jvm")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["E * sub is not commutative*"])


@pytest.mark.spark
def test_check_option_covers_every_aggregation_method_on_user_spark_context(project, monkeypatch):
    monkeypatch.setenv("PYSPARK_PYTHON", sys.executable)
    project.makeconftest(
        """
        import pyspark, pytest

        @pytest.fixture(scope="session")
        def sc():
            conf = pyspark.SparkConf().set("spark.ui.enabled", "false")
            conf.set("spark.python.daemon.module", "oop_engine.executor.daemon")  # Starts faster.
            with pyspark.SparkContext("local[2]", conf=conf) as context:
                yield context
        """
    )
    result = run_with_check_option(project, BACKEND_INDEPENDENT_TESTS)
    assert_only_nondeterministic_tests_fail(result)


@pytest.mark.smoke
def test_check_option_fails_at_aggregation_line_unless_marked_unchecked(project):
    tests = """
        def compute_averages(rdd):
            return rdd.reduceByKey(mean)

        def test_checked(oop_sc):
            assert compute_averages(oop_sc.parallelize(PAIRS, 1)).count() == 2

        @pytest.mark.oop_unchecked
        def test_unchecked(oop_sc):
            assert compute_averages(oop_sc.parallelize(PAIRS, 1)).count() == 2
        """
    result = run_with_check_option(project, tests, "--strict-markers")
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines(
        [
            ">       assert compute_averages(oop_sc*",
            ">       return rdd.reduceByKey(mean)",
            "E * reduceByKey(mean) at test_jobs.py:14 is not deterministic",
            "E * mean is not associative*",
            "E * run([[][[]5, 3, 1]])  *# 2.5",
            "test_jobs.py:14: NonDeterministic",
        ]
    )
    result.stdout.no_fnmatch_line("*aggregation_check.py*")
    project.run_pytest("--strict-markers").assert_outcomes(passed=2)


def test_check_option_does_not_change_behavior_of_correct_suite(project):
    tests = """
        import threading
        import numpy

        def test_ignored_record_is_counted_once(oop, oop_sc):
            with oop.ignore(max_count=1) as ignored:
                assert oop_sc.parallelize(["1", "x", "2", "3"]).map(int).reduce(add) == 6
            assert (ignored.count, ignored.fraction) == (1, 0.25)

        def test_failure_preserves_origin(oop, oop_sc):
            with oop.raises(TypeError) as failed:
                oop_sc.parallelize([("a", 1), ("b", 2), 3]).reduceByKey(add).collect()
            assert (failed.records, str(failed.origins[0])) == ([3], "index 2")

        def test_partitioner_is_preserved_and_second_action_adds_no_samples(oop_sc):
            partitioned = oop_sc.parallelize([("a", 1), ("a", 3)]).partitionBy(3)
            means = partitioned.reduceByKey(mean, 3)
            assert means.partitioner == partitioned.partitioner
            assert "shuffle" not in means.toDebugString().decode().partition("filter")[0]
            assert means.collect() == means.collect() == [("a", 2)]

        def test_samples_are_copied_before_mutation(oop_sc):
            vectors = oop_sc.range(3000).map(lambda n: numpy.array([n / 7, 1]))
            assert vectors.reduce(numpy.ndarray.__iadd__)[1] == 3000

        def test_uncopyable_values_skip_check(oop_sc):
            locks = oop_sc.range(4).map(lambda n: threading.Lock())
            assert locks.aggregate(0, lambda n, _: n + 1, add) == 4

        def test_invalid_arguments_raise_usual_errors(oop_sc):
            with pytest.raises(TypeError, match="reduce needs a function, not int"):
                oop_sc.range(3).reduce(1)
            with pytest.raises(TypeError, match="missing 1 required"):
                oop_sc.range(3).fold(0)

        def test_trace_skips_probe_operator(oop, oop_sc):
            totals = oop_sc.parallelize(PAIRS).reduceByKey(add)
            assert oop.trace(totals, lambda p: p[1] == 3).records == [("b", 1), ("b", 2)]
        """
    result = run_with_check_option(project, tests)
    result.assert_outcomes(passed=7)
    result.stdout.fnmatch_lines(["*aggregate(<lambda>, add) was not checked: copying a value*"])


def test_check_option_reports_fixture_and_masked_violations_under_xdist(project):
    tests = """
        from pytest_oop import Context

        @pytest.fixture(scope="module")
        def differences():
            with Context("local[1]") as sc:
                yield sc.parallelize(PAIRS).reduceByKey(sub)

        def test_unevaluated_fixture_rdd_passes(differences):
            assert differences.getNumPartitions() == 1

        def test_evaluated_fixture_rdd_fails(differences):
            assert differences.count() == 2

        def test_assertion_failure_includes_violation(oop_sc):
            assert oop_sc.parallelize([1, 2, 3], 2).reduce(sub) == -4

        def test_list_order_difference_does_not_mask_violation(oop_sc):
            oop_sc.parallelize([[1], [2], [3]]).reduce(lambda a, b: (a + b)[:2])

        @pytest.fixture
        def folded_sum(oop_sc):
            return oop_sc.range(3).fold(1, add)

        def test_aggregation_in_fixture_fails_test(folded_sum):
            assert folded_sum > 3

        def test_large_values(oop_sc):
            oop_sc.parallelize(range(9), 1).map(lambda n: bytes([n]) * 2**21).reduce(lambda a, b: a)

        def test_secret_is_redacted(oop_sc):
            logins = [{"password": "-".join(["hunter", str(n)]), "n": n} for n in (1, 2)]
            oop_sc.parallelize(logins).reduce(lambda a, b: a)
        """
    result = run_with_check_option(project, tests, "-n1")
    result.assert_outcomes(passed=1, failed=6)
    result.stdout.fnmatch_lines(
        ["E * assert 2 == -4", "E * --oop-check: reduce(sub) at *", "*6 aggregations ran*"]
    )
    assert "hunter-" not in result.stdout.str()


def test_check_option_samples_repeated_key_among_thousands_of_keys(project):
    project.makepyfile(
        PRELUDE
        + """
def test_three_values_per_key(oop_sc):
    rows = [(key, day * day) for day in range(3) for key in range(3000)]
    oop_sc.parallelize(rows, 2).reduceByKey(mean).collect()

def test_one_value_per_key(oop_sc):
    oop_sc.range(3000).keyBy(str).reduceByKey(mean).collect()

def test_printing_function(oop_sc):
    oop_sc.range(3).reduce(lambda a, b: print("merging") or a + b)
"""
    )
    result = project.run_pytest("--oop-check", "--tb=line")
    result.assert_outcomes(failed=1, passed=2)
    result.stdout.fnmatch_lines(["*not checked: none of the keys that were sampled had three*"])
    result.stdout.no_fnmatch_line("*merging*")
