"""Each task's metrics and failures, linked to the reports of the data that it read."""

from collections.abc import Iterator
from typing import NamedTuple

from oop_engine.capture.task_messages import FailureBatch, TaskMetrics


class TaskReport(NamedTuple):
    """The result of one task's capture. Cached and shuffled data retains its report."""

    metrics: TaskMetrics
    failure_batches: tuple[FailureBatch, ...]
    input_reports: tuple[TaskReport, ...]
    cumulative_batches: tuple[FailureBatch, ...]
    """`failure_batches` and the batches of all transitive inputs, without duplicates."""

    @classmethod
    def from_task(
        cls,
        metrics: TaskMetrics,
        failure_batches: tuple[FailureBatch, ...],
        input_reports: tuple[TaskReport, ...],
    ) -> TaskReport:
        all_lists = failure_batches, *(report.cumulative_batches for report in input_reports)
        batch_lists = {id(batches): batches for batches in all_lists if batches}
        if len(batch_lists) > 1:
            merged = {id(batch): batch for batches in batch_lists.values() for batch in batches}
            return cls(metrics, failure_batches, input_reports, tuple(merged.values()))
        return cls(metrics, failure_batches, input_reports, next(iter(batch_lists.values()), ()))


def iter_task_reports(
    task_reports: list[TaskReport], visited: dict[int, TaskReport]
) -> Iterator[TaskReport]:
    """Yield `task_reports` and their transitive inputs not yet in `visited`, adding them to it."""
    pending = task_reports.copy()
    while pending:
        task_report = pending.pop()
        if id(task_report) not in visited:
            visited[id(task_report)] = task_report
            pending += task_report.input_reports
            yield task_report
