"""RDD API tests that need no Spark. `tests/spark` compares the rest of the API with PySpark."""

import dataclasses
import os
import sys
import sysconfig
import time
import zipfile
from collections import Counter
from operator import add
from pathlib import Path
from unittest import mock

import pytest

from oop_samples import poll
from pytest_oop import (
    AccumulatorParam,
    Context,
    JobFailed,
    MapReduce,
    OopError,
    SparkConf,
    SparkFiles,
    StorageLevel,
)


def test_word_count_of_standard_library_equals_counter(oop_sc):
    stdlib_directory = Path(sysconfig.get_path("stdlib"))
    files = [path for path in stdlib_directory.glob("*.py") if not path.name.startswith("_")]
    expected = Counter(word for path in files for word in path.read_text("utf-8").split())
    words = oop_sc.textFile(f"{stdlib_directory}/*.py").flatMap(str.split)
    assert words.map(lambda word: (word, 1)).reduceByKey(add, 3).collectAsMap() == expected
    assert expected.total() > 200_000


def test_poll_sample_reports_and_ignores_malformed_lines(oop, oop_sc, tmp_path):
    votes = poll.write_votes(tmp_path / "votes.txt")
    with oop.raises(ValueError, match="-03-2018") as failed:
        poll.count_votes(oop_sc, votes.path)
    failures = zip(failed.origins, failed.records, strict=True)
    assert {origin.line: record for origin, record in failures} == votes.malformed_lines
    with oop.ignore(max_count=3):
        assert poll.count_votes(oop_sc, votes.path) == votes.totals


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("partition_count", [1, 3, 40])
def test_origin_line_is_correct_for_any_line_ending_and_partition_count(
    oop, oop_sc, tmp_path, newline, partition_count
):
    path = tmp_path / "dati è.txt"
    lines = [b"\xef\xbb\xbf1", b"", b"2", b"\xe8", b"3", b"end"]
    path.write_bytes(newline.encode().join(lines))
    with oop.raises(ValueError) as failed:
        oop_sc.textFile(str(path), partition_count).map(int).count()
    assert [origin.line for origin in failed.origins] == [2, 4, 6]
    assert failed.records == ["", "\ufffd", "end"]


def test_origin_keeps_file_through_union_and_coalesce(oop, oop_sc, tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(f"1\n2\n{name}\n")
    rdd = oop_sc.textFile(f"{tmp_path}/a") + oop_sc.textFile(f"{tmp_path}/b")
    with oop.raises(ValueError) as failed:
        rdd.coalesce(1).map(int).count()
    assert [(Path(o.file).name, o.line) for o in failed.origins] == [("a", 3), ("b", 3)]


@pytest.mark.parametrize("is_inline", [False, True])
def test_task_mutates_only_copies_of_closures_and_records(request, oop_sc, is_inline):
    from pytest_oop import Harness

    popped_values, records = [], [[1], [2]]
    with Harness(workers=0 if is_inline else None):
        cached = oop_sc.parallelize(records).map(list).cache()
        cached.foreach(lambda record: popped_values.append(record.pop()))
        assert (popped_values, records, cached.collect()) == ([], [[1], [2]], [[1], [2]])


def look_up_key(key):
    raise NotImplementedError


@pytest.mark.oop_inline
def test_mocks_apply_to_inline_tasks(oop_sc, monkeypatch):
    monkeypatch.setattr(poll, "POLLS_OPEN", 0)
    assert oop_sc.parallelize(["a b 1"]).map(poll.parse).collect() == [("a", 1)]
    with mock.patch.object(sys.modules[__name__], "look_up_key", return_value=5) as mock_look_up:
        rdd = oop_sc.parallelize([1, 2]).map(lambda n: (look_up_key(n), os.getpid()))
        assert rdd.first() == (5, os.getpid())
    mock_look_up.assert_called_once_with(1)


SCALE = 1


@dataclasses.dataclass(frozen=True)
class Point:
    x: int

    def get_scaled_x(self):
        return self.x * SCALE


def test_class_of_test_module_survives_round_trip_to_worker(oop_sc, monkeypatch):
    assert oop_sc.parallelize([1, 1]).map(Point).distinct().collect() == [Point(1)]
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 10)
    assert Point(1).get_scaled_x() == 10
    assert oop_sc.parallelize([Point(2)]).map(Point.get_scaled_x).collect() == [20]


def test_workers_use_current_driver_environment_and_modules(oop_sc, tmp_path, monkeypatch):
    for value in ("one", "two"):
        (tmp_path / value).mkdir()
        (tmp_path / value / "reimported.py").write_text(f"def get_name(_): return {value!r}")
        with monkeypatch.context() as patch:
            patch.chdir(tmp_path / value)
            patch.setenv("COLOUR", value)
            patch.syspath_prepend(tmp_path / value)
            import reimported

            rdd = (
                oop_sc.range(2)
                .map(reimported.get_name)
                .map(lambda name: (name, os.environ["COLOUR"], Path.cwd().name))
            )
            assert rdd.collect() == [(value,) * 3] * 2
            del sys.modules["reimported"]
    assert oop_sc.range(1).map(lambda _: os.environ.get("COLOUR")).collect() == [None]


