"""Finds secrets by name, format and known value, and masks them in text, source and objects."""

from typing import NamedTuple

MASK = "<redacted>"


class RedactionConfig(NamedTuple):
    """The redaction settings of a job, which may differ from those active at report time."""

    secrets: frozenset[str] = frozenset()
    rules: frozenset[str] = frozenset()
    should_hide_records: bool = False
