"""Fixtures, markers and xdist scheduling for the whole test suite."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pexpect
import pytest

REPOSITORY_ROOT = Path(__file__).parent.parent
WORKER_PATH = REPOSITORY_ROOT / "tests" / "spark" / "worker_path"
SPARK_MARKS = [pytest.mark.spark, pytest.mark.xdist_group("spark")]
GROUP_ORDER = ("spark", "connect", "installed", "event-logs", "browser")
"""The xdist groups, longest first. A group's tests share an expensive fixture and a worker."""

# The suite's JVMs live for seconds, too short for the optimizing compiler or a parallel collector.
JVM_OPTIONS = (
    "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC "
    "-XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote"
)
for variable_name in ("SPARK_SUBMIT_OPTS", "SPARK_DAEMON_JAVA_OPTS", "SPARK_LAUNCHER_OPTS"):
    os.environ.setdefault(variable_name, JVM_OPTIONS)
# Otherwise gRPC restarts its poller in each child of pexpect, and aborts on the closed descriptors.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
# The suite starts hundreds of interpreters, each of which would otherwise compile its imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def require_dependency(is_available, dependency_name):
    """Skip the test unless `is_available`. In CI, where no test may be skipped, fail instead."""
    if not is_available:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {dependency_name}")


@pytest.fixture(scope="session", name="require_dependency")
def get_require_dependency():
    return require_dependency


def get_schedule_rank(item):
    """Return the sort key of `item`: `GROUP_ORDER` first, then other long tests, then the rest.

    Short tests run last so that they balance the load of the xdist workers.
    """
    group = item.get_closest_marker("xdist_group")
    if group and group.args[0] in GROUP_ORDER:
        return GROUP_ORDER.index(group.args[0])
    is_long_running = (
        group or item.get_closest_marker("spark") or item.get_closest_marker("packaging")
    )
    return len(GROUP_ORDER) + (not is_long_running)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "spark" in item.fixturenames:  # These tests share one JVM.
            for marker in SPARK_MARKS:
                item.add_marker(marker)
        if "browser" in item.fixturenames:
            item.add_marker(pytest.mark.browser)
        if "project" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
    yield
    if hasattr(config, "workerinput"):
        items.sort(key=get_schedule_rank)


def pytest_runtest_setup(item):
    if item.get_closest_marker("spark"):
        require_dependency(
            shutil.which("java") and importlib.util.find_spec("pyspark"), "Java and PySpark"
        )


@pytest.fixture(scope="session")
def spark():
    """A shared `SparkSession`. Its failures are captured only in tests that also request `oop`."""
    from pyspark.sql import SparkSession

    os.environ["PYSPARK_PYTHON"] = sys.executable
    session = (
        SparkSession.builder.master("local[2,2]")
        .config("spark.ui.enabled", "false")
        .config("spark.ui.showConsoleProgress", "false")
        .config("spark.sql.shuffle.partitions", "2")
        .config("spark.sql.ansi.enabled", "true")
        .config("spark.python.unix.domain.socket.enabled", "true")
        .config("spark.log.level", "OFF")
        .config("spark.shop.api.secret", "plantedContext7")
        .config("spark.python.daemon.module", "preloading_daemon")
        .config(
            "spark.executorEnv.PYTHONPATH",
            f"{REPOSITORY_ROOT / 'fixtures'}{os.pathsep}{WORKER_PATH}",
        )
        .getOrCreate()
    )
    yield session
    session.stop()


@pytest.fixture
def captured_spark(spark, oop):
    """The shared session, with failure capture on and test modules pickled by value."""
    from pytest_oop.backends.spark import pickle_test_modules_by_value

    with pickle_test_modules_by_value():
        yield spark


@pytest.fixture
def plain_spark(spark):
    """The shared session, with any PySpark patches removed for the duration of the test."""
    from pytest_oop.spark.instrumentation import _install_import_hooks, _patches, _reference_count

    _patches.close()
    yield spark
    if _reference_count:
        _install_import_hooks()


@pytest.fixture(params=["pool", "inline", pytest.param("spark", marks=SPARK_MARKS)])
def any_sc(request, oop):
    """A context on each of the worker pool, inline execution and real Spark."""
    from pytest_oop import Context, Harness

    if request.param == "spark":
        yield request.getfixturevalue("captured_spark").sparkContext
        return
    with Harness(workers=0 if request.param == "inline" else None), Context("local[2]") as context:
        yield context


@pytest.fixture
def project(pytester, monkeypatch):
    """A `Pytester` whose `run_pytest` and `run_cli` methods each start a subprocess."""
    for name in ("CI", "GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY", "PYTEST_XDIST_WORKER"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY_ROOT / "fixtures"))
    monkeypatch.setenv("COLUMNS", "200")
    pytester.run_cli = lambda *args, stdin=b"": pytester.run(
        sys.executable, "-m", "pytest_oop", *args, stdin=stdin
    )
    pytester.run_pytest = lambda *args, stdin=b"": pytester.run(
        sys.executable, "-m", "pytest", "-p", "no:hypothesispytest", *args, stdin=stdin
    )
    return pytester


@pytest.fixture
def run_and_read_entries(tmp_path, monkeypatch):
    """A function that runs `job` in a `Harness` and returns a `ReportEntry` for each artifact."""
    from pytest_oop import Harness, JobFailed
    from pytest_oop.reports.entry import ReportEntry

    monkeypatch.chdir(tmp_path)

    def run_job(job, name="test_job.py::test_job", **options):
        harness = Harness(dir="oop-artifacts", name=name, **options)
        try:
            with harness:
                job()
        except JobFailed:
            pass
        return [
            ReportEntry.read_from_artifact(str(path.relative_to(tmp_path)))
            for path in harness.artifacts
        ]

    return run_job


class Terminal:
    """A `python -m` subprocess in a pseudo-terminal that reads commands at `prompt`."""

    def __init__(self, *args, prompt=r"\(Pdb\) "):
        self.child = pexpect.spawn(
            sys.executable, ["-m", *args], timeout=300, encoding="utf-8", dimensions=(60, 200)
        )
        self.child.delaybeforesend = None  # Input is sent only after a prompt.
        self.prompt = prompt

    def wait_for_prompt(self):
        self.child.expect(self.prompt)
        return self.child.before.replace("\r\n", "\n")

    def run_command(self, command):
        self.child.sendline(command)
        return self.wait_for_prompt().partition("\n")[2].strip()

    def run_until_exit(self, command="continue"):
        self.child.sendline(command)
        self.child.expect(pexpect.EOF)
        self.child.wait()
        return self.child.before.replace("\r\n", "\n")


@pytest.fixture
def terminal(project, monkeypatch):
    """A factory of `Terminal` objects, which are closed at teardown."""
    monkeypatch.setenv("TERM", "dumb")
    terminals = []

    def spawn_terminal(*args, **options):
        terminals.append(Terminal(*args, **options))
        return terminals[-1]

    yield spawn_terminal
    for spawned in terminals:
        spawned.child.close(force=True)


@pytest.fixture(scope="module")
def browser(require_dependency):
    chromium = shutil.which("chromium")
    require_dependency(chromium, "Debian's Chromium")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)
