"""Locates a secret in one record, and registers the value at the same path in similar records.

Only a variable name in a failing frame may show that, say, the second field is a password. The
operator's other records have no frame, but they have the same structure.
"""

import json
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field

from oop_engine.introspection import is_code_value
from oop_engine.redaction.field_layout import FieldLayout, find_field_layouts, select_candidates
from oop_engine.redaction.object_scanner import register_nested_secrets
from oop_engine.redaction.secret_masker import MIN_SUBSTRING_LENGTH, SecretMasker
from oop_engine.redaction.table_scanner import get_table_members
from oop_engine.values.placeholders import Placeholder
from oop_engine.values.value_repr import list_attributes

_MAX_PATH_LENGTH = 20
_OPAQUE_WORD_PATTERN = re.compile(r"""(?<![^\s,;|"'])(?=[^\s,;|"']*\d)[^\s,;|"']{8,}""")

type _Members = Mapping[object, object] | Sequence[object]


def _get_members(value: object) -> _Members | None:
    """Return the parts of `value`. Those of a `deque` are interchangeable, like a column's."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return _get_members(json.loads(value)) if value.lstrip()[:1] in ("{", "[") else None
        return None
    if isinstance(value, Mapping | list | tuple | deque):
        return value
    if isinstance(value, Set):
        return deque(value)
    if is_code_value(value) or isinstance(value, Placeholder):
        return None
    attributes: dict[object, object] = dict(list_attributes(value))
    return get_table_members(value) or attributes or None


@dataclass(frozen=True)
class _Key:
    key: object
    known_keys: Set[object] = field(compare=False)

    def select_values(self, value: object) -> Sequence[object] | None:
        """Return the value of `key`, or else those of the unknown keys, which may replace it."""
        members = _get_members(value)
        if not isinstance(members, Mapping):
            return None
        if self.key in members:
            return [members[self.key]]
        return [member for key, member in members.items() if key not in self.known_keys]


@dataclass(frozen=True)
class _Index:
    index: int | None
    """`None` selects every item."""
    item_count: int = 0

    def select_values(self, value: object) -> Sequence[object] | None:
        members = _get_members(value)
        if not isinstance(members, Sequence):
            return None
        items = list(members)
        return (
            items if self.index is None else select_candidates(items, self.index, self.item_count)
        )


@dataclass(frozen=True)
class _Substring:
    """An offset in text that has no delimiter. It may vary, so the whole text is withheld too."""

    start: int
    end: int

    def select_values(self, value: object) -> Sequence[object] | None:
        return [value[self.start : self.end].strip()] if isinstance(value, str) else None


type SecretPath = tuple[_Key | _Index | _Substring | FieldLayout, ...]


def _decode_bytes(value: object) -> object:
    return value.decode("latin-1") if isinstance(value, bytes | bytearray) else value


def find_secret_paths(record: object, secrets: Set[str]) -> Iterator[SecretPath]:
    """Yield the path to each occurrence of one of `secrets` in `record`."""
    visited: dict[int, object] = {}
    pending: list[tuple[object, SecretPath]] = [(record, ())]
    while pending:
        value, path = pending.pop()
        value = _decode_bytes(value)
        if _is_one_of(value, secrets):
            yield path
        elif id(value) in visited or len(path) > _MAX_PATH_LENGTH:
            continue
        elif (members := _get_members(value)) is None:
            if isinstance(value, str):
                yield from ((*path, step) for step in _find_text_steps(value, secrets))
        elif isinstance(members, Mapping):
            known_keys = frozenset(members)
            pending += ((item, (*path, _Key(key, known_keys))) for key, item in members.items())
        else:
            for index, item in enumerate(members):
                # A list of secrets and other values is a row. Any other list is a batch of rows.
                is_field = isinstance(members, tuple) or (
                    isinstance(members, list) and _is_one_of(_decode_bytes(item), secrets)
                )
                step = _Index(index, len(members)) if is_field else _Index(None)
                pending.append((item, (*path, step)))
        visited[id(value)] = value


def _is_one_of(value: object, secrets: Set[str]) -> bool:
    if type(value) is int and value.bit_length() < 1000:
        value = str(value)
    return isinstance(value, str) and value.strip() in secrets


def _find_text_steps(text: str, secrets: Set[str]) -> Iterator[FieldLayout | _Substring]:
    for secret in filter(text.__contains__, secrets):
        if layouts := find_field_layouts(text, {secret}):
            yield from layouts
        elif len(secret) >= MIN_SUBSTRING_LENGTH or re.search(rf"\b{re.escape(secret)}\b", text):
            yield _Substring(text.index(secret), text.index(secret) + len(secret))


def register_secrets_at_path(
    masker: SecretMasker, value: object, path: SecretPath, frame_secrets: Set[str]
) -> None:
    """Register what `value` has at `path`, or all of `value` if it has another structure.

    Text with one of `frame_secrets` is not withheld, since its secret is known exactly.
    """
    value = _decode_bytes(value)
    if not path:
        register_nested_secrets(masker, value)
        return
    step = path[0]
    if isinstance(step, FieldLayout) and step.is_tabular:
        masker.register_layout(step)
    selected_values = step.select_values(value)
    is_exact = selected_values is not None and not isinstance(step, _Substring)
    if not (is_exact or (isinstance(value, str) and any(map(value.__contains__, frame_secrets)))):
        words = _OPAQUE_WORD_PATTERN.findall(value) if isinstance(value, str) else []
        register_nested_secrets(masker, [value, words])
    for selected_value in selected_values or ():
        register_secrets_at_path(masker, selected_value, path[1:], frame_secrets)
