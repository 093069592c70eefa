"""Intercepts PySpark's RDD transformations to build operator chains and lineage.

Every function that PySpark would pipeline, including its own, becomes an operator of one
`RDDChainFunction`. PySpark still plans, shuffles and spills, so the results are unchanged.
"""

import heapq
import inspect
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from oop_engine import scope
from oop_engine.api.call_recorder import RDDCall, store_rdd_call
from oop_engine.capture.error_handler import CombinerError
from oop_engine.capture.grouped_values import link_operator
from oop_engine.capture.operators import (
    Operator,
    OperatorKind,
    allocate_step_id,
    create_builtin_operator,
    create_foreach_partition_operator,
    create_user_operator,
    get_function_name,
)
from oop_engine.driver.action import Action, ResumeRequest
from oop_engine.driver.driver_merge import fail_on_driver
from oop_engine.executor import rdd_runner
from oop_engine.executor.rdd_runner import RDDChainFunction, RereadableDeserializer, wrap_combiner
from oop_engine.introspection import get_signature
from oop_engine.lineage import Step, StepKind
from oop_engine.monkeypatch import PatchStack
from oop_engine.probes.aggregation_methods import AGGREGATION_METHODS
from pytest_oop.spark.internals import Method, rdds
from pytest_oop.spark.internals.rdds import SparkRDD
from pytest_oop.spark.internals.sessions import SparkOwner
from pytest_oop.spark.rdd import rdd_lineage
from pytest_oop.spark.rdd.rdd_collector import RDDCollector
from pytest_oop.spark.rdd.rdd_lineage import NODE_KEY, RDDLineageNode, get_lineage_node, is_rdd
from pytest_oop.spark.session.session_state import ensure_driver_endpoint, get_spark_settings
from pytest_oop.spark.session.submission import submission_state

# By method name: the operator kind, and whether the method always preserves the partitioner.
_OPERATOR_METHODS = {
    "map": (OperatorKind.MAP, False),
    "flatMap": (OperatorKind.FLAT_MAP, False),
    "filter": (OperatorKind.FILTER, True),
    "keyBy": (OperatorKind.KEY_BY, False),
    "mapValues": (OperatorKind.MAP_VALUES, True),
    "flatMapValues": (OperatorKind.FLAT_MAP_VALUES, True),
    "mapPartitions": (OperatorKind.PARTITION, False),
    "mapPartitionsWithIndex": (OperatorKind.INDEXED_PARTITION, False),
}
# The name suffixes of the SparkContext methods that create an RDD or run a job.
_CONTEXT_METHOD_SUFFIXES = (
    *("File", "Files", "Records", "RDD"),
    *("parallelize", "range", "union", "runJob"),
)


class _RDDCallThreadState(threading.local):
    call_name: str | None = None
    """The user's call that PySpark is executing, such as `reduceByKey(add)`."""
    created_rdds: list[SparkRDD] | None = None
    """The pipelined RDDs that PySpark has created during that call."""


_call_state = _RDDCallThreadState()


def instrument_rdds(patches: PatchStack) -> None:
    from pyspark import RDD, SparkContext

    rdds.preserve_call_sites(patches)
    rdds.instrument_pipelined_rdds(patches, _build_chain_function, _wrap_deserializer)
    patches.wrap_methods(
        RDD, ("union", "cartesian", "zip", "coalesce", "partitionBy"), _intercept_jvm_transformation
    )
    patches.wrap_methods(
        RDD, ("persist", "checkpoint", "localCheckpoint", "unpersist"), _intercept_persistence
    )
    patches.wrap_methods(SparkContext, "union", _intercept_jvm_transformation)
    patches.wrap_methods(SparkContext, "parallelize", _intercept_parallelize)
    patches.wrap_methods(SparkContext, "textFile", _intercept_text_file)
    patches.wrap_methods(RDD, _OPERATOR_METHODS, _intercept_operator_method)
    for cls in (RDD, SparkContext):
        public_names = [
            name
            for name, member in vars(cls).items()
            if inspect.isfunction(member) and name[0] != "_"
        ]
        if cls is not RDD:
            public_names = [
                name for name in public_names if name.endswith(_CONTEXT_METHOD_SUFFIXES)
            ]
        patches.wrap_methods(cls, public_names, _intercept_user_call)


