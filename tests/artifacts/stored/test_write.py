"""Writes an artifact of each job in `jobs.py`. It is run by hand, and is not part of the suite.

To store a release's artifacts, copy this directory to `/project`, and run there, with that
release: `pytest test_write.py`. The path keeps the machine's own paths out of the artifacts.
"""

import sys
from pathlib import Path

import cloudpickle
import jobs
import pytest

NAMES = [name.removeprefix("run_") for name in vars(jobs) if name.startswith("run_")]


@pytest.mark.parametrize("name", NAMES)
def test_job(request, name):
    Path("rates.txt").write_text("EUR 2\nGBP 3\n")
    libraries = [cloudpickle]
    is_on_spark = name.startswith("spark")
    session = request.getfixturevalue("oop_spark" if is_on_spark else "oop_sc")
    libraries += [sys.modules["pyspark.cloudpickle"]] if is_on_spark else []
    for library in libraries:  # As for a test module, which workers cannot import.
        library.register_pickle_by_value(jobs)
    getattr(jobs, f"run_{name}")(session)
