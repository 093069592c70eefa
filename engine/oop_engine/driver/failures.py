"""The public view of failing records: `Failures`, `Group` and `JobFailed`."""

import heapq
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from fractions import Fraction
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from oop_engine.capture.failure_details import GroupDetails
from oop_engine.capture.input_reader import RecordBatch
from oop_engine.capture.operators import OperatorKind
from oop_engine.capture.policy import Policy
from oop_engine.capture.snapshot import Snapshot
from oop_engine.driver.explanation import Explanation
from oop_engine.errors import OopError
from oop_engine.introspection import Location
from oop_engine.lineage import Origin, StepMetrics
from oop_engine.redaction import RedactionConfig
from oop_engine.replay.frame_builder import rebuild_error
from oop_engine.replay.live_step import LiveStep
from oop_engine.values.record_serializer import deserialize_record

if TYPE_CHECKING:
    import pandas
    from pyspark.sql import DataFrame, SparkSession


class FailedRecord(NamedTuple):
    """One failure of a group."""

    sort_key: tuple[int, ...]
    """Ends with the failure's identity: operator, partition and position."""
    origin: Origin
    serialized_record: object
    """The argument for `deserialize_record`."""
    message: str
    serialized_row: object = None
    """The step's whole input row, if the step is a DataFrame's and the row is known."""
    serialized_return_value: object = None


class SnapshotEntry(NamedTuple):
    origin: Origin
    snapshot: Snapshot


class Group:
    """Failures with the same operator, exception type and stack of code locations."""

    __module__ = "pytest_oop"

    def __init__(
        self,
        operator_id: int,
        outcome: str,
        count: int,
        first_sort_key: tuple[int, ...],
        snapshot_entries: tuple[SnapshotEntry, ...],
        iter_failed_records: Callable[[], Iterator[FailedRecord]],
        may_be_mutated: bool,
        retained_count: int,
        details: GroupDetails,
    ) -> None:
        self.operator_id = operator_id
        self.outcome = outcome
        self.count = count
        self.first_sort_key = first_sort_key
        self.snapshot_entries = snapshot_entries
        self.iter_failed_records = iter_failed_records
        self.may_be_mutated = may_be_mutated
        self.retained_count = retained_count
        """The number of available records. An artifact retains only the first 1,000."""
        self.details = details

    @property
    def snapshots(self) -> list[Snapshot]:
        return [entry.snapshot for entry in self.snapshot_entries]

    @property
    def operator(self) -> str:
        """The operator's name, such as `map(parse)`."""
        return self.snapshots[0].operator.name

    @property
    def is_raised_by_spark(self) -> bool:
        """Whether Spark itself raised the error, so that there is no function to run again."""
        return self.snapshots[0].operator.kind in OperatorKind.SPARK_KINDS

    @property
    def location(self) -> Location:
        """The user's innermost failing line."""
        snapshot = self.snapshots[0]
        return snapshot.stack[snapshot.user_frame_index].location

    @property
    def error_class(self) -> str | None:
        """Spark's name for the error condition, such as `DIVIDE_BY_ZERO`."""
        return self.snapshots[0].errors[0].error_class or None

    @cached_property
    def error(self) -> BaseException:
        """The first failure's exception, with the worker's frames as its traceback."""
        return rebuild_error(self.snapshots[0])

    @property
    def records(self) -> list[Any]:
        return [deserialize_record(each.serialized_record) for each in self.iter_failed_records()]

    @property
    def origins(self) -> list[Origin]:
        return [each.origin for each in self.iter_failed_records()]

    @property
    def rows(self) -> list[Any]:
        return [deserialize_record(each.serialized_row) for each in self.iter_failed_records()]

    def replay(self, *, allow_side_effects: bool = False) -> Any:
        """Call the function on a copy of the first record, in this process.

        Unless `allow_side_effects` is true, file writes go to copies, and a connection, a
        subprocess or a database raises `SideEffectRefused`.
        """
        from oop_engine.replay.runner import ReplayOptions, replay_snapshot

        snapshot = self.snapshots[0]
        if snapshot.record and snapshot.record.is_redacted:
            message = "secrets were redacted from this saved record, so it may behave differently"
            warnings.warn(message, stacklevel=2)
        options = ReplayOptions(allow_side_effects, "call replay(allow_side_effects=True)")
        return replay_snapshot(snapshot, options)

    def __repr__(self) -> str:
        return f"<Group {self.snapshots[0].errors[0].type_name} in {self.operator}: {self.count:,}>"


