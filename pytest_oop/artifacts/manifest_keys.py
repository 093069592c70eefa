"""The JSON keys of `manifest.json`. A field may be renamed, but its key and default may not."""

from oop_engine.capture.failure_details import GroupDetails, RowSchema, SqlPosition
from oop_engine.capture.snapshot import SavedException, SavedOperator, Snapshot, SnapshotDelta
from oop_engine.capture.stack_frames import SavedFrame, VariableChange
from oop_engine.driver.explanation import ExplainedStep, Explanation, Finding
from oop_engine.driver.manifest import Manifest, SavedFailedRecord, SavedGroup
from oop_engine.introspection import Location
from oop_engine.lineage import KeyColumn, Origin, StepMetrics
from oop_engine.values.saved_value import SavedValue
from pytest_oop.artifacts.json_codec import JsonCodec

MANIFEST_CODEC = JsonCodec(
    {
        Manifest: {
            "groups": "groups",
            "steps": "steps",
            "at_least": "is_lower_bound",
            "max_fraction": "max_fraction",
            "max_count": "max_count",
            "verdict": "violation_reason",
            "sources": "sources",
            "root": "root_directory",
            "import_path": "import_path",
            "python": "python_version",
            "test": "test",
            "source_excerpts": "source_excerpts",
            "explanation": "explanation",
        },
        Explanation: {"title": "title", "findings": "findings", "steps": "steps"},
        Finding: {"text": "text", "location": "location"},
        ExplainedStep: {
            "name": "name",
            "location": "location",
            "row_count": "row_count",
            "summary": "summary",
        },
        SavedGroup: {
            "operator_id": "operator_id",
            "outcome": "outcome",
            "count": "count",
            "may_differ": "may_be_mutated",
            "members": "failed_records",
            "first": "first_snapshot",
            "deltas": "deltas",
            "snapshot_origins": "snapshot_origins",
            "details": "details",
        },
        GroupDetails: {
            "schema": "schema",
            "sql_position": "sql_position",
            "return_type": "return_type",
            "batch_id": "batch_id",
            "hints": "hints",
        },
        RowSchema: {
            "json": "schema_json",
            "columns": "column_names",
            "read_columns": "read_columns",
        },
        SqlPosition: {"line": "line", "column": "column", "fragment": "fragment", "query": "query"},
        SavedFailedRecord: {
            "order": "sort_key",
            "origin": "origin",
            "record": "record",
            "message": "message",
            "row": "row",
            "return_value": "return_value",
            "column_texts": "column_texts",
            "read_fields": "read_fields",
        },
        StepMetrics: {
            "id": "id",
            "name": "name",
            "parents": "parent_ids",
            "received": "input_count",
            "lost": "ignored_count",
            "worst": "worst_loss_ratio",
            "kind": "kind",
            "receives_keys": "receives_keys",
        },
        Origin: {
            "file": "file",
            "line": "line",
            "index": "index",
            "partition": "partition",
            "position": "position",
            "row": "row",
            "key": "key",
            "sides": "sides",
        },
        KeyColumn: {"name": "name", "text": "text"},
        Snapshot: {
            "errors": "errors",
            "record": "record",
            "window": "window",
            "focus": "focus_index",
            "stack": "stack",
            "chain": "chain",
            "failing": "failing_index",
            "partition": "partition",
            "sources": "sources",
        },
        SnapshotDelta: {
            "errors": "errors",
            "record": "record",
            "window": "window",
            "focus": "focus_index",
            "changes": "changes",
            "chain": "chain",
            "failing": "failing_index",
            "partition": "partition",
        },
        SavedException: {
            "type": "type_name",
            "builtin": "builtin_base_name",
            "message": "message",
            "notes": "notes",
            "value": "value",
            "stack": "stack",
            "explicit": "is_explicit_cause",
            "error_class": "error_class",
        },
        SavedOperator: {
            "kind": "kind",
            "name": "name",
            "id": "id",
            "site": "call_site",
            "own": "is_builtin",
            "fn": "function",
            "extra": "parameter",
        },
        SavedFrame: {
            "location": "location",
            "source_line": "source_line",
            "module": "module",
            "first_line": "first_line",
            "parameters": "parameters",
            "library": "is_library",
            "locals": "locals",
            "globals": "globals",
        },
        VariableChange: {
            "depth": "frame_index",
            "is_global": "is_global",
            "name": "name",
            "value": "value",
        },
        Location: {"file": "file", "line": "line", "function": "function"},
        SavedValue: {
            "type": "type_name",
            "data": "data",
            "text": "text",
            "problem": "placeholder_reason",
            "redacted": "is_redacted",
        },
    }
)
