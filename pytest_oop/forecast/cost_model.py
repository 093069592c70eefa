"""Fits a graph of stages to measured runs, to predict their task times at any input size."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median
from typing import NamedTuple

from oop_engine.text_format import format_count
from pytest_oop.forecast import curve_fit
from pytest_oop.forecast.curve_fit import GrowthCurve
from pytest_oop.forecast.errors import CannotForecast, require_forecast_extra
from pytest_oop.forecast.number_format import format_duration
from pytest_oop.forecast.run_metrics import MeasuredRun, MeasuredStage
from pytest_oop.forecast.stage_dependencies import infer_stage_waits

with require_forecast_extra():
    import numpy as np

type FloatArray = np.ndarray[tuple[int, ...], np.dtype[np.float64]]

MIN_TASK_SECONDS = 0.02
DEFAULT_LOG_STDEV = 0.05
"""The prior for `CostModel.log_stdev`, and its value when no run was repeated."""


class BackendNoise(NamedTuple):
    """Prior estimates of a backend's timing noise and fixed delay, in seconds."""

    task_noise: float
    delay_noise: float
    fixed_delay: float
    """If only one input size was measured, up to this much of each driver delay is constant."""


# Spark's driver takes seconds to plan a query, regardless of the input size.
_BACKEND_NOISE = {
    "local": BackendNoise(0.0005, 0.003, 0.05),
    "spark": BackendNoise(0.004, 0.03, math.inf),
}


