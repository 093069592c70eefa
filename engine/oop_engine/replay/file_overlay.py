"""A copy-on-write file overlay that prevents a replay from modifying existing files."""

import errno
import io
import os
import shutil
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

type FilePath = str | bytes | os.PathLike[str]
type FileFunction = Callable[..., object]

OVERLAY_METHOD_NAMES: dict[object, str] = {
    io.open: "open_file",
    os.open: "open_descriptor",
    os.stat: "get_status",
    os.mkdir: "make_directory",
    **dict.fromkeys((os.remove, os.unlink), "remove_file"),
    **dict.fromkeys((os.rename, os.replace), "rename_path"),
    os.rmdir: "remove_directory",
    **dict.fromkeys((os.chmod, os.utime), "set_metadata"),
}
if list_attributes := getattr(os, "listxattr", None):  # For `shutil.copy2`.
    OVERLAY_METHOD_NAMES[list_attributes] = "get_status"
if copy_file := getattr(sys.modules.get("_winapi"), "CopyFile2", None):  # For `shutil.copy2`.
    OVERLAY_METHOD_NAMES[copy_file] = "copy_file"
WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


def is_non_regular_file(path: FilePath | int) -> bool:
    """Return whether `path` exists and is not a regular file, such as a device or a pipe."""
    return os.path.exists(path) and not os.path.isfile(path)


def _resolve_path(path: FilePath) -> str:
    return os.path.realpath(os.fsdecode(path))


def _require_writable(path: str) -> None:
    """Raise the error that a write to `path` would, since a write to its copy would succeed."""
    directory = os.path.dirname(path)
    if not os.path.isdir(directory):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    if not (os.access(directory, os.W_OK) or os.access(path, os.W_OK)):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)


