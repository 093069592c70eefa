"""Saves a file that was open in a captured frame, so that it can be read from the same offset."""

import io
import os
from functools import cached_property
from typing import IO, Any, Self

from oop_engine.errors import OopError

MAX_REREAD_BYTES = 16 << 20
"""The largest text file to re-read for its offset, since `tell` raises during iteration."""


class SavedFile:
    """Reopens the file `name` at `offset` on first use. Writes go to memory, never to the file."""

    def __init__(self, name: str, mode: str, offset: int, text_options: dict[str, Any]) -> None:
        self.name = name
        self.mode = mode
        self._offset = offset
        self._text_options = text_options

    @cached_property
    def _file(self) -> IO[Any]:
        file: IO[Any] = io.BytesIO()
        try:
            if "r" in self.mode and "+" not in self.mode:
                file = io.BufferedReader(io.FileIO(self.name))
            elif "+" in self.mode:
                with io.FileIO(self.name) as source_file:
                    file.write(source_file.readall())
        except OSError as error:
            message = f"cannot reopen {self.name}, which was open on the worker: {error.strerror}"
            raise OopError(message) from None
        file = io.TextIOWrapper(file, **self._text_options) if self._text_options else file
        file.seek(self._offset if set(self.mode) & set("r+") else 0)
        return file

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._file, name)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> object:
        return next(self._file)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.__del__()

    def __del__(self) -> None:
        if "_file" in vars(self):
            self._file.close()

    def __reduce__(self) -> tuple[object, ...]:
        return SavedFile, (self.name, self.mode, self._offset, self._text_options)

    def __repr__(self) -> str:
        return f"<file {self.name!r}, mode {self.mode!r}, as it stood on the worker>"


def save_open_file(file: Any) -> SavedFile | None:
    """Return `file` as a `SavedFile`, or `None` if its path and offset cannot restore it.

    That is the case for a pipe, a compressed stream or a closed file.
    """
    try:
        raw = getattr(file, "buffer", file)
        if type(getattr(raw, "raw", raw)) is not io.FileIO or not os.path.isfile(str(file.name)):
            return None
        is_text = isinstance(file, io.TextIOWrapper)
        text_options = {"encoding": file.encoding, "errors": file.errors} if is_text else {}
        # A `with` block closes the file as the error unwinds, which loses its offset.
        offset = None if file.closed else _get_file_offset(file, text_options)
        mode = getattr(file, "mode", raw.mode)
        if offset is None:
            return None
        return SavedFile(os.path.abspath(file.name), mode, offset, text_options)
    except OSError, ValueError, AttributeError:
        return None


def _get_file_offset(file: IO[str], text_options: dict[str, Any]) -> int | None:
    try:
        return int(file.tell())
    except OSError:
        if not text_options or os.path.getsize(file.name) > MAX_REREAD_BYTES:
            return None
    with open(file.name, **text_options) as reopened_file:
        reopened_file.read()  # Raise any decoding error before `file` is moved.
    remaining_length = len(file.read())
    file.seek(0)
    total_length = len(file.read())
    file.seek(0)
    file.read(total_length - remaining_length)
    return int(file.tell())
