"""Reports of complete pytest runs, as a CI job receives them."""

import json
import re
import shlex
import shutil
from importlib.resources import files
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest

DOCS = Path(__file__).parents[2] / "docs"
REPORT_OPTIONS = "--oop-html=r.html", "--oop-json=r.json"


@pytest.fixture
def suite(project):
    project.makepyfile(
        pipeline="""
        class Options:
            pass

        REGIONS = {"north", "south", "east", "west", "centre"}

        def parse(line, options=Options()):
            fields = line.split()
            return fields[0], int(fields[1])
        """,
        test_votes="""
        import pytest
        from pipeline import parse

        @pytest.mark.parametrize("day", range(5))
        def test_totals(oop_sc, day):
            oop_sc.parallelize(["a 1", f"b day{day}", "c 3"]).map(parse).collect()

        def test_dirty(oop, oop_sc):
            with oop.ignore(max_fraction=0.5):
                oop_sc.parallelize(["a 1", "short", "c 3", "d 4"]).map(parse).collect()

        def test_clean(oop_sc):
            oop_sc.parallelize(["a 1"]).map(parse).collect()
        """,
    )
    return project


@pytest.fixture
def github_environment(suite, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(suite.path.parent))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(suite.path / "summary.md"))


def get_summary_lines(result):
    return result.stdout.str().partition("ignored records")[2].split("\n=")[0].splitlines()[1:]


def get_annotations(result):
    return [line for line in result.outlines if line.startswith("::")]


def pop_files(project, *names):
    """Return the text of each file in `names`, and delete the files."""
    texts = [(project.path / name).read_text("utf-8") for name in names]
    for name in names:
        (project.path / name).unlink()
    return texts


def parse_junit_cases(xml):
    return {
        (case.get("classname"), case.get("name")): (
            {p.get("name"): p.get("value") for p in case.iter("property")},
            case.findtext("failure"),
        )
        for case in ElementTree.fromstring(xml).iter("testcase")
    }


@pytest.mark.smoke
def test_summary_groups_failures_by_cause_and_lists_ignored_records(suite):
    result = suite.run_pytest()

    assert get_summary_lines(result) == [
        "pipeline.py:8 in parse: ValueError: invalid literal for int() with base 10: 'day0'",
        "    5 records in test_votes.py::test_totals[0], test_votes.py::test_totals[1], "
        "test_votes.py::test_totals[2] and 2 more",
        "    pytest-oop debug oop-artifacts/test_votes-test_totals-0.oop",
        "test_votes.py::test_dirty: 1 of 4 records was ignored in map(parse) (25% of the data)   "
        "pytest-oop debug oop-artifacts/test_votes-test_dirty-ignored.oop",
    ]
    assert get_annotations(result) == []


@pytest.mark.smoke
def test_junit_xml_contains_report_and_properties(suite):
    suite.run_pytest("--junitxml=r.xml")

    cases = parse_junit_cases(*pop_files(suite, "r.xml"))
    properties, failure = cases["test_votes", "test_totals[3]"]
    artifact = "oop-artifacts/test_votes-test_totals-3.oop"
    assert properties == {"oop_failed_records": "1", "oop_artifact": artifact}
    assert "'b day3'" in failure
    assert f"pytest-oop debug {artifact}" in failure
    assert cases["test_votes", "test_dirty"][0]["oop_ignored_records"] == "1"
    assert cases["test_votes", "test_clean"] == ({}, None)


@pytest.mark.smoke
def test_json_report_matches_schema(suite):
    suite.run_pytest("--oop-json=deep/r.json", "--no-summary")

    report = json.loads(*pop_files(suite, "deep/r.json"))
    schema = files("pytest_oop.reports").joinpath("report.schema.json").read_text()
    # Forbid additional properties, so that a field missing from the schema fails the test.
    strict_schema = schema.replace('"required":', '"additionalProperties": false, "required":')
    jsonschema.validate(report, json.loads(strict_schema))
    assert (report["failed_records"], report["ignored_records"]) == (5, 1)
    ignored_entry = report["entries"][0]
    assert (ignored_entry["failed"], ignored_entry["fraction"], ignored_entry["max_fraction"]) == (
        False,
        0.25,
        0.5,
    )
    (group,) = ignored_entry["groups"]
    step = {"name": "map(parse)", "parents": [0], "received": 4, "emitted": 3, "lost": 1}
    assert ignored_entry["steps"][group["step"]] == step
    assert [(r["origin"], r["text"]) for r in group["records"]] == [({"index": 1}, "'short'")]


