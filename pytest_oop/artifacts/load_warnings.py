"""Lists the parts of a snapshot that cannot be restored on this machine."""

import os
from collections.abc import Iterator

from oop_engine.capture.snapshot import Snapshot
from oop_engine.driver.manifest import Manifest
from oop_engine.lineage import shorten_path
from oop_engine.replay.frame_builder import use_saved_sources
from oop_engine.text_format import escape_text, truncate_text
from oop_engine.values.placeholders import Placeholder
from oop_engine.values.saved_value import (
    PYTHON_VERSION,
    SavedValue,
    restore_value,
    source_path_resolver,
)

_MAX_LISTED_NAMES = 6


def list_load_warnings(manifest: Manifest, snapshot: Snapshot) -> list[str]:
    """Unpickle `snapshot`, and return a warning for each part that differs or fails to load."""
    lines: list[str] = []
    if manifest.python_version != PYTHON_VERSION:
        lines.append(
            f"saved by Python {manifest.python_version}: its functions are compiled from source"
        )
    names_by_reason: dict[str, dict[str, None]] = {}
    with use_saved_sources(manifest.sources):
        lines += [
            f"{shorten_path(file, manifest.root_directory)} is missing or different here: "
            "showing the saved source"
            for file, text in manifest.sources.items()
            if text and not os.path.isfile(source_path_resolver.get()(file))
        ]
        for name, value in _iter_saved_values(snapshot):
            if value.data is None:
                continue
            if isinstance(loaded := restore_value(value, lines), Placeholder):
                names_by_reason.setdefault(loaded._description.reason, {})[name] = None
    for reason, names in names_by_reason.items():
        listed_names = ", ".join([*names][:_MAX_LISTED_NAMES])
        omitted_count = len(names) - _MAX_LISTED_NAMES
        suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
        lines.append(f"could not load {listed_names}{suffix}: {truncate_text(reason)}")
    return list(map(escape_text, dict.fromkeys(lines)))


def _iter_saved_values(snapshot: Snapshot) -> Iterator[tuple[str, SavedValue]]:
    for frame in reversed(snapshot.stack):
        if not frame.is_library:
            yield from (*frame.locals.items(), *frame.globals.items())
    if snapshot.record is not None:
        yield "the record", snapshot.record
    yield "the exception", snapshot.errors[0].value
    yield snapshot.operator.name, snapshot.operator.function
