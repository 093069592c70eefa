"""Formats counts and percentages, and truncates and escapes text for reports."""

from fractions import Fraction

MAX_LINE_WIDTH = 160


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_percent(fraction: Fraction | float) -> str:
    digits = 3 if fraction < 0.99 else 10  # 99.99% must not round to 100%.
    return f"{float(f'{float(fraction) * 100:.{digits}g}'):.10f}".rstrip("0").rstrip(".") + "%"


def truncate_text(text: str, width: int = MAX_LINE_WIDTH) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def escape_text(line: str) -> str:
    """Escape control characters and CI commands in `line`, for a terminal, XML or a CI log."""
    if not line.isprintable():
        line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
    line = line.replace("##[", r"#\x23[").replace("##vso[", r"#\x23vso[")
    return line.replace("::", r"\x3a:", 1) if line.lstrip().startswith("::") else line


def escape_lines(text: str) -> str:
    """Apply `escape_text` to each line of `text`, keeping the line breaks."""
    return "\n".join(map(escape_text, text.split("\n")))
