"""The result of a sweep: a table over one parameter, and the best value that meets a limit."""

import math
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pytest_oop.forecast.errors import PoolOverloadedError
from pytest_oop.forecast.number_format import format_table
from pytest_oop.forecast.sweep.parameter_range import ParameterSweep
from pytest_oop.forecast.sweep.quantities import COUNT, NUMBER, RATE, TIME, Quantity


class SweepParameter(NamedTuple):
    """A parameter that can be swept."""

    quantity: Quantity
    select_best: Callable[[list[float]], float]
    """Selects the least demanding of the values that meet a limit."""
    best_label: str


SWEEP_PARAMETERS = {
    "workers": SweepParameter(COUNT, min, "smallest pool"),
    "scale": SweepParameter(NUMBER, max, "largest scale"),
    "partitions": SweepParameter(COUNT, min, "fewest partitions"),
    "arrival_rate": SweepParameter(RATE, max, "highest arrival rate"),
    "mttf": SweepParameter(TIME, min, "shortest MTTF"),
    "mttr": SweepParameter(TIME, max, "longest MTTR"),
    "mission": SweepParameter(TIME, max, "longest mission"),
}


class SweepRow(NamedTuple):
    """The table cells and plotted values for one value of the swept parameter."""

    cells: tuple[str, ...]
    curve_values: tuple[float, ...]
    """One value for each curve. The limit applies to the last."""


class SweepSpec(NamedTuple):
    """What a sweep computes: its table columns, its curves and its limit."""

    columns: tuple[str, ...]
    curve_names: tuple[str, ...]
    axis_label: str
    quantity: Quantity
    compute_row: Callable[[float], SweepRow]
    limit: float | None
    is_within_limit: Callable[[float, float], bool]
    """Called with a row's last curve value and `limit`."""


class SweepResult:
    """The rows of `spec` over `sweep`. Raises `PoolOverloadedError` if every value overloads."""

    def __init__(self, spec: SweepSpec, sweep: ParameterSweep) -> None:
        self._spec = spec
        self._parameter_label = sweep.parameter.replace("_", " ")
        self._parameter = SWEEP_PARAMETERS[sweep.parameter]
        self._get_row = cache(self._try_compute_row)
        self._overload_errors: list[PoolOverloadedError] = []
        self._values = sweep.bisect_crossings(self._meets_limit).values
        if not [value for value in self._values if self._get_row(value)]:
            raise self._overload_errors[-1]
        feasible_values = list(filter(self._meets_limit, self._values))
        self.best_value = self._parameter.select_best(feasible_values) if feasible_values else None
        self.has_failed = spec.limit is not None and not feasible_values

    def _try_compute_row(self, value: float) -> SweepRow | None:
        try:
            return self._spec.compute_row(value)
        except PoolOverloadedError as error:
            self._overload_errors.append(error)
            return None

    def _meets_limit(self, value: float) -> bool:
        row, limit = self._get_row(value), self._spec.limit
        return bool(
            row and limit is not None and self._spec.is_within_limit(row.curve_values[-1], limit)
        )

    def format_table(self) -> str:
        columns = self._spec.columns
        overloaded_cells = (*"-" * (len(columns) - 1), "the pool cannot sustain this")
        format_value = self._parameter.quantity.format_value
        rows = [
            (format_value(value), *(row.cells if row else overloaded_cells))
            for value, row in zip(self._values, map(self._get_row, self._values), strict=True)
        ]
        return format_table((self._parameter_label, *columns), rows)

    def format_limit_summary(self) -> str | None:
        spec, parameter = self._spec, self._parameter
        if spec.limit is None:
            return None
        limit_text = (
            f"the limit of {spec.quantity.format_value(spec.limit)} on {spec.curve_names[-1]}"
        )
        if self.best_value is None:
            return f"{limit_text} is not met"
        if len(self._values) == 1:
            return f"{limit_text} is met"
        best_text = parameter.quantity.format_value(self.best_value)
        return f"{parameter.best_label} to meet {limit_text}: {best_text}"

    def save_plot(self, path: Path) -> None:
        from pytest_oop.forecast.sweep import plot

        spec, rows = self._spec, list(map(self._get_row, self._values))
        curves = {
            label: [row.curve_values[index] if row else math.nan for row in rows]
            for index, label in enumerate(spec.curve_names)
        }
        x_axis = plot.PlotAxis(self._parameter_label, self._parameter.quantity)
        y_axis = plot.PlotAxis(spec.axis_label, spec.quantity)
        plot.save_plot(path, (x_axis, y_axis), self._values, curves, spec.limit, self.best_value)

    @property
    def selected_value(self) -> float:
        """The value to report in detail: the best, or else the largest that does not overload."""
        if self.best_value is not None:
            return self.best_value
        return max(filter(self._get_row, self._values))
