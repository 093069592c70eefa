"""Invalid API use raises an error that names its cause and is not counted as a record failure."""

import sys
import threading
import types
import unittest

import pytest

from pytest_oop import (
    Context,
    MissingInput,
    OopError,
    OutputExists,
    SparkConf,
    Unpicklable,
    Unsupported,
)


@pytest.fixture(autouse=True)
def assert_nothing_ignored(oop):
    with oop.ignore(max_fraction=1) as ignored:
        yield
    assert ignored.count == 0


class Client:
    def __init__(self):
        self._lock = threading.Lock()


class Job:
    def __init__(self):
        self.client = Client()

    def parse(self, record):
        return record

    def run(self, rdd):
        return rdd.map(lambda record: self.parse(record)).count()


class TestCapturingSelf(unittest.TestCase):
    def test_unpicklable_error_names_captured_test_case(self):
        with (
            Context("local[1]") as sc,
            pytest.raises(Unpicklable, match="self, the whole test case"),
        ):
            sc.range(1).map(lambda n: n * self.maxDiff).count()


def test_unpicklable_closure_error_names_attribute_path(oop_sc):
    rdd = oop_sc.parallelize([1])
    with pytest.raises(
        Unpicklable, match=r"map\(<lambda>\) .* self\.client\._lock is a _thread.lock"
    ):
        Job().run(rdd)
    with pytest.raises(Unpicklable, match=r"map\(parse\) .* self\.client\._lock"):
        rdd.map(Job().parse).count()
    settings = {"pools": [None, Client()]}
    with pytest.raises(Unpicklable, match=r"settings\['pools'\]\[1\]\._lock"):
        rdd.filter(lambda _: settings).count()


def test_unpicklable_record_error_names_attribute_path(oop_sc):
    with pytest.raises(Unpicklable, match=r"records\[0\]\._lock"):
        oop_sc.parallelize([Client()])
    with pytest.raises(Unpicklable, match=r"records\[0\] is a generator"):
        oop_sc.parallelize([[1]]).map(lambda ns: (n for n in ns)).collect()


def test_driver_only_object_used_in_task_raises(oop_sc):
    other = oop_sc.parallelize([1])
    with pytest.raises(OopError, match="uses other: an RDD works only on the driver"):
        other.map(lambda _: other.count()).count()
    with pytest.raises(OopError, match="uses oop_sc: a Context works only on the driver"):
        other.map(lambda _: oop_sc.range(1)).count()
    with pytest.raises(OopError, match="a Context works only on the driver"):
        other.map(lambda _: Context.getOrCreate()).count()
    total = oop_sc.accumulator(0)
    with pytest.raises(OopError, match="only the driver can use its value"):
        other.map(lambda _: total.value).count()


def test_invalid_input_or_output_path_raises_specific_error(oop_sc, tmp_path):
    rdd = oop_sc.textFile(f"{tmp_path}/absent.txt").map(int)
    with pytest.raises(MissingInput, match=r"absent\.txt"):
        rdd.count()
    (tmp_path / "cut.gz").write_bytes(b"not gzip")
    with pytest.raises(OopError, match=r"cannot read .*cut\.gz"):
        oop_sc.textFile(f"{tmp_path}/cut.gz").mapPartitions(list).count()
    with pytest.raises(OopError, match="not written by saveAsPickleFile"):
        oop_sc.pickleFile(f"{tmp_path}/cut.gz").count()
    with pytest.raises(OutputExists):
        oop_sc.range(1).saveAsTextFile(str(tmp_path))
    with pytest.raises(TypeError, match="path must be a str, as on Spark"):
        oop_sc.textFile(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["cut.gz"]


def test_module_missing_on_worker_raises_unpicklable(oop_sc, monkeypatch):
    module = types.ModuleType("only_on_the_driver")
    exec("def parse(record): return record", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with pytest.raises(Unpicklable, match=r"a worker cannot import .*'only_on_the_driver'"):
        oop_sc.parallelize([1]).map(module.parse).count()


def test_stopped_context_rejects_actions_and_new_rdds():
    with Context("local[1]") as sc:
        rdd = sc.parallelize([1])
    for call in (rdd.collect, rdd.count, lambda: sc.parallelize([1]), lambda: sc.textFile("x")):
        with pytest.raises(OopError, match="has been stopped"):
            call()


def test_unsupported_call_error_names_call_and_spark_backend(oop_sc):
    for call, name in (
        (lambda: oop_sc.range(1).toDF(), "RDD.toDF"),
        (lambda: oop_sc.sequenceFile("x"), "Context.sequenceFile"),
        (lambda: oop_sc.textFile("s3a://bucket/x"), "s3a:"),
        (lambda: Context("yarn"), "yarn"),
        (lambda: oop_sc.range(1)._jrdd, "RDD._jrdd"),
        (lambda: oop_sc._jsc.hadoopConfiguration(), "Context._jsc"),
    ):
        with pytest.raises(Unsupported, match=f"{name}.*--oop-backend=spark"):
            call()
    assert not hasattr(oop_sc, "_jvm")


def test_unsupported_hadoop_file_setting_raises(tmp_path):
    conf = SparkConf().set("spark.hadoop.textinputformat.record.delimiter", "|")
    conf.set("spark.hadoop.mapred.output.compress", True)
    with Context("local[1]", conf=conf) as sc:
        with pytest.raises(Unsupported, match=r"textFile under .*record\.delimiter"):
            sc.textFile(__file__)
        with pytest.raises(Unsupported, match=r"saveAsTextFile under .*compress"):
            sc.range(1).saveAsTextFile(str(tmp_path / "out"))


def test_deeply_nested_lineage_raises_oop_error(oop_sc):
    rdd = source = oop_sc.range(1)
    with pytest.raises(OopError, match="nested too deeply"):
        for _ in range(600):
            rdd = rdd.union(source).coalesce(2)
        rdd.count()


def test_broken_input_symlink_raises_missing_input(oop_sc, tmp_path):
    (tmp_path / "latest").symlink_to("gone")
    with pytest.raises(MissingInput, match="latest is a broken symbolic link"):
        oop_sc.textFile(str(tmp_path)).count()
