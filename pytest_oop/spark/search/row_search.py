"""Finds the step of a failed query that raised, and the rows on which it did."""

from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from functools import partial

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from oop_engine.capture.policy import Policy
from oop_engine.driver.failure_message import MAX_DISPLAYED_RECORDS
from oop_engine.driver.manifest import MAX_RECORDS_PER_GROUP
from oop_engine.lineage import Origin, shorten_path
from pytest_oop.spark.dataframe.internal_query import can_run_again
from pytest_oop.spark.query import expressions
from pytest_oop.spark.query.model import Query, format_step_name
from pytest_oop.spark.query.steps import QueryStep, QueryStepKind, apply_step
from pytest_oop.spark.search import failure_flags
from pytest_oop.spark.search.candidates import Candidate, CandidateRows
from pytest_oop.spark.search.confirmation import ConfirmedRow, RowConfirmer, Target
from pytest_oop.spark.search.files.reader_errors import iter_reader_searches
from pytest_oop.spark.search.files.reader_hints import find_reader_hints
from pytest_oop.spark.search.findings import StepFinding
from pytest_oop.spark.search.guards import CannotIgnore, guard_findings
from pytest_oop.spark.search.query_runner import QueryRunner
from pytest_oop.spark.search.spark_errors import SparkFailure
from pytest_oop.spark.search.suspects import Suspect, iter_suspects

_UPPER_BOUND_HINT = "the count is an upper bound: the query filters some of these rows out first"
_MAX_BISECTED_KEYS = 20
"""Each costs about a dozen queries. Under `ignore`, which needs them all, the timeout applies."""


