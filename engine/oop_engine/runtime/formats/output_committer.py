"""Commits an output directory with all its files and `_SUCCESS`, or not at all."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any, NamedTuple

from oop_engine.errors import OutputExists, create_spark_compatible_error, create_write_error
from oop_engine.runtime.task.task_runner import TaskRunner
from oop_engine.staging import PathInUseError, stage_path


@contextmanager
def stage_output_directory(path: str) -> Iterator[str]:
    """Yield a directory for tasks to write to, and rename it to `path` if nothing raises."""
    with ExitStack() as staging:
        with _convert_output_errors(path):
            directory = staging.enter_context(stage_path(path, should_replace=False))
            os.mkdir(directory)
        yield directory
        with _convert_output_errors(path):
            open(os.path.join(directory, "_SUCCESS"), "xb").close()
            staging.close()


@contextmanager
def _convert_output_errors(path: str) -> Iterator[None]:
    try:
        yield
    except PathInUseError as error:
        raise create_spark_compatible_error(OutputExists, f"output directory {error}") from None
    except OSError as error:
        raise create_write_error(os.path.abspath(path), error) from None


class FileWriter(NamedTuple):
    """Writes `part-NNNNN` files into the staging `directory`, which the driver commits."""

    directory: str
    suffix: str = ""
    pickle_batch_size: int | None = None
    """The number of records per pickle, or `None` for text output, whose records are bytes."""

    def write_partition(self, records: Iterator[Any], runner: TaskRunner) -> None:
        from oop_engine.runtime.formats.sequence_files import write_pickles
        from oop_engine.runtime.formats.text_files import open_file

        path = os.path.join(self.directory, f"part-{runner.task.partition:05d}{self.suffix}")
        batch_size = self.pickle_batch_size or 1024
        batches = iter(lambda: list(islice(records, batch_size)), [])
        try:
            with open_file(path, "wb") as file:
                if self.pickle_batch_size is None:
                    file.writelines(b"\n".join([*lines, b""]) for lines in batches)
                else:
                    write_pickles(file, map(runner.serializer.serialize_batch, batches))
        except OSError as error:
            if runner.recorder.should_propagate_error(error):
                raise
            raise create_write_error(path, error) from None
