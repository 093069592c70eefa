"""Compatibility with other plugins, installed separately so that they do not affect this suite."""

import os
import sys

import pytest

from tests.installed.conftest import run_uv

pytestmark = pytest.mark.packaging


@pytest.fixture
def install_plugins(project, monkeypatch):
    def install_packages(*packages):
        directory = project.mkdir(".plugins")
        options = "--python", sys.executable, "--no-deps", "--target", directory
        run_uv("pip", "install", *options, *packages)
        monkeypatch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)
        monkeypatch.setenv("PYSPARK_PYTHON", sys.executable)

    return install_packages


ENGINE_SUITE = """
import pathlib, pytest
from hypothesis import given, settings, strategies as st
from pytest_oop import Context

def parse(text):
    return int(text)

def test_broken(oop_sc):
    oop_sc.parallelize(["1", "x"]).map(parse).sum()

def test_flaky(oop_sc):
    marker_file = pathlib.Path("marker_file")
    text = "1" if marker_file.exists() else marker_file.touch() or "first time"
    oop_sc.parallelize([text]).map(parse).sum()

@pytest.mark.oop_ignore(max_count=1)
def test_dirty(oop_sc):
    assert oop_sc.parallelize(["1", "y"]).map(parse).sum() == 1

@settings(deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(0, 100)))
def test_property(numbers):
    with Context("local[2]") as sc:
        sc.parallelize(numbers).map(lambda n: 1 / (n < 7)).collect()
"""


@pytest.mark.parametrize("options", [[], ["-n2"]], ids=["serial", "xdist"])
def test_capture_works_with_common_plugins_enabled_together(project, install_plugins, options):
    install_plugins("pytest-randomly", "pytest-rerunfailures")
    project.makepyfile(test_it=ENGINE_SUITE)

    result = project.run(
        *(sys.executable, "-m", "pytest", "-W", "error", "-p", "no:cacheprovider", *options),
        *("--randomly-seed=3", "--reruns=1", "--timeout=100", "--cov=.", "--oop-json=r.json"),
    )

    assert result.parseoutcomes() == {"passed": 2, "failed": 2, "rerun": 3}
    result.stdout.fnmatch_lines(["*index 1   'x'"])
    result.stdout.fnmatch_lines(["*index 0   7"])  # The example that Hypothesis has shrunk.
    assert sorted(os.listdir(project.path / "oop-artifacts")) == [
        "test_it-test_broken.oop",
        "test_it-test_dirty-ignored.oop",
        "test_it-test_property.oop",
    ]
    assert "first time" not in (project.path / "r.json").read_text()


SPARK_SUITE = """
from chispa import assert_df_equality
from pyspark.sql import functions as F

def parse_numbers(session):
    texts = session.createDataFrame([("1",), ("x",)], "text string")
    return texts.select(F.udf(lambda text: int(text), "long")("text").alias("n"))

def test_compared(spark_session):
    assert_df_equality(parse_numbers(spark_session), spark_session.createDataFrame([], "n long"))

def test_ignored(oop, spark_session):
    with oop.ignore(max_count=1):
        expected = spark_session.createDataFrame([(1,), (None,)], "n long")
        assert_df_equality(parse_numbers(spark_session), expected)

def test_rdd(spark_context):
    spark_context.parallelize(["y"]).map(int).sum()
"""


@pytest.mark.spark
def test_capture_works_with_pytest_spark_fixtures_and_chispa(project, install_plugins):
    install_plugins("pytest-spark", "findspark", "chispa", "prettytable", "wcwidth")
    project.makeini("[pytest]\nspark_options = spark.sql.catalogImplementation: in-memory")
    project.makepyfile(test_it=SPARK_SUITE)

    result = project.run_pytest("--oop")

    result.assert_outcomes(passed=1, failed=2)
    result.stdout.fnmatch_lines(["E * text='x'", "E * index 0   'y'"])
