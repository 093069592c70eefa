"""Collects the input rows of a step that have the arguments of a UDF's failed calls."""

import linecache
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

from pyspark.sql import Column
from pyspark.sql import functions as F

from oop_engine import scope
from oop_engine.capture.failure_details import AppliedStep, GroupDetails, InputRow, RowSchema
from oop_engine.values.record_serializer import RecordSerializer, deserialize_record
from oop_engine.values.rows import create_row
from pytest_oop.spark.dataframe.argument_matching import hash_arguments, hash_records
from pytest_oop.spark.dataframe.secret_columns import find_secret_cells
from pytest_oop.spark.dataframe.udf_calls import UdfCall
from pytest_oop.spark.internals.columns import Expression, ExpressionKind
from pytest_oop.spark.query import expressions
from pytest_oop.spark.query.model import format_step_name
from pytest_oop.spark.query.rebuilder import append_step
from pytest_oop.spark.query.steps import QueryStep
from pytest_oop.spark.search.candidates import CandidateRows
from pytest_oop.spark.search.files.reader_hints import find_reader_hints
from pytest_oop.spark.search.query_runner import QueryRunner


class MatchedRow(NamedTuple):
    input_row: InputRow
    records: list[Hashable]
    """For each call in the step that has failed arguments in this row, those arguments."""


class StepMatches:
    """The rows, in the order of origin, in which one of `calls` has one of `records` as arguments.

    `calls` are those of one UDF in one step.
    """

    def __init__(
        self,
        runner: QueryRunner,
        calls: Sequence[UdfCall],
        records: Sequence[Hashable],
        max_count: int,
    ) -> None:
        self.step = calls[0].step
        self.rows: list[MatchedRow] = []
        self.secrets: set[str] = set()
        self._runner = runner
        self._calls = calls
        (self._input_step,) = self.step.parents
        arguments = list(map(deserialize_record, records))
        self._records_by_hash = [defaultdict[int, list[Hashable]](list) for _ in calls]
        for call, records_by_hash in zip(calls, self._records_by_hash, strict=True):
            for index, argument_hash in runner.run_query(hash_records(call, arguments).collect):
                records_by_hash[argument_hash].append(records[index])
        if any(self._records_by_hash):
            self._collect_rows(max_count + 1)
        self.is_truncated = len(self.rows) > max_count

    def create_flag(self) -> Column:
        """Return a column that is true in the matching rows of the step's input."""
        return self._create_flag(list(map(hash_arguments, self._calls)))

    def count_input_rows(self) -> int:
        return self._runner.run_query(self._input_step.dataframe.count)

    def _create_flag(self, hashes: Sequence[Column]) -> Column:
        pairs = zip(hashes, self._records_by_hash, strict=True)
        return reduce(or_, (column.isin(list(failed)) for column, failed in pairs if failed))

    def _collect_rows(self, max_count: int) -> None:
        hashes = {f"oop_hash_{i}": hash_arguments(call) for i, call in enumerate(self._calls)}
        input_schema = self._input_step.dataframe.schema
        arguments = [argument for call in self._calls for argument in call.arguments]
        read_columns = expressions.match_columns(input_schema.names, arguments)
        rows = CandidateRows(
            self._runner,
            append_step(self._input_step, "withColumns", hashes),
            self._create_flag(list(map(F.col, hashes))),
            [*read_columns, *hashes],
            max_count,
        )
        hints = rows.list_hints()
        if not scope.get_settings().should_stop_at_first_failure:  # This may call the UDF again.
            origins = (candidate.origin for candidate in rows.candidates)
            hints += find_reader_hints(self._runner, self.step, origins)
        details = GroupDetails(
            RowSchema.from_json(input_schema.json(), read_columns),
            hints=tuple(hints),
            applied_step=_describe_step(self.step, arguments),
        )
        serialize, column_count = RecordSerializer().serialize_record, len(input_schema)
        for candidate in rows.candidates:
            row = serialize(create_row(input_schema.names, candidate.values[:column_count]))
            records = list(self._iter_records(candidate.values[column_count:]))
            self.rows.append(MatchedRow(InputRow(candidate.origin, row, details), records))
        values = [candidate.values for candidate in rows.candidates]
        self.secrets = find_secret_cells(self.step, input_schema.names, values)

    def _iter_records(self, hashes: Sequence[object]) -> Iterator[Hashable]:
        for argument_hash, records_by_hash in zip(hashes, self._records_by_hash, strict=True):
            assert isinstance(argument_hash, int)
            yield from records_by_hash.get(argument_hash, ())


def _describe_step(step: QueryStep, arguments: Sequence[Expression]) -> AppliedStep:
    step = step.original or step
    source_line = linecache.getline(step.location.file, step.location.line).strip()
    is_computed = any(argument.kind is not ExpressionKind.COLUMN for argument in arguments)
    return AppliedStep(format_step_name(step), step.location, source_line, is_computed)
