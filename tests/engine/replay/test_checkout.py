"""An artifact's paths map to the checkout around the working directory."""

import shutil

import pytest

from oop_engine.replay.checkout import find_checkout

FILES = ("src/parsing.py", "tests/test_job.py")


@pytest.mark.parametrize(
    ("saved_root", "working_directory", "expected"),
    [
        ("first", "first/tests", "first"),
        ("first", "second", "second"),
        ("first", "second/src", "second"),
        ("first", "first/nested/tests", "first/nested"),
        ("first/tests", "second", "second"),
        ("first/tests", "second/tests", "second"),
        ("first", ".", "first"),
    ],
)
def test_checkout_around_working_directory_is_preferred(
    tmp_path, monkeypatch, saved_root, working_directory, expected
):
    for checkout in ("first", "second", "first/nested"):
        for path in (tmp_path / checkout / file for file in FILES):
            path.parent.mkdir(parents=True)
            path.touch()
    monkeypatch.chdir(tmp_path / working_directory)
    saved_files = [str(tmp_path / "first" / file) for file in FILES]
    checkout = find_checkout(str(tmp_path / saved_root), saved_files)
    assert checkout.relocate_path(saved_files[0]) == str(tmp_path / expected / FILES[0])


def test_commands_use_code_of_second_checkout_from_subdirectory(project, tmp_path, monkeypatch):
    (project.mkdir("src") / "parsing.py").write_text("def parse(text): return int(text)")
    project.makeini("[pytest]\npythonpath = src")
    project.makepyfile(
        test_job="""
        from parsing import parse

        def test_job(oop_sc):
            oop_sc.parallelize("x").map(parse).count()
        """
    )
    project.run_pytest()
    second_checkout = shutil.copytree(project.path, tmp_path / "second")
    (project.path / "src/parsing.py").write_text("def parse(text): return len(text)")
    monkeypatch.chdir(second_checkout / "src")
    artifact = "../oop-artifacts/test_job-test_job.oop"
    assert project.run_cli("replay", "--current", artifact).ret == 1

    (second_checkout / "src/parsing.py").write_text("def parse_text(text): return int(text)")
    result = project.run_cli("make-test", artifact)
    assert (result.ret, result.stdout.str()) == (1, "")
    result.stderr.fnmatch_lines(["*parse is no longer defined in parsing*"])

    (second_checkout / "src/parsing.py").unlink()
    result = project.run_cli("replay", "--current", artifact)
    result.stderr.fnmatch_lines(["*src/parsing.py is not in this checkout*"])
