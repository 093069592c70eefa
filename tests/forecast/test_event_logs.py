"""Tests of loading intact and corrupted event logs that a real Spark wrote."""

import gzip
import shutil
import subprocess
import sys
from compression import zstd

import pytest

from pytest_oop.forecast.errors import CannotForecast
from pytest_oop.forecast.profile import Profile

pytestmark = [pytest.mark.spark, pytest.mark.xdist_group("event-logs")]

SECRET = "hunter2-5d41402abc"
SPARK_SCRIPT = f"""
import os, sys, time
from pyspark import SparkConf, SparkContext

os.environ["PYSPARK_PYTHON"] = sys.executable
for name, settings in {{
    "default": {{}},
    "plain": {{"compress": "false", "rolling.enabled": "false"}},
    "zstd": {{"compress": "true", "rolling.enabled": "false"}},
    "lz4": {{"compress": "true", "compression.codec": "lz4", "rolling.enabled": "false"}},
    "snappy": {{"compress": "true", "compression.codec": "snappy", "rolling.enabled": "true"}},
    "rolled": {{"compress": "false", "rolling.enabled": "true", "rolling.maxFileSize": "10m"}},
}}.items():
    os.mkdir(name)
    conf = SparkConf().set("spark.ui.enabled", "false").set("spark.executorEnv.WORD", "{SECRET}")
    conf.set("spark.python.daemon.module", "oop_engine.executor.daemon")  # Starts faster.
    for key, value in {{"enabled": "true", "dir": name, **settings}}.items():
        conf.set("spark.eventLog." + key, value)
    with SparkContext("local[2,2]", conf=conf) as sc:
        sc.setJobDescription("{SECRET}" + "." * 4_500_000 * (name == "rolled"))

        def fail_first_attempt(number):
            from pyspark import TaskContext

            time.sleep(0.01)
            return number % 2, 1 // (number or TaskContext.get().attemptNumber())

        to_pair = fail_first_attempt if name == "plain" else lambda n: (n, n)
        sc.parallelize(range(3), 3).map(to_pair).groupByKey(2).count()
"""


@pytest.fixture(scope="module")
def log_root(tmp_path_factory):
    directory = tmp_path_factory.mktemp("logs")
    (directory / "job.py").write_text(SPARK_SCRIPT)
    subprocess.run([sys.executable, "job.py"], cwd=directory, check=True, capture_output=True)
    return directory


@pytest.fixture(scope="module")
def plain_log(log_root):
    return next((log_root / "plain").glob("local-*")).read_bytes()


@pytest.mark.parametrize("log_format", ["default", "plain", "zstd", "lz4", "snappy", "rolled"])
def test_event_log_loads_in_each_spark_format(log_root, log_format, run_forecast):
    (run,) = Profile.load(log_root / log_format).runs
    stage_shapes = [(len(stage.tasks), stage.parent_indices) for stage in run.stages]
    assert stage_shapes == [(3, ()), (2, (0,))]
    assert run.stages[0].name.startswith("groupByKey at job.py:")
    assert (run.core_count, run.failed_stage_count) == (2, 0)
    status, output = run_forecast(
        log_root / log_format, "--workers", "1..4", "--scale", "10", "--sla", "1d"
    )
    assert (status, output[-3:]) == (0, " 1\n")


def test_event_log_loads_when_zipped_gzipped_or_reencoded(log_root, plain_log, tmp_path):
    archive = shutil.make_archive(tmp_path / "eventLogs", "zip", log_root / "default")
    assert Profile.load(archive).runs == Profile.load(log_root / "default").runs
    for data in (
        gzip.compress(plain_log),
        plain_log.decode().replace("\n", "\r\n").encode("utf-16"),
    ):
        (tmp_path / "log").write_bytes(data)
        assert Profile.load(tmp_path / "log").runs == Profile.load(log_root / "plain").runs


def test_saved_profile_omits_environment_and_paths(log_root, plain_log, tmp_path):
    assert SECRET.encode() in plain_log
    Profile.load(log_root / "plain").save(tmp_path / "profile.json")
    profile_text = (tmp_path / "profile.json").read_text()
    assert SECRET not in profile_text
    assert str(log_root) not in profile_text


def remove_lines_containing(substring):
    return lambda data: b"".join(line for line in data.splitlines(True) if substring not in line)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: data[:-20], r"line \d+ is not a whole event"),
        (remove_lines_containing(b"ApplicationEnd"), "cut short"),
        (remove_lines_containing(b'"Index":1,'), "2 of the 3 tasks of stage 0"),
        (remove_lines_containing(b"StageSubmitted"), "never starts"),
        (lambda data: data.replace(b"Launch Time", b"Lunch Time"), "lacks 'Launch Time'"),
        (lambda data: data.replace(b'Run Time":', b'Run Time":-'), "negative"),
        (lambda data: data.replace(SECRET.encode(), SECRET.encode() + b'"'), "not a whole event"),
        (lambda data: data + data, "several applications"),
        (lambda data: zstd.compress(data)[:-300], "damaged|empty"),
        (lambda data: zstd.compress(data)[:50] + bytes(5000), "damaged|empty"),
        (lambda data: b"ZV\x01" + data, "lzf is not read"),
    ],
)
def test_corrupted_event_log_raises_descriptive_error(plain_log, tmp_path, corrupt, message):
    (tmp_path / "log").write_bytes(corrupt(plain_log))
    with pytest.raises(CannotForecast, match=message) as excinfo:
        Profile.load(tmp_path / "log")
    assert SECRET not in str(excinfo.value)


@pytest.mark.parametrize("log_format", ["zstd", "lz4", "snappy"])
def test_truncated_compressed_log_raises_at_any_length(log_root, log_format, tmp_path):
    data = next((log_root / log_format).rglob("[el]*.[zls][szn]*")).read_bytes()
    for length in range(1, len(data) - 500, 997):
        (tmp_path / "log").write_bytes(data[:length])
        with pytest.raises(CannotForecast):
            Profile.load(tmp_path / "log")


def test_rolled_log_error_names_missing_part(log_root, tmp_path):
    directory = shutil.copytree(log_root / "rolled", tmp_path / "rolled")
    assert len(list(directory.rglob("events_*"))) > 1
    next(directory.rglob("events_1_*")).unlink()
    with pytest.raises(CannotForecast, match="part 1 is missing"):
        Profile.load(directory)


def test_directory_with_multiple_logs_raises(log_root):
    with pytest.raises(CannotForecast, match="name one application's event log"):
        Profile.load(log_root)
