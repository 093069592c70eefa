"""Declares the options once for pytest's command line, its ini file, `Harness` and the CLI."""

import os
import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, NamedTuple, SupportsIndex, get_type_hints

from oop_engine.scope import Scope, Settings

type RawValue = str | float | os.PathLike[str] | Sequence[str] | None
"""Text from a command line or an ini file, or the value of a keyword argument of `Harness`."""


def _parse_count(value: RawValue) -> int:
    if isinstance(value, str) and value.isdecimal():
        return int(value)
    if isinstance(value, SupportsIndex) and not isinstance(value, bool) and int(value) >= 0:
        return int(value)
    raise ValueError(f"must be a non-negative integer, got {value!r}")


def _parse_seconds(value: RawValue) -> float:
    with suppress(ValueError):
        if isinstance(value, str | int | float) and 0 <= float(value) <= threading.TIMEOUT_MAX:
            return float(value)
    raise ValueError(f"must be a non-negative number of seconds, got {value!r}")


def _parse_switch(value: RawValue) -> bool | None:
    """Return the boolean that `value` is or names, or `None` if it is anything else."""
    if isinstance(value, str):
        return {"true": True, "false": False}.get(value.lower())
    return value if isinstance(value, bool) else None


def _parse_seed(value: RawValue) -> int | None:
    is_enabled = _parse_switch(value)
    if is_enabled or (isinstance(value, str) and value.lower() == "random"):
        return int.from_bytes(os.urandom(2))
    return _parse_count(value) if is_enabled is None else None


def _parse_port(value: RawValue) -> int | None:
    if (is_enabled := _parse_switch(value)) is not None:
        return 0 if is_enabled else None
    with suppress(ValueError):
        if (port := _parse_count(value)) <= 65535:
            return port
    raise ValueError(f"must be a port from 0 to 65535, got {value!r}")


def _parse_path(value: RawValue) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"must be a path, got {value!r}")
    return os.fspath(value)


def _parse_records_mode(value: RawValue) -> RawValue:
    if value not in ("show", "hide"):
        raise ValueError(f"must be one of show, hide, got {value!r}")
    return value


def _parse_ignore_limit(value: RawValue) -> str:
    from oop_engine.capture.policy import Policy

    Policy.parse_limit(limit := str(value))
    return limit


def _parse_lines(value: RawValue) -> list[str]:
    if not isinstance(value, Iterable):
        raise ValueError(f"must be a string or a list of strings, got {value!r}")
    return [value] if isinstance(value, str) else list(value)


def _parse_redaction_rules(value: RawValue) -> tuple[str, ...]:
    from oop_engine.redaction.secret_names import compile_rules

    rules = [
        rule
        for line in _parse_lines(value)
        for rule in (re.split(r"[\s,]+", line) if re.fullmatch(r"[!\w\s,-]+", line) else [line])
    ]
    compile_rules(rules)
    return tuple(filter(None, rules))


def _parse_spark_conf(value: RawValue) -> tuple[tuple[str, str], ...]:
    pairs = [re.split(r"\s*[=:]\s*|\s+", line, maxsplit=1) for line in _parse_lines(value)]
    for pair in pairs:
        if len(pair) != 2:
            raise ValueError(f"expected name=value on each line, got {pair[0]!r}")
    return tuple((name, setting) for name, setting in pairs)


class OptionSpec(NamedTuple):
    """How a field of `Options` is given and parsed."""

    help: str
    metavar: str | None = None
    """`None` for a boolean flag."""
    converter: Callable[[RawValue], object] = lambda value: value
    is_repeatable: bool = False
    has_ini_key: bool = True
    is_script_option: bool = True
    """Whether the option applies outside pytest, in `pytest-oop run`."""
    implicit_value: str | None = None
    """The value to use if the flag has no `=VALUE`."""

    @property
    def is_path(self) -> bool:
        return self.converter is _parse_path


