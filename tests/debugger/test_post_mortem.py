"""Post-mortem debugging of a failure in a real terminal."""

import pytest

FAILING_JOB = """
import json

LIMIT = 10


def make_checker(offset):
    def check(line, *extra):
        fields = line.split()
        value = json.loads(fields[1]) + offset
        return fields[0], min(value, LIMIT)

    return check


def test_job(oop_sc):
    lines = ["a 1", "b x", "c 2", "d y", "e"]
    rdd = oop_sc.parallelize(lines, 1).map(str.lower).map(make_checker(5))
    rdd.mapValues(lambda v: -v).collect()
"""
ARTIFACT = "oop-artifacts/test_job-test_job.oop"


@pytest.fixture(params=["--oop-debug", "--pdb", "artifact"])
def debugger(request, project, terminal):
    """Return a `Terminal` at the first debugger prompt, for each way to open the debugger."""
    project.makepyfile(test_job=FAILING_JOB)
    if request.param == "artifact":
        project.run_pytest()
        debugger = terminal("pytest_oop", "debug", ARTIFACT)
    else:
        debugger = terminal("pytest", request.param)
    debugger.intro = debugger.wait_for_prompt()
    debugger.under_pytest = request.param != "artifact"
    return debugger


@pytest.mark.smoke
def test_pdb_commands_use_worker_variables(debugger):
    assert "3 of 5 records failed" in debugger.intro and "test_job.py(9)check()" in debugger.intro
    assert debugger.run_command("p fields, offset, LIMIT") == "(['b', 'x'], 5, 10)"
    assert (
        debugger.run_command("pp [f + line[0] for f in 'a'] if False else fields") == "['b', 'x']"
    )
    assert debugger.run_command("args") == "line = 'b x'\nextra = ()"
    assert "->" in debugger.run_command("l") and "def check" in debugger.run_command("ll")
    stack_trace = debugger.run_command("where")
    assert "raw_decode" in stack_trace
    assert "oop_engine" not in stack_trace
    assert "_pytest" not in stack_trace
    assert "loads()" in debugger.run_command("down") and "check()" in debugger.run_command("up")
    debugger.child.sendline("interact")
    debugger.child.expect(">>> ")
    debugger.child.sendline("fields * 2")
    debugger.child.expect_exact("['b', 'x', 'b', 'x']")
    debugger.child.expect(">>> ")
    debugger.child.sendeof()
    debugger.wait_for_prompt()
    if debugger.under_pytest:
        assert "test_job()" in debugger.run_command("up")
        assert debugger.run_command("p len(lines)") == "5"
    debugger.run_until_exit()
    assert debugger.child.exitstatus == int(debugger.under_pytest)


def test_oop_commands_inspect_and_step_through_failures(debugger):
    assert "oop next-record" in debugger.run_command("oop")
    debugger.run_command("oop = 'mine'")
    assert debugger.run_command("oop.upper()") == "'MINE'"
    assert "origin:    index 1" in debugger.run_command("oop record")
    steps = debugger.run_command("oop pipeline")
    assert "map(lower)" in steps and steps.count("<- 'b x'") == 2
    assert "3  index 4   'e'" in debugger.run_command("oop failures")
    diff = debugger.run_command("oop diff")
    assert "offset is the same in all: 5" in diff and "['d', 'y']" in diff
    debugger.run_command("oop select 2")
    assert debugger.run_command("p fields") == "['d', 'y']"
    assert "must be from 1 to 3" in debugger.run_command("oop select 9")

    assert "-> fields = line.split()" in debugger.run_command("step")
    debugger.run_command("next")
    debugger.run_command("fields[1] = '3'")
    assert "loads()" in debugger.run_command("step")
    assert "--Return--" in debugger.run_command("return")
    debugger.run_command("until")
    assert debugger.run_command("where").count(".py(") == 1
    assert "mapValues(<lambda>)" in debugger.run_command("oop next-op")
    assert debugger.run_command("p v") == "8"
    assert "Result (1 record): [('d', -8)]" in debugger.run_command("oop result")
    assert debugger.run_command("p fields") == "['d', 'y']"

    assert "3 failing records (0 not kept)" in debugger.run_command("oop replay failing")
    assert "JSONDecodeError" in debugger.run_command("oop next-record")
    assert debugger.run_command("p line") == "'d y'"
    debugger.run_command("oop replay window")
    assert debugger.run_command("p line") == "'a 1'"
    debugger.run_command("break 10, value == 7")
    debugger.run_command("continue")
    assert debugger.run_command("p line") == "'c 2'"
    assert "[('a', -6), ('c', -7)]" in debugger.run_command("continue")

    partition_output = debugger.run_command("oop replay partition")
    assert ("-> fields" if debugger.under_pytest else "input is not available") in partition_output
    for _ in range(40 * debugger.under_pytest):
        assert "oop_engine" not in debugger.run_command("step")
    assert "oop_engine" not in debugger.run_until_exit("quit")


