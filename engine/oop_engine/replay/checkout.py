"""Maps the paths in an artifact to the checkout that contains the working directory."""

import os
from collections.abc import Collection, Iterator
from contextvars import ContextVar
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class Checkout(NamedTuple):
    """A local `directory` that corresponds to `saved_directory` in the run that failed."""

    saved_directory: PurePosixPath
    directory: Path

    def relocate_path(self, saved_path: str) -> str | None:
        """Return the local counterpart of `saved_path`, or `None` if it is outside the checkout."""
        path = _parse_saved_path(saved_path)
        if not path.is_relative_to(self.saved_directory):
            return None
        return str(self.directory / path.relative_to(self.saved_directory))

    def count_files(self, saved_files: Collection[str]) -> int:
        return sum(os.path.isfile(self.relocate_path(file) or "") for file in saved_files)


current_checkout: ContextVar[Checkout | None] = ContextVar("current_checkout", default=None)


def _parse_saved_path(path: str) -> PurePosixPath:
    return PurePosixPath(path.replace("\\", "/"))


def find_checkout(saved_root: str, saved_files: Collection[str]) -> Checkout | None:
    """Return the checkout around the working directory that has the most of `saved_files`.

    If there is none, return that of `saved_root`, the run's working directory, if it has any.
    """
    root = _parse_saved_path(saved_root)
    candidates = [
        Checkout(saved_directory, directory)
        for directory in _iter_enclosing_directories()
        for saved_directory in (root, *root.parents)
        # A common ancestor of two checkouts would map every file to the one that ran.
        if saved_directory == root or str(saved_directory) != directory.as_posix()
    ]
    best_match = max(candidates, key=lambda checkout: checkout.count_files(saved_files))
    fallback = Checkout(root, Path(saved_root))
    return next((c for c in (best_match, fallback) if c.count_files(saved_files)), None)


def _iter_enclosing_directories() -> Iterator[Path]:
    """Yield the working directory and its parents, up to the root of a Git work tree."""
    for directory in (Path.cwd(), *Path.cwd().parents):
        yield directory
        if os.path.exists(directory / ".git"):
            return


def list_candidate_paths(file: str) -> list[str]:
    """Return the local paths at which the saved `file` may be, best first.

    Outside `current_checkout`, they are `file` and each suffix of it in the working directory.
    """
    checkout = current_checkout.get()
    if relocated_path := checkout and checkout.relocate_path(file):
        return [relocated_path]
    parts = file.replace("\\", "/").split("/")
    return [file, *(os.path.abspath(os.path.join(*parts[n:])) for n in range(1, len(parts)))]
