"""Adds the `oop` commands, and stepping through a replay, to any subclass of `pdb.Pdb`."""

import pdb
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FrameType, TracebackType
from typing import TYPE_CHECKING

from oop_engine.capture.task_recorder import TaskKilled
from oop_engine.errors import OopError
from oop_engine.introspection import is_internal_frame
from oop_engine.lineage import shorten_path
from oop_engine.replay.runner import (
    enter_replay,
)
from oop_engine.replay.sandbox import Isolation, call_with_isolation
from oop_engine.text_format import escape_text, format_count
from oop_engine.values.value_repr import format_repr_line
from pytest_oop.debugger import commands, replay_plan
from pytest_oop.debugger.debug_session import DebugSession
from pytest_oop.debugger.step_filter import OperatorCall, find_enclosing_call

if TYPE_CHECKING:
    from pdb import Pdb as _Base
else:
    _Base = object

type StopCondition = Callable[[OperatorCall], bool]

_OOP_COMMAND_PATTERN = re.compile(r"oop(?:\s+(?!(?:and|or|if|is|in|not)\b)([a-z][\w-]*)\s*(.*))?")
_STEP_COMMANDS = ("s", "step", "n", "next", "unt", "until", "r", "return")
_CONTINUE_COMMANDS = ("c", "cont", "continue")
_QUIT_COMMANDS = ("q", "quit", "exit", "EOF")


