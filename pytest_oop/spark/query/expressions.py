"""Reads the expressions of a step: the columns that it reads and produces, and its UDF calls."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from oop_engine.attached_state import StateKey
from pytest_oop.spark.internals.columns import Expression, ExpressionKind, parse_column
from pytest_oop.spark.query import methods
from pytest_oop.spark.query.steps import MethodCall, QueryStep, QueryStepKind

if TYPE_CHECKING:
    from sqlglot import exp

_WITHOUT_EXPRESSIONS = (
    QueryStepKind.FILE_SOURCE,
    QueryStepKind.LOCAL_SOURCE,
    QueryStepKind.OPAQUE,
    QueryStepKind.SQL,
)
_EXPRESSIONS_KEY = StateKey[list[Expression]]("expressions")


class FunctionCall(NamedTuple):
    """A call in a step that may be a UDF's."""

    function: Expression
    positional_arguments: tuple[Expression, ...]
    keyword_arguments: Mapping[str, Expression]


def list_expressions(step: QueryStep) -> list[Expression]:
    """Return the expressions that `step` was given. One that names its output is an alias."""
    if step.kind in _WITHOUT_EXPRESSIONS:
        return []
    if (expressions := _EXPRESSIONS_KEY.get(step)) is None:
        expressions = [
            _expand_sql(expression)
            for index, call in enumerate(step.calls)
            for expression in _iter_call_expressions(step, call, is_grouped=index > 0)
        ]
    return _EXPRESSIONS_KEY.set(step, expressions)


def iter_nodes(expression: Expression) -> Iterator[Expression]:
    pending = [expression]
    while pending:
        yield (node := pending.pop())
        pending += reversed(node.children)


def has_subquery(expression: Expression) -> bool:
    return any(node.is_subquery for node in iter_nodes(expression))


def list_column_paths(*expressions: Expression) -> list[tuple[str, ...]]:
    """Return the columns that `expressions` read, each with its qualifier and fields, in order."""
    nodes = (node for expression in expressions for node in iter_nodes(expression))
    return list(dict.fromkeys(node.path for node in nodes if node.kind is ExpressionKind.COLUMN))


def list_read_columns(step: QueryStep) -> list[str]:
    """Return the input columns that the expressions of `step` name."""
    names = [name for parent in step.parents for name in parent.dataframe.columns]
    return match_columns(names, list_expressions(step))


def match_columns(names: Iterable[str], roots: Iterable[Expression]) -> list[str]:
    """Return those of `names` that `roots` read, with or without a qualifier."""
    by_lowercase = {name.lower(): name for name in names}
    matches = (
        next(filter(None, (by_lowercase.get(part.lower()) for part in path[:2])), None)
        for path in list_column_paths(*roots)
    )
    return list(dict.fromkeys(filter(None, matches)))


def get_produced_columns(step: QueryStep) -> dict[str, Expression]:
    """Return the expression of each output column that `step` computes or renames."""
    expressions = list_expressions(step)
    if step.kind is QueryStepKind.PROJECT and step.calls[0].method == "toDF":
        expressions = [Expression.from_path(name) for name in step.parents[0].dataframe.columns]
    produced = {e.name: e.children[0] for e in expressions if e.kind is ExpressionKind.ALIAS}
    is_positional = all(expression.kind is not ExpressionKind.STAR for expression in expressions)
    if step.kind in (QueryStepKind.PROJECT, QueryStepKind.AGGREGATE) and is_positional:
        names = step.dataframe.columns
        if len(names) == len(expressions):
            return dict(zip(names, expressions, strict=True)) | produced
    return produced


def list_function_calls(roots: Iterable[Expression]) -> list[FunctionCall]:
    """Return the calls in `roots` that are a UDF's, or that name a function which may be one."""
    return [
        FunctionCall(
            node,
            tuple(child for child in node.children if child.kind is not ExpressionKind.KEYWORD),
            {c.name: c.children[0] for c in node.children if c.kind is ExpressionKind.KEYWORD},
        )
        for expression in roots
        for node in iter_nodes(expression)
        if node.kind in (ExpressionKind.UDF, ExpressionKind.FUNCTION)
    ]


def count_grouping_keys(step: QueryStep) -> int:
    """Return how many of the first output columns of an aggregation are its keys."""
    if len(step.calls) == 1:
        return 0
    keys = methods.bind_arguments(step.calls[0]).get("cols", ())
    assert isinstance(keys, tuple)
    return len(keys[0] if len(keys) == 1 and isinstance(keys[0], list) else keys)


