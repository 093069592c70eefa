"""Finds the Parquet files in which a column has another type than the one that the query reads."""

from collections.abc import Sequence
from functools import partial

from pyspark.sql import functions as F
from pyspark.sql.types import StringType, StructField, StructType

from oop_engine.lineage import Origin
from pytest_oop.spark.query.model import Query
from pytest_oop.spark.query.rebuilder import replace_steps
from pytest_oop.spark.search.candidates import Candidate
from pytest_oop.spark.search.confirmation import ConfirmedRow, Target
from pytest_oop.spark.search.files.reader import FileReader
from pytest_oop.spark.search.findings import StepFinding
from pytest_oop.spark.search.query_runner import QueryRunner
from pytest_oop.spark.search.spark_errors import SparkFailure

_SCHEMA = StructType([StructField(n, StringType()) for n in ("column", "type", "expected_type")])


def is_parquet_type_error(failure: SparkFailure) -> bool:
    return any(
        name in failure.error_class for name in ("PARQUET_COLUMN_DATA_TYPE", "PARQUET_CONVERSION")
    )


class ParquetTypeSearch:
    """Fills `finding` with a row for each column of a file of `reader` that fails `targets`."""

    def __init__(
        self,
        runner: QueryRunner,
        reader: FileReader,
        targets: Sequence[Target],
        failure: SparkFailure,
    ) -> None:
        self.finding = StepFinding(reader.step, _SCHEMA, _SCHEMA.names, None)
        self.finding.ignore_refusal = "it would have to drop a whole file"
        self._runner, self._reader, self._targets, self._failure = runner, reader, targets, failure

    def search_records(self) -> None:
        paths = self._reader.list_files()
        self.finding.hints.append(
            f"no single row fails: each row above is a column of one of the {len(paths):,} files. "
            "Unless it is given a schema, Spark expects the types of one of them in all"
        )
        # Spark's message names one file. It comes first, in case the search times out.
        for path in sorted(paths, key=lambda path: path not in self._failure.message):
            self._search_file(path)
        self.finding.is_complete = True

    def _search_file(self, path: str) -> None:
        schema = self._reader.schema
        file_schema = self._runner.run_query(partial(self._reader.infer_schema, path))
        file_types = {field.name.lower(): field.dataType.simpleString() for field in file_schema}
        differing_fields = [
            field
            for field in schema
            if file_types.get(field.name.lower()) not in (None, field.dataType.simpleString())
        ]
        for field in differing_fields:
            rows = self._reader.read_file(path)
            for other in (each for each in differing_fields if each is not field):
                rows = rows.withColumn(other.name, F.lit(None).cast(other.dataType))
            for target in self._targets:
                query = replace_steps(Query(target.step), {self._reader.step: rows})
                failure = self._runner.find_failure(partial(target.compute, query))
                if failure and is_parquet_type_error(failure):
                    types = file_types[field.name.lower()], field.dataType.simpleString()
                    candidate = Candidate((field.name, *types), Origin(path), (path,), 0)
                    self.finding.rows.append(ConfirmedRow(candidate, failure, has_own_message=True))
                    break