def test_cached_or_checkpointed_rdd_is_computed_once(oop_sc, tmp_path):
    oop_sc.setCheckpointDir(str(tmp_path))
    for persist in (lambda r: r.persist(StorageLevel.DISK_ONLY), lambda r: r.checkpoint()):
        call_count = oop_sc.accumulator(0)
        rdd = oop_sc.parallelize([1] * 10).map(call_count.add)
        persist(rdd)
        assert (rdd.count(), rdd.map(str).count(), call_count.value) == (10, 10, 10)
    assert rdd.isCheckpointed()
    cached = oop_sc.parallelize([1] * 10).map(call_count.add).cache()
    cached.count()
    assert (cached.unpersist().count(), call_count.value) == (10, 30)


def test_custom_accumulator_and_broadcast_work_in_tasks(oop_sc):
    class SetAccumulatorParam(AccumulatorParam):
        def zero(self, value):
            return set()

        def addInPlace(self, left, right):
            return left | right

    values, table = (
        oop_sc.accumulator({0}, SetAccumulatorParam()),
        oop_sc.broadcast({1: "a", 2: "b"}),
    )
    oop_sc.parallelize([1, 2]).foreach(lambda key: values.add({table.value[key]}))
    assert values.value == {0, "a", "b"}
    table.destroy()
    with pytest.raises(OopError, match="after destroy"):
        oop_sc.range(1).map(lambda _: table.value).count()


def test_added_files_are_available_on_workers(tmp_path):
    (tmp_path / "added_module.py").write_text("VALUE = 1")
    with zipfile.ZipFile(tmp_path / "lib.zip", "w") as archive:
        archive.writestr("zipped_module.py", "VALUE = 2")

    def read_added_files(_):
        import added_module
        import zipped_module

        unpacked = Path(SparkFiles.get("lib/zipped_module.py")).read_text()
        return added_module.VALUE, zipped_module.VALUE, unpacked

    original_sys_path = sys.path.copy()
    with Context("local[1]", pyFiles=[f"{tmp_path}/added_module.py", f"{tmp_path}/lib.zip"]) as sc:
        sc.addArchive(f"{tmp_path}/lib.zip#lib")
        assert sc.range(1).map(read_added_files).collect() == [(1, 2, "VALUE = 2")]
    assert sys.path == original_sys_path


def test_long_lineage_does_not_exceed_recursion_limit(oop_sc):
    rdd = union_rdd = oop_sc.parallelize([(0, 0)], 1)
    for _ in range(500):
        rdd = rdd.flatMapValues(lambda v: [v + 1])
    for _ in range(1100):
        rdd = rdd.mapValues(lambda v: v + 1).partitionBy(1, lambda key: 0)
        union_rdd = union_rdd.map(tuple) + oop_sc.emptyRDD()
    assert (rdd.collect(), union_rdd.count()) == ([(0, 1600)], 1)


def test_spilled_shuffle_and_sort_return_correct_results():
    pairs = [(n * 7919 % 20_011, n) for n in range(40_000)]
    conf = SparkConf().set("spark.python.worker.memory", "1m")
    with Context("local[2]", conf=conf) as sc:
        rdd = sc.parallelize(pairs, 3)
        assert rdd.sortByKey(False, 2).collect() == sorted(pairs, key=lambda p: p[0], reverse=True)
        totals = Counter()
        for key, value in pairs:
            totals[key] += value
        assert sorted(rdd.reduceByKey(add).collect()) == sorted(totals.items())
        assert sorted(rdd.groupByKey().mapValues(sum).collect()) == sorted(totals.items())
        assert rdd.join(rdd).count() == sum(n * n for n in Counter(k for k, _ in pairs).values())
        assert not [name for name in os.listdir(sc._state.directory) if "spill" in name]


class WordLengthJob(MapReduce):
    min_length, divisor = 1, 0

    def __init__(self, call_count):
        self.call_count = call_count

    def map(self, record):
        self.call_count.add(1)
        yield from ((word[0], len(word)) for word in record.split() if len(word) >= self.min_length)

    def reduce(self, key, values):
        return sum(values) // self.divisor


def test_map_reduce_reuses_map_output_only_after_failed_reduce(oop, oop_sc):
    job, rdd = WordLengthJob(oop_sc.accumulator(0)), oop_sc.parallelize(["a ab", "abc b"])
    with oop.ignore(max_fraction=1), pytest.raises(JobFailed, match=r"WordLengthJob\.reduce"):
        job.run(rdd)
    job.min_length = 2
    with oop.raises(ZeroDivisionError):
        job.run(rdd)
    assert job.call_count.value == 4
    job.divisor = 1
    assert (job.run(rdd), job.call_count.value) == ({"a": 5}, 4)
    assert (job.run(rdd), job.call_count.value) == ({"a": 5}, 6)


def test_keys_hashed_by_address_are_combined_across_workers(oop_sc, tmp_path):
    def emit_keys(partition_index):
        (tmp_path / str(partition_index)).touch()
        while len(list(tmp_path.iterdir())) < 2:  # Each task needs a worker of its own.
            time.sleep(0.01)
        return [(key, 1) for key in keys]

    keys = [int, str, float, list, dict, len, abs, ..., (bytes, "a"), (set, None)]
    counts = oop_sc.range(2, numSlices=2).flatMap(emit_keys).reduceByKey(add, 7).collect()
    assert len(counts) == len(keys) and dict(counts) == dict.fromkeys(keys, 2)
