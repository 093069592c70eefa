"""Spark servers in subprocesses, on loopback, whose Python has PySpark but not this package."""

import importlib.util
import os
import shlex
import socket
import subprocess
import sys
import sysconfig
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.conftest import JVM_OPTIONS, WORKER_PATH

DAEMON_MODULE = WORKER_PATH / "preloading_daemon.py"
IS_SAIL = importlib.util.find_spec("pysail") is not None
CLASSIC = pytest.param("classic", marks=[pytest.mark.spark, pytest.mark.xdist_group("spark")])
CONNECT = pytest.param(
    "connect", marks=[pytest.mark.spark, pytest.mark.connect, pytest.mark.xdist_group("connect")]
)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="session")
def python_without_oop(tmp_path_factory):
    """The path of an interpreter that cannot import this package, pytest or cloudpickle."""
    venv_directory = tmp_path_factory.mktemp("bare")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv_directory], check=True)
    (site_packages,) = venv_directory.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(
            substring in entry.name for substring in ("oop", "pytest", "cloudpickle", ".pth")
        ):
            (site_packages / entry.name).symlink_to(entry)
    (site_packages / DAEMON_MODULE.name).symlink_to(DAEMON_MODULE)
    python = str(venv_directory / "bin" / "python")
    for module in ("oop_engine", "pytest_oop", "cloudpickle"):
        result = subprocess.run([python, "-I", "-c", f"import {module}"], capture_output=True)
        assert b"ModuleNotFoundError" in result.stderr
    return python


@contextmanager
def run_spark_daemon(command, directory, port, python):
    """Run `command` in `directory`, wait until it listens on `port`, and kill it on exit."""
    import pyspark

    spark_home = Path(pyspark.__file__).parent
    environment = {name: os.environ[name] for name in ("PATH", "JAVA_HOME") if name in os.environ}
    environment |= {
        "SPARK_HOME": str(spark_home),
        "SPARK_LOCAL_IP": "127.0.0.1",
        "PYSPARK_PYTHON": python,
        "SPARK_SCALA_VERSION": "2.13",
        "JAVA_TOOL_OPTIONS": JVM_OPTIONS,
    }
    program, *arguments = shlex.split(command)
    log_path = directory / f"{port}.log"
    with open(log_path, "wb") as log:
        process = psutil.Popen(
            [spark_home / "bin" / program, *arguments],
            env=environment,
            cwd=directory,
            stdout=log,
            stderr=log,
        )
    try:
        deadline = time.monotonic() + 180
        while not any(
            connection.status == "LISTEN" and connection.laddr.port == port
            for connection in process.net_connections()
        ):
            assert process.poll() is None and time.monotonic() < deadline, log_path.read_text()
            time.sleep(0.2)
        yield
    finally:
        for member in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


@pytest.fixture(scope="session")
def connect_url(python_without_oop, tmp_path_factory):
    """The URL of a Connect server. Tests in the xdist group `connect` share one server."""
    port = find_free_port()
    command = (
        "spark-submit --class org.apache.spark.sql.connect.service.SparkConnectServer "
        f"--master local[2,2] -c spark.connect.grpc.binding.port={port} -c spark.ui.enabled=false "
        "-c spark.connect.grpc.binding.address=127.0.0.1 -c spark.sql.shuffle.partitions=2 "
        f"-c spark.python.daemon.module={DAEMON_MODULE.stem} -c spark.log.level=WARN "
        "-c spark.python.unix.domain.socket.enabled=true"
    )
    with run_spark_daemon(command, tmp_path_factory.mktemp("connect"), port, python_without_oop):
        yield f"sc://127.0.0.1:{port}"


@pytest.fixture(scope="module")
def connect_session(connect_url):
    """Not of session scope: a live Connect session changes what later tests of the worker see."""
    from pyspark.sql.connect.session import SparkSession

    session = SparkSession.builder.remote(connect_url).create()
    yield session
    session.stop()


@pytest.fixture(params=["sail"] if IS_SAIL else [CLASSIC, CONNECT])
def session(request, monkeypatch):
    """A session of each backend. Sail needs its own environment, where it is the only one."""
    from pytest_oop.backends.spark import pickle_test_modules_by_value

    if request.param == "connect":
        monkeypatch.setenv("SPARK_CONNECT_MODE_ENABLED", "1")
    fixture_names = {"classic": "spark", "connect": "connect_session", "sail": "oop_spark"}
    with pickle_test_modules_by_value():
        yield request.getfixturevalue(fixture_names[request.param])


@pytest.fixture(scope="module")
def standalone_cluster(python_without_oop, tmp_path_factory):
    """The master URL of a one-worker standalone cluster, and the directory of its logs."""
    directory = tmp_path_factory.mktemp("cluster")
    master_port, worker_port = find_free_port(), find_free_port()
    url = f"spark://127.0.0.1:{master_port}"
    template = "spark-class org.apache.spark.deploy.{} -h 127.0.0.1 -p {} --webui-port 0"
    (directory / "master.conf").write_text("spark.master.rest.enabled false\n")
    with ExitStack() as stack:
        command = f"{template.format('master.Master', master_port)} --properties-file master.conf"
        stack.enter_context(run_spark_daemon(command, directory, master_port, python_without_oop))
        command = (
            f"{template.format('worker.Worker', worker_port)} -c 2 -m 1g -d {directory}/work {url}"
        )
        stack.enter_context(run_spark_daemon(command, directory, worker_port, python_without_oop))
        yield url, directory
