"""Measure the cost of reports for a million ignored records and a thousand failing tests."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

RECORD_COUNT = 1_000_000
TEST_COUNT = 1000

PIPELINE_MODULE = """
def parse(line):
    fields = line.split()
    return fields[0], int(fields[2])
"""

IGNORING_TEST = """
from pipeline import parse

def test_malformed_votes(oop, oop_sc):
    with oop.ignore(max_fraction=0.5):
        oop_sc.textFile("votes.txt").map(parse).count()
"""

FAILING_TESTS = f"""
from operator import add

import pytest
from pipeline import parse

@pytest.mark.parametrize("day", range({TEST_COUNT}))
def test_totals(oop_sc, day):
    lines = ["Rossi Lazio 1"] * 17 + [f"Verdi Lazio {{day}}-{{month}}" for month in range(3)]
    oop_sc.parallelize(lines).map(parse).reduceByKey(add).collect()
"""

TIMING_PLUGIN = """
import json, resource, sys, time
import pytest

@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_sessionfinish():
    start = time.perf_counter()
    yield
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    with open("probe.json", "w") as file:
        json.dump([time.perf_counter() - start, peak], file)
"""

type Row = tuple[str, str, str]


def _time_module(directory: Path, *arguments: str, expected_status: int = 0) -> float:
    """Run `python -m` with `arguments` and GitHub reports enabled, and return the seconds."""
    github_env = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(directory / "summary.md")}
    (directory / "summary.md").unlink(missing_ok=True)
    start = time.perf_counter()
    command = [sys.executable, "-m", *arguments]
    process = subprocess.run(
        command, cwd=directory, env=os.environ | github_env, capture_output=True
    )
    if process.returncode != expected_status:
        raise RuntimeError((process.stdout + process.stderr).decode()[-2000:])
    return time.perf_counter() - start


def _time_pytest(directory: Path, tests: str, expected_status: int) -> tuple[float, float, int]:
    """Run `tests` and return (total seconds, reporting seconds, peak driver memory in bytes)."""
    modules = {"pipeline": PIPELINE_MODULE, "conftest": TIMING_PLUGIN, "test_votes": tests}
    for name, source in modules.items():
        (directory / f"{name}.py").write_text(source)
    report_options = "--oop-html=r.html", "--oop-json=r.json", "--junitxml=r.xml"
    total_seconds = _time_module(
        directory, "pytest", "-q", *report_options, expected_status=expected_status
    )
    report_seconds, peak_bytes = json.loads((directory / "probe.json").read_text())
    return total_seconds, report_seconds, peak_bytes


def _time_page_load(page: Path) -> str:
    """Return the time from navigating to `page` until its first paint, as a table cell."""
    chromium = shutil.which("chromium")
    if chromium is None:
        return "needs Chromium"
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=chromium).new_page()
        start = time.perf_counter()
        tab.goto(page.as_uri())
        tab.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
        return f"{time.perf_counter() - start:.2f} s"


def _format_megabytes(size: int) -> str:
    return f"{size / 1e6:.1f} MB"


def _measure_ignored_records(directory: Path) -> Iterator[Row]:
    with (directory / "votes.txt").open("w") as file:
        for number in range(RECORD_COUNT):
            invalid_line = f"Verdi Lazio {number}-03" if number % 10 else f"Neri{number}"
            file.write(f"Rossi Lazio {number}\n{invalid_line}\n")
    total_seconds, _, peak_bytes = _time_pytest(directory, IGNORING_TEST, expected_status=0)
    ignored_count = json.loads((directory / "r.json").read_text())["ignored_records"]
    yield f"{RECORD_COUNT:,} ignored records: the count", f"{ignored_count:,}", "exact"
    yield "the driver's peak memory", _format_megabytes(peak_bytes), "under 200 MB"
    yield "the HTML page", _format_megabytes((directory / "r.html").stat().st_size), "under 5 MB"
    yield "opening it in Chromium", _time_page_load(directory / "r.html"), "under 1 s"
    yield "the whole run", f"{total_seconds:.1f} s", ""


def _measure_failing_tests(directory: Path) -> Iterator[Row]:
    total_seconds, report_seconds, _ = _time_pytest(directory, FAILING_TESTS, expected_status=1)
    failure_count = len(json.loads((directory / "r.json").read_text())["entries"])
    report_options = "--html=m.html", "--json=m.json", "--junitxml=m.xml"
    merge_seconds = _time_module(
        directory, "pytest_oop", "report", "oop-artifacts", *report_options
    )
    label = f"{failure_count:,} failing tests: all reports, after the run"
    yield label, f"{report_seconds:.1f} s", "under 5 s"
    yield "all reports, by `pytest-oop report`", f"{merge_seconds:.1f} s", "under 5 s"
    yield "the HTML page", _format_megabytes((directory / "r.html").stat().st_size), ""
    yield "opening it in Chromium", _time_page_load(directory / "r.html"), ""
    yield "the whole run, with its jobs and artifacts", f"{total_seconds:.1f} s", ""


def main() -> None:
    print("| figure | measured | target |\n| --- | --- | --- |")
    for measure_rows in (_measure_ignored_records, _measure_failing_tests):
        with tempfile.TemporaryDirectory() as directory:
            for row in measure_rows(Path(directory)):
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
