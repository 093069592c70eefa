"""Splits the text of a `sql()` call into steps, one for each clause.

Each clause becomes the DataFrame call that does the same, so that everything which works on
recorded calls works on SQL too.
"""

import datetime
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count, islice

import sqlglot
from pyspark.sql import Column
from pyspark.sql import functions as F
from sqlglot import TokenType, exp

from pytest_oop.spark.internals.dataframes import DataFrameHandle
from pytest_oop.spark.query import methods, views
from pytest_oop.spark.query.sql_parser import parse_sql
from pytest_oop.spark.query.steps import (
    MethodCall,
    ParentReference,
    QueryStep,
    QueryStepKind,
    apply_calls,
    create_opaque_step,
)

type _Relations = Mapping[str, QueryStep]
"""The views and CTEs in scope, by lowercase name."""

_OTHER = ParentReference(1)
_QUERY_CLAUSES = {"with_", "order", "limit", "offset"}
_SELECT_CLAUSES = {"expressions", "from_", "joins", "laterals", "where", "group", "having"}
_SUPPORTED_PARTS: dict[type, set[str]] = {
    exp.Select: _QUERY_CLAUSES | _SELECT_CLAUSES | {"distinct", "hint"},
    exp.Union: _QUERY_CLAUSES | {"this", "expression", "distinct"},
    exp.Intersect: _QUERY_CLAUSES | {"this", "expression", "distinct"},
    exp.Except: _QUERY_CLAUSES | {"this", "expression", "distinct"},
    exp.Subquery: _QUERY_CLAUSES | {"this", "alias"},
    exp.Table: {"this", "db", "catalog", "alias"},
    exp.Values: {"expressions", "alias"},
    exp.With: {"expressions"},
    exp.Join: {"this", "side", "kind", "on", "using"},
    exp.Group: {"expressions", "all"},
}
_SET_METHODS: dict[tuple[type, bool], str] = {
    (exp.Intersect, True): "intersect",
    (exp.Intersect, False): "intersectAll",
    (exp.Except, True): "subtract",
    (exp.Except, False): "exceptAll",
}
_QUERY_START_TOKENS = {
    *(TokenType.SELECT, TokenType.WITH, TokenType.FROM, TokenType.VALUES, TokenType.L_PAREN)
}
_PARAMETER_TYPES = (str, int, bool, datetime.date, type(None))


class _UnsupportedSql(Exception):
    pass


def split_sql_step(step: QueryStep) -> None:
    """Turn the `SQL` step into its last clause, or into an opaque step that says why not."""
    relations = dict(step.views or {})
    table_names: list[str] = []
    try:
        tree = _parse_query(step, relations)
        table_names = list(map(_get_name, tree.find_all(exp.Table)))
        splitter = _SqlSplitter(step)
        last_clause = splitter.split_query(tree, relations)
        names = step.dataframe.columns
        if len(last_clause.dataframe.columns) != len(names):
            raise _UnsupportedSql("its clauses give other columns")
    except Exception as error:  # From sqlglot, Spark, Py4J, or the recursion limit.
        reason = "its SQL cannot be split into steps: " + str(error).partition("\n")[0]
        step.mark_opaque(reason, map(relations.get, table_names))
    else:
        step.kind, step.calls = QueryStepKind.PROJECT, (MethodCall("toDF", tuple(names)),)
        step.parents = (last_clause,)
        if splitter.subqueries:
            step.split_subqueries = splitter.split_subqueries
        views.track_view_references(step, {n: (step.views or {}).get(n) for n in table_names})
    step.views = None


def _parse_query(step: QueryStep, relations: dict[str, QueryStep]) -> exp.Expr:
    """Parse the text with its arguments filled in. DataFrame arguments are added to `relations`."""
    text, (call,) = views.get_sql_text(step), step.calls
    fields = {
        name: value for name, value in call.kwargs.items() if name not in ("sqlQuery", "args")
    }
    if fields:
        for name, value in fields.items():
            if not isinstance(value, ParentReference):
                raise _UnsupportedSql(f"the argument {name} is not a DataFrame")
            relations[f"oop_argument_{name}".lower()] = step.parents[value.parent_index]
        try:
            text = text.format_map({name: f"oop_argument_{name}" for name in fields})
        except (AttributeError, LookupError, TypeError) as error:
            raise _UnsupportedSql("an argument is used as a column") from error
    # sqlglot logs a warning with the text of a command that it cannot parse.
    if sqlglot.tokenize(text, "spark")[0].token_type not in _QUERY_START_TOKENS:
        raise _UnsupportedSql("it is not a query")
    tree = parse_sql(text)
    parameters = call.args[1] if len(call.args) > 1 else call.kwargs.get("args")
    for index, marker in enumerate(list(tree.find_all(exp.Placeholder, bfs=False))):
        if not isinstance(parameters, dict) or marker.name not in parameters:
            raise _UnsupportedSql(f"the parameter {index + 1} has no name")
        if type(parameters[marker.name]) not in _PARAMETER_TYPES:
            raise _UnsupportedSql(f"the parameter {marker.name} is not a plain literal")
        marker.replace(exp.convert(parameters[marker.name]))
    return tree


