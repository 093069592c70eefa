"""Tests of `check_reduce` and `check_aggregate`."""

import math
import operator
import random
from collections import Counter
from copy import deepcopy
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from functools import partial
from operator import add, mul, sub

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_oop import Harness, NonDeterministic, check_aggregate, check_reduce

# Each value source is a pair: a Hypothesis strategy (or None) and a list of samples.
INTS = st.integers(-50, 50), [3, -1, 4, 0, 5, 9, -2]
FLOATS = st.floats(), [0.1, 0.2, 0.3, 1e16, -1e16, 1.0, 1e308, 1e-200, math.nan, math.inf]
PRICES = st.floats(1, 1e6), [0.1, 19.99, 5.25, 1200.5]
WORDS = st.text("abc", max_size=3), ["a", "bc", "", "ab", "c"]
SCORES = st.tuples(st.integers(0, 3), WORDS[0]), [(1, "a"), (3, "b"), (2, "c"), (3, "d")]
EPOCH_PRICES = st.tuples(st.sampled_from([1.7e9, 1.8e9]), PRICES[0]), [(1.7e9, 0.5), (1.7e9, 0.75)]


def map_source(fn, source):
    strategy, samples = source
    return strategy.map(fn), [fn(sample) for sample in samples]


LISTS = map_source(lambda n: [n], INTS)
SETS = map_source(set, WORDS)
VECTORS = map_source(lambda x: np.array([x, 1 / x, math.nan]), PRICES)
MATRICES = map_source(lambda n: np.array([[1, n], [n % 3, 1]]), INTS)
SERIES = None, [pd.Series({"b": 0.1, "a": 2.0}), pd.Series({"c": 0.2}), pd.Series({"a": 0.3})]
FRAMES = None, [pd.DataFrame({"x": [n, 0.1], "y": [math.nan, n]}) for n in (0.2, 0.3, 7.0)]


class Range:
    """A mutable accumulator that defines neither `__eq__` nor `__repr__`."""

    def __init__(self, low=math.inf, high=-math.inf):
        self.low, self.high = low, high

    def widen(self, number):
        return self.merge(Range(number, number))

    def merge(self, other):
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        return self


@dataclass
class Moments:
    count: int = 0
    mean: float = 0.0
    squares: float = 0.0

    def push(self, number):
        return self.merge(Moments(1, number, 0.0))

    def merge(self, other):
        if not self.count or not other.count:
            return self if self.count else other
        count, delta = self.count + other.count, other.mean - self.mean
        cross_term = delta * delta * self.count * other.count / count
        mean = self.mean + delta * other.count / count
        return Moments(count, mean, self.squares + other.squares + cross_term)


def append(items, item):
    items.append(item)
    return items


def count_word(counts, word):
    counts[word] += 1
    return counts


def count_and_sum(state, number):
    return state[0] + 1, state[1] + number


def add_pairs(a, b):
    return a[0] + b[0], a[1] + b[1]


def update_mean(state, number):
    return state[0] + 1, state[1] + (number - state[1]) / (state[0] + 1)


def merge_means(a, b):
    return a[0] + b[0], (a[0] * a[1] + b[0] * b[1]) / (a[0] + b[0])


def add_square(total, number):
    return total + number * number


def select_best_score(a, b):
    return a if a[0] >= b[0] else b


def select_top_three(a, b):
    return sorted(a + b)[-3:]


def bind_reduce(fn):
    return partial(check_reduce, fn)


def bind_aggregate(zero, seq, comb=None, **options):
    return partial(check_aggregate, zero, seq, comb or seq, **options)


DATETIMES = (st.datetimes(), [datetime(2024, 3, 1, 0, 0, n, n**3) for n in (0, 1, 7, 8, 30)])
DATETIME_PRICES = (None, [(DATETIMES[1][n], price) for n, price in ((0, 0.5), (0, 0.75), (4, 9.5))])