class RowSearch:
    """Searches the steps that `targets` computed for the cause of `failure`.

    `findings` grows as rows are confirmed, so it is valid after a timeout too.
    """

    def __init__(
        self, runner: QueryRunner, targets: Sequence[Target], failure: SparkFailure, policy: Policy
    ) -> None:
        self.findings: list[StepFinding] = []
        self.skipped_steps: list[QueryStep] = []
        """The steps that were not searched, because that would run a Python function again."""
        self._runner = runner
        self._targets = targets
        self._failure = failure
        self._policy = policy
        self._should_confirm_in_step = False

    def search_rows(self) -> None:
        if not self._search_readers():
            self._search_query()
        if not self.findings:
            self._search_subqueries()
        for finding in self.findings:
            origins = (row.candidate.origin for row in finding.rows)
            finding.hints += find_reader_hints(self._runner, finding.step, origins)

    def _search_readers(self) -> bool:
        """Return whether a file reader raised the error."""
        targets = [target for target in self._targets if can_run_again(Query(target.step))]
        for search in iter_reader_searches(self._runner, targets, self._failure, self._policy):
            self.findings.append(search.finding)
            with suppress(Exception):  # A file may be gone, or out of the driver's reach.
                search.search_records()
            if self._has_found_cause():
                return True
        return False

    def _search_query(self) -> None:
        self._can_catch = failure_flags.can_catch_errors(self._runner)
        self._search_steps()
        # Sail evaluates a condition on a whole batch or not at all, so a row that passes the query
        # alone may fail it beside others. Its message must then be the same as the action's.
        if not (self.findings or self._can_catch):
            self._should_confirm_in_step = True
            self._search_steps()

    def _search_subqueries(self) -> None:
        steps = Query(*(target.step for target in self._targets)).steps
        subqueries = [subquery for step in steps for subquery in step.split_subqueries()]
        self._targets = [Target(step, self._runner.compute_all_columns) for step in subqueries]
        self._should_confirm_in_step = False
        if subqueries and not self._search_readers():
            self._search_query()
        for finding in self.findings:
            finding.ignore_refusal = "the rows fail in a subquery. Rewrite it as a join"

    def _search_steps(self) -> None:
        query = Query(*(target.step for target in self._targets))
        call_site = self._failure.find_call_site()
        for suspects in iter_suspects(query, self._can_catch, call_site):
            if self._can_run_step(suspects[0].step):
                with suppress(Exception):  # An earlier step fails, and its turn may be later.
                    self._search_expressions(suspects)
            findings = [finding for finding in self.findings if finding.rows]
            if self._has_found_cause():
                return
            if findings and not self._should_confirm_in_step:
                with suppress(CannotIgnore):
                    self._search_past_findings(findings)
                    return
        for step in query.steps:
            if step.kind is QueryStepKind.AGGREGATE and self._can_run_step(step):
                with suppress(Exception):
                    self._search_groups(step)
            if self._has_found_cause():
                return

    def _search_past_findings(self, findings: Sequence[StepFinding]) -> None:
        """Search without the rows of `findings`, whose error class is not the action's.

        They would fail every query on a later step.
        """
        if self._policy.errors and self._failure.is_data_error:
            self.findings += findings  # The action runs again without them, and is searched again.
            return
        self._targets = [
            target._replace(step=guard_findings(target.step, findings, should_drop_rows=True))
            if findings[0].step in Query(target.step).steps
            else target
            for target in self._targets
        ]
        self._search_steps()
        if self.findings:
            self.findings[:0] = findings

    def _can_run_step(self, step: QueryStep) -> bool:
        if not (is_allowed := can_run_again(Query(step))):
            self.skipped_steps.append(step)
        return is_allowed

    def _has_found_cause(self) -> bool:
        """Discard the findings unless one has the error class that the action raised."""
        failures = [row.failure for finding in self.findings for row in finding.rows]
        if self._should_confirm_in_step:
            failures = [each for each in failures if each.message == self._failure.message]
        self.findings[:] = [finding for finding in self.findings if finding.rows]
        if all(failure.error_class != self._failure.error_class for failure in failures):
            self.findings.clear()
        return bool(self.findings)

    def _search_expressions(self, suspects: Sequence[Suspect]) -> None:
        """Search `suspects`, which share their step and input. A row counts for the first only."""
        rows = suspects[0].input_step.dataframe
        flags, are_flags_complete = zip(*map(self._create_flag, suspects), strict=True)
        if not (self._can_catch or any(flag is not None for flag in flags)):
            return
        flags = tuple(F.lit(False) if flag is None else flag for flag in flags)
        input_count, *flagged_counts = self._count_rows(rows, flags)
        is_unclaimed = None
        for suspect, flag, flagged_count, is_complete in zip(
            suspects, flags, flagged_counts, are_flags_complete, strict=True
        ):
            own_flag = flag if is_unclaimed is None else flag & is_unclaimed
            if flagged_count and is_unclaimed is not None:
                _, flagged_count = self._count_rows(rows, [own_flag])
            if not flagged_count:
                continue
            finding = StepFinding(
                suspect.step, rows.schema, suspect.list_read_columns(), input_count
            )
            finding.suspect, finding.flag = suspect, flag
            self.findings.append(finding)
            self._confirm_rows(finding, suspect, own_flag, flagged_count)
            finding.is_complete &= is_complete
            if finding.rows:
                is_unclaimed = ~flag if is_unclaimed is None else is_unclaimed & ~flag

    def _create_flag(self, suspect: Suspect) -> tuple[Column | None, bool]:
        """Return the flag, or None if no row fails, and whether it selects all rows that do."""
        is_transformer = suspect.step.kind is QueryStepKind.OPAQUE
        if self._can_catch and not is_transformer:
            return suspect.create_probe_column(), True

        def evaluate(rows: DataFrame) -> None:
            if is_transformer:
                self._runner.compute_all_columns(apply_step(suspect.step, [rows]))
            else:
                text = F.to_json(F.struct(suspect.expression.get_column().alias("value")))
                rows.select(text.alias("text")).agg(F.max("text")).collect()

        keys = suspect.list_read_values()
        max_count = MAX_RECORDS_PER_GROUP if self._policy.errors else _MAX_BISECTED_KEYS
        rows = suspect.input_step.dataframe
        if is_transformer:  # Bisection would blame it for the errors of an earlier step too.
            self._runner.run_query(partial(self._runner.compute_all_columns, rows))
            max_count = max_count if self._policy.errors else MAX_DISPLAYED_RECORDS
        elif not suspect.needs_other_rows:
            names, value = suspect.list_read_columns(), suspect.expression.get_column()
            rows = failure_flags.collect_distinct_values(self._runner, rows, names, value)
        found = failure_flags.bisect_keys(self._runner, rows, keys, evaluate, max_count)
        return found.create_flag() if found.failures_by_hash else None, found.is_complete

    def _count_rows(self, rows: DataFrame, flags: Sequence[Column]) -> list[int]:
        """Return the number of `rows`, then the number that each of `flags` selects."""
        names = [f"flag_{index}" for index in range(len(flags))]
        flagged_rows = rows.select(*flags).toDF(*names)
        counts = flagged_rows.agg(F.count("*"), *(F.count(F.when(F.col(n), 1)) for n in names))
        return list(self._runner.run_query(counts.collect)[0])

    def _confirm_rows(
        self, finding: StepFinding, suspect: Suspect, flag: Column, count: int
    ) -> None:
        policy, fraction = self._policy, Fraction(count, finding.input_count or count)
        needs_all_rows = policy.errors and not policy.find_exceeded_limit(count, fraction)
        max_count = count if needs_all_rows else min(count, MAX_RECORDS_PER_GROUP)
        rows = CandidateRows(
            self._runner, suspect.input_step, flag, finding.read_columns, max_count
        )
        finding.hints += rows.list_hints()
        if suspect.is_moved:
            finding.hints.append(_format_moved_hint(suspect))
        # Without the rest of the query, only the step itself can confirm a row.
        targets = [target for target in self._targets if can_run_again(Query(target.step))]
        targets = targets or [Target(suspect.step, self._runner.compute_all_columns)]
        if self._should_confirm_in_step or self._is_evaluated_eagerly(suspect.step):
            targets = [Target(suspect.step, self._runner.compute_all_columns)]
        confirmer = RowConfirmer(self._runner, targets, suspect, rows)
        if len(rows.candidates) > MAX_DISPLAYED_RECORDS + 1 and not confirmer.has_any_failure():
            return
        confirmed_rows, is_uniform = confirmer.confirm_samples()
        omitted_count = count - len(rows.candidates)
        if is_uniform or (policy.errors and len(confirmed_rows) == len(rows.candidates)):
            finding.rows, finding.omitted_count = confirmed_rows, omitted_count
            finding.hints += [_UPPER_BOUND_HINT] if confirmer.has_passing_sample else []
            finding.is_complete = True
        else:
            finding.rows.extend(confirmer.iter_failing_rows())
            finding.is_complete = not omitted_count
            # The flag would also drop the rows that were not confirmed, and so not counted.
            finding.flag = None if policy.should_drop_rows else finding.flag

    def _is_evaluated_eagerly(self, step: QueryStep) -> bool:
        """Return whether `step` fails whatever reads it.

        Spark projects a local relation while it plans, before it prunes or filters anything.
        """
        sources = [each for each in Query(step).steps if not each.parents]
        return (
            step.kind in (QueryStepKind.PROJECT, QueryStepKind.UPDATE_COLUMNS)
            and all(source.kind is QueryStepKind.LOCAL_SOURCE for source in sources)
            and self._runner.find_failure(step.dataframe.where(F.lit(False)).collect) is not None
        )

    def _search_groups(self, step: QueryStep) -> None:
        """Find the groups on which the aggregation `step` fails, as when a sum overflows."""
        rows = step.parents[0].dataframe
        key_nodes = expressions.list_expressions(step)[: expressions.count_grouping_keys(step)]
        keys = [node.get_column() for node in key_nodes]

        def evaluate(subset: DataFrame) -> None:
            self._runner.compute_all_columns(apply_step(step, [subset]))

        values = [
            value
            for root in expressions.list_expressions(step)
            for value in Suspect(step, step.parents[0], root, F.isnull).list_read_values()
        ]
        inputs = rows.select(*keys, *values)
        inputs = inputs.toDF(*(f"input_{index}" for index in range(len(keys) + len(values))))
        if self._runner.find_failure(partial(self._runner.compute_all_columns, inputs)):
            return  # An earlier step fails, and not a group.
        found = failure_flags.bisect_keys(self._runner, rows, keys, evaluate, _MAX_BISECTED_KEYS)
        key_rows = rows.where(found.create_flag()).select(found.key_hash, *keys).distinct()
        schema = rows.select(*keys).schema
        finding = StepFinding(step, schema, schema.names, None, is_complete=found.is_complete)
        finding.hints.append("no single row fails: each row above is the key of a group that does")
        for key_hash, *values in self._runner.run_query(key_rows.collect):
            origin = Origin.from_key(dict(zip(schema.names, values, strict=True)))
            candidate = Candidate(tuple(values), origin, (), len(finding.rows))
            finding.rows.append(ConfirmedRow(candidate, found.failures_by_hash[key_hash], True))
        self.findings += [finding] if keys else []


def _format_moved_hint(suspect: Suspect) -> str:
    steps = Query(suspect.step).steps
    guard = next(step for step in steps if suspect.input_step in step.parents)
    return (
        f"Spark moved this condition ahead of {format_step_name(guard)} at "
        f"{shorten_path(guard.location.file)}:{guard.location.line}, so it ran on rows that would "
        "have been removed. Guard it with when(), or use a try_ function"
    )