def test_reload_applies_edit_to_replay_only(debugger, edit_file):
    edit_file("test_job.py", "value = json.loads(fields[1]) + offset", "value = (")
    assert "refused: test_job.py:9: SyntaxError" in debugger.run_command("oop reload")
    edit_file("test_job.py", "value = (", "value = get_weight(fields[1])")
    definitions = "import math\nLIMIT = 99\ndef get_weight(t):\n    return math.e"
    edit_file("test_job.py", "LIMIT = 10", definitions)
    assert "+LIMIT = 99" in debugger.run_command("oop changes")
    assert "Reloaded test_job.py" in debugger.run_command("oop reload")
    assert "json.loads" in debugger.run_command("ll")
    assert "[('b', -2.718281828459045)]" in debugger.run_command("oop result")
    assert "no job is held" in debugger.run_command("oop commit")


@pytest.mark.parametrize(
    ("pdb_class", "pattern"), [("IPython.core.debugger:Pdb", "ipdb> "), ("pdb:Pdb", r"\(Pdb\) ")]
)
def test_custom_pdbcls_supports_oop_commands(project, terminal, pdb_class, pattern):
    project.makepyfile(test_job=FAILING_JOB)
    for command in (("pytest", "--oop-debug"), ("pytest_oop", "debug", ARTIFACT)):
        debugger = terminal(*command, f"--pdbcls={pdb_class}", prompt=pattern)
        debugger.wait_for_prompt()
        assert "'b x'" in debugger.run_command("oop record")
        assert "Replaying" in debugger.run_command("oop replay")
        debugger.run_command("next")
        assert "['b', 'x']" in debugger.run_command("p fields")
        assert "The replay is over" in debugger.run_command("continue")
        debugger.run_until_exit()


def test_replay_restores_files_and_stubs_other_resources(project, terminal):
    project.makefile(".txt", table="one\r\ntwo\r\nthree\r\nfour", log="kept")
    project.makepyfile(
        test_job="""
        import threading

        def scan_table(record):
            lock, table, log = threading.Lock(), open("table.txt"), open("log.txt", "a")
            log.write("+")
            log.flush()
            for row in table:
                assert row != "two\\n"

        def test_job(oop_sc):
            oop_sc.parallelize([1]).foreach(scan_table)
        """
    )
    debugger = terminal("pytest", "--oop-debug")
    debugger.wait_for_prompt()
    assert debugger.run_command("p list(table)") == "['three\\n', 'four']"
    assert debugger.run_command("p log.write('lost'), log.flush()") == "(4, None)"
    assert "placeholder for a _thread.lock" in debugger.run_command("lock.acquire()")
    assert "log.txt was not touched" in debugger.run_command("oop result")
    assert (project.path / "log.txt").read_text() == "kept+"


