"""Each shape of failure that is found on the driver, through save, load, `show` and each report."""

import json
import os
import runpy
import sys
import zipfile
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import jsonschema
import pytest

from oop_engine.capture.failure_details import RowSchema
from oop_engine.capture.operators import allocate_step_id
from oop_engine.capture.task_messages import IGNORED
from oop_engine.driver.action import Action
from oop_engine.driver.driver_failures import FailedRow, report_failed_rows
from oop_engine.driver.explanation import Explanation, Finding
from oop_engine.introspection import get_call_site
from oop_engine.lineage import Origin, Step
from oop_engine.values.rows import create_row
from oop_engine.values.saved_value import MAX_VALUE_BYTES, restore_value, save_value
from pytest_oop import IgnoreLimitExceeded, JobFailed, OopError, load
from pytest_oop.artifacts.artifact_store import ArtifactStore
from pytest_oop.cli import main
from pytest_oop.reports import github, html, json_report, junit, terminal
from pytest_oop.reports.entry import ReportEntry
from pytest_oop.reports.entry_builder import save_failures

STORED_DIRECTORY = Path(__file__).with_name("stored")
EXPECTED_TEXTS = {
    "expression": ["[DIVIDE_BY_ZERO] Division by zero.", "day2.csv:140", "amount=3.10"],
    "origins": ["orders.parquet, row 7 + index 3", "key segment=", "year=2026"],
    "sql_stream": ["SQL line 2, column 8: amount / qty", "batch 12", "with multiLine=True"],
    "without_row": ["no failing row was identified", "the search timed out after 30 s"],
    "return_value": ["declared return type: int", "returned ", "qty=0"],
    "explanation": ["was dropped at layers.py:34 join"],
}
parametrize_shapes = pytest.mark.parametrize("shape", EXPECTED_TEXTS)


@pytest.fixture(scope="module")
def shapes():
    pytest.importorskip("pyspark")
    return SimpleNamespace(**runpy.run_path(str(STORED_DIRECTORY / "row_failures.py")))


@pytest.fixture
def save_shape(shapes, run_and_read_entries):
    """A function that saves the artifact of a shape, and returns its `ReportEntry`."""

    def save(shape, **options):
        if shape != "explanation":
            (entry,) = run_and_read_entries(getattr(shapes, f"fail_{shape}"), **options)
            return entry
        store, explanation = ArtifactStore(Path("oop-artifacts")), shapes.build_explanation()
        (saved,) = save_failures(None, None, store, "test_job", explanation=explanation)
        return ReportEntry.read_from_artifact(str(saved.path))

    return save


def render_json(entry):
    report = json.loads(json_report.render_report([entry]))
    schema = json.loads(files("pytest_oop.reports").joinpath("report.schema.json").read_text())
    jsonschema.validate(report, schema)
    return report["entries"][0]


