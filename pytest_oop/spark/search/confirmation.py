"""Confirms that a candidate row fails the user's query, and learns its error.

A flag is not enough: the optimizer may have pruned the expression, or filtered the row out first.
So the rest of the query runs again, with the candidate as the only input row of the failing step.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from pyspark.sql import DataFrame

from oop_engine.driver.failure_message import MAX_DISPLAYED_RECORDS
from pytest_oop.spark.internals.columns import ExpressionKind
from pytest_oop.spark.internals.dataframes import copy_column_identity
from pytest_oop.spark.query import expressions
from pytest_oop.spark.query.model import Query
from pytest_oop.spark.query.rebuilder import replace_steps
from pytest_oop.spark.query.steps import QueryStep, QueryStepKind
from pytest_oop.spark.search.candidates import Candidate, CandidateRows
from pytest_oop.spark.search.failure_flags import flag_by_text
from pytest_oop.spark.search.query_runner import QueryRunner, is_resolvable
from pytest_oop.spark.search.spark_errors import SparkFailure
from pytest_oop.spark.search.suspects import Suspect

_FILE_FUNCTIONS = ("input_file_name", "input_file_block_start", "input_file_block_length")
_MAX_SIGNATURE_NODES = 16


class Target(NamedTuple):
    """A step that the failed action computed, and how to compute it as the action did."""

    step: QueryStep
    compute: Callable[[DataFrame], object]


class ConfirmedRow(NamedTuple):
    candidate: Candidate
    failure: SparkFailure
    has_own_message: bool
    """False if `failure` is that of another row which fails in the same part of the expression."""


class RowConfirmer:
    def __init__(
        self, runner: QueryRunner, targets: Sequence[Target], suspect: Suspect, rows: CandidateRows
    ) -> None:
        self._runner = runner
        self._suspect = suspect
        self._rows = rows
        queries = [(Query(target.step), target) for target in targets]
        self._queries = [
            (query, target) for query, target in queries if suspect.step in query.steps
        ]
        self._failures: dict[tuple[int, int], SparkFailure | None] = {}

    def confirm_samples(self) -> tuple[list[ConfirmedRow], bool]:
        """Run the rows that a report shows, and extend each result to the rows that are like it.

        Also return whether every sample failed, in the same way as the others like it.
        """
        confirmed_rows, is_uniform = [], True
        for candidates in self._group_candidates():
            samples = (*candidates[:MAX_DISPLAYED_RECORDS], candidates[-1])
            failures = {each.local_index: self._run_row(each.local_index) for each in samples}
            is_uniform &= len({each and each.error_class for each in failures.values()}) == 1
            if first_failure := next(filter(None, failures.values()), None):
                for candidate in candidates:
                    own_failure = failures.get(candidate.local_index)
                    failure = own_failure or first_failure
                    confirmed_rows.append(ConfirmedRow(candidate, failure, bool(own_failure)))
            else:
                is_uniform = False
        return confirmed_rows, is_uniform

    @property
    def has_passing_sample(self) -> bool:
        return None in self._failures.values()

    def has_any_failure(self) -> bool:
        return self._run_range(0, len(self._rows.candidates)) is not None

    def iter_failing_rows(self) -> Iterator[ConfirmedRow]:
        """Yield exactly the candidates that fail alone, by bisection."""
        candidates = {each.local_index: each for each in self._rows.candidates}
        pending = [(0, len(candidates))]
        while pending:
            start, stop = pending.pop()
            if (failure := self._run_range(start, stop)) and stop - start == 1:
                yield ConfirmedRow(candidates[start], failure, has_own_message=True)
            elif failure:
                pending += [((start + stop) // 2, stop), (start, (start + stop) // 2)]

    def _group_candidates(self) -> list[list[Candidate]]:
        """Group the candidates by the parts of the expression that fail on them."""
        candidates = self._rows.candidates
        nodes = [node for node in expressions.iter_nodes(self._suspect.expression) if node.children]
        signatures: Sequence[object] = [None] * len(candidates)
        if len(candidates) > MAX_DISPLAYED_RECORDS + 1 and len(nodes) > 1:
            with suppress(Exception):  # A lambda's body, for one, has no value by itself.
                flags = [flag_by_text(node.get_column()) for node in nodes[:_MAX_SIGNATURE_NODES]]
                local_rows = self._rows.create_local_subset(0, len(candidates))
                local_rows = copy_column_identity(self._rows.step.dataframe, local_rows)
                signatures = self._runner.run_query(local_rows.select(*flags).collect)
        groups = defaultdict[object, list[Candidate]](list)
        for candidate in candidates:
            groups[signatures[candidate.local_index]].append(candidate)
        return list(groups.values())

    def _run_row(self, local_index: int) -> SparkFailure | None:
        return self._run_range(local_index, local_index + 1)

    def _run_range(self, start: int, stop: int) -> SparkFailure | None:
        if (start, stop) not in self._failures:
            failures = (self._run_target(*pair, start, stop) for pair in self._queries)
            self._failures[start, stop] = next(filter(None, failures), None)
        return self._failures[start, stop]

    def _run_target(
        self, query: Query, target: Target, start: int, stop: int
    ) -> SparkFailure | None:
        creators = [self._rows.create_local_subset, self._rows.create_traced_subset]
        for create_subset in creators[_reads_file_name(query) :]:
            if (subset := create_subset(start, stop)) is None:
                continue
            if self._suspect.step.kind is QueryStepKind.SORT:  # Spark does not sort a single row.
                subset = subset.union(subset).coalesce(1)
            rebuilt: list[DataFrame] = []

            def rebuild_target() -> DataFrame:
                rebuilt.append(replace_steps(query, {self._suspect.input_step: subset}))  # noqa: B023
                return rebuilt[0]  # noqa: B023

            if is_resolvable(rebuild_target):
                return self._runner.find_failure(lambda: target.compute(rebuilt[0]))  # noqa: B023
        return None


def _reads_file_name(query: Query) -> bool:
    """Collected rows have no file, so these functions would silently give other values."""
    return any(
        node.kind is ExpressionKind.FUNCTION and node.name in _FILE_FUNCTIONS
        for step in query.steps
        for root in expressions.list_expressions(step)
        for node in expressions.iter_nodes(root)
    )
