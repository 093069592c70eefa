"""When a reader raises, the report names the lines or the file. A wrong option gets a hint."""

import pyarrow as pa
import pytest
from pyarrow import parquet
from pyspark.sql import functions as F

from tests.job_failures import capture_job_failure
from tests.spark.conftest import CLASSIC, IS_SAIL

pytestmark = pytest.mark.usefixtures("oop")
on_classic = pytest.mark.parametrize("session", [] if IS_SAIL else [CLASSIC], indirect=True)
on_one_backend = pytest.mark.parametrize(
    "session", ["sail"] if IS_SAIL else [CLASSIC], indirect=True
)


@pytest.fixture
def read_text(session, tmp_path):
    def write_and_read(name, content, schema="id int, qty int, note string", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return session.read.load(str(path), path.suffix[1:], schema, **options)

    return write_and_read


@pytest.fixture
def levels(read_text):
    content = "id,qty,note\n1,1,a\n2,x,b\n\ny,3,c\n4,4,d,e\n5,z,f\n6,6,g\n"
    return read_text("levels.csv", content, header=True, mode="FAILFAST")


def list_failed_lines(job):
    return [origin.line for origin in capture_job_failure(job).failures.origins]


def test_report_has_every_malformed_line_with_its_text(levels):
    error = capture_job_failure(levels.collect)
    assert str(error).startswith("4 of 6 rows failed in read.csv(levels.csv)")
    assert [origin.line for origin in error.failures.origins] == [3, 5, 6, 7]
    texts = [row["_corrupt_record"] for row in error.failures.rows]
    assert texts == ["2,x,b", "y,3,c", "4,4,d,e", "5,z,f"]


@on_classic
def test_line_that_is_pruned_or_filtered_out_is_not_named(levels):
    assert list_failed_lines(levels.select("qty").collect) == [3, 7]
    assert list_failed_lines(levels.where("note <> 'b'").select("qty").collect) == [7]


@on_one_backend
def test_malformed_json_lines_are_named(read_text):
    content = '{"id": 1}\n{"id": \n{"id": "x"}\n{"id": 4, "qty": "x"}\n'
    rows = read_text("a.json", content, mode="FAILFAST")
    assert list_failed_lines(rows.select("id").collect) == [2, 3]


@on_classic
def test_count_of_json_fails_only_on_syntax(read_text):
    rows = read_text("a.json", '{"id": "x"}\nnot json\n', mode="FAILFAST")
    assert list_failed_lines(rows.count) == [2]


@on_one_backend
@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", "1,x,hunter2hunter2\n"), ("a.json", '{"id": "x", "password": "hunter2hunter2"}')],
)
def test_secret_in_malformed_line_is_masked(read_text, name, content):
    rows = read_text(name, content, "id int, password string", mode="FAILFAST")
    message = str(capture_job_failure(rows.collect))
    assert f"{name}:1" in message and "hunter2" not in message


def test_ignore_drops_and_counts_malformed_lines(oop, levels):
    quantities = levels.select(levels.qty)
    with oop.ignore(max_count=2) as ignored:
        if IS_SAIL:
            message = str(capture_job_failure(quantities.collect))
            assert "not ignored: Sail's reader cannot drop a malformed line" in message
            return
        assert [row.qty for row in quantities.collect()] == [1, 3, 4, 6]
    assert [origin.line for origin in ignored.origins] == [3, 7]
    assert ignored.fraction == pytest.approx(2 / 6)


@on_classic
def test_ignore_covers_malformed_line_and_failing_cast(oop, read_text):
    rows = read_text("a.csv", "1,x,1\n2,2,n/a\n3,3,3\n", mode="FAILFAST")
    with oop.ignore(max_count=2) as ignored:
        assert rows.select("qty", F.col("note").cast("int")).collect() == [(2, None), (3, 3)]
    assert sorted(origin.line for origin in ignored.origins) == [1, 2]


@on_classic
def test_parquet_file_with_other_type_is_named_if_query_reads_the_column(session, tmp_path):
    tables = {"a": ([1], [1]), "b": (["2"], ["2"]), "c": ([3], ["3"])}
    for name, (qty, unused) in tables.items():
        parquet.write_table(pa.table({"qty": qty, "unused": unused}), tmp_path / f"{name}.parquet")
    rows = session.read.parquet(str(tmp_path))
    failures = capture_job_failure(rows.select("qty").collect).failures
    assert failures.rows == [("qty", "string", "bigint")]
    assert [origin.file for origin in failures.origins] == [str(tmp_path / "b.parquet")]


def report_quantities(rows):
    is_present = F.assert_true(F.col("qty").isNotNull())
    return str(capture_job_failure(rows.select(F.col("qty").cast("int"), is_present).collect))


TEXT_SCHEMA = "id string, note string, qty string"
MISREAD_FILES = {
    "escape='\"', multiLine=True": ("a.csv", '1,"a ""b"", c, d\ne",2\n'),
    "sep=';'": ("a.csv", "1;a;2\n"),
    "encoding='UTF-16', multiLine=True": ("a.csv", "1,a,22\r\n2,b,33\r\n".encode("utf-16")),
    "multiLine=True\n": ("a.json", '[\n  {\n    "qty": "1"\n  }\n]\n'),
}


@on_classic
@pytest.mark.parametrize("options", MISREAD_FILES)
def test_hint_names_option_that_cures_the_row(read_text, options):
    message = report_quantities(read_text(*MISREAD_FILES[options], TEXT_SCHEMA))
    assert f"does not fail when the file is read with {options}" in message


@on_classic
def test_no_hint_if_row_still_fails_with_the_option(read_text):
    message = report_quantities(read_text("a.csv", '1,"a ""b"", c, d",n/a\n', TEXT_SCHEMA))
    assert "a.csv:1" in message and "check the reader" not in message


@on_one_backend
def test_hint_names_file_whose_header_differs(session, tmp_path):
    (tmp_path / "a.csv").write_text("id,note,qty\n1,a,1\n")
    (tmp_path / "b.csv").write_text("id,qty,note\n2,2,b\n")
    message = report_quantities(session.read.csv(str(tmp_path), TEXT_SCHEMA, header=True))
    assert "b.csv:2 is in a file whose header differs (id, qty, note)" in message


@on_classic
def test_row_that_udf_ignored_has_the_hint(oop, read_text):
    rows = read_text("a.csv", '1,"a ""b"", c, d",1\n2,e,2\n', TEXT_SCHEMA)
    with oop.ignore(max_count=1) as ignored:
        assert rows.select(F.udf(lambda qty: int(qty), "int")("qty")).collect() == [(None,), (2,)]
    (hint,) = ignored.groups[0].details.hints
    assert "a.csv:1 has doubled quotes" in hint and hint.endswith("escape='\"'")
