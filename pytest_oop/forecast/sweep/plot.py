"""Plots a sweep's curves and its limit."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pytest_oop.forecast.errors import CannotForecast, require_forecast_extra
from pytest_oop.forecast.profile_file import open_output_file
from pytest_oop.forecast.sweep.quantities import COUNT, Quantity

with require_forecast_extra():
    from matplotlib import rc_context
    from matplotlib.figure import Figure

IMAGE_FORMATS = ("png", "svg", "pdf")


class PlotAxis(NamedTuple):
    """An axis label, and the quantity that determines its unit."""

    label: str
    quantity: Quantity

    def choose_unit(self, values: Sequence[float]) -> tuple[float, str]:
        """Return the size of the unit in which to plot `values`, and the label that names it."""
        max_value = max(value for value in values if not math.isnan(value))
        unit, unit_name = self.quantity.choose_unit(max_value)
        return unit, f"{self.label} ({unit_name})" if unit_name else self.label


def get_image_format(path: Path) -> str:
    if (image_format := path.suffix[1:].lower()) not in IMAGE_FORMATS:
        raise CannotForecast(f"cannot draw {path}: its name must end in .png, .svg or .pdf")
    return image_format


def save_plot(
    path: Path,
    axes: tuple[PlotAxis, PlotAxis],
    x_values: Sequence[float],
    curves: dict[str, list[float]],
    limit: float | None,
    best_value: float | None,
) -> None:
    x_axis, y_axis = axes
    x_unit, x_label = x_axis.choose_unit(x_values)
    y_unit, y_label = y_axis.choose_unit([y for y_values in curves.values() for y in y_values])
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    subplot = figure.subplots()
    for label, y_values in curves.items():
        subplot.plot(
            [x / x_unit for x in x_values], [y / y_unit for y in y_values], ".-", label=label
        )
    if limit is not None:
        label = f"limit: {y_axis.quantity.format_value(limit)}"
        subplot.axhline(limit / y_unit, color="firebrick", linestyle="--", label=label)
    if best_value is not None:
        label = f"met at {x_axis.quantity.format_value(best_value)}"
        subplot.axvline(best_value / x_unit, color="gray", linestyle=":", label=label)
    subplot.set(xlabel=x_label, ylabel=y_label)
    y_min, y_max = subplot.dataLim.intervaly
    if 0 < y_min < y_max / 20:  # On a linear scale, the curve would look flat near the limit.
        subplot.set_yscale("log")
        subplot.yaxis.set_major_formatter("{x:g}")
    else:
        subplot.set_ylim(bottom=0)
    subplot.locator_params(axis="x", integer=x_axis.quantity is COUNT)
    subplot.grid(alpha=0.3)
    subplot.legend()
    with open_output_file(path) as file, rc_context({"svg.fonttype": "none"}):
        figure.savefig(file, format=get_image_format(path), dpi=150)
