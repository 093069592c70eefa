"""Describes which field of a delimited line, such as a CSV record, is a secret."""

import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from oop_engine.redaction.text_scanner import Span

_TABLE_DELIMITERS = ",;\t|\x01"
"""These rarely separate words without a space, so their layouts apply to any text."""
_DELIMITERS = _TABLE_DELIMITERS + " :"


def select_candidates[T](items: Sequence[T], index: int, expected_count: int) -> Sequence[T]:
    """Return the `items` that may correspond to `index` in a sequence of `expected_count` items.

    If the count differs, the extra or missing items may be on either side of `index`.
    """
    first, last = sorted((index, index + len(items) - expected_count))
    return items[max(first, 0) : last + 1]


def _split_fields(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return line.split()
    escaped = re.escape(delimiter)
    fields = re.findall(rf'((?:"[^"]*+"|[^{escaped}])*+){escaped}', line + delimiter)
    return [field.strip().strip('"') for field in fields]


@dataclass(frozen=True)
class FieldLayout:
    """The secret is the field at `index`, in lines of `field_count` fields."""

    delimiter: str
    index: int
    field_count: int

    def select_values(self, line: object) -> Sequence[str] | None:
        """Return the fields of `line` that may be the secret, or `None` if it is not text."""
        if not isinstance(line, str):
            return None
        return select_candidates(_split_fields(line, self.delimiter), self.index, self.field_count)

    @property
    def is_tabular(self) -> bool:
        return self.delimiter in _TABLE_DELIMITERS

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        delimiter = re.escape(self.delimiter)
        fields = [rf"""(?! )[^{delimiter}\n'"]*+"""] * self.field_count
        fields[self.index] = rf"""([^{delimiter}\s'"{{}}]++)"""
        label = rf"""(?:[^{delimiter}\n'"]* )?""" if self.index == 0 else ""
        line = rf"(?!{delimiter}){label}{delimiter.join(fields)}(?<!{delimiter})"
        return re.compile(rf"""(?<![^\n'"]){line}(?![^\r\n'"])""")

    def find_spans(self, text: str, is_source: bool) -> Iterator[Span]:
        """Yield the span of the secret in each line or quoted string that has this layout."""
        for match in self._pattern.finditer(text):
            start, end = match.span()
            if not is_source or text[start - 1 : start] == text[end : end + 1] in ("'", '"'):
                yield match.span(1)


def find_field_layouts(line: str, secrets: Container[str]) -> list[FieldLayout]:
    """Return a layout for each field of `line` that is one of `secrets`."""
    for delimiter in filter(line.__contains__, _DELIMITERS):
        fields = _split_fields(line, delimiter)
        if indexes := [index for index, field in enumerate(fields) if field in secrets]:
            return [FieldLayout(delimiter, index, len(fields)) for index in indexes]
    return []
