"""Artifacts written by earlier releases and other Python versions load without data loss.

`stored/test_write.py` describes how they were generated.
"""

import dataclasses
import json
import pickletools
import shutil
import sys
import traceback
import zipfile
from functools import partial
from pathlib import Path

import pytest

from oop_engine import stored_names
from oop_engine.capture.stack_frames import SavedFrame
from oop_engine.driver.manifest import build_manifest
from oop_engine.replay.frame_builder import rebuild_operator
from oop_engine.values.placeholders import Placeholder
from oop_engine.values.saved_value import SavedValue, restore_value
from pytest_oop import OopError, load
from pytest_oop.artifacts import archive, migrations

STORED_DIRECTORY = Path(__file__).with_name("stored")
FIRST_RELEASE = STORED_DIRECTORY / "911c04a-python-3.11"
VERSION_DIRECTORIES = sorted(path for path in STORED_DIRECTORY.iterdir() if any(path.glob("*.oop")))
ARTIFACTS = sorted(STORED_DIRECTORY.glob("*/*.oop"))
parametrize_versions = pytest.mark.parametrize(
    "version_directory", VERSION_DIRECTORIES, ids=lambda path: path.name
)
parametrize_artifacts = pytest.mark.parametrize(
    "path", ARTIFACTS, ids=lambda path: f"{path.parent.name}-{path.stem}"
)


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    """Return a working directory that has `helpers.py`, but not the module of the jobs."""
    shutil.copy(STORED_DIRECTORY / "helpers.py", tmp_path)
    (tmp_path / "rates.txt").write_text("EUR 2\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("helpers", None)


def get_failing_locals(path):
    *_, (frame, _) = traceback.walk_tb(load(path).groups[0].error.__traceback__)
    return frame.f_locals


def iter_values(node):
    if isinstance(node, SavedValue):
        yield node
    elif isinstance(node, SavedFrame) and (node.is_library or node.module.startswith("pandas.")):
        return  # Its variables load only with the library's version that saved them.
    elif isinstance(node, tuple | dict):
        for child in node.values() if isinstance(node, dict) else node:
            yield from iter_values(child)


@parametrize_artifacts
def test_every_stored_value_loads(path):
    manifest = archive.read_artifact(path, with_pickles=True)
    values = [value for value in iter_values(manifest) if value.data]

    assert len(values) > 4
    assert [repr(obj) for obj in map(restore_value, values) if isinstance(obj, Placeholder)] == []
    assert [value.type_name for value in values if value.type_name.startswith("oop_engine")] == []


@parametrize_artifacts
def test_every_manifest_entry_is_read_and_written_back(path):
    def remove_pickle_names(entry):
        return {**entry, "data": bool(entry["data"])} if "data" in entry else entry

    parse = partial(json.loads, object_hook=remove_pickle_names)
    original_json = zipfile.Path(path, archive.MANIFEST_FILENAME).read_text()
    stored_json = json.dumps(migrations.migrate_manifest(json.loads(original_json)))
    manifest = archive.read_artifact(path, with_pickles=True)

    written_json = archive.encode_manifest(manifest, bytes.hex)

    assert parse(written_json) == parse(stored_json)


@parametrize_artifacts
def test_replay_raises_stored_error(path):
    (group,) = load(path).groups

    with pytest.raises(type(group.error)) as raised:
        group.replay()

    assert raised.value.args == group.error.args


@parametrize_versions
def test_counts_and_origins_are_preserved(version_directory):
    failures = load(version_directory / "closures.oop")
    steps = archive.read_artifact(version_directory / "closures.oop").steps

    assert (failures.count, failures.fraction, failures.records) == (1, 1 / 3, ["x0"])
    assert [str(origin) for origin in failures.origins] == ["index 1"]
    assert [(step.input_count, step.ignored_count) for step in steps] == [
        (None, 0),
        (3, 0),
        (3, 1),
        (2, 0),
    ]
    assert [step.kind == "map" for step in steps] == [s.name.startswith("map(") for s in steps]


@parametrize_versions
def test_classes_of_unimportable_module_keep_fields_and_methods(version_directory):
    (order,) = load(version_directory / "classes.oop").records
    order_class = type(order)

    assert repr(order) == (
        "Order(number=2, price='x', customer=Customer(name='Verdi', region='Lazio'), "
        "status=<Status.PAID: 2>, tags=['new'])"
    )
    assert order == order_class(2, "x") < order_class(3, "1")
    assert hash(order) == hash(order_class(2, "x"))
    assert dataclasses.replace(order, price="1.2").get_cents() == 300
    assert order_class(1, "1").tags == []
    assert order.customer._replace(name="Neri").greet() == "ciao Neri"
    assert type(order.customer)("Neri").region == "Lazio"
    assert (order.status.describe(), order.status is type(order.status)(2)) == ("paid", True)
    with pytest.raises(dataclasses.FrozenInstanceError):
        order.other = 1


@parametrize_versions
def test_variables_and_error_are_preserved(version_directory):
    error = load(version_directory / "classes.oop").groups[0].error
    variables = get_failing_locals(version_directory / "classes.oop")

    assert (type(error).__name__, error.number) == ("PriceError", 2)
    assert type(error.__cause__) is ValueError
    assert (repr(variables["note"]), variables["note"].length) == ("Note('urgent')", 6)
    assert variables["position"]._asdict() == {"row": 1, "column": 2}


@parametrize_versions
def test_lambdas_on_same_line_are_rebuilt_separately(version_directory):
    chain = load(version_directory / "closures.oop").groups[0].snapshots[0].chain

    append_zero, convert, negate = (rebuild_operator(saved).function for saved in chain)

    assert (append_zero("1"), convert("10"), negate(11)) == ("10", 11, -11)


@parametrize_versions
def test_job_resources_are_preserved(version_directory):
    variables = get_failing_locals(version_directory / "resources.oop")

    assert variables["rates"].value == {"EUR": 2}
    assert variables["counter"].added_terms == []
    assert (variables["task"].partitionId(), variables["task"].attemptNumber()) == (0, 0)
    assert variables["task"].getLocalProperty("unset") is None
    assert variables["settings"].get("a") == "b"
    assert (variables["rate_file"].name, variables["rate_file"].mode) == ("/project/rates.txt", "r")
    assert "cannot be pickled" in repr(variables["mutex"])


@parametrize_versions
def test_debugger_steps_through_rebuilt_function(project, version_directory):
    shutil.copy(STORED_DIRECTORY / "helpers.py", project.path)
    commands = b"p order.price\noop replay\nnext\nnext\np label, note\noop result\nquit\n"

    result = project.run_cli("debug", version_directory / "classes.oop", stdin=commands)

    result.stdout.fnmatch_lines(
        [
            "*(Pdb) 'x'",
            '-> note, position = Note("urgent"), Position(1, 2)',
            "*('order-2', Note('urgent'))",
            "*PriceError: invalid price in order 2*",
        ]
    )
    result.stdout.no_fnmatch_line("*could not load*")


def test_unsaved_source_comes_from_checkout_with_note():
    saved = load(FIRST_RELEASE / "closures.oop").groups[0].snapshots[0].operator
    format_label = (
        load(FIRST_RELEASE / "imported_function.oop").groups[0].snapshots[0].chain[0].function
    )
    notes = []

    assert restore_value(saved.function, notes)("2") == 3
    assert notes == []
    assert restore_value(format_label, notes)(1) == "order-1"
    assert notes == [
        "the source of format_label was not saved: using helpers.py as it is here, with the same "
        "names and literals"
    ]


@pytest.mark.parametrize("edit", [("order-", "item-"), ("{number}", "{abs(number)}")])
def test_unsaved_function_that_differs_in_checkout_is_not_run(checkout, edit):
    (checkout / "helpers.py").write_text(
        (STORED_DIRECTORY / "helpers.py").read_text().replace(*edit)
    )
    saved = load(FIRST_RELEASE / "imported_function.oop").groups[0].snapshots[0].chain[0]

    with pytest.raises(OopError, match=r"format_label was compiled by Python 3\.11"):
        rebuild_operator(saved)


def test_object_without_any_source_keeps_its_fields():
    with (
        zipfile.ZipFile(FIRST_RELEASE / "classes.oop") as original,
        zipfile.ZipFile("no-source.oop", "w") as copy,
    ):
        for name in set(original.namelist()) - {archive.MANIFEST_FILENAME}:
            copy.writestr(name, original.read(name))
        manifest = json.loads(original.read(archive.MANIFEST_FILENAME))
        copy.writestr(archive.MANIFEST_FILENAME, json.dumps({**manifest, "sources": {}}))

    (order,) = load("no-source.oop").records

    assert (order.number, order.customer.name, order.status.name) == (2, "Verdi", "PAID")
    assert repr(get_failing_locals("no-source.oop")["note"]) == "Note(text='urgent')"
    with pytest.raises(OopError, match=r"Order\.get_cents was compiled by Python 3\.11"):
        order.get_cents()


def test_every_stored_name_resolves():
    for name in stored_names.LOCATIONS:
        assert stored_names.find_stored_name(stored_names.get_stored_object(name)) == name
    for module, names in migrations._STORED_NAMES_BY_MODULE.items():
        assert all(migrations.migrate_global(module, name) for name in names)


@pytest.mark.parametrize(
    "job",
    [
        lambda pairs: pairs.glom().sample(True, 2.0).zipWithIndex().repartition(2).count(),
        lambda pairs: pairs.zipWithUniqueId().randomSplit([1])[0].distinct().count(),
        lambda pairs: pairs.subtract(pairs).count(),
        lambda pairs: pairs.sortByKey(numPartitions=2, keyfunc=str).count(),
        lambda pairs: pairs.repartitionAndSortWithinPartitions().count(),
        lambda pairs: pairs.foldByKey(0, max).count(),
        lambda pairs: pairs.pipe("cat").lookup("a"),
        lambda pairs: pairs.values().histogram(2),
        lambda pairs: pairs.values().histogram([0, 1]),
        lambda pairs: pairs.values().stats(),
        lambda pairs: pairs.top(1),
        lambda pairs: pairs.foreachPartition(list),
        lambda pairs: pairs.saveAsTextFile("output"),
    ],
)
def test_new_artifact_names_no_movable_module(oop, oop_sc, job):
    with oop.raises(ValueError) as failed:
        job(oop_sc.parallelize([("a", "x")], 2).mapValues(int))
    manifest = build_manifest(failed.get_failure_set())

    pickles = [value.data for value in iter_values(manifest)]
    strings = {argument for data in pickles for _, argument, _ in pickletools.genops(data)}

    assert {text for text in strings if "oop_engine" in str(text)} <= {stored_names.__name__}
    assert "Placeholder" not in strings
