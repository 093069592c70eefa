"""The parameters of a forecast, their validation, and the resulting `Forecast`."""

from dataclasses import dataclass
from numbers import Integral, Real

from oop_engine.text_format import escape_text, format_count
from pytest_oop.forecast.errors import CannotForecast
from pytest_oop.forecast.number_format import format_duration, format_table
from pytest_oop.forecast.run_metrics import MAX_TASKS

MAX_WORKERS = 1_000_000
MIN_QUANTITY, MAX_QUANTITY = 1e-12, 1e15
"""Bounds on any quantity, within which a cube or a product of several stays finite."""


def check_count(name: str, value: object, maximum: int, minimum: int = 1) -> None:
    if isinstance(value, bool) or not (
        isinstance(value, Integral) and minimum <= int(value) <= maximum
    ):
        raise CannotForecast(
            f"{name} must be a whole number from {minimum} to {maximum:,}, not {value!r}"
        )


def check_quantity(name: str, value: object) -> None:
    if isinstance(value, bool) or not (
        isinstance(value, Real) and not value < MIN_QUANTITY and value <= MAX_QUANTITY
    ):
        raise CannotForecast(
            f"{name} must be a positive number ({MIN_QUANTITY:g} to {MAX_QUANTITY:g}), "
            f"not {value!r}"
        )


@dataclass(frozen=True)
class Scenario:
    """The arguments of `Profile.forecast`."""

    workers: int
    scale: float = 1
    partitions: int | None = None
    arrival_rate: float | None = None
    mttf: float | None = None
    mttr: float | None = None
    seed: int = 0
    runs: int | None = None

    def __post_init__(self) -> None:
        check_count("workers", self.workers, MAX_WORKERS)
        check_count("seed", self.seed, 2**64, minimum=0)
        check_quantity("scale", self.scale)
        for name, count in (("partitions", self.partitions), ("runs", self.runs)):
            if count is not None:
                check_count(name, count, MAX_TASKS)
        for name, value in (("arrival_rate", self.arrival_rate), ("mttf", self.mttf)):
            if value is not None:
                check_quantity(name, value)
        if self.mttr:
            check_quantity("mttr", self.mttr)
            if self.mttf is None:
                raise CannotForecast(f"mttr needs mttf, got mttr={self.mttr!r} and mttf=None")


@dataclass(frozen=True)
class StageForecast:
    """The forecast for one stage. `growth` is the name of its complexity class."""

    name: str
    tasks: int
    seconds: float
    """From its submission to the end of its last task."""
    growth: str


@dataclass(frozen=True, repr=False)
class Forecast:
    """The predicted performance of the profiled block. Printing it gives a table of its stages."""

    seconds: float
    """The mean duration of a run, including any time queued for the pool."""
    p95: float
    """The 95th percentile of a run's duration."""
    throughput: float
    """Runs completed per second: consecutively, or at the arrival rate."""
    utilization: float
    """The fraction of the pool's time that is spent on tasks."""
    bottleneck: str
    """The name of the stage that takes longest, or "driver"."""
    stages: tuple[StageForecast, ...]
    """The last entry is the driver's serial part."""
    notes: tuple[str, ...]
    """The assumptions and warnings that apply."""

    def __repr__(self) -> str:
        return (
            f"<Forecast {format_duration(self.seconds)}, p95 {format_duration(self.p95)}, "
            f"{self.utilization:.0%} busy, bottleneck {self.bottleneck!r}>"
        )

    def __str__(self) -> str:
        notes = [f"note: {escape_text(note)}" for note in self.notes]
        return "\n".join([repr(self)[1:-1], "", self.format_stage_table(), *notes])

    def format_stage_table(self, max_rows: int = 12) -> str:
        slowest = sorted(self.stages, key=lambda stage: -stage.seconds)[:max_rows]
        rows = [
            (format_duration(stage.seconds), f"{stage.tasks:,}", stage.growth, stage.name)
            for stage in slowest
        ]
        omitted_count = len(self.stages) - len(slowest)
        text = format_table(("time", "tasks", "growth", "stage"), rows)
        if omitted_count:
            text += f"\nand {format_count(omitted_count, 'shorter stage')}"
        return text
