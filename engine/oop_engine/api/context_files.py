"""`Context` methods that distribute files to the workers."""

import importlib
import os

from oop_engine.errors import MissingInput, OopError, convert_write_errors
from oop_engine.runtime.formats.input_splits import convert_path_to_url, parse_local_path
from oop_engine.runtime.scheduler.context_state import ContextState


class ContextFilesMixin:
    """The `Context` methods that add and list files, Python packages and archives."""

    PACKAGE_EXTENSIONS = (".zip", ".egg", ".jar")

    _state: ContextState
    _files: dict[str, str]
    _archives: list[str]

    @property
    def listFiles(self) -> list[str]:
        return [convert_path_to_url(path) for path in self._files.values()]

    @property
    def listArchives(self) -> list[str]:
        return [convert_path_to_url(path) for path in self._archives]

    def _prepare_destination(self, source: str, name: str) -> str:
        if not os.path.exists(source):
            raise MissingInput(f"file {source} does not exist")
        root_directory = os.path.join(self._state.directory, "files")
        with convert_write_errors(root_directory):
            os.makedirs(root_directory, mode=0o700, exist_ok=True)
        self._state.add_to_sys_path(root_directory)
        return os.path.join(root_directory, name)

    def addFile(self, path: str, recursive: bool = False) -> None:
        import shutil

        source = os.path.abspath(parse_local_path(path, "addFile"))
        name = os.path.basename(source)
        destination = self._prepare_destination(source, name)
        if os.path.isdir(source) and not recursive:
            raise OopError(f"{source} is a directory: pass recursive=True")
        if self._files.get(name, source) != source:
            raise OopError(f"a file named {name} was already added from {self._files[name]}")
        if name not in self._files:
            with convert_write_errors(destination):
                (shutil.copytree if os.path.isdir(source) else shutil.copy)(source, destination)
            self._files[name] = source
            importlib.invalidate_caches()

    def addPyFile(self, path: str) -> None:
        self.addFile(path)
        if path.lower().endswith(self.PACKAGE_EXTENSIONS):
            self._state.add_to_sys_path(
                os.path.join(self._state.directory, "files", os.path.basename(path))
            )

    def addArchive(self, path: str) -> None:
        import shutil

        archive_path, _, alias = parse_local_path(path, "addArchive").partition("#")
        source = os.path.abspath(archive_path)
        destination = self._prepare_destination(source, os.path.basename(alias or source))
        if source.endswith((".zip", ".jar")):
            shutil.unpack_archive(source, destination, "zip")
        else:
            shutil.unpack_archive(source, destination, filter="data")
        self._archives.append(source)
