"""Selects the operators and the records that the debugger steps through in a replay."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from oop_engine.capture.input_reader import InputReader, PartitionKey, RecordBatch
from oop_engine.capture.operator_chain import OperatorChain
from oop_engine.capture.operators import Operator, OperatorKind
from oop_engine.capture.policy import Policy
from oop_engine.capture.snapshot import Snapshot
from oop_engine.capture.task_messages import BREAKPOINT_HIT, FAILED, CaptureConfig, FailureBatch
from oop_engine.capture.task_recorder import TaskRecorder
from oop_engine.driver.failures import Failures
from oop_engine.errors import OopError
from oop_engine.lineage import shorten_path
from oop_engine.replay.frame_builder import rebuild_operator, use_saved_sources
from oop_engine.replay.runner import call_operator, enter_task_context
from oop_engine.replay.sandbox import iter_without_isolation
from oop_engine.text_format import escape_text, format_count, truncate_text
from oop_engine.values.arguments import MISSING, Arguments
from oop_engine.values.placeholders import Placeholder
from oop_engine.values.record_serializer import deserialize_record, unpack_records
from oop_engine.values.saved_value import restore_value
from oop_engine.values.value_repr import format_repr

REPLAY_EXTENTS = ("record", "failing", "window", "partition")

_IGNORE_ERRORS_CONFIG = CaptureConfig(
    Policy(errors=(Exception,)), window_size=0, should_search=False, batch_size=1
)


class ReplayPlan(NamedTuple):
    """The operators and input records of one replay."""

    operators: list[Operator]
    target_operator_id: int
    """The id of the operator to stop in."""
    inputs: Iterable[tuple[int, Iterable[RecordBatch]]]
    """The index and record batches of each partition."""
    description: str = ""

    def run(self, write_line: Callable[[str], None]) -> list[object]:
        """Return the output records. Report each error to `write_line`, and try to continue."""

        def report_failures(batch: FailureBatch) -> None:
            for serialized_record, text in unpack_records(bytes(batch.packed_records)):
                if batch.group_key.outcome != BREAKPOINT_HIT:
                    record = deserialize_record(serialized_record)
                    write_line(escape_text(_format_replay_error(batch, record, text)))

        results: list[object] = []
        for partition, batches in self.inputs:
            recorder = TaskRecorder(_IGNORE_ERRORS_CONFIG, report_failures)
            chain = OperatorChain(
                self.operators, [partition] * len(self.operators), InputReader(batches), recorder
            )
            with enter_task_context(partition):
                _call_outside_handler(
                    partial(recorder.run_task, partial(results.extend, chain.records))
                )
        return results


def _call_outside_handler(function: Callable[[], object]) -> None:
    """Call `function` so that its errors do not chain to the exception that is being handled.

    At a paused job that is Spark's error, whose `__str__` uses the connection to the JVM.
    """
    try:
        raise OopError("a replay is running")
    except OopError as error:
        error.__context__ = None
        function()


def _format_replay_error(batch: FailureBatch, record: object, error_message: str) -> str:
    error_name = batch.group_key.error_type.rpartition(".")[2]
    location = "".join(
        f" at {shorten_path(file)}:{line}" for file, line, _ in batch.group_key.stack[-1:]
    )
    suffix = ", which ends the partition" if batch.group_key.outcome == FAILED else ""
    record_text = format_repr(record, 80)
    return f"{error_name}: {truncate_text(error_message)}{location}, on {record_text}{suffix}"


def format_redirected_paths(redirected_paths: Iterable[str]) -> list[str]:
    return [f"{path} was not touched: changes went to a copy" for path in redirected_paths]


def rebuild_operators(snapshot: Snapshot, start: int, end: int | None = None) -> list[Operator]:
    """Return the operators of `snapshot.chain[start:end]`, without watchpoints.

    After the failing operator, the list ends before a shuffle, a `foreach` or an operator that
    cannot be loaded.
    """
    operators = []
    for index, saved_operator in list(enumerate(snapshot.chain))[start:end]:
        try:
            operator = rebuild_operator(saved_operator)
        except OopError:
            if index <= snapshot.failing_index:
                raise
            break
        is_partitioner = operator.kind == OperatorKind.PARTITION_BY_KEY or (
            operator.is_builtin and operator.parameter == OperatorKind.PARTITION_BY_KEY
        )
        if (is_partitioner or operator.is_foreach) and index > snapshot.failing_index:
            break
        if operator.kind not in OperatorKind.WATCHPOINT_KINDS:
            operators.append(operator)
        if operator.is_foreach:  # The operators after it only count records.
            break
    return operators


def _require_loaded[T](value: T, description: str) -> T:
    if isinstance(value, Placeholder):
        raise OopError(f"{description} cannot be replayed: {value!r}")
    return value


def plan_replay(failures: Failures, snapshot: Snapshot, extent: str) -> ReplayPlan:
    """Return the plan that replays `snapshot` over `extent`, which is one of `REPLAY_EXTENTS`."""
    failing_operator = snapshot.operator
    is_per_partition = failing_operator.kind in OperatorKind.PER_PARTITION_KINDS
    if extent in ("record", "failing") and is_per_partition:
        extent = "window"
    with use_saved_sources(snapshot.sources):
        if extent in ("record", "failing"):
            return _plan_from_failing_operator(failures, snapshot, extent)
        operators = rebuild_operators(snapshot, 0)
        is_group_call = failing_operator.kind == OperatorKind.GROUP_CALL
        if is_group_call or isinstance(_restore_record(snapshot), Arguments):
            operators[:1] = map(_convert_group_to_call, operators[:1])
        if extent == "window":
            records = _require_loaded(restore_value(snapshot.window), "the window")
            description = format_count(len(records), "record")
            return _plan_for_records(operators, snapshot, records, description)
    reread = failures.get_failure_set().reread_inputs
    if reread is None:
        raise OopError(
            "the job's input is not available; `oop replay window` runs the saved records"
        )
    inputs = (
        (partition, iter_without_isolation(batches))
        for partition, batches in iter_without_isolation(reread(failing_operator.id))
    )
    target_operator_id = _get_target_operator_id(snapshot)
    return ReplayPlan(operators, target_operator_id, inputs, "the failing partitions")


def _restore_record(snapshot: Snapshot) -> object:
    return restore_value(snapshot.record) if snapshot.record else MISSING


def _plan_from_failing_operator(failures: Failures, snapshot: Snapshot, extent: str) -> ReplayPlan:
    operators = rebuild_operators(snapshot, snapshot.failing_index)
    if snapshot.operator.kind not in OperatorKind.PER_RECORD_KINDS:
        operators = [
            operators[0]._replace(
                kind=OperatorKind.MAP, function=partial(call_operator, operators[0])
            )
        ]
    is_redacted = bool(snapshot.record and snapshot.record.is_redacted)
    records, description = [_require_loaded(_restore_record(snapshot), "the record")], "the record"
    caveat = ""
    if any(g.may_be_mutated for g in failures.groups if g.operator_id == snapshot.operator.id):
        window, upstream = restore_value(snapshot.window), snapshot.chain[: snapshot.failing_index]
        is_one_to_one = upstream and all(
            s.kind in OperatorKind.PER_RECORD_KINDS - OperatorKind.FLAT_MAP_KINDS for s in upstream
        )
        if (
            extent == "record"
            and is_one_to_one
            and snapshot.focus_index is not None
            and type(window) is list
            and snapshot.focus_index in range(len(window))
        ):
            description = "the record, recomputed from the stage's input"
            records = [window[snapshot.focus_index]]
            return _plan_for_records(rebuild_operators(snapshot, 0), snapshot, records, description)
        caveat = ", as at the error: the function may have changed it"
    if extent == "failing":
        groups = [group for group in failures.groups if group.operator_id == snapshot.operator.id]
        failed_records = sorted(
            (failed for group in groups for failed in group.iter_failed_records()),
            key=lambda failed: failed.sort_key,
        )
        restored = (deserialize_record(failed.serialized_record) for failed in failed_records)
        records = [record for record in restored if not isinstance(record, Placeholder)]
        is_redacted = any(
            getattr(failed_record.serialized_record, "is_redacted", False)
            for failed_record in failed_records
        )
        missing_count = sum(group.count for group in groups) - len(records)
        description = f"{format_count(len(records), 'failing record')} ({missing_count:,} not kept)"
    if is_redacted:
        description += ", with secrets redacted, which may change the result"
    return _plan_for_records(operators, snapshot, records, description + caveat)


def _convert_group_to_call(operator: Operator) -> Operator:
    is_group_call = operator.kind == OperatorKind.GROUP_CALL
    return operator._replace(kind=OperatorKind.CALL) if is_group_call else operator


def _get_target_operator_id(snapshot: Snapshot) -> int:
    """Return the failing operator's id, skipping watchpoints, which cannot be stepped through."""
    steppable_operators = [
        saved
        for saved in snapshot.chain[snapshot.failing_index :]
        if saved.kind not in OperatorKind.WATCHPOINT_KINDS
    ]
    return steppable_operators[0].id if steppable_operators else 0


def _plan_for_records(
    operators: list[Operator], snapshot: Snapshot, records: list[object], description: str
) -> ReplayPlan:
    batch = RecordBatch(PartitionKey(0, snapshot.partition), records)
    return ReplayPlan(
        operators, _get_target_operator_id(snapshot), [(snapshot.partition, [batch])], description
    )
