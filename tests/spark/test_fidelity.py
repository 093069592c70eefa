"""Comparisons of the embedded engine with PySpark that generated pipelines do not cover."""

import bz2
import gzip
import inspect
import re
from annotationlib import Format
from operator import add
from pathlib import Path
from unittest import mock

import pytest

from oop_engine.api.unsupported import JvmOnlyMethod
from pytest_oop import RDD, Accumulator, Broadcast, Context, SparkConf, StorageLevel, TaskContext

FILE_CONTENTS = {
    "plain": b"one\ntwo\nthree\nfour\n",
    "crlf": b"one\r\ntwo\r\n\r\nfour\r\n",
    "lone cr": b"one\rtwo\r\r\nfour\r",
    "bom": b"\xef\xbb\xbfone\ntwo\n",
    "only a bom": b"\xef\xbb\xbf",
    "bom then newline": b"\xef\xbb\xbf\n",
    "no final newline": b"one\ntwo",
    "empty": b"",
    "blank lines": b"\n\n\n",
    "latin-1": "caffè\nperché\n".encode("latin-1"),
    "utf-16": "one\ntwo\n".encode("utf-16"),
    "broken utf-8": b"a\xed\xa0\x80b\xf0\x9f\x98\nc\xc0\xaf\xe2\x82\n\xed\xa0d\xf4\x90\x80\x80\xf8",
    "other separators": "a\x0bb\x0cc\x1cd\x85e\u2028f\x00\n".encode(),
    "long": b"".join(b"%d%s\r\n" % (n, b"x" * (n % 97)) for n in range(9000)),
}


@pytest.fixture
def compare_engines(plain_spark, oop_sc):
    """A function that asserts that `fn(context)` is equal on both engines and returns it."""

    def compare_results(fn):
        expected = fn(plain_spark.sparkContext)
        assert fn(oop_sc) == expected
        return expected

    return compare_results


@pytest.mark.parametrize("name", FILE_CONTENTS)
def test_text_file_records_match_spark(compare_engines, tmp_path, name):
    path = tmp_path / "voti è così.txt"
    path.write_bytes(FILE_CONTENTS[name])
    for partition_count in (None, 3, 7):
        compare_engines(lambda sc, n=partition_count: sc.textFile(str(path), n).glom().collect())
    compare_engines(lambda sc: sc.textFile(str(path), use_unicode=False).collect())


def test_directories_globs_path_lists_and_compressed_files_match_spark(compare_engines, tmp_path):
    (tmp_path / "a.txt").write_text("a1\na2\n")
    (tmp_path / "b.gz").write_bytes(gzip.compress(b"b1\r\nb2\n"))
    (tmp_path / "c.bz2").write_bytes(bz2.compress(b"c1\nc2"))
    for hidden in ("_SUCCESS", ".hidden", "_notes"):
        (tmp_path / hidden).write_text("never\n")
    for path in ("{0}", "{0}/*", "{0}/[ab].*", "{0}/{{a.txt,c.bz2}}", "{0}/a.txt,file://{0}/b.gz"):
        name = path.format(tmp_path)
        lines = compare_engines(lambda sc, name=name: sorted(sc.textFile(name).collect()))
        assert lines[0] == "a1" and "never" not in lines
        compare_engines(lambda sc, name=name: sc.textFile(name).getNumPartitions())


def test_whole_text_and_binary_files_match_spark(compare_engines, tmp_path):
    (tmp_path / "è a.txt").write_bytes(b"\xef\xbb\xbfone\r\n\xff")
    (tmp_path / "b.gz").write_bytes(gzip.compress(b"two"))
    (tmp_path / "c").write_bytes(bytes(range(12)))
    assert len(compare_engines(lambda sc: sorted(sc.wholeTextFiles(str(tmp_path)).collect()))) == 3
    compare_engines(
        lambda sc: sorted(sc.wholeTextFiles(str(tmp_path), use_unicode=False).collect())
    )
    compare_engines(lambda sc: sorted(sc.binaryFiles(str(tmp_path)).collect()))
    compare_engines(lambda sc: sc.binaryRecords(str(tmp_path / "c"), 4).glom().collect())


@pytest.mark.parametrize("codec", [None, "GzipCodec", "BZip2Codec"])
def test_saved_text_files_match_spark(spark, oop_sc, tmp_path, codec):
    opener = {None: open, "GzipCodec": gzip.open, "BZip2Codec": bz2.open}[codec]

    def save_and_read(sc, output_directory):
        rdd = sc.parallelize(["é", b"b\xff", (1, None), 2.5], 5)
        rdd.saveAsTextFile(
            str(output_directory), codec and f"org.apache.hadoop.io.compress.{codec}"
        )
        assert (output_directory / "_SUCCESS").exists()
        contents = {}
        for path in output_directory.glob("part-*"):
            with opener(path, "rb") as file:
                contents[path.name] = file.read()
        return contents

    actual = save_and_read(oop_sc, tmp_path / "embedded")
    assert actual == save_and_read(spark.sparkContext, tmp_path / "spark")


def test_pickle_files_are_readable_by_other_engine(spark, oop_sc, tmp_path):
    records = [(n, {"text": "x" * (n % 50)}) for n in range(20_000)]
    for name, writer, reader in (
        ("a", oop_sc, spark.sparkContext),
        ("b", spark.sparkContext, oop_sc),
    ):
        writer.parallelize(records, 3).saveAsPickleFile(str(tmp_path / name), 7)
        loaded = reader.pickleFile(str(tmp_path / name), 5).collect()
        assert sorted(loaded, key=lambda record: record[0]) == records


