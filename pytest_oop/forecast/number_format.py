"""Formats durations, numbers and tables for a forecast's output."""

from collections.abc import Sequence

from oop_engine.text_format import escape_text, truncate_text


def choose_time_unit(seconds: float) -> tuple[float, str]:
    """Return the length in seconds and the name of the unit in which to display `seconds`."""
    units = ((172_800, 86_400, "d"), (3600, 3600, "h"), (120, 60, "min"), (1, 1, "s"))
    for threshold, unit_seconds, unit_name in units:
        if seconds >= threshold:
            return unit_seconds, unit_name
    return 0.001, "ms"


def format_duration(seconds: float) -> str:
    unit_seconds, unit_name = choose_time_unit(seconds)
    return f"{format_number(seconds / unit_seconds)} {unit_name}"


def format_number(value: float) -> str:
    """Format `value` with three significant digits, or with all of its integer digits."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_table(header: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> str:
    """Align `rows` under `header`. Only the last column is left-aligned and may hold user text."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]

    def format_line(cells: tuple[str, ...]) -> str:
        aligned_cells = [
            *map(str.rjust, cells[:-1], widths, strict=False),
            truncate_text(cells[-1]),
        ]
        return escape_text("  ".join(aligned_cells).rstrip())

    return "\n".join(map(format_line, lines))
