"""Reads the tree of a `Column`, from Catalyst's objects or from Connect's, into one form."""

import re
from collections.abc import Callable, Hashable
from enum import Enum, auto
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from pytest_oop.spark.internals.jvm import JavaObject, get_java_class, iter_scala
from pytest_oop.spark.internals.sessions import is_connect
from pytest_oop.spark.internals.udfs import get_catalyst_udf_key, get_connect_udf_key

if TYPE_CHECKING:
    from pyspark.sql import Column, SparkSession

_NAME_PART = re.compile(r"`((?:[^`]|``)*)`|([^.`]+)")


class ExpressionKind(Enum):
    COLUMN = auto()
    STAR = auto()
    ALIAS = auto()
    FIELD = auto()
    """A field or key of a value that is not a plain column."""
    KEYWORD = auto()
    """A keyword argument of its parent."""
    FUNCTION = auto()
    """Called by name, so it is built in or a registered UDF."""
    UDF = auto()
    WINDOW = auto()
    CLAUSE = auto()
    """A sort order or the definition of a window, which has no value itself."""
    OPERATOR = auto()
    """Any other node, such as a literal or a cast."""
    SQL = auto()
    """Its name is SQL text that has not been parsed."""
    UNKNOWN = auto()
    """A subquery, or text that cannot be parsed."""


class Expression(NamedTuple):
    kind: ExpressionKind
    name: str
    children: tuple[Expression, ...] = ()
    path: tuple[str, ...] = ()
    """Of a column: its qualifier, name and fields."""
    create_column: Callable[[], Column] | None = None
    """Returns this node as a column of its own, unless it has no value by itself."""
    get_udf_key: Callable[[], Hashable] | None = None
    is_deterministic: bool = True
    """False for a UDF that is marked `asNondeterministic`."""
    is_subquery: bool = False

    @property
    def can_fail_alone(self) -> bool:
        """Whether it may raise even though it has no children."""
        return self.kind in (ExpressionKind.FUNCTION, ExpressionKind.UNKNOWN)

    def get_column(self) -> Column:
        if self.create_column is None:
            raise ValueError(f"the {self.kind.name} expression {self.name} is not a column")
        return self.create_column()

    @classmethod
    def from_identifier(cls, identifier: str) -> Expression:
        """Parse a column name such as ``orders.`unit price` `` or `orders.*`."""
        if identifier.endswith("*"):
            from pyspark.sql.functions import col

            return cls(ExpressionKind.STAR, "*", create_column=partial(col, identifier))
        parts = _NAME_PART.findall(identifier)
        return cls.from_path(*(plain or quoted.replace("``", "`") for quoted, plain in parts))

    @classmethod
    def from_path(cls, *path: str) -> Expression:
        from pyspark.sql.functions import col

        create_column = partial(col, ".".join(map(quote_name, path)))
        return cls(ExpressionKind.COLUMN, "".join(path[-1:]), (), path, create_column)


def quote_name(name: str) -> str:
    return name if name.isidentifier() else "`{}`".format(name.replace("`", "``"))


def parse_column(column: Column, session: SparkSession) -> Expression:
    if is_connect(column):
        return _parse_connect_tree(vars(column)["_expr"])

    def create_column(node: JavaObject) -> Column:
        class_name = "org.apache.spark.sql.classic.ExpressionUtils"
        return type(column)(get_java_class(session.sparkContext, class_name).column(node))

    def parse_tree(node: JavaObject) -> Expression:
        expression = _parse_catalyst_node(node, parse_tree)
        return expression._replace(create_column=partial(create_column, node))

    return parse_tree(session._jsparkSession.expression(column._jc))


