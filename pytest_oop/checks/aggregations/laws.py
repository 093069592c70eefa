"""Identifies the algebraic law whose violation explains a counterexample.

The laws are those of Chen, Hong, Lengál, Mu, Sinha and Wang, "An Executable Sequential
Specification for Spark Aggregation": together they are necessary and sufficient.
"""

import enum
from collections.abc import Iterator
from itertools import product

from oop_engine.probes.aggregation_methods import AggregationKind
from pytest_oop.checks.aggregations.counterexample_search import (
    Counterexample,
    CounterexampleSearch,
)
from pytest_oop.checks.outcome import ExceptionOutcome, capture_outcome

_MAX_OPERANDS = 12
_PURITY_REPETITIONS = 8


class AlgebraicLaw(enum.Enum):
    """A law of deterministic aggregation. Each value is the message template for a violation."""

    PURITY = "the same partitions in the same order give different results"
    IDENTITY = "the zero is not an identity of {comb}: merging it in changes a partial result"
    COMMUTATIVITY = "{comb} is not commutative: {comb}(a, b) differs from {comb}(b, a)"
    ASSOCIATIVITY = (
        "{comb} is not associative: {comb}({comb}(a, b), c) differs from {comb}(a, {comb}(b, c))"
    )
    AGREEMENT = "{seq} and {comb} do not agree: {seq}(e, d) differs from {comb}(e, {start})"


type MergeTerm = list[object] | tuple[MergeTerm, MergeTerm]
"""The fold of a partition, or the merge of two terms."""


def find_violated_law(search: CounterexampleSearch, counterexample: Counterexample) -> AlgebraicLaw:
    """Return the first law that is violated on the values of `counterexample`."""
    aggregation = counterexample.aggregation
    runs = zip(counterexample.partitionings, counterexample.outcomes, strict=True)
    for partitions, first_outcome in runs:
        reruns = (
            capture_outcome(aggregation.aggregate_partitions, partitions)
            for _ in range(_PURITY_REPETITIONS)
        )
        if not all(search.is_same_outcome(first_outcome, outcome) for outcome in reruns):
            return AlgebraicLaw.PURITY

    def evaluate_term(term: MergeTerm) -> object:
        if isinstance(term, tuple):
            return aggregation.comb(*map(evaluate_term, term))
        return aggregation.fold_partition(term)

    for law, left, right in _iter_equations(counterexample):
        outcomes = capture_outcome(evaluate_term, left), capture_outcome(evaluate_term, right)
        is_unreachable = (
            law is AlgebraicLaw.IDENTITY and not aggregation.should_fold_empty_partitions
        )
        if not search.is_same_outcome(*outcomes) and not (
            is_unreachable and isinstance(outcomes[0], ExceptionOutcome)
        ):
            return law
    # The laws are sufficient for determinism, so the remaining one must be violated.
    if aggregation.kind is AggregationKind.REDUCE:
        return AlgebraicLaw.ASSOCIATIVITY
    return AlgebraicLaw.AGREEMENT


def _iter_equations(
    counterexample: Counterexample,
) -> Iterator[tuple[AlgebraicLaw, MergeTerm, MergeTerm]]:
    """Yield `(law, left, right)` for partial results of the values of `counterexample`."""
    values = counterexample.values
    operands = [values, *counterexample.partitionings[1], *([value] for value in values)]
    operands = [operand for operand in operands if operand][:_MAX_OPERANDS]
    if counterexample.aggregation.has_zero:
        for operand in operands or [[]]:
            yield AlgebraicLaw.IDENTITY, ([], operand), operand
            yield AlgebraicLaw.IDENTITY, (operand, []), operand
    for a, b in product(operands, repeat=2):
        yield AlgebraicLaw.COMMUTATIVITY, (a, b), (b, a)
    for a, b, c in product(operands, repeat=3):
        yield AlgebraicLaw.ASSOCIATIVITY, ((a, b), c), (a, (b, c))
