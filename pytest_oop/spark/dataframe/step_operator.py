"""A UDF or the expressions of a step, and the identity of their failed rows across actions.

Executors report a failed call's arguments, but not which row it was, and Spark may evaluate a row
any number of times. So the n-th row that fails with equal arguments always has the same position,
and counting is a matter of learning how many such rows there are.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable
from weakref import WeakKeyDictionary

from oop_engine.attached_state import StateKey
from oop_engine.capture.operators import allocate_step_id
from oop_engine.lineage import Step
from pytest_oop.spark.query.model import Query
from pytest_oop.spark.query.steps import QueryStep

type Observations = defaultdict[int, Counter[tuple[Hashable, int]]]
"""By the hash of a record: the most failures that one run saw, by kind of action and partition."""

_OPERATORS_KEY = StateKey[dict[Hashable, "StepOperator"]]("operators")


class StepOperator:
    def __init__(self, key: Hashable, name: str) -> None:
        self.key = key
        self.step = Step(allocate_step_id(), name)
        self._positions = defaultdict[tuple[int, int], int](itertools.count().__next__)
        self._observations = WeakKeyDictionary[object, Observations]()

    def get_position(self, record_hash: int, occurrence: int) -> int:
        return self._positions[record_hash, occurrence]

    def get_observations(self, policy_scope: object | None) -> Observations:
        return self._observations.setdefault(policy_scope or self, defaultdict(Counter))

    def add_parent(self, step: Step) -> None:
        """Make the losses of `step` compound with this operator's, unless they already do."""
        ancestor_ids = step.collect_ancestors().keys()
        if step.id not in self.step.collect_ancestors() and self.step.id not in ancestor_ids:
            other_parents = (other for other in self.step.parents if other.id not in ancestor_ids)
            self.step.parents = (*other_parents, step)


def get_operators(anchor: object) -> dict[Hashable, StepOperator]:
    """Return the mutable table of the operators that last as long as `anchor`, a query step."""
    return _OPERATORS_KEY.ensure(anchor, dict)


def link_operator(operator: StepOperator, anchor: QueryStep) -> None:
    """Make the operators upstream of `anchor`, and its older ones, the ancestors of `operator`."""
    for step in Query(anchor).steps:
        for other in (_OPERATORS_KEY.get(step) or {}).values():
            if step is not anchor or other.step.id < operator.step.id:
                operator.add_parent(other.step)
