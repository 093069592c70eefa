"""Manages the artifact directory: names its files, and tracks which ones may be replaced."""

import hashlib
import itertools
import os
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from oop_engine.staging import PathInUseError, remove_abandoned_staging
from pytest_oop.artifacts.atomic_file import open_atomic_file

if TYPE_CHECKING:
    from oop_engine.driver.manifest import Manifest

MAX_STEM_LENGTH = 100
_MARKER_PREFIX = b"pytest-oop "
_MARKER_SIZE = len(_MARKER_PREFIX) + 32


def build_file_stem(owner: str) -> str:
    """Return the file stem for `owner`: `test_a-test_sum` for `tests/test_a.py::test_sum`."""
    file, _, test = owner.partition("::")
    name = "-".join(filter(None, [Path(file).stem, test.replace("::", "-")]))
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip("-.")[:MAX_STEM_LENGTH] or "job"


def _hash_text(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16].encode()


def _build_owner_marker(path: Path, owner_key: bytes) -> bytes:
    """Return the zip comment, at the end of the file, that records its `path` and `owner_key`."""
    return _MARKER_PREFIX + _hash_text(os.path.realpath(path)) + owner_key


def _read_owner_key(path: Path) -> bytes | None:
    """Return the owner key of the file that this package wrote at `path`, or else `None`.

    A copied or downloaded artifact has another path in its marker, and belongs to the user.
    """
    if path.is_file():  # Opening a FIFO would block.
        with suppress(OSError), path.open("rb") as file:
            file.seek(-_MARKER_SIZE, os.SEEK_END)
            marker = file.read()
            return marker[-16:] if marker == _build_owner_marker(path, marker[-16:]) else None
    return None


class ArtifactStore:
    """The artifacts in `directory`. Each has an owner: the test or script that saved it."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._written_paths: dict[bytes | None, list[Path]] = {}

    @cached_property
    def _existing_paths(self) -> dict[bytes | None, list[Path]]:
        paths_by_owner: dict[bytes | None, list[Path]] = {}
        with suppress(OSError):
            for path in self.directory.glob("*.oop"):
                paths_by_owner.setdefault(_read_owner_key(path), []).append(path)
            remove_abandoned_staging(self.directory)
        return paths_by_owner

    def clear_artifacts(self, owner: str) -> None:
        """Remove the artifacts that earlier runs of `owner` saved, but none of its current run."""
        if self._existing_paths:
            owner_key = _hash_text(owner)
            current_paths = self._written_paths.get(owner_key, ())
            for path in self._existing_paths.pop(owner_key, ()):
                if path not in current_paths and _read_owner_key(path) == owner_key:
                    with suppress(OSError):
                        path.unlink()

    def start_run(self, owner: str) -> None:
        """Make the artifacts that `owner` has saved so far belong to an earlier run."""
        owner_key = _hash_text(owner)
        if paths := self._written_paths.pop(owner_key, None):
            self._existing_paths.setdefault(owner_key, []).extend(paths)

    def save_artifact(
        self, manifest: Manifest, owner: str, suffix: str = "", has_duplicate_stem: bool = False
    ) -> Path:
        """Write `manifest` under an unused file name, and return its path.

        `has_duplicate_stem` means that another owner has the same stem, so the name needs a hash.
        """
        from pytest_oop.artifacts import archive

        owner_key, stem = _hash_text(owner), build_file_stem(manifest.test)
        hashed_stem = f"{stem}-{owner_key[-8:].decode()}"
        numbered_names = (f"{hashed_stem}{suffix}-{number}" for number in itertools.count(2))
        names = itertools.chain(
            [] if has_duplicate_stem else [stem + suffix], [hashed_stem + suffix], numbered_names
        )
        path = self.directory / f"{next(names)}.oop"
        while True:
            try:
                with open_atomic_file(path, should_replace=False) as file:
                    archive.write_artifact(file, manifest, _build_owner_marker(path, owner_key))
            except PathInUseError:
                path = self.directory / f"{next(names)}.oop"
            except archive.ArtifactTooLargeError:
                manifest = _halve_manifest(manifest)
            else:
                self._written_paths.setdefault(owner_key, []).append(path)
                return path


def _halve_manifest(manifest: Manifest) -> Manifest:
    """Return `manifest` with half of each group's records and snapshots, to fit the size limits."""
    groups = tuple(
        group._replace(
            failed_records=group.failed_records[: max(1, len(group.failed_records) // 2)],
            deltas=group.deltas[: len(group.deltas) // 2],
            snapshot_origins=group.snapshot_origins[: len(group.deltas) // 2 + 1],
        )
        for group in manifest.groups
    )
    if groups == manifest.groups:
        raise OSError("the artifact exceeds the size limit even with one record per group")
    return manifest._replace(groups=groups)
