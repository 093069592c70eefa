"""The object that `oop.profile()` returns."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Self

from pytest_oop.forecast.errors import CannotForecast

if TYPE_CHECKING:
    from pytest_oop.forecast.cost_model import CostModel
    from pytest_oop.forecast.run_metrics import MeasuredRun
    from pytest_oop.forecast.scenario import Forecast


class Profile:
    """Measured runs of one pipeline. Each `with` block that ends without an error adds one."""

    __module__ = "pytest_oop"

    def __init__(self, size: float | None = None) -> None:
        self.runs: tuple[MeasuredRun, ...] = ()
        self._input_size = size
        self._open_measurements: list[AbstractContextManager[None]] = []

    def __enter__(self) -> Self:
        measurement = self.measure(self._input_size)
        measurement.__enter__()
        self._open_measurements.append(measurement)
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._open_measurements.pop().__exit__(error_type, error, traceback)

    def measure(self, size: float | None = None) -> AbstractContextManager[None]:
        """Return a context manager that adds a run. `size` is in any unit that all runs share."""
        from pytest_oop.forecast.profiler import measure_run

        return measure_run(partial(self._add_run, input_size=_validate_size(size)))

    def _add_run(self, run: MeasuredRun, input_size: float | None) -> None:
        from oop_engine.redaction.redactor import create_redactor

        masker = create_redactor().masker
        stages = tuple(stage._replace(name=masker.mask_text(stage.name)) for stage in run.stages)
        self.runs += (run._replace(stages=stages, input_size=input_size or run.input_size),)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the runs as JSON, for `Profile.load` and `pytest-oop forecast`."""
        from pytest_oop.forecast import profile_file

        profile_file.write_profile(Path(path), self._require_runs())

    @classmethod
    def load(cls, *paths: str | os.PathLike[str], sizes: Sequence[float] | None = None) -> Self:
        """Read saved profiles or Spark event logs. `sizes` gives the input size of each run."""
        from pytest_oop.forecast import profile_file

        runs = [run for path in paths for run in profile_file.read_runs(Path(path))]
        if sizes is not None and len(sizes) != len(runs):
            raise CannotForecast(
                f"sizes must have one size for each run: expected {len(runs)}, got {len(sizes)}"
            )
        profile = cls()
        for index, run in enumerate(runs):
            profile._add_run(run, None if sizes is None else _validate_size(sizes[index]))
        return profile

    def forecast(
        self,
        workers: int | None = None,
        scale: float = 1,
        *,
        partitions: int | None = None,
        arrival_rate: float | None = None,
        mttf: float | None = None,
        mttr: float | None = None,
        seed: int = 0,
        runs: int | None = None,
    ) -> Forecast:
        """Simulate the pipeline on `workers` cores and `scale` times the largest input measured.

        `partitions` overrides the number of tasks in a stage. With `arrival_rate`, that many runs
        per second arrive at random and share the pool. With `mttf` and `mttr`, in seconds, workers
        fail and are repaired. `runs` is the number of runs to simulate.
        """
        from pytest_oop.forecast.scenario import Scenario
        from pytest_oop.forecast.simulator import simulate_scenario

        model = self._fit_model()
        workers = model.core_count if workers is None else workers
        scenario = Scenario(workers, scale, partitions, arrival_rate, mttf, mttr, seed, runs)
        return simulate_scenario(model, scenario)

    def _fit_model(self) -> CostModel:
        from pytest_oop.forecast.cost_model import fit_cost_model

        return fit_cost_model(self._require_runs())

    def _require_runs(self) -> tuple[MeasuredRun, ...]:
        if not self.runs:
            raise CannotForecast("the profile is empty until its `with` block has ended")
        return self.runs


def _validate_size(size: float | None) -> float | None:
    from pytest_oop.forecast.scenario import check_quantity

    if size is None:
        return None
    check_quantity("size", size)
    return float(size)