class Options(NamedTuple):
    """The parsed options. A field that is `None` inherits the enclosing scope's setting."""

    debug: Annotated[
        bool, OptionSpec("open the debugger where a job's failure fails a test", has_ini_key=False)
    ] = False
    live: Annotated[
        bool,
        OptionSpec(
            "--debug, but pause the failing job so that it can be fixed and resumed",
            has_ini_key=False,
        ),
    ] = False
    no_jvm: Annotated[
        bool, OptionSpec("run the suite's own PySpark code on the embedded engine and Sail")
    ] = False
    backend: Annotated[
        str,
        OptionSpec(
            "the backend of the fixtures: local, spark, sail or both",
            "NAME",
            is_script_option=False,
        ),
    ] = "local"
    master: Annotated[
        str | None,
        OptionSpec(
            "the Spark master or sc:// server behind the fixtures", "URL", is_script_option=False
        ),
    ] = None
    spark_conf: Annotated[
        tuple[tuple[str, str], ...],
        OptionSpec(
            "a Spark configuration property for the fixtures",
            "NAME=VALUE",
            _parse_spark_conf,
            is_repeatable=True,
            is_script_option=False,
        ),
    ] = ()
    workers: Annotated[
        int | None, OptionSpec("worker processes; 0 runs tasks in this process", "N", _parse_count)
    ] = None
    ignore: Annotated[
        str | None,
        OptionSpec(
            "ignore failing records up to a limit, as in 1% or 25", "LIMIT", _parse_ignore_limit
        ),
    ] = None
    first_failure: Annotated[bool | None, OptionSpec("stop a job at its first failure")] = None
    search_timeout: Annotated[
        float | None,
        OptionSpec(
            "the time limit of the search for a DataFrame's failing rows (default: 30; 0: off)",
            "SECONDS",
            _parse_seconds,
        ),
    ] = None
    reorder: Annotated[
        int | None,
        OptionSpec(
            "vary every order that Spark leaves unspecified",
            "SEED",
            _parse_seed,
            implicit_value="random",
        ),
    ] = None
    inspect: Annotated[
        int | None,
        OptionSpec(
            "serve a live page on the running jobs", "PORT", _parse_port, implicit_value="0"
        ),
    ] = None
    window: Annotated[
        int | None,
        OptionSpec("records to save around a failing one (default: 20)", "N", _parse_count),
    ] = None
    dir: Annotated[
        str, OptionSpec("the artifact directory (default: oop-artifacts)", "DIR", _parse_path)
    ] = "oop-artifacts"
    html: Annotated[
        str | None, OptionSpec("write an HTML report of the failing records", "FILE", _parse_path)
    ] = None
    json: Annotated[
        str | None, OptionSpec("write a JSON report of the failing records", "FILE", _parse_path)
    ] = None
    records: Annotated[
        str | None,
        OptionSpec("'hide' keeps values out of all output", "show|hide", _parse_records_mode),
    ] = None
    redact: Annotated[
        tuple[str, ...],
        OptionSpec(
            "a field name or regular expression to redact too",
            "RULE",
            _parse_redaction_rules,
            is_repeatable=True,
        ),
    ] = ()
    check: Annotated[
        bool,
        OptionSpec(
            "--oop, and fail a test whose aggregations depend on order", is_script_option=False
        ),
    ] = False

    @classmethod
    def parse(cls, raw_options: Mapping[str, RawValue], prefix: str) -> Options:
        """Convert `raw_options`. Raise `ValueError` for an invalid one, naming it with `prefix`."""
        values = dict(cls._field_defaults)
        for name, value in raw_options.items():
            if value not in (None, "", [], ()):
                try:
                    values[name] = OPTIONS[name].converter(value)
                except ValueError as error:
                    raise ValueError(f"{format_flag(name, prefix)}: {error}") from None
        options = cls(**values)
        if options.no_jvm and options.backend in ("spark", "both"):
            raise ValueError(f"--{prefix}no-jvm conflicts with --{prefix}backend={options.backend}")
        return options._replace(debug=options.debug or options.live)


OPTIONS: dict[str, OptionSpec] = {
    name: annotation.__metadata__[0]
    for name, annotation in get_type_hints(Options, include_extras=True).items()
}


class OptionsScope(Scope):
    """Overrides the enclosing settings with `options`."""

    def __init__(self, options: Options) -> None:
        self.options = options

    def override_settings(self, settings: Settings) -> Settings:
        options = self.options
        return settings._replace(
            worker_count=_coalesce(options.workers, settings.worker_count),
            should_stop_at_first_failure=_coalesce(
                options.first_failure, settings.should_stop_at_first_failure
            ),
            search_timeout_seconds=_coalesce(
                options.search_timeout, settings.search_timeout_seconds
            ),
            window_size=_coalesce(options.window, settings.window_size),
            # The outer seed wins, since it is the one that a failure's report prints.
            reorder_seed=_coalesce(settings.reorder_seed, options.reorder),
            redaction_rules=settings.redaction_rules + options.redact,
            should_hide_records=settings.should_hide_records or options.records == "hide",
        )


def _coalesce[T](value: T | None, default: T) -> T:
    return default if value is None else value


def format_flag(name: str, prefix: str) -> str:
    return f"--{prefix}{name.replace('_', '-')}"


def expand_implicit_values(arguments: Iterable[str], prefix: str) -> list[str]:
    """Return `arguments` with `=VALUE` appended to each bare flag that has an implicit value.

    Otherwise argparse would consume a path that follows the flag as its value.
    """
    flags = {
        format_flag(name, prefix): f"{format_flag(name, prefix)}={option.implicit_value}"
        for name, option in OPTIONS.items()
        if option.implicit_value
    }
    return [flags.get(argument, argument) for argument in arguments]


def add_options(
    add_argument: Callable[..., object], prefix: str, options: Mapping[str, OptionSpec] = OPTIONS
) -> None:
    """Call `add_argument`, which has argparse's signature, for each of `options`."""
    for name, option in options.items():
        value_kwargs = {
            "action": "append" if option.is_repeatable else "store",
            "metavar": option.metavar,
        }
        if option.implicit_value:
            value_kwargs |= {"nargs": "?", "const": option.implicit_value}
        add_argument(
            format_flag(name, prefix),
            dest=f"oop_{name}",
            help=option.help.replace("%", "%%"),
            **(value_kwargs if option.metavar else {"action": "store_true"}),
        )