def merge_mean_times(a, b):
    count = a[1] + b[1]
    return a[0] + (b[0] - a[0]) * b[1] / count, count


def build_time_count_pairs(convert):
    return None, [(convert(timestamp), 1) for timestamp in DATETIMES[1]]


NONDETERMINISTIC = {
    "first wins datetime ties": (bind_reduce(select_best_score), DATETIME_PRICES, "commutativity"),
    "first datetime": (bind_reduce(lambda a, b: a), DATETIMES, "commutativity"),
    "datetime midpoint": (bind_reduce(lambda a, b: a + (b - a) / 2), DATETIMES, "associativity"),
    "subtraction": (bind_reduce(sub), INTS, "commutativity"),
    "division": (bind_reduce(operator.truediv), PRICES, "commutativity"),
    "average of averages": (bind_reduce(lambda a, b: (a + b) / 2), PRICES, "associativity"),
    "distance": (bind_reduce(lambda a, b: abs(a - b)), INTS, "associativity"),
    "first wins ties": (bind_reduce(select_best_score), SCORES, "commutativity"),
    "first wins float ties": (bind_reduce(select_best_score), EPOCH_PRICES, "commutativity"),
    "rare ties": (bind_reduce(partial(max, key=abs)), (st.integers(), [7, 2, -7]), "commutativity"),
    "last wins": (bind_reduce(lambda a, b: b), INTS, "commutativity"),
    "concatenation": (bind_reduce(add), WORDS, "commutativity"),
    "list in order": (bind_reduce(operator.iadd), LISTS, "commutativity"),
    "counting by reduce": (bind_reduce(lambda a, b: a + 1), INTS, "commutativity"),
    "squares by reduce": (bind_reduce(lambda a, b: a * a + b * b), INTS, "associativity"),
    "clamped sum": (bind_reduce(lambda a, b: max(a + b, 0)), INTS, "associativity"),
    "rounded sum": (bind_reduce(lambda a, b: round(a + b)), (None, [0.4, 0.6]), "associativity"),
    "max with NaN": (bind_reduce(max), FLOATS, "commutativity"),
    "set difference": (bind_reduce(sub), SETS, "commutativity"),
    "dict update": (
        bind_reduce(operator.ior),
        map_source(lambda s: dict([s]), SCORES),
        "commutativity",
    ),
    "matrix product": (bind_reduce(np.matmul), MATRICES, "commutativity"),
    "mean of vectors": (bind_reduce(lambda a, b: (a + b) / 2), VECTORS, "associativity"),
    "first series wins": (bind_reduce(pd.Series.combine_first), SERIES, "commutativity"),
    "stacked frames": (bind_reduce(lambda a, b: pd.concat([a, b])), FRAMES, "commutativity"),
    "random term": (bind_reduce(lambda a, b: a + b + random.random()), INTS, "purity"),
    "subtraction by fold": (bind_aggregate(0, sub), INTS, "identity"),
    "sum from one": (bind_aggregate(1, add), INTS, "identity"),
    "sum from one by key": (bind_aggregate(1, add, by_key=True), INTS, "identity"),
    "product from two": (bind_aggregate(2, mul), INTS, "identity"),
    "fold squares partial results": (bind_aggregate(0, add_square), INTS, "identity"),
    "count by fold": (bind_aggregate(0, lambda n, _: n + 1), INTS, "identity"),
    "drops left operand": (bind_aggregate(0, add, lambda a, b: b), INTS, "identity"),
    "drops right operand": (bind_aggregate(0, add, lambda a, b: a, by_key=True), INTS, "identity"),
    "count merged by max": (bind_aggregate(0, lambda n, _: n + 1, max), INTS, "agreement"),
    "overwrites counts": (
        bind_aggregate(Counter(), count_word, lambda a, b: Counter({**a, **b})),
        (WORDS[0], ["a", "b", "a"]),
        "commutativity",
    ),
    "divides by an empty partition": (
        bind_aggregate((0, 0.0), update_mean, merge_means),
        PRICES,
        "agreement",
    ),
    "appends partial results": (bind_aggregate([], append), INTS, "identity"),
}