def has_unknown_expression(step: QueryStep) -> bool:
    """Return whether `step` may compute something that its expressions do not show."""
    nodes = (node for expression in list_expressions(step) for node in iter_nodes(expression))
    return step.kind is QueryStepKind.OPAQUE or any(n.kind is ExpressionKind.UNKNOWN for n in nodes)


def _iter_call_expressions(
    step: QueryStep, call: MethodCall, is_grouped: bool
) -> Iterator[Expression]:
    from pyspark.sql import Column

    def parse_argument(value: object, parameter: str) -> Iterator[Expression]:
        if isinstance(value, Column):
            yield parse_column(value, step.handle.session)
        elif isinstance(value, list | tuple):
            for item in value:
                yield from parse_argument(item, parameter)
        elif isinstance(value, dict):
            for name, item in value.items():
                yield from parse_entry(str(name), item)
        elif isinstance(value, str) and parameter in rule.sql_parameters:
            yield Expression(ExpressionKind.SQL, value)
        elif isinstance(value, str) and parameter in rule.name_parameters:
            yield Expression.from_identifier(value)

    def parse_entry(name: str, value: object) -> Iterator[Expression]:
        if isinstance(value, Column):
            yield Expression(ExpressionKind.ALIAS, name, (*parse_argument(value, ""),))
        elif call.method in ("withColumnRenamed", "withColumnsRenamed"):
            yield Expression(ExpressionKind.ALIAS, str(value), (Expression.from_path(name),))
        elif call.method == "agg":
            yield Expression(ExpressionKind.FUNCTION, str(value), (Expression.from_path(name),))

    if call.method == "cogroup":
        return
    rule, arguments = methods.get_rule(call, is_grouped), methods.bind_arguments(call, is_grouped)
    if call.method in ("withColumn", "withColumnRenamed"):
        name, value = arguments.values()
        yield from parse_entry(str(name), value)
    elif call.method != "drop":
        for parameter, value in arguments.items():
            yield from parse_argument(value, parameter)


def _expand_sql(expression: Expression) -> Expression:
    """Replace each node that holds SQL text with the tree of that text."""
    if expression.kind is not ExpressionKind.SQL:
        return expression._replace(children=tuple(map(_expand_sql, expression.children)))
    import sqlglot
    from pyspark.sql.functions import expr

    from pytest_oop.spark.query.sql_parser import parse_sql

    try:
        tree = _convert_sql_tree(parse_sql(expression.name))
    except sqlglot.errors.SqlglotError:
        tree = Expression(ExpressionKind.UNKNOWN, expression.name)
    return tree._replace(create_column=partial(expr, expression.name))


def _convert_sql_tree(node: exp.Expr) -> Expression:
    from pyspark.sql.functions import expr

    return _convert_sql_node(node)._replace(create_column=lambda: expr(node.sql("spark")))


def _convert_sql_node(node: exp.Expr) -> Expression:
    from sqlglot import exp

    if isinstance(node, exp.Query) and not isinstance(node.unnest(), exp.Condition):
        return Expression(ExpressionKind.UNKNOWN, "subquery", is_subquery=True)
    if node.is_star and isinstance(node, exp.Star | exp.Column):
        return Expression(ExpressionKind.STAR, "*")
    if isinstance(node, exp.Column):
        path = tuple(part.name for part in node.parts)
        return Expression(ExpressionKind.COLUMN, path[-1], path=path)
    if isinstance(node, exp.Alias):
        return Expression(ExpressionKind.ALIAS, node.alias, (_convert_sql_tree(node.this),))
    if isinstance(node, exp.Kwarg):
        value = _convert_sql_tree(node.expression)
        return Expression(ExpressionKind.KEYWORD, node.name, (value,))
    operands = [child for child in node.iter_expressions() if not isinstance(child, exp.Identifier)]
    children = tuple(map(_convert_sql_tree, operands))
    if isinstance(node, exp.Func):
        name = node.name if isinstance(node, exp.Anonymous) else node.sql_name()
        return Expression(ExpressionKind.FUNCTION, name.lower(), children)
    is_clause = isinstance(node, exp.Order | exp.Ordered | exp.WindowSpec)
    kind = ExpressionKind.CLAUSE if is_clause else ExpressionKind.OPERATOR
    kind = ExpressionKind.WINDOW if isinstance(node, exp.Window) else kind
    return Expression(kind, node.key, children)
