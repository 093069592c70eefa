"""The `oop_spark` fixture, and capture in code that creates its own `SparkSession`."""

import re

import pytest

pytestmark = pytest.mark.spark

SESSION_RESET_SOURCE = """
import sys
from pyspark.sql import functions as F

def test_modify_session(oop_spark):
    oop_spark.range(1).cache().createOrReplaceTempView("local_view")
    oop_spark.range(1).createOrReplaceGlobalTempView("global_view")
    oop_spark.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    oop_spark.conf.set("spark.sql.caseSensitive", "true")

def test_session_is_reset(oop_spark):
    assert oop_spark.catalog.listTables("global_temp") == []
    assert not oop_spark.range(1).storageLevel.useMemory
    assert oop_spark.conf.get("spark.sql.session.timeZone") != "Asia/Tokyo"
    assert oop_spark.conf.get("spark.sql.caseSensitive") == "false"
    assert oop_spark.conf.get("spark.sql.ansi.enabled") == "false"
    oop_spark.stop()

def test_udf_runs_after_stop(oop_spark):
    assert oop_spark.range(1).select(F.udf(lambda _: 7, "int")("id")).first()[0] == 7
"""


def test_oop_spark_is_reset_between_tests_and_restarted_after_stop(project):
    project.makeini("[pytest]\noop_spark_conf =\n  spark.sql.ansi.enabled=false")
    extra_source = """
def test_job_runs_on_each_backend(oop, oop_sc):
    assert oop_sc.range(1).map(lambda _: sys.executable).first() == sys.executable
    with oop.raises(ValueError):
        oop_sc.parallelize("x").map(int).count()
    print("RAN ON", type(oop_sc).__name__)

def test_create_tables(oop_spark):
    oop_spark.range(1).write.saveAsTable("numbers")
    oop_spark.sql("CREATE VIEW numbers_view AS SELECT * FROM numbers")
    oop_spark.sql("CREATE DATABASE sales")
    oop_spark.conf.set("spark.sql.caseSensitive", "true")
    oop_spark.range(1).write.saveAsTable("sales.Orders")

def test_create_external_database(oop_spark):
    oop_spark.sql(f"CREATE DATABASE lake LOCATION '{__file__.removesuffix('test_it.py')}'")

test_create_tables_again = test_create_tables
"""
    project.makepyfile(test_it=SESSION_RESET_SOURCE + extra_source)
    result = project.run_pytest("--oop-backend=both", "-s", "--import-mode=importlib")
    result.assert_outcomes(passed=8)
    result.stdout.fnmatch_lines(["*RAN ON Context", "*RAN ON SparkContext"])
    assert {path.name for path in project.path.glob("[!._]*")} == {
        "tox.ini",
        "test_it.py",
        "stdout",
        "stderr",
    }


def test_oop_spark_leaves_user_session_unchanged_and_uses_local_time_zone(project, monkeypatch):
    monkeypatch.setenv("TZ", "Europe/Rome")
    project.makepyfile(
        """
        import datetime
        from pyspark.sql import SparkSession, functions as F

        builder = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false")
        builder.config("spark.python.daemon.module", "oop_engine.executor.daemon")  # Starts faster.
        user_session = builder.getOrCreate()
        user_session.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
        user_session.range(1).cache().createTempView("user_view")
        user_session.range(1).createGlobalTempView("shared")

        def get_converted_rdd_time_zone():
            session = user_session.sparkContext.parallelize([(1,)]).toDF().sparkSession
            return session.conf.get("spark.sql.session.timeZone")

        def test_fixture_session_is_active(oop_spark):
            assert oop_spark.conf.get("spark.sql.session.timeZone") == "Europe/Rome"
            naive_times = oop_spark.range(1).select(F.lit(datetime.datetime(2024, 1, 1, 0, 30)))
            assert naive_times.select(F.hour(naive_times[0])).first()[0] == 0
            assert SparkSession.builder.getOrCreate() is oop_spark
            assert SparkSession.getActiveSession() is oop_spark
            assert oop_spark.conf.get("spark.myapp.mode") == "test"
            assert get_converted_rdd_time_zone() == "Europe/Rome"
            oop_spark.range(2).cache(), oop_spark.range(1).cache()
            user_session.range(1).write.saveAsTable("user_table")

        def test_user_session_is_restored():
            assert SparkSession.builder.getOrCreate() is user_session
            assert user_session.conf.get("spark.sql.session.timeZone") == "Asia/Tokyo"
            assert user_session.catalog.isCached("user_view")
            assert not user_session.range(2).storageLevel.useMemory
            assert user_session.table("global_temp.shared").count() == 1
            assert user_session.table("user_table").count() == 1
            assert get_converted_rdd_time_zone() == "Asia/Tokyo"
        """
    )
    project.run_pytest("--oop-spark-conf=spark.myapp.mode=test").assert_outcomes(passed=2)


