"""The report shows the user's error, line and record, whatever their types."""

import dataclasses
import re
from types import SimpleNamespace

import pytest

from pytest_oop import SKIP, Harness, handle
from tests.job_failures import capture_job_failure


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    code: int


class ResponseError(Exception):
    __slots__ = ("unset",)

    def __init__(self, body):
        self.body = body

    def __getattr__(self, name):
        return self.body[name]


def raise_frozen_error(record):
    try:
        int("x")
    except ValueError as error:
        raise FrozenError(7) from error


def raise_response_error(record):
    raise ResponseError({"code": 7}) from ValueError("x")


RAISING_FUNCTIONS = {raise_frozen_error: FrozenError, raise_response_error: ResponseError}


@pytest.mark.parametrize(("function", "error_type"), RAISING_FUNCTIONS.items())
def test_error_with_attribute_hooks_is_reported_and_replayed(any_sc, function, error_type):
    error = capture_job_failure(any_sc.parallelize(["order 1"], 1).map(function).collect)
    assert "'order 1'" in str(error) and f"in {function.__name__}" in str(error)
    cause = error.__cause__
    assert (type(cause), cause.code, type(cause.__cause__)) == (error_type, 7, ValueError)
    with pytest.raises(error_type):
        error.failures.groups[0].replay()


@pytest.mark.parametrize(("function", "error_type"), RAISING_FUNCTIONS.items())
def test_error_with_attribute_hooks_is_ignored_or_annotated(oop, oop_sc, function, error_type):
    rdd = oop_sc.range(2, numSlices=1)
    with oop.ignore(max_count=2, errors=error_type):
        assert rdd.map(function).count() == 0
    skip_all = handle(function, error_type, lambda error, record: SKIP)
    with oop.raises(error_type):
        rdd.mapPartitions(skip_all).count()


@pytest.mark.parametrize(("function", "error_type"), RAISING_FUNCTIONS.items())
def test_capture_reraises_error_with_attribute_hooks(tmp_path, function, error_type):
    with Harness(dir=tmp_path) as harness, pytest.raises(error_type):
        harness.capture()(function)(1)
    assert len(harness.artifacts) == 1


def test_cython_frame_is_not_reported_as_user_frame(oop_sc):
    pandas = pytest.importorskip("pandas")
    rdd = oop_sc.parallelize(["soon"], 1)
    for function in (lambda text: pandas.to_datetime(text), pandas.Timestamp):
        error = capture_job_failure(rdd.map(function).collect)
        assert error.failures.groups[0].location.file == __file__


def test_failure_in_pyspark_code_is_reported_at_user_call_site(any_sc):
    unsortable_rdd = any_sc.parallelize([("a", 1), (None, 2)], 1).sortByKey()
    assert capture_job_failure(unsortable_rdd.collect).failures.groups[0].location.file == __file__


def test_generated_method_is_not_reported_as_user_frame(oop_sc):
    @dataclasses.dataclass(frozen=True)
    class Order:
        amount: int

    error = capture_job_failure(
        oop_sc.range(1).map(lambda number: setattr(Order(number), "amount", 0)).collect
    )
    assert error.failures.groups[0].location.file == __file__


def test_exception_group_shows_nested_members_with_their_lines(oop_sc):
    def validate_order(order):
        try:
            return 1 // order
        except ZeroDivisionError as error:
            nested_group = ExceptionGroup("inner", [error])
        raise ExceptionGroup("invalid order", [nested_group, KeyError("sku")])

    report = str(capture_job_failure(oop_sc.range(1).map(validate_order).collect))
    line_number = validate_order.__code__.co_firstlineno + 2
    assert f".py:{line_number} in validate_order: ZeroDivisionError: " in report
    assert "    | KeyError: 'sku'\n" in report


def test_stop_iteration_report_contains_pyspark_message(any_sc):
    rdd = any_sc.parallelize([1], 1).map(lambda _: next(iter(())))
    assert (
        "[STOP_ITERATION_OCCURRED] Caught StopIteration thrown from user's code; failing the task"
        in str(capture_job_failure(rdd.collect))
    )


