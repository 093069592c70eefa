"""Reads the lines of an event log or a profile: plain, compressed, rolled or in a zip file."""

import codecs
import gzip
import io
import re
import struct
import zipfile
import zlib
from collections.abc import Generator, Iterator
from compression import zstd
from pathlib import Path
from typing import IO, Any

from pytest_oop.forecast.errors import CannotForecast, require_forecast_extra

MAX_LINE_LENGTH = 256 << 20
MAX_BLOCK_BYTES = 32 << 20
_ROLLED_FILE_PATTERN = re.compile(r"events_(\d+)_")
_SNAPPY_MAGIC = b"\x82SNAPPY\0"
_READ_ERRORS = (
    OSError,
    EOFError,
    RuntimeError,
    struct.error,
    zlib.error,
    zstd.ZstdError,
    zipfile.BadZipFile,
)

type LogPath = Path | zipfile.Path


def read_lines(path: Path) -> Generator[str]:
    """Yield the decompressed lines of the file, directory or zip file at `path`."""
    try:
        if path.is_file() and zipfile.is_zipfile(path):  # The history server's download format.
            with zipfile.ZipFile(path) as archive:
                yield from _iter_log_lines(zipfile.Path(archive))
        else:
            yield from _iter_log_lines(path)
    except _READ_ERRORS as error:
        reason = getattr(error, "strerror", None)
        raise CannotForecast(reason or f"the file is damaged: {error}") from None
    except UnicodeError:
        raise CannotForecast("the file is damaged, or is no event log and no profile") from None


def _iter_log_lines(path: LogPath) -> Iterator[str]:
    for file in _list_log_files(path):
        with file.open("rb") as stream, _open_text_stream(stream) as text:
            while line := text.readline(MAX_LINE_LENGTH):
                if len(line) == MAX_LINE_LENGTH:
                    raise CannotForecast(f"a line is longer than {MAX_LINE_LENGTH >> 20} MiB")
                yield line


def _list_log_files(path: LogPath) -> list[LogPath]:
    """Return the files of the single log at `path`, in the order in which they were written."""
    if not path.is_dir():
        return [path]
    entries: list[LogPath] = [e for e in path.iterdir() if not e.name.startswith((".", "__MACOSX"))]
    if any(entry.name.endswith(".compact") for entry in entries):
        raise CannotForecast("the event log was compacted, which drops the jobs that had ended")
    rolled_files = [
        (int(m[1]), entry) for entry in entries if (m := _ROLLED_FILE_PATTERN.match(entry.name))
    ]
    if not rolled_files:
        if len(entries) == 1:
            return _list_log_files(entries[0])
        names = ", ".join(sorted(entry.name for entry in entries)[:5]) or "nothing"
        raise CannotForecast(f"name one application's event log; the directory contains {names}")
    rolled_files.sort(key=lambda pair: pair[0])
    for expected_number, (file_number, _) in enumerate(rolled_files, 1):
        if file_number != expected_number:
            problem = (
                f"{expected_number} is missing"
                if file_number > expected_number
                else f"{file_number} is duplicated"
            )
            raise CannotForecast(f"the event log is damaged: part {problem}")
    return [entry for _, entry in rolled_files]


def _open_text_stream(stream: Any) -> IO[str]:
    """Decompress and decode `stream` according to its magic bytes, since files get renamed."""
    magic = stream.peek(8)
    if magic.startswith(b"ZV"):
        raise CannotForecast("lzf is not read; set spark.eventLog.compression.codec to zstd")
    if magic.startswith(b"\x1f\x8b"):
        stream = gzip.GzipFile(fileobj=stream)
    elif magic.startswith(b"\x28\xb5\x2f\xfd"):
        stream = zstd.ZstdFile(stream)
    elif magic.startswith((b"LZ4Block", _SNAPPY_MAGIC)):
        blocks = _decompress_java_blocks(stream, magic.startswith(_SNAPPY_MAGIC))
        stream = io.BufferedReader(_ChunkStream(blocks))
    is_utf16 = magic.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return io.TextIOWrapper(stream, "utf-16" if is_utf16 else "utf-8-sig")


def _decompress_java_blocks(stream: IO[bytes], is_snappy: bool) -> Iterator[bytes]:
    """Yield the blocks of an lz4-java or snappy-java `stream`; no Python library reads these."""
    with require_forecast_extra():
        import cramjam

    try:
        if is_snappy:
            stream.read(16)
            while header := stream.read(4):
                block = stream.read(_validate_block_length(int.from_bytes(header)))
                _validate_block_length(cramjam.snappy.decompress_raw_len(block))
                yield bytes(cramjam.snappy.decompress_raw(block))
        else:
            while header := stream.read(21):
                method, compressed_length, length = struct.unpack("<8xBII4x", header)
                block = stream.read(_validate_block_length(compressed_length))
                if method & 0x20:
                    block = cramjam.lz4.decompress_block(
                        block, output_len=_validate_block_length(length)
                    )
                yield bytes(block)
    except cramjam.DecompressionError as error:
        raise OSError(str(error)) from None


def _validate_block_length(length: int) -> int:
    if length > MAX_BLOCK_BYTES:
        raise OSError(f"block length {length:,} exceeds the limit of {MAX_BLOCK_BYTES:,} bytes")
    return length


class _ChunkStream(io.RawIOBase):
    """A readable stream over an iterator of byte strings."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._chunk = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if byte_count := self._chunk.readinto(buffer):
            return byte_count
        self._chunk = io.BytesIO(next(self._chunks, b""))
        return self._chunk.readinto(buffer)
