"""Timing, subprocess and output helpers that the benchmarks share."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parent.parent


def time_call(function):
    """Return the wall-clock seconds of one call of `function`."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def time_interleaved(functions, round_count, aggregate=min):
    """Return `aggregate` of the durations of each of `functions`, by name.

    Each of the `round_count` rounds calls every function once, so that a change in machine load
    affects all of them.
    """
    durations_by_name = {name: [] for name in functions}
    for _ in range(round_count):
        for name, function in functions.items():
            durations_by_name[name].append(time_call(function))
    return {name: aggregate(durations) for name, durations in durations_by_name.items()}


def run_python(*arguments, check=True, executable=sys.executable):
    """Run `executable` with `arguments` and return its stdout."""
    command = [executable, *arguments]
    process = subprocess.run(command, input="", capture_output=True, text=True)
    assert not (check and process.returncode), process.stdout + process.stderr
    return process.stdout


@contextmanager
def use_temporary_directory():
    """Change to a temporary directory and yield it. Enable bytecode caching, as users have it."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "fixtures")])
    os.environ["PYSPARK_PYTHON"] = sys.executable
    sys.path[:0] = [str(ROOT), str(ROOT / "fixtures")]
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        try:
            yield Path(directory)
        finally:
            os.chdir(ROOT)


def print_table(header, rows):
    print(f"| {' | '.join(header)} |\n|{' --- |' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()


def create_spark_session(**settings):
    from pyspark.sql import SparkSession

    defaults = {"spark.ui.showConsoleProgress": "false", "spark.log.level": "ERROR"}
    return SparkSession.builder.master("local[2]").config(map=defaults | settings).getOrCreate()
