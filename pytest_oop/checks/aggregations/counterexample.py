"""Builds `NonDeterministic`, which names the violated law and shows two runs that differ."""

from typing import Any

from oop_engine.probes.aggregation_methods import AggregationKind
from oop_engine.redaction.redactor import Redactor, create_redactor_for_values, format_redacted_line
from oop_engine.text_format import escape_text, truncate_text
from pytest_oop.checks.aggregations.aggregation_model import (
    AggregationModel,
    Partitioning,
)
from pytest_oop.checks.aggregations.counterexample_search import (
    Counterexample,
    CounterexampleSearch,
)
from pytest_oop.checks.aggregations.laws import find_violated_law
from pytest_oop.checks.aggregations.repro_snippet import ReproSnippet
from pytest_oop.checks.outcome import ExceptionOutcome

_MAX_LINE_LENGTH = 2000


class NonDeterministic(AssertionError):
    """An aggregation's result depends on how its input is partitioned, or on the order of merging.

    The message and `code` are redacted. The other attributes hold unredacted values.
    """

    __module__ = "pytest_oop"

    law: str
    """`commutativity`, `associativity`, `identity`, `agreement` or `purity`."""
    values: list[Any]
    """A minimal input."""
    partitionings: tuple[Partitioning, Partitioning]
    """Two partitionings of `values`, each in merge order."""
    results: tuple[Any, Any]
    """The result, or the exception, of each partitioning."""
    code: str
    """Python source that reproduces both runs."""


def build_nondeterminism_error(
    search: CounterexampleSearch, counterexample: Counterexample, call_description: str
) -> NonDeterministic:
    """Return the error that reports `counterexample` for the call named `call_description`."""
    aggregation, law = counterexample.aggregation, find_violated_law(search, counterexample)
    redactor = create_redactor_for_values(
        [*counterexample.values, aggregation.zero, *counterexample.outcomes]
    )
    snippet = ReproSnippet(redactor)
    if aggregation.seq is aggregation.comb:
        seq = comb = snippet.format_function(aggregation.comb, "fn")
    else:
        seq = snippet.format_function(aggregation.seq, "seq")
        comb = snippet.format_function(aggregation.comb, "comb")
    if aggregation.kind is AggregationKind.COMBINE:
        create_combiner = snippet.format_function(aggregation.create_combiner, "create")
        singleton_source = f"{create_combiner}(d)"
        fold_source = f"reduce({seq}, p[1:], {create_combiner}(p[0]))"
    else:
        singleton_source = f"{seq}(zero, d)"
        fold_source = f"reduce({seq}, p{_format_zero_argument(aggregation, snippet)})"
    has_driver_zero = aggregation.kind is AggregationKind.AGGREGATE
    driver_zero = _format_zero_argument(aggregation, snippet) if has_driver_zero else ""
    calls = [
        f"run({_format_partitions(partitioning, snippet)})"
        for partitioning in counterexample.partitionings
    ]
    width = min(max(map(len, calls)), 60)
    code_lines = [
        *snippet.build_preamble(),
        "def run(partitions):",
        f"    return reduce({comb}, [{fold_source} for p in partitions]{driver_zero})",
        *(
            f"{call:<{width}}  # {_format_outcome(outcome, redactor)}"
            for call, outcome in zip(calls, counterexample.outcomes, strict=True)
        ),
    ]
    is_tree_merge = aggregation.kind is not search.aggregation.kind
    message_lines = [
        f"{call_description} is not deterministic"
        + " once it merges as treeAggregate does" * is_tree_merge,
        law.value.format(seq=seq, comb=comb, start=singleton_source),
        "",
        *(f"    {truncate_text(line, _MAX_LINE_LENGTH)}" for line in code_lines),
    ]
    error = NonDeterministic("\n".join(map(escape_text, message_lines)))
    error.law = law.name.lower()
    error.values = counterexample.values
    error.partitionings = counterexample.partitionings
    first_result, second_result = (
        outcome.error if isinstance(outcome, ExceptionOutcome) else outcome
        for outcome in counterexample.outcomes
    )
    error.results = first_result, second_result
    error.code = "\n".join(map(escape_text, code_lines))
    return error


def _format_zero_argument(aggregation: AggregationModel, snippet: ReproSnippet) -> str:
    """Format the zero value as an inline argument, so a function that mutates it gets a new one."""
    return f", {snippet.format_value(aggregation.zero)}" if aggregation.has_zero else ""


def _format_partitions(partitions: Partitioning, snippet: ReproSnippet) -> str:
    list_sources = (
        f"[{', '.join(map(snippet.format_value, partition))}]" for partition in partitions
    )
    return f"[{', '.join(list_sources)}]"


def _format_outcome(outcome: object, redactor: Redactor) -> str:
    if isinstance(outcome, ExceptionOutcome):
        message = redactor.redact_text(str(outcome.error), 100)
        return f"raises {type(outcome.error).__name__}: {message}"
    return format_redacted_line(redactor, outcome)
