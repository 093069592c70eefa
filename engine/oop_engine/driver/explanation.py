"""The explanation of a failed assertion on a DataFrame, for which no record raised an error."""

from typing import NamedTuple

from oop_engine.introspection import Location


class Finding(NamedTuple):
    """One sentence about a differing row or column. It may quote values."""

    text: str
    location: Location | None = None
    """The line of the step at fault."""


class ExplainedStep(NamedTuple):
    """What one step did to the rows."""

    name: str
    location: Location
    row_count: int | None = None
    summary: str = ""
    """Such as `1 unmatched, 1 duplicated`. It may quote values."""


class Explanation(NamedTuple):
    title: str
    """Such as `row lineage`."""
    findings: tuple[Finding, ...] = ()
    steps: tuple[ExplainedStep, ...] = ()
