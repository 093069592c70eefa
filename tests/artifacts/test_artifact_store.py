"""Artifacts are written atomically under unique names, and never replace the user's files."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_oop import load
from pytest_oop.artifacts import archive
from pytest_oop.artifacts.artifact_store import ArtifactStore

STORED_ARTIFACT = Path(__file__).with_name("format-1.oop")

FAILING_TESTS = """
import os

def test_a(oop_sc):
    oop_sc.parallelize([os.environ.get("RECORD", "x")]).map(int).collect()

def test_a_b(oop_sc):
    oop_sc.parallelize(["other"]).map(int).collect()
"""

FULL_DISK_FAULT = """
import resource

def inject_fault():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, before[1]))
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, before)
"""

READ_ONLY_FAULT = """
import os

def inject_fault():
    os.chmod("oop-artifacts", 0o555)
    if os.geteuid() != 0:
        return lambda: None
    os.seteuid(65534)  # Root bypasses file permissions.
    return lambda: os.seteuid(0)
"""

SAVE_PATCH = """
from pytest_oop.artifacts import archive, artifact_store

save = artifact_store.ArtifactStore.save_artifact

def save_with_fault(*arguments):
    restore = inject_fault()
    try:
        return save(*arguments)
    finally:
        restore()

artifact_store.ArtifactStore.save_artifact = save_with_fault
"""


def list_artifact_names(project):
    return sorted(os.listdir(project.path / "oop-artifacts"))


@pytest.mark.parametrize(
    ("fault_source", "reason"),
    [(FULL_DISK_FAULT, "File too large"), (READ_ONLY_FAULT, "Permission denied")],
    ids=["full", "read-only"],
)
def test_unwritable_artifact_directory_warns_and_preserves_failure(project, fault_source, reason):
    project.makepyfile(test_it=FAILING_TESTS, conftest=fault_source + SAVE_PATCH)
    project.mkdir("oop-artifacts")

    result = project.run_pytest("-W", "error", "--oop-html=r.html")

    result.assert_outcomes(failed=2, warnings=2)
    result.stdout.fnmatch_lines(
        ["E *JobFailed: 1 of 1 record failed*", "E *index 0   'x'", f"*no artifact*: {reason}"]
    )
    result.stdout.no_fnmatch_line("*pytest-oop debug*")
    assert list_artifact_names(project) == []
    assert "No artifact could be saved" in (project.path / "r.html").read_text()


def test_rerun_replaces_only_artifacts_of_same_test(project, monkeypatch):
    project.makepyfile(test_it=FAILING_TESTS)
    project.run_pytest()
    directory = project.path / "oop-artifacts"
    (directory / "notes.oop").write_text("user content")
    (directory / "test_it-test_a-ignored.oop").write_text("other user content")
    original_names = list_artifact_names(project)

    monkeypatch.setenv("RECORD", "again")
    project.run_pytest("test_it.py::test_a")
    assert list_artifact_names(project) == original_names
    assert load(directory / "test_it-test_a.oop").records == ["again"]

    monkeypatch.setenv("RECORD", "1")
    project.run_pytest("test_it.py::test_a").assert_outcomes(passed=1)
    assert list_artifact_names(project) == [
        "notes.oop",
        "test_it-test_a-ignored.oop",
        "test_it-test_a_b.oop",
    ]


def test_user_file_with_artifact_name_is_not_overwritten(project):
    project.makepyfile(test_it=FAILING_TESTS)
    user_file = Path(
        shutil.copy(STORED_ARTIFACT, project.mkdir("oop-artifacts") / "test_it-test_a.oop")
    )

    project.run_pytest("test_it.py::test_a").stdout.fnmatch_lines(["*debug *test_it-test_a-*.oop"])

    assert user_file.read_bytes() == STORED_ARTIFACT.read_bytes()


def test_special_test_ids_get_unique_filenames_with_and_without_xdist(project):
    ids = ["a/b", "a b", "A b", "../../up", "é", "è", "$(x);'", "\0\n", "x" * 999, "x" * 1000]
    project.makepyfile(
        test_it=f"""
        import pytest

        @pytest.mark.parametrize("text", {ids!a})
        def test_it(oop_sc, text):
            oop_sc.parallelize([text]).map(int).collect()
        """
    )

    project.run_pytest("--oop-workers=0")
    serial_names = list_artifact_names(project)
    project.run_pytest("--oop-workers=0", "-n2")

    assert list_artifact_names(project) == serial_names
    assert len({name.lower() for name in serial_names}) == len(ids)
    assert all(name.isascii() and len(name) < 130 for name in serial_names)
    records = [load(project.path / "oop-artifacts" / name).records[0] for name in serial_names]
    assert sorted(records) == sorted(ids)


def test_concurrent_saves_under_one_name_preserve_every_artifact(tmp_path):
    program = """
