"""Resolves a path argument to files and splits, as Hadoop's input formats do."""

import glob
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from oop_engine.errors import MissingInput, OopError, Unsupported, create_spark_compatible_error

LOCAL_BLOCK_SIZE = 32 << 20
"""The maximum target size of a split of a local file."""

_SPLIT_SLOP = 1.1


class InputFile(NamedTuple):
    path: str
    size: int


class FileSplit(NamedTuple):
    """The byte range of a file that one task reads."""

    path: str
    start: int
    end: int


def parse_local_path(path: str, method: str) -> str:
    """Return `path`, an argument of `method`, as a local path. Reject other URL schemes."""
    if not isinstance(path, str):
        raise TypeError(f"{method}: path must be a str, as on Spark, got {type(path).__name__}")
    scheme = re.match(r"([A-Za-z][\w+.-]+):(?=/)", path)
    if scheme and scheme[1] != "file":
        raise Unsupported(
            f"{method} reads and writes only local files on the embedded engine, not "
            f"{scheme[0]} paths; use --oop-backend=spark"
        )
    return convert_url_to_path(path)


def convert_url_to_path(url: str) -> str:
    """Return the path of a Hadoop-style `file:` URL, or `url` unchanged if it is not one."""
    drive_prefix_pattern = "(/(?=[A-Za-z]:))?" if os.name == "nt" else ""
    return re.sub(rf"^file:(//(localhost)?(?=/))?{drive_prefix_pattern}", "", url)


def convert_path_to_url(path: str) -> str:
    return "file:/" + path.replace(os.sep, "/").removeprefix("/")


def parse_glob_patterns(paths: str, method: str) -> list[str]:
    """Return an absolute glob pattern for each entry of the comma-separated `paths`."""
    parse_local_path(paths, method)
    escaped_cwd = glob.escape(os.getcwd())
    patterns = re.split(r",(?![^{}]*\})", paths)
    if not all(patterns):
        raise OopError(f"{method}: a path is empty in {paths!r}")
    return [
        os.path.normpath(os.path.join(escaped_cwd, parse_local_path(pattern, method)))
        for pattern in patterns
    ]


def list_files(patterns: list[str], skip_directories: bool = False) -> list[InputFile]:
    """Return the files that match `patterns`, with each directory replaced by its files.

    Names that start with `_` or `.` are skipped. A nested directory is an error unless
    `skip_directories` is true.
    """
    files = []
    for pattern in patterns:
        all_matches = {
            path for variant in _expand_braces(pattern) for path in _expand_glob(variant)
        }
        matches = sorted(filter(_is_visible, all_matches))
        if not matches:
            hint = _format_no_match_hint(pattern, all_matches)
            message = f"no input file matches {pattern}{hint}"
            raise create_spark_compatible_error(MissingInput, message)
        for match in matches:
            file_paths = [match]
            if os.path.isdir(match):
                file_paths = sorted(
                    filter(_is_visible, (entry.path for entry in os.scandir(match)))
                )
            for path in file_paths:
                if not os.path.exists(path):
                    raise create_spark_compatible_error(
                        MissingInput, f"{path} is a broken symbolic link"
                    )
                if not os.path.isdir(path):
                    files.append(InputFile(path, os.path.getsize(path)))
                elif not skip_directories:
                    raise OopError(
                        f"{path} is a subdirectory of an input directory, and Spark does not "
                        f"read recursively: use a pattern such as {os.path.join(match, '*')}"
                    )
    return files


def _expand_glob(pattern: str) -> list[str]:
    if os.sep != "\\":
        pattern = re.sub(r"\\(.)", lambda escaped: glob.escape(escaped[1]), pattern)
    return glob.glob(pattern.replace("[^", "[!"), include_hidden=True)


def _format_no_match_hint(pattern: str, hidden_paths: set[str]) -> str:
    if hidden_paths:
        return " (Spark skips names that start with _ or .)"
    return " (Spark reads it as a glob pattern)" if os.path.exists(pattern) else ""


def _is_visible(path: str) -> bool:
    return not os.path.basename(path).startswith(("_", "."))


def _expand_braces(pattern: str) -> Iterator[str]:
    braces = re.search(r"\{([^{}]*)\}", pattern)
    if braces is None:
        yield pattern
        return
    for alternative in braces[1].split(","):
        yield from _expand_braces(pattern[: braces.start()] + alternative + pattern[braces.end() :])


def split_files(files: list[InputFile], min_partitions: int) -> list[FileSplit]:
    """Divide `files` into splits as Hadoop's `FileInputFormat` does for `min_partitions`."""
    total_bytes = sum(file.size for file in files)
    split_size = max(1, min(total_bytes // max(min_partitions, 1), LOCAL_BLOCK_SIZE))
    splits = []
    for path, length in files:
        start = 0
        is_splittable = not path.lower().endswith((".gz", ".deflate"))
        while is_splittable and (length - start) / split_size > _SPLIT_SLOP:
            splits.append(FileSplit(path, start, start + split_size))
            start += split_size
        if start < length:
            splits.append(FileSplit(path, start, length))
    return splits


def pack_files(files: list[InputFile], partition_bytes: int) -> list[range]:
    """Return consecutive index ranges of `files`, each ending once it has `partition_bytes`."""
    index_ranges, start, total_bytes = [], 0, 0
    for end, file in enumerate(files, 1):
        total_bytes += file.size
        if 0 < partition_bytes <= total_bytes or end == len(files):
            index_ranges.append(range(start, end))
            start, total_bytes = end, 0
    return index_ranges
