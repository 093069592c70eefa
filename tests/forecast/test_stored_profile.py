"""Tests of loading a profile that the first release wrote on Python 3.11 and Spark."""

import json
from pathlib import Path

from pytest_oop import Profile
from pytest_oop.forecast import profile_file

STORED_PROFILE = Path(__file__).with_name("format-1-spark.json")


def test_read_runs_maps_each_stored_key_to_its_field():
    (run,) = profile_file.read_runs(STORED_PROFILE)
    map_stage, reduce_stage = run.stages
    map_task, reduce_task = map_stage.tasks[0], reduce_stage.tasks[0]

    assert (run.backend, run.core_count, round(run.duration_seconds, 3)) == ("spark", 2, 2.727)
    assert (run.input_count, run.input_size) == (2, 40)
    assert (run.failed_stage_count, run.python_round_trip_seconds) == (1, 0.0335)
    assert (reduce_stage.name, reduce_stage.job_id) == ("collect at prof.py:5", 0)
    assert (reduce_stage.parent_indices, reduce_stage.has_python_tasks) == ((0,), True)
    assert round(reduce_stage.submission_time, 3) == 2.141
    assert (round(map_task.launch_time, 3), round(map_task.setup_seconds, 3)) == (0.763, 0.128)
    assert (map_task.work_seconds, map_task.input_count) == (1.215, 2)
    assert map_task.shuffle_write_bytes == 74
    assert reduce_task.shuffle_read_bytes == 37


def test_resaving_stored_profile_writes_same_json(tmp_path):
    Profile.load(STORED_PROFILE).save(tmp_path / "copy.json")

    expected = json.loads(STORED_PROFILE.read_text())
    assert json.loads((tmp_path / "copy.json").read_text()) == expected
