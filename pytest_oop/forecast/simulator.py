"""Simulates repeated runs of a cost model on a pool, and summarizes them as a `Forecast`."""

import math
from collections.abc import Generator
from statistics import NormalDist

from oop_engine.text_format import format_count
from pytest_oop.forecast.cost_model import CostModel
from pytest_oop.forecast.errors import CannotForecast, PoolOverloadedError, require_forecast_extra
from pytest_oop.forecast.number_format import format_duration
from pytest_oop.forecast.reliability import Reliability
from pytest_oop.forecast.run_metrics import MAX_TASKS
from pytest_oop.forecast.scenario import Forecast, Scenario, StageForecast
from pytest_oop.forecast.simulated_pool import SimulatedPool

with require_forecast_extra():
    import numpy as np
    import simpy

type SimpyProcess = Generator[simpy.Event, object]

DRIVER_STAGE_NAME = "driver"
MAX_TASK_TO_MTTF_RATIO = 3
"""A task this many times the MTTF would need 20 attempts on average; Spark allows 4."""
_STAGE_COST_IN_TASKS = 8
"""Simulating a stage takes about as long as simulating this many tasks."""


def simulate_scenario(model: CostModel, scenario: Scenario) -> Forecast:
    simulator = _PipelineSimulator(model, scenario)
    load = simulator.compute_load()
    run_count = scenario.runs or simulator.choose_run_count()
    notes = list(model.notes)
    if (scenario.arrival_rate or scenario.mttf) and run_count < 100:
        run_count_text = format_count(run_count, "run")
        notes.append(f"only {run_count_text} could be simulated quickly; `runs` asks for more")
    if load > 0.9:
        notes.append("the pool is over 90% loaded, where waits swing widely and may be far longer")
    simulator.simulate_runs(run_count)

    # Discard the warm-up: the first arrivals find the pool empty, unlike later ones.
    steady_state = slice(run_count // 10 if scenario.arrival_rate else 0, None)
    run_seconds = simulator.run_seconds[steady_state]
    mean_seconds = float(run_seconds.mean())
    throughput = scenario.arrival_rate or 1 / mean_seconds
    stages = [
        StageForecast(
            stage_model.name, len(task_seconds), float(mean), stage_model.work_curve.complexity.name
        )
        for stage_model, task_seconds, mean in zip(
            model.stages, simulator.task_seconds, simulator.stage_seconds / run_count, strict=True
        )
    ]
    delays = [*(stage_model.driver_delay for stage_model in model.stages), model.final_delay]
    complexity = max(delays, key=lambda delay: delay.predict_seconds(scenario.scale)).complexity
    driver_seconds = sum(delay.predict_seconds(scenario.scale) for delay in delays)
    stages.append(StageForecast(DRIVER_STAGE_NAME, 0, driver_seconds, complexity.name))
    return Forecast(
        mean_seconds,
        float(np.quantile(np.outer(run_seconds, _compute_slowdown_factors(model.log_stdev)), 0.95)),
        throughput,
        min(1.0, simulator.busy_seconds / run_count * throughput / scenario.workers),
        max(stages, key=lambda stage: stage.seconds).name,
        tuple(stages),
        tuple(notes),
    )


def _compute_slowdown_factors(log_stdev: float, quantile_count: int = 50) -> list[float]:
    """Return equally likely log-normal factors for the duration of a whole run.

    They apply to a run, not a task, because a slow machine slows all of its tasks.
    """
    normal = NormalDist(-(log_stdev**2) / 2, log_stdev)
    return [
        math.exp(normal.inv_cdf((rank + 0.5) / quantile_count)) for rank in range(quantile_count)
    ]


class _PipelineSimulator:
    """Simulates runs of `model` under `scenario`, and accumulates run and stage durations."""

    def __init__(self, model: CostModel, scenario: Scenario) -> None:
        if (scenario.partitions or 0) * len(model.stages) > 10 * MAX_TASKS:
            raise CannotForecast(
                f"partitions={scenario.partitions} makes over {10 * MAX_TASKS:,} tasks"
            )
        self.task_seconds = model.predict_task_seconds(scenario.scale, scenario.partitions)
        self.stage_seconds = np.zeros(len(model.stages))
        self.busy_seconds = 0.0
        self._model = model
        self._scenario = scenario
        self._task_count = sum(map(len, self.task_seconds))
        self._rng = np.random.default_rng(scenario.seed)

    def compute_load(self) -> float:
        """Return the fraction of the pool's capacity that arriving runs need.

        Raise `PoolOverloadedError` if it is 1 or more, or if a task is too long for the MTTF.
        """
        scenario, seconds = self._scenario, np.concatenate(self.task_seconds)
        effective_cores: float = scenario.workers
        if mttf := scenario.mttf:
            if seconds.max() > MAX_TASK_TO_MTTF_RATIO * mttf:
                raise PoolOverloadedError(
                    f"a task of {format_duration(seconds.max())} would hardly ever end on "
                    f"workers that fail every {format_duration(mttf)}; use more partitions"
                )
            seconds = mttf * np.expm1(seconds / mttf)  # The mean, including failed attempts.
            effective_cores *= Reliability(mttf, scenario.mttr or 0).availability
        min_interval = max(
            float(seconds.sum()) / effective_cores, self._task_count * self._model.dispatch_seconds
        )
        if (rate := scenario.arrival_rate or 0) * min_interval >= 1:
            raise PoolOverloadedError(
                f"{format_count(scenario.workers, 'worker')} cannot sustain a run every "
                f"{format_duration(1 / rate)}: "
                f"the most is one every {format_duration(min_interval)}"
            )
        return rate * min_interval

    def choose_run_count(self) -> int:
        """Return how many runs to simulate: more if queueing or failures add variance."""
        scenario = self._scenario
        cost = self._task_count + _STAGE_COST_IN_TASKS * len(self.task_seconds)
        if scenario.arrival_rate or scenario.mttf:
            return max(2, min(5000, 200_000 // cost))
        return max(1, min(40, 20_000 // cost))

    def simulate_runs(self, run_count: int) -> None:
        self.run_seconds = np.zeros(run_count)
        env = simpy.Environment()
        pool = SimulatedPool(env, self._scenario, self._model.dispatch_seconds)
        env.run(env.process(self._simulate_arrivals(env, pool, run_count)))
        self.busy_seconds = pool.busy_seconds

    def _simulate_arrivals(
        self, env: simpy.Environment, pool: SimulatedPool, run_count: int
    ) -> SimpyProcess:
        rate, processes = self._scenario.arrival_rate, []
        for run_index in range(run_count):
            processes.append(env.process(self._simulate_run(env, pool, run_index)))
            yield env.timeout(self._rng.exponential(1 / rate)) if rate else processes[-1]
        yield env.all_of(processes)

    def _simulate_run(
        self, env: simpy.Environment, pool: SimulatedPool, run_index: int
    ) -> SimpyProcess:
        start_time, stage_processes = env.now, list[simpy.Event]()
        for stage_index, stage_model in enumerate(self._model.stages):
            dependencies = [stage_processes[dependency] for dependency in stage_model.dependencies]
            stage_processes.append(
                env.process(self._simulate_stage(env, pool, run_index, stage_index, dependencies))
            )
        for stage_index in self._model.final_stage_indices:
            yield stage_processes[stage_index]
        yield env.timeout(self._model.final_delay.predict_seconds(self._scenario.scale))
        self.run_seconds[run_index] = env.now - start_time

    def _simulate_stage(
        self,
        env: simpy.Environment,
        pool: SimulatedPool,
        run_index: int,
        stage_index: int,
        dependencies: list[simpy.Event],
    ) -> SimpyProcess:
        stage_model, scale = self._model.stages[stage_index], self._scenario.scale
        seconds = self.task_seconds[stage_index]
        # Not `yield from`: SimPy calls send(), which a list iterator lacks.
        for dependency in dependencies:  # noqa: UP028
            yield dependency
        yield env.timeout(stage_model.driver_delay.predict_seconds(scale))
        # Independent delays partly cancel out, so jitter grows with the square root of duration.
        scale_factor = stage_model.work_curve.compute_scale_factor(scale)
        duration_ratio = scale_factor * len(stage_model.task_weights) / len(seconds)
        jitter = np.minimum(stage_model.jitter * math.sqrt(duration_ratio), seconds / 3)
        start_time = env.now
        yield pool.submit_stage(run_index, np.abs(self._rng.normal(seconds, jitter)).tolist())
        self.stage_seconds[stage_index] += env.now - start_time
