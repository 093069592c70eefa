"""Upgrades format 1 artifacts: their manifest, and the internal names in their pickles."""

from functools import cache

from oop_engine import stored_names
from oop_engine.capture.operators import OperatorKind
from oop_engine.lineage import StepKind

_STORED_NAMES_BY_MODULE = {
    "oop_engine.capture.operators": {
        "Arguments": "Arguments",
        "Nothing": "Missing",
        "Operator": "Operator",
        "always": "match_all",
        "_discarding": "discard_result",
    },
    "oop_engine.capture.authorship": {"Location": "Location"},
    "oop_engine.capture.handling": {
        "handle": "handle",
        "Handled": "HandledFunction",
        "Skip": "Skip",
        "SkippedByHand": "SkippedInDebugger",
        "Blamed": "CombinerError",
    },
    "oop_engine.capture.standins": {
        "Placeholder": "Placeholder",
        "NotSaved": "NotSaved",
        "SavedBroadcast": "SavedBroadcast",
        "SavedAccumulator": "SavedAccumulator",
    },
    "oop_engine.capture.open_files": {"SavedFile": "SavedFile"},
    "oop_engine.capture.values": {
        "_load_code": "load_code",
        "_new_error": "create_error",
        "_fill_error": "set_error_state",
    },
    "oop_engine.executor.udfs": {
        "Fed": "IteratorUdfAdapter",
        "WithoutKey": "KeylessUdfAdapter",
        "Listed": "GeneratorUdfAdapter",
    },
    "oop_engine.executor.vectorized": {"OnRow": "RowToBatchAdapter"},
    "oop_engine.executor.keys": {"best": "select_top_by_key"},
    "oop_engine.probes.sampling": {"Sampler": "Sampler"},
    "oop_engine.runtime.hashing": {"portable_hash": "portable_hash"},
    "oop_engine.runtime.shuffle": {"ResultIterable": "ResultIterable"},
    "oop_engine.runtime.sorted_runs": {"sort_pairs": "sort_pairs"},
    "oop_engine.runtime.blocks": {"Codec": "BlockSerializer"},
    "oop_engine.runtime.task_context": {"JobFacts": "StageProperties"},
    "oop_engine.api.stat_counter": {"StatCounter": "StatCounter"},
    "oop_engine.api.statistics": {"BoundedFloat": "BoundedFloat"},
    "oop_engine.api.mapreduce": {"_Reduce": "ReduceFunction"},
    "oop_engine.api.sorting": {"_itself": "identity"},
    "oop_engine.api.routines": {
        "whole": "apply_to_partition",
        "with_nothing": "pair_with_none",
        "keep_first": "keep_first",
        "in_all": "is_in_all_groups",
        "only_on_left": "select_left_only",
        "has_key": "has_key",
        "from_zero": "merge_into_zero",
        "numbered": "zip_with_index",
        "gathered_by": "key_by_tree_partition",
        "dealt": "assign_round_robin_partitions",
        "best": "select_top",
        "best_of_both": "merge_top",
        "add_counts": "add_counts",
        "as_line": "encode_line",
        "sliced": "sample_range",
        "sampled": "sample_records",
        "sort_candidates": "sample_sort_keys",
        "inner_key": "get_inner_key",
        "is_comparable": "is_comparable",
        "doubled": "create_range",
        "widest": "merge_ranges",
        "bucket_of": "find_bucket",
        "piped": "pipe_records",
    },
    "pytest_oop": {"TaskContext": "TaskContext", "SparkConf": "SparkConf"},
}

_STATE_KEYS = {
    "HandledFunction": ("__wrapped__", "__name__", "errors", "handler", "drain"),
    "SavedBroadcast": ("value",),
    "SavedAccumulator": ("added",),
    "IteratorUdfAdapter": ("fn", "keys"),
    "KeylessUdfAdapter": ("fn",),
    "GeneratorUdfAdapter": ("fn",),
    "RowToBatchAdapter": ("fn", "templates"),
    "Sampler": ("_accumulator", "_by_key"),
    "TaskContext": ("facts", "codec", "_partition", "_attempt", "_serial", "accumulators"),
    "SparkConf": ("_settings",),
    "ReduceFunction": ("label", "_job"),
}
"""The keys of each instance's pickled `__dict__`, in the order of `stored_names.ATTRIBUTES`."""

_STEP_KINDS_BY_METHOD = {
    "map": OperatorKind.MAP,
    "mapValues": OperatorKind.MAP_VALUES,
    "keyBy": OperatorKind.KEY_BY,
    "shuffle": StepKind.SHUFFLE,
}
"""The kinds on which the output of reports and of the debugger depends."""


def migrate_manifest(fields: dict[str, object]) -> dict[str, object]:
    """Return the JSON `fields` of a manifest in format 2, whose new keys all have defaults."""
    if fields["format"] == 1:
        fields = {key: _migrate_type_names(value) for key, value in fields.items()} | {"format": 2}
        if isinstance(steps := fields.get("steps"), list):
            fields["steps"] = list(map(_add_step_kind, steps))
    return fields


def _add_step_kind(step: object) -> object:
    """Return the JSON `step` with its kind, which format 1 implied by the step's name."""
    if not isinstance(step, dict):
        return step
    kind = _STEP_KINDS_BY_METHOD.get(str(step.get("name")).partition("(")[0])
    return step | {"kind": kind} if kind else step


def _migrate_type_names(node: object, key: str = "") -> object:
    """Return the JSON `node` with the stored name of each internal type."""
    if isinstance(node, dict):
        return {key: _migrate_type_names(value, key) for key, value in node.items()}
    if isinstance(node, list):
        return [_migrate_type_names(item) for item in node]
    if key == "type" and isinstance(node, str):
        module, _, name = node.rpartition(".")
        if stored_name := _STORED_NAMES_BY_MODULE.get(module, {}).get(name):
            return f"pytest_oop.{stored_name}"
    return node


def migrate_global(module: str, qualname: str) -> object:
    """Return the current object for the global `module.qualname`, or `None` if unchanged."""
    outermost, *members = qualname.split(".")
    name = _STORED_NAMES_BY_MODULE.get(module, {}).get(outermost)
    if name is None:
        return None
    if name in _STATE_KEYS and not members:
        return _create_migrating_class(name)
    definition = stored_names.get_stored_object(name)
    return getattr(definition, *members) if members else definition


@cache
def _create_migrating_class(name: str) -> type:
    """Return a subclass of the stored class `name` that converts the old pickled state."""
    cls = stored_names.get_stored_object(name)

    def set_state(instance: object, state: dict[str, object]) -> None:
        instance.__class__ = cls
        stored_names.set_stored_attributes(instance, [state[key] for key in _STATE_KEYS[name]])

    return type(cls.__name__, (cls,), {"__setstate__": set_state, "__module__": cls.__module__})
