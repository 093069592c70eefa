"""Splits a local CSV, JSON or text file into the records that Spark's reader makes rows of.

It approximates Spark's parsers, so a caller compares its results with Spark's before it shows them.
"""

import importlib
import json
import re
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple, TextIO

_CHUNK_CHARACTERS = 1 << 18
_MAX_RECORD_CHARACTERS = 1 << 24
_CODEC_MODULES = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "compression.zstd"}
_BLANK_CHARACTERS = "".join(map(chr, range(0x21)))
"""What Java's `String.trim` removes."""
_JSON_TOKEN_PATTERN = re.compile(r'"(?:\\.|[^"\\])*+"|[][{}]')


class Dialect(NamedTuple):
    """The reader options that decide where a record starts."""

    format: str
    encoding: str = "utf-8-sig"
    is_multiline: bool = False
    has_header: bool = False
    separator: str = ","
    quote: str = '"'
    escape: str = "\\"
    comment: str = ""


class Record(NamedTuple):
    line: int
    """The number of its first line."""
    text: str


def open_text(path: str, encoding: str, mode: str = "rt") -> TextIO:
    """Open `path`, decompressed by its suffix. As for Hadoop, LF, CRLF and CR each end a line."""
    module = importlib.import_module(_CODEC_MODULES.get(Path(path).suffix, "io"))
    file: TextIO = module.open(path, mode, encoding=encoding, errors="replace")
    return file


def iter_records(path: str, dialect: Dialect) -> Iterator[Record]:
    """Yield a record for each row of the file at `path`, after one for its header, if any."""
    with open_text(path, dialect.encoding) as file:
        yield from _split_records(enumerate(file, 1), dialect)


def find_records(
    path: str, dialect: Dialect, row_indexes: Collection[int]
) -> tuple[dict[int, Record], int]:
    """Return the record of each of `row_indexes`, and the number of rows in the file at `path`."""
    records: dict[int, Record] = {}
    sorted_indexes, row_index, line_number = sorted(row_indexes), -int(dialect.has_header), 1
    irregular_pattern = _compile_irregular_line(dialect)

    def collect_records(lines: Iterable[str]) -> None:
        nonlocal row_index
        for record in _split_records(enumerate(lines, line_number), dialect):
            if row_index in row_indexes:
                records[row_index] = record
            row_index += 1

    with open_text(path, dialect.encoding) as file:
        if dialect.is_multiline:
            collect_records(file)
        while chunk := file.read(_CHUNK_CHARACTERS) + file.readline():
            chunk = chunk if chunk.endswith("\n") else chunk + "\n"
            line_count = chunk.count("\n")
            start, stop = (bisect_left(sorted_indexes, row_index + n) for n in (0, line_count))
            if start < stop or irregular_pattern.search("\n" + chunk):
                collect_records(chunk.split("\n")[:-1])
            else:
                row_index += line_count
            line_number += line_count
    return records, max(row_index, 0)


def has_open_quote(line: str, dialect: Dialect) -> bool:
    """Return whether the CSV `line` ends inside a quoted field."""
    if not dialect.quote or dialect.quote not in line:
        return False
    return bool(_compile_open_quote(dialect).fullmatch(line))


def _compile_irregular_line(dialect: Dialect) -> re.Pattern[str]:
    """Match the start of each line that may not be exactly one row."""
    first_characters = _BLANK_CHARACTERS + dialect.comment + "[" * (dialect.format == "json")
    return re.compile(f"\n[{re.escape(first_characters)}]")


@cache
def _compile_open_quote(dialect: Dialect) -> re.Pattern[str]:
    quote, separator = re.escape(dialect.quote), re.escape(dialect.separator)
    escape = re.escape(dialect.escape or dialect.quote)
    content = f"(?:{escape}{quote}|{escape}{escape}|{quote}{quote}|[^{quote}])*+"
    field = f"(?:{quote}{content}{quote}|(?!{quote}))(?:(?!{separator}).)*+"
    return re.compile(f"(?:{field}{separator})*+{quote}{content}", re.DOTALL)


def _split_records(lines: Iterator[tuple[int, str]], dialect: Dialect) -> Iterator[Record]:
    if dialect.format == "csv":
        return _split_csv(lines, dialect)
    if dialect.format == "json":
        return _split_json_document(lines) if dialect.is_multiline else _split_json_lines(lines)
    return (Record(number, line.removesuffix("\n")) for number, line in lines)


def _split_csv(lines: Iterator[tuple[int, str]], dialect: Dialect) -> Iterator[Record]:
    for number, text in lines:
        if not text.strip(_BLANK_CHARACTERS) or text[0] == dialect.comment:
            continue
        if dialect.is_multiline and has_open_quote(text, dialect):
            for _, line in lines:
                text += line if len(text) < _MAX_RECORD_CHARACTERS else ""
                if not has_open_quote(dialect.quote + line, dialect):
                    break
        yield Record(number, text.removesuffix("\n"))


def _split_json_lines(lines: Iterator[tuple[int, str]]) -> Iterator[Record]:
    for number, line in lines:
        text = line.strip()
        row_count = int(bool(text))
        if text.startswith("["):
            with suppress(ValueError):  # A malformed line is one row.
                row_count = len(json.loads(text))
        yield from [Record(number, line.removesuffix("\n"))] * row_count


def _split_json_document(lines: Iterator[tuple[int, str]]) -> Iterator[Record]:
    """Yield each object that is not inside another one."""
    depth, first_line, parts = 0, 0, list[str]()
    for number, line in lines:
        start = 0
        for token in _JSON_TOKEN_PATTERN.finditer(line):
            if token[0] == "{" and (depth := depth + 1) == 1:
                first_line, start, parts = number, token.start(), []
            elif token[0] == "}" and (depth := depth - 1) == 0:
                yield Record(first_line, "".join((*parts, line[start : token.end()])))
        if depth > 0:
            parts.append(line[start:])
