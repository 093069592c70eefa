"""The names by which an artifact refers to this package's classes and functions.

Artifacts import `get_stored_object` and `set_stored_attributes` from this module, so neither may
move. Everything else may: update its location here, and never change or remove a key.
"""

from collections.abc import Sequence
from typing import Any

LOCATIONS = {
    "Arguments": "oop_engine.values.arguments:Arguments",
    "Missing": "oop_engine.values.arguments:MissingValue",
    "Operator": "oop_engine.capture.operators:Operator",
    "match_all": "oop_engine.capture.operators:match_any_record",
    "discard_result": "oop_engine.capture.operators:_call_foreach_partition",
    "Location": "oop_engine.introspection:Location",
    "handle": "oop_engine.capture.error_handler:handle",
    "HandledFunction": "oop_engine.capture.error_handler:HandledFunction",
    "Skip": "oop_engine.capture.error_handler:SkipSentinel",
    "SkippedInDebugger": "oop_engine.capture.error_handler:DebuggerSkipError",
    "CombinerError": "oop_engine.capture.error_handler:CombinerError",
    "Placeholder": "oop_engine.values.placeholders:Placeholder",
    "NotSaved": "oop_engine.values.placeholders:PlaceholderAccessError",
    "SavedBroadcast": "oop_engine.values.placeholders:SavedBroadcast",
    "SavedAccumulator": "oop_engine.values.placeholders:SavedAccumulator",
    "SavedFile": "oop_engine.values.saved_file:SavedFile",
    "load_row": "oop_engine.values.rows:load_row",
    "load_code": "oop_engine.values.saved_value:_load_code",
    "create_error": "oop_engine.values.saved_value:_create_error",
    "set_error_state": "oop_engine.values.saved_value:_set_error_state",
    "get_sentinel": "oop_engine.values.sentinels:_get_sentinel",
    "create_lazy_import": "oop_engine.values.lazy_imports:_create_lazy_import",
    "create_type_alias": "oop_engine.values.annotation_reducers:_create_type_alias",
    "set_type_alias_value": "oop_engine.values.annotation_reducers:_set_type_alias_value",
    "create_type_variable": "oop_engine.values.annotation_reducers:_create_type_variable",
    "create_forward_ref": "oop_engine.values.annotation_reducers:_create_forward_ref",
    "IteratorUdfAdapter": "oop_engine.executor.udf_wrappers:IteratorUdfAdapter",
    "KeylessUdfAdapter": "oop_engine.executor.udf_wrappers:KeylessUdfAdapter",
    "GeneratorUdfAdapter": "oop_engine.executor.udf_wrappers:GeneratorUdfAdapter",
    "RowToBatchAdapter": "oop_engine.executor.batch_bisection:RowToBatchAdapter",
    "select_top_by_key": "oop_engine.executor.rdd_runner:select_top_records",
    "Sampler": "oop_engine.probes.reservoir_sampler:AggregationSampler",
    "portable_hash": "oop_engine.runtime.shuffle.partitioner:portable_hash",
    "ResultIterable": "oop_engine.runtime.shuffle.shuffle_reader:ResultIterable",
    "sort_pairs": "oop_engine.runtime.shuffle.external_sorter:sort_pairs",
    "BlockSerializer": "oop_engine.runtime.storage.blocks:BlockSerializer",
    "StageProperties": "oop_engine.runtime.task_context:StageProperties",
    "TaskContext": "pytest_oop:TaskContext",
    "SparkConf": "pytest_oop:SparkConf",
    "StatCounter": "oop_engine.api.stat_counter:StatCounter",
    "BoundedFloat": "oop_engine.api.numeric_functions:BoundedFloat",
    "ReduceFunction": "oop_engine.api.mapreduce:ReduceFunction",
    "identity": "oop_engine.api.ordered_functions:_return_unchanged",
    "apply_to_partition": "oop_engine.api.partition_functions:aggregate_partition",
    "pair_with_none": "oop_engine.api.partition_functions:pair_with_none",
    "keep_first": "oop_engine.api.partition_functions:select_first",
    "is_in_all_groups": "oop_engine.api.partition_functions:is_in_all_groups",
    "select_left_only": "oop_engine.api.partition_functions:select_left_only_pairs",
    "has_key": "oop_engine.api.partition_functions:has_key",
    "merge_into_zero": "oop_engine.api.partition_functions:combine_with_zero",
    "zip_with_index": "oop_engine.api.partition_functions:zip_with_indexes",
    "key_by_tree_partition": "oop_engine.api.partition_functions:key_by_target_partition",
    "assign_round_robin_partitions": (
        "oop_engine.api.partition_functions:assign_round_robin_partitions"
    ),
    "select_top": "oop_engine.api.partition_functions:select_top",
    "merge_top": "oop_engine.api.partition_functions:merge_top",
    "add_counts": "oop_engine.api.partition_functions:add_counts",
    "encode_line": "oop_engine.api.partition_functions:encode_line",
    "sample_range": "oop_engine.api.partition_functions:sample_range",
    "sample_records": "oop_engine.api.partition_functions:sample_records",
    "sample_sort_keys": "oop_engine.api.partition_functions:sample_sort_keys",
    "get_inner_key": "oop_engine.api.partition_functions:get_inner_key",
    "is_comparable": "oop_engine.api.partition_functions:is_comparable",
    "create_range": "oop_engine.api.partition_functions:create_point_range",
    "merge_ranges": "oop_engine.api.partition_functions:merge_ranges",
    "find_bucket": "oop_engine.api.partition_functions:find_bucket",
    "pipe_records": "oop_engine.api.partition_functions:pipe_records",
}

ATTRIBUTES = {
    "HandledFunction": ("__wrapped__", "__name__", "errors", "handler", "should_buffer_outputs"),
    "SavedBroadcast": ("value",),
    "SavedAccumulator": ("added_terms",),
    "IteratorUdfAdapter": ("function", "key_count"),
    "KeylessUdfAdapter": ("function",),
    "GeneratorUdfAdapter": ("function",),
    "RowToBatchAdapter": ("function", "templates"),
    "Sampler": ("_accumulator", "_is_keyed"),
    "TaskContext": (
        "stage_properties",
        "serializer",
        "_partition",
        "_attempt",
        "_task_id",
        "accumulators",
    ),
    "SparkConf": ("_settings",),
    "ReduceFunction": ("operator_name", "_job"),
}
"""For classes with no `__reduce__`: the instance attributes, which are stored by position."""

_STORED_NAMES = {location: name for name, location in LOCATIONS.items()}


def find_stored_name(definition: Any) -> str | None:
    """Return the stored name of a class or function, or `None` if it has none."""
    return _STORED_NAMES.get(f"{definition.__module__}:{definition.__qualname__}")


def get_stored_object(name: str) -> Any:
    from pkgutil import resolve_name

    return resolve_name(LOCATIONS[name])


def set_stored_attributes(instance: Any, values: Sequence[Any]) -> None:
    names = ATTRIBUTES[str(find_stored_name(type(instance)))]
    vars(instance).update(zip(names, values, strict=True))