def _intercept_user_call(
    original: Method, owner: SparkRDD, *args: object, **kwargs: object
) -> object:
    """Run a public method of `owner`, distinguishing the user's call from PySpark's nested ones.

    A combiner that raises in the driver's final merge is reported as a job failure.
    """
    if _call_state.call_name is not None:
        return original(owner, *args, **kwargs)
    method_name = original.__name__
    _call_state.call_name, _call_state.created_rdds = f"{method_name}()", []
    try:
        result = _METHOD_HANDLERS.get(method_name, _call_original)(original, owner, args, kwargs)
    except CombinerError as caught:
        combiner_error = caught
    else:
        results = result if isinstance(result, list) and method_name == "randomSplit" else [result]
        store_rdd_call(filter(is_rdd, results), RDDCall(method_name, owner, args, kwargs))
        return result
    finally:
        _call_state.call_name = _call_state.created_rdds = None
    if not scope.get_settings().should_capture_spark:
        raise combiner_error.error
    action = Action(get_lineage_node(owner).step, partial(get_spark_settings, owner.context))
    with suppress(ResumeRequest):
        fail_on_driver(action, combiner_error)
    return _intercept_user_call(original, owner, *args, **kwargs)


def _call_original(
    original: Method, owner: SparkRDD, args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    return original(owner, *args, **kwargs)


def _bind_handler_arguments(handler: Method) -> Method:
    """Adapt `handler(method_name, rdd, arguments, original)`, which takes arguments by name."""

    def call_handler(
        original: Method, rdd: SparkRDD, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        arguments = get_signature(original).bind(rdd, *args, **kwargs).arguments
        del arguments["self"]
        return handler(original.__name__, rdd, arguments, original)

    return call_handler


def _append_user_operator(
    rdd: SparkRDD, kind: str, method_name: str, function: Any, preserves_partitioning: bool = False
) -> SparkRDD:
    operator = create_user_operator(kind, method_name, function)
    return rdds.create_pipelined_rdd(rdd, operator, preserves_partitioning)


def _handle_aggregation(
    method_name: str, rdd: Any, arguments: dict[str, Any], original: Any
) -> Any:
    parameter_names = AGGREGATION_METHODS[method_name].function_parameters
    function_names = (get_function_name(arguments[name]) for name in parameter_names)
    _call_state.call_name = f"{method_name}({', '.join(function_names)})"
    wrapped_combiners = {
        name: wrap_combiner(create_user_operator(OperatorKind.FOLD, method_name, arguments[name]))
        for name in parameter_names
    }
    result = original(rdd, **arguments | wrapped_combiners)
    if is_rdd(result):
        get_lineage_node(result).step.kind = OperatorKind.MERGE
    return result


def _handle_grouping(
    original: Method, rdd: SparkRDD, args: Sequence[object], kwargs: Mapping[str, object]
) -> SparkRDD:
    return _mark_as_grouped(original(rdd, *args, **kwargs))


def _mark_as_grouped(rdd: SparkRDD) -> SparkRDD:
    get_lineage_node(rdd).step.kind = StepKind.GROUP
    return rdd


def _handle_foreach(
    method_name: str, rdd: SparkRDD, arguments: dict[str, Any], original: Method
) -> None:
    function = arguments["f"]
    is_per_partition = method_name == "foreachPartition"
    operator = (
        create_foreach_partition_operator(function)
        if is_per_partition
        else create_user_operator(OperatorKind.FOREACH, method_name, function)
    )
    rdds.create_pipelined_rdd(rdd, operator, False).count()


def _handle_key_function(
    method_name: str, rdd: SparkRDD, arguments: dict[str, Any], original: Method
) -> object:
    key_function = arguments.pop("f" if method_name == "groupBy" else "keyfunc")
    keyed_rdd = _append_user_operator(rdd, OperatorKind.KEY_BY, method_name, key_function)
    if method_name == "groupBy":
        return _mark_as_grouped(keyed_rdd.groupByKey(**arguments))
    return keyed_rdd.sortByKey(**arguments).values()


def _handle_sort_by_key(
    method_name: str, rdd: SparkRDD, arguments: dict[str, Any], original: Method
) -> object:
    """Evaluate `keyfunc` in a separate operator first, where a failing record can be ignored."""
    if "keyfunc" in arguments:
        rdd = _append_user_operator(
            rdd, OperatorKind.KEY_BY_KEY, method_name, arguments["keyfunc"], True
        ).map(rdd_runner.get_pair_value, True)
    return original(rdd, **arguments)


def _handle_top_selection(
    method_name: str, rdd: SparkRDD, arguments: dict[str, Any], original: Method
) -> object:
    """Select each partition's top records with `key` as an operator; PySpark merges the results."""
    if arguments.get("key") is not None:
        select_top = heapq.nlargest if method_name in ("top", "max") else heapq.nsmallest
        keyed_rdd = _append_user_operator(rdd, OperatorKind.KEY_BY, method_name, arguments["key"])
        rdd = keyed_rdd.mapPartitions(
            partial(rdd_runner.select_top_records, select_top, arguments.get("num", 1))
        )
    return original(rdd, **arguments)


def _handle_distinct(
    method_name: str, rdd: SparkRDD, arguments: dict[str, object], original: Method
) -> object:
    """Make the pairs in an operator that checks each record, so that a failure shows no pair."""
    operator = create_builtin_operator(OperatorKind.AS_KEY, method_name, {}.get)
    pairs = rdds.create_pipelined_rdd(rdd, operator, False)
    unique_pairs = pairs.reduceByKey(lambda first, _: first, **arguments)
    get_lineage_node(unique_pairs).step.kind = OperatorKind.MERGE
    return unique_pairs.keys()


def _handle_user_operator(
    original: Method, rdd: SparkRDD, args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    _call_state.call_name = ""
    return original(rdd, *args, **kwargs)


_METHOD_HANDLERS = {
    **dict.fromkeys(_OPERATOR_METHODS, _handle_user_operator),
    **dict.fromkeys(AGGREGATION_METHODS, _bind_handler_arguments(_handle_aggregation)),
    **dict.fromkeys(("groupByKey", "cogroup", "groupWith"), _handle_grouping),
    **dict.fromkeys(("foreach", "foreachPartition"), _bind_handler_arguments(_handle_foreach)),
    "distinct": _bind_handler_arguments(_handle_distinct),
    **dict.fromkeys(("groupBy", "sortBy"), _bind_handler_arguments(_handle_key_function)),
    **dict.fromkeys(
        ("sortByKey", "repartitionAndSortWithinPartitions"),
        _bind_handler_arguments(_handle_sort_by_key),
    ),
    **dict.fromkeys(
        ("top", "takeOrdered", "max", "min"), _bind_handler_arguments(_handle_top_selection)
    ),
}


def _intercept_operator_method(
    original: Method, rdd: SparkRDD, f: Any, preservesPartitioning: bool = False
) -> object:
    method_name = original.__name__
    kind, preserves_partitioning = _OPERATOR_METHODS[method_name]
    preserves_partitioning = preserves_partitioning or preservesPartitioning
    if _call_state.call_name or str(getattr(f, "__module__", "")).startswith("pyspark."):
        return rdds.create_pipelined_rdd(
            rdd, _create_pyspark_operator(kind, f), preserves_partitioning
        )
    return _append_user_operator(rdd, kind, method_name, f, preserves_partitioning)


def _create_pyspark_operator(kind: str, function: Any) -> Operator:
    """Create the operator for a `function` that PySpark itself adds to the pipeline."""
    operator = create_builtin_operator(kind, "PySpark", function)
    # The parameter marks the start of a shuffle, where a replay stops.
    parameter = OperatorKind.PARTITION_BY_KEY if rdds.is_shuffle_key_function(function) else None
    return operator._replace(name=_call_state.call_name or operator.name, parameter=parameter)


def _build_chain_function(
    rdd: SparkRDD, parent: SparkRDD, function: Any, is_fused: bool
) -> RDDChainFunction:
    """Return the function of the new pipelined `rdd`, and create its lineage node.

    If `is_fused`, `function` is appended to the chain of `parent`; otherwise it starts a chain.
    """
    parent_node = get_lineage_node(parent)
    create_operator = partial(_create_pyspark_operator, OperatorKind.INDEXED_PARTITION)
    operator = function if isinstance(function, Operator) else create_operator(function)
    address = ensure_driver_endpoint(rdd.context).address
    chain_function = RDDChainFunction(address, parent_node.step.id, ())
    input_nodes: Sequence[RDDLineageNode] = (parent_node,)
    input_rdd = parent
    parent_function = rdds.get_pipelined_function(parent)
    if is_fused and isinstance(parent_function, RDDChainFunction):
        chain_function, input_nodes = parent_function, parent_node.inputs
        input_rdd = parent_node.input_rdd or parent
    elif is_fused:  # `parent` predates capture, so its fused functions form one operator.
        parent_operator = create_operator(parent_function)._replace(id=parent_node.step.id)
        chain_function = chain_function._replace(operators=(parent_operator,))
    operator, step = link_operator(operator, parent_node.step)
    node = NODE_KEY.set(rdd, RDDLineageNode(step, input_nodes))
    chain_function = chain_function._replace(operators=(*chain_function.operators, operator))
    node.get_partition_count, node.input_rdd = rdds.create_partition_counter(rdd), input_rdd
    node.operator_ids = [element.id for element in chain_function.operators]
    if _call_state.created_rdds is not None:
        _call_state.created_rdds.append(rdd)
    if submission_state.submission is not None:
        submission_state.submission.get_collector(RDDCollector).extend_lineage(node)
    if not _call_state.call_name and operator.is_builtin:
        rdd_lineage.get_exported_nodes(rdd.context).update(
            {ancestor.step.id: node for ancestor, _ in node.iter_upstream_nodes()}
        )
    return chain_function


def _wrap_deserializer(function: Any, deserializer: Any) -> object:
    """Make `deserializer` re-readable if it reads framed batches for an operator chain."""
    from pyspark import serializers

    batched_types = serializers.BatchedSerializer, serializers.AutoBatchedSerializer
    is_batched = type(deserializer) in batched_types
    is_framed = is_batched and isinstance(deserializer.serializer, serializers.FramedSerializer)
    if is_framed and isinstance(function, RDDChainFunction):
        return RereadableDeserializer(deserializer)
    return deserializer


def _intercept_jvm_transformation(
    original: Method, owner: SparkRDD, *args: object, **kwargs: object
) -> object:
    """Record the lineage of a transformation that the JVM executes, such as `union`."""
    created_rdds = _call_state.created_rdds if _call_state.created_rdds is not None else []
    start_index = len(created_rdds)
    rdd = original(owner, *args, **kwargs)
    if rdd is not owner:
        method_name, arguments = original.__name__, [owner, *args, *kwargs.values()]
        # PySpark may first pipeline a function of its own onto each parent.
        children_by_parent = {
            id(rdds.get_pipelined_parent(child)): child for child in created_rdds[start_index:]
        }
        parents = [
            children_by_parent.get(id(parent), parent) for parent in _iter_nested_rdds(arguments)
        ]
        is_shuffle = method_name == "partitionBy" or (
            method_name == "coalesce" and bool(kwargs.get("shuffle", any(args[1:])))
        )
        rdd_lineage.attach_lineage_node(rdd, method_name, parents, is_shuffle)
    return rdd


def _iter_nested_rdds(values: Iterable[object]) -> Iterator[SparkRDD]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _iter_nested_rdds(value)
        elif is_rdd(value):
            yield value


def _intercept_persistence(
    original: Method, rdd: SparkRDD, *args: object, **kwargs: object
) -> object:
    result = original(rdd, *args, **kwargs)
    node = get_lineage_node(rdd)
    if original.__name__ != "unpersist":
        node.is_stored = True
    elif rdds.get_pipelined_function(rdd) is not None and not rdd.isCheckpointed():
        node.is_stored = False
    return result


def _intercept_parallelize(
    original: Method, sc: SparkOwner, c: Any, numSlices: int | None = None
) -> object:
    from oop_engine.runtime.formats.record_origins import (
        compute_collection_bounds,
        compute_range_bounds,
        create_collection_step,
    )

    records = c if hasattr(c, "__len__") else list(c)
    slice_count = sc.defaultParallelism if numSlices is None else int(numSlices)
    rdd = original(sc, records, slice_count)
    chain_function = rdds.get_pipelined_function(rdd)
    if chain_function is None:
        bounds = compute_collection_bounds(len(records), slice_count, rdds.get_max_batch_size(sc))
    else:
        bounds = compute_range_bounds(len(records), slice_count)
    step = create_collection_step(bounds)
    if isinstance(chain_function, RDDChainFunction):
        generate_range = chain_function.operators[0].function
        source_function = RDDChainFunction(chain_function.address, step.id, (), generate_range)
        rdds.set_pipelined_function(rdd, source_function)
    NODE_KEY.set(rdd, RDDLineageNode(step))
    return rdd


def _intercept_text_file(
    original: Method, sc: SparkOwner, name: str, *args: object, **kwargs: object
) -> object:
    from oop_engine.runtime.formats.record_origins import format_file_step_name

    rdd = original(sc, name, *args, **kwargs)
    step_name = format_file_step_name("textFile", name)
    step = Step(allocate_step_id(), step_name, (), rdd_lineage.create_line_number_resolver(rdd))
    NODE_KEY.set(rdd, RDDLineageNode(step))
    return rdd