@pytest.mark.connect
@pytest.mark.xdist_group("connect")
def test_oop_spark_is_reset_on_connect_server(project, connect_url):
    project.makeini("[pytest]\noop_spark_conf = spark.sql.ansi.enabled=false")
    project.makepyfile(test_it=SESSION_RESET_SOURCE)
    project.run_pytest(f"--oop-master={connect_url}").assert_outcomes(passed=3)


def test_missing_java_error_names_required_version(project, monkeypatch):
    monkeypatch.setenv("JAVA_HOME", str(project.path))
    project.makepyfile("def test_it(oop_spark): pass")
    project.run_pytest().stdout.fnmatch_lines(["E*Spark needs Java 17 or later*"])


USER_SESSION_SOURCE = """
import os, sys, pytest
from pyspark.sql import SparkSession, functions as F
from oop_samples import orders

os.environ["PYSPARK_PYTHON"] = sys.executable
spark = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false").config(
    "spark.sql.ansi.enabled", "true").config("spark.ui.showConsoleProgress", "false").getOrCreate()

def test_orders(tmp_path):
    written = orders.write_orders(tmp_path / "orders.csv", invalid_quantities=())
    orders.compute_revenue(spark, written.path)

def test_cast():
    spark.createDataFrame([("x",)], "n string").select(F.col("n").cast("int")).collect()

def test_column():
    spark.range(1).select("absent")

def test_return_type():
    spark.range(1).select(F.pandas_udf(lambda ids: ids.map(lambda n: [n]), "long")("id")).collect()

def test_rdd():
    def connect(n):
        password = "-".join(["opaque", "hunter", "22"])
        raise ConnectionError(f"refused {password}")

    spark.sparkContext.range(1).foreach(connect)

@pytest.mark.oop_ignore(max_count=3)
def test_ignored_orders(tmp_path):
    written = orders.write_orders(tmp_path / "orders.csv")
    assert orders.compute_revenue(spark, written.path) == written.revenue
"""


def split_reports_by_test(result):
    parts = re.split(r"_{5,} (test_\w+) _{5,}", str(result.stdout).partition("= warnings s")[0])
    return dict(zip(parts[1::2], parts[2::2], strict=True))


@pytest.mark.smoke
def test_oop_option_prints_short_report_per_failure(project):
    project.makepyfile(test_it=USER_SESSION_SOURCE)
    result = project.run_pytest("--oop")
    result.assert_outcomes(passed=1, failed=5)
    reports = split_reports_by_test(result)
    for name, report in reports.items():
        assert len(report.splitlines()) < 45 and "\tat " not in report, name
        assert "oop_engine" not in report, name
        assert "py4j" not in report.replace("py4j.protocol", ""), name
    assert re.search(
        r"failed in udf\(parse_cents\).*price='(12,50|free)'", reports["test_orders"], re.S
    )
    assert "[CAST_INVALID_INPUT]" in reports["test_cast"]
    assert "[UNRESOLVED_COLUMN" in reports["test_column"]

    result = project.run_pytest("--oop", "--tb=long", "-k", "rdd or cast")
    reports = split_reports_by_test(result)
    assert ["at org.apache.spark" in report for report in reports.values()] == [True] * 2
    assert "opaque-hunter-22" not in str(result.stdout) + str(result.stderr)


