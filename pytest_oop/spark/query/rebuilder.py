"""Applies the steps of a query again to modified inputs, and checks the result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from oop_engine.errors import Unsupported
from oop_engine.lineage import shorten_path
from pytest_oop.spark.internals.dataframes import DataFrameHandle, copy_column_identity
from pytest_oop.spark.query.methods import DATAFRAME_RULES
from pytest_oop.spark.query.model import Query, format_step_name
from pytest_oop.spark.query.steps import (
    MethodCall,
    QueryStep,
    QueryStepKind,
    apply_calls,
    apply_step,
)

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

type StepRewriter = Callable[[QueryStep, Sequence[DataFrame | None]], DataFrame | None]
"""Takes a step and its rebuilt parents, and returns its rebuilt output. `None` is unchanged."""


class CannotRebuild(Unsupported):
    def __init__(self, step: QueryStep, reason: str) -> None:
        file, line, _ = step.location
        super().__init__(f"{format_step_name(step)} at {shorten_path(file)}:{line}: {reason}")


def rebuild_query(query: Query, rewrite: StepRewriter) -> dict[QueryStep, DataFrame]:
    """Return the output of each step that `rewrite` changed.

    Each takes the identity of the original, so that a bound column such as `orders.id` in a later
    step resolves against it.
    """
    rebuilt: dict[QueryStep, DataFrame] = {}
    for step in query.steps:
        output = rewrite(step, [rebuilt.get(parent) for parent in step.parents])
        if output is not None:
            rebuilt[step] = copy_column_identity(step.dataframe, output)
    return rebuilt


def reapply_step(step: QueryStep, parents: Sequence[DataFrame | None]) -> DataFrame | None:
    """Apply `step` to `parents`, where `None` stands for an unchanged one."""
    if all(parent is None for parent in parents):
        return None
    if step.kind is QueryStepKind.OPAQUE and not step.calls:
        raise CannotRebuild(step, step.opaque_reason)
    if any(call.method == "cogroup" for call in step.calls):
        raise CannotRebuild(step, "cogroup() cannot be applied again")
    inputs = [
        original.dataframe if parent is None else parent
        for original, parent in zip(step.parents, parents, strict=True)
    ]
    if step.calls[0].method == "observe":  # An `Observation` can be attached only once.
        return _copy_plan(inputs[0])
    return apply_step(step, inputs)


def replace_steps(query: Query, replacements: Mapping[QueryStep, DataFrame]) -> DataFrame:
    """Return the result of `query` with `replacements` as the output of some of its steps."""

    def rewrite(step: QueryStep, parents: Sequence[DataFrame | None]) -> DataFrame | None:
        return (
            _copy_plan(replacements[step]) if step in replacements else reapply_step(step, parents)
        )

    return rebuild_query(query, rewrite).get(query.output, query.output.dataframe)


def _copy_plan(dataframe: DataFrame) -> DataFrame:
    """Add a node that can take another's identity. On Sail, `select` would drop the qualifiers."""
    return dataframe.where("true")


def derive_step(
    step: QueryStep, parents: Sequence[QueryStep], calls: Sequence[MethodCall]
) -> QueryStep:
    """Return a step that stands for `step`, but makes `calls` on `parents`."""
    derived = replace(step, parents=parents, calls=calls, original=step.original or step)
    output = reapply_step(derived, [parent.dataframe for parent in parents])
    assert output is not None
    derived.handle = DataFrameHandle(copy_column_identity(step.dataframe, output))
    return derived


def append_step(step: QueryStep, method: str, *args: object) -> QueryStep:
    """Return the step that calls the DataFrame `method` on the output of `step`."""
    calls = (MethodCall(method, args),)
    handle = DataFrameHandle(apply_calls(calls, [step.dataframe]))
    return QueryStep(DATAFRAME_RULES[method].kind, calls, (step,), step.location, handle)


def substitute_step(output: QueryStep, old_step: QueryStep, new_step: QueryStep) -> QueryStep:
    """Return the last step of a copy of the query of `output` that has `new_step` in it."""
    derived = {old_step: new_step}
    for step in Query(output).steps:
        if not derived.keys().isdisjoint(step.parents):
            parents = [derived.get(parent, parent) for parent in step.parents]
            derived[step] = derive_step(step, parents, step.calls)
    return derived[output]


def has_same_rows(original: DataFrame, rebuilt: DataFrame) -> bool:
    """Return whether both have the same columns and rows, in any order. This runs both queries."""
    return original.dtypes == rebuilt.dtypes and _compute_digest(original) == _compute_digest(
        rebuilt
    )


def _compute_digest(dataframe: DataFrame) -> tuple[object, ...]:
    from pyspark.sql import functions as F

    names = [f"column_{index}" for index in range(len(dataframe.columns))]
    row_hash = F.xxhash64(F.to_json(F.struct(F.lit(0).alias("row"), *names)))
    digest = dataframe.toDF(*names).select(F.count("*"), F.sum(row_hash.cast("decimal(38,0)")))
    return tuple(digest.collect()[0])
