"""Groups equal failures across tests, so that a report lists each cause once."""

from collections.abc import Iterable
from typing import NamedTuple

from oop_engine.driver.failure_message import format_error, format_frame_location, get_record_noun
from oop_engine.driver.manifest import SavedGroup
from oop_engine.text_format import format_count, truncate_text
from pytest_oop.reports.entry import ReportEntry

MAX_LISTED_TESTS = 3


class FailureOccurrence(NamedTuple):
    entry: ReportEntry
    group: SavedGroup


class FailureCause(NamedTuple):
    """The groups that raised one type of error on one line, all failed or all ignored."""

    is_failed: bool
    location: str
    occurrences: list[FailureOccurrence]

    @property
    def first_occurrence(self) -> FailureOccurrence:
        return self.occurrences[0]

    @property
    def error_summary(self) -> str:
        error = self.first_occurrence.group.error
        return truncate_text(format_error(error).partition("\n")[0], 100)

    @property
    def record_count(self) -> int:
        return sum(occurrence.group.count for occurrence in self.occurrences)

    @property
    def test_names(self) -> list[str]:
        return list(dict.fromkeys(entry.manifest.test for entry, _ in self.occurrences))

    @property
    def count_summary(self) -> str:
        """The record count and the tests, such as `5 records in test_a, test_b`."""
        test_names = self.test_names
        is_lower_bound = any(entry.manifest.is_lower_bound for entry, _ in self.occurrences)
        prefix = "at least " if is_lower_bound else ""
        omitted_count = len(test_names) - MAX_LISTED_TESTS
        suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
        listed_names = ", ".join(map(truncate_text, test_names[:MAX_LISTED_TESTS]))
        count_text = format_count(self.record_count, get_record_noun(self.first_occurrence.group))
        return f"{prefix}{count_text} in {listed_names}{suffix}"


def group_by_cause(entries: Iterable[ReportEntry]) -> list[FailureCause]:
    """Return the causes in `entries`: failed before ignored, then by most occurrences."""
    causes: dict[tuple[bool, str, str], FailureCause] = {}
    for entry in entries:
        for group in entry.manifest.groups:
            location = format_frame_location(group.user_frame, entry.manifest.root_directory)
            key = entry.failed, location, group.error.error_class or group.error.type_name
            cause = causes.setdefault(key, FailureCause(entry.failed, location, []))
            cause.occurrences.append(FailureOccurrence(entry, group))
    return sorted(causes.values(), key=lambda cause: (not cause.is_failed, -len(cause.occurrences)))


def format_totals(entries: Iterable[ReportEntry]) -> str:
    """Return a line such as `3 records failed in 1 test; 40 records were ignored in 2 tests`."""
    entries, clauses = list(entries), []
    for is_failed in (True, False):
        if manifests := [
            e.manifest for e in entries if e.failed is is_failed and e.manifest.groups
        ]:
            record_count = sum(manifest.total for manifest in manifests)
            prefix = "at least " if any(manifest.is_lower_bound for manifest in manifests) else ""
            verb = "failed" if is_failed else "was ignored" if record_count == 1 else "were ignored"
            tests = format_count(len({manifest.test for manifest in manifests}), "test")
            clauses.append(f"{prefix}{format_count(record_count, 'record')} {verb} in {tests}")
    if explained_count := sum(not entry.manifest.groups for entry in entries):
        clauses.append(f"{format_count(explained_count, 'failed assertion')} explained")
    return "; ".join(clauses) or "no record failed or was ignored"