def test_github_actions_gets_annotations_and_summary_by_default(suite, github_environment):
    suite.makefile(".md", summary="An earlier command's line")

    error, warning = get_annotations(suite.run_pytest("-q"))

    location = f"file={suite.path.name}/pipeline.py,line=8"
    assert error.startswith(f"::error {location},title=map(parse) failed::ValueError: invalid")
    assert error.endswith("pytest-oop debug oop-artifacts/test_votes-test_totals-0.oop")
    assert warning.startswith(f"::warning {location},")
    assert pop_files(suite, "summary.md")[0].startswith(
        "An earlier command's line\n"
        "### pytest-oop: 5 records failed in 5 tests; 1 record was ignored in 1 test\n"
    )


def test_serial_xdist_and_merged_reports_are_identical(suite, github_environment):
    def collect_reports(result):
        return get_annotations(result), pop_files(suite, "r.html", "r.json", "summary.md")

    serial = suite.run_pytest(*REPORT_OPTIONS, "--junitxml=r.xml")
    expected, cases = collect_reports(serial), parse_junit_cases(*pop_files(suite, "r.xml"))

    parallel = suite.run_pytest(*REPORT_OPTIONS, "--junitxml=r.xml", "-n2")
    assert collect_reports(parallel) == expected
    assert get_summary_lines(parallel) == get_summary_lines(serial)
    assert parse_junit_cases(*pop_files(suite, "r.xml")) == cases

    merged = suite.run_cli(
        "report", "oop-artifacts", "--html=r.html", "--json=r.json", "--junitxml=r.xml"
    )
    assert collect_reports(merged) == expected
    assert merged.outlines[:4] == get_summary_lines(serial)
    merged_cases = parse_junit_cases(*pop_files(suite, "r.xml"))
    assert {
        key: (properties, bool(text)) for key, (properties, text) in cases.items() if properties
    } == {key: (properties, bool(text)) for key, (properties, text) in merged_cases.items()}


def test_run_without_failures_overwrites_previous_report(suite, github_environment):
    suite.makefile(".json", r="stale")

    result = suite.run_pytest(*REPORT_OPTIONS, "-k", "clean")

    page, report = pop_files(suite, "r.html", "r.json")
    assert "No record failed or was ignored" in page
    assert json.loads(report)["entries"] == []
    assert get_annotations(result) == []
    assert not (suite.path / "summary.md").exists()


def test_unwritable_report_warns_and_other_reports_are_written(suite):
    result = suite.run_pytest("--oop-html=pipeline.py/r.html", "--oop-json=r.json", "-k", "dirty")

    assert result.ret == 0
    result.stdout.fnmatch_lines(["pytest-oop: warning: cannot write *r.html: *"])
    assert json.loads(*pop_files(suite, "r.json"))["ignored_records"] == 1


def test_report_merges_shards_and_continues_after_damaged_artifact(suite):
    suite.run_pytest("--oop-dir=shards/1", "-k", "dirty")
    suite.run_pytest("--oop-dir=shards/2", "-k", "totals")
    (suite.path / "shards/2/cut.oop").write_bytes(b"PK")

    result = suite.run_cli("report", "shards", "shards/1", "--json=r.json")

    assert result.ret == 2
    result.stderr.fnmatch_lines(["pytest-oop: shards/2/cut.oop is damaged*"])
    result.stdout.fnmatch_lines(["5 records failed in 5 tests; 1 record was ignored in 1 test"])
    entries = json.loads(*pop_files(suite, "r.json"))["entries"]
    assert entries[0]["artifact"] == "shards/1/test_votes-test_dirty-ignored.oop"


def test_run_command_writes_report_for_script(project):
    project.makepyfile(
        job="""
        from pytest_oop import Context
        Context("local[1]").parallelize(["x"]).map(int).count()
        """
    )

    assert project.run_cli("run", "--json=r.json", "job.py").ret == 1

    assert json.loads(*pop_files(project, "r.json"))["failed_records"] == 1


