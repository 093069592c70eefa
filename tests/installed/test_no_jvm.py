"""Unmodified suites run without Java: on the full PySpark package, and on its client with Sail."""

import re
import sys

import pytest

from tests.conftest import REPOSITORY_ROOT

pytestmark = [pytest.mark.packaging, pytest.mark.xdist_group("installed")]

NO_SAIL_ERROR = (
    "pytest_oop.OopError: DataFrames without a JVM need Sail, and Sail needs Python 3.14"
)

LIBRARY = """
from pyspark import SparkContext, SparkFiles, TaskContext
from pyspark.rdd import RDD

def add_partition_id(word):
    return word, TaskContext.get().partitionId()
"""

RDD_SUITE = """
import unittest
from operator import add
from unittest import mock

import findspark
findspark.init()

import pyspark, pytest
from py4j.protocol import Py4JJavaError
from pyspark import AccumulatorParam, SparkConf, SparkContext, SQLContext, StorageLevel
from pyspark.errors import PythonException
from pyspark.rdd import RDD, portable_hash
from pyspark.resultiterable import ResultIterable
from pyspark.sql import SparkSession

import library

MODULE_SC = SparkContext.getOrCreate(conf=SparkConf().setMaster("local[2]").setAppName("suite"))
MODULE_SC.stop()


class PerTest(unittest.TestCase):
    def setUp(self):
        self.sc = SparkContext("local[4]", "test")
        log4j = self.sc._jvm.org.apache.log4j
        log4j.LogManager.getLogger("org").setLevel(log4j.Level.ERROR)

    def tearDown(self):
        self.sc.stop()
        self.sc._jvm.System.clearProperty("spark.driver.port")
        assert SparkContext._active_spark_context is None

    def test_order(self):
        rdd = self.sc.parallelize("b a c a".split()).persist(StorageLevel.MEMORY_ONLY)
        counts = rdd.map(lambda w: (w, 1)).reduceByKey(add, partitionFunc=portable_hash)
        assert isinstance(counts, RDD) and isinstance(rdd.groupBy(len).first()[1], ResultIterable)
        self.assertEqual(counts.sortBy(lambda p: -p[1]).collect(), [("a", 2), ("b", 1), ("c", 1)])
        self.assertEqual(rdd.map(library.add_partition_id).values().collect(), [0, 1, 2, 3])

    def test_callable_records(self):
        self.assertEqual(self.sc.parallelize([lambda: mock.ANY]).map(lambda f: f()).collect(), [1])

    def test_errors(self):
        for error_type in (Py4JJavaError, PythonException):
            with self.assertRaisesRegex(error_type, "ZeroDivisionError"):
                self.sc.range(1).map(lambda n: 1 / n).count()
        with self.assertRaisesRegex(Py4JJavaError, "absent"):
            self.sc.textFile("absent").count()
        assert SQLContext(self.sc).sparkSession.sparkContext is self.sc
        with self.assertRaisesRegex(Exception, "_jvm.java.util.UUID.randomUUID is not supported"):
            self.sc._jvm.java.util.UUID.randomUUID()


def test_session():
    with SparkSession.builder.master("local[3]").config("spark.sql.x", "1").getOrCreate() as spark:
        spark.conf.set("spark.sql.shuffle.partitions", "1")
        spark.sparkContext.setLogLevel("WARN")
        assert isinstance(spark, SparkSession) and SparkSession.builder.getOrCreate() is spark
        assert spark.sparkContext.range(4).getNumPartitions() == 3
        spark.conf.set("spark.shop.password", "set-on-the-session")
        with pytest.raises(Py4JJavaError, match="ada/<redacted>") as raised:
            spark.sparkContext.parallelize(["ada/set-on-the-session"]).map(int).sum()
        assert "invalid literal" in raised.value.java_exception.getMessage()


def test_failing():
    SparkContext.getOrCreate().parallelize(["1", "x"]).map(int).sum()
"""

