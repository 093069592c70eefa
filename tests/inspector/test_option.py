"""Tests of `pytest --oop-inspect` and `pytest-oop run --inspect`."""

import re
import socket

import pytest

URL_PATTERN = r"http://127\.0\.0\.1:\d+/\?token=[\w-]{32}"

API_QUERY_TEST = """
    import json, urllib.request

    def test_api_reports_record_count(oop, oop_sc):
        oop_sc.range(7).map(str).collect()
        with urllib.request.urlopen(oop.inspector_url.replace("/?", "/api/jobs/1?")) as response:
            assert json.load(response)["steps"][-1]["received"] == 7
"""


@pytest.fixture(autouse=True)
def disable_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def test_url_is_printed_first_when_quiet_and_path_is_not_parsed_as_port(project):
    path = project.makepyfile(API_QUERY_TEST)
    result = project.run_pytest("-q", "--oop-inspect", path)
    result.assert_outcomes(passed=1)
    assert re.fullmatch(f"pytest-oop inspector: {URL_PATTERN}", result.outlines[0])


def test_ini_key_sets_port(project):
    project.makepyfile(API_QUERY_TEST)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        project.makeini(f"[pytest]\noop_inspect = {port}")
        project.run_pytest().stderr.fnmatch_lines(
            [f"*--oop-inspect: *cannot listen on port {port}*"]
        )
    result = project.run_pytest()
    result.assert_outcomes(passed=1)
    assert f"http://127.0.0.1:{port}/" in result.stdout.str()


def test_invalid_port_is_usage_error(project):
    project.run_pytest("--oop-inspect=70000").stderr.fnmatch_lines(
        ["*--oop-inspect: must be a port*"]
    )


def test_each_xdist_worker_starts_own_inspector(project):
    project.makepyfile(API_QUERY_TEST)
    result = project.run_pytest("-n2", "--oop-inspect")
    result.assert_outcomes(passed=1)
    worker_ids = re.findall(f"inspector of (gw.): {URL_PATTERN}", result.stderr.str())
    assert sorted(worker_ids) == ["gw0", "gw1"]


def test_harness_in_passing_test_prints_url_despite_output_capture(project):
    project.makepyfile("""
        import sys
        from pytest_oop import Harness

        def test_inspector_disabled(oop_sc):
            assert oop_sc.range(3).count() == 3
            assert "pytest_oop.inspector" not in sys.modules

        def test_inspector_enabled(capsys):
            with Harness(inspect=True):
                assert capsys.readouterr().out == ""
    """)
    result = project.run_pytest()
    result.assert_outcomes(passed=2)
    assert re.search(URL_PATTERN, result.stdout.str())


def test_run_command_starts_inspector_for_script(project):
    script = project.makepyfile("""
        from pytest_oop import Context, Harness

        print(Context().range(3).count(), Harness().inspector_url)
    """)
    result = project.run_cli("run", "--inspect", script)
    (url,) = re.findall(URL_PATTERN, result.stderr.str())
    assert (result.ret, result.outlines) == (0, [f"3 {url}"])
