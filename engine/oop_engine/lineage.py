"""A dataset's lineage: its steps, the origins of its records, and its loss fraction."""

import os
from collections.abc import Callable, Container, Iterable, Mapping
from fractions import Fraction
from typing import NamedTuple

DRIVER_PARTITION = -1
"""The partition number of work done on the driver, such as the last merge of `reduce`."""


class KeyColumn(NamedTuple):
    """One column of a group key."""

    name: str
    text: str
    """The repr of its value."""


class Origin(NamedTuple):
    """Where a record came from. Only the fields that apply are set."""

    file: str | None = None
    line: int | None = None
    index: int | None = None  # type: ignore[assignment]
    """The record's index in a parallelized collection, or in the data of `createDataFrame`."""
    partition: int | None = None
    position: int | None = None
    row: int | None = None
    """The row's index in a Parquet file."""
    key: tuple[KeyColumn, ...] = ()
    """The key of the group that an aggregation made the row from."""
    sides: tuple[Origin, ...] = ()
    """After a join, the origin of the row of each side."""

    @classmethod
    def from_key(cls, key: Mapping[str, object]) -> Origin:
        return cls(key=tuple(KeyColumn(name, repr(value)) for name, value in key.items()))

    @classmethod
    def from_sides(cls, *sides: Origin) -> Origin:
        """Return the origin of a joined row. A side that is itself a join is flattened."""
        return cls(sides=tuple(origin for side in sides for origin in side.sides or (side,)))

    def add_offset(self, offset: int) -> Origin:
        """Return the origin of the record that is `offset` records after this one."""
        file, line, index, partition, position = self[:5]
        return Origin(
            file,
            None if line is None else line + offset,
            None if index is None else index + offset,
            partition,
            None if position is None else position + offset,
        )

    def shorten_paths(self, root: str) -> Origin:
        """Return this origin with each file relative to `root`."""
        sides = tuple(side.shorten_paths(root) for side in self.sides)
        return self._replace(file=self.file and shorten_path(self.file, root), sides=sides)

    def __str__(self) -> str:
        if self.sides:
            return " + ".join(map(str, self.sides))
        if self.key:
            return f"key {', '.join(f'{name}={text}' for name, text in self.key)}"
        if self.file is not None:
            file = shorten_path(self.file)
            if self.row is not None:
                return f"{file}, row {self.row}"
            return file if self.line is None else f"{file}:{self.line}"
        if self.index is not None:
            return f"index {self.index}"
        if self.partition is None:
            return "unknown origin"
        if self.partition == DRIVER_PARTITION:
            return "on the driver"
        if self.position is None or self.position < 0:
            return f"partition {self.partition}"
        return f"partition {self.partition}, position {self.position}"


def shorten_path(path: str, root: str | None = None) -> str:
    """Return `path` relative to `root` and with `/` separators, or unchanged if it is outside.

    `root` defaults to the working directory, and may be a path of another operating system.
    """
    root = (root or os.getcwd()).rstrip("/\\")
    if path.startswith(root + "\\"):
        return path[len(root) + 1 :].replace("\\", "/")
    return path.removeprefix(root + "/")


def get_partition_origin(partition: int) -> Origin:
    return Origin(partition=partition, position=0)


class StepKind:
    """The kinds of steps that are not operators, and that need special handling."""

    ZIP = "zip"
    """Pairs its parents' records by position."""
    SHUFFLE = "shuffle"
    """Moves pairs between the operators that implement one method, such as `reduceByKey`."""
    GROUP = "groupValues"
    """Emits one record for each key, with all of its values, as `groupByKey` and `cogroup` do."""

    ALL = frozenset({ZIP, SHUFFLE, GROUP})


class Step:
    """A source, an operator or a shuffle, linked to the steps that produce its input."""

    __slots__ = ("follows_group", "get_first_origin", "id", "kind", "name", "parents")

    def __init__(
        self,
        id: int,
        name: str,
        parents: tuple[Step, ...] = (),
        get_first_origin: Callable[[int], Origin] = get_partition_origin,
        kind: str | None = None,
    ) -> None:
        self.id = id
        self.name = name
        self.parents = parents
        self.kind = kind
        """An `OperatorKind` or a `StepKind`, if one applies."""
        self.get_first_origin = get_first_origin
        """Returns the origin of a partition's first record. Called only after a failure in it."""
        self.follows_group: bool = any(p.follows_group or p.kind == StepKind.GROUP for p in parents)
        """Whether each record that it emits derives from one record of a `StepKind.GROUP`."""

    def collect_ancestors(self, known_ids: Container[int] = ()) -> dict[int, Step]:
        """Return this step and its ancestors by id, stopping at the steps in `known_ids`."""
        ancestors: dict[int, Step] = {}
        pending = [self]
        while pending:
            step = pending.pop()
            if step.id not in ancestors and step.id not in known_ids:
                ancestors[step.id] = step
                pending += step.parents
        return ancestors


class StepMetrics(NamedTuple):
    """The number of records that one step received and ignored."""

    id: int
    name: str
    parent_ids: tuple[int, ...]
    input_count: int | None = None
    """`None` for a step that is not an operator, or did not run."""
    ignored_count: int = 0
    worst_loss_ratio: tuple[int, ...] = ()
    """The loss as (numerator, denominator), where the counts do not give it.

    That is the loss of grouped values, or the highest loss of a UDF that was evaluated repeatedly.
    """
    kind: str | None = None
    """See `Step.kind`."""
    receives_keys: bool = False
    """Whether the step lost records that each aggregate one key. Otherwise it is not computed."""


def sort_steps_topologically(steps: Mapping[int, StepMetrics]) -> tuple[StepMetrics, ...]:
    from graphlib import TopologicalSorter

    order = TopologicalSorter({key: steps[key].parent_ids for key in sorted(steps)}).static_order()
    return tuple(steps[key] for key in order if key in steps)


def compute_loss_fraction(steps: Iterable[StepMetrics]) -> Fraction:
    """Return the fraction of data lost on the worst path. `steps` must list parents first."""
    retained_fractions: dict[int, Fraction] = {}
    for step in steps:
        retained_fractions[step.id] = compute_retained_fraction(step, retained_fractions)
    return 1 - min(retained_fractions.values(), default=Fraction(1))


def compute_retained_fraction(
    step: StepMetrics, parent_fractions: Mapping[int, Fraction]
) -> Fraction:
    """Return the fraction of data that remains after `step`, on its worst path."""
    fraction = min((parent_fractions[parent] for parent in step.parent_ids), default=Fraction(1))
    if not step.ignored_count:
        return fraction
    ratio = step.ignored_count, max(step.input_count or 0, step.ignored_count)
    return fraction * (1 - Fraction(*step.worst_loss_ratio or ratio))
