"""End-to-end tests of the plugin, with pytest in a subprocess."""

import pytest

from pytest_oop import load
from pytest_oop.options import Options

FAILING_TEST = """
def parse(text):
    return int(text)

def test_job(oop_sc):
    oop_sc.parallelize(["1", "x", "2", "y"], 1).map(parse).sum()
"""


def list_artifact_names(project, directory="oop-artifacts"):
    return sorted(path.name for path in project.path.glob(f"{directory}/*"))


@pytest.mark.smoke
def test_failure_report_fits_one_screen_and_names_loadable_artifact(project):
    project.makepyfile(test_job=FAILING_TEST)
    result = project.run_pytest()
    lines = result.outlines
    report = lines[next(n for n, line in enumerate(lines) if "_ test_job _" in line) :]
    assert len(report) < 30 and "oop_engine" not in str(result.stdout)
    result.stdout.fnmatch_lines(
        [
            "E       pytest_oop.JobFailed: 2 of 4 records failed in map(parse)",
            "E*test_job.py:2 in parse",
            "E*index 1   'x'",
            "E       debug it:  pytest-oop debug oop-artifacts/test_job-test_job.oop",
        ]
    )
    path = project.path / "oop-artifacts" / "test_job-test_job.oop"
    project.run_cli("show", path).stdout.fnmatch_lines(["2 of 4 records failed*", "*index 3   'y'"])
    assert load(path).records == ["x", "y"]
    with pytest.raises(ValueError, match="'x'"):
        load(path).groups[0].replay()


def test_failures_with_same_message_each_have_snapshot(project):
    project.makepyfile(test_job="def test_job(oop_sc): oop_sc.range(4).map(lambda n: n / 0).sum()")
    project.run_pytest().assert_outcomes(failed=1)
    (group,) = load(project.path / "oop-artifacts" / "test_job-test_job.oop").groups
    type_names = [snapshot.errors[0].type_name for snapshot in group.snapshots]
    assert type_names == ["ZeroDivisionError"] * 4


def test_expected_failure_saves_no_artifact_and_opens_no_debugger(project):
    project.makepyfile(
        """
        import pytest, pytest_oop

        @pytest.fixture
        def job(oop_sc):
            return oop_sc.parallelize("x").map(int).count

        def test_pytest_raises(job):
            with pytest.raises(pytest_oop.JobFailed):
                job()

        def test_oop_raises(oop, job):
            with oop.raises(ValueError, match="literal"):
                job()

        @pytest.mark.xfail
        def test_xfail(job):
            job()
        """
    )
    result = project.run_pytest("--oop-debug")
    result.assert_outcomes(passed=2, xfailed=1)
    assert list_artifact_names(project) == [] and "(Pdb)" not in str(result.stdout)


def test_raises_fails_on_different_error_or_no_error(project):
    project.makepyfile(
        """
        def test_other(oop, oop_sc):
            with oop.raises(KeyError):
                oop_sc.parallelize("x").map(int).count()

        def test_none(oop):
            with oop.raises(KeyError):
                pass
        """
    )
    project.run_pytest().stdout.fnmatch_lines(
        ["E*expected KeyError", "E*no job failed with KeyError"]
    )


@pytest.mark.parametrize("mode", ["prepend", "append", "importlib"])
@pytest.mark.parametrize("is_package", [False, True])
def test_workers_load_test_modules_and_conftest_in_every_import_mode(project, mode, is_package):
    project.makepyfile(
        **{
            "suite/conftest": """
            import pytest

            def double(n):
                return 2 * n

            @pytest.fixture
            def double_function():
                return double
            """,
            "suite/test_it": """
            from dataclasses import dataclass

            @dataclass(frozen=True)
            class Box:
                n: int

            class BoxError(Exception):
                pass

            def unbox(box):
                if box.n == 2:
                    raise BoxError
                return box.n

            def test_it(oop, oop_sc, double_function):
                boxes = oop_sc.range(3).map(double_function).map(Box).distinct()
                with oop.ignore(max_count=1, errors=BoxError) as ignored:
                    assert boxes.map(unbox).sum() == 4
                assert ignored.records == [Box(2)]
            """,
        }
    )
    if is_package:
        (project.path / "suite" / "__init__.py").touch()
    project.run_pytest(f"--import-mode={mode}", "-W", "error").assert_outcomes(passed=1)