def test_report_error_names_missing_directory(project):
    result = project.run_cli("report", "nowhere")

    assert result.ret == 2
    result.stderr.fnmatch_lines(["pytest-oop: cannot search nowhere for artifacts: No such*"])


@pytest.mark.parametrize("service", ["GitHub Actions", "GitLab"])
def test_documented_ci_recipes_create_files_they_upload(suite, monkeypatch, service):
    section = (DOCS / "reports.md").read_text().partition(f"\n## {service}\n")[2]
    recipe = re.search(r"```yaml\n(.*?)```", section, re.DOTALL)[1]
    recipe = re.sub(r"\$\{\{ matrix.\w+ \}\}|\$SUITE", "votes", recipe)
    shutil.move(suite.path / "pipeline.py", suite.mkdir("tests"))
    (suite.path / "tests/votes").mkdir()
    shutil.move(suite.path / "test_votes.py", suite.path / "tests/votes")
    monkeypatch.setenv("PYTHONPATH", "tests")

    test_command, merge_command = map(shlex.split, re.findall(r"- (?:run: )?(pytest.*)", recipe))

    assert suite.run_pytest(*test_command[1:]).ret == 1
    assert suite.run_cli(*merge_command[1:]).ret == 0
    uploads = re.findall(r"(?:path|paths|junit): \[?([\w./-]+)", recipe)
    assert uploads and all((suite.path / upload).exists() for upload in uploads)
    assert "5 records failed" in pop_files(suite, "oop-report.html")[0]


@pytest.mark.parametrize("options", [[], ["-n2"]])
@pytest.mark.parametrize(("ignore", "expected_outcome"), [("1", "ignored"), (None, "failed")])
def test_import_time_job_is_reported_once_and_cleared_on_success(
    project, options, ignore, expected_outcome
):
    source = f"""
        from pytest_oop import Context, Harness

        with Harness(ignore={ignore!r}), Context("local[1]") as sc:
            sc.parallelize(["1", "x"]).map(int).count()

        def test_it(): pass
    """
    project.makepyfile(test_it=source)
    project.run_pytest("--oop-json=r.json", *options)
    (entry,) = json.loads((project.path / "r.json").read_text())["entries"]
    assert [group["outcome"] for group in entry["groups"]] == [expected_outcome]
    assert len(list(project.path.glob("oop-artifacts/*"))) == 1

    project.makepyfile(test_it=source.replace('"x"', '"22"'))
    project.run_pytest(*options).assert_outcomes(passed=1)
    assert list(project.path.glob("oop-artifacts/*")) == []


def test_html_omits_limit_for_scopes_with_different_limits(project):
    project.makepyfile("""
        def test_it(oop, oop_sc):
            for texts in ("xyz", "x"):
                with oop.ignore(max_count=len(texts)):
                    oop_sc.parallelize(texts).map(int).count()
    """)
    project.run_pytest("--oop-html=r.html")
    page = (project.path / "r.html").read_text()
    assert "4 records" in page and "the limit is" not in page


def test_xfail_reason_is_redacted(project):
    project.makepyfile("""
        import pytest

        def test_it(oop, oop_sc):
            with oop.raises(TypeError) as failed:
                oop_sc.parallelize([{"password": "planted" + "Row7"}]).map(int).count()
            pytest.xfail(f"known: {failed.records}")
    """)
    assert "known: [{'password': '<redacted>'}]" in project.run_pytest("-rx").stdout.str()


def test_replay_after_rename_shows_saved_source_and_current_reports_missing_function(project):
    project.makepyfile(
        votes="def parse(text):\n    return int(text)",
        test_it="import votes\ndef test_it(oop_sc): oop_sc.parallelize('x').map(votes.parse).sum()",
    )
    project.run_pytest()
    project.makepyfile(votes="RATE = 2\ndef parse_vote(text):\n    return 0")
    artifact = "oop-artifacts/test_it-test_it.oop"
    assert "return int(text)" in project.run_cli("replay", artifact).stderr.str()
    result = project.run_cli("replay", "--current", artifact)
    assert result.ret == 2
    assert "parse is no longer defined in votes.py" in result.stderr.str()
