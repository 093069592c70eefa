"""Rebuilds a query with one more column, which lists the source rows of each row.

The column is always the last, so that a union or an ordinal finds the others where it expects them.
"""

from collections.abc import Callable, Container, Sequence
from functools import reduce
from operator import and_

from pyspark.errors import AnalysisException, PySparkException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import StructType

from pytest_oop.spark.internals.columns import Expression, ExpressionKind, quote_name
from pytest_oop.spark.query import expressions, methods
from pytest_oop.spark.query.model import Query
from pytest_oop.spark.query.rebuilder import (
    CannotRebuild,
    has_same_rows,
    reapply_step,
    rebuild_query,
)
from pytest_oop.spark.query.steps import (
    MethodCall,
    QueryStep,
    QueryStepKind,
    apply_calls,
    apply_step,
)

ROW_IDS = "oop_row_ids"
"""An array of strings, each `source index:row id`."""
_NEW_ROW_IDS, _RIGHT_ROW_IDS = f"{ROW_IDS}_new", f"{ROW_IDS}_right"
SOURCE_KINDS = (
    QueryStepKind.FILE_SOURCE,
    QueryStepKind.LOCAL_SOURCE,
    QueryStepKind.OPAQUE,
    QueryStepKind.MAP_TABLE,
)

type _Rule = Callable[[QueryStep, Sequence[DataFrame]], DataFrame]


def _add_increasing_id(source: QueryStep, name: str) -> DataFrame:
    return source.dataframe.withColumn(name, F.monotonically_increasing_id())


class RowIdQuery:
    """The query of `output`, with `ROW_IDS` in each step. Raises `CannotRebuild` if it cannot be.

    `add_row_id(source, name)` returns the output of a step of one of `source_kinds` with a last
    column `name`, which tells its rows apart.
    """

    def __init__(
        self,
        output: QueryStep,
        add_row_id: Callable[[QueryStep, str], DataFrame] = _add_increasing_id,
        source_kinds: Container[QueryStepKind] = SOURCE_KINDS,
    ) -> None:
        self._query = query = Query(output, leaf_kinds=source_kinds)
        self._add_row_id = add_row_id
        self._source_kinds = source_kinds
        self.sources: list[QueryStep] = []
        """By the index that their rows' ids start with."""
        self.dataframes = rebuild_query(query, self._add_row_ids)
        self.output = self.dataframes[query.output]

    def check_result(self) -> None:
        """Raise `CannotRebuild` unless the rebuilt query gives the rows of the original."""
        if not has_same_rows(self._query.output.dataframe, self.output.drop(ROW_IDS)):
            raise CannotRebuild(self._query.output, "its rows differ when it is computed again")

    def _add_row_ids(self, step: QueryStep, parents: Sequence[DataFrame | None]) -> DataFrame:
        if step.kind in self._source_kinds:
            row_id = F.concat(F.lit(f"{len(self.sources)}:"), F.col(ROW_IDS).cast("string"))
            self.sources.append(step)
            return self._add_row_id(step, ROW_IDS).withColumn(ROW_IDS, F.array(row_id))
        if any(map(_has_nested_star, expressions.list_expressions(step))):
            raise CannotRebuild(step, "a * inside an expression would take in the row ids")
        rule = _RULES_BY_METHOD.get(step.calls[0].method) or _RULES_BY_KIND.get(step.kind)
        try:
            output = (rule or _keep_row_ids)(step, [p for p in parents if p is not None])
            names = output.columns
        except PySparkException as error:
            raise CannotRebuild(step, f"it raised {type(error).__name__} on the row ids") from error
        if names[-1] != ROW_IDS or len(names) != len(step.dataframe.columns) + 1:
            raise CannotRebuild(step, "it has other columns with the row ids")
        return output


def _has_nested_star(expression: Expression) -> bool:
    return any(
        child.kind is ExpressionKind.STAR and node.name != "count"
        for node in expressions.iter_nodes(expression)
        for child in node.children
    )


def _merge_group_ids() -> Column:
    return F.flatten(F.collect_list(ROW_IDS))


def _adopt_new_ids(dataframe: DataFrame) -> DataFrame:
    return _move_column(dataframe.drop(ROW_IDS), _NEW_ROW_IDS, ROW_IDS)


def _move_column(dataframe: DataFrame, old_name: str, new_name: str) -> DataFrame:
    """On Sail, `withColumnRenamed` would drop the qualifiers of the other columns."""
    return dataframe.withColumn(new_name, F.col(old_name)).drop(old_name)


def _rename_by_position(dataframe: DataFrame, prefix: str) -> DataFrame:
    names = dataframe.columns
    return dataframe.toDF(*(n if n == ROW_IDS else f"{prefix}{i}" for i, n in enumerate(names)))


def _list_arguments(call: MethodCall) -> list[object]:
    """Return the columns of a call that takes them as `*args` or as one list."""
    match call.args:
        case [list() | tuple() as columns]:
            return list(columns)
    return list(call.args)


def _keep_row_ids(step: QueryStep, parents: Sequence[DataFrame]) -> DataFrame:
    output = reapply_step(step, parents)
    assert output is not None
    if output.columns[-1] == ROW_IDS:
        return output
    return _adopt_new_ids(output.withColumn(_NEW_ROW_IDS, F.col(ROW_IDS)))


