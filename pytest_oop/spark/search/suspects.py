"""Lists the expressions of a query that a single row could make raise."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import StringType

from pytest_oop.spark.internals.columns import Expression, ExpressionKind
from pytest_oop.spark.query import expressions
from pytest_oop.spark.query.ml_transformers import TransformerCall
from pytest_oop.spark.query.model import Query
from pytest_oop.spark.query.steps import QueryStep, QueryStepKind
from pytest_oop.spark.search.failure_flags import flag_by_hash, flag_by_text
from pytest_oop.spark.search.query_runner import is_resolvable

type Probe = Callable[[Column], Column]
"""Returns a column that evaluates its argument in each row."""

_WRAPPER_KINDS = (
    ExpressionKind.ALIAS,
    ExpressionKind.CLAUSE,
    ExpressionKind.KEYWORD,
    ExpressionKind.UDF,
)
_EQUALITY_NAMES = ("=", "==", "<=>", "eq", "nullsafeeq")
# As Catalyst, Connect and sqlglot name them.
_COMPARISON_NAMES = {
    *_EQUALITY_NAMES,
    *("<", "<=", ">", ">=", "!", "!=", "lt", "lte", "gt", "gte", "neq", "between", "in"),
    *("and", "or", "not", "paren", "is", "isnull", "isnotnull", "coalesce", "count", "max", "min"),
}


class Suspect(NamedTuple):
    """An expression of `step` that can be evaluated on each row of `input_step`."""

    step: QueryStep
    input_step: QueryStep
    expression: Expression
    probe: Probe

    @property
    def is_moved(self) -> bool:
        """Whether it runs on `input_step` only if the optimizer moves it there."""
        return self.input_step not in self.step.parents

    @property
    def needs_other_rows(self) -> bool:
        """Whether its value in a row may depend on more than the columns that it names."""
        kinds = {node.kind for node in expressions.iter_nodes(self.expression)}
        return bool(kinds & {ExpressionKind.WINDOW, ExpressionKind.STAR, ExpressionKind.UNKNOWN})

    def create_probe_column(self) -> Column:
        return self.probe(self.expression.get_column())

    def find_sql_span(self) -> tuple[int, int] | None:
        """Return the offsets in the SQL text of the select item or condition that contains it."""
        roots = expressions.list_expressions(self.step)
        for root, span in zip(roots, self.step.sql_spans, strict=False):
            if any(node is self.expression for node in expressions.iter_nodes(root)):
                return span
        return None

    def list_read_values(self) -> list[Column]:
        """Return the expression's own references, since a name alone may be ambiguous."""
        names = self.input_step.dataframe.columns
        return [
            node.get_column()
            for node in expressions.iter_nodes(self.expression)
            if node.kind is ExpressionKind.COLUMN and expressions.match_columns(names, [node])
        ]

    def list_read_columns(self) -> list[str]:
        return expressions.match_columns(self.input_step.dataframe.columns, [self.expression])


def iter_suspects(
    query: Query, can_catch: bool, call_site: tuple[str, int] | None
) -> Iterator[list[Suspect]]:
    """Yield the suspects of each step for each of its inputs, the likeliest first.

    That is the step nearest to Spark's `call_site`, then the others in order, but those that only
    compare values last. The filters on the inputs of earlier steps follow.
    """

    def get_distance(step: QueryStep) -> int:
        file, line, _ = step.location
        return abs(line - call_site[1]) if call_site and file == call_site[0] else 1 << 30

    probes: list[Probe] = [flag_by_hash, flag_by_text] if can_catch else [F.isnull]
    ordered_steps = sorted(query.steps, key=_only_compares_values)
    steps = list(dict.fromkeys([min(ordered_steps, key=get_distance), *ordered_steps]))
    pairs = [(step, parent) for step in steps for parent in dict.fromkeys(step.parents)]
    for step, input_step in _chain_moved_filters(pairs, steps):
        if step.kind is QueryStepKind.OPAQUE and step.calls:
            yield [Suspect(step, input_step, _create_transformer_expression(step), F.isnull)]
        roots = [*expressions.list_expressions(step), *_iter_join_casts(step, input_step)]
        for nodes in (_iter_window_arguments(roots), roots):
            # Bisection would blame every row for the error of a subquery.
            own_nodes = nodes if can_catch else _iter_parts_without_subquery(nodes)
            if found := list(_iter_probed_nodes(input_step.dataframe, own_nodes, probes)):
                yield [Suspect(step, input_step, node, probe) for node, probe in found]