class _SqlSplitter:
    def __init__(self, sql_step: QueryStep) -> None:
        self._sql_step = sql_step
        self._text = views.get_sql_text(sql_step)
        self._helper_names = (f"oop_sql_{number}" for number in count())
        self.subqueries: list[tuple[exp.Expr, _Relations]] = []

    def split_subqueries(self) -> list[QueryStep]:
        """Return the last step of each of `subqueries` that Spark can resolve alone."""
        steps, outer_count = [], len(self.subqueries)
        for node, relations in self.subqueries:  # Splitting one appends those that it contains.
            with suppress(Exception):  # It is correlated, or has an unsupported clause.
                steps.append(self.split_query(node, relations))
        del self.subqueries[outer_count:]
        return steps

    def split_query(self, node: exp.Expr, relations: _Relations) -> QueryStep:
        _check_supported(node)
        if with_clause := node.args.get("with_"):
            _check_supported(with_clause)
            for cte in with_clause.expressions:
                step = self._rename_columns(self.split_query(cte.this, relations), cte)
                relations = {**relations, cte.alias.lower(): step}
        if isinstance(node, exp.Select):
            step = self._split_select(node, relations)
        else:
            is_set_operation = isinstance(node, exp.SetOperation)
            split = self._split_set_operation if is_set_operation else self._split_relation
            step = self._add_sort(split(node, relations), node, _list_sort_keys(node))
        for clause in ("offset", "limit"):
            if bound := node.args.get(clause):
                if not bound.expression.is_int:
                    raise _UnsupportedSql(f"its {clause.upper()} is not a number")
                step = self._add_step(
                    clause.upper(), bound, [step], clause, bound.expression.to_py()
                )
        return step

    def _split_set_operation(self, node: exp.Expr, relations: _Relations) -> QueryStep:
        sides = [self.split_query(side, relations) for side in (node.this, node.expression)]
        is_distinct = bool(node.args.get("distinct"))
        method = _SET_METHODS.get((type(node), is_distinct), "union")
        step = self._add_step(node.key.upper(), node.expression, sides, method, _OTHER)
        if method == "union" and is_distinct:
            step = self._add_step("UNION", node.expression, [step], "distinct")
        return step

    def _split_relation(self, node: exp.Expr, relations: _Relations) -> QueryStep:
        session = self._sql_step.handle.session
        if isinstance(node, exp.Subquery):
            step = self.split_query(node.this, relations)
        elif isinstance(node, exp.Table) and _get_name(node) in relations:
            step = relations[_get_name(node)]
        elif isinstance(node, exp.Table) and isinstance(node.this, exp.Identifier):
            self._check_same_relation(node, relations)
            table = session.table(".".join(map(_format_sql, node.parts)))
            step = views.create_table_step(table, _get_name(node))
            step.location = self._sql_step.location
        else:
            return self._add_source(f"SELECT * FROM {_format_sql(node)}", node, node.alias)
        step = self._rename_columns(step, node)
        alias = node.alias or (node.name if isinstance(node, exp.Table) else "")
        return self._add_step(f"FROM {alias}", node, [step], "alias", alias) if alias else step

    def _split_select(self, node: exp.Select, relations: _Relations) -> QueryStep:
        for subquery in _iter_subqueries(node):
            for table in subquery.find_all(exp.Table):
                self._check_same_relation(table, relations)
            self.subqueries.append((subquery, relations))
        if node.args.get("having") and any(item.find(exp.Window) for item in node.selects):
            raise _UnsupportedSql("it computes a window after HAVING")
        if from_clause := node.args.get("from_"):
            step = self.split_query(from_clause.this, relations)
        else:
            step = self._add_source("SELECT 1 AS oop_sql_row", node, "")
        for join in node.args.get("joins") or ():
            step = self._add_join(step, join, relations)
        for lateral in node.args.get("laterals") or ():
            step = self._add_lateral_view(step, lateral)
        if where := node.args.get("where"):
            step = self._add_step("WHERE", where, [step], "filter", _create_column(where.this))
            step.sql_spans = [_find_span(where)]
        sort_keys = _list_sort_keys(node)
        if node.args.get("group") or node.args.get("having"):
            step = self._add_aggregation(step, node, sort_keys)
        else:
            step = self._add_step(
                "SELECT", node, [step], "select", *map(_create_column, node.selects)
            )
            step.sql_spans = list(map(_find_span, node.selects))
        helpers = [name for name in step.dataframe.columns if name.startswith("oop_sql_")]
        if not node.args.get("distinct"):
            step = self._add_sort(step, node, sort_keys)
        if helpers:
            step = self._add_step("SELECT", node, [step], "drop", *helpers)
        if node.args.get("distinct"):
            step = self._add_step("DISTINCT", node, [step], "distinct")
            step = self._add_sort(step, node, _list_sort_keys(node))
        return step

    def _add_join(self, left: QueryStep, join: exp.Join, relations: _Relations) -> QueryStep:
        _check_supported(join)
        right = self.split_query(join.this, relations)
        how = join.kind if join.kind in ("SEMI", "ANTI") else join.side or "inner"
        condition: object = [name.name for name in join.args.get("using") or ()]
        if not condition:
            condition = _create_column(join.args.get("on") or exp.true())
        label = f"JOIN {join.this.alias_or_name}".strip()
        return self._add_step(label, join, [left, right], "join", _OTHER, condition, how.lower())

    def _add_lateral_view(self, step: QueryStep, lateral: exp.Lateral) -> QueryStep:
        generator = _format_sql(lateral.this)
        if lateral.args.get("outer"):
            generator = generator.replace("(", "_OUTER(", 1)
        if not lateral.alias_column_names:
            raise _UnsupportedSql("a LATERAL VIEW does not name its columns")
        columns = F.expr(generator).alias(*lateral.alias_column_names)
        return self._add_step("LATERAL VIEW", lateral, [step], "select", "*", columns)

    def _add_aggregation(
        self, step: QueryStep, node: exp.Select, sort_keys: list[exp.Expr]
    ) -> QueryStep:
        """Compute HAVING and `sort_keys` as helper columns. `sort_keys` is changed to name them."""
        input_names = {name.lower() for name in step.dataframe.columns}
        aliases = {item.alias.lower(): item.this for item in node.selects if item.alias}

        def expand_alias(part: exp.Expr) -> exp.Expr:
            is_alias = isinstance(part, exp.Column) and not part.table
            name = part.name.lower()
            is_alias = is_alias and name in aliases and name not in input_names
            return exp.paren(aliases[name]) if is_alias else part

        def create_helper(expression: exp.Expr) -> tuple[str, Column]:
            name = next(self._helper_names)
            return name, _create_column(expression.transform(expand_alias)).alias(name)

        keys = [_create_column(key.transform(expand_alias)) for key in _iter_grouping_keys(node)]
        outputs = list(map(_create_column, node.selects))
        if having := node.args.get("having"):
            having_name, condition = create_helper(having.this)
            outputs.append(condition)
        output_names = {item.alias_or_name.lower() for item in node.selects}
        for index, key in enumerate(sort_keys):
            if key.is_int:
                sort_keys[index] = exp.Literal.number(key.to_py() + len(keys))
            elif not (isinstance(key, exp.Column) and key.name.lower() in output_names):
                name, column = create_helper(key)
                sort_keys[index] = exp.column(name)
                outputs.append(column)
        calls = (MethodCall("groupBy", tuple(keys)), MethodCall("agg", tuple(outputs)))
        clause = node.args.get("group") or node
        step = self._create_step("GROUP BY", clause, QueryStepKind.AGGREGATE, calls, [step])
        step.sql_spans = list(map(_find_span, (*_iter_grouping_keys(node), *node.selects)))
        names = [*islice(self._helper_names, len(keys)), *step.dataframe.columns[len(keys) :]]
        step = self._add_step("SELECT", node, [step], "toDF", *names)
        return self._add_step("HAVING", having, [step], "filter", having_name) if having else step

    def _add_sort(self, step: QueryStep, node: exp.Expr, keys: list[exp.Expr]) -> QueryStep:
        if not keys:
            return step
        order, names = node.args["order"], step.dataframe.columns
        columns = []
        for key, ordered in zip(keys, order.expressions, strict=True):
            column = _create_column(
                exp.column(names[key.to_py() - 1], quoted=True) if key.is_int else key
            )
            direction = "desc" if ordered.args.get("desc") else "asc"
            nulls = "first" if ordered.args.get("nulls_first") else "last"
            columns.append(getattr(column, f"{direction}_nulls_{nulls}")())
        return self._add_step("ORDER BY", order, [step], "orderBy", *columns)

    def _rename_columns(self, step: QueryStep, node: exp.Expr) -> QueryStep:
        names = node.alias_column_names
        return self._add_step(f"AS {node.alias}", node, [step], "toDF", *names) if names else step

    def _add_source(self, text: str, node: exp.Expr, alias: str) -> QueryStep:
        """Add the step of `text`, which selects literals or calls the table function `node`."""
        dataframe = self._sql_step.handle.session.sql(text)
        dataframe = dataframe.alias(alias) if alias else dataframe
        label, location = "VALUES", self._sql_step.location
        if isinstance(node, exp.Table):
            function_name = _format_sql(node.this).partition("(")[0].lower()
            label = f"{function_name}()"
            if function_name != "range":
                reason = f"rows cannot be followed through {label}"
                return replace(create_opaque_step(dataframe, label, reason), location=location)
        handle = DataFrameHandle(dataframe)
        return QueryStep(QueryStepKind.LOCAL_SOURCE, (), (), location, handle, label)

    def _check_same_relation(self, table: exp.Table, relations: _Relations) -> None:
        """Raise unless Spark would now resolve the name of `table` as it did in the SQL text."""
        name = _get_name(table)
        if views.get_views(self._sql_step.handle.session).get(name) is not relations.get(name):
            raise _UnsupportedSql(f"{name} is a CTE in a subquery, or a view that was replaced")

    def _add_step(
        self, label: str, node: exp.Expr, parents: Sequence[QueryStep], method: str, *args: object
    ) -> QueryStep:
        kind = methods.DATAFRAME_RULES[method].kind
        return self._create_step(label, node, kind, (MethodCall(method, args),), parents)

    def _create_step(
        self,
        label: str,
        node: exp.Expr,
        kind: QueryStepKind,
        calls: Sequence[MethodCall],
        parents: Sequence[QueryStep],
    ) -> QueryStep:
        dataframe = apply_calls(calls, [parent.dataframe for parent in parents])
        handle, location = DataFrameHandle(dataframe), self._sql_step.location
        step = QueryStep(kind, calls, parents, location, handle, label)
        step.sql_text, step.sql_line = self._text, _find_line(node)
        return step


