"""`pytest-oop run` executes a script with the semantics of `python script.py`."""

import json

import pytest

SCRIPT_PREFIX = """
import os, sys, tempfile, threading
from pytest_oop import Context

def parse(row):
    raise ValueError(f"bad {row}")

def job():
    with Context("local[1]") as sc:
        sc.parallelize([{"password": "planted" + "Row7"}]).map(parse).count()
"""


@pytest.fixture
def run_script(project):
    def run_script(body, *options, arguments=()):
        project.makepyfile(job=SCRIPT_PREFIX + body)
        return project.run_cli("run", *options, "job.py", *arguments)

    return run_script


def test_run_without_job_retains_previous_artifact(project, run_script):
    run_script("job()")
    assert (run_script("sys.exit(3)").ret, run_script("syntax error").ret) == (3, 1)
    assert (project.path / "oop-artifacts/job.oop").exists()
    run_script("Context('local[1]').range(1).count()")
    assert not (project.path / "oop-artifacts/job.oop").exists()


def test_outputs_use_initial_directory_after_chdir(project, run_script):
    result = run_script(
        "with tempfile.TemporaryDirectory() as directory:\n    os.chdir(directory)\n    job()",
        "--json=report.json",
    )
    result.stderr.fnmatch_lines(["debug it:  pytest-oop debug oop-artifacts/job.oop"])
    assert json.loads((project.path / "report.json").read_text())["entries"]


def test_failure_in_thread_is_redacted(run_script):
    result = run_script("thread = threading.Thread(target=job)\nthread.start(), thread.join()")
    assert "<redacted>" in result.stderr.str() and "plantedRow7" not in result.stderr.str()


def test_harness_stays_open_until_threads_end(run_script):
    body = """
from concurrent.futures import ThreadPoolExecutor

def count_numbers():
    threading.main_thread().join()
    print("GOT", Context("local[1]").parallelize("1x").map(int).count())

(idle_executor := ThreadPoolExecutor()).submit(int)
threading.Thread(target=count_numbers).start()
"""
    assert run_script(body, "--ignore=1").outlines == ["GOT 1"]


@pytest.mark.parametrize("arguments", [["--", "a"], ["a", "--"], ["--"], ["--dir", "a"]])
def test_script_receives_arguments_unchanged(run_script, arguments):
    assert run_script("print(sys.argv[1:])", arguments=arguments).outlines == [str(arguments)]


def test_reentered_harness_saves_only_new_failures(tmp_path, oop_sc):
    from pytest_oop import Harness, load

    harness = Harness(dir=tmp_path, ignore="1")
    for text in "xy":
        with harness:
            oop_sc.parallelize([text]).map(int).count()
    assert [load(path).records for path in harness.artifacts] == [["x"], ["y"]]