class FailureSet(NamedTuple):
    """The unredacted failure groups and step metrics of a tracker at one point in time."""

    groups: tuple[Group, ...] = ()
    steps: tuple[StepMetrics, ...] = ()
    fraction: Fraction = Fraction(0)
    is_lower_bound: bool = False
    """Whether part of the input was not searched."""
    policy: Policy = Policy()
    violation_reason: str = ""
    """Why the ignored records violated the policy, if they did."""
    secrets: frozenset[str] = frozenset()
    reread_inputs: Callable[[int], Iterator[tuple[int, Iterable[RecordBatch]]]] | None = None
    """Given an operator id, yields each partition that it failed on with its chain's input."""
    redaction_rules: frozenset[str] = frozenset()
    should_hide_records: bool = False
    """Like `redaction_rules`, the value when the jobs ran; the scope may exit before the report."""
    explanation: Explanation | None = None
    """Why an assertion failed. A failure set that has one needs no group."""
    live_steps: Mapping[int, LiveStep] = {}
    """By operator id."""

    @property
    def redaction_config(self) -> RedactionConfig:
        return RedactionConfig(self.secrets, self.redaction_rules, self.should_hide_records)


class Failures:
    """The records that failed a job, or that a block ignored."""

    __module__ = "pytest_oop"

    def __init__(self, get_failure_set: Callable[[], FailureSet] = FailureSet) -> None:
        self.get_failure_set = get_failure_set

    @property
    def count(self) -> int:
        return sum(group.count for group in self.groups)

    @property
    def fraction(self) -> float:
        """The fraction of the data that was ignored on the worst path through the pipeline."""
        return float(self.get_failure_set().fraction)

    @property
    def at_least(self) -> bool:
        """Whether the job ended before all of its input was searched."""
        return self.get_failure_set().is_lower_bound

    @property
    def groups(self) -> list[Group]:
        """The failure groups, largest first."""
        return list(self.get_failure_set().groups)

    @property
    def records(self) -> list[Any]:
        """Copies of the records, in input order."""
        return list(self.iter_records())

    def iter_records(self) -> Iterator[Any]:
        """Yield `records` one at a time, without holding them all in memory."""
        return (deserialize_record(each.serialized_record) for each in self._iter_failed_records())

    @property
    def origins(self) -> list[Origin]:
        """Where each of `records` came from."""
        return [each.origin for each in self._iter_failed_records()]

    @property
    def rows(self) -> list[Any]:
        """For each of `records`, the DataFrame step's whole input `Row`, or `None` if unknown."""
        return [deserialize_record(each.serialized_row) for each in self._iter_failed_records()]

    def _iter_failed_records(self) -> Iterator[FailedRecord]:
        iterators = [group.iter_failed_records() for group in self.groups]
        return heapq.merge(*iterators, key=lambda failure: failure.sort_key)

    def to_pandas(self) -> pandas.DataFrame:
        """Return one row per record, in input order. The `group` column indexes `groups`."""
        try:
            import pandas
        except ImportError:
            raise OopError("to_pandas() needs pandas: install pytest-oop[pandas]") from None
        rows = []
        for group_index, group in enumerate(self.groups):
            error_name = group.error_class or group.snapshots[0].errors[0].type_name
            group_columns = group_index, group.operator, error_name
            for failure in group.iter_failed_records():
                record = deserialize_record(failure.serialized_record)
                row = str(failure.origin), record, *group_columns, failure.message
                rows.append((failure.sort_key, row))
        rows.sort(key=lambda row: row[0])
        columns = ["origin", "record", "group", "operator", "error", "message"]
        return pandas.DataFrame([row for _, row in rows], columns=columns)

    def to_spark(self, spark: SparkSession | None = None) -> DataFrame:
        """Return `rows` with `_error`, `_step` and `_origin`, in `spark` or the active session.

        Raises `OopError` if some failures were counted but their rows were not kept.
        """
        from oop_engine.values.dead_letters import DeadLetter, create_dead_letter_table

        if (retained_count := sum(group.retained_count for group in self.groups)) < self.count:
            raise OopError(
                f"to_spark() would omit rows: only {retained_count:,} of {self.count:,} were kept. "
                "Call it on the result of an oop.ignore block, which keeps them all"
            )
        if self.at_least:
            message = "the job stopped early, so more rows may fail than to_spark() returns"
            warnings.warn(message, stacklevel=2)
        letters = []
        for group in self.groups:
            schema, step = group.details.schema, group.details.applied_step
            step_name = f"{group.operator} in {step.name}" if step else group.operator
            for failure in group.iter_failed_records():
                labels = _format_error(group, failure), step_name, str(failure.origin)
                row = deserialize_record(failure.serialized_row)
                record = deserialize_record(failure.serialized_record) if row is None else row
                letter = DeadLetter(schema and schema.schema_json, row, record, labels)
                letters.append((failure.sort_key, letter))
        letters.sort(key=lambda pair: pair[0])
        return create_dead_letter_table((letter for _, letter in letters), spark)

    def __repr__(self) -> str:
        return f"<Failures count={self.count} groups={len(self.groups)}>"


