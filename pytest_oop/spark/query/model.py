"""A DataFrame's whole query: its steps in order, with SQL text split into clauses."""

from collections.abc import Callable, Container, Iterable
from typing import TYPE_CHECKING

from pytest_oop.spark.internals.columns import ExpressionKind
from pytest_oop.spark.query import expressions, views
from pytest_oop.spark.query.steps import QueryStep, QueryStepKind, get_step

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_MAX_NAMED_COLUMNS = 3


class Query:
    def __init__(self, *outputs: QueryStep, leaf_kinds: Container[QueryStepKind] = ()) -> None:
        """The parents of a step of one of `leaf_kinds` are left out."""
        self.steps = _sort_topologically(outputs, leaf_kinds)
        """Each step once, after its parents."""

    @property
    def output(self) -> QueryStep:
        return self.steps[-1]

    @classmethod
    def from_dataframe(cls, dataframe: DataFrame) -> Query:
        return cls(get_step(dataframe))

    def find_descendants(self, ancestors: Iterable[QueryStep]) -> set[QueryStep]:
        """Return `ancestors`, and the steps of this query that read any of them."""
        descendants = set(ancestors)
        for step in self.steps:
            if not descendants.isdisjoint(step.parents):
                descendants.add(step)
        return descendants

    def has_step(self, predicate: Callable[[QueryStep], object]) -> bool:
        return any(map(predicate, self.steps))


def format_step_name(step: QueryStep) -> str:
    """Return a name such as `withColumn(unit_price)`, `join(customer_id)` or `groupBy(region)`."""
    if step.label:
        return step.label
    step_expressions = expressions.list_expressions(step)
    if step.kind is QueryStepKind.AGGREGATE and len(step.calls) > 1:
        step_expressions = step_expressions[: expressions.count_grouping_keys(step)]
    names = [each.name for each in step_expressions if each.kind is ExpressionKind.ALIAS]
    names = names or [path[-1] for path in expressions.list_column_paths(*step_expressions)]
    names = list(dict.fromkeys(names))
    ellipsis = ["..."] if len(names) > _MAX_NAMED_COLUMNS else []
    return f"{step.calls[0].method}({', '.join(names[:_MAX_NAMED_COLUMNS] + ellipsis)})"


def _sort_topologically(
    outputs: Iterable[QueryStep], leaf_kinds: Container[QueryStepKind]
) -> list[QueryStep]:
    """Iterative, since a loop may have built a chain of thousands of steps."""
    ordered: dict[QueryStep, None] = {}
    pending = [(output, False) for output in outputs]
    while pending:
        step, has_visited_parents = pending.pop()
        if has_visited_parents:
            ordered[step] = None
        elif step not in ordered:
            if step.kind is QueryStepKind.SQL:
                from pytest_oop.spark.query.sql_steps import split_sql_step

                split_sql_step(step)
            views.invalidate_stale_step(step)
            parents = () if step.kind in leaf_kinds else step.parents
            pending += [(step, True), *((parent, False) for parent in reversed(parents))]
    return list(ordered)
