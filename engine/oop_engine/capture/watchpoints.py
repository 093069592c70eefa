"""Inserts operators into an existing chain to observe its records."""

from collections.abc import Sequence
from typing import NamedTuple

from oop_engine.capture.input_reader import PartitionKey
from oop_engine.capture.operators import Operator


class Watchpoint(NamedTuple):
    """Observes the output of step `step_id`. `operator.parameter` is the most records to save."""

    step_id: int
    operator: Operator


def insert_watchpoints(
    operators: Sequence[Operator], partitions: Sequence[int], watchpoints: Sequence[Watchpoint]
) -> tuple[list[Operator], list[int]]:
    """Return `operators` and `partitions` with each watchpoint inserted after its step."""
    steps: list[tuple[Operator, int]] = []
    for operator, partition in zip(operators, partitions, strict=True):
        steps.append((operator, partition))
        steps += [
            (watchpoint.operator, partition)
            for watchpoint in watchpoints
            if watchpoint.step_id == operator.id
        ]
    return [operator for operator, _ in steps], [partition for _, partition in steps]


def get_match_count_key(watchpoint: Operator, partition: int) -> PartitionKey:
    """Return the key of `watchpoint`'s match count in `TaskMetrics.input_counts`."""
    return PartitionKey(-watchpoint.id, partition)
