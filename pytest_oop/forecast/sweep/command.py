"""Implements `pytest-oop forecast`."""

import operator
from argparse import Namespace
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from oop_engine.text_format import escape_text, format_count
from pytest_oop.forecast.errors import CannotForecast
from pytest_oop.forecast.number_format import format_duration
from pytest_oop.forecast.profile import Profile
from pytest_oop.forecast.reliability import Reliability, check_probability
from pytest_oop.forecast.scenario import Forecast, Scenario
from pytest_oop.forecast.sweep.parameter_range import ParameterSweep
from pytest_oop.forecast.sweep.quantities import (
    NUMBER,
    PROBABILITY,
    RATE,
    TIME,
    Quantity,
    format_option_name,
)
from pytest_oop.forecast.sweep.result_table import (
    SWEEP_PARAMETERS,
    SweepResult,
    SweepRow,
    SweepSpec,
)

_OPTIONS_REQUIRING_FILE = ("scale", "partitions", "arrival_rate", "sla", "sizes", "runs", "pnml")


class _ForecastRequest:
    """The parsed and validated command-line options."""

    def __init__(self, arguments: Namespace) -> None:
        self.arguments = arguments
        self._sweeps = {
            name: parameter.quantity.parse_sweep(name, text)
            for name, parameter in SWEEP_PARAMETERS.items()
            if (text := getattr(arguments, name)) is not None
        }
        swept_names = [name for name, sweep in self._sweeps.items() if len(sweep.values) > 1]
        if len(swept_names) > 1:
            options = " and ".join(map(format_option_name, swept_names))
            raise CannotForecast(f"sweep one of {options} at a time")
        self._swept_parameter = swept_names[0] if swept_names else "workers"
        self.sla = self._parse_limit(TIME, "sla")
        self.min_reliability = self._parse_limit(PROBABILITY, "reliability")
        if self.min_reliability is not None:
            check_probability(self.min_reliability)
        for name in ("mission", "reliability"):
            if getattr(arguments, name) is not None and arguments.mttf is None:
                raise CannotForecast(f"{format_option_name(name)} needs --mttf")
        for output_path in filter(None, (arguments.plot, arguments.pnml)):
            if Path(output_path).resolve() in {Path(file).resolve() for file in arguments.files}:
                raise CannotForecast(f"{output_path} is an input; it will not be overwritten")
        if arguments.plot:
            from pytest_oop.forecast.sweep import plot

            plot.get_image_format(Path(arguments.plot))

    def _parse_limit(self, quantity: Quantity, name: str) -> float | None:
        text = getattr(self.arguments, name)
        return None if text is None else quantity.parse_value(name, text)

    def resolve_sweep(self, default_workers: ParameterSweep) -> ParameterSweep:
        """Return the sweep, using `default_workers` if `--workers` was not given."""
        self._sweeps.setdefault("workers", default_workers)
        return self._sweeps[self._swept_parameter]

    def get_parameters(self, value: float) -> dict[str, Any]:
        """Return every specified parameter by name, with the swept one set to `value`."""
        fixed_values = {name: sweep.values[0] for name, sweep in self._sweeps.items()}
        return fixed_values | {self._swept_parameter: value}


def run_forecast_command(arguments: Namespace) -> int:
    """Print the sweep that `arguments` specify. Return 1 if a limit is not met, otherwise 0."""
    request = _ForecastRequest(arguments)
    run_sweep = _sweep_run_time if arguments.files else _sweep_reliability
    sweep_result, details = run_sweep(request)
    if arguments.plot:
        sweep_result.save_plot(Path(arguments.plot))
    sections = [sweep_result.format_table(), *details, sweep_result.format_limit_summary()]
    print(*filter(None, sections), sep="\n\n")
    return int(sweep_result.has_failed)