def _parse_catalyst_node(
    node: JavaObject, parse_child: Callable[[JavaObject], Expression]
) -> Expression:
    node_name = node.nodeName()
    match node_name:
        case "UnresolvedAttribute":
            return Expression.from_path(*iter_scala(node.nameParts()))
        case "AttributeReference":
            return Expression.from_path(node.name())
        case "Literal":
            return Expression(ExpressionKind.OPERATOR, node.toString())
        case "UnresolvedStar" | "UnresolvedRegex" | "ResolvedStar" | "UnresolvedDataFrameStar":
            return Expression(ExpressionKind.STAR, "*")
        case "ScalarSubquery" | "Exists" | "InSubquery" | "FunctionTableSubqueryArgumentExpression":
            return Expression(ExpressionKind.UNKNOWN, "subquery", is_subquery=True)
    children = tuple(map(parse_child, iter_scala(node.children())))
    match node_name:
        case "Alias":
            return Expression(ExpressionKind.ALIAS, node.name(), children)
        case "NamedArgumentExpression":
            return Expression(ExpressionKind.KEYWORD, node.key(), children)
        case "UnresolvedFunction":
            name = node.nameParts().mkString(".").lower()
            return Expression(ExpressionKind.FUNCTION, name, children)
        case "PythonUDF" | "PythonUDAF":
            return Expression(ExpressionKind.UDF, node.name(), children)._replace(
                get_udf_key=cache(partial(get_catalyst_udf_key, node)),
                is_deterministic=node.udfDeterministic(),
            )
        case "SortOrder" | "WindowSpecDefinition" | "SpecifiedWindowFrame":
            return Expression(ExpressionKind.CLAUSE, node_name, children)
        case "WindowExpression":
            return Expression(ExpressionKind.WINDOW, node_name, children)
        case "UnresolvedExtractValue":
            return _create_field(children[0], children[1].name, children)
    return Expression(ExpressionKind.OPERATOR, node_name, children)


def _parse_connect_tree(node: Any) -> Expression:
    from pyspark.sql.connect.column import Column

    return _parse_connect_node(node)._replace(create_column=partial(Column, node))


def _parse_connect_node(node: Any) -> Expression:
    from pyspark.sql.connect import expressions as connect

    match node:
        case connect.ColumnReference():
            return Expression.from_identifier(node._unparsed_identifier)
        case connect.LiteralExpression():
            return Expression(ExpressionKind.OPERATOR, str(node._value))
        case connect.UnresolvedStar() | connect.UnresolvedRegex():
            return Expression(ExpressionKind.STAR, "*")
        case connect.SQLExpression():
            return Expression(ExpressionKind.SQL, node._expr)
        case connect.SubqueryExpression():
            return Expression(ExpressionKind.UNKNOWN, "subquery", is_subquery=True)
    children = tuple(map(_parse_connect_tree, node.children))
    match node:
        case connect.ColumnAlias() if len(node._alias) == 1:
            return Expression(ExpressionKind.ALIAS, node._alias[0], children)
        case connect.NamedArgumentExpression():
            return Expression(ExpressionKind.KEYWORD, node._key, children)
        case connect.UnresolvedFunction() | connect.CallFunction():
            return Expression(ExpressionKind.FUNCTION, node._name.lower(), children)
        case connect.CommonInlineUserDefinedFunction(_function=connect.PythonUDF()):
            return Expression(ExpressionKind.UDF, node._function_name, children)._replace(
                get_udf_key=partial(get_connect_udf_key, node._function),
                is_deterministic=node._deterministic,
            )
        case connect.SortOrder():
            return Expression(ExpressionKind.CLAUSE, "SortOrder", children)
        case connect.WindowExpression():
            return Expression(ExpressionKind.WINDOW, "window", children)
        case connect.UnresolvedExtractValue():
            return _create_field(children[0], children[1].name, children)
    return Expression(ExpressionKind.OPERATOR, type(node).__name__, children)


def _create_field(value: Expression, name: str, children: tuple[Expression, ...]) -> Expression:
    # An index, unlike a field, may be out of bounds.
    is_field = children[1].kind is ExpressionKind.OPERATOR and not name.lstrip("-").isdecimal()
    if value.kind is ExpressionKind.COLUMN and is_field:
        return Expression.from_path(*value.path, name)
    return Expression(ExpressionKind.FIELD, name, children)
