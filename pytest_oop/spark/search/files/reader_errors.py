"""Chooses the search for an error that a file reader raised, before any expression ran."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from oop_engine.capture.policy import Policy
from pytest_oop.spark.query.model import Query
from pytest_oop.spark.search.confirmation import Target
from pytest_oop.spark.search.files.malformed_records import MalformedRecordSearch
from pytest_oop.spark.search.files.parquet_types import ParquetTypeSearch, is_parquet_type_error
from pytest_oop.spark.search.files.reader import PARSED_FORMATS, list_readers
from pytest_oop.spark.search.files.record_bisection import RecordBisection, is_sail_reader_error
from pytest_oop.spark.search.findings import StepFinding
from pytest_oop.spark.search.query_runner import QueryRunner
from pytest_oop.spark.search.spark_errors import SparkFailure


class ReaderSearch(Protocol):
    finding: StepFinding
    """It grows during `search_records`, so it is valid after a timeout too."""

    def search_records(self) -> None: ...


def iter_reader_searches(
    runner: QueryRunner, targets: Sequence[Target], failure: SparkFailure, policy: Policy
) -> Iterator[ReaderSearch]:
    """Yield a search for each file source of `targets` whose reader may have raised `failure`."""
    for reader in list_readers(*(target.step for target in targets)):
        own_targets = [target for target in targets if reader.step in Query(target.step).steps]
        if reader.format == "parquet" and is_parquet_type_error(failure):
            yield ParquetTypeSearch(runner, reader, own_targets, failure)
        elif reader.format in PARSED_FORMATS and is_sail_reader_error(failure):
            yield RecordBisection(runner, reader, own_targets[0])
        elif (
            reader.format in PARSED_FORMATS
            and reader.mode == "FAILFAST"
            and failure.error_class.startswith("MALFORMED_")
        ):
            yield MalformedRecordSearch(runner, reader, own_targets, failure, policy)