DATAFRAME_SUITE = """
import time, pandas as pd, pytest
from pyspark.errors import PythonException
from pyspark.sql import SparkSession, functions as F
from pyspark.sql.types import LongType
from pytest_oop import SKIP, IgnoreLimitExceeded, Unsupported, handle

@F.udf(LongType())
def parse_number(text):
    return int(text)

@F.pandas_udf(LongType())
def parse_numbers(texts: pd.Series) -> pd.Series:
    return texts.map(int)

ROWS = [("1",), ("x",), ("2",), ("y",)]

def test_own_session():
    spark = SparkSession.builder.getOrCreate()
    assert F.udf(abs, "long").returnType == LongType()
    frame = spark.sparkContext.parallelize(ROWS).toDF(["text"])
    with pytest.raises(Unsupported, match="DataFrame.rdd"):
        frame.rdd
    with pytest.raises(PythonException, match="text='[xy]'"):
        frame.select(parse_number("text")).collect()

@pytest.mark.parametrize("fn", [parse_number, parse_numbers])
def test_ignore_policy(oop, oop_spark, fn, tmp_path):
    query = oop_spark.createDataFrame(ROWS, ["text"]).select(fn("text").alias("n"))
    with oop.ignore(max_fraction=0.5) as ignored:
        assert [n for (n,) in query.collect()] == [1, None, 2, None]
        query.write.parquet(str(tmp_path / "out"))
    assert (sorted(ignored.records), ignored.fraction) == ([("x",), ("y",)], 0.5)
    with oop.ignore(max_fraction=0.4), pytest.raises(IgnoreLimitExceeded):
        query.write.mode("overwrite").parquet(str(tmp_path / "out"))
    assert oop_spark.read.parquet(str(tmp_path / "out")).count() == 4

def test_shared_udf_counts_every_failure_and_gives_null_structs(oop, oop_spark):
    def divide(number):
        time.sleep(0.001 if number % 20 == 0 else 0)
        return 1 // (number % 10)

    @F.pandas_udf("n long")
    def divide_to_struct(numbers: pd.Series) -> pd.DataFrame:
        return pd.DataFrame({"n": [divide(number) for number in numbers.tolist()]})

    skipping_udf = F.udf(handle(divide, ZeroDivisionError, lambda e, r: SKIP), "long")
    for udf in (F.udf(divide, "long"), skipping_udf, divide_to_struct):
        with oop.ignore(max_count=40) as ignored:
            rows = oop_spark.range(0, 400, 1, 8).select(udf("id")).collect()
        assert (rows.count((None,)), ignored.count, ignored.fraction) == (40, 40, 0.1)

def test_sql_groups_and_skips(oop, oop_spark):
    frame = oop_spark.createDataFrame(ROWS, ["text"])
    frame.createOrReplaceTempView("texts")
    oop_spark.udf.register("number", handle(int, ValueError, lambda e, r: SKIP), "long")
    for _ in range(2):
        assert oop_spark.sql("SELECT sum(number(text)) FROM texts").first()[0] == 3
    assert oop.ignored.count == 4
    with oop.raises(ValueError):
        frame.groupBy("text").applyInPandas(lambda rows: rows.astype(int), "text long").collect()
    with oop.raises(ValueError):
        frame.mapInPandas(lambda batches: (b.astype(int) for b in batches), "text long").collect()
"""


OWN_SERVER_SUITE = """
from pysail.spark import SparkConnectServer
from pyspark.sql import SparkSession, functions as F
from pytest_oop.spark.session.session_state import get_driver_endpoint

def test_own_server(oop):
    server = SparkConnectServer("127.0.0.1")
    server.start()
    spark = SparkSession.builder.remote(f"sc://127.0.0.1:{server.listening_address[1]}").getOrCreate()
    try:
        assert spark.range(3).count() == 3
        assert get_driver_endpoint(spark) is None
        with oop.raises(ZeroDivisionError) as failed:
            spark.range(3).select(F.udf(lambda n: 1 // n, "long")("id")).collect()
        assert failed.records == [(0,)]
    finally:
        spark.stop()
        server.stop()
"""


@pytest.fixture(scope="module")
def run_with_client(create_environment, wheel):
    return create_environment(
        f"pytest-oop[sail] @ {wheel.as_uri()}", "findspark", "pexpect", "psutil"
    )


def write_suite(directory):
    (directory / "library.py").write_text(LIBRARY)
    (directory / "test_suite.py").write_text(RDD_SUITE)


def test_rdd_suite_runs_on_pyspark_client_package(run_with_client, tmp_path):
    write_suite(tmp_path)
    output = run_with_client(tmp_path, "pytest", "--oop-no-jvm")
    assert "1 failed, 4 passed" in output and "index 1   'x'" in output, output


