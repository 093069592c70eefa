"""Finds the calls of each Python UDF among the steps of a query."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from functools import cached_property
from typing import NamedTuple

from oop_engine.values.arguments import Arguments
from pytest_oop.spark.dataframe.udfs import get_registered_udfs
from pytest_oop.spark.internals.columns import Expression
from pytest_oop.spark.query import expressions
from pytest_oop.spark.query.model import Query
from pytest_oop.spark.query.steps import QueryStep, QueryStepKind


class UdfCall(NamedTuple):
    step: QueryStep
    function: Expression
    arguments: tuple[Expression, ...]
    keyword_names: tuple[str, ...]
    """The names of the last `arguments`."""
    is_deterministic: bool

    def bind_record(self, record: object) -> tuple[object, ...] | None:
        """Return the value of each of `arguments`, or None if `record` is not of this call.

        A record may list keyword arguments in the order of the function's parameters.
        """
        if not isinstance(record, Arguments) or len(record) != len(self.arguments):
            return None
        values = dict(zip(record._fields, record, strict=False))
        if not values.keys() >= {*self.keyword_names}:
            return None
        positional_values = record[: len(record) - len(self.keyword_names)]
        return (*positional_values, *(values[name] for name in self.keyword_names))

    def get_key(self) -> Hashable:
        if self.function.get_udf_key:
            return self.function.get_udf_key()
        return get_registered_udfs(self.step.handle.session)[self.function.name].key


def list_udf_calls(step: QueryStep) -> list[UdfCall]:
    return find_udf_calls(step, expressions.list_expressions(step))


def find_udf_calls(step: QueryStep, roots: Iterable[Expression]) -> list[UdfCall]:
    """Return the UDF calls in `roots`, which are expressions of `step`."""
    registered_udfs, calls = get_registered_udfs(step.handle.session), []
    for function, positional, keywords in expressions.list_function_calls(roots):
        udf = function if function.get_udf_key else registered_udfs.get(function.name)
        if udf is not None:
            arguments = (*positional, *keywords.values())
            calls.append(UdfCall(step, function, arguments, (*keywords,), udf.is_deterministic))
    return calls


def may_run_python(query: Query) -> bool:
    """Return whether computing `query` may call a Python function."""
    return query.has_step(
        lambda step: (
            step.kind is QueryStepKind.MAP_TABLE
            or expressions.has_unknown_expression(step)
            or list_udf_calls(step)
        )
    )


class UdfCallIndex:
    """The UDF calls of `query` by `UdfKey`. On Connect it is known once an action has started."""

    def __init__(self, query: Query) -> None:
        self.query = query
        self._calls = [call for step in query.steps for call in list_udf_calls(step)]

    @cached_property
    def calls_by_key(self) -> dict[Hashable, list[UdfCall]]:
        calls_by_key = defaultdict(list)
        for call in self._calls:
            calls_by_key[call.get_key()].append(call)
        return dict(calls_by_key)

    @cached_property
    def has_hidden_calls(self) -> bool:
        """Whether an opaque step or a subquery, other than a source, may call a UDF too."""
        return self.query.has_step(
            lambda step: step.parents and expressions.has_unknown_expression(step)
        )
