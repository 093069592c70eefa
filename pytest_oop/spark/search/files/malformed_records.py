"""Finds the CSV or JSON records on which a FAILFAST reader fails a query.

Spark parses only the columns that a query reads, and skips a record that a pushed-down filter
rejects, so not every malformed record fails it. The query therefore runs again on a PERMISSIVE
reader, followed by a filter that raises. Spark prunes and filters that reader in the same way.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from itertools import islice

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql.types import AtomicType, StringType, StructField, StructType

from oop_engine.capture.policy import Policy
from oop_engine.driver.manifest import MAX_RECORDS_PER_GROUP
from oop_engine.redaction.redactor import create_redactor
from pytest_oop.spark.internals.columns import quote_name
from pytest_oop.spark.internals.dataframes import DataFrameHandle, copy_column_identity
from pytest_oop.spark.query.model import Query
from pytest_oop.spark.query.rebuilder import replace_steps
from pytest_oop.spark.query.row_ids import ROW_IDS
from pytest_oop.spark.query.steps import QueryStep, QueryStepKind
from pytest_oop.spark.search.candidates import Candidate
from pytest_oop.spark.search.confirmation import ConfirmedRow, Target
from pytest_oop.spark.search.files.locator import FileRowLocator
from pytest_oop.spark.search.files.reader import FileReader, list_readers
from pytest_oop.spark.search.findings import StepFinding
from pytest_oop.spark.search.query_runner import QueryRunner
from pytest_oop.spark.search.spark_errors import SparkFailure

MAX_PROBED_RECORDS = 50
"""Each costs a query. Under `ignore`, which needs them all, the timeout applies."""
_KEY_PREFIX = "oop_malformed_record="
_KEY_PATTERN = re.compile(rf"{_KEY_PREFIX}(-?\d+)")
_ABSENT_FIELD = StructField("oop_absent_field", StringType())
"""Spark rejects a query that reads only the corrupt record column, as a count would."""
_FILE_OPTIONS = ("mode", "encoding", "linesep", "multiline", "header")
_ROW_SKIPPING_KINDS = (
    QueryStepKind.FILTER,
    QueryStepKind.JOIN,
    QueryStepKind.LIMIT,
    QueryStepKind.SET_OPERATION,
)


class MalformedRecordSearch:
    """Fills `finding` with the records of `reader` that fail `targets` with `failure`."""

    def __init__(
        self,
        runner: QueryRunner,
        reader: FileReader,
        targets: Sequence[Target],
        failure: SparkFailure,
        policy: Policy,
    ) -> None:
        schema = reader.add_corrupt_field(reader.schema)
        self.finding = StepFinding(reader.step, schema, [reader.corrupt_column], None)
        self._runner, self._reader, self._targets = runner, reader, targets
        self._failure, self._policy = failure, policy
        self._text = F.col(quote_name(reader.corrupt_column))
        descendants = Query(*(target.step for target in targets)).find_descendants([reader.step])
        self._downstream_kinds = {step.kind for step in descendants}
        self._is_conclusive = True
        self._failed_steps: set[QueryStep] = set()

    def search_records(self) -> None:
        finding, faults = self.finding, self._list_faults()
        # Records with the same faults fail alike, unless the query depends on their other values.
        fault_key = F.xxhash64(faults)
        line_key = F.xxhash64(self._text, F.col("_metadata.file_path"))
        if not (failing_keys := list(self._iter_failing_keys(fault_key))):
            return
        finding.input_count = self._runner.run_query(
            self._reader.read_files(mode="PERMISSIVE").count
        )
        rows, omitted_count = self._collect_rows(fault_key.isin(failing_keys), faults, line_key)
        if self._needs_probe_per_record():
            keys = self._iter_failing_keys(line_key)
            for key in islice(keys, None if self._policy.errors else MAX_PROBED_RECORDS):
                finding.rows += [row for row_key, row in rows if row_key == key]
            self._is_conclusive &= not omitted_count and next(keys, None) is None
            finding.rows.sort(key=lambda row: row.candidate.local_index)
        else:
            finding.rows, finding.omitted_count = [row for _, row in rows], omitted_count
        finding.is_complete = self._is_conclusive
        if self._failed_steps == {self._targets[0].step}:
            finding.replacement = self._create_dropping_source()
        else:
            finding.ignore_refusal = (
                "a cache reads columns that the query does not, so the lines to drop are ambiguous"
            )

    def _needs_probe_per_record(self) -> bool:
        """A fault inside a nested value or an array of records is not among `_list_faults`."""
        reader = self._reader
        return (
            not self._downstream_kinds.isdisjoint(_ROW_SKIPPING_KINDS)
            or not all(isinstance(field.dataType, AtomicType) for field in reader.schema)
            or (reader.format == "json" and reader.dialect.is_multiline)
        )

    def _list_faults(self) -> Column:
        """Return the columns of a record that do not parse, and the corrupt one for bad syntax."""
        reader = self._reader
        options = {key: value for key, value in reader.options.items() if key not in _FILE_OPTIONS}
        options["columnnameofcorruptrecord"] = reader.corrupt_column
        parse = F.from_csv if reader.format == "csv" else F.from_json

        def list_present_fields(schema: StructType) -> Column:
            record = parse(self._text, F.lit(schema.toDDL()), options)
            return F.json_object_keys(F.to_json(record, {"ignoreNullFields": "true"}))

        typed_schema = reader.get_record_schema()
        text_schema = StructType([StructField(name, StringType()) for name in typed_schema.names])
        present_fields = list_present_fields(reader.add_corrupt_field(text_schema))
        return F.array_except(present_fields, list_present_fields(typed_schema))

    def _iter_failing_keys(self, key: Column) -> Iterator[int]:
        """Yield each value of `key` among the records that fail a target."""
        found_keys: list[int] = []
        for target in self._targets:
            while failure := self._run_probe(target, key, found_keys):
                if (match := _KEY_PATTERN.search(failure.message)) is None:
                    self._is_conclusive = False
                    break
                found_keys.append(int(match[1]))
                self._failed_steps.add(target.step)
                yield found_keys[-1]

    def _run_probe(
        self, target: Target, key: Column, excluded_keys: Sequence[int]
    ) -> SparkFailure | None:
        reader = self._reader
        extra_fields = [_ABSENT_FIELD] if reader.format == "json" else []
        parts = F.lit(_KEY_PREFIX), key.cast("string"), *(F.col(each.name) for each in extra_fields)
        error = F.raise_error(F.concat_ws("", *parts)).cast("boolean")
        # No row reaches the later steps, which could raise first, except where a limit counts them.
        should_pass_rows = F.lit(QueryStepKind.LIMIT in self._downstream_kinds)
        condition = F.when(self._text.isNull(), should_pass_rows)
        condition = condition.when(key.isin(list(excluded_keys)), False).otherwise(error)
        rows = reader.read_permissively(*extra_fields).where(condition)
        sources = {
            each.step: each.read_files(mode="PERMISSIVE")
            for each in list_readers(target.step)
            if each.mode == "FAILFAST"
        }
        sources[reader.step] = rows.select(*map(quote_name, reader.schema.names))
        query = replace_steps(Query(target.step), sources)
        failure = self._runner.find_failure(partial(target.compute, query))
        # The query reads no column, and Spark then does not parse CSV at all.
        return None if failure and "QUERY_ONLY_CORRUPT" in failure.error_class else failure

    def _collect_rows(
        self, is_candidate: Column, faults: Column, line_key: Column
    ) -> tuple[list[tuple[int, ConfirmedRow]], int]:
        """Return the first candidates, each with its `line_key`, and the number of the others."""
        runner, policy, locator = self._runner, self._policy, FileRowLocator(self._reader)
        rows = locator.select_malformed_rows(ROW_IDS).where(is_candidate)
        rows = rows.select("*", faults.alias("oop_faults"), line_key.alias("oop_line_key"))
        collected = runner.run_query(rows.limit(MAX_RECORDS_PER_GROUP + 1).collect)
        count = len(collected)
        if count > MAX_RECORDS_PER_GROUP:
            # A plain count would prune the columns, and with them the faults.
            counts = rows.agg(F.count("*"), F.max(F.length(F.to_json(F.struct("*")))))
            count = runner.run_query(counts.collect)[0][0]
            fraction = Fraction(count, self.finding.input_count or count)
            if policy.errors and not policy.find_exceeded_limit(count, fraction):
                collected = runner.run_query(rows.collect)
        origins = locator.resolve_ids([row[ROW_IDS] for row in collected])
        collected.sort(key=lambda row: origins[row[ROW_IDS]][:2])
        confirmed_rows = []
        for index, (*values, row_id, fault_names, key) in enumerate(collected):
            candidate = Candidate(tuple(values), origins[row_id], (row_id,), index)
            failure = self._failure._replace(message=self._format_message(fault_names or []))
            confirmed_rows.append((key, ConfirmedRow(candidate, failure, has_own_message=True)))
        texts = [row[self._reader.corrupt_column] for row in collected]
        self.finding.secrets = list_record_secrets(self._reader, texts)
        return confirmed_rows, count - len(collected)

    def _format_message(self, fault_names: Sequence[str]) -> str:
        reader = self._reader
        if reader.corrupt_column in fault_names:
            reason = "wrong number of fields" if reader.format == "csv" else "not a JSON object"
        else:
            reason = f"invalid value in {', '.join(fault_names) or 'a nested field'}"
        return f"[{self._failure.error_class}] Malformed record: {reason}."

    def _create_dropping_source(self) -> QueryStep:
        """DROPMALFORMED drops exactly the records on which FAILFAST raises."""
        step = self._reader.step
        assert step.file_source is not None
        options = {**step.file_source.options, "mode": "DROPMALFORMED"}
        rows = self._reader.read_files(mode="DROPMALFORMED").select("*")
        return replace(
            step,
            file_source=step.file_source._replace(options=options),
            handle=DataFrameHandle(copy_column_identity(step.dataframe, rows)),
            original=step.original or step,
        )


def list_record_secrets(reader: FileReader, texts: Sequence[str]) -> set[str]:
    """Return the parts of the malformed `texts` that must be masked.

    A CSV field may have moved, so every field is secret if any column is. JSON has its keys.
    """
    is_secret_name = create_redactor().masker.is_secret_name
    if reader.format != "csv" or not any(map(is_secret_name, reader.schema.names)):
        return set()
    dialect = reader.dialect
    fields = (field for text in texts for field in text.split(dialect.separator))
    return {*texts, *(field.strip(f" {dialect.quote}") for field in fields)}
