"""The public determinism checks, `check_reduce` and `check_aggregate`."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import TYPE_CHECKING, TypeIs

from oop_engine.capture.operators import get_function_name
from oop_engine.exception_state import add_note
from oop_engine.introspection import has_library_type
from oop_engine.probes.aggregation_methods import AggregationKind
from pytest_oop.checks.aggregations.aggregation_model import (
    AggregationFunction,
    AggregationModel,
)
from pytest_oop.checks.aggregations.comparison import ValueComparator
from pytest_oop.checks.aggregations.counterexample import build_nondeterminism_error
from pytest_oop.checks.aggregations.counterexample_search import (
    CounterexampleSearch,
    EqualityFunction,
)

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy


def check_reduce(
    fn: AggregationFunction,
    values: SearchStrategy[object] | Iterable[object],
    *,
    exact: bool = False,
    equal: EqualityFunction | None = None,
) -> None:
    """Raise `NonDeterministic` if `rdd.reduce(fn)` depends on partitioning or on merge order.

    `values` is a Hypothesis strategy for one record, or a list of sample records. Floats may
    differ by rounding, unless `exact` is true. `equal(a, b)` replaces the comparison of results.
    """
    __tracebackhide__ = True
    _require_callables(fn=fn)
    aggregation = AggregationModel(AggregationKind.REDUCE, fn, fn)
    _check_determinism(aggregation, f"reduce({get_function_name(fn)})", values, exact, equal)


def check_aggregate(
    zero: object,
    seq: AggregationFunction,
    comb: AggregationFunction,
    values: SearchStrategy[object] | Iterable[object],
    *,
    exact: bool = False,
    equal: EqualityFunction | None = None,
    by_key: bool = False,
) -> None:
    """Raise `NonDeterministic` if `rdd.aggregate(zero, seq, comb)` is not deterministic.

    `values`, `exact` and `equal` are as in `check_reduce`. For `fold`, pass `op` as both `seq` and
    `comb`. `by_key` checks `aggregateByKey` and `foldByKey`, which never pass `zero` to `comb`.
    """
    __tracebackhide__ = True
    _require_callables(seq=seq, comb=comb)
    kind = AggregationKind.BY_KEY if by_key else AggregationKind.AGGREGATE
    method = "aggregateByKey" if by_key else "aggregate"
    call_description = f"{method}({get_function_name(seq)}, {get_function_name(comb)})"
    aggregation = AggregationModel(kind, seq, comb, zero)
    _check_determinism(aggregation, call_description, values, exact, equal)


def _check_determinism(
    aggregation: AggregationModel,
    call_description: str,
    values: SearchStrategy[object] | Iterable[object],
    exact: bool,
    equal: EqualityFunction | None,
) -> None:
    __tracebackhide__ = True
    if equal is not None:
        _require_callables(equal=equal)
        if exact:
            raise ValueError("pass exact or equal, not both: equal replaces the comparison")
    search = CounterexampleSearch(aggregation, equal or ValueComparator(exact))
    if _is_strategy(values):
        if values.is_empty:
            raise ValueError("values is a strategy that gives no value")
        counterexample = search.search_strategy(values)
    else:
        counterexample = search.search_samples(_copy_samples(values), allow_repeats=True)
    if counterexample:
        raise build_nondeterminism_error(search, counterexample, call_description)
    if error := search.blocking_error:
        add_note(error, f"{call_description} raised on every input, so nothing could be checked")
        raise error


def _is_strategy(values: object) -> TypeIs[SearchStrategy[object]]:
    return has_library_type(values, "hypothesis.strategies", "SearchStrategy")


def _copy_samples(values: object) -> list[object]:
    is_table = hasattr(values, "columns")  # Iterating over a DataFrame yields its column names.
    if is_table or isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError(
            "values must be a Hypothesis strategy or a list of sample records, "
            f"not {type(values).__name__}"
        )
    samples = list(values)
    if not samples:
        raise ValueError("values is empty: pass at least one sample record")
    try:
        return deepcopy(samples)
    except Exception as error:
        raise TypeError(f"the sample records in values cannot be copied: {error}") from None


def _require_callables(**functions: object) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(f"{name} must be a function, not {type(function).__name__}")