def test_rdd_suite_runs_on_full_pyspark_package(project, monkeypatch):
    write_suite(project.path)
    monkeypatch.setenv("JAVA_HOME", str(project.path))
    project.run_pytest("--oop-no-jvm").assert_outcomes(passed=4, failed=1)


def test_script_runs_without_jvm(run_with_client, tmp_path):
    (tmp_path / "job.py").write_text(
        "import sys, pyspark\nsc = pyspark.SparkContext()\n"
        "print(sc.parallelize(sys.argv[1:]).map(int).sum())"
    )
    assert run_with_client(tmp_path, "pytest-oop", "run", "--no-jvm", "job.py", "1", "2") == "3\n"
    output = run_with_client(tmp_path, "pytest-oop", "run", "--no-jvm", "job.py", "x")
    assert "debug oop-artifacts/job.oop" in output


if sys.version_info >= (3, 15):  # Sail has no build, so the `sail` extra omits pysail.

    def test_dataframe_error_names_python_version_required_by_sail(run_with_client, tmp_path):
        (tmp_path / "test_frames.py").write_text(
            "from pyspark.sql import SparkSession\n"
            "def test_fixture(oop_spark): oop_spark.range(1).count()\n"
            "def test_own_session(): SparkSession.builder.getOrCreate().range(1).count()\n"
        )
        output = run_with_client(tmp_path, "pytest", "--oop-no-jvm")
        assert re.findall(r"^E +(.*)", output, re.MULTILINE) == [NO_SAIL_ERROR] * 2, output
        output = run_with_client(tmp_path, "pytest", "--oop-backend=sail", "-k", "not own")
        assert re.findall(r"^E +(.*)", output, re.MULTILINE) == [NO_SAIL_ERROR], output

else:

    def test_dataframes_on_sail_are_captured(run_with_client, tmp_path):
        (tmp_path / "test_frames.py").write_text(DATAFRAME_SUITE)
        output = run_with_client(tmp_path, "pytest", "--oop-no-jvm")
        assert "= 5 passed" in output, output
        output = run_with_client(tmp_path, "pytest", "--oop-backend=sail", "-k", "not own")
        assert "= 4 passed" in output, output

    def test_query_model_and_search_suites_pass_on_sail(run_with_client):
        command = "pytest", "--oop-backend=sail", "-p", "no:cacheprovider", "tests/spark/query"
        command += ("tests/spark/search", "tests/spark/session/test_concurrent_actions.py")
        output = run_with_client(REPOSITORY_ROOT, *command)
        assert re.search(r"= \d\d+ passed", output), output

    def test_sail_server_started_by_suite_runs_queries_and_udfs(run_with_client, tmp_path):
        (tmp_path / "test_server.py").write_text(OWN_SERVER_SUITE)
        output = run_with_client(tmp_path, "pytest", "--oop")
        assert "= 1 passed" in output, output

    def test_client_version_unsupported_by_sail_is_reported(create_environment, wheel, tmp_path):
        run_command = create_environment(wheel, "pysail", "pyspark-client>=4.3")
        (tmp_path / "test_it.py").write_text("def test_it(oop_spark): pass")
        output = run_command(tmp_path, "pytest", "--oop-no-jvm")
        assert "Sail accepts the PySpark 4.1 and 4.2 clients" in output


def test_each_context_reimports_test_modules_like_spark(project):
    project.makepyfile(
        """
        import functools, pathlib, threading
        import pytest
        from pyspark import SparkContext

        LOCK = threading.Lock()

        @functools.cache
        def read_table():
            return pathlib.Path("table.txt").read_text()

        def read_with_lock(_):
            with LOCK:
                return read_table()

        @pytest.mark.parametrize("text", ["first", "second"])
        def test_it(text):
            pathlib.Path("table.txt").write_text(text)
            with SparkContext("local[2]") as sc:
                assert sc.range(2).map(read_with_lock).collect() == [text] * 2
                sc._jsc.hadoopConfiguration().set("textinputformat.record.delimiter", "|")
                with pytest.raises(NotImplementedError, match="delimiter"):
                    sc.textFile("table.txt")
        """
    )
    project.run_pytest("--oop-no-jvm").assert_outcomes(passed=2)