BREAKPOINT_TESTS = """
def double(n):
    twice = 2 * n
    if n == 3:
        breakpoint()
    return twice

def test_breakpoint(oop_sc):
    assert oop_sc.range(5).map(double).sum() == 20

def test_break_when(oop, oop_sc):
    numbers = oop_sc.range(5).map(abs)
    total = numbers.map(lambda n: n + 100)
    oop.break_when(numbers, lambda n: n == 4)
    assert total.sum() == 510
"""


@pytest.mark.parametrize("workers", ["0", "2"])
def test_breakpoint_does_not_stop_job_and_opens_debugger_at_hit(project, terminal, workers):
    project.makepyfile(test_job=BREAKPOINT_TESTS)
    project.run_pytest("--oop-workers", workers).assert_outcomes(passed=2)
    debugger = terminal("pytest", "--oop-debug", "--oop-workers", workers)
    assert "1 record reached the breakpoint in map(double)" in debugger.wait_for_prompt()
    assert debugger.run_command("p twice") == "6"
    assert "-> twice = 2 * n" in debugger.run_command("step")
    debugger.run_command("continue")
    assert "break_when(<lambda>)" in debugger.run_command("continue")
    assert debugger.run_command("p record") == "4"
    assert "map(<lambda>)" in debugger.run_command("step") and debugger.run_command("p n") == "4"
    debugger.run_command("continue")
    assert "2 passed" in debugger.run_until_exit()


def test_capture_saves_and_reraises_any_exception(project):
    project.makepyfile(
        service="""
        import asyncio
        from pytest_oop import Harness

        oop = Harness()

        @oop.capture()
        async def fetch(path):
            raise KeyError(path)

        @oop.capture()
        def handle(request, retries=0):
            return 1 // request["n"]

        for attempt in (lambda: handle({"n": 0}, retries=2), lambda: asyncio.run(fetch("/a"))):
            try:
                attempt()
            except (ZeroDivisionError, KeyError) as error:
                print(*error.__notes__)
        """,
        test_plain="""
        def test_plain(oop):
            with oop.capture():
                total = sum([1, 2])
                assert total == 4
        """,
    )
    first, second = (line.split()[-1] for line in project.runpython("service.py").outlines)
    assert "request={'n': 0}, retries=2" in str(project.run_cli("show", first).stdout)
    assert "path='/a'" in str(project.run_cli("show", second).stdout)
    project.run_cli("replay", first).stderr.fnmatch_lines(["*in handle", "ZeroDivisionError*"])
    project.run_pytest().stdout.fnmatch_lines(["E*assert 3 == 4", "E*debug it:*test_plain.oop"])
    result = project.run_cli("debug", "oop-artifacts/test_plain-test_plain.oop", stdin=b"p total\n")
    result.stdout.fnmatch_lines(["(Pdb) 3"])


def test_captured_exception_is_redacted(project, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "opaque-value")
    project.makepyfile(
        """
        import os

        def test_it(oop):
            with oop.capture():
                raise ValueError(os.environ["DB_PASSWORD"])
        """
    )
    output = str(project.run_pytest().stdout)
    assert "ValueError: <redacted>" in output and "opaque-value" not in output


def test_replay_current_reports_records_that_still_fail(project, edit_file):
    project.makepyfile(
        table="def lookup(name):\n    return {'a': 1}.get(name)",
        test_job="""
        from table import lookup

        def test_job(oop_sc):
            oop_sc.parallelize("abc").map(lambda n: n).map(lambda name: lookup(name) + 1).count()
        """,
    )
    project.run_pytest()
    table_path = project.path / "table.py"
    edits = ("1}", "1}", 2), ("1}", "1, 'b': 2}", 1), ("name)\n", "name)\n", 1)
    for old, new, failure_count in edits:
        table_path.write_text(table_path.read_text().replace(old, new, 1))
        result = project.run_cli("replay", "--current", ARTIFACT)
        assert result.ret == 1
        assert result.outlines[-1] == f"Still failing: {failure_count} of 2 saved records"
    assert result.outlines[0].startswith("index 2   TypeError")
    edit_file("test_job.py", "lookup(name) + 1", "(lookup(name) or 0) + 1")
    assert project.run_cli("replay", "--current", ARTIFACT).ret == 0


