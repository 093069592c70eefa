"""The pytest entry point. It runs in every suite, so it defers imports until they are needed."""

from collections.abc import Generator

import pytest


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    # Skip assertion rewriting of this distribution: without a bytecode cache, every run repeats it.
    modules_to_rewrite: set[str] = getattr(pluginmanager.rewrite_hook, "_must_rewrite", set())
    modules_to_rewrite -= {
        name for name in modules_to_rewrite if name.startswith(("pytest_oop", "oop_engine"))
    }

    from pytest_oop import options

    group = parser.getgroup("oop", "failing records in data pipelines")
    group.addoption("--oop", action="store_true", help="also capture in the suite's own sessions")
    parser.addini("oop", "always run as with --oop", "bool")
    options.add_options(group.addoption, "oop-")
    for name, option in options.OPTIONS.items():
        if option.has_ini_key:
            ini_type = (
                "linelist" if option.is_repeatable else "string" if option.metavar else "bool"
            )
            parser.addini(f"oop_{name}", option.help, ini_type)  # type: ignore[arg-type]


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    from pytest_oop.plugin import hooks

    pluginmanager.add_hookspecs(hooks)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    """Enable capture early: a `conftest.py` may import PySpark or create a context on import."""
    from pytest_oop.options import OPTIONS, expand_implicit_values, format_flag

    known_args = early_config.known_args_namespace
    vars(known_args).update(
        {
            f"oop_{name}": option.implicit_value
            for name, option in OPTIONS.items()
            if option.implicit_value and format_flag(name, "oop-") in args
        }
    )
    args[:] = expand_implicit_values(args, "oop-")
    no_jvm = known_args.oop_no_jvm or early_config.getini("oop_no_jvm")
    should_check = known_args.oop_check or early_config.getini("oop_check")
    has_capture_flag = known_args.oop or known_args.oop_debug or known_args.oop_live
    if no_jvm or should_check or has_capture_flag or early_config.getini("oop"):
        from pytest_oop.plugin.capture_plugin import configure_global_capture

        configure_global_capture(early_config)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    """Disable or reject xdist when debugging, as `--pdb` does: its workers have no terminal."""
    process_count = getattr(config.option, "numprocesses", None)
    if process_count and (config.option.oop_debug or config.option.oop_live):
        if process_count not in ("auto", "logical"):
            raise pytest.UsageError("--oop-debug cannot be combined with -n; use -n0 or -nauto")
        config.option.numprocesses = 0
    return (yield)


def pytest_configure(config: pytest.Config) -> None:
    from pytest_oop.plugin import fixtures, markers
    from pytest_oop.plugin.capture_plugin import get_capture_plugin
    from pytest_oop.plugin.terminal_summary import SummaryPlugin

    plugin = get_capture_plugin(config)
    config.pluginmanager.register(plugin, "oop-run")
    config.pluginmanager.register(fixtures.FixturePlugin(config, plugin.options), "oop-fixtures")
    config.pluginmanager.register(markers.MarkerPlugin(config, plugin.options), "oop-marks")
    config.pluginmanager.register(SummaryPlugin(config, plugin.options), "oop-summary")
    if plugin.options.reorder is not None:
        from pytest_oop.plugin.reorder import ReorderPlugin

        config.pluginmanager.register(ReorderPlugin(config, plugin.options.reorder), "oop-reorder")
    if plugin.options.check:
        from pytest_oop.plugin.aggregation_check import AggregationCheckPlugin

        config.pluginmanager.register(AggregationCheckPlugin(config), "oop-check")
    if plugin.options.inspect is not None:
        from pytest_oop.plugin.inspector import InspectorPlugin

        config.pluginmanager.register(InspectorPlugin(plugin.options.inspect), "oop-inspect")
    if plugin.options.debug or config.getoption("usepdb", False):
        from pytest_oop.plugin.pdb_integration import register_debugger_plugins

        register_debugger_plugins(config, plugin)
