"""Detects the source edits that the user has made since the failure."""

import ast
import difflib
import gc
import linecache
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from types import FunctionType

from oop_engine.capture.snapshot import Snapshot
from oop_engine.hot_reload import code_patcher
from oop_engine.hot_reload.source_diff import (
    FunctionNode,
    SourceEdit,
    UnsupportedEditError,
    get_source_diff,
    iter_definitions,
    list_bound_names,
)
from oop_engine.introspection import Location, is_library_file, is_user_module
from oop_engine.lineage import shorten_path
from oop_engine.redaction import MASK
from oop_engine.replay.checkout import list_candidate_paths
from oop_engine.replay.frame_builder import (
    is_same_source,
    resolve_source_file,
)
from pytest_oop.debugger.executed_code import ExecutedCode, contains_line


def _read_source(file: str) -> str:
    linecache.cache.pop(file, None)  # The mtime may be too coarse to reveal an edit.
    return "".join(linecache.getlines(file))


def _unmask_source(saved_source: str, current_source: str) -> str:
    """Replace each masked line with the only current line that matches it, since it is no edit."""
    current_lines = set(current_source.split("\n"))

    def unmask_line(line: str) -> str:
        matches = [other for other in current_lines if is_same_source(line, other)]
        return matches[0] if len(matches) == 1 else line

    return "\n".join(unmask_line(ln) if MASK in ln else ln for ln in saved_source.split("\n"))


def record_imported_sources(sources: dict[str, str]) -> None:
    """Add the source of each imported user module to `sources`, before it can be edited."""
    for file in _get_user_modules().keys() - sources.keys():
        sources[file] = "".join(linecache.getlines(file))


def _get_user_modules() -> dict[str, str]:
    files = {
        str(sys.modules[module_name].__file__): module_name
        for module_name in filter(is_user_module, list(sys.modules))
    }
    return {file: name for file, name in files.items() if file.endswith(".py")}


class SourceChanges:
    """Compares the sources of `snapshots` and of imported modules with the files on disk."""

    def __init__(
        self, snapshots: Sequence[Snapshot], imported_sources: dict[str, str] | None = None
    ):
        self.loaded_edits: list[SourceEdit] = []
        """The edits that replays apply."""
        self._saved_sources = {
            file: text for snapshot in snapshots for file, text in snapshot.sources.items() if text
        }
        frames = [frame for snapshot in snapshots for frame in snapshot.stack]
        self._modules_by_file = {f.location.file: f.module for f in frames if f.module}
        self._failing_locations = {frame.location for frame in frames}
        self._call_sites = {op.call_site for snapshot in snapshots for op in snapshot.chain}
        self._imported_sources = {} if imported_sources is None else imported_sources
        self._reported_sources: dict[str, str] = {}
        record_imported_sources(self._imported_sources)

    def should_report_unloaded_edit(self, file: str) -> bool:
        """Return whether `file` has an edit that replays do not run, once for each edit."""
        loaded_sources = (
            self._imported_sources
            | self._saved_sources
            | {edit.file: edit.new_source for edit in self.loaded_edits}
        )
        if file not in loaded_sources or not os.path.isfile(file):
            return False
        source = _read_source(file)
        is_reported = self._reported_sources.get(file) == source
        self._reported_sources[file] = source
        return not (is_reported or is_same_source(loaded_sources[file], source))

    def is_edited(self) -> bool:
        return any(
            os.path.isfile(file) and not is_same_source(old_source, _read_source(file))
            for file, old_source in self._saved_sources.items()
        )

    def read_edits(self, files_without_source: Iterable[str] = ()) -> list[SourceEdit]:
        """Return the old and current source of each known file, whether or not it has changed.

        `files_without_source` are the files whose code was saved without its source.
        """
        edits, modules = {}, _get_user_modules() | self._modules_by_file
        old_sources = dict.fromkeys(files_without_source, "") | self._saved_sources
        for file, old_source in old_sources.items():
            path = next(filter(os.path.isfile, list_candidate_paths(file)), None)
            if path is not None and not (is_library_file(file) and not old_source):
                aliases = (file, resolve_source_file(file, old_source)) if old_source else (file,)
                module = modules.get(file) or modules.get(path, "")
                new_source = _read_source(path)
                base_source = new_source if is_same_source(old_source, new_source) else old_source
                base_source = _unmask_source(base_source, new_source)
                edits[path] = SourceEdit(path, module, base_source, new_source, aliases)
        for file, old_source in self._imported_sources.items():
            if file not in edits and file in modules and os.path.isfile(file):
                edits[file] = SourceEdit(file, modules[file], old_source, _read_source(file))
        return list(edits.values())

    def reload_edits(self, running_locations: Sequence[Location] = ()) -> list[SourceEdit]:
        """Validate the edits on disk by applying and reverting them, and set `loaded_edits`.

        `running_locations` has the location of each frame on the call stack.
        """
        edits = select_effective_edits(self.read_edits())
        for reason in self.iter_ineffective_changes(edits, running_locations):
            raise UnsupportedEditError(reason)
        try:
            code_patcher.apply_edits(edits, is_strict=True).close()
        finally:
            record_imported_sources(self._imported_sources)
        self.loaded_edits = edits
        return edits

    def iter_ineffective_changes(
        self, edits: Sequence[SourceEdit], running_locations: Sequence[Location] = ()
    ) -> Iterator[str]:
        """Yield a reason for each change in `edits` to code whose result the pipeline holds."""
        if not edits:
            return
        executed = ExecutedCode(self.read_edits(), [*running_locations, *self._call_sites])
        for edit in edits:
            diff = get_source_diff(edit)
            running, failing, builders = (
                _find_functions(edit, locations)
                for locations in (running_locations, self._failing_locations, self._call_sites)
            )
            members = [(path, node) for path, node in diff.changed_bindings if path]
            new_methods = [
                ".".join((*path, node.name))
                for path, node in members
                if isinstance(node, FunctionNode)
            ]
            for name in sorted({*diff.changed_functions, *diff.changed_defaults, *new_methods}):
                if name in running:
                    reason = "is running"
                elif name in failing:
                    continue
                elif name in builders:
                    reason = "has built the pipeline already"
                elif _has_closures(edit, name):
                    reason = "has already created its closures"
                elif call_site := executed.call_sites.get((edit.file, name)):
                    reason = f"has already been called at {call_site}"
                else:
                    continue
                yield f"{name} {reason}, so only the functions inside it can change"
            attributes = [node for _, node in members if not isinstance(node, FunctionNode)]
            rebound_names = diff.rebound_names.union(*map(list_bound_names, attributes))
            for name in sorted(rebound_names & executed.read_sites.keys()):
                yield f"the old {name} has already been used at {executed.read_sites[name]}"


