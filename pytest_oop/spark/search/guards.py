"""Rewrites a step so that its failing rows give null, or are dropped, instead of raising."""

from collections.abc import Sequence
from functools import reduce
from operator import or_

from pyspark.sql import Column
from pyspark.sql import functions as F

from pytest_oop.spark.internals.columns import Expression, ExpressionKind
from pytest_oop.spark.query import expressions
from pytest_oop.spark.query.model import format_step_name
from pytest_oop.spark.query.rebuilder import append_step, derive_step, substitute_step
from pytest_oop.spark.query.steps import MethodCall, QueryStep, QueryStepKind
from pytest_oop.spark.search.failure_flags import MAX_ROW_COUNT
from pytest_oop.spark.search.findings import StepFinding
from pytest_oop.spark.session.session_state import is_sail

type _Flags = Sequence[tuple[Expression, Column]]
"""Each failing expression of a step, with the flag of its failing rows."""


class CannotIgnore(Exception):
    """Its message says why, for the report of the failure."""


def guard_findings(
    output: QueryStep, findings: Sequence[StepFinding], should_drop_rows: bool
) -> QueryStep:
    """Return `output`, rebuilt so that it no longer fails on the rows of `findings`."""
    step, suspect = findings[0].step, findings[0].suspect
    if findings[0].ignore_refusal:
        raise CannotIgnore(findings[0].ignore_refusal)
    if findings[0].replacement:
        return substitute_step(output, step, findings[0].replacement)
    flags = [(f.suspect.expression, f.flag) for f in findings if f.suspect and f.flag is not None]
    if suspect is None or suspect.is_moved or len(flags) < len(findings):
        raise CannotIgnore(f"the rows that fail in {format_step_name(step)} cannot be set apart")
    guarded_call = _guard_call(step, flags)
    if guarded_call is None and not should_drop_rows:
        raise CannotIgnore(
            f"the failing expression of {format_step_name(step)} is not a column that could be "
            "null. Use drop_rows=True, or compute it with withColumn first"
        )
    parents = list(step.parents)
    if should_drop_rows or step.kind is QueryStepKind.FILTER:
        valid_rows = drop_flagged_rows(suspect.input_step, reduce(or_, (f for _, f in flags)))
        parents[parents.index(suspect.input_step)] = valid_rows
    elif is_sail(step.handle.session):
        # A later filter could otherwise take the guard to rows that its flag was not made for.
        parents = [append_step(suspect.input_step, "limit", MAX_ROW_COUNT)]
    calls = step.calls if guarded_call is None else (guarded_call,)
    guarded_output = substitute_step(output, step, derive_step(step, parents, calls))
    if guarded_output.dataframe.dtypes != output.dataframe.dtypes:
        raise CannotIgnore("the rewritten query has other columns than the original")
    return guarded_output


def drop_flagged_rows(step: QueryStep, flag: Column) -> QueryStep:
    """Return a step that has the output rows of `step` for which `flag` is false."""
    valid_rows = append_step(step, "filter", ~flag)
    if is_sail(step.handle.session):  # It reorders filters, but not across a limit.
        return append_step(valid_rows, "limit", MAX_ROW_COUNT)
    return valid_rows


def _guard_call(step: QueryStep, flags: _Flags) -> MethodCall | None:
    """Return a call like that of `step` in which each failing value is null, if there is one."""
    roots = expressions.list_expressions(step)
    values = [root.children[0] if root.kind is ExpressionKind.ALIAS else root for root in roots]
    flags_by_id = {id(expression): flag for expression, flag in flags}
    if not flags_by_id.keys() <= set(map(id, values)):
        return None
    guarded = {
        index: F.when(~flags_by_id[id(value)], value.get_column())
        for index, value in enumerate(values)
        if id(value) in flags_by_id
    }
    if step.kind is QueryStepKind.FILTER:
        # The optimizer would turn a bare `when` into a conjunction, and might reorder that.
        return MethodCall("filter", (F.coalesce(guarded[0], F.lit(False)),))
    if step.kind is QueryStepKind.UPDATE_COLUMNS:
        columns = {
            root.name: guarded[index] if index in guarded else values[index].get_column()
            for index, root in enumerate(roots)
        }
        return MethodCall("withColumns", (columns,))
    if step.kind is QueryStepKind.PROJECT:
        selected = [root.get_column() for root in roots]
        for index, column in guarded.items():
            selected[index] = column.alias(
                step.parents[0].dataframe.select(selected[index]).columns[0]
            )
        return MethodCall("select", tuple(selected))
    return None
