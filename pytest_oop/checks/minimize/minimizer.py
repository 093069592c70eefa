"""Reduces the input of a pipeline while preserving its error or its wrong result."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from oop_engine.driver.failures import JobFailed
from oop_engine.exception_state import add_note
from oop_engine.introspection import has_library_type
from pytest_oop.checks.delta_debugging import find_minimal_subset
from pytest_oop.checks.isolated_scope import IsolatedPolicyScope
from pytest_oop.checks.minimize.error_signature import list_error_signatures
from pytest_oop.checks.minimize.input_subsets import (
    InputSubsets,
    create_input_subsets,
    is_spark_dataframe,
)
from pytest_oop.checks.outcome import ExceptionOutcome, capture_outcome
from pytest_oop.options import Options, OptionsScope
from pytest_oop.spark.rdd.rdd_lineage import is_rdd

type PipelineFunction = Callable[[Any], object]


def minimize_input(
    pipeline: PipelineFunction, records: object, fails: PipelineFunction | None = None
) -> object:
    """Return a minimal subset of `records` on which `pipeline` still fails.

    It fails if `fails(result)` is true or, without `fails`, if it raises the same error as on all
    of `records`.
    """
    if not callable(pipeline):
        raise TypeError(f"pipeline must be a function, not {type(pipeline).__name__}")
    if fails is not None and not callable(fails):
        raise TypeError(f"fails must be a function of the result, not {type(fails).__name__}")
    subsets = create_input_subsets(records)
    if fails is None:
        return subsets.select_records(_minimize_error(pipeline, subsets))
    return subsets.select_records(_minimize_wrong_result(pipeline, subsets, fails))


def _run_on_subset(
    pipeline: PipelineFunction,
    evaluate_result: PipelineFunction,
    subsets: InputSubsets,
    indices: Sequence[int],
    should_search: bool = False,
) -> object:
    """Return the outcome of `evaluate_result(pipeline(...))` on the records at `indices`.

    An error in building the input is not the pipeline's, so it propagates.
    """
    pipeline_input = subsets.build_input(subsets.select_records(indices))
    policy_scope = IsolatedPolicyScope()
    # `ignore` needs the search to find the rows on which Spark itself raises.
    options = Options(search_timeout=None if should_search or policy_scope.policy.errors else 0)
    with policy_scope, OptionsScope(options):
        return capture_outcome(lambda: evaluate_result(pipeline(pipeline_input)))


def _minimize_wrong_result(
    pipeline: PipelineFunction, subsets: InputSubsets, fails: PipelineFunction
) -> list[int]:
    full_outcome = _run_on_subset(pipeline, fails, subsets, range(subsets.record_count))
    if isinstance(full_outcome, ExceptionOutcome):
        raise full_outcome.error
    if not full_outcome:
        raise ValueError("there is nothing to minimize: fails is false for the whole input")

    def has_wrong_result(indices: Sequence[int]) -> bool:
        # This job's failures are not reported, so it can stop at the first.
        with OptionsScope(Options(first_failure=True)):
            subset_outcome = _run_on_subset(pipeline, fails, subsets, indices)
        return not isinstance(subset_outcome, ExceptionOutcome) and bool(subset_outcome)

    minimal_indices = find_minimal_subset(subsets.record_count, has_wrong_result)
    if len(minimal_indices) == subsets.record_count:
        outcome = _run_on_subset(pipeline, fails, subsets, minimal_indices)
        if isinstance(outcome, ExceptionOutcome):
            add_note(
                outcome.error,
                "minimize runs the pipeline many times, and only the first run worked",
            )
            raise outcome.error
    return minimal_indices


def _minimize_error(pipeline: PipelineFunction, subsets: InputSubsets) -> list[int]:
    all_indices = range(subsets.record_count)
    full_outcome = _run_on_subset(
        pipeline,
        _materialize_result,
        subsets,
        all_indices,
        should_search=subsets.is_local_dataframe,
    )
    if not isinstance(full_outcome, ExceptionOutcome):
        raise ValueError(
            "there is nothing to minimize: the pipeline raises no error on the whole input. "
            "Pass fails= to identify a wrong result."
        )
    error = full_outcome.error
    expected_signature = list_error_signatures(error)[0]

    def raises_same_error(indices: Sequence[int]) -> bool:
        outcome = _run_on_subset(pipeline, _materialize_result, subsets, indices)
        if not isinstance(outcome, ExceptionOutcome):
            return False
        return expected_signature in list_error_signatures(outcome.error)

    candidates: Sequence[int] = all_indices
    if subsets.is_local_dataframe:
        found_subsets = _iter_found_indices(error, subsets.record_count)
        candidates = next(filter(raises_same_error, found_subsets), all_indices)

    def select_candidates(positions: Sequence[int]) -> Sequence[int]:
        return positions if candidates is all_indices else [candidates[each] for each in positions]

    if positions := find_minimal_subset(
        len(candidates), lambda positions: raises_same_error(select_candidates(positions))
    ):
        return list(select_candidates(positions))
    add_note(error, "no record is to blame: the pipeline raises this error on an empty input too")
    if has_library_type(error, "pyspark.errors", "AnalysisException"):
        add_note(error, "pipeline receives a new DataFrame: refer to columns by their bare names")
    raise error


def _iter_found_indices(error: Exception, record_count: int) -> Iterator[list[int]]:
    """Yield, for each group of `error`, the indices in the origin of its first row.

    They may be those of another `createDataFrame` in the pipeline, so each needs a trial run.
    """
    for group in error.failures.groups if isinstance(error, JobFailed) else ():
        origin = group.origins[0]
        indices = {side.index for side in origin.sides or [origin] if side.index is not None}
        if valid_indices := sorted(index for index in indices if index < record_count):
            yield valid_indices


def _materialize_result(result: Any) -> None:
    """Evaluate a lazy `result`. A DataFrame is collected, since `count` would prune columns."""
    if is_rdd(result):
        result.count()
    elif is_spark_dataframe(result):
        result.collect()
