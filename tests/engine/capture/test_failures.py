"""The records, origins, variables and exceptions that a failed job reports."""

import json
import threading
import time
from operator import add

import pytest

from oop_engine.values.saved_value import restore_value
from pytest_oop import Harness
from tests.job_failures import OPERATOR_ACTIONS, capture_job_failure, get_innermost_frame


@pytest.fixture(params=[2, 0], ids=["pool", "inline"])
def sc(request, oop_sc):
    with Harness(workers=request.param):
        yield oop_sc


def parse_line(line):
    fields = line.split()
    return fields[0], int(fields[1])


def test_failed_job_reports_every_record_with_group_and_origin(sc, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = ["a 1"] * 1000
    lines[2], lines[400], lines[990] = "short", "b x", "c y"
    (tmp_path / "in.txt").write_text("\n".join(lines))

    error = capture_job_failure(sc.textFile("in.txt", 4).map(parse_line).reduceByKey(add).collect)

    failures = error.failures
    assert (failures.count, failures.fraction, failures.at_least) == (3, 0.003, False)
    assert failures.records == ["short", "b x", "c y"]
    assert [str(origin) for origin in failures.origins] == ["in.txt:3", "in.txt:401", "in.txt:991"]
    assert [(type(g.error), g.count) for g in failures.groups] == [(ValueError, 2), (IndexError, 1)]
    assert str(error).startswith("3 of 1,000 records failed in map(parse_line)\n")
    assert "return fields[0], int(fields[1])" in str(error)
    assert get_innermost_frame(error.__cause__).f_locals == {"line": "b x", "fields": ["b", "x"]}
    assert all(group.error.__context__ is None for group in failures.groups)
    df = failures.to_pandas()
    assert list(df.error) == ["IndexError", "ValueError", "ValueError"]
    assert df.message[2].endswith("'y'")


def test_origin_is_preserved_through_filter_and_flat_map(sc):
    rdd = sc.parallelize([[1], [], [2, 0, 0], [0]], 2).filter(len).flatMap(iter)
    failures = capture_job_failure(rdd.map(lambda n: 1 / n).collect).failures
    assert [origin.index for origin in failures.origins] == [2, 2, 3]
    assert failures.fraction == 3 / 5


def test_origin_is_partition_position_after_shuffle_cache_or_map_partitions(sc):
    pairs = sc.parallelize([(0, 1), (1, 1), (3, 0)], 1)
    for rdd, expected_origin in (
        (pairs.partitionBy(2), "partition 1, position 1"),
        (pairs.map(tuple).cache(), "partition 0, position 2"),
        (pairs.mapPartitions(list), "partition 0, position 2"),
    ):
        failures = capture_job_failure(rdd.mapValues(lambda n: 1 / n).count).failures
        assert (failures.records, str(failures.origins[0])) == ([(3, 0)], expected_origin)


def test_search_stops_at_1000_failures_per_task(sc):
    error = capture_job_failure(sc.parallelize(range(5000), 2).map(lambda n: 1 / 0).count)
    assert error.failures.count == 2000
    assert str(error).startswith("at least 2,000 records failed")


def test_downstream_writer_receives_first_error_and_does_not_commit(sc, tmp_path):
    log_path = tmp_path / "log"

    def write_records(records):
        received = []
        try:
            received.extend(records)
        except ValueError:
            log_path.write_text(f"rolled back {received}")
            raise
        log_path.write_text("committed")

    rdd = sc.parallelize(["1", "x", "2", "y"], 1).map(int)
    assert capture_job_failure(lambda: rdd.foreachPartition(write_records)).failures.records == [
        "x",
        "y",
    ]
    assert log_path.read_text() == "rolled back [1]"


def test_foreach_and_first_failure_option_disable_search(sc, tmp_path):
    def touch_file(name):
        (tmp_path / str(int(name))).touch()

    rdd = sc.parallelize(["1", "x", "2", "y"], 1)
    assert capture_job_failure(lambda: rdd.foreach(touch_file)).failures.records == ["x"]
    with Harness(first_failure=True):
        assert capture_job_failure(rdd.map(touch_file).count).failures.at_least
    assert [path.name for path in tmp_path.iterdir()] == ["1"]


def test_failed_stage_calls_function_once_per_record_and_skips_later_stages(sc, tmp_path):
    def log_call(stage, record):
        with open(tmp_path / "calls", "a") as file:
            file.write(f"{stage}{record} ")
        return 1 // record, 1

    rdd = sc.parallelize([1, 0, 2, 3], 2).map(lambda n: log_call("a", n)).groupByKey()
    capture_job_failure(rdd.map(lambda pair: log_call("b", 1)).collect)
    assert sorted((tmp_path / "calls").read_text().split()) == ["a0", "a1", "a2", "a3"]


def test_failed_write_leaves_no_output_directory(sc, tmp_path):
    rdd = sc.parallelize(["1", "x"], 2).map(int)
    capture_job_failure(lambda: rdd.saveAsTextFile(str(tmp_path / "out")))
    assert list(tmp_path.iterdir()) == []


def mutate_and_raise(pair):
    values = pair[1] if isinstance(pair[1], list) else next(iter(pair[1]))
    values.clear()
    raise KeyError


@pytest.mark.parametrize(
    "transform",
    [
        lambda rdd: rdd.filter(bool),
        lambda rdd: rdd.map(tuple).cache(),
        lambda rdd: rdd.partitionBy(2),
        lambda rdd: rdd.sortByKey(numPartitions=2),
        lambda rdd: rdd.repartition(2),
        lambda rdd: rdd.join(rdd.mapValues(len)),
        lambda rdd: rdd.groupByKey(),
    ],
)
def test_mutated_input_record_is_reported_with_original_value(sc, transform):
    error = capture_job_failure(
        transform(sc.parallelize([("k", ["original value"])])).map(mutate_and_raise).count
    )
    assert "original value" in repr(error.failures.records)
    assert "as it stood" not in str(error)


def test_intermediate_record_is_labelled_only_if_mutable(sc):
    source = sc.parallelize(["a"])
    mutable = source.map(lambda x: (x, [x])).map(mutate_and_raise)
    assert "as it stood" in str(capture_job_failure(mutable.count))
    immutable = source.map(lambda x: (x, x)).map(int)
    assert "as it stood" not in str(capture_job_failure(immutable.count))


def test_unserializable_variables_become_placeholders(sc):
    class Unserializable:
        def __repr__(self):
            raise RuntimeError

        def __reduce__(self):
            raise RuntimeError

    def raise_error(n):
        lock, picklable = threading.Lock(), {"n": n}  # noqa: F841
        oversized, unserializable = "x" * 10**7, Unserializable()  # noqa: F841
        nested = [1, lock]  # noqa: F841
        raise ValueError("user error")

    cause = capture_job_failure(sc.parallelize([7]).map(raise_error).count).__cause__
    variables = get_innermost_frame(cause).f_locals
    assert (
        str(cause) == "user error"
        and variables["picklable"] == {"n": 7}
        and variables["nested"][0] == 1
    )
    assert "cannot be pickled" in repr(variables["lock"])
    assert "larger than" in repr(variables["oversized"])
    assert "RuntimeError" in repr(variables["unserializable"])


class KeywordOnlyError(LookupError):
    __slots__ = ("hint",)

    def __init__(self, code, *, hint):
        super().__init__(f"code {code}")
        self.code, self.hint, self.lock = code, hint, threading.Lock()


def test_exception_keeps_type_message_notes_and_cause(sc):
    def raise_error(n):
        try:
            json.loads("{")
        except ValueError as error:
            wrapper = KeywordOnlyError(n, hint="retry")
            wrapper.add_note("a note")
            raise wrapper from error

    error = capture_job_failure(sc.parallelize([7]).map(raise_error).count)
    cause = error.__cause__
    assert (type(cause), str(cause), cause.code, cause.hint) == (
        KeywordOnlyError,
        "code 7",
        7,
        "retry",
    )
    assert cause.__notes__ == ["a note"]
    assert (type(cause.__cause__), cause.__cause__.pos) == (json.JSONDecodeError, 1)
    assert "a note" in str(error) and "caused by JSONDecodeError" in str(error)


@pytest.mark.parametrize(
    "raise_error",
    [
        lambda: open("/no/such/file"),  # noqa: SIM115
        lambda: b"\xff".decode(),
        lambda: compile("1 +", "text", "eval"),
        lambda: {}["missing"],
        lambda: __import__("no_such_module"),
        lambda: (1).missing,
        lambda: next(iter([])),
        lambda: exit(3),
        lambda: (_ for _ in ()).throw(ExceptionGroup("several", [KeyError(1), OSError(2, "x")])),
    ],
)
def test_builtin_exception_keeps_type_and_message(sc, raise_error):
    with pytest.raises(BaseException) as expected:
        raise_error()
    cause = capture_job_failure(sc.parallelize([1]).map(lambda _: raise_error()).collect).__cause__
    assert (type(cause), str(cause)) == (expected.type, str(expected.value))


def test_builtin_function_failure_uses_call_site_as_frame(sc):
    error = capture_job_failure(sc.parallelize(["x"]).map(int).count)
    assert ".map(int).count" in str(error)
    assert get_innermost_frame(error.__cause__).f_locals == {"record": "x"}


def test_combiner_failure_reports_operands(sc):
    pairs = [("k", 1), ("k", "x")]
    map_side_error = capture_job_failure(sc.parallelize(pairs, 1).reduceByKey(add).collect)
    assert "key='k', accumulator=1, value='x'" in str(map_side_error)
    merge_error = capture_job_failure(sc.parallelize(pairs, 2).reduceByKey(add).collect)
    assert merge_error.failures.records == [("k", 1, "x")]
    driver_error = capture_job_failure(lambda: sc.parallelize([1, "x"], 2).reduce(add))
    assert isinstance(driver_error, TypeError)
    assert "on the driver   accumulator=1, value='x'" in str(driver_error)
    with pytest.raises(TypeError, match="unsupported operand"):
        map_side_error.failures.groups[0].replay()


@pytest.mark.parametrize(
    "action",
    [
        *OPERATOR_ACTIONS,
        lambda rdd, fn: rdd.flatMap(fn).count(),
        lambda rdd, fn: rdd.keyBy(fn).count(),
        lambda rdd, fn: rdd.mapValues(fn).count(),
        lambda rdd, fn: rdd.flatMapValues(fn).count(),
        lambda rdd, fn: rdd.aggregate(0, fn, add),
        lambda rdd, fn: rdd.treeAggregate(0, lambda a, b: a, fn),
    ],
)
def test_operator_failure_is_captured_and_replayable(oop_sc, action):
    def raise_error(*arguments):
        raise KeywordOnlyError(len(arguments), hint="")

    error = capture_job_failure(lambda: action(oop_sc.parallelize([(1, 2)] * 4), raise_error))
    assert get_innermost_frame(error.__cause__).f_code.co_name == "raise_error"
    with pytest.raises(KeywordOnlyError, match=str(error.__cause__)):
        error.failures.groups[0].replay()


def test_snapshot_contains_window_around_failed_record(sc):
    rdd = sc.parallelize([[n] for n in range(500)], 1).map(lambda r: 1 / (r.pop() - 62))
    with Harness(window=6):
        (snapshot,) = capture_job_failure(rdd.count).failures.groups[0].snapshots
    assert restore_value(snapshot.window) == [[n] for n in range(59, 65)]
    assert snapshot.focus_index == 3


def test_report_size_is_bounded_for_many_long_errors(sc):
    def raise_error(n):
        raise type(f"Error{n % 30}", (Exception,), {})("long " * 1000 + "\n" * 50)

    report = str(capture_job_failure(sc.parallelize(range(300)).map(raise_error).count))
    assert len(report.splitlines()) <= 30 and max(map(len, report.splitlines())) < 200
    assert "26 more groups" in report


def test_partition_function_receives_list_or_range(any_sc):
    sorted_rdd = any_sc.parallelize([3, 1, 2], 1).mapPartitions(sorted)
    assert sorted_rdd.mapPartitions(lambda numbers: [len(numbers), numbers[0]]).collect() == [3, 1]
    ranges = any_sc.range(4, numSlices=2)
    assert ranges.mapPartitions(lambda numbers: [len(numbers) + sum(numbers)]).collect() == [3, 7]


def test_stop_iteration_in_partition_function_fails_job(any_sc):
    def skip_header(records):
        next(records)
        return records

    error = capture_job_failure(any_sc.parallelize([1], 2).mapPartitions(skip_header).collect)
    assert isinstance(error.__cause__, StopIteration)


@pytest.mark.parametrize("remaining_text", ["x", "1"])
@pytest.mark.slow
def test_search_after_first_is_time_limited(oop, oop_sc, remaining_text):
    slow_rdd = oop_sc.parallelize("x" + remaining_text * 5000, 1).map(
        lambda text: time.sleep(0.1) or int(text)
    )
    with oop.raises(ValueError) as failed:
        slow_rdd.first()
    assert failed.at_least and failed.count < 100
