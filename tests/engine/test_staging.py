"""Atomic creation of output directories, artifacts and reports."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from oop_engine.staging import PathInUseError, remove_abandoned_staging, stage_path
from pytest_oop import OutputExists
from pytest_oop.artifacts.artifact_store import ArtifactStore

KILLED_WRITER_SOURCE = """
import os, signal, sys
from oop_engine.staging import stage_path

with stage_path(sys.argv[1], should_replace=False) as directory:
    os.mkdir(directory)
    with open(os.path.join(directory, "part-00007"), "w") as file:
        file.write("stale")
    signal.raise_signal(signal.SIGTERM)
"""


def run_killed_writer(path):
    completed = subprocess.run([sys.executable, "-c", KILLED_WRITER_SOURCE, path], check=False)
    assert completed.returncode == -signal.SIGTERM
    assert not path.exists() and os.listdir(path.parent)


def test_rerun_of_killed_write_removes_its_files(oop_sc, tmp_path):
    run_killed_writer(tmp_path / "out")
    oop_sc.range(4, numSlices=2).saveAsTextFile(str(tmp_path / "out"))
    assert os.listdir(tmp_path) == ["out"]
    assert sorted(os.listdir(tmp_path / "out")) == ["_SUCCESS", "part-00000", "part-00001"]


def test_artifact_store_removes_files_of_killed_save(tmp_path):
    run_killed_writer(tmp_path / "job.oop")
    ArtifactStore(tmp_path).clear_artifacts("job.py")
    assert os.listdir(tmp_path) == []


def test_interrupted_commit_leaves_no_output(oop_sc, tmp_path, monkeypatch):
    def interrupt_rename(source, destination):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", interrupt_rename)
    with pytest.raises(KeyboardInterrupt):
        oop_sc.range(4).saveAsTextFile(str(tmp_path / "out"))
    assert os.listdir(tmp_path) == []


def test_output_directory_created_during_job_is_not_modified(oop_sc, tmp_path):
    rdd = oop_sc.range(1).map(lambda _: (tmp_path / "out" / "other").mkdir(parents=True))
    with pytest.raises(OutputExists, match=r"output directory .*out already exists"):
        rdd.saveAsTextFile(str(tmp_path / "out"))
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "other"]


def test_running_writer_keeps_its_path_and_its_files(tmp_path):
    with stage_path(tmp_path / "out", should_replace=False) as staged_path:
        Path(staged_path).write_text("first")
        remove_abandoned_staging(tmp_path)
        with (
            pytest.raises(PathInUseError, match="already being written"),
            stage_path(tmp_path / "out", should_replace=False),
        ):
            pass
    assert (tmp_path / "out").read_text() == "first"


def test_replacing_writers_run_one_at_a_time(tmp_path):
    counter_path = tmp_path / "counter"
    counter_path.write_text("0")

    def increment_counter(_):
        with stage_path(counter_path, should_replace=True) as staged_path:
            Path(staged_path).write_text(str(int(counter_path.read_text()) + 1))

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(increment_counter, range(100)))
    assert (counter_path.read_text(), os.listdir(tmp_path)) == ("100", ["counter"])
