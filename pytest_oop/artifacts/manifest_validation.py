"""Checks the invariants of a decoded manifest that its types do not express."""

import re
from collections.abc import Iterator
from keyword import iskeyword

from oop_engine.capture.snapshot import Snapshot, SnapshotDelta
from oop_engine.capture.stack_frames import SavedFrame
from oop_engine.capture.task_messages import FAILED, IGNORED, SKIPPED
from oop_engine.driver.manifest import Manifest, SavedGroup
from oop_engine.introspection import Location
from oop_engine.lineage import StepMetrics

MAX_SNAPSHOTS = 100
"""The limit on the snapshots of one group."""
_MAX_LINE = 2**31 - 1
"""The compiler stores a line number in 32 bits."""
_INVALID_CHARACTER_PATTERN = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")


def validate_manifest(manifest: Manifest) -> None:
    """Raise `ValueError` with the first invariant that `manifest` breaks."""
    for violation in _iter_violations(manifest):
        raise ValueError(f"invalid manifest: {violation}")


def _iter_violations(manifest: Manifest) -> Iterator[str]:
    if not (manifest.groups or manifest.explanation):
        yield "it has neither a group nor an explanation"
    failing_step_ids = {group.operator_id for group in manifest.groups}
    step_ids: set[int] = set()
    for step in manifest.steps:
        has_valid_counts = _has_valid_counts(step) and (
            step.id in failing_step_ids or not step.ignored_count
        )
        if step.id in step_ids or not (has_valid_counts and step_ids.issuperset(step.parent_ids)):
            yield f"step {step.id} has a duplicate id, an unknown parent or an invalid count"
        step_ids.add(step.id)
    if not (0 <= (manifest.max_fraction or 0) <= 1 and (manifest.max_count or 0) >= 0):
        limits = f"max_fraction={manifest.max_fraction} or max_count={manifest.max_count}"
        yield f"{limits} is out of range"
    if not (step_ids >= failing_step_ids and all(map(_is_valid_group, manifest.groups))):
        yield "a group is incomplete or refers to an unknown step"
    for group in manifest.groups:
        for snapshot in group.expand_snapshots():
            errors = snapshot.errors
            frames = [*snapshot.stack, *(frame for error in errors for frame in error.stack)]
            call_sites = [operator.call_site for operator in snapshot.chain]
            if not (all(map(_is_valid_frame, frames)) and all(map(_is_valid_location, call_sites))):
                yield "a frame has an invalid file, line or parameter"
            if not all(_is_valid_name(error.type_name) for error in errors):
                yield "an error has an invalid type name"
    if not all(map(_is_valid_name, [*manifest.sources, *manifest.import_path])):
        yield "a path is invalid"


def _is_valid_name(name: str) -> bool:
    """Return whether `name` can be a path. A surrogate may stand only for an undecodable byte."""
    return not _INVALID_CHARACTER_PATTERN.search(name)


def _is_valid_location(location: Location) -> bool:
    return 0 <= location.line <= _MAX_LINE and _is_valid_name(location.file + location.function)


def _is_valid_frame(frame: SavedFrame) -> bool:
    names = [parameter.lstrip("*") for parameter in frame.parameters]
    return (
        _is_valid_location(frame.location)
        and 0 <= frame.first_line <= _MAX_LINE
        and len(set(names)) == len(names)
        # The iterator of a generator expression is its parameter `.0`.
        and all(name == ".0" or (name.isidentifier() and not iskeyword(name)) for name in names)
    )


def _has_valid_counts(step: StepMetrics) -> bool:
    match step.worst_loss_ratio:
        case (numerator, denominator):
            is_valid_ratio = 0 <= numerator <= denominator != 0
        case ratio:
            is_valid_ratio = not ratio
    return is_valid_ratio and min(step.ignored_count, step.input_count or 0) >= 0


def _is_valid_group(group: SavedGroup) -> bool:
    first_snapshot, schema = group.first_snapshot, group.details.schema
    depths = range(len(first_snapshot.stack))
    snapshots: tuple[Snapshot | SnapshotDelta, ...] = (first_snapshot, *group.deltas)
    column_counts = 0, len(schema.column_names) if schema else 0
    return (
        group.outcome in (FAILED, IGNORED, SKIPPED)
        and group.count >= len(group.failed_records) > 0
        and MAX_SNAPSHOTS >= len(group.snapshot_origins) == len(group.deltas) + 1
        and bool(first_snapshot.errors)
        and not all(frame.is_library for frame in first_snapshot.stack)
        and all(change.frame_index in depths for delta in group.deltas for change in delta.changes)
        and all(len(failure.sort_key) >= 3 for failure in group.failed_records)
        and all(len(failure.column_texts) in column_counts for failure in group.failed_records)
        and all(
            0 <= snapshot.failing_index < len(snapshot.chain or first_snapshot.chain)
            for snapshot in snapshots
        )
    )
