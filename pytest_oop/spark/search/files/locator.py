"""Identifies each row of a file source, and translates the ids into files, lines and row indexes.

Spark has no line numbers. It numbers the rows of each split in order, which gives a row's index in
its file, and the driver then finds the record with that index. The line is given only if the driver
counts as many rows in the file as Spark did, and if the record contains values of the row.
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, reduce
from typing import NamedTuple

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import IntegralType, StringType

from oop_engine.lineage import Origin
from oop_engine.redaction.redactor import create_redactor
from pytest_oop.spark.internals.columns import quote_name
from pytest_oop.spark.search.files.reader import PARSED_FORMATS, FileReader, convert_uri_to_path
from pytest_oop.spark.search.files.records import find_records
from pytest_oop.spark.search.query_runner import is_resolvable
from pytest_oop.spark.session.session_state import is_sail

_URI, _SPLIT, _NUMBER = "oop_file_uri", "oop_file_split", "oop_row_number"
_LINE_FORMATS = (*PARSED_FORMATS, "text")
_MAX_SAMPLE_COLUMNS, _MAX_SAMPLE_CHARACTERS = 4, 40
_MAX_UNION_FILES = 256
_MAX_SAIL_FILE_BYTES = 1 << 20
"""Sail splits a larger file, and assigns the splits to partitions differently in each query."""
_PARTITION_SHIFT = 33
"""`monotonically_increasing_id` has the partition in its upper bits."""
_WORD_PATTERN = re.compile(r"[A-Za-z0-9]+")


class _RowId(NamedTuple):
    uri: str
    split: int
    """Orders the parts of a file that Spark reads separately."""
    number: int
    """Consecutive within a split."""
    sample: str
    """Some of the row's values."""

    @classmethod
    def from_text(cls, text: str) -> _RowId:
        return cls(**json.loads(text))


class _Split(NamedTuple):
    first_number: int
    row_count: int


