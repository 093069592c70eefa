"""Edge cases of PySpark's behaviour that real programs depend on."""

import gzip
import inspect
from annotationlib import Format, get_annotations

import pytest

from pytest_oop import RDD, Context


def test_join_uses_first_two_fields_of_record(any_sc):
    rows = any_sc.parallelize([["1", "a", "more"]])
    assert rows.join(any_sc.parallelize([("1", "b")])).collect() == [("1", ("a", "b"))]


def test_text_file_glob_matches_hidden_directory_and_escaped_brackets(any_sc, tmp_path):
    (tmp_path / ".b").mkdir()
    (tmp_path / ".b" / "r[1].txt").write_text("x\n")
    assert any_sc.textFile(f"{tmp_path}/*/r?1?.txt").collect() == ["x"]
    assert any_sc.textFile(rf"{tmp_path}/.b/r\[1\].txt").collect() == ["x"]


def test_text_file_decompresses_uppercase_suffix(oop_sc, tmp_path):
    (tmp_path / "DATA.GZ").write_bytes(gzip.compress(b"a\nb\n"))
    assert oop_sc.textFile(f"{tmp_path}/DATA.GZ").collect() == ["a", "b"]


def test_set_name_and_local_iterator_bind_closure_variables(any_sc):
    named_rdds, iterators = [], []
    for remainder in range(2):
        rdd = any_sc.range(4).filter(lambda n: n % 2 == remainder)  # noqa: B023
        named_rdds.append(rdd.setName("part"))
        rdd = any_sc.range(4).filter(lambda n: n % 2 == remainder)  # noqa: B023
        iterators.append(rdd.toLocalIterator())
    assert [rdd.collect() for rdd in named_rdds] == list(map(list, iterators)) == [[0, 2], [1, 3]]


def test_first_action_checkpoints_every_partition(any_sc, tmp_path):
    any_sc.setCheckpointDir(str(tmp_path / "checkpoints"))
    (source := tmp_path / "in.txt").write_text("a\nb\nc\nd\n")
    letters = any_sc.textFile(str(source), 2).map(str.upper)
    letters.checkpoint()
    letters.first()
    source.unlink()
    assert letters.count() == 4


@pytest.mark.parametrize("cls", [Context, RDD])
def test_every_method_that_returns_rdd_records_its_call(cls):
    unrecorded = [
        name
        for name, method in inspect.getmembers(cls, inspect.isfunction)
        if "RDD[" in get_annotations(method, format=Format.STRING).get("return", "")
        if not (name.startswith("_") or hasattr(method, "__wrapped__"))
    ]
    assert unrecorded == (["mapPartitionsWithSplit"] if cls is RDD else [])
