"""Artifacts open on another machine, in another checkout and in a later version."""

import marshal
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from pytest_oop import load
from pytest_oop.artifacts import archive
from pytest_oop.artifacts.foreign_code import CodeRebuilder, parse_foreign_code

STORED_ARTIFACT = Path(__file__).with_name("format-1.oop")


def run_debugger(project, artifact, *commands):
    result = project.run_cli("debug", artifact, stdin="\n".join([*commands, "q\n"]).encode())
    assert result.ret == 0
    return result.stdout


def test_show_prints_format_1_artifact(project):
    project.run_cli("show", "--locals", STORED_ARTIFACT).stdout.fnmatch_lines(
        [
            "test_poll.py::test_run",
            "3 of 4 records failed in map(parse)",
            "[[]1] LookupError: no time in 'Verdi Lazio 02-03-2018'   (2 records)",
            "    poll.py:17 in parse",
            "    caused by ValueError: invalid literal for int() with base 10: '02-03-2018'",
            "    index 3   'Neri Veneto 03-03-2018'",
            "        fields = [[]'Verdi', 'Lazio', '02-03-2018']",
        ]
    )


def test_load_reads_format_1_artifact():
    failures = load(STORED_ARTIFACT)

    assert (failures.count, failures.fraction) == (3, 0.75)
    assert failures.records == ["Verdi Lazio 02-03-2018", "Rossi", "Neri Veneto 03-03-2018"]
    assert [type(group.error) for group in failures.groups] == [LookupError, IndexError]
    assert type(failures.groups[0].error.__cause__) is ValueError


def test_debug_opens_format_1_artifact_without_source_or_modules(project):
    run_debugger(
        project, STORED_ARTIFACT, "p fields, OPENS", "p region", "p region.name", "ll"
    ).fnmatch_lines(
        [
            "note: poll.py is missing or different here: showing the saved source",
            "note: could not load region*No module named 'regions'",
            "*(?'Verdi', 'Lazio', '02-03-2018'?, datetime.date(2018, 3, 1))",
            "*<placeholder for regions.Region: *> Region(name='Lazio')",
            "*'Lazio'",
            "*17 *->*raise LookupError(*",
        ]
    )


@pytest.fixture
def relocated_artifact(project):
    """Return an artifact from a deleted checkout; `project` is a checkout of the same code."""
    project.makepyfile(
        votes="""
        def clean(text):
            return text.strip()

        def parse(line):
            cleaned = clean(line)
            return int(cleaned)
        """,
        test_job="""
        from votes import parse

        def test_it(oop_sc):
            oop_sc.parallelize([" x "]).map(parse).collect()
        """,
    )
    original_checkout = project.mkdir("first")
    for name in ("votes.py", "test_job.py"):
        shutil.copy(project.path / name, original_checkout)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(original_checkout)
        project.run_pytest("--oop-dir=..")
    shutil.rmtree(original_checkout)
    return project.path / "test_job-test_it.oop"


def test_debug_uses_checkout_source_only_if_unchanged(project, relocated_artifact):
    unchanged_output = run_debugger(project, relocated_artifact, "p cleaned")
    unchanged_output.fnmatch_lines([f"> {project.path / 'votes.py'}(6)parse()", "*'x'"])
    unchanged_output.no_fnmatch_line("note:*")

    project.makepyfile(votes="def parse(line):\n    return 'rewritten'")
    changed_output = run_debugger(project, relocated_artifact, "ll", "p clean(' y ')")
    changed_output.fnmatch_lines(
        ["note: votes.py is missing or diff*", "*->*return int(cleaned)", "*'y'"]
    )
    changed_output.no_fnmatch_line("*rewritten*")


def test_bytecode_of_other_python_version_is_never_executed(project, relocated_artifact):
    """Relabel the artifact as Python 3.99 and corrupt its bytecode, which would crash if run."""
    version = "{}.{}".format(*sys.version_info).encode()
    with zipfile.ZipFile(relocated_artifact) as old, zipfile.ZipFile("foreign.oop", "w") as new:
        for name in old.namelist():
            data = old.read(name).replace(b'"python":"' + version, b'"python":"3.99')
            data = data.replace(b"\x8c\x04" + version, b"\x8c\x043.99")
            # In the marshal format, five counts and the length precede the instructions.
            code = re.compile(rb"(c.{20}s.\0\0\0).{8}", re.DOTALL)
            new.writestr(name, code.sub(lambda match: match[1] + b"\x01\x00" * 4, data))
    assert archive.read_artifact("foreign.oop").python_version == "3.99"

    run_debugger(project, "foreign.oop", "p cleaned", "p clean(line)").fnmatch_lines(
        [
            "note: saved by Python 3.99: its functions are compiled from source",
            "*'x'",
            "*'x'",
        ]
    )
    project.run_cli("make-test", "foreign.oop").stdout.fnmatch_lines(["from votes import parse"])


def test_show_and_report_do_not_unpickle(project):
    mkdir_pickle = b"cos\nmkdir\n(Vunpickled\ntR."
    with zipfile.ZipFile(STORED_ARTIFACT) as old, zipfile.ZipFile("payload.oop", "w") as new:
        for name in old.namelist():
            new.writestr(
                name, old.read(name) if name == archive.MANIFEST_FILENAME else mkdir_pickle
            )

    assert project.run_cli("show", "--all", "--locals", "payload.oop").ret == 0
    assert project.run_cli("report", ".", "--html=r.html", "--json=r.json").ret == 0

    assert not (project.path / "unpickled").exists()
    assert load("payload.oop").groups[0].records[:1] == [None]
    assert (project.path / "unpickled").exists()


def test_artifact_has_no_secret_of_cause_frames_or_of_unrelated_source(project):
    project.makepyfile(
        text_tools="""
        USERS = [("ada", "plantedUnnamed1")]

        def clean(text):
            return text.strip()
        """,
        database="""
        import hmac

        PASSWORD = "".join(["planted", "Global2"])

        def query():
            header = "Key " + PASSWORD
            hmac.new(b"".join([b"planted", b"Library3"]), b"", "unknown digest")
        """,
        test_job="""
        from text_tools import clean

        def parse(text):
            import database

            try:
                database.query()
            except ValueError as error:
                raise KeyError(clean(text)) from error

        def test_it(oop_sc):
            oop_sc.parallelize(["x"]).map(parse).collect()
        """,
    )
    project.run_pytest()

    with zipfile.ZipFile("oop-artifacts/test_job-test_it.oop") as artifact:
        content = b"".join(map(artifact.read, artifact.namelist()))

    assert b"Key <redacted>" in content and b"return text.strip()" in content
    assert re.findall(rb"planted\w+", content) == []


def test_masked_f_string_is_not_compiled_as_other_code():
    source = 'def sign(text):\n    return f"Bearer {text.strip()}"\n'
    code = compile(source, "auth.py", "exec").co_consts[0]
    foreign = parse_foreign_code(marshal.dumps(code.replace(co_consts=()), 2), code.co_consts)
    masked = source.replace("Bearer {text.strip()}", "<redacted>")

    assert CodeRebuilder({"auth.py": source}).compile_saved(foreign) == code
    assert CodeRebuilder({"auth.py": masked}).compile_saved(foreign) is None
