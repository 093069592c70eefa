"""Measures the jobs that run in a `with` block, on the embedded engine or on Spark."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from oop_engine import scope
from oop_engine.errors import Unsupported
from pytest_oop.forecast import event_log
from pytest_oop.forecast.errors import CannotForecast
from pytest_oop.forecast.run_metrics import MeasuredRun, MeasuredStage
from pytest_oop.forecast.stage_timer import StageTimer, TimedStage
from pytest_oop.spark.internals.event_log import record_event_log
from pytest_oop.spark.internals.sessions import get_classic_context, has_connect_session

if TYPE_CHECKING:
    from pyspark import SparkContext

CALIBRATION_TASK_COUNT = 6


@contextmanager
def measure_run(on_run: Callable[[MeasuredRun], None]) -> Iterator[None]:
    """Measure the jobs in the `with` block and pass the run to `on_run`, unless it raises."""
    if scope.get_innermost_scope(StageTimer):
        raise CannotForecast("a profile is already being measured; profiles cannot be nested")
    context, spark_runs = get_classic_context(), list[MeasuredRun]()
    with ExitStack() as stack:
        if context is not None:
            stack.enter_context(_measure_spark_run(context, spark_runs.append))
        timer = stack.enter_context(StageTimer())
        yield
        run = _build_local_run(timer.stages, timer.elapsed_seconds)
    if context is not None and spark_runs and spark_runs[0].stages:
        if run.stages:
            raise CannotForecast("jobs ran on both Spark and the embedded engine; profile each")
        run = _measure_python_round_trip(spark_runs[0], context)
    elif not timer.stages:
        _check_spark_measurable(context)
    on_run(run)


def _check_spark_measurable(context: SparkContext | None) -> None:
    """Raise if Spark jobs may have run unmeasured. `context` was active when the block began."""
    if get_classic_context() not in (None, context):
        raise CannotForecast("Spark started inside the profile's block; start it before")
    if context is None and has_connect_session():
        raise Unsupported(
            "Spark Connect does not report task times to clients, so it cannot be profiled. Set "
            "spark.eventLog.enabled on the server, and pass its event log to `pytest-oop forecast`"
        )


def _build_local_run(stage_timings: list[TimedStage], duration: float) -> MeasuredRun:
    stages: list[MeasuredStage] = []
    job_ids: dict[int, int] = {}
    writer_indices: dict[int | None, int] = {}
    input_count = 0
    completed = [timing for timing in stage_timings if timing.is_complete]
    for timing in completed:
        tasks = tuple(task for _, task in sorted(timing.tasks.items()))
        store_ids = filter(writer_indices.__contains__, timing.input_store_ids)
        parents = tuple(sorted(writer_indices[store_id] for store_id in store_ids))
        job_id = job_ids.setdefault(timing.job_id, len(job_ids))
        writer_indices[timing.output_store_id] = len(stages)
        stages.append(MeasuredStage(timing.name, job_id, timing.submission_time, tasks, parents))
        input_count += 0 if timing.input_store_ids else sum(task.input_count for task in tasks)
    core_count = max((timing.core_count for timing in completed), default=1)
    failed_count = len(stage_timings) - len(stages)
    return MeasuredRun(
        "local", core_count, duration, tuple(stages), input_count, failed_stage_count=failed_count
    )


@contextmanager
def _measure_spark_run(
    context: SparkContext, on_run: Callable[[MeasuredRun], None]
) -> Iterator[None]:
    core_count = context.defaultParallelism
    # The log contains each job's properties, so it is written to a private temporary directory.
    with tempfile.TemporaryDirectory(prefix="pytest-oop-") as directory:
        log_path = Path(directory, "events")
        with record_event_log(log_path, context):
            start_time = time.time()
            yield
            end_time = time.time()
        with log_path.open(encoding="utf-8") as lines:
            run = event_log.parse_event_log(lines, time_range=(start_time, end_time))
            on_run(run._replace(core_count=core_count))


def _measure_python_round_trip(run: MeasuredRun, context: SparkContext) -> MeasuredRun:
    """Return `run` with `python_round_trip_seconds`, measured by a job of trivial tasks.

    Spark includes the round trip to a Python worker, tens of milliseconds, in a task's run time.
    """
    has_python_tasks = any(stage.has_python_tasks for stage in run.stages)
    if context is None or get_classic_context() is not context or not has_python_tasks:
        return run
    calibration_runs = list[MeasuredRun]()
    with _measure_spark_run(context, calibration_runs.append):
        context.parallelize(range(CALIBRATION_TASK_COUNT), CALIBRATION_TASK_COUNT).count()
    work_seconds = [
        task.work_seconds for stage in calibration_runs[0].stages for task in stage.tasks
    ]
    return run._replace(python_round_trip_seconds=statistics.median(work_seconds))