def test_ignore_option_and_marker_apply_and_appear_in_summary(project):
    marked_header = "import pytest\n@pytest.mark.oop_ignore(max_count=2)\ndef test_job"
    project.makepyfile(
        test_job=FAILING_TEST, test_marked=FAILING_TEST.replace("def test_job", marked_header)
    )
    project.run_pytest().assert_outcomes(passed=1, failed=1)
    result = project.run_pytest("--oop-ignore=50%")
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["test_job.py::test_job: 2 of 4 records were ignored*", "test_m*"])
    project.run_pytest("--oop-ignore=1").stdout.fnmatch_lines(
        ["E*IgnoreLimitExceeded*max_count=1*"]
    )


def test_command_line_option_overrides_ini_key(project):
    project.makepyfile(test_job=FAILING_TEST)
    project.makeini("[pytest]\noop_dir = from_ini\noop_first_failure = true\noop_workers = 1")
    project.run_pytest().stdout.fnmatch_lines(["E*at least 1 record failed*"])
    project.run_pytest("--oop-dir=from_cli", "-p", "no:cacheprovider")
    expected = ["test_job-test_job.oop"]
    assert (
        list_artifact_names(project, "from_ini")
        == list_artifact_names(project, "from_cli")
        == expected
    )


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"ignore": "150%"}, "^--oop-ignore: the limit must be"),
        ({"workers": "-1"}, "^--oop-workers: must be a non-negative integer"),
        ({"workers": -1}, "^--oop-workers: must be a non-negative integer, got -1$"),
        ({"window": True}, "^--oop-window: must be a non-negative integer, got True$"),
        ({"inspect": 65536}, "^--oop-inspect: must be a port"),
        ({"redact": ["("]}, "^--oop-redact:.*nor a valid regular expression"),
        ({"no_jvm": True, "backend": "spark"}, "^--oop-no-jvm conflicts with"),
    ],
)
def test_parse_rejects_invalid_value_and_names_option(values, message):
    with pytest.raises(ValueError, match=message):
        Options.parse(values, "oop-")


@pytest.mark.parametrize("zero", [0, "0"])
def test_parse_distinguishes_zero_from_false(zero):
    enabled = Options.parse({"workers": zero, "reorder": zero, "inspect": zero}, "")
    assert enabled == Options(workers=0, reorder=0, inspect=0)
    assert Options.parse({"reorder": False, "inspect": "false"}, "") == Options()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--oop-ignore=150%"], "--oop-ignore: the limit must be*"),
        (["--oop-debug", "-n2"], "--oop-debug cannot be combined with -n*"),
    ],
)
def test_invalid_option_is_usage_error(project, arguments, message):
    result = project.run_pytest(*arguments)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([f"ERROR: {message}"])


@pytest.mark.smoke
def test_unused_plugin_does_not_import_engine_or_pyspark(project):
    project.makepyfile(
        """
        import sys

        def test_it():
            assert not {"cloudpickle", "pyspark", "oop_engine.errors"} & set(sys.modules)
        """
    )
    project.run_pytest().assert_outcomes(passed=1)


def test_harness_in_script_saves_uncaught_failure_without_importing_pytest(project):
    project.makepyfile(
        job="""
        import sys
        from pytest_oop import Context, Harness, MapReduce, handle

        with Harness(), Context("local[2]") as sc:
            assert "pytest" not in sys.modules
            sc.parallelize(["opaque"]).map(lambda text: int(password := text * 2)).count()
        """
    )
    output = project.runpython("job.py").stderr
    output.fnmatch_lines(["debug it:  * oop-artifacts/job.oop"])
    assert "opaqueopaque" not in str(output) and "oop_engine" not in str(output)
    result = project.run_cli("run", "--dir", "other", "job.py")
    assert list_artifact_names(project) == list_artifact_names(project, "other") == ["job.oop"]
    assert result.ret == 1 and "oop_engine" not in str(result.stderr)