def _format_error(group: Group, failure: FailedRecord) -> str:
    if group.error_class:  # Spark's message starts with it.
        return failure.message
    return f"{group.snapshots[0].errors[0].type_name.rpartition('.')[2]}: {failure.message}"


class JobFailed(Exception):
    """Raised by a failed action. `__cause__` is the user's exception, with redacted text."""

    __module__ = "pytest_oop"

    spark_error: BaseException | None = None
    """The exception that PySpark raised, if the job ran on Spark."""
    is_debugged = False
    """Whether the debugger already showed this error while the job was paused."""

    def __init__(self, message: str, failures: Failures | None = None) -> None:
        Exception.__init__(self, message)  # Not super(): a PySpark class may be mixed in.
        self.failures = failures or Failures()

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle only the message, without the failures."""
        error_type = IgnoreLimitExceeded if isinstance(self, IgnoreLimitExceeded) else JobFailed
        return error_type, self.args[:1]


class IgnoreLimitExceeded(JobFailed):
    """Raised when the ignored records exceed a limit of `oop.ignore`."""

    __module__ = "pytest_oop"


def find_job_failures(error: BaseException | None) -> list[JobFailed]:
    """Return each `JobFailed` that has failures among `error` and its chained errors."""
    return [
        chained_error
        for chained_error in list_chained_errors(error)
        if isinstance(chained_error, JobFailed) and chained_error.failures.groups
    ]


def list_chained_errors(error: BaseException | None) -> list[BaseException]:
    """Return `error` with its causes, contexts and group members, except a `JobFailed`'s cause."""
    errors_by_id: dict[int, BaseException] = {}
    pending = [error]
    while pending:
        chained_error = pending.pop()
        if chained_error is None or id(chained_error) in errors_by_id:
            continue
        errors_by_id[id(chained_error)] = chained_error
        if not isinstance(chained_error, JobFailed):
            has_cause = chained_error.__suppress_context__
            pending.append(chained_error.__cause__ if has_cause else chained_error.__context__)
        if isinstance(chained_error, BaseExceptionGroup):
            pending += reversed(chained_error.exceptions)
    return list(errors_by_id.values())