class PdbMixin(_Base):
    """Alternates between a post-mortem prompt on `session` and replays of its failure."""

    session: DebugSession
    is_replaying = False
    _stop_condition: StopCondition | None = None
    """While set, the replay runs to the first line of a call that satisfies this condition."""
    _exit_callback: Callable[[], bool] | None = None
    """Called after the prompt exits. It returns whether to open another prompt."""

    def write_lines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.message(escape_text(line))

    def onecmd(self, line: str) -> bool:
        command = line.strip()
        oop_match = _OOP_COMMAND_PATTERN.fullmatch(command)
        try:
            if oop_match:
                self.lastcmd = command if command.startswith("oop next") else ""
                return commands.run_command(self, oop_match[1] or "help", oop_match[2] or "")
            if re.sub(r" +\d+$", "", command) in _STEP_COMMANDS and not self.is_replaying:
                self.lastcmd = command
                return self.start_replay("record")
        except OopError as error:
            self.error(escape_text(str(error)))
            return False
        if command in ("run", "restart"):
            self.error("a job cannot be started again from here: `oop replay` runs the operator")
            return False
        if command in _CONTINUE_COMMANDS and self.is_replaying:
            self.set_continue()
            return True
        if command in _QUIT_COMMANDS and self.is_replaying:
            self.cmdqueue.append("quit")
            return self.exit_prompt(lambda: True)
        return super().onecmd(line)

    def exit_prompt(self, callback: Callable[[], bool]) -> bool:
        """Exit this prompt and any running replay, and then call `callback`."""
        self._exit_callback = callback
        return True

    def interaction(
        self, frame: FrameType | None, traceback: TracebackType | BaseException | None
    ) -> None:
        if self.is_replaying:
            # The debugger may need its own sockets and databases, as IPython's does.
            call_with_isolation(Isolation.FILES, super().interaction, frame, traceback)
            if self._exit_callback is not None:
                raise TaskKilled
            return
        while True:
            self.reset()
            super().interaction(None, self.session.error)
            if self._exit_callback is None:
                return
            while self._exit_callback is not None:
                callback, self._exit_callback = self._exit_callback, None
                if not callback():
                    return

    def start_replay(self, extent: str, should_stop: bool = True) -> bool:
        self.session.require_python_function()
        snapshot = self.session.selected.snapshot
        plan = replay_plan.plan_replay(self.session.failures, snapshot, extent)
        return self.exit_prompt(lambda: self._run_replay(plan, should_stop))

    def _run_replay(self, plan: replay_plan.ReplayPlan, should_stop: bool) -> bool:
        self.write_lines([f"Replaying {plan.description}."])
        snapshot, options = self.session.selected.snapshot, self.session.replay_options
        if options.edits and any("<saved " in file for file in self.breaks):
            self.write_lines(
                ["Breakpoints in the saved source do not apply: set them in the replay."]
            )
        self._stop_condition = lambda call: (
            should_stop and call.operator.id == plan.target_operator_id
        )
        tracer = sys.gettrace()
        with suppress(TaskKilled):
            try:
                with enter_replay(snapshot, options) as redirected_paths:
                    self.is_replaying = True
                    if should_stop:
                        results = self.runcall(plan.run, self.message) or []
                    else:
                        results = plan.run(self.message)
            except OopError as error:
                self.error(escape_text(str(error)))
            else:
                self.write_lines(replay_plan.format_redirected_paths(redirected_paths))
                count_text = format_count(len(results), "record")
                self.write_lines([f"Result ({count_text}): {format_repr_line(results, 1000)}"])
                self.write_lines(["The replay is over. Back at the failure:"])
            finally:
                self.is_replaying, self.quitting, self._stop_condition = False, False, None
                sys.settrace(tracer)
        if self.session.changes.is_edited():
            self.session.rebuild_frames()
        return True

    def run_until(self, condition: Callable[[OperatorCall, OperatorCall], bool] | None) -> bool:
        """Run until `condition(current, call)` is true, or to the end if it is `None`."""
        current = find_enclosing_call(self.stack[-1][0])
        if condition is None and not self.breaks:
            self.set_continue()
        else:
            self._stop_condition = lambda call: (
                condition is not None and current is not None and condition(current, call)
            )
            self.set_step()
        return True

    def stop_here(self, frame: FrameType) -> bool:
        call = find_enclosing_call(frame)
        if call is None:
            return False
        if self._stop_condition is not None:
            return self._stop_condition(call)
        # `return` targets the caller's frame. If that is internal, stop in the next user frame.
        has_returned = (
            self.stopframe
            and is_internal_frame(self.stopframe)
            and self.returnframe not in _walk_frames(frame)
        )
        return bool(has_returned and self.stoplineno != -1) or super().stop_here(frame)

    def user_call(self, frame: FrameType, argument_list: None) -> None:
        if self._stop_condition is None:
            super().user_call(frame, argument_list)

    def user_line(self, frame: FrameType) -> None:
        self._stop_condition = None
        call = find_enclosing_call(frame)
        if call is not None and call != getattr(self, "_last_printed_call", None):
            self._last_printed_call = call
            self.write_lines([f"-- {call.operator.name}"])
        super().user_line(frame)

    def user_return(self, frame: FrameType, return_value: object) -> None:
        if self._stop_condition is None:
            super().user_return(frame, return_value)

    def get_stack(
        self, f: FrameType | None, t: TracebackType | None
    ) -> tuple[list[tuple[FrameType, int]], int]:
        stack, index = super().get_stack(f, t)
        if self.is_replaying:
            current_frame = stack[index][0]
            stack = [
                entry
                for entry in stack
                if entry[0] is current_frame or find_enclosing_call(entry[0])
            ]
        frames = [frame for frame, _ in stack]
        target_frame = current_frame if self.is_replaying else self.session.user_frame
        return stack, frames.index(target_frame) if target_frame in frames else index

    def _validate_file_mtime(self) -> None:
        """Replace pdb's stale-code warning with one that compares source and names `oop reload`."""
        assert self.curframe is not None
        file = self.curframe.f_code.co_filename
        if self.session.changes.should_report_unloaded_edit(file):
            self.write_lines(
                [f"*** {shorten_path(file)} was edited: `oop reload` lets replays run it"]
            )

    def do_oop(self, arg: str) -> None:
        """Run a command on a job's failing records. `oop` with no argument lists the commands."""
        self.default(self.lastcmd)

    def complete_oop(self, text: str, *args: object) -> list[str]:
        return [
            name
            for name in (*commands.list_command_names(), *replay_plan.REPLAY_EXTENTS)
            if name.startswith(text)
        ]


def _walk_frames(frame: FrameType | None) -> Iterable[FrameType | None]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def install_pdb_mixin(debugger: pdb.Pdb, session: DebugSession) -> None:
    """Add `PdbMixin` to the class of `debugger`, so that the user's pdb subclass still applies."""
    debugger_class = type(debugger)
    debugger.__class__ = type(debugger_class.__name__, (PdbMixin, debugger_class), {})
    debugger.session = session  # type: ignore[attr-defined]