def test_replay_current_fails_if_edit_was_not_applied(project, edit_file):
    project.makepyfile(
        test_job="""
        from functools import partial

        def parse(text, base):
            return int(text, base)

        parse_number = partial(parse, base=16)

        def test_job(oop_sc):
            oop_sc.parallelize(["0xf!"]).map(parse_number).collect()
        """
    )
    project.run_pytest()
    edit_file("test_job.py", "int(text, base)", "int(text.strip('!'), base)")
    edit_file("test_job.py", "base=16", "base=10")  # A fresh run fails with this base.
    result = project.run_cli("replay", "--current", ARTIFACT)
    assert result.ret == 1
    result.stdout.fnmatch_lines(
        ["An edit was not applied: *parse_number*", "*: 0 of 1 *job again*"]
    )


def test_replay_uses_fresh_copies_for_indirectly_called_function(project, terminal):
    project.makepyfile(
        job="""
        OUT, SEEN = open("out.txt", "a", buffering=1), []

        def invert(record):
            SEEN.append(OUT.write("+"))
            return 1 // record.pop("n")
        """,
        test_job="""
        import job

        def test_job(oop_sc):
            oop_sc.range(1).map(lambda n: {"n": n}).map(lambda record: job.invert(record)).count()
        """,
    )
    debugger = terminal("pytest", "--oop-debug")
    debugger.wait_for_prompt()
    assert all("ZeroDivisionError" in debugger.run_command("oop result") for _ in range(2))
    assert debugger.run_command("p __import__('job').SEEN") == "[]"
    assert (project.path / "out.txt").read_text() == "+"


def test_replay_current_fails_if_saved_code_does_not_reproduce_error(project, edit_file):
    project.makepyfile(
        test_job="""
        def assert_unique(numbers):
            seen = set()
            for number in numbers:
                assert number not in seen
                seen.add(number)
            return seen

        def test_job(oop_sc):
            oop_sc.parallelize([*range(100), 0], 1).mapPartitions(assert_unique).count()
        """
    )
    project.run_pytest()
    result = project.run_cli("replay", "--current", ARTIFACT)
    assert result.ret == 1 and "the saved code also passes" in str(result.stdout)


def test_masked_literal_is_not_reported_as_source_change(project, edit_file):
    project.makepyfile(
        test_job="""
        PASSWORD = "opaque[*]"

        def test_job(oop_sc):
            oop_sc.parallelize("x", int(bool(PASSWORD))).map(lambda text: int(text)).collect()
        """
    )
    project.run_pytest()
    output = str(project.run_cli("debug", ARTIFACT, stdin=b"oop changes\nrestart\nq\n").stdout)
    assert "Nothing has changed" in output and "different here" not in output
    assert "cannot be started again" in output
    assert project.run_cli("debug", ARTIFACT, "--pdbcls", "os:getcwd").ret == 2
    edit_file("test_job.py", "int(text)", "int(text, 36)")
    output = str(project.run_cli("debug", ARTIFACT, stdin=b"oop reload\noop result\nq\n").stdout)
    assert "Result (1 record): [33]" in output


def test_flat_map_generator_that_exits_is_stepped_and_still_fails(project):
    project.makepyfile(
        test_job="""
        import sys

        def iter_numbers(text):
            yield len(text)
            sys.exit(0)

        def test_job(oop_sc):
            oop_sc.parallelize("x").flatMap(iter_numbers).count()
        """
    )
    project.run_pytest()
    result = project.run_cli("debug", ARTIFACT, stdin=b"oop replay\nnext\nquit\n")
    result.stdout.fnmatch_lines(["*Replaying*", "-> yield len(text)"])
    result = project.run_cli("replay", "--current", ARTIFACT)
    assert (result.ret, result.outlines[0]) == (1, "index 0   SystemExit: 0")