class StageModel(NamedTuple):
    """The cost of one stage: a driver delay after its `dependencies` end, and then its tasks."""

    name: str
    dependencies: tuple[int, ...]
    driver_delay: GrowthCurve
    work_curve: GrowthCurve
    """The total time of all tasks, excluding `task_overhead`."""
    task_overhead: float
    task_weights: FloatArray
    """Each task's fraction of the variable part of `work_curve`."""
    jitter: float
    """The standard deviation of a task's time at the largest measured size."""
    is_shuffle_read: bool

    def predict_task_seconds(self, scale: float, partitions: int | None) -> FloatArray:
        weights = self.task_weights if partitions is None else self._repartition_weights(partitions)
        fixed_seconds = self.task_overhead + self.work_curve.fixed_seconds / len(self.task_weights)
        scale_factor = self.work_curve.compute_scale_factor(scale)
        return fixed_seconds + weights * self.work_curve.variable_seconds * scale_factor

    def _repartition_weights(self, partition_count: int) -> FloatArray:
        """Redistribute `task_weights` over `partition_count` tasks, preserving the skew."""
        measured_count = len(self.task_weights)
        if not self.is_shuffle_read:
            edges = np.linspace(0, measured_count, partition_count + 1)
            cumulative_weights = [0, *self.task_weights.cumsum()]
            return np.diff(np.interp(edges, range(measured_count + 1), cumulative_weights))
        # After a shuffle, weight above the median is a hot key, which repartitioning cannot split.
        median_weight = np.sort(self.task_weights)[(measured_count - 1) // 2]
        hot_key_weights = np.maximum(self.task_weights - median_weight, 0)
        new_indices = np.arange(measured_count) * partition_count // measured_count
        uniform_weight = (1 - hot_key_weights.sum()) / partition_count
        return uniform_weight + np.bincount(new_indices, hot_key_weights, partition_count)


class CostModel(NamedTuple):
    """The cost of a whole run. A `scale` of 1 is the largest measured input size."""

    stages: tuple[StageModel, ...]
    final_stage_indices: tuple[int, ...]
    """The stages on which no other stage depends."""
    final_delay: GrowthCurve
    dispatch_seconds: float
    """The time to launch one task. The driver launches tasks serially."""
    log_stdev: float
    """The standard deviation of the logarithm of a whole run's time."""
    core_count: int
    notes: tuple[str, ...]

    def predict_task_seconds(self, scale: float, partitions: int | None) -> list[FloatArray]:
        """Return each stage's task times at `scale`, with `partitions` tasks if that is given.

        A stage with one task, where other stages have more, is assumed to be serial by design.
        """
        max_task_count = max(len(stage_model.task_weights) for stage_model in self.stages)
        return [
            stage_model.predict_task_seconds(
                scale, None if len(stage_model.task_weights) == 1 < max_task_count else partitions
            )
            for stage_model in self.stages
        ]


class _StageSample(NamedTuple):
    """The measurements of one stage in one run."""

    relative_size: float
    stage: MeasuredStage
    driver_delay: float
    setup_seconds: float
    round_trip_seconds: float

    @property
    def work_seconds(self) -> FloatArray:
        return np.array([task.work_seconds for task in self.stage.tasks]) - self.round_trip_seconds

    @property
    def input_volumes(self) -> FloatArray:
        """Each task's input in records; in bytes for PySpark, which counts a batch as a record."""
        read_bytes = np.array([task.shuffle_read_bytes for task in self.stage.tasks], float)
        if self.stage.has_python_tasks and not read_bytes.all():
            return np.zeros(len(read_bytes))
        input_counts = np.array([task.input_count for task in self.stage.tasks], float)
        return read_bytes if self.stage.has_python_tasks else input_counts


def fit_cost_model(runs: Sequence[MeasuredRun]) -> CostModel:
    """Fit a model to `runs`. The last run of the largest size defines the stage graph."""
    sizes = _compute_relative_sizes(runs)
    reference_run = [run for run, size in zip(runs, sizes, strict=True) if size == 1][-1]
    _validate_runs(runs, reference_run)
    backend_noise = _BACKEND_NOISE[reference_run.backend]
    round_trips = [
        run.python_round_trip_seconds for run in runs if run.python_round_trip_seconds is not None
    ]
    samples: defaultdict[tuple[str, int], list[_StageSample]] = defaultdict(list)
    final_delays = []
    for run, size in zip(runs, sizes, strict=True):
        *stage_waits, final_wait = infer_stage_waits(run)
        final_delays.append((size, final_wait.driver_delay))
        # The median, because the first tasks also wait for their workers to start.
        setup_seconds = median(task.setup_seconds for stage in run.stages for task in stage.tasks)
        for key, stage, wait in zip(_list_stage_keys(run), run.stages, stage_waits, strict=True):
            # The minimum, because subtracting too much would make linear growth look steeper.
            round_trip = min(round_trips) if round_trips and stage.has_python_tasks else 0.0
            samples[key].append(
                _StageSample(size, stage, wait.driver_delay, setup_seconds, round_trip)
            )
    *stage_waits, final_wait = infer_stage_waits(reference_run)
    matched_samples = [samples[key] for key in _list_stage_keys(reference_run)]
    stage_models = [
        _fit_stage_model(stage_samples, wait.dependencies, backend_noise)
        for stage_samples, wait in zip(matched_samples, stage_waits, strict=True)
    ]
    notes = _build_notes(runs, sizes, matched_samples)
    possibly_quadratic_names = [
        model.name for model in stage_models if model.work_curve.is_possibly_quadratic
    ]
    for name in dict.fromkeys(possibly_quadratic_names):
        notes.append(f"{name} may be quadratic; profile a larger sample to tell")
    return CostModel(
        tuple(stage_models),
        final_wait.dependencies,
        _fit_driver_delay(final_delays, backend_noise),
        _estimate_dispatch_seconds(reference_run),
        _estimate_log_stdev(runs, sizes),
        reference_run.core_count,
        tuple(notes),
    )


def _compute_relative_sizes(runs: Sequence[MeasuredRun]) -> list[float]:
    """Return the input size of each of `runs` as a fraction of the largest."""
    sizes = [run.input_size or 0 for run in runs]
    if not any(sizes):
        sizes = [1] if len(runs) == 1 else [run.input_count for run in runs]
    if not all(sizes):
        raise CannotForecast(
            "the input size of some runs is unknown; specify every run's size with "
            "profile.measure(size) or --sizes"
        )
    return [size / max(sizes) for size in sizes]


def _validate_runs(runs: Sequence[MeasuredRun], reference_run: MeasuredRun) -> None:
    if not all(run.stages for run in runs):
        raise CannotForecast("no job ran to its end while the profile was measured")
    if {run.backend for run in runs} not in ({backend} for backend in _BACKEND_NOISE):
        raise CannotForecast("the runs must all be on Spark, or all on the embedded engine")
    if not all(set(_list_stage_keys(run)) & set(_list_stage_keys(reference_run)) for run in runs):
        raise CannotForecast("the runs have no stage in common, so they are not of one pipeline")
    work_seconds = sum(task.work_seconds for stage in reference_run.stages for task in stage.tasks)
    if work_seconds < MIN_TASK_SECONDS:
        raise CannotForecast(
            f"the profile has {format_duration(work_seconds)} of task time, and under "
            f"{format_duration(MIN_TASK_SECONDS)} is mostly noise; profile a larger sample"
        )


def _list_stage_keys(run: MeasuredRun) -> list[tuple[str, int]]:
    """Return `(name, occurrence)` for each stage of `run`, to match stages across runs."""
    occurrences = Counter[str]()
    keys = []
    for stage in run.stages:
        occurrences[stage.name] += 1
        keys.append((stage.name, occurrences[stage.name]))
    return keys


def _fit_stage_model(
    samples: list[_StageSample], dependencies: tuple[int, ...], backend_noise: BackendNoise
) -> StageModel:
    stage, round_trip = next(
        (s.stage, s.round_trip_seconds) for s in reversed(samples) if s.relative_size == 1
    )
    task_count, noise = len(stage.tasks), backend_noise.task_noise + 0.15 * round_trip
    volumes = curve_fit.compute_medians_by_size(
        [(sample.relative_size, sample.input_volumes.sum()) for sample in samples]
    )
    min_size = min(volumes)
    is_shuffle_read = any(task.shuffle_read_bytes for task in stage.tasks)
    # After a combiner with few keys, for example, the job's input grows but this stage's does not.
    is_likely_constant = (
        bool(stage.parent_indices) and 0 < volumes[1] * min_size**0.25 <= volumes[min_size]
    )
    work_curve = curve_fit.fit_growth_curve(
        [(sample.relative_size, float(sample.work_seconds.sum())) for sample in samples],
        noise * task_count,
        is_likely_constant=is_likely_constant,
        is_memory_bound=is_shuffle_read,
    )
    full_size_samples = [
        s for s in samples if s.relative_size == 1 and len(s.stage.tasks) == task_count
    ]
    delays = [(sample.relative_size, sample.driver_delay) for sample in samples]
    return StageModel(
        stage.name,
        dependencies,
        _fit_driver_delay(delays, backend_noise),
        work_curve,
        round_trip + median(sample.setup_seconds for sample in samples),
        *_estimate_skew(full_size_samples, work_curve, noise),
        is_shuffle_read=is_shuffle_read,
    )


def _estimate_skew(
    samples: list[_StageSample], work_curve: GrowthCurve, noise: float
) -> tuple[FloatArray, float]:
    """Return each task's fraction of the work, and the standard deviation of the residual.

    A task that took longer than its input volume explains has either costlier records, which scale
    with the input, or a random delay, which does not. The further the excess is above `noise`, the
    more of it is retained as skew.
    """
    median_seconds = np.median([sample.work_seconds for sample in samples], axis=0)
    volumes, task_count = samples[-1].input_volumes, len(median_seconds)
    uniform_weights = np.full(task_count, 1 / task_count)
    if not work_curve.variable_seconds:
        return uniform_weights, float(median_seconds.std())
    volume_weights = volumes / volumes.sum() if volumes.any() else uniform_weights
    expected = work_curve.variable_seconds * volume_weights
    excess = median_seconds - expected - np.median(median_seconds - expected)
    task_noise = noise + curve_fit.RELATIVE_NOISE * work_curve.variable_seconds / task_count
    variance = (2 * task_noise) ** 2
    retained_excess = excess * excess**2 / (excess**2 + variance)
    seconds = np.maximum(expected + retained_excess - retained_excess.mean(), 0)
    return seconds / seconds.sum(), float((excess - retained_excess).std())


def _fit_driver_delay(samples: curve_fit.SizeSamples, backend_noise: BackendNoise) -> GrowthCurve:
    seconds_by_size = curve_fit.compute_medians_by_size(samples)
    if len(seconds_by_size) > 1:
        return curve_fit.fit_growth_curve(
            samples, backend_noise.delay_noise, is_likely_constant=True
        )
    if seconds_by_size[1] <= backend_noise.fixed_delay:
        return GrowthCurve(curve_fit.CONSTANT, seconds_by_size[1], 0.0)
    return GrowthCurve(
        curve_fit.LINEAR, backend_noise.fixed_delay, seconds_by_size[1] - backend_noise.fixed_delay
    )


def _estimate_dispatch_seconds(run: MeasuredRun) -> float:
    """Estimate the time to launch a task from each stage's first wave, when cores are idle."""
    launch_intervals = []
    for stage in run.stages:
        first_end_time = min(task.end_time for task in stage.tasks)
        launch_times = sorted(
            task.launch_time for task in stage.tasks if task.launch_time < first_end_time
        )
        launch_intervals += [
            later - earlier for earlier, later in pairwise(launch_times[: run.core_count])
        ]
    setup_times = [task.setup_seconds for stage in run.stages for task in stage.tasks]
    return min(median(launch_intervals), min(setup_times)) if launch_intervals else 0.0


def _estimate_log_stdev(runs: Sequence[MeasuredRun], sizes: list[float]) -> float:
    full_size_runs = [run for run, size in zip(runs, sizes, strict=True) if size == 1]
    log_durations = [
        math.log(max(run.duration_seconds, MIN_TASK_SECONDS)) for run in full_size_runs
    ]
    mean = fmean(log_durations)
    squared_error = sum((log_duration - mean) ** 2 for log_duration in log_durations)
    # The prior counts as one more repeat, so that two similar runs do not understate the variance.
    return math.sqrt((DEFAULT_LOG_STDEV**2 + squared_error) / len(log_durations))


def _build_notes(
    runs: Sequence[MeasuredRun], sizes: list[float], matched_samples: list[list[_StageSample]]
) -> list[str]:
    """Return the assumptions and warnings that apply to every forecast from `runs`."""
    notes = []
    if len(set(sizes)) == 1:
        notes.append("one input size was measured, so linear growth is assumed")
        if runs[0].backend == "spark":
            notes.append("the driver's time between stages is assumed not to grow")
    elif single_size_count := sum(
        len({sample.relative_size for sample in stage_samples}) == 1
        for stage_samples in matched_samples
    ):
        stage_count_text = format_count(single_size_count, "stage")
        notes.append(f"linear growth is assumed for {stage_count_text} seen at one size only")
    elif min(sizes) > 0.5:
        notes.append("the sizes are less than a factor of 2 apart, so the growth is uncertain")
    if len(set(sizes)) == 1 and any(
        s.stage.has_python_tasks and not s.round_trip_seconds for s, *_ in matched_samples
    ):
        notes.append("Python's start in each task is scaled as if it were work, which errs high")
    source_samples = [
        s
        for stage_samples in matched_samples
        for s in stage_samples
        if s.relative_size == 1 and not s.stage.parent_indices
    ]
    dominant_round_trips = [
        sample.round_trip_seconds
        for sample in source_samples
        if sample.work_seconds.mean() < 2 * sample.round_trip_seconds
    ]
    if round_trip := max(dominant_round_trips, default=0):
        notes.append(
            f"some tasks are too short to tell their work from the {format_duration(round_trip)} "
            "that Spark takes to reach Python, so this may be far too low; profile a larger sample"
        )
    if (log_stdev := _estimate_log_stdev(runs, sizes)) > 3 * DEFAULT_LOG_STDEV:
        notes.append(f"repeats of one size differ by about {log_stdev:.0%}; was the machine busy?")
    if len({len(run.stages) for run in runs}) > 1:
        notes.append("the runs differ in their number of stages; that of the largest is kept")
    if failed_count := sum(run.failed_stage_count for run in runs):
        notes.append(
            f"{format_count(failed_count, 'stage')} did not succeed, and what failed is left out"
        )
    return notes
