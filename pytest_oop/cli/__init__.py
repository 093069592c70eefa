"""Parses the arguments of the `pytest-oop` command, and dispatches to its subcommands."""

import argparse
import os
import sys
from collections.abc import Sequence
from pkgutil import resolve_name

from pytest_oop import options
from pytest_oop.cli import forecast

_UNPICKLE_WARNING = (
    "This unpickles, which can run any code: use it only on artifacts that you trust."
)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pytest-oop", description="Inspect the records that failed a Spark job."
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(
        name: str, handler: str, summary: str, detail: str = ""
    ) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(
            name, help=summary, description=f"{summary.capitalize()}. {detail}"
        )
        subparser.set_defaults(handler=f"{__name__}.{handler}")
        return subparser

    show_parser = add_command(
        "show", "report:show_artifact", "print an artifact's report", "Nothing is unpickled."
    )
    show_parser.add_argument("file", metavar="FILE")
    show_parser.add_argument(
        "--all", action="store_true", help="list every group and every saved record"
    )
    show_parser.add_argument(
        "--locals", action="store_true", help="add each group's stack and variables"
    )

    debug_parser = add_command(
        "debug", "debug:debug_artifact", "open pdb on the worker's stack", _UNPICKLE_WARNING
    )
    debug_parser.add_argument("file", metavar="FILE")
    debug_parser.add_argument(
        "--pdbcls", metavar="MODULE:CLASS", help="the debugger class, as in pytest"
    )

    replay_parser = add_command(
        "replay",
        "debug:replay_artifact",
        "call the failing function again, with no prompt",
        _UNPICKLE_WARNING,
    )
    replay_parser.add_argument("file", metavar="FILE")
    replay_parser.add_argument("--select", type=int, default=1, metavar="N", help="failure number")
    replay_parser.add_argument(
        "--current", action="store_true", help="replay all saved records on the current code"
    )
    replay_parser.add_argument(
        "--allow-side-effects",
        action="store_true",
        help="use the real files, network, databases and subprocesses",
    )

    report_parser = add_command(
        "report",
        "report:report_artifacts",
        "merge artifacts into reports",
        "Nothing is unpickled.",
    )
    report_parser.add_argument("dirs", nargs="+", metavar="DIR", help="searched recursively")
    report_parser.add_argument("--html", metavar="FILE", help="write HTML")
    report_parser.add_argument("--json", metavar="FILE", help="write JSON")
    report_parser.add_argument("--junitxml", metavar="FILE", help="write JUnit XML")
    report_parser.add_argument(
        "--github",
        action=argparse.BooleanOptionalAction,
        help="annotate, and add to the step summary (default: on GitHub Actions)",
    )

    make_test_parser = add_command(
        "make-test",
        "make_test:make_test",
        "print a test of the failing records",
        _UNPICKLE_WARNING,
    )
    make_test_parser.add_argument("file", metavar="FILE")

    run_parser = add_command(
        "run", "run:run_script", "run a PySpark script, capturing its jobs' failures"
    )
    script_options = {
        name: option for name, option in options.OPTIONS.items() if option.is_script_option
    }
    options.add_options(run_parser.add_argument, "", script_options)
    run_parser.add_argument(
        "--all-failures", action="store_true", help="continue after the first failure"
    )
    run_parser.add_argument("script", metavar="SCRIPT")
    run_parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="...")

    forecast.add_arguments(
        add_command("forecast", "forecast:run_forecast_command", "predict a pipeline's run time")
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    tokens = list(sys.argv[1:] if argv is None else argv)
    if tokens[:1] == ["run"]:  # Arguments after the script path belong to the script.
        script_index = next(
            (index for index, token in enumerate(tokens) if os.path.isfile(token)), len(tokens)
        )
        tokens[:script_index] = options.expand_implicit_values(tokens[:script_index], "")
    arguments = _build_parser().parse_args(tokens)
    if tokens[:1] == ["run"] and tokens[-len(arguments.arguments) - 1] == "--":
        arguments.arguments.insert(0, "--")  # argparse consumed the script's `--`.
    from oop_engine.errors import OopError

    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        run_command = resolve_name(arguments.handler)
        return int(run_command(arguments))
    except OopError as error:
        from oop_engine.text_format import escape_text

        print(f"pytest-oop: {escape_text(str(error))}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # As with `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