class FileOverlay:
    """Redirects file operations to copies in `directory`.

    Each method in `OVERLAY_METHOD_NAMES` replaces the function that it receives as `original`.
    `refuse_call` raises for an operation that cannot be redirected.
    """

    def __init__(self, directory: str, refuse_call: Callable[[str], None]) -> None:
        self._refuse_call = refuse_call
        self.redirected_paths: dict[str, str] = {}
        self._directory = _resolve_path(directory)
        self._created_prefixes = [self._directory + os.sep]
        """Paths that the replay created, as `tempfile` does. They are modified in place."""
        self._created_paths: set[str] = set()
        """The files and directories under those prefixes that the replay itself wrote."""
        self._descriptor_paths: dict[int, str] = {}
        self._lock = threading.Lock()

    def is_created_by_replay(self, path: FilePath) -> bool:
        return (_resolve_path(path) + os.sep).startswith(tuple(self._created_prefixes))

    def claim_path(self, path: FilePath) -> bool:
        """Return whether the replay may write to `path` itself. If so, it is removed afterwards."""
        if is_created := self.is_created_by_replay(path):
            self._created_paths.add(_resolve_path(path))
        return is_created

    def _add_created_path(self, path: FilePath) -> None:
        self._created_prefixes.append(_resolve_path(path) + os.sep)
        self.claim_path(path)

    def remove_created_paths(self) -> None:
        """Remove what the replay created, except a directory that has another process's files."""
        for path in sorted(self._created_paths, reverse=True):
            with suppress(OSError):
                (os.rmdir if os.path.isdir(path) else os.remove)(path)

    def _resolve_dir_fd(self, path: FilePath, dir_fd: int | None) -> FilePath:
        """Return `path` joined to the directory of `dir_fd`, which `shutil.rmtree` passes."""
        if dir_fd is None:
            return path
        return os.path.join(self._descriptor_paths[dir_fd], os.fsdecode(path))

    def _redirect_path(self, file: FilePath, should_copy_content: bool = True) -> FilePath:
        """Return the path of the copy of `file`, or `file` itself if it needs no copy."""
        path = _resolve_path(file)
        if self.claim_path(path) or is_non_regular_file(path):
            return file
        with self._lock:
            if path not in self.redirected_paths:
                _require_writable(path)
                copy_name = f"{len(self.redirected_paths)}-{os.path.basename(path)}"
                copy_path = os.path.join(self._directory, copy_name)
                if os.path.isfile(path):
                    shutil.copyfile(path if should_copy_content else os.devnull, copy_path)
                self.redirected_paths[path] = copy_path
        return self.redirected_paths[path]

    def open_file(
        self,
        original: FileFunction,
        file: FilePath | int,
        mode: str = "r",
        *args: object,
        **kwargs: object,
    ) -> object:
        if not isinstance(file, int) and set(mode) & set("wax+"):
            file = self._redirect_path(file, should_copy_content="w" not in mode)
        elif not isinstance(file, int):
            file = self.redirected_paths.get(_resolve_path(file), file)
        return original(file, mode, *args, **kwargs)

    def open_descriptor(
        self,
        original: Callable[..., int],
        path: FilePath,
        flags: int,
        mode: int = 0o777,
        *,
        dir_fd: int | None = None,
    ) -> int:
        path, is_new = self._resolve_dir_fd(path, dir_fd), flags & os.O_EXCL and flags & os.O_CREAT
        has_copy = _resolve_path(path) in self.redirected_paths
        needs_copy = (flags & WRITE_FLAGS or has_copy) and not is_new
        descriptor = original(self._redirect_path(path) if needs_copy else path, flags, mode)
        self._descriptor_paths[descriptor] = _resolve_path(path)
        if is_new:
            self._add_created_path(path)
        return descriptor

    def get_status(
        self, original: FileFunction, path: FilePath | int = os.curdir, **kwargs: object
    ) -> object:
        """Return the status of the copy of `path`, so that `os.path.exists` sees each change."""
        follows_path = kwargs.get("dir_fd") is None and kwargs.get("follow_symlinks", True)
        if self.redirected_paths and follows_path and not isinstance(path, int):
            path = self.redirected_paths.get(_resolve_path(path), path)
        return original(path, **kwargs)

    def make_directory(
        self,
        original: FileFunction,
        path: FilePath,
        mode: int = 0o777,
        *,
        dir_fd: int | None = None,
    ) -> None:
        original(path := self._resolve_dir_fd(path, dir_fd), mode)
        self._add_created_path(path)

    def remove_file(
        self, original: FileFunction, path: FilePath, *, dir_fd: int | None = None
    ) -> None:
        path = self._resolve_dir_fd(path, dir_fd)
        if not os.path.islink(path):
            original(self._redirect_path(path, should_copy_content=False))
        elif self.is_created_by_replay(os.path.dirname(path)):
            original(path)

    def rename_path(self, original: FileFunction, src: FilePath, dst: FilePath) -> None:
        if not os.path.isdir(src):
            source = self._redirect_path(src)
            target = self._redirect_path(dst, should_copy_content=False)
            shutil.copyfile(source, target)  # They may be on two file systems.
            os.remove(source)
        elif self.is_created_by_replay(src) and not os.path.lexists(dst):
            original(src, dst)
            self._add_created_path(dst)
            old_prefix, new_directory = _resolve_path(src) + os.sep, _resolve_path(dst)
            self._created_paths |= {
                os.path.join(new_directory, path.removeprefix(old_prefix))
                for path in self._created_paths
                if path.startswith(old_prefix)
            }
        else:
            self._refuse_call(f"os.rename({os.fsdecode(src)!r})")

    def copy_file(
        self, original: FileFunction, src: FilePath, dst: FilePath, *options: object
    ) -> None:
        shutil.copyfile(
            self.redirected_paths.get(_resolve_path(src), src),
            self._redirect_path(dst, should_copy_content=False),
        )

    def set_metadata(
        self,
        original: FileFunction,
        path: FilePath | int,
        *args: object,
        dir_fd: int | None = None,
        **kwargs: object,
    ) -> None:
        """Set the mode or the times of the copy of `path`."""
        if not isinstance(path, int):
            path = self._redirect_path(self._resolve_dir_fd(path, dir_fd))
        original(path, *args, **kwargs)

    def remove_directory(
        self, original: FileFunction, path: FilePath, *, dir_fd: int | None = None
    ) -> None:
        if self.is_created_by_replay(path := self._resolve_dir_fd(path, dir_fd)):
            original(path)
