"""Turns an error of Spark's into failing rows, or into ignored rows and a query to run instead."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from fractions import Fraction

from pyspark.sql import SparkSession

from oop_engine.capture.operators import allocate_step_id
from oop_engine.capture.task_messages import FAILED, IGNORED
from oop_engine.driver.action import Action
from oop_engine.driver.driver_failures import report_failed_rows
from oop_engine.driver.ignore_hints import NOT_IGNORED_PREFIX
from oop_engine.introspection import get_call_site
from oop_engine.lineage import Step
from oop_engine.replay.call_site_frame import find_call_site_frame
from pytest_oop.spark.dataframe.cache_invalidation import list_cached_steps
from pytest_oop.spark.dataframe.secret_columns import has_secret_column
from pytest_oop.spark.query import expressions
from pytest_oop.spark.query.model import Query, format_step_name
from pytest_oop.spark.query.steps import QueryStep, QueryStepKind
from pytest_oop.spark.search.collector import TableWrite
from pytest_oop.spark.search.confirmation import Target
from pytest_oop.spark.search.findings import StepFinding, report_finding
from pytest_oop.spark.search.guards import CannotIgnore, guard_findings
from pytest_oop.spark.search.query_runner import (
    QueryRunner,
    SearchTimeout,
    apply_flag_settings,
    open_query_runner,
)
from pytest_oop.spark.search.row_search import RowSearch
from pytest_oop.spark.search.spark_errors import SparkFailure
from pytest_oop.spark.session.session_state import is_sail


class ErrorExplainer:
    """Explains the `error` of `action`, which computed `outputs` in `session`."""

    def __init__(
        self,
        action: Action,
        session: SparkSession,
        outputs: Sequence[QueryStep],
        error: BaseException,
    ) -> None:
        self._action = action
        self._outputs = outputs
        self._failure = SparkFailure.from_error(error)
        self._session = session
        self._search: RowSearch | None = None
        self._outcome_text = "it could not run"

    def search_rows(self, is_count_only: bool, write: TableWrite | None) -> list[StepFinding]:
        """`is_count_only` is for an action that lets Spark prune every column."""
        if not self._failure.may_be_caused_by_row(is_sail(self._session)):
            return []
        action, timeout = self._action, self._action.settings.search_timeout_seconds
        runner_context = open_query_runner(self._session, action.policy, self._failure, timeout)
        try:
            # An error of the search never replaces the job's.
            with suppress(Exception), runner_context as runner:
                if write and (findings := self._search_write(runner, write)):
                    return findings
                compute = (lambda df: df.count()) if is_count_only else runner.compute_all_columns
                targets = [Target(step, compute) for step in self._outputs]
                # A cache holds every column, whichever the query goes on to use.
                cached_steps = list_cached_steps(self._session) & {*Query(*self._outputs).steps}
                targets += [Target(step, runner.compute_all_columns) for step in cached_steps]
                self._search = RowSearch(runner, targets, self._failure, action.policy)
                self._search.search_rows()
                self._outcome_text = f"no row failed alone (queries run: {runner.query_count})"
        except SearchTimeout:
            self._outcome_text = f"it stopped after {timeout:g} s; raise --oop-search-timeout"
        return [each for each in self._search.findings if each.rows] if self._search else []

    def _search_write(self, runner: QueryRunner, write: TableWrite) -> list[StepFinding]:
        from pytest_oop.spark.search import write_errors  # It imports sqlglot, which is slow.

        with suppress(Exception):  # The table may not exist, or the query itself may fail.
            if write.method == "sql":
                return write_errors.search_statement(
                    runner, self._outputs, write.argument, self._failure
                )
            return write_errors.search_insert(
                runner, self._outputs[0], write.method, write.argument, self._failure
            )
        return []

    def ignore_rows(self, findings: Sequence[StepFinding]) -> QueryStep | None:
        """Report `findings` as ignored, and return the output to compute instead.

        If the policy does not cover them, add the reason to their hints, and return None.
        """
        # A later step is searched again if the rewritten query fails.
        findings = [finding for finding in findings if finding.step is findings[0].step]
        policy, rows = self._action.policy, [row for each in findings for row in each.rows]
        try:
            if not all(policy.can_ignore(type(row.failure.error)) for row in rows):
                raise CannotIgnore("its errors argument does not include this error")
            if not all(finding.is_complete for finding in findings):
                raise CannotIgnore("the search did not find all of the failing rows")
            (output,) = self._outputs
            guarded_output = guard_findings(output, findings, policy.should_drop_rows)
        except Exception as error:
            reason = error if isinstance(error, CannotIgnore) else "the query cannot be rebuilt"
            findings[0].hints.append(f"{NOT_IGNORED_PREFIX}{reason}")
            return None
        for finding in findings:
            report_finding(self._action, finding, self._failure, IGNORED)
        row_count = sum(finding.row_count for finding in findings)
        fraction = Fraction(row_count, findings[0].input_count or row_count)
        self._action.has_unread_input = False
        self._action.tracker.set_minimum_loss_fraction(self._action.lineage.id, fraction)
        if policy.find_exceeded_limit(row_count, fraction):
            self._action.enforce_policy(self._failure.error)
        return guarded_output

    def override_settings(self) -> AbstractContextManager[None]:
        return apply_flag_settings(self._session, self._failure)

    def report_failure(self, findings: Sequence[StepFinding]) -> None:
        action, failure = self._action, self._failure
        action.has_unread_input = not all(finding.is_complete for finding in findings)
        action.spark_message = failure.message
        for finding in findings:
            if not finding.is_complete and self._search is not None:
                finding.hints.append("the search stopped before it had tried every row")
            report_finding(action, finding, failure, FAILED)
        if not findings and failure.is_data_error:
            is_secret = has_secret_column(Query(*self._outputs))
            action.tracker.secrets.update(failure.list_message_values() if is_secret else ())
            action.lineage = Step(allocate_step_id(), "the query")
            report_failed_rows(
                action,
                action.lineage,
                get_call_site(),
                failure.error,
                (),
                schema=None,
                error_class=failure.error_class,
                message=failure.summary,
                frame=None if is_secret else find_call_site_frame(get_call_site()),
                hints=self._describe_search(),
            )

    def _describe_search(self) -> list[str]:
        hints = [f"the search found no row: {self._outcome_text}"]
        for step in self._search.skipped_steps[:1] if self._search else ():
            hints.append(
                f"{format_step_name(step)} was not searched, because that would run a Python "
                "function again"
            )
        for step in Query(*self._outputs).steps:
            if step.kind is QueryStepKind.OPAQUE and not step.calls:
                hints.append(f"{format_step_name(step)} was not searched: {step.opaque_reason}")
            elif any(map(expressions.has_subquery, expressions.list_expressions(step))):
                hints.append(
                    f"{format_step_name(step)} has a subquery, which is searched only if it is "
                    "uncorrelated and in the text of sql()"
                )
        return hints[:4]
