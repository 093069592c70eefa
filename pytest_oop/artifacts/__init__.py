"""Saves `Failures` to `.oop` files, and loads them."""

import os

from oop_engine.driver.failures import Failures
from oop_engine.driver.manifest import restore_failures
from pytest_oop.artifacts.archive import BadArtifact, read_artifact

__all__ = ["BadArtifact", "load"]


def load(path: str | os.PathLike[str]) -> Failures:
    """Return the failures that the artifact at `path` contains.

    Accessing their records or errors, or calling `replay`, unpickles data, which can run arbitrary
    code: load only artifacts that you trust.
    """
    return restore_failures(read_artifact(path, with_pickles=True))
