"""Tests of `oop.trace` on RDDs."""

import random
from operator import add

import pytest

from pytest_oop import SKIP, Harness, JobFailed, Unsupported, handle

LEFT = [("a", 1), ("b", 2), ("a", 3), ("c", 4)]
RIGHT = [("a", 10), ("d", 20), ("a", 30)]
A_LEFT, A_RIGHT = [("a", 1), ("a", 3)], [("a", 10), ("a", 30)]


def has_key_a(pair):
    return pair[0] == "a"


def equals(expected):
    return lambda record: record == expected


def append(items, item):
    items.append(item)
    return items


# Each case is (pipeline over LEFT and RIGHT, output predicate, expected source records).
CASES = {
    "map": (lambda x, y: x.map(lambda p: p[1] * 2), equals(6), [("a", 3)]),
    "filter": (lambda x, y: x.filter(lambda p: p[1] > 1).keys(), equals("a"), [("a", 3)]),
    "flatMap": (lambda x, y: x.values().flatMap(range), equals(2), [("a", 3), ("c", 4)]),
    "keyBy": (lambda x, y: x.keyBy(lambda p: p[1]).mapValues(len), equals((2, 2)), [("b", 2)]),
    "flatMapValues": (lambda x, y: x.flatMapValues(range), equals(("a", 1)), [("a", 3)]),
    "union": (lambda x, y: x.union(y) + x, has_key_a, A_LEFT + A_RIGHT),
    "context union": (lambda x, y: x.context.union([y, x]), has_key_a, A_RIGHT + A_LEFT),
    "repartition": (lambda x, y: x.repartition(3).coalesce(2), has_key_a, A_LEFT),
    "partitionBy": (lambda x, y: x.partitionBy(3).partitionBy(3).cache(), has_key_a, A_LEFT),
    "sortBy": (
        lambda x, y: x.sortBy(lambda p: p[1], ascending=False).zipWithIndex(),
        lambda p: p[1] == 0,
        [("c", 4)],
    ),
    "sortByKey": (
        lambda x, y: x.sortByKey(False, 1).zipWithUniqueId(),
        lambda p: p[1] == 1,
        [("b", 2)],
    ),
    "sort within": (lambda x, y: x.repartitionAndSortWithinPartitions(2), has_key_a, A_LEFT),
    "sampleByKey": (lambda x, y: x.sampleByKey(False, {"a": 1, "b": 0, "c": 0}, 1), bool, A_LEFT),
    "zip": (lambda x, y: x.keys().zip(x.values()), equals(("b", 2)), [("b", 2)]),
    "cartesian": (
        lambda x, y: x.values().cartesian(y.values()),
        equals((4, 20)),
        [("c", 4), ("d", 20)],
    ),
    "glom": (lambda x, y: x.glom(), lambda rows: ("c", 4) in rows, LEFT[2:]),
    "reduceByKey": (lambda x, y: x.reduceByKey(func=add), equals(("a", 4)), A_LEFT),
    "foldByKey": (lambda x, y: x.foldByKey(0, add, 3), equals(("c", 4)), [("c", 4)]),
    "aggregateByKey": (lambda x, y: x.aggregateByKey([], append, add), has_key_a, A_LEFT),
    "combineByKey": (lambda x, y: x.combineByKey(lambda v: [v], append, add), has_key_a, A_LEFT),
    "distinct": (lambda x, y: x.keys().distinct(), equals("a"), A_LEFT),
    "groupByKey": (lambda x, y: x.groupByKey().mapValues(len), equals(("a", 2)), A_LEFT),
    "groupBy": (lambda x, y: x.groupBy(lambda p: p[1] % 2), lambda p: p[0], A_LEFT),
    "cogroup": (lambda x, y: x.cogroup(y), has_key_a, A_LEFT + A_RIGHT),
    "groupWith": (lambda x, y: x.groupWith(y, y), lambda p: not p[1][0], [("d", 20)]),
    "join": (lambda x, y: x.join(other=y), equals(("a", (3, 10))), [("a", 3), ("a", 10)]),
    "self join": (lambda x, y: x.join(x), equals(("a", (3, 3))), [("a", 3)]),
    "left join": (lambda x, y: x.leftOuterJoin(y), equals(("b", (2, None))), [("b", 2)]),
    "right join": (lambda x, y: x.rightOuterJoin(y), equals(("d", (None, 20))), [("d", 20)]),
    "full join": (
        lambda x, y: x.fullOuterJoin(y),
        lambda p: None in p[1],
        [("b", 2), ("c", 4), ("d", 20)],
    ),
    "subtractByKey": (lambda x, y: x.subtractByKey(y), bool, [("b", 2), ("c", 4)]),
    "subtract": (lambda x, y: y.keys().subtract(x.keys()), bool, [("d", 20)]),
    "intersection": (lambda x, y: x.keys().intersection(y.keys()), bool, A_LEFT + A_RIGHT),
}


def assert_trace_case(name, oop, sc):
    pipeline, when, expected = CASES[name]
    rdd = pipeline(sc.parallelize(LEFT, 2), sc.parallelize(RIGHT, 2))
    assert oop.trace(rdd, when).records == expected


@pytest.mark.parametrize("name", CASES)
def test_trace_returns_source_records_for_each_transformation(name, oop, oop_sc):
    assert_trace_case(name, oop, oop_sc)


def test_trace_returns_source_records_for_group_by_on_spark(oop, spark):
    assert_trace_case("groupBy", oop, spark.sparkContext)


