"""Counts the values in the records of `groupByKey` and `cogroup`, for the loss fraction."""

from collections.abc import Callable, Sequence, Sized

from oop_engine.capture.operators import Operator, OperatorKind
from oop_engine.capture.task_messages import ValueCounts
from oop_engine.introspection import has_library_type
from oop_engine.lineage import Step

_REGROUPING_KINDS = OperatorKind.FLAT_MAP_KINDS | {OperatorKind.COMBINE, OperatorKind.MERGE}


class GroupedValues:
    """Base class of the embedded engine's collection of the values of one key."""

    __slots__ = ()


def link_operator(operator: Operator, parent: Step) -> tuple[Operator, Step]:
    """Return `operator` as it runs on the output of `parent`, and its step."""
    step = Step(operator.id, operator.name, (parent,), kind=operator.kind)
    if step.follows_group:
        operator = operator._replace(receives_groups=True)
        step.follows_group = operator.kind not in _REGROUPING_KINDS
    return operator, step


class ValueCounter:
    """Counts the values behind the records that each operator of a fused loop receives.

    A record that is derived from a group, as by `mapValues(list)`, counts as that group's values,
    unless a `flatMap` produced it. After a cache or a shuffle that group is gone, so a list counts
    as its items.
    """

    def __init__(self, operators: Sequence[Operator]) -> None:
        self._operators = operators
        self._current_sizes: dict[int, int] = {}
        self._input_counts: dict[int, int] = {}
        self._lost_counts: dict[int, int] = {}

    def count_record(self, index: int, record: object) -> bool:
        """Count `record` as input of operator `index`. Return False if its input is not grouped."""
        size = _get_group_size(record, _is_group)
        if not size and index and self._operators[index - 1].kind not in _REGROUPING_KINDS:
            size = self._current_sizes.get(index - 1, 0)
        if not size and self._operators[index].receives_groups:
            size = _get_group_size(record, lambda value: type(value) is list)
        if not size and index not in self._current_sizes:
            return False
        size = self._current_sizes[index] = size or 1
        self._input_counts[index] = self._input_counts.get(index, 0) + size
        return True

    def count_loss(self, index: int) -> None:
        """Count the current record of operator `index` as lost."""
        if size := self._current_sizes.get(index):
            self._lost_counts[index] = self._lost_counts.get(index, 0) + size

    def get_counts(self) -> dict[int, ValueCounts]:
        return {
            index: ValueCounts(count, self._lost_counts.get(index, 0))
            for index, count in self._input_counts.items()
        }


def _get_group_size(record: object, is_group: Callable[[object], bool]) -> int:
    """Return the number of values in `(key, group)` or `(key, (group, ...))`, or else 0."""
    if type(record) is not tuple or len(record) != 2:
        return 0
    groups = record[1] if type(record[1]) is tuple else record[1:]
    return sum(len(group) for group in groups if is_group(group) and isinstance(group, Sized))


def _is_group(value: object) -> bool:
    return issubclass(type(value), GroupedValues) or has_library_type(
        value, "pyspark.resultiterable", "ResultIterable"
    )
