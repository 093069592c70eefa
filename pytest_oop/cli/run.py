"""The `run` command, which runs a script with failure capture enabled."""

import os
import runpy
import sys
import threading
from argparse import Namespace
from contextlib import chdir

from oop_engine.driver import excepthook
from oop_engine.driver.failures import list_chained_errors
from oop_engine.errors import OopError
from pytest_oop.harness import Harness
from pytest_oop.options import OPTIONS, Options, OptionsScope
from pytest_oop.spark.internals.errors import is_spark_error
from pytest_oop.spark.session import java_traces


def run_script(arguments: Namespace) -> int:
    raw_options = {name: getattr(arguments, f"oop_{name}", None) for name in OPTIONS}
    try:
        options = Options.parse(raw_options, prefix="")
    except ValueError as error:
        raise OopError(str(error)) from None
    script_path = os.path.abspath(arguments.script)
    if not os.path.isfile(script_path):
        raise OopError(f"script {arguments.script} is not a file")
    if options.reorder is not None:
        print(f"pytest-oop: --reorder={options.reorder}", file=sys.stderr)
    sys.argv = [arguments.script, *arguments.arguments]
    sys.path[0] = os.path.dirname(os.path.realpath(script_path))
    harness = Harness.from_options(options._replace(first_failure=not arguments.all_failures))
    try:
        with harness, chdir(os.curdir):  # Restore the working directory afterwards.
            _run_until_threads_end(script_path)
    except SystemExit as system_exit:
        if system_exit.code:
            raise
    except Exception as error:
        spark_errors = list(filter(is_spark_error, list_chained_errors(error)))
        with (
            OptionsScope(options),
            java_traces.override_error_messages(spark_errors, verbose=False),
        ):
            excepthook.print_redacted_traceback(error)
        return 1
    if harness.resumed:
        print("pytest-oop: a job was resumed, so run the script again", file=sys.stderr)
    return int(harness.resumed)


def _run_until_threads_end(script_path: str) -> None:
    """Run the script, and then wait for its threads as the interpreter does when it exits."""
    # `Thread.join` would wait forever for the idle threads of an executor that is still open.
    join_threads = threading._shutdown  # type: ignore[attr-defined]
    try:
        runpy.run_path(script_path, run_name="__main__")
    except SystemExit:
        join_threads()
        raise
    join_threads()
