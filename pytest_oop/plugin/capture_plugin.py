"""The main plugin object, which applies the options and saves each test's failures."""

import os
import sys
import warnings
from collections import Counter
from collections.abc import Generator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from oop_engine import scope
from oop_engine.driver.action_listener import ActionListener
from pytest_oop.options import OPTIONS, Options, OptionsScope, RawValue
from pytest_oop.plugin.host import PytestHost

if TYPE_CHECKING:
    from oop_engine.driver.action import Action
    from oop_engine.driver.policy_scope import IgnoredRecordScope
    from pytest_oop.artifacts.artifact_store import ArtifactStore
    from pytest_oop.plugin.output_redactor import OutputRedactor
    from pytest_oop.reports.entry_builder import SavedFailure

_CAPTURE_PLUGIN_KEY = pytest.StashKey["CapturePlugin"]()


def read_options(config: pytest.Config) -> Options:
    """Return the options from the command line and the ini file, with absolute paths."""
    raw_options: dict[str, RawValue] = {}
    for name, option in OPTIONS.items():
        cli_value = getattr(config.known_args_namespace, f"oop_{name}", None)
        ini_value = config.getini(f"oop_{name}") if option.has_ini_key else None
        value = cli_value or ini_value
        if option.is_repeatable:
            value = [*(ini_value or ()), *(cli_value or ())]
        elif option.is_path and value:
            base_directory = config.invocation_params.dir if cli_value else config.rootpath
            value = base_directory / os.path.expanduser(value)
        raw_options[name] = value
    try:
        return Options.parse(raw_options, prefix="oop-")
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None


def get_capture_plugin(config: pytest.Config) -> CapturePlugin:
    if _CAPTURE_PLUGIN_KEY not in config.stash:
        config.stash[_CAPTURE_PLUGIN_KEY] = CapturePlugin(config)
        config.add_cleanup(config.stash[_CAPTURE_PLUGIN_KEY].open().close)
    return config.stash[_CAPTURE_PLUGIN_KEY]


def configure_global_capture(config: pytest.Config) -> None:
    from oop_engine.errors import OopError
    from pytest_oop.backends.global_capture import enable_global_capture

    try:
        config.add_cleanup(enable_global_capture(get_capture_plugin(config).options).close)
    except OopError as error:
        raise pytest.UsageError(str(error)) from None


def _is_engine_imported() -> bool:
    return "oop_engine.errors" in sys.modules


