"""Reads the files of a recorded `DataFrameReader` call again, with other options."""

import os
from collections.abc import Mapping, Sequence
from urllib.parse import unquote, urlsplit
from urllib.request import url2pathname

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import StringType, StructField, StructType

from pytest_oop.spark.internals.columns import quote_name
from pytest_oop.spark.query.model import Query
from pytest_oop.spark.query.steps import FileSource, QueryStep
from pytest_oop.spark.search.files.records import Dialect
from pytest_oop.spark.session.session_state import is_sail

PARSED_FORMATS = ("csv", "json")
"""The formats that have a `mode` for malformed records."""
_OPTION_ALIASES = {"delimiter": "sep", "charset": "encoding"}
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class FileReader:
    """The reader of the source `step`, with `overrides` in place of its own options."""

    def __init__(self, step: QueryStep, overrides: Mapping[str, object] = {}) -> None:
        source = step.file_source or FileSource("table")
        self.step = step
        self.session = step.handle.session
        self.format = source.format or "parquet"
        self.paths = source.paths
        self.options = {
            _OPTION_ALIASES.get(name, name.lower()): _format_option(value)
            for name, value in {**source.options, **overrides}.items()
        }

    @property
    def schema(self) -> StructType:
        return self.step.dataframe.schema

    @property
    def mode(self) -> str:
        return self.options.get("mode", "PERMISSIVE").upper()

    @property
    def corrupt_column(self) -> str:
        """The name of the column in which PERMISSIVE puts the text of a malformed record."""
        return self.options.get("columnnameofcorruptrecord", "_corrupt_record")

    @property
    def dialect(self) -> Dialect:
        options, is_csv = self.options, self.format == "csv"
        encoding = options.get("encoding", "utf-8").lower()
        return Dialect(
            self.format,
            "utf-8-sig" if encoding in ("utf-8", "utf8") else encoding,
            # Sail reads a quoted newline without the option.
            self._is_enabled("multiline") or (is_csv and is_sail(self.session)),
            is_csv and self._is_enabled("header"),
            options.get("sep", ",").replace("\\t", "\t"),
            options.get("quote", '"'),
            options.get("escape", "\\"),
            options.get("comment", ""),
        )

    def read_files(
        self, paths: Sequence[str] = (), schema: StructType | None = None, **options: str
    ) -> DataFrame:
        """Read `paths` with `schema` and further `options`. The defaults are those of the step."""
        reader = self.session.read.format(self.format).options(**self.options | options)
        return reader.schema(schema or self.schema).load(list(paths or self.paths))

    def read_permissively(self, *extra_fields: StructField) -> DataFrame:
        """Return a row for every record, malformed or not, with `corrupt_column`."""
        schema = StructType([*self.add_corrupt_field(self.schema), *extra_fields])
        rows = self.read_files(
            schema=schema, mode="PERMISSIVE", columnnameofcorruptrecord=self.corrupt_column
        )
        return rows.select(*map(quote_name, schema.names))  # Partition columns came last.

    def read_file(
        self, path: str, schema: StructType | None = None, content_path: str = "", **options: str
    ) -> DataFrame:
        """Read one file of the source, with the partition columns that its `path` gives.

        The records are those of `content_path`, if it is given.
        """
        schema, values = schema or self.schema, self._parse_partition_values(path)
        data_schema = StructType([field for field in schema if field.name not in values])
        rows = self.read_files([self._escape_glob(content_path or path)], data_schema, **options)
        for name, value in values.items():
            rows = rows.withColumn(name, F.lit(value).cast(schema[name].dataType))
        return rows.select(*map(quote_name, schema.names))

    def infer_schema(self, path: str) -> StructType:
        reader = self.session.read.format(self.format).options(**self.options)
        return reader.load(self._escape_glob(path)).schema

    def get_record_schema(self) -> StructType:
        """Return the columns that are parsed from a record."""
        other_names = {*self._parse_partition_values(self.list_files()[0]), self.corrupt_column}
        return StructType([field for field in self.schema if field.name not in other_names])

    def list_files(self) -> list[str]:
        # A cached plan has no files. With another option, the plan does not match the cache.
        uris = self.step.dataframe.inputFiles() or self.read_files(oop_uncached="true").inputFiles()
        return sorted(map(convert_uri_to_path, uris))

    def add_corrupt_field(self, schema: StructType) -> StructType:
        if self.corrupt_column in schema.names:
            return schema
        return StructType([*schema, StructField(self.corrupt_column, StringType())])

    def _parse_partition_values(self, path: str) -> dict[str, str | None]:
        directories = (name.partition("=") for name in path.split("/")[:-1] if "=" in name)
        roots = () if "basepath" in self.options else self.paths
        return {
            name: None if value == _NULL_PARTITION else unquote(value)
            for name, _, value in directories
            if name in self.schema.names and not any(f"/{name}=" in root for root in roots)
        }

    def _is_enabled(self, option: str) -> bool:
        return self.options.get(option, "").lower() == "true"

    def _escape_glob(self, path: str) -> str:
        template = "[{}]" if is_sail(self.session) else "\\{}"
        return "".join(template.format(each) if each in "*?[]{}" else each for each in path)


def list_readers(*outputs: QueryStep) -> list[FileReader]:
    """Return the reader of each file source upstream of `outputs`."""
    return [FileReader(step) for step in Query(*outputs).steps if step.file_source]


def convert_uri_to_path(uri: str) -> str:
    """Return the path of a `file:` URI. Another URI is only unquoted, and loses any password."""
    parts = urlsplit(uri)
    if parts.scheme == "file":
        return os.path.normpath(url2pathname("//" + parts.path))
    return unquote(uri.replace(f":{parts.password}@", "@") if parts.password else uri)


def _format_option(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
