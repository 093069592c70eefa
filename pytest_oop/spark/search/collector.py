"""Starts a search when rows fail in an action. It imports the search only then."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from operator import methodcaller
from typing import TYPE_CHECKING, NamedTuple

from oop_engine.capture.task_messages import FailureBatch
from oop_engine.driver.action import Action
from oop_engine.driver.failures import JobFailed
from oop_engine.driver.ignore_hints import NOT_IGNORED_PREFIX
from oop_engine.errors import Unsupported
from oop_engine.executor.rpc_messages import UdfKey
from pytest_oop.spark.dataframe.udf_collector import UdfCollector
from pytest_oop.spark.query.steps import QueryStep
from pytest_oop.spark.session.collector import Collector, TaskState

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

    from pytest_oop.spark.search.udf_search import UdfSearch


class RerunRequest(BaseException):
    """Rows were ignored, and the action must run again on `output`, which does not fail on them."""

    def __init__(self, output: QueryStep, settings: AbstractContextManager[None]) -> None:
        self.output = output
        self.settings = settings
        """Applies the settings that `output` needs."""


class TableWrite(NamedTuple):
    session: SparkSession
    method: str
    """`insertInto`, `saveAsTable` or `sql`."""
    argument: str
    """The name of the table, or the SQL text."""


class SearchTarget(NamedTuple):
    get_outputs: Callable[[], Sequence[QueryStep]]
    """Returns the steps that the action computes."""
    is_count_only: bool = False
    can_rerun: bool = False
    """Whether the action's caller handles `RerunRequest`."""
    write: TableWrite | None = None


class SearchCollector(Collector):
    """Searches for the rows on which Spark itself raised."""

    def __init__(self, action: Action, target: SearchTarget) -> None:
        super().__init__(action)
        self._get_outputs, self._is_count_only, self._can_rerun, self._write = target

    def explain_failure(self, error: BaseException) -> None:
        action = self.action
        if action.has_failed or action.is_policy_violated:
            return
        outputs = self._get_outputs()
        if outputs:
            session = outputs[0].handle.session
        elif self._write:
            session = self._write.session
        else:
            return
        if not action.settings.search_timeout_seconds:
            if action.policy.errors:
                error.add_note("ignore did not apply: --oop-search-timeout=0 disables the search")
            return
        from pytest_oop.spark.search.explainer import ErrorExplainer

        explainer = ErrorExplainer(action, session, outputs, error)
        findings = explainer.search_rows(self._is_count_only, self._write)
        if findings and action.policy.errors:
            if not self._can_rerun:
                findings[0].hints.append(f"{NOT_IGNORED_PREFIX}this action cannot run again")
            elif guarded_output := explainer.ignore_rows(findings):
                action.handle_backend_error()
                raise RerunRequest(guarded_output, explainer.override_settings())
        with suppress(Exception):  # Spark's own error is then raised.
            explainer.report_failure(findings)


class UdfSearchCollector(Collector):
    """Searches for the rows on which the UDFs of `udfs` raised."""

    def __init__(self, action: Action, udfs: UdfCollector, target: SearchTarget) -> None:
        super().__init__(action)
        self._udfs = udfs
        self._target = target

    def open(self) -> None:
        self._search: UdfSearch | None = None

    def _start_search(self) -> UdfSearch:
        from pytest_oop.spark.search.udf_search import UdfSearch

        if self._search is None:
            self._search = UdfSearch(self.action, self._udfs, self._target.is_count_only)
        return self._search

    def _try_search[T](self, run_search: Callable[[UdfSearch], T]) -> T | None:
        """Return None if the search is disabled, times out or raises."""
        if not self.action.settings.search_timeout_seconds:
            return None
        from pytest_oop.spark.search.query_runner import SearchTimeout

        with suppress(Exception, SearchTimeout):
            return run_search(self._start_search())
        return None

    def close(self, has_failed: bool) -> None:
        for key, counter in self._udfs.counters.items():
            if any(map(self._is_new_in_scope, counter.ignored_batches)):
                self._try_search(methodcaller("name_ignored_rows", key))

    def _is_new_in_scope(self, batch: FailureBatch) -> bool:
        if (policy_scope := self.action.policy_scope) is None:
            return True
        with policy_scope.lock:
            return bool(policy_scope.tracker.find_new_rows(batch))

    def find_all_failures(self, failed_tasks: Sequence[TaskState]) -> list[FailureBatch] | None:
        keys = dict.fromkeys(task.registration.operator_key for task in failed_tasks)
        action, is_one_query = self.action, len(keys) == 1 and len(self._target.get_outputs()) == 1
        # A paused job resumes by the positions of its own failures.
        is_strict = not (action.policy.errors or action.pause_handler)
        should_rerun = is_one_query and is_strict and action.config.should_search
        for key in keys:
            if not isinstance(key, UdfKey):
                continue
            tasks = [task for task in failed_tasks if task.registration.operator_key == key]
            if should_rerun and (
                batches := self._try_search(lambda search: search.find_all_failures(key, tasks))  # noqa: B023
            ):
                return batches
            self._try_search(methodcaller("name_failed_rows", key, tasks))
        return None

    def explain_failure(self, error: BaseException) -> None:
        if self.action.has_failed or not (keys := self._udfs.list_interrupted_keys()):
            return
        from pytest_oop.spark.search.guards import CannotIgnore
        from pytest_oop.spark.search.query_runner import SearchTimeout
        from pytest_oop.spark.search.udf_guards import UdfRowDropper

        try:
            if not self._target.can_rerun:
                raise CannotIgnore("this action cannot run again")
            (output,) = self._target.get_outputs()
            guarded_output = UdfRowDropper(self._start_search(), output, keys, error).drop_rows()
        except JobFailed:
            raise
        except CannotIgnore as refusal:
            reason = str(refusal)
        except SearchTimeout:
            timeout = self.action.settings.search_timeout_seconds
            reason = f"the search for its rows exceeded --oop-search-timeout={timeout:g}"
        except Exception as search_error:
            reason = f"the search for its rows raised {type(search_error).__name__}"
        else:
            raise RerunRequest(guarded_output, nullcontext())
        raise Unsupported(
            f"drop_rows=True cannot drop the rows on which {keys[0].name} failed, because "
            f"{reason}. Without drop_rows, each failed call gives null"
        ) from None
