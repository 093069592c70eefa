"""The `debug` and `replay` commands, which unpickle an artifact's values."""

import os
import pdb
import pkgutil
import sys
import traceback
from argparse import Namespace

from oop_engine.driver.failure_message import format_failure_message
from oop_engine.driver.manifest import Manifest, restore_failures
from oop_engine.errors import OopError
from oop_engine.host import TerminalHost
from oop_engine.replay.checkout import current_checkout, find_checkout
from oop_engine.replay.runner import ReplayOptions, replay_snapshot
from oop_engine.scope import HostScope
from oop_engine.text_format import escape_text
from oop_engine.values.value_repr import format_repr
from pytest_oop.artifacts import archive
from pytest_oop.artifacts.load_warnings import list_load_warnings
from pytest_oop.debugger import post_mortem, recheck
from pytest_oop.debugger.debug_session import NO_FUNCTION_MESSAGE, DebugSession


def debug_artifact(arguments: Namespace) -> int:
    manifest = open_artifact_in_checkout(arguments.file)
    try:
        debugger_class = pkgutil.resolve_name(arguments.pdbcls) if arguments.pdbcls else pdb.Pdb
    except (ImportError, AttributeError, ValueError) as error:
        raise OopError(f"--pdbcls: cannot import {arguments.pdbcls!r}: {error}") from None
    if not (isinstance(debugger_class, type) and issubclass(debugger_class, pdb.Pdb)):
        raise OopError(f"--pdbcls: {arguments.pdbcls!r} is not a subclass of pdb.Pdb")
    load_warnings = list_load_warnings(manifest, manifest.groups[0].first_snapshot)
    notes = "".join(f"\nnote: {warning}" for warning in load_warnings)
    with HostScope(TerminalHost(debugger_class)):
        post_mortem.start_post_mortem(
            restore_failures(manifest), None, format_failure_message(manifest) + notes
        )
    return 0


def replay_artifact(arguments: Namespace) -> int:
    """Replay a saved failure. Without `--current` its error is uncaught, so an IDE stops on it."""
    failures = restore_failures(open_artifact_in_checkout(arguments.file))
    if all(group.is_raised_by_spark for group in failures.groups):
        raise OopError(NO_FUNCTION_MESSAGE)
    options = ReplayOptions(arguments.allow_side_effects, "pass --allow-side-effects")
    if arguments.current:
        rechecker = recheck.RecordRechecker(failures, options)
        print(*map(escape_text, rechecker.format_report()), sep="\n")
        return 0 if rechecker.is_fixed else 1
    # The default hook would quote the current file, not the saved source.
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = traceback.print_exception
    session = DebugSession(failures)
    session.select_failure(arguments.select)
    snapshot = session.selected.snapshot
    if snapshot.record and snapshot.record.is_redacted:
        print("Secrets were redacted from this record, which may change the result.")
    try:
        result = replay_snapshot(snapshot, options)
    except SystemExit as system_exit:  # Uncaught, it would print nothing and might exit with 0.
        traceback.print_exception(system_exit)
        return 1
    print(escape_text(f"{snapshot.operator.name} returned {format_repr(result)}"))
    return 0


def open_artifact_in_checkout(file: str) -> Manifest:
    """Return the manifest of `file`, after entering the local checkout of the code that failed.

    The working directory and `sys.path` become the counterparts of those that the job had.
    """
    manifest = archive.read_artifact(file, with_pickles=True)
    if not manifest.groups:
        raise OopError(f"{file} has no failing record; `pytest-oop show` prints its explanation")
    frames = (frame for group in manifest.groups for frame in group.first_snapshot.stack)
    user_files = {frame.location.file for frame in frames if not frame.is_library}
    checkout = find_checkout(manifest.root_directory, {*manifest.sources, *user_files})
    current_checkout.set(checkout)
    initial_directory = os.getcwd()
    root = checkout and checkout.relocate_path(manifest.root_directory)
    if root and root != initial_directory and os.path.isdir(root):
        print(escape_text(f"pytest-oop: using the code in {root}"), file=sys.stderr)
        os.chdir(root)
    # The checkout goes first, since an editable install may point at another one.
    local_paths: list[str] = []
    other_paths = [os.getcwd(), initial_directory]
    for entry in manifest.import_path:
        path = checkout and checkout.relocate_path(os.path.join(manifest.root_directory, entry))
        (local_paths if path else other_paths).append(path or os.path.abspath(entry))
    sys.path[:] = dict.fromkeys([*local_paths, *sys.path, *other_paths])
    return manifest
