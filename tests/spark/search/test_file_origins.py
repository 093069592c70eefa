"""A row that came from a file has that file as its origin, with the line or the row index."""

import gzip
import re
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet
from pyspark.sql import functions as F

from pytest_oop.spark.query.steps import get_step
from pytest_oop.spark.search.origins import OriginTracer
from tests.job_failures import capture_job_failure
from tests.spark.conftest import CLASSIC, IS_SAIL

pytestmark = pytest.mark.usefixtures("oop")
on_classic = pytest.mark.parametrize("session", [] if IS_SAIL else [CLASSIC], indirect=True)
on_one_backend = pytest.mark.parametrize(
    "session", ["sail"] if IS_SAIL else [CLASSIC], indirect=True
)
SCHEMA = "id int, note string"


def trace_origins(rows):
    """Return the origin of each of `rows`, by its first column."""
    tracer = OriginTracer(get_step(rows))
    traced_rows = tracer.rows.collect()
    origins = tracer.resolve_origins([row[-1] for row in traced_rows])
    return {row[0]: origin for row, origin in zip(traced_rows, origins, strict=True)}


def trace_lines(rows):
    return {key: (Path(each.file).name, each.line) for key, each in trace_origins(rows).items()}


def test_report_has_file_and_line_of_failing_row(session, tmp_path):
    (tmp_path / "day1.csv").write_text("id,note\n1,10\n2,20\n")
    (tmp_path / "day2.csv").write_text("id,note\n3,30\n\n4,n/a\n")
    rows = session.read.csv(str(tmp_path), SCHEMA, header=True)
    error = capture_job_failure(rows.select(F.col("note").cast("int")).collect)
    assert re.search(r"day2.csv:4 +note='n/a' +id=4", str(error))


@on_one_backend
def test_csv_lines_are_right_however_the_file_was_saved(session, tmp_path):
    contents = {
        "bom.csv": b"\xef\xbb\xbfid,note\n1,a\n",
        "crlf.csv": b"id,note\r\n\r\n2,a\r\n",
        "cr.csv": b"id,note\r3,a\r\r4,a",
        "50% of a+b.csv": b"\nid,note\n5,caf\xc3\xa9\n",
        "comments.csv": b"# exported\nid,note\n# first\n6,a\n",
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    assert trace_lines(session.read.csv(str(tmp_path), SCHEMA, header=True, comment="#")) == {
        1: ("bom.csv", 2),
        2: ("crlf.csv", 3),
        3: ("cr.csv", 2),
        4: ("cr.csv", 4),
        5: ("50% of a+b.csv", 3),
        6: ("comments.csv", 4),
    }


@on_one_backend
def test_quoted_newlines_count_as_lines(session, tmp_path):
    (tmp_path / "a.csv").write_text('1,"a ""b"",\n\nc"\n2,d\n')
    rows = session.read.csv(str(tmp_path), SCHEMA, multiLine=True, escape='"')
    assert trace_lines(rows) == {1: ("a.csv", 1), 2: ("a.csv", 4)}


@on_one_backend
def test_compressed_json_in_partition_directory_has_lines(session, tmp_path):
    (tmp_path / "day=7").mkdir()
    (tmp_path / "day=7" / "a.json.gz").write_bytes(gzip.compress(b'{"id": 1}\n\n{"id": 2}\n'))
    rows = session.read.json(str(tmp_path))
    assert trace_lines(rows) == {1: ("a.json.gz", 1), 2: ("a.json.gz", 3)}


@on_one_backend
def test_text_counts_blank_lines_as_rows(session, tmp_path):
    (tmp_path / "a.txt").write_text("a\n\nb\n")
    lines = trace_lines(session.read.text(str(tmp_path)))
    assert lines == {"a": ("a.txt", 1), "": ("a.txt", 2), "b": ("a.txt", 3)}


@on_one_backend
def test_parquet_row_has_its_index_in_the_file(session, tmp_path):
    for name, ids in {"a.parquet": [1, 2, 3], "b.parquet": [4, 5]}.items():
        parquet.write_table(pa.table({"id": ids}), tmp_path / name, row_group_size=2)
    origins = trace_origins(session.read.parquet(str(tmp_path)).where("id in (3, 4)"))
    assert {key: str(origin) for key, origin in origins.items()} == {
        3: f"{tmp_path}/a.parquet, row 2",
        4: f"{tmp_path}/b.parquet, row 0",
    }


@on_classic
def test_lines_continue_across_splits_of_cached_file(session, tmp_path, request):
    (tmp_path / "a.csv").write_text("id,note\n" + "".join(f"{n},a\n\n" for n in range(2, 200, 2)))
    session.conf.set("spark.sql.files.maxPartitionBytes", "256")
    request.addfinalizer(lambda: session.conf.unset("spark.sql.files.maxPartitionBytes"))
    rows = session.read.csv(str(tmp_path), SCHEMA, header=True).cache()
    request.addfinalizer(rows.unpersist)
    assert rows.count() == 99
    assert trace_lines(rows) == {n: ("a.csv", n) for n in range(2, 200, 2)}


@on_classic
def test_dropped_lines_and_repeated_header_do_not_shift_lines(session, tmp_path):
    (tmp_path / "a.csv").write_text("id,note\n1,a\nid,note\n  \n2,a,b\n3,a\n")
    rows = session.read.csv(str(tmp_path), SCHEMA, header=True, mode="DROPMALFORMED")
    assert trace_lines(rows) == {1: ("a.csv", 2), 3: ("a.csv", 6)}


@on_classic
def test_element_of_indented_json_array_has_its_first_line(session, tmp_path):
    (tmp_path / "a.json").write_text('[\n {\n  "id": 1, "note": "}"\n },\n {"id": 2}\n]\n')
    rows = session.read.json(str(tmp_path), SCHEMA, multiLine=True)
    assert trace_lines(rows) == {1: ("a.json", 2), 2: ("a.json", 5)}


@on_classic
@pytest.mark.parametrize("content", ["1,a;2,b;3,c", "1,a\n;2,b;3,c\n\nx\n"])
def test_line_is_omitted_unless_it_holds_the_row(session, tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    rows = session.read.csv(str(tmp_path), SCHEMA, lineSep=";").where("id = 3")
    assert trace_lines(rows) == {3: ("a.csv", None)}


@on_classic
def test_row_of_table_has_only_its_file(session, tmp_path, request):
    session.range(1).write.saveAsTable("origins", "orc", path=str(tmp_path / "origins"))
    request.addfinalizer(lambda: session.sql("DROP TABLE origins"))
    (origin,) = trace_origins(session.table("origins")).values()
    assert Path(origin.file).parent == tmp_path / "origins" and str(origin).endswith(".orc")
