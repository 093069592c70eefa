"""Writes a file atomically, by renaming a temporary file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from oop_engine.staging import stage_path


@contextmanager
def open_atomic_file(path: Path, should_replace: bool = True) -> Iterator[IO[bytes]]:
    """Yield a file that becomes `path` only if the `with` block succeeds.

    Unless `should_replace`, raise `PathInUseError` if `path` exists or has another writer.
    """
    with stage_path(path, should_replace) as staged_path, open(staged_path, "xb") as file:
        yield file
