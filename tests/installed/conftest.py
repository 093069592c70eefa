"""Clean virtual environments, with the project installed as users install it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run_uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "-q", *map(str, arguments)], check=True)


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    run_uv("build", "--python", sys.executable, "--out-dir", directory, ROOT)
    return next(directory.glob("*.whl"))


@pytest.fixture(scope="session")
def create_environment(tmp_path_factory):
    """Return a factory that installs `requirements` in a new environment with no Java on PATH.

    The factory returns a function that runs a command there and returns its output.
    """

    def install_requirements(*requirements):
        directory = tmp_path_factory.mktemp("environment")
        run_uv("venv", "--python", sys.executable, directory)
        run_uv("pip", "install", "--python", directory, *requirements)
        variables = {"PATH": str(directory / "bin"), "HOME": os.environ["HOME"], "COLUMNS": "200"}

        def run_command(cwd, *command):
            result = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True)
            return result.stdout + result.stderr

        return run_command

    return install_requirements