import pathlib, sys
from pytest_oop.artifacts import archive, artifact_store
manifest = archive.read_artifact(sys.argv[1], with_pickles=True)
for n in range(20):
    store = artifact_store.ArtifactStore(pathlib.Path(sys.argv[2]))
    store.save_artifact(manifest._replace(root_directory=sys.argv[3] + str(n)), "t")
"""
    writers = [
        subprocess.Popen([sys.executable, "-c", program, STORED_ARTIFACT, tmp_path, writer_id])
        for writer_id in "ab"
    ]
    while any(writer.poll() is None for writer in writers):
        for path in tmp_path.glob("*.oop"):
            assert archive.read_artifact(path).total == 3  # A partial file would raise.

    assert len({archive.read_artifact(path).root_directory for path in tmp_path.iterdir()}) == 40


def test_oversized_manifest_is_saved_with_fewer_records(tmp_path, monkeypatch):
    manifest = archive.read_artifact(STORED_ARTIFACT, with_pickles=True)
    monkeypatch.setattr(archive, "MAX_MANIFEST_BYTES", len(archive.encode_manifest(manifest)))

    failures = load(ArtifactStore(tmp_path).save_artifact(manifest, "owner"))

    assert (failures.count, len(failures.records)) == (3, 2)


def test_copied_artifact_is_not_deleted_by_rerun(project):
    project.makepyfile(test_it=FAILING_TESTS)
    project.run_pytest("--oop-dir=other")
    shutil.copytree(project.path / "other", project.path / "oop-artifacts")
    shutil.copy(project.path / "other/test_it-test_a.oop", project.path / "other/copy.oop")
    project.makepyfile(test_it="def test_a(): pass")

    project.run_pytest(), project.run_pytest("--oop-dir=other")

    assert list_artifact_names(project) == ["test_it-test_a.oop", "test_it-test_a_b.oop"]
    assert sorted(os.listdir(project.path / "other")) == ["copy.oop", "test_it-test_a_b.oop"]


def test_artifact_is_retained_when_its_test_does_not_run(project):
    project.makepyfile(test_it=FAILING_TESTS)
    project.run_pytest()
    project.run_pytest("--setup-plan")
    project.makepyfile(test_it="import pytest\ndef test_a(): pytest.skip()")
    project.run_pytest()
    assert list_artifact_names(project) == ["test_it-test_a.oop", "test_it-test_a_b.oop"]


def test_scripts_with_same_filename_get_separate_artifacts(project):
    script = "from pytest_oop import Context\nContext().parallelize('x').map(int).sum()"
    project.makepyfile(**{"daily/main": script, "weekly/main": script})
    for directory in ("daily", "weekly", "daily"):
        project.run_cli("run", f"{directory}/main.py")
    assert len(list_artifact_names(project)) == 2


def test_report_option_does_not_overwrite_test_file(project):
    test_file = project.makepyfile(test_it=FAILING_TESTS)
    project.run_pytest("--oop-html", "test_it.py").stdout.fnmatch_lines(
        ["*cannot write*test_it.py*"]
    )
    assert test_file.read_text() == FAILING_TESTS.strip()


def test_clear_removes_artifacts_of_earlier_runs_only(run_and_read_entries, oop_sc, tmp_path):
    [entry] = run_and_read_entries(oop_sc.parallelize("x").map(int).count)
    store = ArtifactStore(tmp_path / "store")
    path = store.save_artifact(entry.manifest, "owner")
    store.clear_artifacts("owner")
    assert path.exists()
    store.start_run("owner")
    store.clear_artifacts("owner")
    assert not path.exists()