def test_timeout_names_record_and_leaves_pool_usable(project):
    project.makepyfile(
        """
        import time, pytest

        def test_start_pool(oop_sc):
            oop_sc.range(2).count()

        @pytest.mark.timeout(3)
        def test_slow(oop_sc):
            oop_sc.parallelize([600], 1).map(lambda seconds: time.sleep(seconds)).count()

        def test_next(oop_sc):
            assert oop_sc.range(4).sum() == 6
        """
    )
    result = project.run_pytest()
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["*was stopped in <lambda>*on index 0: 600"])


@pytest.mark.parametrize("options", [[], ["--cov-branch", "-n2"]])
def test_coverage_includes_lines_executed_on_workers(project, options):
    project.makepyfile(
        sign="def sign(n):\n    if n < 0:\n        return -1\n    return 1",
        test_it="from sign import sign\ndef test_it(oop_sc): oop_sc.range(-1, 1).map(sign).sum()",
    )
    project.run_pytest("--cov=sign", *options).stdout.fnmatch_lines(["sign.py * 100%"])


def test_failed_job_output_is_redacted_in_junit_logs(project):
    project.makepyfile(
        """
        def connect(half):
            password = half * 2
            print("trying", password)
            raise ConnectionError

        def test_it(oop_sc):
            oop_sc.parallelize(["opaque"]).foreach(connect)
        """
    )
    project.run_pytest("--junitxml=out.xml", "-o", "junit_logging=all")
    junit_xml = (project.path / "out.xml").read_text()
    assert "trying &lt;redacted&gt;" in junit_xml and "opaqueopaque" not in junit_xml


def test_conftest_hooks_add_backend_report_and_redaction_rule(project):
    project.makeconftest(
        """
        from pytest_oop import Context

        class CustomBackend:
            def context(self):
                return Context("local[3]")

            def close(self):
                pass

        def pytest_oop_backend(name):
            return CustomBackend() if name == "custom" else None

        def pytest_oop_redact():
            return ["iban"]

        def pytest_oop_report(entries, config):
            for entry in entries:
                (failed_record,) = entry.manifest.groups[0].failed_records
                (config.rootpath / "custom.txt").write_text(failed_record.record.text)
        """
    )
    project.makepyfile(
        """
        def test_it(oop_sc):
            oop_sc.parallelize([{"iban": "IT" * 5, "n": oop_sc.defaultParallelism}]).map(int).sum()
        """
    )
    project.run_pytest("--oop-backend=custom").assert_outcomes(failed=1)
    assert (project.path / "custom.txt").read_text() == "{'iban': '<redacted>', 'n': 3}"
    assert project.run_pytest("--oop-backend=unknown").ret == pytest.ExitCode.USAGE_ERROR


def test_ignore_marker_does_not_apply_to_shared_fixture(project):
    project.makepyfile(
        """
        import pytest
        from pytest_oop import Context

        @pytest.fixture(scope="module")
        def total():
            return Context("local[1]").parallelize("1x").map(int).sum()

        @pytest.mark.oop_ignore(max_count=1)
        def test_relaxed(total): pass

        def test_strict(total): pass
        """,
        test_module_marker="""
        from test_ignore_marker_does_not_apply_to_shared_fixture import pytest, total

        pytestmark = pytest.mark.oop_ignore(max_count=1)

        def test_it(total): pass
        """,
    )
    project.run_pytest().assert_outcomes(errors=2, passed=1)


def test_assertion_after_expected_failure_retains_color_codes(project):
    project.makepyfile(
        """
        def test_it(oop, oop_sc):
            with oop.raises():
                oop_sc.parallelize("x").map(int).sum()
            assert [1, 2] == [1, 3]
        """
    )
    output = str(project.run_pytest("--color=yes").stdout)
    assert "At index 1 diff: \x1b[" in output and r"\x1b" not in output