@pytest.mark.parametrize(("length", "slice_count"), [(0, 3), (2, 5), (10, 3), (11, 4), (5000, 3)])
def test_parallelize_and_range_partitions_match_spark(compare_engines, length, slice_count):
    compare_engines(lambda sc: sc.parallelize(list(range(length)), slice_count).glom().collect())
    compare_engines(lambda sc: sc.range(5, 5 + 2 * length, 2, slice_count).glom().collect())


def test_small_cartesian_and_coalesce_order_matches_spark(compare_engines):
    compare_engines(
        lambda sc: sc.parallelize("abcd").cartesian(sc.parallelize([1, 2, 3, 4])).collect()
    )
    compare_engines(lambda sc: sc.parallelize(range(20), 7).map(str).coalesce(3).glom().collect())


def test_loop_variable_binding_in_lambda_matches_spark(compare_engines):
    def run_job(sc):
        shuffled = narrow = sc.parallelize([(0, 0)])
        for step in (1, 10, 100):
            shuffled = shuffled.mapValues(lambda v: v + step).reduceByKey(add)  # noqa: B023
            narrow = narrow.mapValues(lambda v: v + step)  # noqa: B023
        return shuffled.collect(), narrow.collect()

    assert compare_engines(run_job) == ([(0, 201)], [(0, 300)])


def test_partition_function_can_catch_upstream_error_and_continue(compare_engines):
    def replace_errors(records):
        while True:
            try:
                yield next(records)
            except StopIteration:
                return
            except ZeroDivisionError:
                yield "bad"

    def run_job(sc):
        numbers = sc.parallelize([[1, 0, 2], [0], [4]], 1).flatMap(iter)
        return numbers.map(lambda n: 4 // n).mapPartitions(replace_errors).collect()

    assert compare_engines(run_job) == [4, "bad", 2, "bad", 1]


def test_take_evaluates_only_requested_records(compare_engines):
    import itertools

    compare_engines(lambda sc: sc.parallelize([1, 2, 0], 1).map(lambda n: 2 // n).take(2))
    compare_engines(lambda sc: sc.parallelize([5], 1).flatMap(itertools.count).take(3))


def test_shared_variables_pipe_and_task_context_match_spark(compare_engines, tmp_path):
    import pyspark

    (tmp_path / "lookup.txt").write_text("found")

    def run_job(sc):
        total, table = sc.accumulator(0.5), sc.broadcast({1: "one"})
        sc.addFile(str(tmp_path / "lookup.txt"))
        sc.setLocalProperty("colour", "red")

        def read_task_state(n):
            total.add(n)
            task = pyspark.TaskContext.get()
            text = Path(pyspark.SparkFiles.get("lookup.txt")).read_text()
            return table.value.get(n), task.partitionId(), task.getLocalProperty("colour"), text

        task_states = sc.parallelize([1, 2, 3], 3).map(read_task_state).collect()
        sc.setLocalProperty("colour", None)
        return task_states, total.value, sc.parallelize([1, "b\n"], 1).pipe("cat").collect()

    assert compare_engines(run_job)[1] == 6.5


def test_lambda_and_mock_records_match_spark(compare_engines):
    compare_engines(
        lambda sc: sc.parallelize([lambda: 1, lambda: 2]).map(lambda fn: fn()).collect()
    )
    compare_engines(lambda sc: sc.parallelize([mock.sentinel.a, mock.ANY]).map(repr).collect())


def test_inline_tasks_partition_text_keys_like_spark(compare_engines, oop):
    from pytest_oop import Harness

    keys = ["", "a", "eight ch", "è", "日本語", "😀", b"bytes", ("a", None), "x" * 300]
    with Harness(workers=0):
        compare_engines(
            lambda sc: sc.parallelize([(k, 1) for k in keys]).partitionBy(7).glom().collect()
        )


def list_public_members(cls):
    return {name for name in dir(cls) if not name.startswith("_")}


def test_api_signatures_match_installed_pyspark(require_dependency):
    import pyspark

    documentation = (Path(__file__).parents[2] / "docs" / "compatibility.md").read_text()
    classes = [
        (RDD, pyspark.RDD),
        (Context, pyspark.SparkContext),
        (SparkConf, pyspark.SparkConf),
        (TaskContext, pyspark.TaskContext),
        (Broadcast, pyspark.Broadcast),
        (Accumulator, pyspark.Accumulator),
        (StorageLevel, pyspark.StorageLevel),
    ]
    for engine_class, spark_class in classes:
        for name in list_public_members(spark_class) | (
            {"__init__"} if engine_class in (Context, SparkConf) else set()
        ):
            member = inspect.getattr_static(engine_class, name, None)
            if member is None or isinstance(member, JvmOnlyMethod):
                assert re.search(rf"`(\w+\.)?{name}`", documentation), f"{name} is not in the docs"
                assert member is not None or engine_class not in (RDD, Context), (
                    f"{name} is missing"
                )
            elif inspect.isroutine(getattr(spark_class, name)):
                assert describe_parameters(engine_class, name) == describe_parameters(
                    spark_class, name
                ), name


def describe_parameters(cls, name):
    """Return the name, kind and default of each parameter of the method `name` of `cls`.

    A default that is not a number or a string, such as a PySpark function, is compared only
    by its presence.
    """
    signature = inspect.signature(getattr(cls, name), annotation_format=Format.STRING)
    descriptions = []
    for parameter in signature.parameters.values():
        is_literal = isinstance(parameter.default, int | float | str)
        default = parameter.default if is_literal else parameter.default is parameter.empty
        descriptions.append((parameter.name, parameter.kind, default))
    return descriptions
