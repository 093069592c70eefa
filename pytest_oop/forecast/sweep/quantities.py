"""Parses and formats the values of forecast options: `64`, `10m`, `6/h`, `1..64`, `2,4,8`."""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

from pytest_oop.forecast.errors import CannotForecast, require_forecast_extra
from pytest_oop.forecast.number_format import choose_time_unit, format_duration, format_number
from pytest_oop.forecast.sweep.parameter_range import ParameterSweep

with require_forecast_extra():
    import pytimeparse2


class Quantity(NamedTuple):
    """A type of option value, such as a count or a duration."""

    description: str
    convert_text: Callable[[str], float]
    format_value: Callable[[float], str]
    choose_unit: Callable[[float], tuple[float, str]] = lambda max_value: (1, "")
    """Returns the size and the name of the unit for an axis, given its maximum value."""

    def parse_value(self, parameter: str, text: str) -> float:
        try:
            if 0 <= (value := self.convert_text(text.strip())) < math.inf:
                return value
        except ValueError, ArithmeticError:
            pass
        option = format_option_name(parameter)
        raise CannotForecast(f"{option} takes {self.description}, not {text!r}")

    def parse_sweep(self, parameter: str, text: str) -> ParameterSweep:
        """Parse `text` as one value, a comma-separated list or a range `low..high`."""
        option = format_option_name(parameter)
        if re.search(r"\d,0\d\d\b", text):  # Probably a thousands separator.
            raise CannotForecast(f"{option} {text}: a comma separates values here")
        if ".." not in text:
            values = {self.parse_value(parameter, item) for item in text.split(",")}
            return ParameterSweep(parameter, tuple(sorted(values)))
        low, high = (self.parse_value(parameter, bound) for bound in text.split("..", 1))
        if low > high:
            raise CannotForecast(f"{option} {text}: the lower end goes first")
        return ParameterSweep.from_range(parameter, low, high, is_integer=self is COUNT)


def format_option_name(parameter: str) -> str:
    return f"--{parameter.replace('_', '-')}"


def _parse_duration(text: str) -> float:
    if ":" in text:  # 1:30 could be minutes or hours.
        raise ValueError(text)
    seconds = pytimeparse2.parse(text, raise_exception=True)
    if not isinstance(seconds, int | float):
        raise ValueError(text)
    return float(seconds)


def _parse_rate(text: str) -> float:
    count, _, period = text.partition("/")
    return float(count) / _parse_duration(period if period[:1].isdigit() else f"1{period}")


def _parse_probability(text: str) -> float:
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


COUNT = Quantity("a whole number", int, lambda value: f"{value:,.0f}")
NUMBER = Quantity("a number", float, format_number)
TIME = Quantity(
    "a time such as 90s, 10m or 1h30m", _parse_duration, format_duration, choose_time_unit
)
RATE = Quantity(
    "a rate such as 6/h or 1/10m",
    _parse_rate,
    lambda rate: f"{format_number(rate * 3600)}/h",
    lambda max_value: (1 / 3600, "per hour"),
)
PROBABILITY = Quantity(
    "a chance such as 0.85 or 85%", _parse_probability, lambda value: f"{value:.6g}"
)