def test_message_shows_read_columns_first_and_counts_the_rest(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    with pytest.raises(JobFailed) as raised:
        shapes.fail_expression()

    pytest.LineMatcher(str(raised.value).splitlines()).re_match_lines(
        [
            r"2 of 400 rows failed in withColumn\(unit_price\)$",
            "$",
            r"\[1\] \[DIVIDE_BY_ZERO\] Division by zero.   \(2 rows\)$",
            r"    .*row_failures.py:\d+ in derive$",
            "        return sys._getframe",
        ],
        consecutive=True,
    )
    assert str(raised.value).splitlines()[5:] == [
        "    day2.csv:119   amount=27.50  qty=0   order_id='O0317'  customer_id='C01'"
        "  (+4 columns)",
        "    day2.csv:140   amount=3.10   qty=0   order_id='O0338'  customer_id='C22'"
        "  (+4 columns)",
    ]
    assert raised.value.failures.rows[0].asDict() == shapes.create_order("O0317")
    assert isinstance(raised.value.__cause__, shapes.ArithmeticException)
    assert raised.value.__cause__.getCondition() == "DIVIDE_BY_ZERO"


@parametrize_shapes
def test_shape_is_shown_in_every_report_without_secrets(save_shape, shape, capsys):
    entry = save_shape(shape)

    assert main(["show", "--all", "--locals", entry.artifact]) == 0
    outputs = [
        capsys.readouterr().out,
        html.render_report([entry]),
        ElementTree.fromstring(junit.render_report([entry])).find(".//failure").text,
        github.render_step_summary([entry]),
        "\n".join(github.iter_workflow_commands([entry])),
    ]

    for output in outputs:
        assert [text for text in EXPECTED_TEXTS[shape] if text not in output] == []
    assert entry.command in "\n".join(terminal.format_summary([entry]))
    with zipfile.ZipFile(entry.artifact) as archive:
        outputs += [archive.read(name).decode("latin-1") for name in archive.namelist()]
    assert not any("planted-O" in output for output in [*outputs, str(render_json(entry))])


@pytest.mark.filterwarnings("ignore:secrets were redacted")
def test_loaded_rows_are_spark_rows_redacted_by_column_name(shapes, save_shape):
    from pyspark.sql import Row

    failures = load(save_shape("expression").artifact)

    assert failures.rows[0].asDict() == shapes.create_order("O0317") | {"password": "<redacted>"}
    assert [type(row) for row in failures.records] == [Row, Row]
    assert failures.groups[0].error_class == "DIVIDE_BY_ZERO"
    assert failures.groups[0].details.schema == shapes.SCHEMA
    assert failures.to_pandas()[["origin", "error"]].values.tolist() == [
        ["day2.csv:119", "DIVIDE_BY_ZERO"],
        ["day2.csv:140", "DIVIDE_BY_ZERO"],
    ]
    with pytest.raises(OopError, match="only Spark can evaluate it"):
        failures.groups[0].replay()


def test_rows_load_without_pyspark(save_shape, monkeypatch):
    path = save_shape("expression").artifact
    for module in ("pyspark.sql", "pyspark.sql.types"):
        monkeypatch.setitem(sys.modules, module, None)

    row = load(path).rows[1]

    assert (row.order_id, row["qty"], row[1], row.asDict()["note"]) == ("O0338", 0, "C22", None)
    assert repr(row).startswith("Row(order_id='O0338', customer_id='C22'")


def test_origins_and_uncollected_count_survive_round_trip(save_shape):
    entry = save_shape("origins")
    failures = load(entry.artifact)

    assert (failures.count, len(failures.rows)) == (5000, 3)
    assert failures.origins[2].sides[0] == Origin(os.path.abspath("orders.parquet"), row=7)
    assert entry.report.startswith("5,000 rows failed in withColumn(unit_price)\n")
    assert [record["origin"] for record in render_json(entry)["groups"][0]["records"]] == [
        {"file": "orders.parquet", "row": 7},
        {"key": {"segment": "'retail'", "year": "2026"}},
        {"sides": [{"file": "orders.parquet", "row": 7}, {"index": 3}]},
    ]


def test_json_report_has_details(shapes, save_shape):
    (group,) = render_json(save_shape("sql_stream"))["groups"]
    (udf_group,) = render_json(save_shape("return_value"))["groups"]

    assert (group["error_class"], group["batch_id"]) == ("DIVIDE_BY_ZERO", 12)
    assert group["sql_position"]["query"] == shapes.QUERY
    assert group["records"][0]["row"][2:6] == ["27.50", "0", "2026-03-01", "'<redacted>'"]
    (record,) = udf_group["records"]
    assert (record["text"], record["return_value"]) == ("qty=0", "'none'")


@pytest.mark.parametrize("shape", ["expression", "origins"])
def test_hidden_records_keep_error_class_and_no_value(save_shape, shape):
    entry = save_shape(shape, records="hide")

    manifest_text = zipfile.Path(entry.artifact, "manifest.json").read_text()
    assert "[1] [DIVIDE_BY_ZERO] <hidden>" in entry.report
    assert [text for text in ("O0317", "27.50", "retail") if text in manifest_text] == []


def test_explanation_has_no_group_and_prints_as_table(shapes, save_shape, capsys):
    entry = save_shape("explanation")

    assert entry.report.splitlines()[4:6] == [
        "layers.py:11   read.csv(orders)    400 rows",
        "layers.py:34   join(customer_id)     3        1 unmatched, 1 duplicated",
    ]
    assert load(entry.artifact).get_failure_set().explanation == shapes.build_explanation()
    assert render_json(entry)["explanation"]["findings"][0]["line"] == 34
    for command in ("debug", "replay", "make-test"):
        assert main([command, entry.artifact]) == 2
        assert "has no failing record; `pytest-oop show`" in capsys.readouterr().err


def test_explanation_is_redacted():
    explanation = Explanation("row lineage", (Finding("password='planted-value' was dropped"),))

    (saved,) = save_failures(None, None, None, "test_job", explanation=explanation)

    assert "password='<redacted>' was dropped" in saved.entry.report


def report_rows(action, names, rows, error_class="CAST_INVALID_INPUT", **options):
    schema = RowSchema.from_json(json.dumps({"fields": [{"name": name} for name in names]}))
    error = ValueError("invalid value")
    report_failed_rows(
        action,
        action.lineage,
        get_call_site(),
        error,
        rows,
        schema=schema,
        error_class=error_class,
        **options,
    )


def create_action():
    return Action(Step(allocate_step_id(), "select"), list)


def test_rows_are_grouped_by_error_class_and_ordered_by_position():
    action = create_action()
    report_rows(
        action, ["id", "id"], [FailedRow((5, 6), position=9), FailedRow((1, 2), position=0)]
    )
    report_rows(action, ["id", "id"], [FailedRow((3, 4), position=4)], "CAST_OVERFLOW")

    with pytest.raises(JobFailed, match="unknown origin   id=1  id=2") as raised:
        action.enforce_policy()

    failures = raised.value.failures
    assert [group.error_class for group in failures.groups] == [
        "CAST_INVALID_INPUT",
        "CAST_OVERFLOW",
    ]
    assert failures.rows == [(1, 2), (3, 4), (5, 6)]


def test_secret_in_key_or_nested_field_is_redacted():
    action, login = create_action(), create_row(["password", "region"], ["planted-field", "north"])
    origin = Origin.from_sides(Origin.from_key({"api_key": "planted-key"}), Origin(index=1))
    report_rows(action, ["login"], [({"login": login}, origin)], message="invalid planted-key")

    with pytest.raises(JobFailed, match="password='<redacted>', region='north'") as raised:
        action.enforce_policy()

    assert "planted" not in str(raised.value)


def test_uncollected_ignored_rows_count_once_towards_limit(oop):
    def ignore_rows(step, total_count):
        action, options = Action(step, list), {"input_count": 100, "outcome": IGNORED}
        report_rows(action, ["id"], [FailedRow([1])], total_count=total_count, **options)
        action.enforce_policy()

    step = create_action().lineage
    with oop.ignore(max_count=10) as ignored:
        ignore_rows(step, 10)
        ignore_rows(step, 10)
        assert (ignored.count, ignored.fraction) == (10, 0.1)
        with pytest.raises(IgnoreLimitExceeded, match="max_count=10"):
            ignore_rows(step, 11)


def test_debugger_opens_in_user_frame_with_row_and_rows(project, save_shape):
    path = os.path.abspath(save_shape("expression").artifact)
    commands = b"p factor, row.order_id, len(rows)\noop select 2\np row.amount\nnext\nquit\n"

    result = project.run_cli("debug", path, stdin=commands)

    result.stdout.fnmatch_lines(
        ["> *derive()", "*(7, 'O0317', 2)", "*Decimal('3.10')", "*only Spark can evaluate it*"]
    )
    assert result.ret == 0


def test_data_frame_variable_is_saved_without_its_jvm(spark):
    data_frame = spark.range(1)

    saved_value = save_value([data_frame, data_frame.id, spark], MAX_VALUE_BYTES)

    assert list(map(repr, restore_value(saved_value))) == [
        "<placeholder for DataFrame: it needs its Spark session>",
        "<placeholder for Column: it needs its Spark session>",
        "<placeholder for SparkSession: it needs its Spark session>",
    ]


@parametrize_shapes
@pytest.mark.parametrize("version", ["3.14", "3.15"])
def test_stored_artifact_of_shape_opens_whole(shapes, version, shape):
    path = STORED_DIRECTORY / f"format-2-python-{version}" / "rows" / f"{shape}.oop"
    report, failures = ReportEntry.read_from_artifact(str(path)).report, load(path)

    assert [text for text in EXPECTED_TEXTS[shape] if text not in report] == []
    if shape not in ("without_row", "explanation"):
        assert {(row.qty, row.password) for row in failures.rows} == {(0, "<redacted>")}
    for group in failures.groups:
        assert isinstance(group.error, shapes.ArithmeticException | TypeError)