def _find_functions(edit: SourceEdit, locations: Collection[Location]) -> set[str]:
    """Return the qualified names of the functions in the old source of `edit` at `locations`."""
    return {
        qualname
        for qualname, node in iter_definitions(ast.parse(edit.old_source))
        for file, line, name in locations
        if name == node.name
        and file in (edit.file, *edit.file_aliases)
        and contains_line(node, line)
    }


def _has_closures(edit: SourceEdit, qualname: str) -> bool:
    """Return whether a closure that the function `qualname` created is alive."""
    files, prefix = (edit.file, *edit.file_aliases), f"{qualname}.<locals>."
    codes = (o.__code__ for o in gc.get_objects() if type(o) is FunctionType and o.__closure__)
    return any(code.co_filename in files and code.co_qualname.startswith(prefix) for code in codes)


def select_effective_edits(candidates: Sequence[SourceEdit]) -> list[SourceEdit]:
    """Return the edited `candidates`, followed by those that import a name that was rebound."""
    edits = [edit for edit in candidates if edit.old_source != edit.new_source]
    list(map(get_source_diff, edits))  # Raises on any syntax error.
    for edit in edits:  # The loop also visits the edits that it appends.
        rebound_names = get_source_diff(edit).rebound_names
        for candidate in candidates if rebound_names else ():
            stale_names = _find_imported_names(candidate.new_source, edit.module, rebound_names)
            if stale_names and not any(
                e.file == candidate.file and e.stale_imports == stale_names for e in edits
            ):
                edits.append(
                    candidate._replace(old_source=candidate.new_source, stale_imports=stale_names)
                )
    return edits


def _find_imported_names(source: str, module: str, names: set[str]) -> tuple[str, ...]:
    basename = module.rpartition(".")[2]
    return tuple(
        alias.asname or alias.name
        for node in (ast.parse(source).body if basename in source else ())
        if isinstance(node, ast.ImportFrom) and str(node.module).rpartition(".")[2] == basename
        for alias in node.names
        if alias.name in names
    )


def format_unified_diff(edits: Sequence[SourceEdit]) -> Iterator[str]:
    for edit in edits:
        name = shorten_path(edit.file)
        old_lines, new_lines = edit.old_source.splitlines(), edit.new_source.splitlines()
        yield from difflib.unified_diff(old_lines, new_lines, name, name, lineterm="")
