"""The identity of failures, the loss fraction, and what the report says about both."""

import json
import random
import uuid
from collections import Counter
from fractions import Fraction
from operator import add

import pytest

from oop_engine.capture.input_reader import PartitionKey
from oop_engine.driver import step_counter
from oop_engine.lineage import Step, compute_loss_fraction
from pytest_oop import IgnoreLimitExceeded, JobFailed

PAIRS = [("bot", "x")] * 90 + [(f"user{index}", "1") for index in range(10)]


def sum_texts(texts):
    return sum(map(int, texts))


def test_changed_source_gives_new_failures(oop, oop_sc, tmp_path):
    feed = tmp_path / "feed.txt"
    feed.write_text("1\nx\n")
    numbers = oop_sc.textFile(str(feed), 1).map(int)

    with oop.ignore(max_count=3) as ignored:
        for text in "xyxzy":
            feed.write_text(f"1\n{text}\n")
            numbers.collect()
        assert (ignored.records, ignored.fraction) == (["x", "y", "z"], 3 / 4)
        feed.write_text("1\nw\n")
        with pytest.raises(IgnoreLimitExceeded):
            numbers.collect()


class Order:
    """Has no `__eq__`, and pickles differently when `first` and `second` are one object."""

    def __init__(self, text):
        self.first, self.second = [text], [text]
        if random.SystemRandom().random() < 0.5:
            self.second = self.first


@pytest.mark.parametrize("create_record", [str, Order, lambda number: float("nan")])
def test_equal_record_with_varying_message_counts_once(oop, oop_sc, create_record):
    def call_service(record):
        raise ValueError(f"request {uuid.uuid4()}")

    results = oop_sc.range(20).map(create_record).map(call_service)

    with oop.ignore(max_count=20) as ignored:
        for _ in range(3):
            results.count()

    assert ignored.count == 20


def test_grouped_record_counts_as_its_values(oop, any_sc):
    pairs = any_sc.parallelize(PAIRS, 2)

    with pytest.raises(IgnoreLimitExceeded, match=r"1 of 11 .* \(90% of the data\)"):  # noqa: SIM117
        with oop.ignore(max_fraction=0.5):
            pairs.groupByKey().mapValues(list).mapValues(sum_texts).collect()
    with oop.ignore(max_count=1) as ignored:
        groups = pairs.cogroup(any_sc.parallelize([("bot", "2")] * 100, 1))
        groups.mapValues(lambda sides: sum_texts(sides[0])).count()

    assert (ignored.count, ignored.fraction) == (1, 190 / 200)


@pytest.mark.parametrize(
    ("transform", "expected_fraction"),
    [
        (lambda groups: groups.cache().mapValues(sum_texts), 90 / 100),
        (lambda groups: groups.filter(lambda g: g[0] < "user5").mapValues(sum_texts), 90 / 95),
        (lambda groups: groups.flatMapValues(lambda texts: map(int, texts)), 90 / 100),
        (lambda groups: groups.flatMapValues(set).mapValues(int), 1 / 11),
        (lambda groups: groups.map(lambda group: 1 / (group[0] != "user0")), 1 / 100),
    ],
)
def test_fraction_after_group_by_key(oop, oop_sc, transform, expected_fraction):
    results = transform(oop_sc.parallelize(PAIRS).groupByKey())

    with oop.ignore(max_count=1) as ignored:
        assert results.count() == results.count()

    assert ignored.fraction == expected_fraction


@pytest.mark.parametrize(
    ("transform", "expected_share"),
    [
        (lambda groups: groups.mapValues(list).cache(), "90% of the data"),
        (lambda groups: groups.mapValues(list).sortByKey(numPartitions=2), "90% of the data"),
        (lambda groups: groups.mapValues("".join).cache(), "9.09% of the keys"),
    ],
)
def test_share_of_groups_after_cache_or_shuffle(oop, any_sc, transform, expected_share):
    results = transform(any_sc.parallelize(PAIRS, 2).groupByKey()).mapValues(sum_texts)

    with pytest.raises(IgnoreLimitExceeded, match=expected_share), oop.ignore(max_fraction=0.01):
        results.count()


def test_list_that_no_grouping_made_counts_as_one_record(oop, oop_sc):
    with oop.ignore(max_count=1) as ignored:
        oop_sc.parallelize([("a", ["x"] * 9), ("b", ["1"])], 1).mapValues(sum_texts).count()

    assert ignored.fraction == 1 / 2


