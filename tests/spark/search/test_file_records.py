"""The scan that skips whole chunks finds the same records as one that reads every line."""

import random

import pytest

from pytest_oop.spark.search.files import records
from pytest_oop.spark.search.files.reader import convert_uri_to_path
from pytest_oop.spark.search.files.records import Dialect, Record, find_records, has_open_quote


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_each_row_index_maps_to_its_line_across_chunks(tmp_path, monkeypatch, newline):
    monkeypatch.setattr(records, "_CHUNK_CHARACTERS", 32)
    generator = random.Random(0)
    lines = ["", "id", *generator.choices(["row", " row", "", " \t", "#"], [40, 1, 1, 1, 1], k=400)]
    lines = [f"{line}{number}" if "row" in line else line for number, line in enumerate(lines, 1)]
    (tmp_path / "a.csv").write_bytes(newline.join(lines).encode("utf-8-sig"))
    expected = [Record(number, line) for number, line in enumerate(lines, 1) if "row" in line]
    indexes = {0, *generator.sample(range(len(expected)), 10), len(expected) - 1}
    dialect = Dialect("csv", has_header=True, comment="#")
    assert find_records(str(tmp_path / "a.csv"), dialect, indexes) == (
        {index: expected[index] for index in indexes},
        len(expected),
    )


def test_json_line_with_array_is_a_row_for_each_element(tmp_path):
    (tmp_path / "a.json").write_text('[{"a": 1}, {"a": 2}]\n[]\n[oops\n{"a": 3}\n')
    matches, row_count = find_records(str(tmp_path / "a.json"), Dialect("json"), range(4))
    assert ([record.line for record in matches.values()], row_count) == ([1, 1, 3, 4], 4)


@pytest.mark.parametrize(
    ("line", "expected"),
    [('1,"a', True), ('"a,b",2', False), ('1,5" disk', False), ('"a\\"', True), ('"","a""', True)],
)
def test_quote_is_open_only_in_field_that_starts_with_it(line, expected):
    assert has_open_quote(line, Dialect("csv")) is expected


def test_remote_uri_is_unquoted_and_loses_its_password():
    assert convert_uri_to_path("s3a://user:key@bucket/a%20b.csv") == "s3a://user@bucket/a b.csv"
