"""Names the reader option whose absence turned a valid CSV or JSON record into a failing row.

The text near the row suggests options. One is named only if the step fails on that record as it was
read, and does not once it is read with the option.
"""

import codecs
import csv
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import NamedTuple

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import StringType, StructField, StructType

from oop_engine.lineage import Origin, shorten_path
from pytest_oop.spark.dataframe.internal_query import can_run_again
from pytest_oop.spark.internals.columns import quote_name
from pytest_oop.spark.query.model import Query
from pytest_oop.spark.query.rebuilder import replace_steps
from pytest_oop.spark.query.steps import QueryStep
from pytest_oop.spark.search.files.reader import PARSED_FORMATS, FileReader, list_readers
from pytest_oop.spark.search.files.records import has_open_quote, iter_records, open_text
from pytest_oop.spark.search.query_runner import QueryRunner
from pytest_oop.spark.session.session_state import is_sail

_MAX_CHECKED_ORIGINS = 3
_MAX_QUOTED_LINES = 200
_SEPARATORS = ",;\t|"
_UTF16_BOMS = (codecs.BOM_UTF16_LE.decode("latin-1"), codecs.BOM_UTF16_BE.decode("latin-1"))


class _Remedy(NamedTuple):
    cause: str
    options: Mapping[str, object] = {}
    header_names: tuple[str, ...] = ()
    """The file's own columns, if it must be read by name instead of by position."""


def find_reader_hints(runner: QueryRunner, step: QueryStep, origins: Iterable[Origin]) -> list[str]:
    """Return a hint for each reader option that cures one of the first rows that fail in `step`.

    `origins` are those of the rows. It runs a query only where the text of a file suggests an
    option, and raises only `SearchTimeout`.
    """
    hints: dict[str, str] = {}
    first_origins = islice(origins, _MAX_CHECKED_ORIGINS)
    sides = [side for origin in first_origins for side in origin.sides or (origin,)]
    for origin in dict.fromkeys(sides):
        if origin.file is None or not os.path.isfile(origin.file):
            continue
        for reader in list_readers(step):
            with suppress(Exception):  # The rows are worth showing without a hint.
                check = _RemedyCheck(runner, step, reader, origin.file, origin.line)
                if reader.format in PARSED_FORMATS and (remedy := check.find_remedy(hints)):
                    hints[remedy.cause] = _format_hint(reader, origin, remedy)
    return list(hints.values())


class _RemedyCheck(NamedTuple):
    runner: QueryRunner
    step: QueryStep
    reader: FileReader
    path: str
    line: int | None
    """If it is unknown, a remedy must cure the whole file."""

    def find_remedy(self, known_causes: Iterable[str]) -> _Remedy | None:
        """Return the first remedy that cures the row, unless it has one of `known_causes`."""
        remedies = list(_iter_remedies(self.reader, self.path, self.line or 1))
        if not remedies or remedies[0].cause in known_causes:
            return None
        if self.path not in self.reader.list_files() or not can_run_again(Query(self.step)):
            return None
        with self.runner.raise_udf_errors():
            if not self._is_failing(self._read_record(_Remedy("")), self.step is self.reader.step):
                return None
            for remedy in remedies:
                with suppress(Exception):  # The backend may reject the option.
                    rows = self._read_record(remedy)
                    if not self._is_failing(rows, True) and self.runner.run_query(rows.count):
                        return remedy
        return None

    def _read_record(self, remedy: _Remedy) -> DataFrame:
        """Return the row of the record that covers the line, as it is read with `remedy`."""
        reader = FileReader(self.reader.step, remedy.options)
        fields = {field.name.lower(): field for field in reader.schema}
        header_fields = [
            fields.pop(name.lower(), StructField(name, StringType()))
            for name in remedy.header_names
        ]
        schema = StructType([*header_fields, *fields.values()])
        schema = schema if is_sail(reader.session) else reader.add_corrupt_field(schema)
        rows = reader.read_file(self.path, schema, mode="PERMISSIVE")
        if self.line is None:
            return rows
        records = enumerate(iter_records(self.path, reader.dialect), -reader.dialect.has_header)
        index = next(i for i, (line, text) in records if line + text.count("\n") >= self.line)
        return rows.coalesce(1).offset(index).limit(1)

    def _is_failing(self, rows: DataFrame, must_be_well_formed: bool) -> bool:
        runner, reader = self.runner, self.reader
        if must_be_well_formed and reader.corrupt_column in rows.columns:
            text = F.col(quote_name(reader.corrupt_column))
            if runner.run_query(rows.where(text.isNotNull()).first):
                return True
        source_rows = rows.select(*map(quote_name, reader.schema.names))
        output = replace_steps(Query(self.step), {reader.step: source_rows})
        return runner.find_failure(partial(runner.compute_all_columns, output)) is not None