def test_trace_follows_shuffle_and_join_in_both_directions(oop, sc, tmp_path):
    (tmp_path / "north.txt").write_text("Rossi 4\nVerdi 1\n")
    (tmp_path / "south.txt").write_text("Verdi 2\nNeri 5\nNeri 1\nRossi -90\n")
    votes = sc.textFile(str(tmp_path), 3).map(str.split).mapValues(int).reduceByKey(add, 2)
    totals = votes.join(sc.parallelize([("Verdi", "green"), ("Rossi", "red")], 2), 1)

    backward_trace = oop.trace(totals, lambda row: row[1][0] < 0)
    assert {
        (record, origin.file, origin.line, origin.index) for record, origin in backward_trace
    } == {
        ("Rossi 4", str(tmp_path / "north.txt"), 1, None),
        ("Rossi -90", str(tmp_path / "south.txt"), 4, None),
        (("Rossi", "red"), None, None, 1),
    }
    assert oop.trace(totals, source=equals("Verdi 2")).records == [("Verdi", (3, "green"))]


def test_forward_trace_returns_partition_and_position_of_each_output(oop, oop_sc):
    rdd = oop_sc.parallelize([1, 2, 3, 4], 2).flatMap(lambda n: [n, -n])
    trace = oop.trace(rdd, source=equals(4))
    assert trace.records == [4, -4]
    assert list(map(str, trace.origins)) == ["partition 1, position 2", "partition 1, position 3"]
    assert oop.trace(rdd, source=equals(5)) == []


def test_trace_distinguishes_equal_records(oop, oop_sc):
    rdd = oop_sc.parallelize(["x"] * 100, 4).zipWithIndex().sample(False, 0.2, seed=7)
    assert [origin.index for origin in oop.trace(rdd, bool).origins] == rdd.values().collect()


def test_trace_returns_record_as_it_was_before_mutation(oop, oop_sc):
    rdd = oop_sc.parallelize([[1], [2]]).map(list.pop)
    assert oop.trace(rdd, equals(2)).records == [[2]]


def test_trace_reports_file_as_origin_for_whole_text_files(oop, oop_sc, tmp_path):
    for name in "abc":
        (tmp_path / name).write_text(name)
    trace = oop.trace(oop_sc.wholeTextFiles(str(tmp_path), 1).values(), equals("b"))
    assert [origin.file for origin in trace.origins] == [str(tmp_path / "b")]


def test_trace_of_long_pipeline_does_not_exceed_recursion_limit(oop, oop_sc):
    rdd = oop_sc.parallelize([0])
    for number in range(1, 1200):
        rdd = rdd.coalesce(1) if number % 600 == 0 else rdd + oop_sc.emptyRDD()
    assert oop.trace(rdd, equals(0)).records == [0]


def test_trace_omits_dropped_records_and_counts_them_once(oop, oop_sc):
    def parse_digits(text):
        yield from map(int, text)

    lines = oop_sc.parallelize(["12", "1x", "01", "21"])
    rdd = lines.flatMap(handle(parse_digits, ValueError, lambda *_: SKIP)).map(lambda n: 1 / n)
    with oop.ignore(max_count=2) as ignored:
        assert rdd.count() == 5
        assert oop.trace(rdd, equals(1)).records == ["12", "01", "21"]
    assert ignored.count == oop.ignored.count == 2


def test_policy_does_not_ignore_predicate_error(oop, oop_sc):
    with oop.ignore(max_count=10), pytest.raises(JobFailed, match="ZeroDivisionError"):
        oop.trace(oop_sc.parallelize([0, 1]), lambda n: 1 / n)


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        (lambda rdd: rdd.mapPartitions(sorted).map(str), "mapPartitions cannot be traced"),
        (lambda rdd: rdd.pipe("cat"), "pipe cannot be traced"),
        (lambda rdd: rdd.randomSplit([1, 1], 3)[0], "randomSplit cannot be traced"),
        (lambda rdd: rdd.sample(False, 0.5), "sample without a seed"),
        (lambda rdd: rdd.map(lambda n: random.random()), "gave other records"),
    ],
)
def test_untraceable_pipeline_raises_unsupported(oop, oop_sc, pipeline, message):
    with pytest.raises(Unsupported, match=message):
        oop.trace(pipeline(oop_sc.range(10)), bool)


def test_trace_raises_if_closure_variable_changed(oop, oop_sc):
    rdd = oop_sc.parallelize([("a", 1)])
    for step in (1, 2):
        rdd = rdd.mapValues(lambda n: n + step).reduceByKey(add, step)  # noqa: B023
    with pytest.raises(Unsupported, match="a variable that has changed"):
        oop.trace(rdd, bool)


def test_trace_repr_is_redacted(oop, oop_sc):
    trace = oop.trace(oop_sc.parallelize([{"user": "ann", "password": "hunter2"}] * 12), bool)
    assert trace.records[0]["password"] == "hunter2"
    assert "index 9   {'user': 'ann', 'password': '<redacted>'}\n    ... and 2 more" in repr(trace)
    with Harness(records="hide"):
        assert "ann" not in repr(trace)


def test_invalid_argument_raises_descriptive_error(oop, oop_sc):
    rdd = oop_sc.range(3)
    with pytest.raises(TypeError, match="needs an RDD, not list"):
        oop.trace([1], bool)
    with pytest.raises(TypeError, match="give either when"):
        oop.trace(rdd)
    with pytest.raises(TypeError, match="give either when"):
        oop.trace(rdd, bool, source=bool)
    with pytest.raises(TypeError, match="a function of a record, not int"):
        oop.trace(rdd, 0)
