"""The artifact format: round trips, and `BadArtifact` for invalid or oversized files."""

import json
import os
import zipfile
from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from oop_engine.driver.manifest import build_manifest, restore_failures
from pytest_oop import BadArtifact, Context, Harness, load
from pytest_oop.artifacts import archive
from pytest_oop.artifacts.migrations import migrate_manifest
from pytest_oop.reports import github, html, json_report, junit, terminal
from pytest_oop.reports.entry import ReportEntry

STORED_ARTIFACT = Path(__file__).with_name("format-1.oop")
ARTIFACT_BYTES = STORED_ARTIFACT.read_bytes()
MANIFEST_JSON = zipfile.Path(STORED_ARTIFACT, archive.MANIFEST_FILENAME).read_text()


def configure_hypothesis(max_examples):
    """Return a decorator that runs `max_examples` Hypothesis examples with a fixed seed."""
    return lambda test: seed(2018)(
        settings(max_examples=max_examples, deadline=None, database=None)(test)
    )


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("format") / "some.oop"


def write_manifest(path, text):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr(archive.MANIFEST_FILENAME, text)
    return path


def raise_error(record):
    raise (ValueError if record else KeyError)(record)


TEXT_STRATEGY = st.text(st.characters(exclude_categories=()), max_size=8)
RECORD_STRATEGY = st.recursive(
    st.none()
    | st.integers()
    | st.floats(allow_nan=False)
    | TEXT_STRATEGY
    | st.binary()
    | st.dates(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(TEXT_STRATEGY, inner),
    max_leaves=6,
)


@configure_hypothesis(40)
@given(records=st.lists(RECORD_STRATEGY, min_size=1, max_size=12))
def test_write_and_load_preserve_arbitrary_records(path, records):
    with Harness(workers=0) as oop, Context("local[3]") as sc, oop.raises() as failed:
        sc.parallelize(records).map(raise_error).collect()
    manifest = build_manifest(failed.get_failure_set())

    with path.open("wb") as file:
        archive.write_artifact(file, manifest)

    assert load(path).records == records
    assert load(path).origins == failed.origins
    loaded = archive.read_artifact(path, with_pickles=True)
    expected_json = archive.encode_manifest(manifest, bytes.hex)
    assert archive.encode_manifest(loaded, bytes.hex) == expected_json


@configure_hypothesis(100)
@given(size=st.integers(0, len(ARTIFACT_BYTES) - 1))
def test_load_rejects_truncated_file(path, size):
    path.write_bytes(ARTIFACT_BYTES[:size])

    with pytest.raises(BadArtifact, match=r"some\.oop is damaged"):
        load(path)


@configure_hypothesis(300)
@given(offset=st.integers(0, len(ARTIFACT_BYTES) - 1), noise=st.binary(min_size=1, max_size=4))
def test_corrupted_file_is_rejected_or_read_unchanged(path, offset, noise):
    path.write_bytes(ARTIFACT_BYTES[:offset] + noise + ARTIFACT_BYTES[offset + len(noise) :])

    expected = archive.read_artifact(STORED_ARTIFACT, with_pickles=True)
    with suppress(BadArtifact):
        assert archive.read_artifact(path, with_pickles=True) == expected


def iter_key_paths(value, prefix=()):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*prefix, key)
            yield from iter_key_paths(item, (*prefix, key))


LIMIT_KEY_PATHS = [("max_fraction",), ("max_count",)]
EDGE_CASE_VALUES = [
    None,
    True,
    -1,
    0,
    2,
    2**63,
    10**400,
    float("nan"),
    1e308,
    "",
    "\ud800\n",
    [],
    [0],
    {},
]


@configure_hypothesis(400)
@given(
    key_path=st.sampled_from([*LIMIT_KEY_PATHS, *iter_key_paths(json.loads(MANIFEST_JSON))]),
    new_value=st.sampled_from(EDGE_CASE_VALUES),
)
def test_mutated_manifest_is_rejected_or_renders_in_every_report(path, key_path, new_value):
    fields = json.loads(MANIFEST_JSON)
    reduce(getitem, key_path[:-1], fields)[key_path[-1]] = new_value

    try:
        entry = ReportEntry.read_from_artifact(str(write_manifest(path, json.dumps(fields))))
    except BadArtifact as error:
        assert "some.oop" in str(error)
        return
    for render in (
        html.render_report,
        json_report.render_report,
        junit.render_report,
        github.render_step_summary,
    ):
        assert render([entry]).encode()
    lines = [*terminal.format_summary([entry]), *github.iter_workflow_commands([entry])]
    assert "".join(lines).encode()
    assert restore_failures(entry.manifest).count == entry.manifest.total


