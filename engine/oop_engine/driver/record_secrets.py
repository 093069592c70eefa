"""Registers the secrets of an operator's records, where only a frame showed which part is one."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice

from oop_engine.capture.snapshot import Snapshot
from oop_engine.capture.stack_frames import SavedFrame
from oop_engine.driver.failures import Group
from oop_engine.redaction import RedactionConfig
from oop_engine.redaction.record_paths import (
    SecretPath,
    find_secret_paths,
    register_secrets_at_path,
)
from oop_engine.redaction.redactor import Redactor
from oop_engine.redaction.unbound_secrets import find_unbound_secrets
from oop_engine.values.record_serializer import deserialize_record
from oop_engine.values.saved_value import SavedValue, restore_value

_TOKEN_LOOP_PATTERN = re.compile(r"\bfor [\w, ]*\btoken in ")


def register_record_secrets(groups: Sequence[Group], redactor: Redactor, max_records: int) -> None:
    """Register with `redactor` the secrets of the first `max_records` records of each group."""
    paths_by_operator = defaultdict[int, set[SecretPath]](set)
    frame_secrets: set[str] = set()
    for snapshot in (snapshot for group in groups for snapshot in group.snapshots):
        variables = list(_iter_frame_variables(snapshot))
        for name, saved in variables:
            redactor.redact_value(saved, name)
        unbound_secrets = set(_iter_unbound_secrets(snapshot, redactor))
        for secret in unbound_secrets:
            redactor.masker.register_secret(secret)
        inputs = [(snapshot.operator.id, snapshot.record), (snapshot.chain[0].id, snapshot.window)]
        for operator_id, saved_input in inputs:
            if saved_input is None or not (unbound_secrets or _has_secret(saved_input, redactor)):
                continue
            secrets = _find_secrets(redactor, variables) | unbound_secrets
            frame_secrets |= secrets & redactor.masker.known_secrets
            if unnamed_secrets := secrets - _find_secrets(redactor, [("", saved_input)]):
                for record in _list_records(snapshot, saved_input):
                    for path in find_secret_paths(record, unnamed_secrets):
                        paths_by_operator[operator_id].add(path)
    for operator_id, paths in paths_by_operator.items():
        for record in _iter_operator_inputs(groups, operator_id, max_records):
            for path in paths:
                register_secrets_at_path(redactor.masker, record, path, frame_secrets)


def _has_secret(saved: SavedValue, redactor: Redactor) -> bool:
    return bool(redactor.masker.known_secrets) and redactor.redact_value(saved).is_redacted


def _iter_unbound_secrets(snapshot: Snapshot, redactor: Redactor) -> Iterator[str]:
    for frame in snapshot.stack:
        source = snapshot.sources.get(frame.location.file, "")
        yield from find_unbound_secrets(source, frame.first_line, frame.locals, redactor.masker)


def _iter_frame_variables(snapshot: Snapshot) -> Iterator[tuple[str, SavedValue]]:
    for stack in (snapshot.stack, *(error.stack for error in snapshot.errors)):
        for frame in stack:
            for name, saved in frame.locals.items():
                yield get_redaction_name(name, frame, snapshot.sources), saved
    yield from (("", error.value) for error in snapshot.errors)


def _find_secrets(redactor: Redactor, variables: Iterable[tuple[str, SavedValue]]) -> set[str]:
    """Return the secrets that the rules of `redactor` find in `variables` alone."""
    scanner = Redactor(RedactionConfig(rules=redactor.config.rules))
    for name, saved in variables:
        scanner.redact_value(saved, name)
    return scanner.masker.known_secrets


def _list_records(snapshot: Snapshot, saved: SavedValue) -> list[object]:
    """Return the records in `saved`, which is the record or the window of `snapshot`."""
    restored = restore_value(saved)
    return restored if saved is snapshot.window and isinstance(restored, list) else [restored]


def _iter_operator_inputs(
    groups: Sequence[Group], operator_id: int, max_records: int
) -> Iterator[object]:
    for group in groups:
        if group.operator_id == operator_id:
            for failed_record in islice(group.iter_failed_records(), max_records):
                yield deserialize_record(failed_record.serialized_record)
        for snapshot in group.snapshots:
            if snapshot.record and snapshot.operator.id == operator_id:
                yield restore_value(snapshot.record)
            if snapshot.chain[0].id == operator_id:
                yield from _list_records(snapshot, snapshot.window)


def get_redaction_name(name: str, frame: SavedFrame, sources: Mapping[str, str]) -> str:
    """Return `name`, a local of `frame`, or `""` if it is a loop's `token`, which is a word."""
    if name != "token":
        return name
    file, line, _ = frame.location
    preceding_lines = sources.get(file, "").split("\n", line)[frame.first_line - 1 : line]
    return "" if any(map(_TOKEN_LOOP_PATTERN.search, preceding_lines)) else name
