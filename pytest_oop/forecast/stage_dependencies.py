"""Infers the dependencies of each stage of a run, and the driver's delay after they end."""

import math
from bisect import bisect_right
from statistics import median
from typing import NamedTuple

from pytest_oop.forecast.run_metrics import MeasuredRun

_CLOCK_TOLERANCE_SECONDS = 1e-6


class StageWait(NamedTuple):
    """What precedes a stage. `dependencies` holds indices in `MeasuredRun.stages`."""

    dependencies: tuple[int, ...]
    driver_delay: float
    """The seconds between the end of the last dependency and the stage's first task."""


def infer_stage_waits(run: MeasuredRun) -> list[StageWait]:
    """Return a `StageWait` for each stage of `run`, and a last one for the end of the run.

    Within a job, Spark starts a stage once its parents have ended, and the embedded engine once
    the previous stage has. A job is assumed to depend on every job that ended before it started.
    """
    end_times = [stage.end_time for stage in run.stages]
    stages_by_job: dict[int, list[int]] = {}
    for index, stage in enumerate(run.stages):
        stages_by_job.setdefault(stage.job_id, []).append(index)
    last_stages = sorted(
        (indices[-1] for indices in stages_by_job.values()), key=end_times.__getitem__
    )

    def get_job_start_time(index: int) -> float:
        return run.stages[stages_by_job[run.stages[index].job_id][0]].submission_time

    def find_preceding_jobs(timestamp: float) -> list[int]:
        """Return the last stage of each job ended by `timestamp`, omitting transitive ones."""
        preceding, latest_start = [], -math.inf
        ended_count = bisect_right(last_stages, timestamp, key=end_times.__getitem__)
        for rank in reversed(range(ended_count)):
            if end_times[index := last_stages[rank]] <= latest_start:
                break
            preceding.append(index)
            latest_start = max(latest_start, get_job_start_time(index) + _CLOCK_TOLERANCE_SECONDS)
        return preceding

    def build_wait(dependencies: set[int], timestamp: float) -> StageWait:
        ready_time = max((end_times[index] for index in dependencies), default=0.0)
        return StageWait(tuple(sorted(dependencies)), max(0.0, timestamp - ready_time))

    delays = [min(task.launch_time for task in s.tasks) - s.submission_time for s in run.stages]
    median_delay = median(delays)  # Any excess is queueing time, which the simulator models.
    stage_waits = []
    previous_stages: dict[int, int] = {}
    for index, stage in enumerate(run.stages):
        preceding = find_preceding_jobs(get_job_start_time(index) + _CLOCK_TOLERANCE_SECONDS)
        dependencies = {*stage.parent_indices, *(other for other in preceding if other < index)}
        if run.backend == "local" and stage.job_id in previous_stages:
            dependencies.add(previous_stages[stage.job_id])
        previous_stages[stage.job_id] = index
        stage_waits.append(
            build_wait(dependencies, stage.submission_time + min(delays[index], median_delay))
        )
    awaited = {index for stage_wait in stage_waits for index in stage_wait.dependencies}
    return [*stage_waits, build_wait(set(range(len(end_times))) - awaited, run.duration_seconds)]