def _iter_remedies(reader: FileReader, path: str, line: int) -> Iterator[_Remedy]:
    """Yield the remedies that the text of the file at `path` suggests for `line`."""
    dialect = reader.dialect
    with open_text(path, "latin-1") as file:
        if file.read(2) in _UTF16_BOMS and "encoding" not in reader.options:
            yield _Remedy("is in a UTF-16 file", {"encoding": "UTF-16", "multiLine": True})
            return
    first_record = next(iter_records(path, dialect._replace(is_multiline=False))).text
    if reader.format == "csv":
        yield from _iter_quoting_remedies(reader, path, line)
        yield from _iter_layout_remedies(reader, first_record)
    elif not dialect.is_multiline:
        try:
            json.loads(first_record)
        except ValueError:
            yield _Remedy("is part of indented JSON", {"multiLine": True})


def _iter_quoting_remedies(reader: FileReader, path: str, line: int) -> Iterator[_Remedy]:
    dialect = reader.dialect
    with open_text(path, dialect.encoding) as file:
        lines = list(islice(file, max(line - _MAX_QUOTED_LINES, 0), line))
    has_newline = any(has_open_quote(text, dialect) for text in lines)
    has_doubled_quote = any(dialect.quote * 2 in text for text in lines[0 if has_newline else -1 :])
    escape, multiline = {"escape": dialect.quote}, {"multiLine": True}
    needs_escape = has_doubled_quote and dialect.escape != dialect.quote
    needs_multiline = has_newline and not dialect.is_multiline
    if needs_escape:
        yield _Remedy("has doubled quotes", escape)
    if needs_multiline:
        yield _Remedy("is part of a record with a quoted newline", multiline)
    if needs_escape and needs_multiline:
        cause = "is part of a record with doubled quotes and a quoted newline"
        yield _Remedy(cause, escape | multiline)


def _iter_layout_remedies(reader: FileReader, first_record: str) -> Iterator[_Remedy]:
    dialect = reader.dialect
    expected_names = [name.lower() for name in reader.get_record_schema().names]
    for separator in _SEPARATORS:
        if first_record.count(separator) > first_record.count(dialect.separator):
            yield _Remedy(f"is in a file separated by {separator!r}", {"sep": separator})
    if dialect.has_header:
        (header_names,) = csv.reader([first_record], delimiter=dialect.separator[0])
        names = [name.lower() for name in header_names]
        if names != expected_names and {*names} >= {*expected_names}:
            cause = f"is in a file whose header differs ({', '.join(header_names)})"
            yield _Remedy(cause, header_names=tuple(header_names))


def _format_hint(reader: FileReader, origin: Origin, remedy: _Remedy) -> str:
    file, line, _ = reader.step.location
    options = ", ".join(f"{name}={value!r}" for name, value in remedy.options.items())
    cure = f"with {options}" if options else "separately, so that its columns match by name"
    subject = origin if origin.line else f"a row of {origin}"
    return (
        f"check the reader at {shorten_path(file)}:{line}: {subject} {remedy.cause}, "
        f"and does not fail when the file is read {cure}"
    )