DETERMINISTIC = {
    "sum": (bind_reduce(add), INTS),
    "sum of any floats": (bind_reduce(add), FLOATS),
    "product of any floats": (bind_reduce(mul), FLOATS),
    "sum of decimals": (
        bind_reduce(add),
        (None, [Decimal(1) / 3, Decimal("1e30"), Decimal("-1e30")]),
    ),
    "sum of complex numbers": (bind_reduce(add), (None, [0.1 + 1e16j, 0.2 + 1j, 0.3 - 1e16j])),
    "hypotenuse": (bind_reduce(math.hypot), PRICES),
    "max": (bind_reduce(max), INTS),
    "sum by day": (
        bind_reduce(lambda a, b: {day: a[day] + b[day] for day in a}),
        (None, [{DATETIMES[1][0]: number} for number in (0.1, 0.2, -0.3)]),
    ),
    "max datetime": (bind_reduce(max), DATETIMES),
    "mean time": (bind_reduce(merge_mean_times), build_time_count_pairs(lambda t: t)),
    "mean duration": (
        bind_reduce(merge_mean_times),
        build_time_count_pairs(lambda timestamp: timestamp - DATETIMES[1][0]),
    ),
    "mean timestamp": (
        bind_reduce(merge_mean_times),
        build_time_count_pairs(lambda t: pd.Timestamp(t).as_unit("ns")),
    ),
    "gcd": (bind_reduce(math.gcd), INTS),
    "xor": (bind_reduce(operator.xor), INTS),
    "max with tie-breaker": (bind_reduce(max), SCORES),
    "union in place": (bind_reduce(operator.ior), SETS),
    "top three": (bind_reduce(select_top_three), LISTS),
    "distance of bits": (bind_reduce(lambda a, b: abs(a - b)), (st.integers(0, 1), [0, 1])),
    "first of equal values": (bind_reduce(lambda a, b: a), (st.just("x"), ["x"])),
    "vectors in place": (bind_reduce(operator.iadd), VECTORS),
    "single precision": (bind_reduce(add), map_source(lambda x: np.float32([x, -x / 3]), PRICES)),
    "series by label": (bind_reduce(lambda a, b: a.add(b, fill_value=0)), SERIES),
    "frames": (bind_reduce(add), FRAMES),
    "list in any order": (
        bind_aggregate([], append, operator.iadd, equal=lambda a, b: sorted(a) == sorted(b)),
        INTS,
    ),
    "sorted by the merge": (bind_aggregate([], append, select_top_three), INTS),
    "count": (bind_aggregate(0, lambda n, _: n + 1, add), WORDS),
    "count and sum": (bind_aggregate((0, 0.0), count_and_sum, add_pairs), FLOATS),
    "sum of squares": (bind_aggregate(0, add_square, add), INTS),
    "max from zero": (bind_aggregate(0, max), INTS),
    "longest word": (bind_aggregate(0, lambda n, word: max(n, len(word)), max), WORDS),
    "word counts": (bind_aggregate(Counter(), count_word, add), WORDS),
    "object without equality": (bind_aggregate(Range(), Range.widen, Range.merge), INTS),
    "variance": (
        bind_aggregate(Moments(), Moments.push, Moments.merge),
        (st.floats(-1e30, 1e30), [1e15, 1e15 + 0.125, 1e15 + 0.5, 3.0]),
    ),
    "mean by key": (bind_aggregate((0, 0.0), update_mean, merge_means, by_key=True), PRICES),
}


def generate_params(cases):
    for name, (check, source, *law) in cases.items():
        for kind, values in zip(("strategy", "list"), source, strict=True):
            if values is not None:
                yield pytest.param(check, values, *law, id=f"{name}-{kind}")