def _check_supported(node: exp.Expr) -> None:
    if type(node) not in _SUPPORTED_PARTS:
        raise _UnsupportedSql(f"it has {node.key.upper()}")
    for part, value in node.args.items():
        if value and part not in _SUPPORTED_PARTS[type(node)]:
            raise _UnsupportedSql(f"it has {part.strip('_').upper()} in {node.key.upper()}")


def _iter_subqueries(node: exp.Select) -> Iterator[exp.Query]:
    """Yield the outermost queries in the expressions of `node`. Spark resolves their tables."""
    clauses = map(node.args.get, ("where", "group", "having", "order"))
    conditions = (join.args.get("on") for join in node.args.get("joins") or ())
    for part in filter(None, (*node.selects, *clauses, *conditions)):
        children = part.walk(prune=lambda child: isinstance(child, exp.Query))
        yield from (child for child in children if isinstance(child, exp.Query))


def _iter_grouping_keys(node: exp.Select) -> Iterator[exp.Expr]:
    if (group := node.args.get("group")) is None:
        return
    _check_supported(group)
    if group.args.get("all"):
        yield from (item.unalias() for item in node.selects if not item.find(exp.AggFunc))
    for key in group.expressions:
        if isinstance(key, exp.Rollup | exp.Cube | exp.GroupingSets):
            raise _UnsupportedSql(f"it has {key.key.upper()}")
        yield node.selects[key.to_py() - 1].unalias() if key.is_int else key


