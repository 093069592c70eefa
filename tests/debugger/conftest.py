import shutil
from pathlib import Path

import pytest

SAMPLE_DIRECTORY = Path(__file__).parents[2] / "fixtures" / "oop_samples"


@pytest.fixture
def copy_sample(project):
    """Return a function that copies the sample module `name` into `project` for editing."""
    return lambda name: shutil.copy(SAMPLE_DIRECTORY / f"{name}.py", project.path)


@pytest.fixture
def edit_file(project):
    """Return a function that replaces `old` with `new` in `file` of `project`."""

    def replace_text(file, old, new):
        path = project.path / file
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    return replace_text