def capture_violation(check, *args, **options):
    with pytest.raises(NonDeterministic) as excinfo:
        check(*args, **options)
    return excinfo.value


def evaluate_snippet(error):
    """Execute `error.code` and return the values of its last two lines."""
    *setup, first, second = error.code.split("\n")
    namespace = {"append": append, "add_square": add_square}
    exec("\n".join(setup), namespace)
    return eval(first, namespace), eval(second, namespace)


@pytest.mark.parametrize(("check", "values", "law"), list(generate_params(NONDETERMINISTIC)))
def test_nondeterministic_aggregation_reports_violated_law(check, values, law):
    error = capture_violation(check, values)
    assert error.law == law
    assert len(error.values) <= 3
    for partitions in error.partitionings:
        assert sorted(id(v) for p in partitions for v in p) == sorted(map(id, error.values))


@pytest.mark.parametrize(("check", "values"), list(generate_params(DETERMINISTIC)))
@pytest.mark.slow
def test_deterministic_aggregation_passes(check, values):
    assert check(values) is None


def test_error_message_names_law_and_shows_minimal_input():
    assert str(capture_violation(check_reduce, sub, st.integers())) == (
        "reduce(sub) is not deterministic\n"
        "sub is not commutative: sub(a, b) differs from sub(b, a)\n"
        "\n"
        "    from functools import reduce\n"
        "    from operator import sub\n"
        "    def run(partitions):\n"
        "        return reduce(sub, [reduce(sub, p) for p in partitions])\n"
        "    run([[0, 1]])    # -1\n"
        "    run([[1], [0]])  # 1"
    )


@pytest.mark.parametrize(
    "name",
    [
        "average of averages",
        "max with NaN",
        "dict update",
        "matrix product",
        "mean of vectors",
        "stacked frames",
        "subtraction by fold",
        "sum from one",
        "sum from one by key",
        "fold squares partial results",
        "count merged by max",
        "appends partial results",
    ],
)
def test_snippet_reproduces_both_results(name):
    check, (_, samples), _ = NONDETERMINISTIC[name]
    error = capture_violation(check, samples)
    assert repr(evaluate_snippet(error)) == repr(error.results)
    assert repr(error.results[0]) != repr(error.results[1])


def test_snippet_constructs_object_without_repr():
    error = capture_violation(check_reduce, lambda a, b: a, [Range(0, 0), Range(1, 1)])
    assert [vars(result) for result in evaluate_snippet(error)] == list(map(vars, error.results))


@pytest.mark.parametrize(
    ("fn", "values"),
    [
        (lambda a, b: a, [1.7e9, 1.7e9 + 1]),
        (lambda a, b: (a + b) / 2, [1e-200, 2e-200, 5e-200]),
        (lambda a, b: ((a[0] + b[0]) / 2, a[1]), [(x, 1.7e308) for x in (1.0, 2.0, 5.0)]),
    ],
)
def test_float_tolerance_does_not_mask_violation_at_extreme_magnitudes(fn, values):
    assert capture_violation(check_reduce, fn, values).law in ("commutativity", "associativity")


def test_snippet_distinguishes_two_lambdas_on_one_line():
    error = capture_violation(check_aggregate, 0, lambda n, x: n + x, lambda a, b: b - a, [1, 2])
    assert "seq = lambda n, x: n + x\ncomb = lambda a, b: b - a" in error.code


def test_engine_reproduces_counterexample_results(oop_sc):
    error = capture_violation(check_aggregate, 0, add_square, add_square, [1, 2, 3])
    for partitions, result in zip(error.partitionings, error.results, strict=True):
        rdd = oop_sc.union([oop_sc.parallelize(partition, 1) for partition in partitions])
        assert rdd.fold(0, add_square) == result


