"""Creates a file or a directory atomically, by renaming it out of a locked staging directory.

The operating system releases the lock when its process ends, so a later process can tell the
staging directory of a killed writer from that of a running one, and remove it.
"""

import os
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_DIRECTORY_PREFIX = ".oop-staging-"
# Hadoop's readers skip names that start with `_` or `.`.
_LOCK_NAME, _DATA_NAME = "_lock", "_data"
_RETRY_INTERVAL_SECONDS = 0.01


class PathInUseError(FileExistsError):
    """The path to create exists, or has another writer."""


@contextmanager
def stage_path(path: str | os.PathLike[str], should_replace: bool) -> Iterator[str]:
    """Yield a path to create, which is renamed to `path` only if the `with` block succeeds.

    If `should_replace`, wait for any other writer of `path`. Otherwise raise `PathInUseError`
    if there is one, or if `path` exists.
    """
    parent, name = os.path.split(os.path.abspath(path))
    directory = os.path.join(parent, f"{_DIRECTORY_PREFIX}{zlib.crc32(os.fsencode(name)):08x}")
    destination, data_path = os.path.join(parent, name), os.path.join(directory, _DATA_NAME)

    def check_destination() -> None:
        if not should_replace and os.path.lexists(destination):
            raise PathInUseError(f"{destination} already exists")

    check_destination()
    while (lock_descriptor := _try_lock(directory)) is None:
        if not should_replace:
            raise PathInUseError(f"{destination} is already being written")
        time.sleep(_RETRY_INTERVAL_SECONDS)
    try:
        _remove_path(data_path)
        yield data_path
        check_destination()
        os.replace(data_path, destination)
    finally:
        _remove_staging_directory(directory, lock_descriptor)


def remove_abandoned_staging(parent: str | os.PathLike[str]) -> None:
    """Remove the staging directories in `parent` whose writers have ended."""
    for name in os.listdir(parent):
        directory = os.path.join(parent, name)
        if name.startswith(_DIRECTORY_PREFIX) and (descriptor := _try_lock(directory)) is not None:
            _remove_staging_directory(directory, descriptor)


def _try_lock(directory: str) -> int | None:
    """Create and lock `directory`. Return the lock's descriptor, or `None` if the lock is held."""
    lock_path = os.path.join(directory, _LOCK_NAME)
    os.makedirs(os.path.dirname(directory), exist_ok=True)
    while True:  # The previous holder may remove the lock and the directory at any point.
        with suppress(FileExistsError):
            os.mkdir(directory)
        if os.path.islink(directory):
            raise NotADirectoryError(f"{directory} is a symbolic link")
        with suppress(FileNotFoundError):
            return _try_lock_file(lock_path)


def _try_lock_file(path: str) -> int | None:
    if sys.platform == "win32":
        with suppress(FileExistsError):
            return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)
        return None
    import fcntl

    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    except OSError:  # The file system has no locks.
        return descriptor
    if not os.fstat(descriptor).st_nlink:
        os.close(descriptor)
        raise FileNotFoundError(path)
    return descriptor


def _remove_staging_directory(directory: str, lock_descriptor: int) -> None:
    try:
        _remove_path(os.path.join(directory, _DATA_NAME))
        _remove_path(os.path.join(directory, _LOCK_NAME))
    finally:
        os.close(lock_descriptor)
    with suppress(OSError):  # The next writer may already use it.
        os.rmdir(directory)


def _remove_path(path: str) -> None:
    if os.path.isdir(path):
        import shutil

        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            os.unlink(path)