class CapturePlugin(OptionsScope, ActionListener):
    """Saves each test's failures as artifacts, and redacts its reports."""

    def __init__(self, config: pytest.Config) -> None:
        super().__init__(read_options(config))
        self.config = config
        self.item: pytest.Item | None = None
        self._ignored_scope: IgnoredRecordScope | None = None
        self._output_redactor: OutputRedactor | None = None
        self._hook_rules_scope = scope.Scope()
        """Applies the rules that `pytest_oop_redact` returned."""
        self._host = PytestHost(
            config, self.options.no_jvm, lambda error: self.save_failures(self.item, error, None)
        )
        config.add_cleanup(scope.HostScope(self._host).open().close)
        config.add_cleanup(lambda: self._hook_rules_scope.close())

    def get_output_redactor(self) -> OutputRedactor:
        """Return the running test's redactor. Once it exists, it redacts all output of the test."""
        from pytest_oop.plugin.output_redactor import OutputRedactor

        self._output_redactor = self._output_redactor or OutputRedactor()
        return self._output_redactor

    def save_failures(
        self,
        node: pytest.Item | pytest.Collector | None,
        error: BaseException | None,
        ignored_scope: IgnoredRecordScope | None,
    ) -> list[SavedFailure]:
        from oop_engine.driver.failures import find_job_failures
        from pytest_oop.reports.entry_builder import save_failures

        if not (find_job_failures(error) or (ignored_scope and ignored_scope.tracker)):
            return []
        owner, root = node.nodeid if node else "session", str(self.config.invocation_params.dir)
        store = None if self._is_duplicate_collection(node) else self.artifact_store
        if store:
            self._clear_artifacts(owner)
        saved_failures = list(
            save_failures(error, ignored_scope, store, owner, self._has_duplicate_stem(node), root)
        )
        for saved_failure in saved_failures:
            failure_source = saved_failure.error or ignored_scope
            self.get_output_redactor().add_redactor(
                saved_failure.redactor, failure_source.failures if failure_source else None
            )
        return saved_failures

    def _is_duplicate_collection(self, node: pytest.Item | pytest.Collector | None) -> bool:
        """Return whether `node` is a collector on an xdist worker other than `gw0`.

        Every worker imports every test module, so only the first one reports collection.
        """
        worker_id = getattr(self.config, "workerinput", {}).get("workerid", "")
        is_other_worker = worker_id.startswith("gw") and worker_id != "gw0"
        return isinstance(node, pytest.Collector) and is_other_worker

    def _clear_artifacts(self, owner: str) -> None:
        """Remove the previous artifacts of `owner`.

        This is not called at setup, so that a skipped or interrupted test keeps its artifacts.
        """
        if self._has_artifacts:
            self.artifact_store.clear_artifacts(owner)

    def pytest_plugin_registered(self, plugin: object) -> None:
        if hasattr(plugin, "pytest_oop_redact"):
            from oop_engine.redaction.secret_names import compile_rules

            rule_lists = self.config.hook.pytest_oop_redact(config=self.config)
            hook_rules = tuple(rule for rules in rule_lists for rule in rules)
            compile_rules(hook_rules)
            previous_scope = self._hook_rules_scope
            self._hook_rules_scope = OptionsScope(Options(redact=hook_rules)).open()
            previous_scope.close()

    def on_action_end(self, action: Action) -> None:
        from oop_engine.driver.policy_scope import IgnoredRecordScope

        self._ignored_scope = self._ignored_scope or IgnoredRecordScope()
        self._ignored_scope.on_action_end(action)
        if action.error is not None:
            self.get_output_redactor().register_failures(action.error.failures)
        elif action.tracker:
            self.get_output_redactor().register_failures(self._ignored_scope.failures)

    def pytest_pycollect_makemodule(self, module_path: Path) -> None:
        self._host.test_files.add(str(module_path))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self.item, self._output_redactor = item, None
        if self._has_artifacts:  # A plugin may run the test again.
            self.artifact_store.start_run(item.nodeid)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        if call.excinfo and _is_engine_imported():
            from pytest_oop.plugin.failure_report import strip_internal_frames

            strip_internal_frames(call)
        report = yield
        ignored_scope = None
        if call.when == "teardown":
            ignored_scope, self._ignored_scope = self._ignored_scope, None
        if call.when == "call" and (not report.skipped or hasattr(report, "wasxfail")):
            self._clear_artifacts(item.nodeid)
        self._finalize_report(item, report, call.excinfo, ignored_scope)
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        """Save the failures of jobs that run while a test module is imported."""
        self._output_redactor = None
        report = yield
        excinfo = getattr(getattr(report, "call", None), "excinfo", None)
        ignored_scope, self._ignored_scope = self._ignored_scope, None
        if (
            report.passed
            and isinstance(collector, pytest.Module)
            and not self._is_duplicate_collection(collector)
        ):
            self._clear_artifacts(collector.nodeid)
        self._finalize_report(collector, report, excinfo, ignored_scope)
        if self._is_duplicate_collection(collector):
            vars(report).pop("oop_entries", None)
        return report

    def _finalize_report(
        self,
        node: pytest.Item | pytest.Collector,
        report: pytest.TestReport | pytest.CollectReport,
        excinfo: pytest.ExceptionInfo[BaseException] | None,
        ignored_scope: IgnoredRecordScope | None,
    ) -> None:
        error = excinfo.value if excinfo and report.failed else None
        if (error or ignored_scope) and _is_engine_imported():
            from pytest_oop.plugin.failure_report import attach_saved_failures

            attach_saved_failures(self, node, report, error, ignored_scope)
        if self._output_redactor is not None:
            if excinfo:
                include_locals = self.config.option.showlocals
                report.longrepr = self._output_redactor.redact_traceback(
                    report.longrepr, excinfo.value, include_locals
                )
            self._output_redactor.redact_output(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._output_redactor is not None and isinstance(report, pytest.SubtestReport):
            self._output_redactor.redact_subtest(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage) -> None:
        if self._output_redactor is not None:
            text = str(warning_message.message)
            if (masked_text := self._output_redactor.mask_text(text)) != text:
                warning_message.message = masked_text

    @cached_property
    def _artifact_directory(self) -> Path:
        return self.config.invocation_params.dir / self.options.dir

    @property
    def _has_artifacts(self) -> bool:
        return "artifact_store" in vars(self) or self._has_previous_artifacts

    @cached_property
    def _has_previous_artifacts(self) -> bool:
        return os.path.isdir(self._artifact_directory)

    @cached_property
    def artifact_store(self) -> ArtifactStore:
        from pytest_oop.artifacts.artifact_store import ArtifactStore

        return ArtifactStore(self._artifact_directory)

    def _has_duplicate_stem(self, node: pytest.Item | pytest.Collector | None) -> bool:
        """Return whether another collected test has the same artifact file stem as `node`."""
        from pytest_oop.artifacts.artifact_store import build_file_stem

        if not isinstance(node, pytest.Item):
            return False
        if not hasattr(self, "_stem_counts"):
            self._stem_counts = Counter(
                build_file_stem(item.nodeid).lower() for item in node.session.items
            )
        return self._stem_counts[build_file_stem(node.nodeid).lower()] > 1
