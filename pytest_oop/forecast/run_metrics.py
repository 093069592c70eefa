"""The measurements of a run, independent of the backend.

Durations are in seconds, and timestamps are in seconds since the start of the run.
"""

from typing import NamedTuple

MAX_TASKS = 1_000_000


class MeasuredTask(NamedTuple):
    """The times and counts of one successful task."""

    launch_time: float
    setup_seconds: float
    """The time that is independent of the input size: scheduling and loading the code."""
    work_seconds: float
    input_count: int = 0
    shuffle_read_bytes: int = 0
    shuffle_write_bytes: int = 0

    @property
    def end_time(self) -> float:
        return self.launch_time + self.setup_seconds + self.work_seconds


class MeasuredStage(NamedTuple):
    """One successful stage."""

    name: str
    job_id: int
    submission_time: float
    tasks: tuple[MeasuredTask, ...]
    """In partition order."""
    parent_indices: tuple[int, ...] = ()
    """The indices in `MeasuredRun.stages` of the stages whose output it reads."""
    has_python_tasks: bool = False
    """Whether each task's `work_seconds` includes Spark's round trip to a Python worker."""

    @property
    def end_time(self) -> float:
        return max(task.end_time for task in self.tasks)


class MeasuredRun(NamedTuple):
    """The jobs of one profiled `with` block, or of one Spark application."""

    backend: str
    """`local` or `spark`."""
    core_count: int
    duration_seconds: float
    stages: tuple[MeasuredStage, ...]
    """In submission order."""
    input_count: int = 0
    """The records read from sources. Spark does not count those of `parallelize`."""
    input_size: float | None = None
    """The size that the user specified, if any."""
    failed_stage_count: int = 0
    """Failed stages are excluded from `stages`."""
    python_round_trip_seconds: float | None = None
    """The `work_seconds` of a trivial Python task on Spark, if that was measured."""