@pytest.mark.parametrize(
    "transform",
    [
        lambda rdd: rdd.distinct(),
        lambda rdd: rdd.subtract(rdd.context.range(1)),
        lambda rdd: rdd.context.range(1).intersection(rdd),
    ],
)
def test_unhashable_records_are_reported_without_engine_pair(oop_sc, transform):
    error = capture_job_failure(transform(oop_sc.parallelize([1, [2], {3}], 1)).collect)
    assert error.failures.records == [[2], {3}]
    with pytest.raises(TypeError, match="unhashable"):
        error.failures.groups[0].replay()


@pytest.mark.parametrize(
    "action",
    [
        lambda rdd: rdd.sortByKey(keyfunc=lambda key: key and key.upper()).collect(),
        lambda rdd: rdd.sortBy(lambda pair: pair[0]).collect(),
        lambda rdd: rdd.repartitionAndSortWithinPartitions(1, keyfunc=lambda key: key).collect(),
        lambda rdd: rdd.top(1, lambda pair: pair[0]),
    ],
)
def test_failed_sort_reports_last_record_without_sort_key(oop_sc, action):
    rdd = oop_sc.parallelize([("a", 1), (None, 2)], 1)
    assert capture_job_failure(lambda: action(rdd)).failures.records == [(None, 2)]


def test_failure_to_partition_by_computed_key_labels_key_and_record(oop_sc):
    error = capture_job_failure(oop_sc.parallelize([5], 1).groupBy(lambda n: [n]).collect)
    assert "key=[5], record=5" in str(error)
    with pytest.raises(TypeError, match="unhashable"):
        error.failures.groups[0].replay()


@pytest.mark.parametrize(
    ("action", "partition_count"),
    [
        (lambda rdd, key: rdd.max(key), 1),
        (lambda rdd, key: rdd.min(key), 2),
        (lambda rdd, key: rdd.top(1, key), 2),
    ],
)
def test_failed_comparison_labels_keys_and_records(oop_sc, action, partition_count):
    rdd = oop_sc.parallelize(["a", "b"], partition_count)
    error = capture_job_failure(lambda: action(rdd, {"a": 1}.get))
    assert re.search(r"accumulator=.key=1, record='a'., value=.key=None, record='b'", str(error))
    with pytest.raises(TypeError, match="not supported between"):
        error.failures.groups[0].replay()


FILLER = {f"field_{index}": "filler " * 5 for index in range(60)}
AGE_KEY = "age in years"


@pytest.mark.parametrize(
    ("record", "function", "expected_fields"),
    [
        (FILLER | {"body": "text"}, lambda row: row["body"]["id"], "body='text'"),
        (FILLER | {"a": 1, "b": 0}, lambda row: row["a"] / row.get("b"), "a=1  b=0"),
        (FILLER | {"user": {"ids": [1, ""]}}, lambda r: 1 + r["user"]["ids"][1], "user.ids[1]=''"),
        (FILLER | {AGE_KEY: None}, lambda row: int(row[AGE_KEY]), "['age in years']=None"),
        ([*FILLER, "x"], lambda fields: int(fields[-1]), "[-1]='x'"),
        (SimpleNamespace(**FILLER, qty=0), lambda order: 1 / order.qty, "qty=0"),
        (FILLER | {"password": "tiramisu"}, lambda r: int(r["password"]), "password='<redacted>'"),
    ],
)
def test_wide_record_starts_with_fields_of_failing_line(oop_sc, record, function, expected_fields):
    report = str(capture_job_failure(oop_sc.parallelize([record], 1).map(function).collect))
    assert f"index 0   {expected_fields}   in " in report


def test_wide_pair_starts_with_fields_of_its_value(oop_sc):
    pairs = oop_sc.parallelize([("key", FILLER | {"qty": 0})], 1)
    report = str(capture_job_failure(pairs.mapValues(lambda row: 1 / row["qty"]).collect))
    assert "index 0   [1].qty=0   in ('key', " in report
