"""Tests of profiling real jobs.

A sleep gives a lower bound on the task time, so no test depends on the machine's load.
"""

import re
import sys
import time
from operator import add
from pathlib import Path

import pytest

from pytest_oop.forecast.errors import CannotForecast
from pytest_oop.forecast.profile import Profile


def sleep_and_pair(number):
    time.sleep(0.002)
    return number % 5, 1


def run_pipeline(sc, size=40):
    return sc.parallelize(range(size), 4).map(sleep_and_pair).reduceByKey(add, 2).collect()


@pytest.fixture(params=["local", pytest.param("inline", marks=pytest.mark.oop_inline)])
def sc(oop_sc):
    return oop_sc


def test_profile_records_stages_tasks_records_and_bytes(oop, sc):
    run_pipeline(sc)
    with oop.profile() as profile:
        run_pipeline(sc)
        sc.parallelize(range(3), 1).count()
    run_pipeline(sc)
    (run,) = profile.runs
    map_stage, reduce_stage, _ = run.stages
    dependencies = [(stage.job_id, stage.parent_indices) for stage in run.stages]
    assert dependencies == [(0, ()), (0, (0,)), (1, ())]
    assert [task.input_count for task in map_stage.tasks] == [10] * 4
    assert sum(task.input_count for task in reduce_stage.tasks) == 20
    written_bytes = sum(task.shuffle_write_bytes for task in map_stage.tasks)
    assert written_bytes == sum(task.shuffle_read_bytes for task in reduce_stage.tasks) > 0
    assert min(task.work_seconds for task in map_stage.tasks) >= 0.02
    assert (run.backend, run.input_count) == ("local", 43)
    assert map_stage.name.startswith("map(sleep_and_pair)")
    assert profile.forecast(workers=1, scale=100).seconds >= 8


def test_run_size_defaults_to_input_record_count(oop, oop_sc, tmp_path):
    profile = oop.profile()
    for size in (20, 80):
        with profile:
            numbers = oop_sc.parallelize(range(size), 2).map(sleep_and_pair).cache()
            numbers.count(), numbers.count()
    assert [run.input_count for run in profile.runs] == [20, 80]
    profile.save(tmp_path / "new" / "profile.json")
    loaded = Profile.load(tmp_path / "new" / "profile.json")
    assert loaded.runs == profile.runs
    assert loaded.forecast(8, 10) == profile.forecast(8, 10)
    assert "one input size" not in str(loaded.forecast())


def test_profile_discards_raising_run_and_notes_caught_failure(oop, oop_sc):
    profile = oop.profile()
    with oop.raises(ValueError), profile:
        oop_sc.parallelize(["x"]).map(int).collect()
    assert profile.runs == ()
    with profile:
        run_pipeline(oop_sc)
        with oop.raises(ValueError):
            oop_sc.parallelize(["x"]).map(int).collect()
    assert "1 stage did not succeed" in str(profile.forecast())


def test_nested_profile_raises(oop):
    with oop.profile(), pytest.raises(CannotForecast, match="nested"), oop.profile():
        pass


def test_saved_profile_redacts_secret_in_stage_name(oop, oop_sc, monkeypatch, tmp_path):
    monkeypatch.setenv("API_TOKEN", "s3cr3t-4f9a77")

    def fetch(number):
        return number

    fetch.__name__ = "fetch s3cr3t-4f9a77"
    with oop.profile() as profile:
        oop_sc.range(4).map(fetch).count()
    profile.save(tmp_path / "profile.json")
    text = (tmp_path / "profile.json").read_text()
    assert "map(fetch " in text
    assert "s3cr3t" not in text


def test_profile_records_stages_tasks_and_bytes_on_spark(spark):
    sc = spark.sparkContext
    with Profile(size=40) as profile:
        assert sorted(run_pipeline(sc)) == [(key, 8) for key in range(5)]
    (run,) = profile.runs
    map_stage, reduce_stage = run.stages
    assert (run.backend, run.core_count, run.input_size) == ("spark", 2, 40)
    assert (len(map_stage.tasks), len(reduce_stage.tasks)) == (4, 2)
    assert reduce_stage.parent_indices == (0,)
    written_bytes = sum(task.shuffle_write_bytes for task in map_stage.tasks)
    assert written_bytes == sum(task.shuffle_read_bytes for task in reduce_stage.tasks) > 0
    assert min(task.work_seconds for task in map_stage.tasks) >= 0.02
    assert map_stage.has_python_tasks
    assert run.python_round_trip_seconds > 0
    assert reduce_stage.end_time <= run.duration_seconds + 0.001


def test_dataframe_profile_does_not_start_python_workers(spark):
    with Profile() as profile:
        spark.range(100_000).selectExpr("id % 7 AS key").groupBy("key").count().collect()
    (run,) = profile.runs
    assert (run.input_count, len(run.stages), run.python_round_trip_seconds) == (100_000, 2, None)


def test_profile_of_jobs_on_both_engines_raises(spark):
    from pytest_oop import Context

    with Context("local[1]") as local, pytest.raises(CannotForecast, match="both"), Profile():
        local.range(1).count(), spark.range(1).count()


@pytest.mark.spark
def test_profile_on_spark_connect_suggests_event_logs(project):
    script = project.makepyfile(
        """
        import os, socket
        from pyspark.sql import SparkSession
        from pytest_oop import Profile, Unsupported

        server = socket.create_server(("127.0.0.1", 0))  # A session connects only when used.
        SparkSession.builder.remote(f"sc://127.0.0.1:{server.getsockname()[1]}").create()
        try:
            with Profile():
                pass
        except Unsupported as error:
            print(error, flush=True)
        os._exit(0)
        """
    )
    result = project.run(sys.executable, script, timeout=60)
    result.stdout.fnmatch_lines(["Spark Connect*event log*"])


def test_documentation_examples_pass(project):
    documentation = (Path(__file__).parents[2] / "docs" / "forecast.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", documentation, re.DOTALL)
    project.makepyfile(**{f"test_{number}": code for number, code in enumerate(examples)})
    project.run_pytest().assert_outcomes(passed=sum(code.count("def test_") for code in examples))


def test_profile_on_spark_is_unaffected_by_capture(spark, oop):
    with oop.profile() as profile:
        run_pipeline(spark.sparkContext)
    map_stage, reduce_stage = profile.runs[0].stages
    assert map_stage.name.startswith("reduceByKey at ")
    assert (len(map_stage.tasks), reduce_stage.parent_indices) == (4, (0,))
