"""Writes an artifact of each shape in `row_failures.py`. Run it by hand, like `test_write.py`."""

from pathlib import Path

import pytest
import row_failures

from pytest_oop.artifacts.artifact_store import ArtifactStore
from pytest_oop.reports.entry_builder import save_failures

NAMES = [name.removeprefix("fail_") for name in vars(row_failures) if name.startswith("fail_")]


@pytest.mark.parametrize("name", [*NAMES, "explanation"])
def test_job(request, oop, name):
    if name != "explanation":
        getattr(row_failures, f"fail_{name}")()
    store, explanation = ArtifactStore(Path("oop-artifacts")), row_failures.build_explanation()
    list(save_failures(None, None, store, request.node.nodeid, explanation=explanation))
