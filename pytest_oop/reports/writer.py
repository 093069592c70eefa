"""Writes each requested report to its destination."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from oop_engine.text_format import escape_text
from pytest_oop.artifacts.atomic_file import open_atomic_file
from pytest_oop.reports.entry import ReportEntry, sort_entries

type _OptionalPath = str | os.PathLike[str] | None


def write_reports(
    entries: Iterable[ReportEntry],
    html_path: _OptionalPath = None,
    json_path: _OptionalPath = None,
    *,
    junit_path: _OptionalPath = None,
    github: bool | None = None,
    write_line: Callable[[str], object] = print,
) -> bool:
    """Write the requested reports of `entries`, and return whether all were written.

    A write error is reported as a warning, and does not stop the other reports. `github` defaults
    to whether this runs on GitHub Actions. `write_line` must print a whole line to stdout, where
    GitHub reads annotations. A file is written even if `entries` is empty, so that an earlier run's
    file is not mistaken for this run's.
    """
    entries = sort_entries(entries)
    failed_paths: list[_OptionalPath] = []

    @contextmanager
    def warn_on_write_error(file: _OptionalPath) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            failed_paths.append(file)
            write_line(
                escape_text(f"pytest-oop: warning: cannot write {file}: {error.strerror or error}")
            )

    for file, module in ((html_path, "html"), (json_path, "json_report"), (junit_path, "junit")):
        if file:
            with warn_on_write_error(file):
                text = import_module(f"{__package__}.{module}").render_report(entries)
                _write_report_file(Path(file), text)
                write_line(escape_text(f"pytest-oop: wrote {file}"))

    if entries and (os.environ.get("GITHUB_ACTIONS") == "true" if github is None else github):
        from pytest_oop.reports.github import (
            MAX_SUMMARY_BYTES,
            iter_workflow_commands,
            render_step_summary,
        )

        for command in iter_workflow_commands(entries, os.environ.get("GITHUB_WORKSPACE")):
            write_line(command)
        if file := os.environ.get("GITHUB_STEP_SUMMARY"):
            with warn_on_write_error(file), open(file, "ab") as summary:
                text = render_step_summary(entries, MAX_SUMMARY_BYTES - summary.tell() - 1)
                summary.write(f"\n{text}".encode())
    return not failed_paths


def _write_report_file(path: Path, text: str) -> None:
    # The option probably consumed the next command-line argument as its value.
    if path.suffix in (".py", ".ipynb", ".oop") and path.exists():
        raise OSError(
            f"the option takes an output path, and will not overwrite a {path.suffix} file"
        )
    is_stream = path.exists() and not path.is_file()  # Such as /dev/stdout: never replace that.
    with path.open("wb") if is_stream else open_atomic_file(Path(os.path.realpath(path))) as file:
        file.write(text.encode())
