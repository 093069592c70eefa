"""Renders the JSON report, whose format `report.schema.json` specifies."""

import json
import re
from collections.abc import Sequence

from oop_engine.capture.failure_details import GroupDetails
from oop_engine.capture.stack_frames import SavedFrame
from oop_engine.driver.explanation import Explanation
from oop_engine.driver.failure_message import format_headline
from oop_engine.driver.manifest import SavedFailedRecord, SavedGroup
from oop_engine.introspection import Location
from oop_engine.lineage import Origin, shorten_path
from pytest_oop.reports.entry import ReportEntry
from pytest_oop.reports.lineage_graph import infer_output_counts

SCHEMA_VERSION = 1

_SURROGATE = re.compile("[\ud800-\udfff]")


def render_report(entries: Sequence[ReportEntry]) -> str:
    report = {
        "version": SCHEMA_VERSION,
        "failed_records": sum(entry.manifest.total for entry in entries if entry.failed),
        "ignored_records": sum(entry.manifest.total for entry in entries if not entry.failed),
        "entries": [_encode_entry(entry) for entry in entries],
    }
    # Strict parsers reject even an escaped lone surrogate, so write its escape as literal text.
    text = _SURROGATE.sub(
        lambda match: rf"\\u{ord(match[0]):x}", json.dumps(report, ensure_ascii=False)
    )
    # Escape non-ASCII characters and CI commands, so that the file is safe to print to a CI log.
    text = re.sub(r"[^ -~]+", lambda match: json.dumps(match[0])[1:-1], text)
    return re.sub(r"##(?=\[|vso\[)", r"#\\u0023", text) + "\n"


def _encode_entry(entry: ReportEntry) -> dict[str, object]:
    manifest = entry.manifest
    # Step ids differ between runs, but indexes do not.
    index_by_id = {step.id: index for index, step in enumerate(manifest.steps)}
    output_counts = infer_output_counts(manifest.steps)
    return {
        "test": manifest.test,
        "failed": entry.failed,
        "headline": format_headline(manifest),
        "count": manifest.total,
        "at_least": manifest.is_lower_bound,
        "fraction": float(manifest.fraction),
        "max_fraction": manifest.max_fraction,
        "max_count": manifest.max_count,
        "artifact": entry.artifact,
        "command": entry.command,
        "steps": [
            {
                "name": step.name,
                "parents": [index_by_id[parent] for parent in step.parent_ids],
                "received": step.input_count,
                "emitted": output_counts.get(step.id),
                "lost": step.ignored_count,
            }
            for step in manifest.steps
        ],
        "groups": [
            _encode_group(group, index_by_id[group.operator_id], manifest.root_directory)
            for group in manifest.groups
        ],
        "explanation": manifest.explanation
        and _encode_explanation(manifest.explanation, manifest.root_directory),
    }


def _encode_explanation(explanation: Explanation, root: str) -> dict[str, object]:
    def encode_line(location: Location | None) -> dict[str, object]:
        return (
            {"file": shorten_path(location.file, root), "line": location.line} if location else {}
        )

    return {
        "title": explanation.title,
        "findings": [
            {"text": text, **encode_line(location)} for text, location in explanation.findings
        ],
        "steps": [
            {"name": name, **encode_line(location), "row_count": row_count, "summary": summary}
            for name, location, row_count, summary in explanation.steps
        ],
    }


def _encode_group(group: SavedGroup, step_index: int, root: str) -> dict[str, object]:
    return {
        "step": step_index,
        "operator": group.first_snapshot.operator.name,
        "outcome": group.outcome,
        "count": group.count,
        "may_differ": group.may_be_mutated,
        "errors": [
            {"type": error.type_name, "message": error.message, "notes": error.notes}
            for error in group.first_snapshot.errors
        ],
        "error_class": group.error.error_class or None,
        **_encode_details(group.details, root),
        "location": _encode_location(group.user_frame, root),
        "stack": [
            {
                **_encode_location(frame, root),
                "library": frame.is_library,
                "locals": {name: value.text for name, value in frame.locals.items()},
            }
            for frame in group.first_snapshot.stack
        ],
        "records": [_encode_record(failed_record, root) for failed_record in group.failed_records],
    }


def _encode_details(details: GroupDetails, root: str) -> dict[str, object]:
    schema, position, step = details.schema, details.sql_position, details.applied_step
    return {
        "schema": schema
        and {
            "json": schema.schema_json,
            "columns": schema.column_names,
            "read_columns": schema.read_columns,
        },
        "sql_position": position
        and {
            "line": position.line,
            "column": position.column,
            "fragment": position.fragment,
            "query": position.query,
        },
        "applied_step": step
        and {
            "name": step.name,
            "file": shorten_path(step.location.file, root),
            "line": step.location.line,
            "source": step.source_line,
        },
        "return_type": details.return_type or None,
        "batch_id": details.batch_id,
        "hints": details.hints,
    }


def _encode_record(failed_record: SavedFailedRecord, root: str) -> dict[str, object]:
    fields: dict[str, object] = {
        "origin": _encode_origin(failed_record.origin.shorten_paths(root)),
        "type": failed_record.record.type_name,
        "text": failed_record.record.text,
        "redacted": failed_record.record.is_redacted,
        "message": failed_record.message,
    }
    if failed_record.column_texts:
        fields["row"] = failed_record.column_texts
    if failed_record.return_value:
        fields["return_value"] = failed_record.return_value.text
    return fields


def _encode_location(frame: SavedFrame, root: str) -> dict[str, object]:
    file, line, function = frame.location
    return {
        "file": shorten_path(file, root),
        "line": line,
        "function": function,
        "source": frame.source_line,
    }


def _encode_origin(origin: Origin) -> dict[str, object]:
    fields = origin._asdict() | {
        "key": dict(origin.key) or None,
        "sides": list(map(_encode_origin, origin.sides)) or None,
    }
    return {name: value for name, value in fields.items() if value is not None}
