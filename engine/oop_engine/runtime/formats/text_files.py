"""Reads text and binary files into the same records as Spark does."""

import codecs
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple, cast

from oop_engine.capture.input_reader import PartitionKey, RecordBatch
from oop_engine.errors import OopError, Unsupported
from oop_engine.runtime.formats.input_splits import FileSplit, convert_path_to_url
from oop_engine.runtime.task.task_runner import TaskRunner

_CHUNK_BYTES = 1 << 16
_LINE_END_PATTERN = re.compile(rb"\r\n?|\n")
_COMPRESSED_SUFFIXES = (".gz", ".bz2")


def _replace_invalid_utf8(error: UnicodeError) -> tuple[str, int]:
    """Handle `error` as `replace` does, but treat an encoded surrogate as one character."""
    assert isinstance(error, UnicodeDecodeError)
    surrogate = re.match(
        rb"\xed[\xa0-\xbf][\x80-\xbf]?", error.object[error.start : error.start + 3]
    )
    return "\ufffd", error.start + surrogate.end() if surrogate else error.end


codecs.register_error("oop-java", _replace_invalid_utf8)


def _decode_utf8(data: bytes) -> str:
    return data.decode("utf-8", "oop-java")


@contextmanager
def open_input_file(path: str, decompress: bool = True) -> Iterator[IO[bytes]]:
    """Open `path` for reading, and convert I/O and decompression errors to `OopError`."""
    if decompress and path.lower().endswith((".deflate", ".lz4", ".snappy", ".zst")):
        raise Unsupported(
            f"the embedded engine reads gzip and bzip2, but not {path}; use --oop-backend=spark"
        )
    try:
        with open_file(path, "rb") if decompress else open(path, "rb") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise OopError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def open_file(path: str, mode: str) -> IO[bytes]:
    """Open `path` in the binary `mode`, with gzip or bzip2 compression according to its suffix."""
    if path.lower().endswith(".gz"):
        import gzip

        return cast("IO[bytes]", gzip.open(path, mode, compresslevel=6))
    if path.lower().endswith(".bz2"):
        import bz2

        return cast("IO[bytes]", bz2.open(path, mode))
    return open(path, mode)


def _find_next_line_start(file: IO[bytes], position: int) -> int:
    """Return the offset of the first line of `file` that starts after `position`.

    A split contains the lines that start in `(start, end]`; the first split also has offset 0.
    """
    file.seek(position)
    while chunk := file.read(4096):
        if match := _LINE_END_PATTERN.search(chunk):
            is_split_crlf = (
                match.end() == len(chunk) and match[0] == b"\r" and file.read(1) == b"\n"
            )
            return position + match.end() + is_split_crlf
        position += len(chunk)
    return position


def _iter_line_chunks(split: FileSplit) -> Iterator[bytes]:
    """Yield the bytes of `split` in chunks of complete lines, with line endings converted to LF."""
    with open_input_file(split.path) as file:
        remaining_bytes = 1 << 62
        if not split.path.lower().endswith(_COMPRESSED_SUFFIXES):
            start = split.start and _find_next_line_start(file, split.start)
            remaining_bytes = _find_next_line_start(file, split.end) - start
            file.seek(start)
        elif split.start:
            return
        partial_line: list[bytes] = []
        is_file_start, is_after_cr = split.start == 0, False
        while remaining_bytes and (chunk := file.read(min(remaining_bytes, _CHUNK_BYTES))):
            remaining_bytes -= len(chunk)
            if is_file_start:
                chunk, is_file_start = chunk.removeprefix(codecs.BOM_UTF8), False
            if is_after_cr:
                chunk = chunk.removeprefix(b"\n")
            is_after_cr = chunk.endswith(b"\r")
            if b"\r" in chunk:
                chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            last_line_end = chunk.rfind(b"\n") + 1
            if last_line_end:
                yield b"".join([*partial_line, memoryview(chunk)[:last_line_end]])
                partial_line = []
            partial_line.append(chunk[last_line_end:])
        if any(partial_line):
            yield b"".join([*partial_line, b"\n"])


def count_lines(split: FileSplit) -> int:
    return sum(chunk.count(b"\n") for chunk in _iter_line_chunks(split))


class LineReader(NamedTuple):
    """Reads the lines of one split, for `textFile`."""

    partition_key: PartitionKey
    split: FileSplit
    use_unicode: bool

    def read_batches(self, runner: TaskRunner) -> Iterator[RecordBatch]:
        line_count = 0
        for chunk in _iter_line_chunks(self.split):
            text = _decode_utf8(chunk)
            lines: list[str] | list[bytes] = (
                text.split("\n") if self.use_unicode else text.encode().split(b"\n")
            )
            del lines[-1]
            line_count += len(lines)
            yield RecordBatch(self.partition_key, lines)
        runner.line_counts[self.partition_key] = line_count


class WholeFileReader(NamedTuple):
    """Reads each file as one `(url, content)` record, for `wholeTextFiles` and `binaryFiles`."""

    step_id: int
    files: tuple[tuple[int, str], ...]
    """The index of each file among all input files, and its path."""
    text_type: type[str] | type[bytes] | None
    """The type of decoded text, or `None` for the raw bytes."""

    def read_batches(self, runner: TaskRunner) -> Iterator[RecordBatch]:
        for file_index, path in self.files:
            with open_input_file(path, decompress=self.text_type is not None) as file:
                content = file.read()
            url = convert_path_to_url(path)
            record: tuple[str | bytes, str | bytes] = url, content
            if self.text_type is str:
                record = url, _decode_utf8(content)
            elif self.text_type is bytes:
                record = url.encode(), _decode_utf8(content).encode()
            yield RecordBatch(PartitionKey(self.step_id, file_index), [record])


class FixedLengthRecordReader(NamedTuple):
    """Reads the records of `record_length` bytes that start in one split, for `binaryRecords`."""

    partition_key: PartitionKey
    split: FileSplit
    record_length: int

    def read_batches(self, runner: TaskRunner) -> Iterator[RecordBatch]:
        length, (path, start, end) = self.record_length, self.split
        with open_input_file(path, decompress=False) as file:
            position = file.seek(-(-start // length) * length)
            while position < end:
                read_size = -(-min(_CHUNK_BYTES, end - position) // length) * length
                chunk = file.read(read_size)
                if len(chunk) < read_size:
                    raise OopError(f"the size of {path} is not a multiple of recordLength={length}")
                position += read_size
                records = [chunk[i : i + length] for i in range(0, read_size, length)]
                yield RecordBatch(self.partition_key, records)