def _create_transformer_expression(step: QueryStep) -> Expression:
    """Return a node that reads the input columns of an MLlib transformer, and has no value."""
    (call,), all_names = step.calls[0].args, step.parents[0].dataframe.columns
    assert isinstance(call, TransformerCall)
    names = [name for name in call.list_input_columns() if name in all_names] or all_names
    return Expression(ExpressionKind.OPERATOR, step.label, tuple(map(Expression.from_path, names)))


def _only_compares_values(step: QueryStep) -> bool:
    """Such a step raises only through an implicit cast, which is rare."""
    nodes = (
        node for root in expressions.list_expressions(step) for node in expressions.iter_nodes(root)
    )
    return all(
        node.kind in _WRAPPER_KINDS or node.name.lower() in _COMPARISON_NAMES
        for node in nodes
        if node.children
    )


def _chain_moved_filters(
    pairs: Iterable[tuple[QueryStep, QueryStep]], steps: Sequence[QueryStep]
) -> Iterator[tuple[QueryStep, QueryStep]]:
    yield from pairs
    for step in steps:
        if step.kind in (QueryStepKind.FILTER, QueryStepKind.JOIN):
            for ancestor in reversed(Query(*step.parents).steps):
                if ancestor.kind in (QueryStepKind.FILTER, QueryStepKind.JOIN):
                    yield from ((step, parent) for parent in ancestor.parents)


def _iter_probed_nodes(
    rows: DataFrame, nodes: Iterable[Expression], probes: Sequence[Probe]
) -> Iterator[tuple[Expression, Probe]]:
    """Yield the largest parts of `nodes` that have a value in each of `rows`.

    The analyzer decides: it rejects an aggregate, a generator, and a column of the
    other side of a join, whose arguments are tried instead.
    """
    nodes = list(_iter_computed_nodes(nodes))
    if len(nodes) > 1 and is_resolvable(partial(_add_probes, rows, nodes, probes[0])):
        yield from ((node, probes[0]) for node in nodes)
        return
    for node in nodes:
        for probe in probes:
            if is_resolvable(partial(_add_probes, rows, [node], probe)):
                yield node, probe
                break
        else:
            yield from _iter_probed_nodes(rows, node.children, probes)


def _add_probes(rows: DataFrame, nodes: Sequence[Expression], probe: Probe) -> DataFrame:
    # Beside a column of `rows`, an aggregate is an error instead of a global aggregation.
    marked_rows = rows.withColumn("oop_marker", F.lit(0))
    return marked_rows.select("oop_marker", *(probe(node.get_column()) for node in nodes))


def _iter_computed_nodes(nodes: Iterable[Expression]) -> Iterator[Expression]:
    for node in nodes:
        if node.kind in _WRAPPER_KINDS or node.create_column is None:
            yield from _iter_computed_nodes(node.children)
        elif node.children or node.can_fail_alone:
            yield node


def _iter_parts_without_subquery(nodes: Iterable[Expression]) -> Iterator[Expression]:
    for node in nodes:
        if expressions.has_subquery(node):
            yield from _iter_parts_without_subquery(node.children)
        else:
            yield node


def _iter_window_arguments(roots: Iterable[Expression]) -> Iterator[Expression]:
    """Spark evaluates these in an earlier operator, outside any probe around the window."""
    for node in (node for root in roots for node in expressions.iter_nodes(root)):
        if node.kind is ExpressionKind.WINDOW:
            yield from node.children


def _iter_join_casts(step: QueryStep, side: QueryStep) -> Iterator[Expression]:
    """Yield the casts that Spark adds where a string key of `side` meets a key of another type."""
    if step.kind is not QueryStepKind.JOIN or side not in step.parents:
        return
    other_side = step.parents[1 - step.parents.index(side)]
    for own_key, other_key in _iter_key_pairs(step):
        own_rows = partial(side.dataframe.select, own_key.get_column())
        other_rows = partial(other_side.dataframe.select, other_key.get_column())
        if is_resolvable(own_rows) and is_resolvable(other_rows):
            own_type, other_type = own_rows().schema[0].dataType, other_rows().schema[0].dataType
            if isinstance(own_type, StringType) and not isinstance(other_type, StringType):
                name = other_type.simpleString()
                wider_name = "bigint" if name in ("tinyint", "smallint", "int") else name
                create_cast = partial(own_key.get_column().cast, wider_name)
                yield Expression(ExpressionKind.OPERATOR, "cast", (own_key,), (), create_cast)


def _iter_key_pairs(step: QueryStep) -> Iterator[tuple[Expression, Expression]]:
    for root in expressions.list_expressions(step):
        if root.kind is ExpressionKind.COLUMN:
            yield root, root
        for node in expressions.iter_nodes(root):
            if node.name.lower() in _EQUALITY_NAMES and len(node.children) == 2:
                left, right = node.children
                yield from ((left, right), (right, left))
