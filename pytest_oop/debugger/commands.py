"""The `oop` debugger commands. Each handler returns whether to exit the prompt."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from oop_engine.capture.error_handler import SKIP
from oop_engine.errors import OopError
from oop_engine.lineage import shorten_path
from pytest_oop.debugger import replay_plan
from pytest_oop.debugger.command_output import (
    MAX_LISTED_RECORDS,
    format_failure_list,
    format_pipeline,
    format_selected_record,
    format_trial_results,
    format_variable_diff,
)
from pytest_oop.debugger.source_changes import format_unified_diff

if TYPE_CHECKING:
    from pytest_oop.debugger.paused_job import PausedJob
    from pytest_oop.debugger.pdb_mixin import PdbMixin

type CommandHandler = Callable[[PdbMixin, str], bool | None]

_COMMANDS: dict[str, tuple[str, str, CommandHandler]] = {}


def _register_command(usage: str, summary: str) -> Callable[[CommandHandler], CommandHandler]:
    def register_handler(command: CommandHandler) -> CommandHandler:
        _COMMANDS[usage.split()[0]] = usage, summary, command
        return command

    return register_handler


def list_command_names() -> list[str]:
    return list(_COMMANDS)


def run_command(prompt: PdbMixin, name: str, argument: str) -> bool:
    if name not in _COMMANDS:
        raise OopError(f"unknown command `oop {name}`; `oop` lists the commands")
    usage, _, command = _COMMANDS[name]
    if (argument and " " not in usage) or (not argument and usage.split()[-1].isupper()):
        raise OopError(f"usage: oop {usage}")
    return bool(command(prompt, argument))


@_register_command("record", "the record, where it came from, and the operator")
def _show_record(prompt: PdbMixin, argument: str) -> None:
    prompt.write_lines(format_selected_record(prompt.session))


@_register_command("pipeline", "the steps, with the record's value before each")
def _show_pipeline(prompt: PdbMixin, argument: str) -> None:
    if prompt.is_replaying:
        raise OopError("`oop pipeline` reruns operators, so it is unavailable during a replay")
    prompt.write_lines(format_pipeline(prompt.session))


@_register_command("failures", "the groups and their records, numbered")
def _show_failures(prompt: PdbMixin, argument: str) -> None:
    prompt.write_lines(format_failure_list(prompt.session))


@_register_command("select N", "select failure number N")
def _select_failure(prompt: PdbMixin, argument: str) -> bool:
    prompt.session.select_failure(int(argument) if argument.isdecimal() else 0)
    prompt.write_lines(format_selected_record(prompt.session))
    return prompt.exit_prompt(lambda: True)


@_register_command("diff", "the variables that differ within this group")
def _show_variable_diff(prompt: PdbMixin, argument: str) -> None:
    prompt.write_lines(format_variable_diff(prompt.session))


@_register_command("try EXPR", "evaluate a Column, or SQL in a string, on the failing rows")
def _try_expression(prompt: PdbMixin, argument: str) -> None:
    live_step, group = prompt.session.live_step, prompt.session.selected.group
    if live_step is None or group.details.schema is None:
        raise OopError(
            "`oop try` needs rows on which Spark itself failed the job, and their session: "
            "run the test again with --oop-debug"
        )
    rows = group.rows
    ranges = [range(index, index + 1) for index in range(min(len(rows), MAX_LISTED_RECORDS))]
    *row_results, overall_result = live_step.try_expression(
        _evaluate_expression(prompt, argument),
        rows,
        group.details.schema,
        [*ranges, range(len(rows))],
    )
    prompt.write_lines(format_trial_results(group, row_results, overall_result))


@_register_command(
    "replay [failing|window|partition]", "run the operator again, and stop at its first line"
)
def _start_replay(prompt: PdbMixin, argument: str) -> bool:
    if argument and argument not in replay_plan.REPLAY_EXTENTS:
        raise OopError("usage: oop replay [failing|window|partition]")
    return prompt.start_replay(argument or "record")


def _require_replay(prompt: PdbMixin) -> None:
    if not prompt.is_replaying:
        raise OopError("no replay is running: start one with `oop replay`")


@_register_command("next-record", "continue to this operator's next record")
def _run_to_next_record(prompt: PdbMixin, argument: str) -> bool:
    _require_replay(prompt)
    return prompt.run_until(
        lambda current, call: call.operator is current.operator and call != current
    )


@_register_command("next-op", "continue to the next operator")
def _run_to_next_operator(prompt: PdbMixin, argument: str) -> bool:
    _require_replay(prompt)
    return prompt.run_until(lambda current, call: call.operator is not current.operator)


@_register_command("result", "continue to the end of the replay, and show its output")
def _run_to_result(prompt: PdbMixin, argument: str) -> bool:
    if prompt.is_replaying:
        return prompt.run_until(None)
    return prompt.start_replay("record", should_stop=False)


@_register_command("side-effects [on|off]", "let replays use the real files, network and databases")
def _set_side_effects(prompt: PdbMixin, argument: str) -> None:
    if argument not in ("", "on", "off"):
        raise OopError("usage: oop side-effects [on|off]")
    if argument:
        prompt.session.allow_side_effects = argument == "on"
    state = "allowed" if prompt.session.allow_side_effects else "refused"
    prompt.write_lines([f"Side effects are {state} in the next replay."])


@_register_command("changes", "show what has been edited since the failure")
def _show_changes(prompt: PdbMixin, argument: str) -> None:
    prompt.write_lines(
        list(format_unified_diff(prompt.session.changes.read_edits())) or ["Nothing has changed."]
    )


@_register_command("reload", "let replays run the edited code")
def _reload_code(prompt: PdbMixin, argument: str) -> bool:
    prompt.session.require_python_function()
    return _run_after_replay(prompt, lambda: _load_edits(prompt), should_reopen=True)


def _load_edits(prompt: PdbMixin) -> None:
    session = prompt.session
    session.rebuild_frames()  # The frames must show the saved source, not the edited file.
    # Keep fresh copies of the job's functions alive, so that the edits are validated against them.
    function_copies = replay_plan.plan_replay(session.failures, session.selected.snapshot, "record")
    edits = session.changes.reload_edits(
        session.paused_job.list_running_locations() if session.paused_job else ()
    )
    del function_copies
    files = ", ".join(dict.fromkeys(shorten_path(edit.file) for edit in edits))
    prompt.write_lines([f"Reloaded {files}." if edits else "Nothing has changed."])


def _run_after_replay(prompt: PdbMixin, callback: Callable[[], None], should_reopen: bool) -> bool:
    """Exit the prompt and call `callback`. A running replay ends first, to revert its edits.

    The prompt reopens if `should_reopen` is true or `callback` raises `OopError`.
    """

    def try_callback() -> bool:
        try:
            callback()
        except OopError as error:
            prompt.error(f"refused: {error}")
            return True
        return should_reopen

    return prompt.exit_prompt(try_callback)


def _require_paused_job(prompt: PdbMixin) -> PausedJob:
    if prompt.session.paused_job is None:
        raise OopError(
            "no job is held: this command needs --oop-live, and a job that failed in a function"
        )
    return prompt.session.paused_job


def _resume_job(prompt: PdbMixin, callback: Callable[[PausedJob], None]) -> bool:
    paused_job = _require_paused_job(prompt)
    return _run_after_replay(prompt, lambda: callback(paused_job), should_reopen=False)


@_register_command(
    "commit [all]", "send the edits to the workers, and rerun the failed partitions, or all"
)
def _commit_edits(prompt: PdbMixin, argument: str) -> bool:
    if argument not in ("", "all"):
        raise OopError("usage: oop commit [all]")

    def load_and_commit(paused_job: PausedJob) -> None:
        _load_edits(prompt)
        paused_job.commit_edits(prompt.session.changes.loaded_edits, rerun_all=bool(argument))

    return _resume_job(prompt, load_and_commit)


@_register_command("skip [all]", "drop this record, or all that failed, and resume")
def _skip_records(prompt: PdbMixin, argument: str) -> bool:
    if argument not in ("", "all"):
        raise OopError("usage: oop skip [all]")
    selected = prompt.session.selected
    failed_record = None if argument else selected.failed_record
    groups = prompt.session.groups
    return _resume_job(prompt, lambda job: job.replace_records(groups, failed_record, SKIP))


@_register_command("repair EXPR", "use this in place of the record, and resume")
def _repair_record(prompt: PdbMixin, argument: str) -> bool:
    _require_paused_job(prompt)
    replacement = _evaluate_expression(prompt, argument)
    groups, failed_record = prompt.session.groups, prompt.session.selected.failed_record
    return _resume_job(prompt, lambda job: job.replace_records(groups, failed_record, replacement))


@_register_command("connect NAME", "make a placeholder a proxy for the real object on its worker")
def _connect_placeholder(prompt: PdbMixin, argument: str) -> None:
    _require_paused_job(prompt).connect_placeholder(_evaluate_expression(prompt, argument))
    prompt.write_lines([f"{argument} is now the real object: operations on it run on the worker."])


def _evaluate_expression(prompt: PdbMixin, expression: str) -> object:
    frame = prompt.curframe
    assert frame is not None
    try:
        return eval(expression, frame.f_globals, frame.f_locals)
    except Exception as error:
        raise OopError(f"{type(error).__name__}: {error}") from None


@_register_command("help", "this list; `step` or `next` at a failure starts a replay too")
def _show_help(prompt: PdbMixin, argument: str) -> None:
    width = max(len(usage) for usage, _, _ in _COMMANDS.values())
    prompt.write_lines(
        f"oop {usage:<{width}}  {summary}" for usage, summary, _ in _COMMANDS.values()
    )