def _list_sort_keys(node: exp.Expr) -> list[exp.Expr]:
    return (
        [ordered.this for ordered in node.args["order"].expressions]
        if node.args.get("order")
        else []
    )


def _get_name(table: exp.Table) -> str:
    return ".".join(part.name for part in table.parts).lower()


def _format_sql(node: exp.Expr) -> str:
    return node.sql("spark", comments=False, unsupported_level=sqlglot.ErrorLevel.RAISE)


def _create_column(node: exp.Expr) -> Column:
    text = _format_sql(node)
    return F.col(text) if isinstance(node, exp.Star | exp.Column) and node.is_star else F.expr(text)


def _find_span(node: exp.Expr) -> tuple[int, int] | None:
    """Return the offsets at which the identifiers and literals of `node` start and end."""
    tokens = [child.meta for child in node.walk() if "start" in child.meta]
    if not tokens:
        return None
    return min(token["start"] for token in tokens), max(token["end"] for token in tokens) + 1


def _find_line(node: exp.Expr) -> int | None:
    """Return the first line of `node` in the text. Only identifiers and literals have one."""
    parts = node.selects if isinstance(node, exp.Select) else [node]
    lines = (child.meta.get("line") for part in parts for child in part.walk())
    return min(filter(None, lines), default=None)
