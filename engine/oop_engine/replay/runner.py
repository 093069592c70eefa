"""Runs a snapshot's operators again in this process, in the state that the worker had.

`Group.replay`, the debugger and `pytest-oop replay` all run user code inside `enter_replay`.
"""

import linecache
import sys
from collections.abc import Callable, Coroutine, Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from oop_engine.capture.breakpoint_hook import use_breakpoint_hook
from oop_engine.capture.error_handler import SKIP, SkipSignal, thread_state
from oop_engine.capture.input_reader import InputReader, PartitionKey, RecordBatch
from oop_engine.capture.operator_chain import OperatorChain
from oop_engine.capture.operators import Operator, OperatorKind
from oop_engine.capture.snapshot import Snapshot
from oop_engine.capture.task_recorder import TaskRecorder
from oop_engine.errors import OopError
from oop_engine.exception_state import transparent_contextmanager
from oop_engine.hot_reload.code_patcher import apply_edits
from oop_engine.hot_reload.source_diff import SourceEdit
from oop_engine.introspection import is_code_value, is_user_module
from oop_engine.monkeypatch import PatchStack
from oop_engine.replay.frame_builder import rebuild_operator, use_saved_sources
from oop_engine.replay.sandbox import enter_sandbox
from oop_engine.runtime.pyspark_adapter import patch_pyspark_classes
from oop_engine.runtime.storage.blocks import BlockSerializer
from oop_engine.runtime.task_context import StageProperties, TaskContext, current_task
from oop_engine.values.placeholders import Placeholder
from oop_engine.values.saved_value import restore_value


class ReplayOptions(NamedTuple):
    """What a replay may do, and how its code differs from the code that failed."""

    allow_side_effects: bool
    allow_hint: str
    """Tells the user how to set `allow_side_effects`."""
    edits: Sequence[SourceEdit] = ()


def replay_snapshot(snapshot: Snapshot, options: ReplayOptions) -> object:
    """Make the failing call of `snapshot` again, and return its result."""
    with use_saved_sources(snapshot.sources):
        failing_call = load_failing_call(snapshot)
    with enter_replay(snapshot, options):
        return failing_call()


def load_failing_call(snapshot: Snapshot) -> Callable[[], object]:
    """Return the failing function's call on the record, or a partition function's on the window.

    Call this inside `use_saved_sources`.
    """
    is_per_partition = snapshot.operator.kind in OperatorKind.PER_PARTITION_KINDS
    start = 0 if is_per_partition else snapshot.failing_index
    operators = list(map(rebuild_operator, snapshot.chain[start : snapshot.failing_index + 1]))
    replay_input = restore_value(
        snapshot.window if is_per_partition or not snapshot.record else snapshot.record
    )
    if isinstance(replay_input, Placeholder):
        raise OopError(f"there is no record to replay: {replay_input!r}")
    if is_per_partition:
        return partial(_run_chain, operators, snapshot.partition, replay_input)
    return partial(call_operator, operators[0], replay_input)


def _run_chain(operators: list[Operator], partition: int, records: list[object]) -> list[object]:
    reader = InputReader([RecordBatch(PartitionKey(0, partition), records)])
    recorder = TaskRecorder.create_null_recorder()
    return list(OperatorChain(operators, [partition] * len(operators), reader, recorder).records)


def call_operator(operator: Operator, record: object) -> object:
    """Call `operator` on `record`, and run a captured generator or coroutine to its end."""
    try:
        result = operator.call_function(record)
    except SkipSignal:
        return SKIP
    if operator.kind != OperatorKind.GROUP_CALL:
        return result
    if isinstance(result, Coroutine):
        import asyncio

        return asyncio.run(result)
    return list(result) if isinstance(result, Generator) else result


@transparent_contextmanager
def enter_replay(snapshot: Snapshot, options: ReplayOptions) -> Iterator[dict[str, str]]:
    """Restore the globals and the task context of `snapshot`, and isolate the code in the block.

    Yield the path of the copy of each redirected file, by its real path. Load the functions before
    entering, so that `options.edits` apply to them.
    """
    linecache.checkcache()
    with (
        _patch_worker_globals(snapshot),
        apply_edits(options.edits),
        use_breakpoint_hook(),
        enter_task_context(snapshot.partition),
    ):
        if options.allow_side_effects:
            yield {}
        else:
            with enter_sandbox(options.allow_hint) as redirected_paths:
                yield redirected_paths


@contextmanager
def enter_task_context(partition: int) -> Iterator[None]:
    """Make `TaskContext.get()` return a context for `partition` in this thread."""
    patch_pyspark_classes()
    context = TaskContext(StageProperties(0, {}, "", 1 << 62), BlockSerializer(), partition, 0, 0)
    with PatchStack() as patches:
        patches.set_attribute(current_task, "thread_context", context)
        patches.set_attribute(thread_state, "is_in_operator", True)
        yield


def _patch_worker_globals(snapshot: Snapshot) -> PatchStack:
    """Set the saved globals of `snapshot` on the imported modules.

    A function that is accessed through its module is not a copy, so it reads that module's globals.
    """
    patches = PatchStack()
    for frame in snapshot.stack:
        module = sys.modules.get(frame.module) if is_user_module(frame.module) else None
        for name, saved_value in frame.globals.items() if module else ():
            if saved_value.data and name in vars(module) and not is_code_value(vars(module)[name]):
                patches.set_attribute(module, name, restore_value(saved_value))
    return patches