def _sweep_run_time(request: _ForecastRequest) -> tuple[SweepResult, list[str]]:
    """Simulate each swept value. Return the result, and text sections on the selected value."""
    from pytest_oop.forecast import pnml
    from pytest_oop.forecast.cost_model import fit_cost_model
    from pytest_oop.forecast.simulator import simulate_scenario

    arguments = request.arguments
    sizes = arguments.sizes and [
        NUMBER.parse_value("sizes", size_text) for size_text in arguments.sizes.split(",")
    ]
    model = fit_cost_model(Profile.load(*arguments.files, sizes=sizes or None).runs)
    sweep = request.resolve_sweep(ParameterSweep("workers", (model.core_count,)))
    if sweep.parameter == "mission":
        raise CannotForecast("--mission does not change the run time; sweep it without FILE")

    def build_scenario(value: float) -> Scenario:
        parameters = request.get_parameters(value)
        parameters.pop("mission", None)
        return Scenario(**parameters, seed=arguments.seed, runs=arguments.runs)

    @cache
    def compute_forecast(value: float) -> Forecast:
        return simulate_scenario(model, build_scenario(value))

    def compute_row(value: float) -> SweepRow:
        prediction = compute_forecast(value)
        times = (prediction.seconds, prediction.p95)
        usage_cells = (RATE.format_value(prediction.throughput), f"{prediction.utilization:.0%}")
        return SweepRow((*map(format_duration, times), *usage_cells, prediction.bottleneck), times)

    build_scenario(sweep.values[-1])  # Validate the upper bound before simulating anything.
    columns = ("mean", "p95", "throughput", "busy", "bottleneck")
    sweep_spec = SweepSpec(
        columns, ("mean", "p95"), "run time", TIME, compute_row, request.sla, operator.le
    )
    sweep_result = SweepResult(sweep_spec, sweep)
    selected_value = sweep_result.selected_value
    scenario, prediction = build_scenario(selected_value), compute_forecast(selected_value)
    if arguments.pnml:
        pnml.export_pnml(Path(arguments.pnml), model, scenario)
    value = SWEEP_PARAMETERS[sweep.parameter].quantity.format_value(selected_value)
    mission = request.get_parameters(selected_value).get("mission", prediction.seconds)
    if request.min_reliability and scenario.mttf:
        survival = Reliability(scenario.mttf).survival(scenario.workers, mission)
        sweep_result.has_failed |= survival < request.min_reliability
    return sweep_result, [
        f"with {format_option_name(sweep.parameter)} {value}:\n{prediction.format_stage_table()}",
        "\n".join(_iter_reliability_lines(scenario, mission, request.min_reliability)),
        "\n".join(f"note: {escape_text(note)}" for note in prediction.notes),
    ]


def _iter_reliability_lines(
    scenario: Scenario, mission: float, min_reliability: float | None
) -> Iterator[str]:
    if scenario.mttf is None:
        return
    reliability, workers = Reliability(scenario.mttf, scenario.mttr or 0), scenario.workers
    yield f"availability of a worker: {PROBABILITY.format_value(reliability.availability)}"
    pool_mttf = format_duration(reliability.pool_mttf(workers))
    yield f"mean time until all have failed, unrepaired: {pool_mttf}"
    survival = PROBABILITY.format_value(reliability.survival(workers, mission))
    yield f"chance that at least one of {workers:,} lasts {format_duration(mission)}: {survival}"
    if min_reliability is not None:
        required_workers = format_count(reliability.workers_for(min_reliability, mission), "worker")
        yield f"a chance of {min_reliability:g} needs {required_workers}"


def _sweep_reliability(request: _ForecastRequest) -> tuple[SweepResult, list[str]]:
    """Compute the pool's reliability at each swept value, which needs no profile."""
    arguments = request.arguments
    for name in _OPTIONS_REQUIRING_FILE:
        if getattr(arguments, name) is not None:
            raise CannotForecast(
                f"{format_option_name(name)} needs FILE, a saved profile or an event log"
            )
    if arguments.mttf is None:
        raise CannotForecast("give a saved profile or an event log, or --mttf for reliability")
    if arguments.mission is None and (arguments.reliability or arguments.plot):
        raise CannotForecast("without FILE, --reliability and --plot need --mission")

    def compute_row(value: float) -> SweepRow:
        parameters = request.get_parameters(value)
        reliability = Reliability(parameters["mttf"], parameters.get("mttr", 0))
        workers = parameters["workers"]
        probabilities = (
            (reliability.survival(workers, parameters["mission"]),) if arguments.mission else ()
        )
        cells = (
            PROBABILITY.format_value(reliability.availability),
            format_duration(reliability.pool_mttf(workers)),
        )
        return SweepRow((*cells, *map(PROBABILITY.format_value, probabilities)), probabilities)

    sweep = request.resolve_sweep(ParameterSweep("workers", (1,)))
    is_default_sweep = arguments.workers is None and sweep.parameter == "workers"
    if request.min_reliability is not None and is_default_sweep:
        parameters = request.get_parameters(1)
        required_workers = Reliability(parameters["mttf"]).workers_for(
            request.min_reliability, parameters["mission"]
        )
        sweep = ParameterSweep.from_range("workers", 1, required_workers, is_integer=True)
    curves = ("survival",) if arguments.mission else ()
    columns = ("availability", "pool MTTF", *curves)
    label = "chance that a worker lasts the mission"
    sweep_spec = SweepSpec(
        columns, curves, label, PROBABILITY, compute_row, request.min_reliability, operator.ge
    )
    return SweepResult(sweep_spec, sweep), []
