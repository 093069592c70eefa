"""Writes measured runs as JSON, and reads them from JSON or an event log. It never uses pickle."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, NamedTuple, NoReturn

from pytest_oop.artifacts.atomic_file import open_atomic_file
from pytest_oop.artifacts.json_codec import JsonCodec
from pytest_oop.forecast import event_log
from pytest_oop.forecast.errors import CannotForecast
from pytest_oop.forecast.event_log_files import MAX_LINE_LENGTH, read_lines
from pytest_oop.forecast.run_metrics import MeasuredRun, MeasuredStage, MeasuredTask
from pytest_oop.forecast.scenario import MAX_QUANTITY, check_quantity

FORMAT_VERSION = 1
_UNKNOWN_FORMAT_MESSAGE = "this is neither a saved profile nor a Spark event log"


class _SavedProfile(NamedTuple):
    version: int
    runs: tuple[MeasuredRun, ...]


# Maps JSON keys to fields. A field may be renamed, but its key and default are part of the format.
_CODEC = JsonCodec(
    {
        _SavedProfile: {"pytest_oop_profile": "version", "runs": "runs"},
        MeasuredRun: {
            "backend": "backend",
            "cores": "core_count",
            "seconds": "duration_seconds",
            "stages": "stages",
            "records": "input_count",
            "size": "input_size",
            "failed_stages": "failed_stage_count",
            "python_round_trip": "python_round_trip_seconds",
        },
        MeasuredStage: {
            "name": "name",
            "job": "job_id",
            "submitted": "submission_time",
            "tasks": "tasks",
            "parents": "parent_indices",
            "calls_python": "has_python_tasks",
        },
        MeasuredTask: {
            "launched": "launch_time",
            "setup": "setup_seconds",
            "work": "work_seconds",
            "records": "input_count",
            "fetched": "shuffle_read_bytes",
            "shuffled": "shuffle_write_bytes",
        },
    }
)


@contextmanager
def open_output_file(path: Path) -> Iterator[IO[bytes]]:
    """Open `path` for an atomic write, converting I/O errors into `CannotForecast`."""
    try:
        with open_atomic_file(path.absolute()) as file:
            yield file
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise CannotForecast(f"cannot write {path}: {reason}") from None


def write_profile(path: Path, runs: Sequence[MeasuredRun]) -> None:
    with open_output_file(path) as file:
        data = _CODEC.encode(_SavedProfile(FORMAT_VERSION, tuple(runs)), _reject_bytes)
        file.write(json.dumps(data).encode())


def read_runs(path: Path) -> tuple[MeasuredRun, ...]:
    """Return the runs of the saved profile, or the single run of the Spark event log, at `path`."""
    try:
        with closing(read_lines(path)) as lines:
            first_line = next(filter(str.strip, lines), None)
            if first_line is None:
                raise CannotForecast("the file is empty")
            if not first_line.lstrip().startswith("{"):
                raise CannotForecast(_UNKNOWN_FORMAT_MESSAGE)
            all_lines = chain([first_line], lines)
            runs = (
                (event_log.parse_event_log(all_lines),)
                if '"Event"' in first_line[:100]
                else _decode_profile(all_lines)
            )
        if not runs:
            raise CannotForecast("the profile has no runs")
        for run in runs:
            _validate_run(run)
    except CannotForecast as error:
        raise CannotForecast(f"{path}: {error}") from None
    return runs


def _decode_profile(lines: Iterable[str]) -> tuple[MeasuredRun, ...]:
    content = bytearray()
    for line in lines:
        content += line.encode()
        if len(content) > MAX_LINE_LENGTH:
            raise CannotForecast(f"the profile exceeds the limit of {MAX_LINE_LENGTH >> 20} MiB")
    if b'"pytest_oop_profile"' not in content:
        raise CannotForecast(_UNKNOWN_FORMAT_MESSAGE)
    try:
        data = json.loads(content)
        if (version := data["pytest_oop_profile"]) <= FORMAT_VERSION:
            return _CODEC.decode(_SavedProfile, data, _reject_bytes).runs
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise CannotForecast(f"the profile is damaged: {error}") from None
    raise CannotForecast(
        f"the profile has format {version!r}, but this pytest-oop reads format {FORMAT_VERSION}; "
        "upgrade pytest-oop"
    )


def _validate_run(run: MeasuredRun) -> None:
    if run.input_size is not None:
        check_quantity("a run's size", run.input_size)
    numbers = [
        run.core_count - 1,
        run.duration_seconds,
        run.input_count,
        run.python_round_trip_seconds or 0,
    ]
    for index, stage in enumerate(run.stages):
        if not stage.tasks or not all(0 <= parent < index for parent in stage.parent_indices):
            raise CannotForecast(f"the file is damaged: stage {index} lacks tasks or a parent")
        numbers += [stage.submission_time, *chain.from_iterable(stage.tasks)]
    if not all(0 <= number <= MAX_QUANTITY for number in numbers):
        raise CannotForecast(
            "the file is damaged: a time or a count is negative, NaN or "
            f"greater than {MAX_QUANTITY:g}"
        )


def _reject_bytes(value: object) -> NoReturn:
    raise TypeError("a profile cannot contain bytes values")
