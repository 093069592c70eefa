"""Defines `Harness`, the object behind the `oop` fixture."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from fractions import Fraction
from functools import cache
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, cast

from oop_engine import scope
from oop_engine.capture.operators import OperatorKind
from oop_engine.capture.policy import ErrorTypes, Policy, validate_error_types
from oop_engine.driver.failures import Failures, JobFailed, find_job_failures
from oop_engine.driver.policy_scope import IgnoredRecordScope, PolicyScope
from oop_engine.exception_state import add_note, transparent_contextmanager
from oop_engine.host import SavedArtifact, TerminalHost
from oop_engine.lineage import shorten_path
from pytest_oop.backends.global_capture import enable_global_capture
from pytest_oop.options import Options, OptionsScope, RawValue

if TYPE_CHECKING:
    from oop_engine.api.rdd import RDD
    from pytest_oop.artifacts.artifact_store import ArtifactStore
    from pytest_oop.checks.trace.tracer import Trace
    from pytest_oop.debugger.paused_job import LiveDebugScope
    from pytest_oop.exception_capture import ExceptionCapture
    from pytest_oop.forecast.profile import Profile
    from pytest_oop.watchpoint import WatchedRecords


type UserFunction = Callable[[Any], object]
"""A function of a record, an RDD or a result, whose type only the user knows."""


class Harness:
    """Expects, ignores and debugs failing records, in any job that runs while it is open.

    Under pytest it is the `oop` fixture. Elsewhere, use `with Harness() as oop:`. A job failure
    that propagates out of the `with` block is saved as an artifact, and so are the ignored records.
    The keyword arguments are the pytest options, without the `--oop-` prefix.
    """

    __module__ = "pytest_oop"

    def __init__(
        self,
        *,
        dir: str | os.PathLike[str] | None = None,
        debug: bool = False,
        live: bool = False,
        no_jvm: bool = False,
        workers: int | None = None,
        ignore: str | None = None,
        first_failure: bool | None = None,
        search_timeout: float | None = None,
        reorder: int | None = None,
        inspect: bool | int | None = None,
        window: int | None = None,
        records: str | None = None,
        redact: tuple[str, ...] | list[str] = (),
        name: str | None = None,
    ) -> None:
        raw_options: dict[str, RawValue] = {
            "dir": dir,
            "debug": debug,
            "live": live,
            "no_jvm": no_jvm,
            "workers": workers,
            "ignore": ignore,
            "first_failure": first_failure,
            "search_timeout": search_timeout,
            "reorder": reorder,
            "inspect": inspect,
            "window": window,
            "records": records,
            "redact": redact,
        }
        self._options = Options.parse(raw_options, prefix="")
        self._should_always_save = dir is not None
        self._name = name or shorten_path(os.path.abspath(sys.argv[0] or "job"))
        self._root_directory = Path()
        self._ignored_scope = IgnoredRecordScope()
        self._exit_stack = ExitStack()
        self._live_scope: LiveDebugScope | None = None
        self.artifacts: list[Path] = []
        """The paths of the artifacts that this harness has saved."""

    @classmethod
    def from_options(cls, options: Options) -> Self:
        harness = cls()
        harness._options = options
        return harness

    def __enter__(self) -> Self:
        self._root_directory = Path.cwd()  # A script may change the working directory.
        if self._ignored_scope.has_run_job:
            self._ignored_scope = IgnoredRecordScope()
        if self._options.inspect is not None:
            from pytest_oop import inspector

            self._exit_stack.enter_context(inspector.open_inspector(self._options.inspect))
        scopes: list[scope.Scope] = [
            scope.HostScope(self._create_host()),
            OptionsScope(self._options),
            self._ignored_scope,
        ]
        self._exit_stack.enter_context(enable_global_capture(self._options))
        if self._options.ignore:
            scopes.append(PolicyScope(Policy.parse_limit(self._options.ignore)))
        if self._options.debug:
            from pytest_oop.debugger import paused_job, post_mortem

            self._live_scope = paused_job.LiveDebugScope() if self._options.live else None
            scopes += filter(None, [post_mortem.BreakpointScope(), self._live_scope])
        for harness_scope in scopes:
            self._exit_stack.enter_context(harness_scope)
        return self

    def __exit__(
        self, error_type: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._exit_stack:
            # Leave saving to an enclosing test or harness, where the failure may be expected.
            is_outermost = (
                not scope.get_settings().is_pytest_run
                and scope.list_scopes(IgnoredRecordScope)[0] is self._ignored_scope
            )
            if self._should_always_save or is_outermost:
                self._save_artifacts(error)
            for job_error in find_job_failures(error)[:1] if self._options.debug else ():
                from pytest_oop.debugger import post_mortem

                if not job_error.is_debugged:
                    post_mortem.start_post_mortem(
                        job_error.failures, job_error.__traceback__, str(job_error)
                    )

    def _save_artifacts(self, error: BaseException | None) -> None:
        from pytest_oop.reports.entry_builder import save_failures
        from pytest_oop.reports.terminal import format_ignored_line

        html_path, json_path = (
            name and str(self._root_directory / name)
            for name in (self._options.html, self._options.json)
        )
        saved_failures = []
        # A run without any job must not clear the previous run's artifacts.
        if self._ignored_scope.has_run_job or find_job_failures(error):
            root = self._root_directory
            store = _get_artifact_store(root / self._options.dir)
            store.clear_artifacts(self._name)
            saved_failures = list(
                save_failures(error, self._ignored_scope, store, self._name, root=str(root))
            )
        for saved_failure in saved_failures:
            self.artifacts += [saved_failure.path] if saved_failure.path else []
            if saved_failure.warning:
                print(f"pytest-oop: {saved_failure.warning}", file=sys.stderr)
            if saved_failure.error is None:
                print(f"pytest-oop: {format_ignored_line(saved_failure.entry)}", file=sys.stderr)
        if saved_failures or html_path or json_path:
            from pytest_oop.reports.writer import write_reports

            write_reports([saved.entry for saved in saved_failures], html_path, json_path)

    @property
    def inspector_url(self) -> str | None:
        """The URL of the live inspector, including its token, or `None` if none is open."""
        from pytest_oop.inspector import Inspector

        inspector = scope.get_innermost_scope(Inspector)
        return inspector.url if inspector else None

    @property
    def resumed(self) -> bool:
        """Whether a paused job was resumed, so that part of its result came from the old code."""
        return self._live_scope is not None and self._live_scope.resume_count > 0

    @property
    def ignored(self) -> Failures:
        """The records that were ignored or skipped while this harness was open."""
        return self._ignored_scope.failures

    @transparent_contextmanager
    def raises(
        self, expected: ErrorTypes = Exception, match: str | re.Pattern[str] | None = None
    ) -> Iterator[Failures]:
        """Expect a job to fail with `expected`, and with a message that contains `match`.

        `match` is a regular expression. One matching group among the job's failures is enough. No
        record is ignored inside the `with` block.
        """
        __tracebackhide__ = True
        expected_types = validate_error_types(expected, "the expected error")
        pattern = re.compile(match or "")
        expected_names = " or ".join(error_type.__name__ for error_type in expected_types)
        failures = Failures()
        raises_scope = ExpectedFailureScope(Policy()).open()
        try:
            yield failures
        except JobFailed as error:
            if not _matches_expected_error(error, expected_types, pattern):
                suffix = f" matching {pattern.pattern!r}" if match else ""
                error.add_note(f"oop.raises expected {expected_names}{suffix}")
                raise
            failures.get_failure_set = error.failures.get_failure_set
        else:
            raise AssertionError(f"no job failed with {expected_names}")
        finally:
            raises_scope.close()

    def ignore(
        self,
        max_fraction: float | Fraction | None = None,
        max_count: int | None = None,
        errors: ErrorTypes = Exception,
        drop_rows: bool = False,
    ) -> _IgnoreContextManager:
        """Let jobs drop the records on which a function raises `errors`.

        An action returns its result, or commits its write, only if the dropped records are within
        `max_fraction` and `max_count`. A DataFrame's row stays, with a null, unless `drop_rows`.
        """
        policy = Policy.create_relaxed(max_fraction, max_count, errors, drop_rows)
        return _IgnoreContextManager(PolicyScope(policy))

    def profile(self, size: float | None = None) -> Profile:
        """Measure the jobs of a `with` block, to forecast them on more data or other pools.

        `size` is the input size, in any unit. It defaults to the number of records read.
        """
        from pytest_oop.forecast.profile import Profile

        return Profile(size)

    def trace(
        self,
        rdd: object,
        when: UserFunction | None = None,
        *,
        source: UserFunction | None = None,
    ) -> Trace:
        """Return the source records of the records of `rdd` for which `when` is true.

        With `source` instead of `when`, trace forward: return the records of `rdd` that derive from
        the source records for which `source` is true.
        """
        from pytest_oop.checks.trace.tracer import trace_records

        return trace_records(cast("RDD[object]", rdd), when, source)

    def minimize(
        self,
        pipeline: UserFunction,
        records: object,
        fails: UserFunction | None = None,
    ) -> Any:
        """Return a minimal subset of `records` for which `fails(pipeline(rdd))` is still true.

        Without `fails`, the subset raises the same error as all of `records`. If `records` is a
        DataFrame, `pipeline` receives DataFrames and the result is a DataFrame.
        """
        from pytest_oop.checks.minimize.minimizer import minimize_input

        return minimize_input(pipeline, records, fails)

    def debug(self, failures: Failures) -> None:
        """Open the debugger on `failures`, which were expected or ignored."""
        from pytest_oop.debugger import post_mortem

        post_mortem.start_post_mortem(failures, post_mortem.build_caller_traceback())

    def capture(self) -> ExceptionCapture:
        """Return a context manager and decorator that saves a propagating error as an artifact."""
        from pytest_oop.exception_capture import ExceptionCapture

        return ExceptionCapture(self._save_captured_failure)

    def _save_captured_failure(self, error: BaseException, job_error: JobFailed) -> None:
        own_host = self._create_host()
        with scope.HostScope(own_host), OptionsScope(self._options):
            host = own_host if self._should_always_save else scope.get_settings().host
            for artifact in host.save_failure(job_error):
                self.artifacts += [artifact.path] if artifact.path else []
                add_note(error, artifact.note)

    def _create_host(self) -> _HarnessHost:
        return _HarnessHost(self._root_directory.absolute() / self._options.dir, self._name)

    def watch(
        self, rdd: object, when: UserFunction | None = None, limit: int = 100
    ) -> WatchedRecords:
        """Count the records of `rdd` for which `when` is true, as later jobs compute them.

        The first `limit` matching records are retained.
        """
        from pytest_oop.watchpoint import WatchedRecords

        return self._exit_stack.enter_context(
            WatchedRecords(OperatorKind.WATCHPOINT, "watch", rdd, when, limit)
        )

    def break_when(self, rdd: object, when: UserFunction) -> WatchedRecords:
        """Act as if `breakpoint()` were called on each record of `rdd` for which `when` is true."""
        from pytest_oop.watchpoint import WatchedRecords

        return self._exit_stack.enter_context(
            WatchedRecords(OperatorKind.BREAKPOINT, "break_when", rdd, when, 1000)
        )


class _HarnessHost(TerminalHost):
    """A script that saves the failures of `owner` in `directory`."""

    def __init__(self, directory: Path, owner: str) -> None:
        super().__init__()
        self._directory = directory
        self._owner = owner

    def save_failure(self, job_error: JobFailed) -> Sequence[SavedArtifact]:
        from pytest_oop.reports.entry_builder import save_failures

        # The `::capture` suffix makes a separate owner, whose artifacts no rerun clears.
        store, owner = _get_artifact_store(self._directory), f"{self._owner}::capture"
        return list(save_failures(job_error, None, store, owner))


@cache
def _get_artifact_store(directory: Path) -> ArtifactStore:
    """Return the process's store for `directory`, so that all of a script's blocks are one run."""
    from pytest_oop.artifacts.artifact_store import ArtifactStore

    return ArtifactStore(directory)


class ExpectedFailureScope(PolicyScope):
    """The scope of a `with oop.raises(...)` block."""

    is_failure_expected = True


class _IgnoreContextManager:
    """Opens `policy_scope` for a `with oop.ignore(...)` block, and returns its `Failures`."""

    def __init__(self, policy_scope: PolicyScope) -> None:
        self._policy_scope = policy_scope

    def __enter__(self) -> Failures:
        return Failures(self._policy_scope.open().get_failure_set)

    def __exit__(self, *exc_info: object) -> None:
        self._policy_scope.close()


def _matches_expected_error(
    error: JobFailed, expected_types: tuple[type[BaseException], ...], pattern: re.Pattern[str]
) -> bool:
    if any(
        issubclass(error_type, JobFailed) and isinstance(error, error_type)
        for error_type in expected_types
    ):
        return bool(pattern.search(str(error)))
    # A row's message omits Spark's advice and SQLSTATE, which a suite may match.
    if (
        error.failures.groups
        and error.failures.groups[0].is_raised_by_spark
        and isinstance(error.spark_error, expected_types)
        and pattern.search(str(error.spark_error))
    ):
        return True
    return any(
        isinstance(group.error, expected_types)
        and (
            any(map(pattern.search, group.snapshots[0].errors[0].notes))
            or any(
                pattern.search(failed_record.message)
                for failed_record in group.iter_failed_records()
            )
        )
        for group in error.failures.groups
    )
