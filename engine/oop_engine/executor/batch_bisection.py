"""Bisects a failed batch to find the rows that fail individually."""

import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from oop_engine.capture.input_reader import RecordWindow
from oop_engine.executor import column_batch
from oop_engine.executor.null_structs import set_non_null_rows
from oop_engine.executor.udf_monitor import RowFailure, UdfMonitor
from oop_engine.values.arguments import Arguments

MAX_BISECTION_CALLS = 100
"""The limit on UDF calls once the job is known to fail."""
CONTROL_ROW_COUNT = 8
"""The number of passing rows with which an individually failing row is retried."""
EXTRA_FAILURE_LIMIT = 100
"""Failing rows to find beyond `max_count`, since some may pass together with control rows."""


class BatchBisector:
    """Yields the index and error of each row that fails individually, in row order.

    `remaining_calls` limits the search, and may be set during iteration.
    """

    def __init__(self, call_on_rows: Callable[[Sequence[int]], object], row_count: int) -> None:
        self.remaining_calls: int | None = None
        self.passing_rows = range(0)
        """The first range of rows on which the function did not raise."""
        self._call_on_rows = call_on_rows
        self._row_count = row_count

    def __iter__(self) -> Iterator[tuple[int, BaseException]]:
        pending_ranges = _split_in_half(range(self._row_count))
        while pending_ranges and self.remaining_calls != 0:
            row_indices = pending_ranges.pop()
            self.remaining_calls = self.remaining_calls and self.remaining_calls - 1
            error = self.find_error(row_indices)
            if error is not None and len(row_indices) == 1:
                yield row_indices[0], error
            elif error is not None:
                pending_ranges += _split_in_half(row_indices)
            else:
                self.passing_rows = self.passing_rows or row_indices

    def find_error(self, row_indices: Sequence[int]) -> BaseException | None:
        try:
            self._call_on_rows(row_indices)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            return error
        return None


def _split_in_half(row_indices: range) -> list[range]:
    """Return the halves of `row_indices` in stack order, with the first half last."""
    midpoint = len(row_indices) // 2
    return [row_indices[midpoint:], row_indices[:midpoint]] if midpoint else []


@dataclass
class RowToBatchAdapter:
    """Adapts a vectorized function for replay, by converting one row's values to columns."""

    function: Callable[..., object]
    templates: Arguments

    def __call__(self, *args: object, **kwargs: object) -> object:
        values = zip(self.templates, (*args, *kwargs.values()), strict=True)
        batch = (
            value
            if column_batch.is_columnar(value)
            else column_batch.create_single_row_batch(template, value)
            for template, value in values
        )
        return self.templates.replace_values(batch).apply_function(self.function)


def handle_batch_error(
    monitor: UdfMonitor,
    function: Callable[..., object],
    batch: Arguments,
    start_position: int,
    error: BaseException,
    is_ignorable: bool,
    field_names: Sequence[str] = (),
) -> object:
    """Return the result of `function` on `batch` with nulls for ignored rows, or fail the task."""
    row_count = len(batch[0]) if batch and all(map(column_batch.is_columnar, batch)) else 0
    if not row_count:
        monitor.fail_batch(error, function, batch, start_position)

    def select_rows(row_indices: Sequence[int]) -> Arguments:
        return batch.replace_values(column_batch.take_rows(column, row_indices) for column in batch)

    adapter = RowToBatchAdapter(function, select_rows([]))
    collector = monitor.get_row_collector(error, adapter)
    collector.operator = collector.operator._replace(is_builtin=not is_ignorable)
    config = collector.recorder.config
    bisector = BatchBisector(
        lambda row_indices: select_rows(row_indices).apply_function(function), row_count
    )
    if not collector.is_ignorable_error(error):
        bisector.remaining_calls = MAX_BISECTION_CALLS if config.should_search else 0

    ignorable_failures: list[RowFailure] = []
    fatal_failures: list[RowFailure] = []
    for row_index, row_error in [(0, error)] if row_count == 1 else bisector:
        row = batch.replace_values(column_batch.get_row(column, row_index) for column in batch)
        position = start_position + row_index
        row_failure = RowFailure(row_error, row, position, lambda: RecordWindow([batch], 0))
        if collector.is_ignorable_error(row_error):
            ignorable_failures.append(row_failure)
        else:
            fatal_failures.append(row_failure)
        if fatal_failures and bisector.remaining_calls is None:
            bisector.remaining_calls = MAX_BISECTION_CALLS if config.should_search else 0
        max_count = config.policy.max_count
        if max_count is not None and len(ignorable_failures) > max_count + EXTRA_FAILURE_LIMIT:
            break
    if fatal_failures:
        monitor.fail_task(collector, *fatal_failures)
    if not ignorable_failures or bisector.remaining_calls is not None:
        monitor.fail_batch(error, function, batch, start_position)

    failed_rows = {row_failure.position - start_position for row_failure in ignorable_failures}
    remaining_rows = sorted(set(range(row_count)) - failed_rows)
    control_rows = bisector.passing_rows[:CONTROL_ROW_COUNT]
    for row_failure in ignorable_failures:
        row_index = row_failure.position - start_position
        # Some valid rows fail only in a batch of their own, as with `str.split(expand=True)`.
        if control_rows and bisector.find_error(sorted([*control_rows, row_index])) is None:
            bisect.insort(remaining_rows, row_index)
        else:
            monitor.collect_failure(collector, row_failure)

    def mark_null_structs(result: column_batch.ColumnBatch) -> column_batch.ColumnBatch:
        is_pandas_struct = field_names and column_batch.is_pandas(result)
        return set_non_null_rows(result, remaining_rows) if is_pandas_struct else result

    # pandas cannot infer the field types of a struct from an empty batch.
    if not remaining_rows and field_names and column_batch.is_pandas(batch[0]):
        return mark_null_structs(column_batch.create_null_batch(batch[0], row_count, field_names))
    try:
        result = select_rows(remaining_rows).apply_function(function)
    except BaseException as retry_error:
        error = retry_error
    else:
        if not column_batch.is_columnar(result) or len(result) != len(remaining_rows):
            return result  # Spark reports the invalid result.
        return mark_null_structs(column_batch.scatter_rows(result, remaining_rows, row_count))
    if not remaining_rows:
        return column_batch.create_null_batch(batch[0], row_count, field_names)
    monitor.fail_batch(error, function, select_rows(remaining_rows), start_position)
