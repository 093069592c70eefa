"""Finds the malformed records of local files on Sail, whose reader raises in every mode.

It runs the query on copies of a file's records, and bisects the copies that fail.
"""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import batched, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from pyspark.sql.types import StructType

from oop_engine.lineage import Origin
from pytest_oop.spark.query.model import Query
from pytest_oop.spark.query.rebuilder import replace_steps
from pytest_oop.spark.search.candidates import Candidate
from pytest_oop.spark.search.confirmation import ConfirmedRow, Target
from pytest_oop.spark.search.files.malformed_records import MAX_PROBED_RECORDS, list_record_secrets
from pytest_oop.spark.search.files.reader import FileReader
from pytest_oop.spark.search.files.records import Record, iter_records, open_text
from pytest_oop.spark.search.findings import StepFinding
from pytest_oop.spark.search.query_runner import QueryRunner
from pytest_oop.spark.search.spark_errors import SparkFailure

_BATCH_RECORD_COUNT = 50_000
_READER_ERROR_PREFIXES = ("Csv error", "Json error", "Parser error")


def is_sail_reader_error(failure: SparkFailure) -> bool:
    return failure.message.startswith(_READER_ERROR_PREFIXES)


class RecordBisection:
    """Fills `finding` with the records of `reader` on which `target` fails in the reader."""

    def __init__(self, runner: QueryRunner, reader: FileReader, target: Target) -> None:
        schema = reader.add_corrupt_field(StructType())
        self.finding = StepFinding(reader.step, schema, schema.names, None)
        self.finding.ignore_refusal = "Sail's reader cannot drop a malformed line"
        self._runner, self._reader, self._target = runner, reader, target
        self._is_conclusive = True

    def search_records(self) -> None:
        finding = self.finding
        with TemporaryDirectory(prefix="pytest-oop-") as directory:
            failures = self._iter_failures(Path(directory))
            for path, (line, text), failure in islice(failures, MAX_PROBED_RECORDS):
                candidate = Candidate((text,), Origin(path, line), (f"{path}:{line}",), 0)
                finding.secrets |= list_record_secrets(self._reader, [text])
                finding.rows.append(ConfirmedRow(candidate, failure, has_own_message=True))
            finding.is_complete = next(failures, None) is None and self._is_conclusive

    def _iter_failures(self, directory: Path) -> Iterator[tuple[str, Record, SparkFailure]]:
        reader, record_count = self._reader, 0
        for path in reader.list_files():
            copy_path = directory / f"records{os.path.splitext(path)[1]}"
            records = iter_records(path, reader.dialect)
            header = list(islice(records, int(reader.dialect.has_header)))
            run_records = partial(self._run_records, path, copy_path, header)
            if run_records([]):  # The error does not depend on the records.
                self._is_conclusive = False
                continue
            for batch in batched(records, _BATCH_RECORD_COUNT, strict=False):
                record_count += len(batch)
                pending = [batch]
                while pending:
                    if (failure := run_records(subset := pending.pop())) is None:
                        continue
                    if len(subset) > 1:
                        pending += [subset[len(subset) // 2 :], subset[: len(subset) // 2]]
                    elif is_sail_reader_error(failure):
                        yield path, subset[0], failure
        self.finding.input_count = record_count

    def _run_records(
        self, path: str, copy_path: Path, header: Sequence[Record], records: Sequence[Record]
    ) -> SparkFailure | None:
        with open_text(str(copy_path), "utf-8", "wt") as file:
            file.writelines(f"{record.text}\n" for record in (*header, *records))
        rows = self._reader.read_file(path, content_path=str(copy_path))
        query = replace_steps(Query(self._target.step), {self._reader.step: rows})
        return self._runner.find_failure(partial(self._target.compute, query))
