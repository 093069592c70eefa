"""Saves the failures of a test or script as artifacts, and builds their report entries."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from oop_engine.driver.explanation import Explanation
from oop_engine.driver.failures import FailureSet, JobFailed, find_job_failures
from oop_engine.driver.manifest import build_manifest
from oop_engine.driver.policy_scope import IgnoredRecordScope
from oop_engine.lineage import shorten_path
from oop_engine.redaction.redactor import Redactor, create_redactor
from oop_engine.text_format import escape_text
from pytest_oop.artifacts.artifact_store import ArtifactStore
from pytest_oop.reports.entry import ReportEntry


class SavedFailure(NamedTuple):
    """A report entry with its redactor. `error` is `None` unless a job failed."""

    entry: ReportEntry
    error: JobFailed | None
    redactor: Redactor
    path: Path | None
    warning: str | None

    @property
    def note(self) -> str:
        return self.warning or f"debug it:  {self.entry.command}"


def save_failures(
    error: BaseException | None,
    ignored_scope: IgnoredRecordScope | None,
    store: ArtifactStore | None,
    owner: str,
    has_duplicate_stem: bool = False,
    root: str | None = None,
    explanation: Explanation | None = None,
) -> Iterator[SavedFailure]:
    """Save each failed job in `error`, `explanation` and the records of `ignored_scope` to `store`.

    The message of each `JobFailed` is replaced by its report, which ends with the debug command.
    """
    failure_sets: list[tuple[FailureSet, JobFailed | None]] = [
        (job_error.failures.get_failure_set(), job_error) for job_error in find_job_failures(error)
    ]
    if explanation is not None:
        failure_sets.append((FailureSet(explanation=explanation), None))
    if ignored_scope is not None and ignored_scope.tracker:
        failure_sets.append((ignored_scope.get_failure_set(), None))
    for failure_set, job_error in failure_sets:
        redactor = create_redactor(failure_set.redaction_config)
        manifest = build_manifest(failure_set, redactor)
        manifest = manifest._replace(
            test=redactor.masker.mask_text(owner), root_directory=root or manifest.root_directory
        )
        is_failed = bool(job_error or failure_set.explanation)
        path = warning = None
        if store is not None:
            try:
                path = store.save_artifact(
                    manifest, owner, "" if is_failed else "-ignored", has_duplicate_stem
                )
            except OSError as os_error:
                reason = os_error.strerror or os_error
                warning = escape_text(f"no artifact was saved in {store.directory}: {reason}")
        entry = ReportEntry(manifest, shorten_path(str(path), root) if path else None, is_failed)
        if job_error is not None:
            job_error.args = (entry.report + (f"\n\n{warning}" if warning else ""),)
        yield SavedFailure(entry, job_error, redactor, path, warning)