def _apply_select(step: QueryStep, parents: Sequence[DataFrame]) -> DataFrame:
    columns = _list_arguments(step.calls[0])
    if step.calls[0].method == "selectExpr":
        columns = [
            F.col(text) if text.endswith("*") else F.expr(text) for text in map(str, columns)
        ]

    def select_with(row_ids: Column) -> DataFrame:
        output = parents[0].select(*columns, row_ids.alias(_NEW_ROW_IDS))  # type: ignore[call-overload]
        output.columns  # noqa: B018 (Connect analyzes only now)
        return _adopt_new_ids(output)

    try:
        return select_with(F.col(ROW_IDS))
    except AnalysisException:  # It aggregates all rows into one.
        return select_with(_merge_group_ids())


def _apply_to_df(step: QueryStep, parents: Sequence[DataFrame]) -> DataFrame:
    return parents[0].toDF(*step.dataframe.columns, ROW_IDS)


def _apply_schema(step: QueryStep, parents: Sequence[DataFrame]) -> DataFrame:
    return parents[0].to(StructType([*step.dataframe.schema, parents[0].schema[ROW_IDS]]))


def _apply_dropna(step: QueryStep, parents: Sequence[DataFrame]) -> DataFrame:
    subset = [quote_name(name) for name in step.parents[0].dataframe.columns]
    arguments = methods.bind_arguments(step.calls[0])
    return parents[0].dropna(**arguments | {"subset": arguments.get("subset") or subset})  # type: ignore[arg-type]


def _apply_unpivot(step: QueryStep, parents: Sequence[DataFrame]) -> DataFrame:
    arguments = methods.bind_arguments(step.calls[0])
    ids = arguments["ids"] if isinstance(arguments["ids"], list | tuple) else [arguments["ids"]]
    output = parents[0].unpivot(**arguments | {"ids": [*ids, ROW_IDS]})  # type: ignore[arg-type]
    return _adopt_new_ids(output.withColumn(_NEW_ROW_IDS, F.col(ROW_IDS)))


def _apply_distinct(step: QueryStep, parents: Sequence[DataFrame]) -> DataFrame:
    if any(argument is not None for argument in methods.bind_arguments(step.calls[0]).values()):
        return apply_step(step, parents)  # The row that is kept has its own ids.
    names, rows = step.dataframe.columns, parents[0]
    has_duplicate_names = len({name.lower() for name in names}) < len(names)
    if has_duplicate_names:
        rows = _rename_by_position(rows, "oop_column_")
    keys = map(quote_name, rows.columns[:-1])
    output = rows.groupBy(*keys).agg(_merge_group_ids().alias(ROW_IDS))
    return output.toDF(*names, ROW_IDS) if has_duplicate_names else output


def _apply_aggregation(step: QueryStep, parents: Sequence[DataFrame]) -> DataFrame:
    *grouping_calls, last_call = step.calls
    group_ids = _merge_group_ids().alias(ROW_IDS)
    columns = [F.count(F.lit(1)).alias("count")] if last_call.method == "count" else last_call.args
    is_pivot = len(grouping_calls) > 1
    if not is_pivot and columns and all(isinstance(column, Column) for column in columns):
        return apply_calls([*grouping_calls, MethodCall("agg", (*columns, group_ids))], parents)
    groups = apply_calls([*grouping_calls[:1], MethodCall("agg", (group_ids,))], parents)
    output = apply_step(step, [parents[0].drop(ROW_IDS)])
    return _join_row_ids(output, groups, expressions.count_grouping_keys(step))


def _apply_set_operation(step: QueryStep, parents: Sequence[DataFrame]) -> DataFrame:
    output = apply_step(step, [parent.drop(ROW_IDS) for parent in parents])
    is_intersection = step.calls[0].method.startswith("intersect")
    rows = _rename_by_position(parents[0].union(parents[1]) if is_intersection else parents[0], "c")
    groups = rows.groupBy(*rows.columns[:-1]).agg(_merge_group_ids().alias(ROW_IDS))
    return _join_row_ids(output, groups, len(output.columns))


def _join_row_ids(output: DataFrame, groups: DataFrame, key_count: int) -> DataFrame:
    """Add to `output` the ids of `groups`. The first `key_count` columns of both are the keys."""
    rows, groups = (
        _rename_by_position(output, "oop_column_"),
        _rename_by_position(groups, "oop_key_"),
    )
    matches = (F.col(f"oop_column_{i}").eqNullSafe(F.col(f"oop_key_{i}")) for i in range(key_count))
    joined = rows.join(groups, reduce(and_, matches, F.lit(True)), "left")
    return joined.select(*rows.columns, ROW_IDS).toDF(*output.columns, ROW_IDS)


def _apply_join(step: QueryStep, parents: Sequence[DataFrame]) -> DataFrame:
    left, right = parents
    output = apply_step(step, [left, _move_column(right, ROW_IDS, _RIGHT_ROW_IDS)])
    sides = [name for name in (ROW_IDS, _RIGHT_ROW_IDS) if name in output.columns]
    no_ids = F.array().cast("array<string>")
    row_ids = F.concat(*(F.coalesce(F.col(side), no_ids) for side in sides))
    return _adopt_new_ids(output.withColumn(_NEW_ROW_IDS, row_ids).drop(_RIGHT_ROW_IDS))


_RULES_BY_METHOD: dict[str, _Rule] = {
    "select": _apply_select,
    "selectExpr": _apply_select,
    "toDF": _apply_to_df,
    "to": _apply_schema,
    "dropna": _apply_dropna,
}
_RULES_BY_KIND: dict[QueryStepKind, _Rule] = {
    QueryStepKind.UNPIVOT: _apply_unpivot,
    QueryStepKind.DISTINCT: _apply_distinct,
    QueryStepKind.AGGREGATE: _apply_aggregation,
    QueryStepKind.SET_OPERATION: _apply_set_operation,
    QueryStepKind.JOIN: _apply_join,
}
