"""Messages between a running job and an open inspector."""

import os
from collections.abc import Iterable
from io import FileIO
from typing import NamedTuple

from oop_engine.capture.input_reader import PartitionKey
from oop_engine.capture.operators import OperatorKind
from oop_engine.capture.task_messages import FailureBatch
from oop_engine.values.saved_value import SavedValue

SAMPLED_KINDS = (
    OperatorKind.PER_RECORD_KINDS
    | OperatorKind.PER_PARTITION_KINDS
    | {OperatorKind.FOLD, OperatorKind.COMBINE, OperatorKind.MERGE}
)
"""The operator kinds that can be sampled. The others call no function that could be wrapped."""


class OperatorSelection(NamedTuple):
    """The operator ids to sample, stored in a file since a busy worker reads no messages."""

    path: str
    initial_ids: frozenset[int] = frozenset()
    """Operator ids to sample immediately, since a task may finish before the file is read."""

    def write_operator_ids(self, operator_ids: Iterable[int]) -> None:
        with FileIO(f"{self.path}.new", "w") as file:
            file.write(b" ".join(b"%d" % operator_id for operator_id in operator_ids))
        os.replace(f"{self.path}.new", self.path)

    def read_operator_ids(self) -> frozenset[int]:
        try:
            with FileIO(self.path) as file:  # Not `open`, which an inline test may have mocked.
                return frozenset(map(int, file.readall().split()))
        except OSError:  # The inspector has closed.
            return frozenset()


class RecordSample(NamedTuple):
    """One unredacted input record of an operator."""

    partition_key: PartitionKey
    position: int
    record: SavedValue
    result: SavedValue | None
    """The function's return value, if it returned one that can be read without running code."""
    source_record: SavedValue
    """The record that `record` was derived from, which may show that a plain string is a secret."""


class TaskProgress(NamedTuple):
    """A progress report from a running task."""

    input_counts: dict[PartitionKey, int]
    samples: list[RecordSample]
    functions: dict[int, SavedValue]
    """The functions that produced the samples, by operator id. They may refer to secrets too."""
    failure_previews: list[FailureBatch]
    """Buffered failures, which the task sends again when it flushes its buffers."""