@pytest.mark.parametrize(
    ("key_path", "new_value"),
    [
        (("steps", 1, "worst"), [1, 0]),
        (("steps", 1, "worst"), [1]),
        (("groups", 0, "members", 0, "order"), []),
        (("groups", 0, "members", 0, "column_texts"), ["1"]),
        (("groups", 0, "first", "stack", 0, "location", "line"), 2**31),
        (("groups", 0, "first", "stack", 0, "location", "file"), "\0"),
        (("groups", 0, "first", "stack", 0, "first_line"), -1),
        (("groups", 0, "first", "stack", 0, "parameters"), ["record", "record"]),
        (("groups", 0, "first", "errors", 0, "type"), "\ud800"),
        (("groups",), []),
    ],
)
def test_inconsistent_manifest_is_rejected(path, key_path, new_value):
    fields = json.loads(MANIFEST_JSON)
    reduce(getitem, key_path[:-1], fields)[key_path[-1]] = new_value

    with pytest.raises(BadArtifact, match="invalid manifest"):
        archive.read_artifact(write_manifest(path, json.dumps(fields)))


def test_format_1_manifest_gets_stored_type_names():
    value = {"type": "oop_engine.capture.operators.Arguments", "text": "oop_engine.capture"}

    assert migrate_manifest({"format": 1, "groups": [value]}) == {
        "format": 2,
        "groups": [value | {"type": "pytest_oop.Arguments"}],
    }


@configure_hypothesis(40)
@given(
    depth=st.integers(1, 2 * archive.MAX_JSON_DEPTH) | st.integers(1, 10**6), in_dicts=st.booleans()
)
def test_json_nesting_over_max_depth_is_rejected(path, depth, in_dicts):
    opening, closing = ('{"\\"]\\\\":', "}") if in_dicts else ("[", "]")
    write_manifest(path, f'{{"later":{opening * depth}"[[["{closing * depth},{MANIFEST_JSON[1:]}')

    if depth < archive.MAX_JSON_DEPTH:  # A field that a later version adds is ignored.
        assert archive.read_artifact(path) == archive.read_artifact(STORED_ARTIFACT)
    else:
        with pytest.raises(BadArtifact, match="nested over the limit of 32 levels"):
            archive.read_artifact(path)


def test_manifest_over_max_uncompressed_size_is_rejected(path):
    write_manifest(path, MANIFEST_JSON.ljust(archive.MAX_MANIFEST_BYTES + 1))

    with pytest.raises(BadArtifact, match="its manifest is over the limit of 64 MiB"):
        archive.read_artifact(path)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("file_size", archive.MAX_TOTAL_BYTES, "unpacked, it is over the limit of 512 MiB"),
        ("comment", b" " * 65_000, "its index is over the limit"),
        ("compress_type", zipfile.ZIP_BZIP2, "unknown compression"),
    ],
    ids=["size", "index", "compression"],
)
def test_invalid_zip_index_is_rejected_before_decompression(path, field, value, message):
    with zipfile.ZipFile(write_manifest(path, MANIFEST_JSON), "a") as file:
        for number in range(300):
            file.writestr(str(number), b"")
            setattr(file.getinfo(str(number)), field, value)

    with pytest.raises(BadArtifact, match=message):
        archive.read_artifact(path)


def test_oversized_file_is_rejected_before_reading(path):
    path.touch()
    os.truncate(path, archive.MAX_TOTAL_BYTES + 1)

    with pytest.raises(BadArtifact, match="it is over the limit of 512 MiB"):
        archive.read_artifact(path)
    path.unlink()


def test_newer_format_error_suggests_upgrade(path):
    with pytest.raises(BadArtifact, match=r"it has format 99.*upgrade pytest-oop"):
        archive.read_artifact(write_manifest(path, '{"format": 99}'))


def test_non_artifact_path_error_names_reason(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with zipfile.ZipFile(tmp_path / "download.zip", "w") as file:
        file.write(STORED_ARTIFACT, "inner.oop")

    expected_messages = {
        "pipe": "not a file",
        ".": "a directory",
        "absent": "No such file",
        "download.zip": "unpack it first",
    }
    for name, message in expected_messages.items():
        with pytest.raises(BadArtifact, match=message):
            archive.read_artifact(tmp_path / name)


def test_records_over_size_budget_are_saved_as_placeholders(tmp_path, oop_sc):
    with Harness(dir=tmp_path, ignore="100%") as oop:
        oop_sc.range(12).map(lambda n: f"x{n:<2000000}").map(int).count()

    records = load(*oop.artifacts).records
    assert [isinstance(record, str) for record in records] == [True] * 9 + [False] * 3
    assert "placeholder for str: it is larger than" in repr(records[-1])
