"""The `make-test` command, which generates a regression test from an artifact."""

import io
import sys
from argparse import Namespace
from contextlib import redirect_stdout

from pytest_oop.cli.debug import open_artifact_in_checkout
from pytest_oop.testgen.regression_test import generate_regression_test


def make_test(arguments: Namespace) -> int:
    """Print the test, and nothing else, to stdout so that it can be redirected to a file."""
    with redirect_stdout(sys.stderr):  # The project's modules may print as they are imported.
        source, warnings = generate_regression_test(open_artifact_in_checkout(arguments.file))
    for warning in warnings:
        print(f"pytest-oop: {warning}", file=sys.stderr)
    if source is None:
        return 1
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Python source is UTF-8 in any locale.
    print(source, end="")
    return 0
