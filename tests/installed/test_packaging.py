"""The wheel's contents, and installation from the wheel and from git."""

import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.packaging, pytest.mark.xdist_group("installed")]

ROOT = Path(__file__).parents[2]


def test_wheel_contains_only_the_two_packages(wheel):
    top_level_names = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    packages = {name for name in top_level_names if "dist-info" not in name}
    assert packages == {"pytest_oop", "oop_engine"}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_demo_runs_in_clean_environment(request, create_environment, tmp_path, source):
    requirement = request.getfixturevalue("wheel")
    if source == "git":
        subprocess.run(["git", "clone", "-q", ROOT, tmp_path / "clone"], check=True)
        requirement = f"pytest-oop @ git+{(tmp_path / 'clone').as_uri()}"
    run_command = create_environment(requirement)
    project_directory = tmp_path / "work"
    shutil.copytree(ROOT / "demo", project_directory)
    shutil.copytree(ROOT / "fixtures" / "oop_samples", project_directory / "oop_samples")
    (project_directory / "test_spark.py").write_text("def test_it(oop_spark): pass")
    output = run_command(project_directory, "pytest", "--oop-html=report.html")
    assert "1 failed, 1 passed, 1 skipped, 1 error" in output and "pytest-oop[spark]" in output
    show_output = run_command(
        project_directory, "pytest-oop", "show", "oop-artifacts/test_poll-test_totals.oop"
    )
    assert "3 of 200,000 records failed in map(parse)" in show_output
    assert "map(parse)" in (project_directory / "report.html").read_text()