class FileRowLocator:
    def __init__(self, reader: FileReader) -> None:
        self._reader = reader
        self._is_sail = is_sail(reader.session)
        self._has_row_index = reader.format == "parquet" and not self._is_sail
        self._drops_rows = (
            reader.format in PARSED_FORMATS and reader.mode == "DROPMALFORMED" and not self._is_sail
        )

    def can_locate_rows(self) -> bool:
        """Return whether the source consists of files that Spark can name."""
        reader = self._reader
        if self._is_sail:
            return bool(reader.paths) and 0 < len(self._file_uris) <= _MAX_UNION_FILES
        return is_resolvable(lambda: self._number_rows(reader.step.dataframe))

    def add_row_id(self, name: str) -> DataFrame:
        """Return the output of the source with a last column `name`, for `resolve_ids`."""
        reader, rows = self._reader, self._numbered_rows
        if self._drops_rows:
            rows = rows.where(F.col(quote_name(reader.corrupt_column)).isNull())
        # Whether a record is malformed depends on the columns that are read, so read no others.
        can_sample = not self._drops_rows and reader.corrupt_column not in reader.schema.names
        can_sample &= reader.mode != "FAILFAST" or self._is_sail
        return self._select_row_id(rows, reader.schema.names, name, can_sample)

    def select_malformed_rows(self, name: str) -> DataFrame:
        """Return the malformed rows, with their text and a last column `name`, as `add_row_id`."""
        rows = self._reader.read_permissively()
        is_malformed = F.col(quote_name(self._reader.corrupt_column)).isNotNull()
        return self._select_row_id(self._number_rows(rows).where(is_malformed), rows.columns, name)

    def resolve_ids(self, row_ids: Collection[str]) -> dict[str, Origin]:
        """Return the origin of each of `row_ids`. It scans each of their files once."""
        ids_by_uri = defaultdict[str, dict[str, _RowId]](dict)
        for text in row_ids:
            row_id = _RowId.from_text(text)
            ids_by_uri[row_id.uri][text] = row_id
        origins: dict[str, Origin] = {}
        for uri, ids in ids_by_uri.items():
            path = convert_uri_to_path(uri)
            origins |= dict.fromkeys(ids, Origin(path))
            with suppress(Exception):  # The file alone is still right.
                origins |= self._locate_rows(uri, path, ids)
        return origins

    @cached_property
    def _file_uris(self) -> list[str]:
        return sorted(self._reader.step.dataframe.inputFiles())

    @cached_property
    def _numbered_rows(self) -> DataFrame:
        reader = self._reader
        if self._is_sail:
            return reduce(lambda a, b: a.union(b), map(self._number_file_rows, self._file_uris))
        return self._number_rows(
            reader.read_permissively() if self._drops_rows else reader.step.dataframe
        )

    def _number_rows(self, rows: DataFrame) -> DataFrame:
        """Unlike `input_file_name`, `_metadata` also has a value if `rows` is cached."""
        metadata = rows.metadataColumn("_metadata")
        number = metadata["row_index"] if self._has_row_index else F.monotonically_increasing_id()
        return rows.withColumns(
            {_URI: metadata["file_path"], _SPLIT: metadata["file_block_start"], _NUMBER: number}
        )

    def _number_file_rows(self, uri: str) -> DataFrame:
        """Sail cannot name the file of a row, so each file is read separately."""
        rows = self._reader.read_file(convert_uri_to_path(uri))
        rows = rows.withColumn(_NUMBER, F.monotonically_increasing_id())
        return rows.withColumns({_URI: F.lit(uri), _SPLIT: F.shiftright(_NUMBER, _PARTITION_SHIFT)})

    def _select_row_id(
        self, rows: DataFrame, names: list[str], id_name: str, can_sample: bool = True
    ) -> DataFrame:
        sample = self._create_sample() if can_sample else F.lit("")
        values = F.col(_URI), F.col(_SPLIT), F.col(_NUMBER), sample
        fields = (value.alias(name) for value, name in zip(values, _RowId._fields, strict=True))
        row_id = F.to_json(F.struct(*fields))
        return rows.select(*map(quote_name, names), row_id.alias(id_name))

    def _create_sample(self) -> Column:
        """Join the first strings and integers, which a record spells as Spark does."""
        is_secret_name = create_redactor().masker.is_secret_name
        values = [
            F.substring(F.col(quote_name(field.name)).cast("string"), 1, _MAX_SAMPLE_CHARACTERS)
            for field in self._reader.schema
            if self._reader.format in _LINE_FORMATS
            and isinstance(field.dataType, StringType | IntegralType)
            and not is_secret_name(field.name)
        ]
        return F.concat_ws(" ", F.lit(""), *values[:_MAX_SAMPLE_COLUMNS])

    @cached_property
    def _splits(self) -> dict[str, dict[int, _Split]]:
        """By URI, in the order of the file. The query reads no column, so no record fails it."""
        rows = self._numbered_rows
        if self._reader.mode == "FAILFAST" and not self._is_sail:  # JSON checks the syntax anyway.
            rows = self._number_rows(self._reader.read_files(mode="PERMISSIVE"))
        summary = rows.groupBy(_URI, _SPLIT).agg(F.min(_NUMBER), F.count("*"))
        splits = defaultdict[str, dict[int, _Split]](dict)
        for uri, split, first_number, row_count in sorted(summary.collect()):
            splits[uri][split] = _Split(first_number, row_count)
        return splits

    def _locate_rows(
        self, uri: str, path: str, ids: Mapping[str, _RowId]
    ) -> Iterator[tuple[str, Origin]]:
        if self._is_sail and (
            os.path.getsize(path) >= _MAX_SAIL_FILE_BYTES or len(self._splits[uri]) > 1
        ):
            return
        if self._has_row_index:
            yield from ((text, Origin(path, row=each.number)) for text, each in ids.items())
        elif self._reader.format == "parquet":
            splits = self._splits[uri]
            for text, row_id in ids.items():
                yield text, Origin(path, row=_compute_row_index(row_id, splits))
        elif self._reader.format in _LINE_FORMATS and os.path.isfile(path):
            splits = self._splits[uri]
            indexes = {text: _compute_row_index(row_id, splits) for text, row_id in ids.items()}
            records, row_count = find_records(path, self._reader.dialect, {*indexes.values()})
            if row_count != sum(split.row_count for split in splits.values()):
                return
            for text, index in indexes.items():
                # The value of a partition column is in the path.
                searched_text = f"{records[index].text} {os.path.dirname(path)}"
                words = _WORD_PATTERN.findall(ids[text].sample)
                # NUL shows UTF-16 that was read as UTF-8, where a CRLF counts as two lines.
                if "\0" not in searched_text and all(word in searched_text for word in words):
                    yield text, Origin(path, records[index].line)


def _compute_row_index(row_id: _RowId, splits: Mapping[int, _Split]) -> int:
    first_number, row_count = splits[row_id.split]
    if not first_number <= row_id.number < first_number + row_count:
        raise LookupError(f"row number {row_id.number} is not in split {row_id.split}")
    earlier_count = sum(split.row_count for key, split in splits.items() if key < row_id.split)
    return earlier_count + row_id.number - first_number
