"""The secrets that only a frame reveals, and the text of a `JobFailed`'s cause."""

import json
import pickle
import re
import traceback
import types

import pytest

from oop_engine.driver.manifest import build_manifest
from oop_engine.redaction.redactor import create_redactor
from pytest_oop import Harness, JobFailed

pytestmark = pytest.mark.oop_inline

CANARY = "".join(["Zq7", "x9", "Kw"])

RECORD_FORMATS = {
    "csv": (lambda text, age: f"ada,{text},{age}", lambda line: line.split(",")[1:]),
    "quoted": (
        lambda text, age: f'"a,b";"{text}";{age}',
        lambda line: line.replace('"', "").split(";")[1:],
    ),
    "words": (lambda text, age: f"ada  {text} {age}", lambda line: line.split()[1:]),
    "bytes": (lambda text, age: f"{text}\t{age}".encode(), lambda line: line.decode().split()),
    "fixed width": (lambda text, age: f"ada{text}{age}", lambda line: (line[3:-1], line[-1])),
    "json": (
        lambda text, age: json.dumps({"p": text, "a": age}),
        lambda line: json.loads(line).values(),
    ),
    "list": (lambda text, age: ["ada", text, age], lambda fields: fields[1:]),
    "nested": (
        lambda text, age: (1, {"row": [f"{text}|{age}"]}),
        lambda pair: pair[1]["row"][0].split("|"),
    ),
    "object": (lambda text, age: types.SimpleNamespace(p=text, a=age), lambda row: (row.p, row.a)),
}


def create_parser(split_record):
    def parse_age(record):
        password, age = split_record(record)
        return int(age) if password else None

    return parse_age


def build_failure_manifest(rdd, redactor=None):
    with pytest.raises(JobFailed) as caught:
        rdd.collect()
    assert CANARY not in str(caught.value)
    manifest = build_manifest(caught.value.failures.get_failure_set(), redactor)
    assert not re.findall(rf"{CANARY}\d+".encode(), pickle.dumps(manifest))
    return manifest


@pytest.mark.parametrize("record_format", RECORD_FORMATS)
def test_secret_field_is_masked_in_failing_and_neighboring_records(oop_sc, record_format):
    encode_record, split_record = RECORD_FORMATS[record_format]
    records = [encode_record(f"{CANARY}{n:02}", age) for n, age in enumerate("111" + "x" * 13)]

    manifest = build_failure_manifest(
        oop_sc.parallelize(records, 1).map(create_parser(split_record))
    )

    first_record, *_, last_record = (r.record.text for r in manifest.groups[0].failed_records)
    assert "x" in first_record
    assert last_record == ("'<redacted>'" if record_format == "fixed width" else first_record)


def test_secret_field_is_masked_upstream_and_in_malformed_records(oop_sc):
    lines = [f"ada,{CANARY}1,x,IT", f"bob,{CANARY}2,1,IT", f"c,d,{CANARY}3,1,IT", f"e;{CANARY}4"]

    def parse_age(fields):
        _, password, age, _ = fields
        return int(age) if password else None

    rdd = oop_sc.parallelize(lines, 1).map(lambda line: line.split(",")).map(parse_age)
    manifest = build_failure_manifest(rdd, redactor := create_redactor())

    texts = {r.record.text for group in manifest.groups for r in group.failed_records}
    assert "['c', 'd', '<redacted>', '1', 'IT']" in texts
    assert (
        redactor.redact_output("read eve,opaque,3,FR\na, b, c, d")
        == "read eve,<redacted>,3,FR\na, b, c, d"
    )


def unpack_line(line):
    _, password, age = line.strip().split(",")
    return password, int(age)


def index_fields(line):
    fields = line.split(",")
    age = int(fields[2])
    password = fields[1]
    return password, age


@pytest.mark.parametrize(
    ("parse", "line", "expected_text"),
    [
        (unpack_line, f"Rossi,Ada,{CANARY}1,30", "'Rossi,<redacted>,<redacted>,30'"),
        (unpack_line, f"{CANARY}1,30", "'<redacted>,<redacted>'"),
        (index_fields, f"ada,{CANARY}1,x", "'ada,<redacted>,x'"),
    ],
)
def test_field_is_masked_if_function_fails_before_binding_it(oop_sc, parse, line, expected_text):
    manifest = build_failure_manifest(oop_sc.parallelize([f"bob,{CANARY}2,1", line], 1).map(parse))
    assert manifest.groups[0].failed_records[0].record.text == expected_text


class LoginError(Exception):
    def __str__(self):
        return "rejected " + self.args[0][::-1]


def raise_chained_error(text):
    try:
        int(text)
    except ValueError as error:
        error.add_note(text)
        raise LookupError("no user") from error


def raise_error(error):
    raise error


@pytest.mark.parametrize("records", ["show", "hide"])
@pytest.mark.parametrize(
    "fail",
    [
        int,
        open,
        {}.__getitem__,
        raise_chained_error,
        lambda text: raise_error(LoginError(text[::-1])),
        lambda text: raise_error(ExceptionGroup("two", [KeyError(1), ValueError(text)])),
    ],
)
def test_text_of_cause_is_redacted_and_group_error_is_not(oop_sc, fail, records):
    rdd = oop_sc.parallelize([{"password": CANARY}]).map(lambda row: fail(row["password"]))
    with Harness(records=records), pytest.raises(JobFailed) as caught:
        rdd.collect()

    cause, error = caught.value.__cause__, caught.value.failures.groups[0].error
    assert CANARY not in "".join(traceback.format_exception(caught.value)) + repr(cause)
    assert CANARY in "".join(traceback.format_exception(error))
    assert isinstance(cause, type(error))
    assert traceback.extract_tb(cause.__traceback__) == traceback.extract_tb(error.__traceback__)
