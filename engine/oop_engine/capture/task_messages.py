"""The messages between the driver and a task: capture config, failure batches and metrics."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, SupportsBytes

from oop_engine.capture.failure_details import GroupDetails, RecordDetails
from oop_engine.capture.input_reader import PartitionKey
from oop_engine.capture.policy import Policy
from oop_engine.capture.snapshot import Snapshot
from oop_engine.introspection import Location

if TYPE_CHECKING:
    from oop_engine.capture.watchpoints import Watchpoint
    from oop_engine.hot_reload.source_diff import SourceEdit


MAX_SNAPSHOTS_PER_GROUP = 10
MAX_FAILURES_PER_TASK = 1000

FAILED, IGNORED, SKIPPED = "failed", "ignored", "skipped"
BREAKPOINT_HIT = "halted"
"""The outcome of a record that reached a breakpoint or a watchpoint, which is not a failure."""


class GroupKey(NamedTuple):
    """The fields that all failures of one group have in common."""

    operator_id: int
    outcome: str
    error_type: str
    stack: tuple[Location, ...]
    error_class: str = ""


class FailureBatch(NamedTuple):
    """Failures of one group, from one input partition, in input order."""

    group_key: GroupKey
    partition: int
    positions: array[int]
    """Positions in the operator's own input.

    A position, with the operator and the partition, identifies a failure.
    """
    source: PartitionKey
    offsets: array[int]
    """For each failure, the offset in `source` of the input record that led to it."""
    packed_records: SupportsBytes
    """The records and the errors' messages, for `unpack_records`."""
    snapshots: dict[int, Snapshot]
    """The snapshots, keyed by position."""
    may_be_mutated: bool
    """Whether some record was saved after the error, so that the function may have mutated it."""
    secrets: frozenset[str] = frozenset()
    """The secrets in the worker's environment, which may differ from the driver's."""
    details: GroupDetails = GroupDetails()
    record_details: tuple[RecordDetails, ...] = ()
    """Empty, or one for each failure."""
    omitted_count: int = 0
    """The number of further failures of the group that were counted, but not collected."""


class RecordReplacement(NamedTuple):
    """A record that the debugger substitutes for one that failed."""

    record: object
    """The replacement record, or `SKIP`."""
    expected_repr: str | None
    """The repr of the serialized failed record, or `None` if no other record can have failed."""


class CaptureConfig(NamedTuple):
    """The policy and limits that the driver sends to a task's recorder."""

    policy: Policy = Policy()
    window_size: int = 20
    should_search: bool = True
    search_limit: int | None = None
    """Bounds the search in an action such as `take`, whose input may be infinite."""
    complete_groups: frozenset[GroupKey] = frozenset()
    """The groups for which the driver already has enough snapshots."""
    batch_size: int = 4096
    watchpoints: tuple[Watchpoint, ...] = ()
    replacements: Mapping[tuple[int, ...], Sequence[RecordReplacement]] = {}
    """Keyed by input record, operator and partition; each sequence is in order of failure."""
    edits: tuple[SourceEdit, ...] = ()
    is_live: bool = False
    """Whether the worker retains unpicklable objects, for `oop connect`."""
    redaction_rules: tuple[str, ...] = ()


class ValueCounts(NamedTuple):
    """The number of values in the groups that an operator received, and in those that it lost."""

    input_count: int
    lost_count: int


class TaskMetrics(NamedTuple):
    """The counts that a task reports when it ends."""

    input_counts: dict[PartitionKey, int]
    has_failed: bool = False
    searched_operator_ids: frozenset[int] = frozenset()
    """In a failed task, the operators that still received all of their input."""
    value_counts: tuple[tuple[PartitionKey, ValueCounts], ...] = ()
    """Under a relaxed policy, the counts of the operators whose input is grouped by key."""


def merge_input_counts(
    max_counts: dict[PartitionKey, int], counts: Iterable[tuple[PartitionKey, int]]
) -> None:
    """Keep each partition's highest count in `max_counts`.

    A sum would be wrong: a partition may be recomputed, or read in part and later in full.
    """
    for partition_key, count in counts:
        if count > max_counts.get(partition_key, -1):
            max_counts[partition_key] = count