def test_exact_mode_reports_order_dependent_rounding():
    error = capture_violation(check_reduce, add, [0.1, 0.2, 0.3], exact=True)
    assert error.law == "associativity"
    assert sorted(error.results) == [0.6, 0.6000000000000001]
    check_reduce(add, [0.5, 0.25, math.nan], exact=True)


def test_large_field_does_not_mask_violation_in_small_field():
    def merge_latest_and_mean(a, b):
        return max(a[0], b[0]), (a[1] + b[1]) / 2

    samples = [(1e18, 0.001), (2e18, 0.002)]
    assert capture_violation(check_reduce, merge_latest_and_mean, samples).law


def test_violation_requiring_many_values_is_found_and_shrunk():
    def count_with_overflow(state, number):
        return state + 1 if state < 10 else 0

    assert len(capture_violation(check_aggregate, 0, count_with_overflow, add, [7]).values) == 11


def test_single_nan_among_thousands_of_values_is_found():
    error = capture_violation(check_reduce, max, [*map(float, range(2500)), math.nan, *range(2500)])
    assert len(error.values) == 2


def test_check_does_not_mutate_zero_or_samples():
    zero, samples = [], [[1], [2], [3]]
    originals = deepcopy((zero, samples))
    capture_violation(check_aggregate, zero, operator.iadd, operator.iadd, samples)
    assert (zero, samples) == originals


def test_counterexample_reports_exception_as_result():
    error = capture_violation(NONDETERMINISTIC["divides by an empty partition"][0], [1.0])
    assert isinstance(error.results[1], ZeroDivisionError)
    assert "run([[], [1.0]])  # raises ZeroDivisionError" in error.code


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(st.lists(st.integers(0, 2), min_size=9, max_size=9), st.sets(st.integers(0, 2), min_size=1))
def test_check_reduce_agrees_with_exhaustive_law_check(table, seeds):
    def fn(a, b):
        return table[3 * a + b]

    closure = set(seeds)
    for _ in range(3):
        closure |= {fn(a, b) for a in closure for b in closure}
    satisfies_laws = all(
        fn(a, b) == fn(b, a) and fn(fn(a, b), c) == fn(a, fn(b, c))
        for a in closure
        for b in closure
        for c in closure
    )
    if satisfies_laws:
        check_reduce(fn, sorted(seeds))
    else:
        assert set(capture_violation(check_reduce, fn, sorted(seeds)).values) <= seeds


def test_error_message_redacts_secrets():
    logins = [{"user": "ann", "password": "hunter2-ann"}, {"user": "bo", "password": "hunter2-bo"}]
    error = capture_violation(check_reduce, operator.or_, logins)
    assert "'ann'" in str(error)
    assert "hunter2" not in str(error) + error.code
    assert error.values == logins


def test_error_message_omits_hidden_records():
    with Harness(records="hide"):
        error = capture_violation(check_reduce, add, ["Rossi", "Verdi"])
    assert "run([[<hidden>, <hidden>]])" in str(error)
    assert "Rossi" not in str(error)


def test_function_that_always_raises_propagates_error():
    with pytest.raises(TypeError, match="unsupported operand") as excinfo:
        check_reduce(sub, ["a", "b"])
    assert "nothing could be checked" in excinfo.value.__notes__[0]


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((3, [1]), {}, "fn must be a function, not int"),
        ((add, []), {}, "values is empty"),
        ((add, st.nothing()), {}, "gives no value"),
        ((add, "abc"), {}, "a list of sample records, not str"),
        ((add, st.integers), {}, "a list of sample records, not function"),
        ((add, [(n for n in [1])]), {}, "cannot be copied"),
        ((add, [1]), {"equal": True}, "equal must be a function"),
        ((add, [1]), {"equal": operator.eq, "exact": True}, "not both"),
    ],
)
def test_invalid_argument_raises_descriptive_error(args, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check_reduce(*args, **options)