def test_share_after_aggregation_is_labelled_as_keys(oop, any_sc):
    totals = any_sc.parallelize(PAIRS, 2).reduceByKey(add).mapValues(int)

    with pytest.raises(IgnoreLimitExceeded, match=r"\(9.09% of the keys\)"):  # noqa: SIM117
        with oop.ignore(max_fraction=0.01):
            totals.collect()


def test_broken_limit_states_total(oop, oop_sc):
    with oop.ignore(max_count=1):
        oop_sc.parallelize(["x"]).map(int).collect()
        with pytest.raises(IgnoreLimitExceeded, match="; at least 2 records in total, which is"):
            oop_sc.parallelize(["y"]).map(int).collect()


def exhaust_memory(record):
    raise MemoryError


@pytest.mark.parametrize(
    ("job", "reason"),
    [
        (lambda texts: texts.mapPartitions(sum_texts).count(), "takes a whole partition"),
        (lambda texts: texts.reduce(divmod), "takes several records at once"),
        (lambda texts: texts.map(len).keys().count(), "is not a function of yours"),
        (lambda texts: texts.keyBy(str).partitionBy(2, int).count(), "assigns records to"),
        (lambda texts: texts.map({}.pop).count(), r"does not match errors=\(ValueError, Type"),
        (lambda texts: texts.map(exhaust_memory).count(), "MemoryError is never ignored"),
    ],
)
def test_report_says_why_failure_was_not_ignored(oop, oop_sc, job, reason):
    texts = oop_sc.parallelize(["x", "y"], 1)

    with pytest.raises(JobFailed) as strict_failure:
        job(texts)
    with pytest.raises(JobFailed, match=f"hint: not ignored: .*{reason}"):  # noqa: SIM117
        with oop.ignore(max_count=5, errors=(ValueError, TypeError, MemoryError)):
            job(texts)

    assert "not ignored" not in str(strict_failure.value)


def test_report_shows_messages_that_differ_beyond_the_record(oop_sc, run_and_read_entries):
    def validate(amount):
        raise ValueError(f"{amount} is {'negative' if amount < 0 else 'too large'}")

    (entry,) = run_and_read_entries(
        lambda: oop_sc.parallelize([-1, -2, -3, -4, 500], 1).map(validate).count()
    )

    assert entry.report.splitlines()[5:10] == [
        "    index 0   -1",
        "    index 1   -2",
        "    index 4   500",
        "              | 500 is too large",
        "    ... and 2 more",
    ]


def test_records_are_a_list_at_any_size(oop, oop_sc):
    with oop.ignore(max_fraction=1) as ignored:
        oop_sc.range(10_001).map({}.pop).count()

    assert json.loads(json.dumps(ignored.records)) == list(range(10_001))
    assert next(ignored.iter_records()) == 0


def test_limit_check_visits_only_steps_of_new_action(oop, oop_sc, monkeypatch):
    visited_names = []
    compute_fraction = step_counter.compute_retained_fraction
    monkeypatch.setattr(
        step_counter,
        "compute_retained_fraction",
        lambda step, parents: visited_names.append(step.name) or compute_fraction(step, parents),
    )

    with oop.ignore(max_fraction=0.5):
        for _ in range(20):
            oop_sc.parallelize(["1", "x"], 1).map(int).collect()

    assert Counter(visited_names) == {"parallelize()": 20, "map(int)": 20}


@pytest.mark.parametrize("seed", range(10))
def test_incremental_fraction_equals_fraction_of_all_steps(seed):
    generator, counter = random.Random(seed), step_counter.StepCounter()
    steps, ignored_counts = [], Counter()

    for step_id in range(30):
        parents = generator.sample(steps, min(len(steps), generator.randrange(3)))
        steps.append(Step(step_id, "step", tuple(parents)))
        counter.add_step(steps[-1])
        key = PartitionKey(generator.choice(steps).id, generator.randrange(2))
        counter.update_input_counts({key: generator.randrange(10, 100)})
        if generator.random() < 0.5:
            counter.add_ignored_records(key, 2, 0)
            ignored_counts[key.step_id] += 2

        expected = compute_loss_fraction(counter.build_metrics(ignored_counts))
        assert counter.compute_loss_fraction() == expected
    assert Fraction(0) < expected
