"""Reports the record and the code that a worker was at when it crashed or was interrupted."""

import re
import signal
from collections.abc import Iterator, Mapping

from oop_engine.capture.failure_details import GroupDetails
from oop_engine.capture.operators import Operator, OperatorKind
from oop_engine.driver.action import Action
from oop_engine.driver.driver_failures import DriverFailure, build_failure_batch
from oop_engine.driver.ignore_hints import NOT_IGNORED_PREFIX
from oop_engine.errors import OopError
from oop_engine.introspection import Location, is_engine_file, is_generated_file, is_library_file
from oop_engine.lineage import get_partition_origin, shorten_path
from oop_engine.redaction.redactor import create_redactor
from oop_engine.runtime.scheduler.plan import PipelineNode, PlanNode
from oop_engine.runtime.scheduler.task_scheduler import WorkerExit
from oop_engine.runtime.task.crash_tracker import read_last_record
from oop_engine.runtime.task.task_runner import InterruptLocation, TaskDescription
from oop_engine.text_format import escape_text, truncate_text
from oop_engine.values.record_serializer import deserialize_record

_FAULTHANDLER_FRAME_PATTERN = re.compile(r'  File "(.*)", line (\d+) in (.*)')


class WorkerDied(Exception):
    """The worker's interpreter exited while processing a record, on every attempt."""

    __module__ = "pytest_oop"


def report_worker_crash(
    action: Action, node: PlanNode, task: TaskDescription, worker_exit: WorkerExit
) -> None:
    """Add the final crash of `task` to `action`, as a failure of the record being processed."""
    exit_code = worker_exit.exit_code
    exit_reason = (
        f"signal {signal.Signals(-exit_code).name}" if exit_code < 0 else f"exit code {exit_code}"
    )
    message = f"the worker ended with {exit_reason} after {task.attempt + 1} attempts"
    last_record = read_last_record(task.crash_tracker_path) if task.crash_tracker_path else None
    if last_record is None or not isinstance(node, PipelineNode):
        raise OopError(
            f"{message}, before it read any record\n{worker_exit.stderr_tail[-2000:]}".strip()
        )
    partition_key, offset, serialized_record = last_record
    locations = [
        Location(file, int(line), name)
        for file, line, name in _FAULTHANDLER_FRAME_PATTERN.findall(worker_exit.stderr_tail)
    ]
    locations = [
        location
        for location in reversed(locations)
        if not (is_engine_file(location.file) or is_generated_file(location.file))
    ]
    error = WorkerDied(message)
    if locations:
        error.add_note(worker_exit.stderr_tail.partition("\n")[0])
        frame_lines = (
            f"{shorten_path(location.file)}:{location.line} in {location.function}"
            for location in locations[::-1]
        )
        error.add_note("\n".join(frame_lines))

    operator = _find_crashed_operator(node, locations)
    if all(is_library_file(location.file) for location in locations):
        locations = [operator.call_site._replace(function=operator.name)]
    hints = (
        (f"{NOT_IGNORED_PREFIX}a dead worker always fails the job",) if action.policy.errors else ()
    )
    failure = DriverFailure(deserialize_record((serialized_record,)), position=offset)
    action.add_failure_batch(
        build_failure_batch(
            operator,
            error,
            [failure],
            details=GroupDetails(hints=hints),
            stack=locations,
            source=partition_key,
            partition=task.partition,
        )
    )


def _find_crashed_operator(node: PipelineNode, locations: list[Location]) -> Operator:
    """Return a substitute for the operator that crashed, whose function rejects replay.

    If `locations` does not identify one operator, the substitute is named after the candidates.
    """
    user_operators = [operator for operator in node.operators if not operator.is_builtin]
    candidates = user_operators or [node.operators[0]]
    for operator in candidates if locations else ():
        code = getattr(operator.function, "__code__", None)
        line_numbers = {line for _, _, line in code.co_lines()} if code else ()
        if code and code.co_filename == locations[0].file and locations[0].line in line_numbers:
            candidates = [operator]
    # The record is the stage's input, and replaying it would crash the debugger's process too.
    name = " or ".join(operator.name for operator in candidates[:3])
    return candidates[0]._replace(
        kind=OperatorKind.MAP, name=name, function=_reject_replay, parameter=None
    )


def _reject_replay(record: object) -> None:
    raise OopError("cannot replay this record: it crashes the interpreter")


def describe_interrupted_tasks(
    action: Action,
    interrupt_locations: Mapping[int, InterruptLocation],
    unresponsive_partitions: list[int],
) -> Iterator[str]:
    """Yield a line for each task in `interrupt_locations` and `unresponsive_partitions`."""
    redactor = create_redactor()
    steps = action.lineage.collect_ancestors()
    for partition, (partition_key, offset, record, location) in sorted(interrupt_locations.items()):
        line = f"the task of partition {partition} was stopped"
        if location is not None:
            line += f" in {location.function} ({shorten_path(location.file)}:{location.line})"
        if partition_key is not None and record is not None:
            get_first_origin = (
                steps[partition_key.step_id].get_first_origin
                if partition_key.step_id in steps
                else get_partition_origin
            )
            origin = get_first_origin(partition_key.partition).add_offset(offset)
            line += f" on {origin}: {truncate_text(redactor.redact_value(record).text)}"
        yield escape_text(line)
    for partition in unresponsive_partitions:
        yield f"the task of partition {partition} did not respond, and its worker was killed"
