"""Defines operators: the pipeline steps that call a function, on any backend."""

import itertools
import os
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from oop_engine.capture.error_handler import HandledFunction
from oop_engine.introspection import Location, UserFunction, get_call_site
from oop_engine.values.arguments import Arguments


class OperatorKind:
    """How an operator's function is called. Plain strings, since every task pickles them."""

    MAP = "map"
    FILTER = "filter"
    FLAT_MAP = "flatMap"
    MAP_VALUES = "mapValues"
    FLAT_MAP_VALUES = "flatMapValues"
    KEY_BY = "keyBy"
    """`record -> (fn(record), record)`"""
    KEY_BY_KEY = "keyByKey"
    """`pair -> (fn(pair[0]), pair)`"""
    AS_KEY = "asKey"
    """`record -> (record, None)`, after `fn(record)` has checked that it is hashable."""
    FOREACH = "foreach"
    CALL = "call"
    """`arguments -> fn(*arguments)`, as a UDF is called."""
    WATCHPOINT = "tap"
    """Emits every record, and counts and saves those for which `fn` is true."""
    BREAKPOINT = "halt"
    """Like `WATCHPOINT`, with a snapshot of the matching records."""
    GROUP_CALL = "group"
    """Like `CALL`, but on many rows at once, so that a failure has no single record."""
    EXPRESSION = "expression"
    """Spark evaluates it on each row, and no Python function is called."""
    QUERY = "query"
    """Like `EXPRESSION`, for a failure whose row was not identified."""

    PARTITION = "partition"
    """`fn(records)`"""
    INDEXED_PARTITION = "indexedPartition"
    """`fn(partition, records)`"""

    COUNT = "count"
    FOLD = "fold"
    """Folds a partition from `parameter`, or from its first record if that is `MISSING`."""
    COMBINE = "combine"
    """Folds each key's values; `parameter` creates an accumulator. May emit a key repeatedly."""
    MERGE = "merge"
    """Folds each key's accumulators into one."""
    PARTITION_BY_KEY = "route"
    """Assigns pairs to `parameter` buckets by `fn(key)`; emits `(bucket, [k, v, k, v, ...])`."""

    FLAT_MAP_KINDS = frozenset({FLAT_MAP, FLAT_MAP_VALUES})
    WATCHPOINT_KINDS = frozenset({WATCHPOINT, BREAKPOINT})
    PER_RECORD_KINDS = (
        FLAT_MAP_KINDS
        | {MAP, FILTER, MAP_VALUES, KEY_BY, KEY_BY_KEY, AS_KEY, FOREACH, CALL, EXPRESSION}
        | WATCHPOINT_KINDS
    )
    SPARK_KINDS = frozenset({EXPRESSION, QUERY})
    PER_PARTITION_KINDS = frozenset({PARTITION, INDEXED_PARTITION})


# The random start prevents id collisions when one report has the artifacts of two drivers.
allocate_step_id: Callable[[], int] = itertools.count(int.from_bytes(os.urandom(3)) << 24).__next__


class CombinerFunction:
    """Base class of a per-record function whose record aggregates many, and cannot be ignored."""

    operator_name: str


class Operator(NamedTuple):
    """A pipeline step that calls `function` in the way that `kind` specifies."""

    kind: str
    name: str
    function: UserFunction
    id: int
    call_site: Location
    """Where the user added it to the pipeline."""
    parameter: Any = None
    is_builtin: bool = False
    """Whether the engine supplies the function, as in `keys()`, rather than the user."""
    unwrap_record: Callable[[Any], object] | None = None
    """If the input is pairs that the engine made, converts one to the record to report."""
    receives_groups: bool = False
    """Whether each of its records derives from one record of `groupByKey` or `cogroup`."""

    @property
    def is_ignorable(self) -> bool:
        return self.kind in OperatorKind.PER_RECORD_KINDS and not self.is_builtin

    @property
    def is_foreach(self) -> bool:
        """Whether the function is an RDD's sink, which is called only for its side effects."""
        wrapper = self.function.func if isinstance(self.function, partial) else None
        return self.kind == OperatorKind.FOREACH or wrapper is _call_foreach_partition

    def call_function(self, record: Any) -> object:
        """Call the function on one saved `record`, with the arguments that the job passed."""
        if self.kind in (OperatorKind.MAP_VALUES, OperatorKind.FLAT_MAP_VALUES):
            result = self.function(record[1])
        elif self.kind == OperatorKind.KEY_BY_KEY:
            result = self.function(record[0])
        elif self.kind in OperatorKind.PER_RECORD_KINDS - {OperatorKind.CALL}:
            result = self.function(record)
        elif self.kind == OperatorKind.PARTITION_BY_KEY or not isinstance(record, Arguments):
            # The failure was in unpacking the pair, or in hashing or partitioning its key.
            key, _ = record
            result = self.function(key) if self.kind == OperatorKind.PARTITION_BY_KEY else hash(key)
        elif self.kind in (OperatorKind.COMBINE, OperatorKind.MERGE):
            result = self.parameter(record[1]) if len(record) == 2 else self.function(*record[1:])
        else:
            result = record.apply_function(self.function)
        return list(result) if self.kind in OperatorKind.FLAT_MAP_KINDS else result


def create_user_operator(
    kind: str, method_name: str, function: UserFunction, parameter: object = None
) -> Operator:
    """Return the operator for a call such as `rdd.map(function)`."""
    if not callable(function):
        raise TypeError(f"{method_name} needs a function, not {type(function).__name__}")
    if isinstance(function, HandledFunction) and kind in OperatorKind.FLAT_MAP_KINDS:
        function = function.with_buffered_outputs()
    if isinstance(function, CombinerFunction):
        name, is_builtin = function.operator_name, True
    else:
        name, is_builtin = f"{method_name}({get_function_name(function)})", False
    step_id = allocate_step_id()
    return Operator(kind, name, function, step_id, get_call_site(), parameter, is_builtin)


def create_builtin_operator(
    kind: str, method_name: str, function: Any = None, parameter: Any = None
) -> Operator:
    """Return an operator that the engine adds to implement the RDD method `method_name`."""
    name, step_id = f"{method_name}()", allocate_step_id()
    return Operator(kind, name, function, step_id, get_call_site(), parameter, is_builtin=True)


def create_foreach_partition_operator(function: UserFunction) -> Operator:
    operator = create_user_operator(OperatorKind.PARTITION, "foreachPartition", function)
    return operator._replace(function=partial(_call_foreach_partition, function))


def _call_foreach_partition(function: UserFunction, records: Iterable[object]) -> Iterable[object]:
    result = function(records)
    return result if isinstance(result, Iterable) else ()


def label_keyed_record(pair: tuple[object, object]) -> Arguments:
    return Arguments(pair, ("key", "record"))


def label_keyed_operands(operands: Arguments) -> Arguments:
    """Label the pairs that a fold compares by key. An operand is one pair, or a list of them."""
    return operands.replace_values(
        list(map(label_keyed_record, operand))
        if isinstance(operand, list)
        else label_keyed_record(operand)
        for operand in operands
    )


def get_function_name(function: UserFunction) -> str:
    while isinstance(function, partial):
        function = function.func
    name = getattr(function, "__name__", None)
    return name if isinstance(name, str) else type(function).__name__


def match_any_record(record: object) -> bool:
    return True