CLUSTER_JOB_SOURCE = """
import sys
from pyspark.sql import SparkSession, functions as F
from pytest_oop import SKIP, Harness, JobFailed, MapReduce, OopError, handle
from pytest_oop.spark.session import session_state

class LengthCountJob(MapReduce):
    def map(self, record):
        yield len(record), 1

    def reduce(self, key, values):
        return sum(values)

def parse(text):
    api_token = "-".join(["opaque", "hunter", "22"])
    return int(text + api_token[:0] if text.isdigit() else api_token)

spark = SparkSession.builder.master(sys.argv[1]).config("spark.ui.enabled", "false").config(
    "spark.driver.host", "127.0.0.1").config("spark.executor.memory", "512m").getOrCreate()
texts = spark.sparkContext.parallelize(["1", "x", "22"], 2)
df = spark.createDataFrame([("1",), ("x",)], "text string")
with Harness() as oop:
    assert texts.map(lambda _: sys.executable).first() != sys.executable
    assert texts.map(handle(parse, ValueError, lambda error, text: SKIP)).sum() == 23
    assert LengthCountJob().run(texts) == {1: 2, 2: 1}
    with oop.ignore(max_count=1) as ignored:
        df.select(F.udf(parse, "long")("text")).collect()
    assert (ignored.records, oop.ignored.count) == ([("x",)], 2)

    session_state.get_driver_endpoint(spark).socket.shutdown(2)
    try:
        with oop.ignore(max_count=1):
            texts.map(parse).count()
    except OopError as error:
        print("REFUSED", error)
    with oop.raises(ValueError) as failed:
        df.select(F.udf(parse, "long")("text")).collect()
    assert failed.records == [("x",)]

    endpoint = session_state.get_driver_endpoint(spark)
    endpoint.address = endpoint.address._replace(can_decrypt=False)
    for job in (texts.map(parse).count, df.select(F.udf(parse, "long")("text")).collect):
        try:
            job()
        except JobFailed as error:
            print("SIGNED", error)
    endpoint.address = endpoint.address._replace(can_decrypt=True)
texts.map(parse).count()
"""


def test_cluster_without_package_captures_with_and_without_driver_endpoint(
    project, standalone_cluster, python_without_oop, monkeypatch
):
    url, log_directory = standalone_cluster
    monkeypatch.setenv("PYSPARK_PYTHON", python_without_oop)
    project.makepyfile(job=CLUSTER_JOB_SOURCE)
    result = project.run_cli("run", "job.py", url)
    result.stdout.fnmatch_lines(["REFUSED *executors cannot reach the driver at 127.0.0.1:*"])
    for operator, origin in (("map", "index 1"), ("udf", "partition")):
        result.stdout.fnmatch_lines(
            [
                f"SIGNED * failed in {operator}(parse)",
                "*ValueError   (1 record)",
                "*pip install cryptography*",
                "*job.py:* in parse",
                "*return int(text*",
                f"*{origin}*<placeholder for record: it could not be encrypted>",
            ]
        )
    result.stderr.fnmatch_lines(
        ["*index 1   'x'", "debug it:  pytest-oop debug oop-artifacts/job.oop"]
    )
    debug_result = project.run_cli("debug", "oop-artifacts/job.oop", stdin=b"p text\nll\n")
    debug_result.stdout.fnmatch_lines(["(Pdb) 'x'", "*def parse(text):"])
    logs = [path.read_bytes() for path in log_directory.rglob("std*")]
    logs.append(str(result.stderr).encode())
    assert any(b"oop-payload encrypted" in log for log in logs)
    assert not any(b"opaque-hunter-22" in log for log in logs)
