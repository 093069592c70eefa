"""Generates a pytest module that calls each failing function on its failing records."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import PurePosixPath
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

from oop_engine.api.mapreduce import ReduceFunction
from oop_engine.capture.error_handler import HandledFunction
from oop_engine.capture.operators import CombinerFunction, Operator, OperatorKind
from oop_engine.driver.failure_message import format_error, format_frame_location, format_origin
from oop_engine.driver.manifest import Manifest, SavedGroup
from oop_engine.introspection import get_signature
from oop_engine.text_format import escape_text, format_count, truncate_text
from oop_engine.values.placeholders import Placeholder
from oop_engine.values.saved_value import SavedValue, get_type_name, restore_value
from pytest_oop.testgen.expression_writer import (
    ExpressionWriter,
    ImportReference,
    UnrepresentableValueError,
)
from pytest_oop.testgen.row_test import format_dataframe_statements, is_dataframe_transformation

MAX_RECORDS_PER_TEST = 20
"""The limit on distinct records in the test of one group."""
MAX_RECORD_SOURCE_LENGTH = 100_000
"""The limit on the characters of one record's expression."""

_REDACTED_WARNING = "secrets were redacted from this record, so it may behave differently"


class RegressionTest(NamedTuple):
    source: str | None
    """`None` if no group could be made into a test."""
    warnings: list[str]
    """Which groups and records were omitted or changed, and why."""


class _InterceptedCall(Exception):
    """Raised instead of calling the user's function, to record the arguments of the call."""

    def __init__(
        self, function: Any, args: tuple[object, ...], keywords: dict[str, object]
    ) -> None:
        arguments = [*args, *keywords.values()]
        self.function = function
        self.values = [
            list(argument) if isinstance(argument, Iterator) else argument for argument in arguments
        ]
        self.argument_templates = [
            (f"{name}=" if name else "") + ("iter({})" if isinstance(argument, Iterator) else "{}")
            for name, argument in zip([""] * len(args) + [*keywords], arguments, strict=True)
        ]
        """For each value, the format string of its argument, such as `key=iter({})`."""


def generate_regression_test(manifest: Manifest) -> RegressionTest:
    """Return the tests for `manifest`. This unpickles its functions, but does not call them."""
    writer = _RegressionTestWriter(manifest)
    tests = []
    for number, group in enumerate(manifest.groups, 1):
        label = f"[{number}] {group.first_snapshot.operator.name}"
        try:
            tests.append(writer.format_test(group, label))
        except UnrepresentableValueError as error:
            writer.warnings.append(f"{label}: no test can be made: {error}")
    warnings = [escape_text(warning) for warning in dict.fromkeys(writer.warnings)]
    if not tests:
        return RegressionTest(None, warnings)
    header = [
        _format_comment(f"The records that went wrong in {manifest.test}."),
        *writer.format_imports(tests),
    ]
    sections = ["\n\n".join(header), *writer.expression_writer.definitions, *tests]
    return RegressionTest("\n\n\n".join(sections) + "\n", warnings)


class _RegressionTestWriter:
    """Formats one test for each group of `manifest`, and collects imports and warnings."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self.expression_writer = ExpressionWriter(
            ("record", "records", "fields", "rows", "failing_df"), _find_script_module(manifest)
        )
        self.warnings: list[str] = []
        self._test_names: list[str] = []

    def format_imports(self, tests: Sequence[str]) -> Iterator[str]:
        """Yield the import sections: standard library, pytest, and other modules."""
        lines = sorted(self.expression_writer.imports, key=lambda line: (line[0] == "f", line))
        non_stdlib_lines = [
            line for line in lines if re.split(r"[ .]", line)[1] not in sys.stdlib_module_names
        ]
        for section in (
            [line for line in lines if line not in non_stdlib_lines],
            ["import pytest"] if any("pytest." in test for test in tests) else [],
            non_stdlib_lines,
        ):
            if section:
                yield "\n".join(section)

    def format_test(self, group: SavedGroup, label: str) -> str:
        saved_operator = group.first_snapshot.operator
        if saved_operator.kind in OperatorKind.SPARK_KINDS:
            return self._format_row_test(group, label)
        is_user_reduce = saved_operator.function.type_name == get_type_name(ReduceFunction)
        if saved_operator.is_builtin and not is_user_reduce:
            raise UnrepresentableValueError(
                "the failure is in the engine's own step, not in a user function"
            )
        function, parameter = self._resolve_function(group), restore_value(saved_operator.parameter)
        operator = Operator(
            saved_operator.kind,
            saved_operator.name,
            _install_interceptor(function),
            saved_operator.id,
            saved_operator.call_site,
            _install_interceptor(parameter),
        )

        cases: dict[str, str] = {}
        errors = []
        for origin, value in self._iter_inputs(group):
            try:
                call = _intercept_call(
                    operator, value, _has_window(group), group.first_snapshot.partition
                )
                if not cases:
                    parameters, statement = self._format_body(call, group)
                arguments = self._format_arguments(call)
            except UnrepresentableValueError as error:
                errors.append(error)
                continue
            comment = f"  # {_REDACTED_WARNING}" if value.is_redacted else ""
            cases.setdefault(
                arguments, f"pytest.param({arguments}, id={escape_text(repr(origin))}),{comment}"
            )
            if value.is_redacted:
                self.warnings.append(f"{label}, {origin}: {_REDACTED_WARNING}")
            if len(cases) == MAX_RECORDS_PER_TEST:
                break
        if not cases:
            raise errors[0]
        if errors:
            self.warnings.append(
                f"{label}: left out {format_count(len(errors), 'record')}: {errors[0]}"
            )

        return "\n".join(
            [
                *map(_format_comment, self._iter_comment_lines(group, len(cases))),
                f'@pytest.mark.parametrize(\n    "{parameters}",\n    [',
                *(f"        {case}" for case in cases.values()),
                "    ],\n)",
                f"def {self._generate_test_name(group)}({parameters}):",
                f"    {statement}",
            ]
        )

    def _format_row_test(self, group: SavedGroup, label: str) -> str:
        if group.details.schema is None:
            raise UnrepresentableValueError("no failing row was identified")
        row_lines = []
        for origin, value in islice(self._iter_inputs(group), MAX_RECORDS_PER_TEST):
            row = restore_value(value)
            values = self.expression_writer.format_expression(
                tuple(row) if isinstance(row, tuple) else row
            )
            comment = f"{origin}, redacted" if value.is_redacted else origin
            row_lines.append(f"{values},  {_format_comment(comment)}")
            if value.is_redacted:
                self.warnings.append(f"{label}: rows marked as redacted may behave differently")
        statements = [
            *format_dataframe_statements(self.expression_writer, group.details.schema, row_lines),
            *self._format_step_call(group, label),
        ]
        return "\n".join(
            [
                *map(_format_comment, self._iter_comment_lines(group, len(row_lines))),
                f"def {self._generate_test_name(group)}(oop_spark):",
                *(f"    {statement}" for statement in statements),
            ]
        )

    def _format_step_call(self, group: SavedGroup, label: str) -> list[str]:
        """Return the lines that apply the step of `group` to `failing_df`, or that ask for them."""
        frame, step_name = group.user_frame, group.first_snapshot.operator.name
        source = self.manifest.sources.get(frame.location.file, "")
        if frame.module and is_dataframe_transformation(source, frame.location):
            with suppress(UnrepresentableValueError):
                function = ImportReference(frame.module, frame.location.function)
                return [
                    _format_comment(
                        f"These rows are the input of {step_name}, not of any earlier step."
                    ),
                    f"{self.expression_writer.format_expression(function)}(failing_df).collect()",
                ]
        instruction = f"replace this line with code that applies {step_name} to failing_df"
        self.warnings.append(
            f"{label}: {frame.location.function} is not an importable function of one DataFrame, "
            "so complete the last line of the test"
        )
        return [f"pytest.fail({self.expression_writer.format_expression(instruction)})"]

    def _resolve_function(self, group: SavedGroup) -> object:
        """Return the function of `group`, or a reference from its stack if it cannot be loaded."""
        operator = group.first_snapshot.operator
        function = restore_value(operator.function)
        name = operator.name.partition("(")[2].removesuffix(")")
        if not isinstance(function, Placeholder):
            return function
        frame = group.first_snapshot.stack[0]
        source = self.manifest.sources.get(frame.location.file, "")
        is_top_level = re.search(rf"^def {re.escape(name)}\(", source, re.MULTILINE)
        # A UDF that is not a plain function needs its adapter, which could not be loaded either.
        is_udf_call = operator.kind in (OperatorKind.CALL, OperatorKind.GROUP_CALL)
        is_direct = not is_udf_call or operator.function.type_name == "function"
        if frame.location.function == name and (is_top_level or name == "<lambda>") and is_direct:
            return ImportReference(frame.module, name)
        raise UnrepresentableValueError(
            f"its function is not available: {function._description.reason}"
        )

    def _iter_inputs(self, group: SavedGroup) -> Iterator[tuple[str, SavedValue]]:
        root = self.manifest.root_directory
        if _has_window(group):
            snapshots = group.expand_snapshots()
            for origin, snapshot in zip(group.snapshot_origins, snapshots, strict=True):
                yield format_origin(origin, root), snapshot.window
        else:
            for failed_record in group.failed_records:
                yield format_origin(failed_record.origin, root), failed_record.record

    def _format_body(self, call: _InterceptedCall, group: SavedGroup) -> tuple[str, str]:
        """Return the parameter list and the only statement of the test for `call`."""
        callee = self.expression_writer.format_expression(call.function)
        source = self.manifest.sources.get(group.first_snapshot.stack[0].location.file, "")
        if _is_udf(callee, source):
            callee += ".func"
        operator = group.first_snapshot.operator
        has_iterator_argument = any("iter(" in template for template in call.argument_templates)
        names = _choose_parameter_names(call, re.findall(r"\w+", f"{callee} request iter list"))
        arguments = ", ".join(map(str.format, call.argument_templates, names, strict=True))
        statement = f"{callee}({arguments})"
        is_lazy = (
            operator.kind in OperatorKind.FLAT_MAP_KINDS
            or inspect.isgeneratorfunction(call.function)
            or (has_iterator_argument and not operator.name.startswith("foreach"))
        )
        return ", ".join(names), f"list({statement})" if is_lazy else statement

    def _format_arguments(self, call: _InterceptedCall) -> str:
        arguments = ", ".join(map(self.expression_writer.format_expression, call.values))
        if len(arguments) > MAX_RECORD_SOURCE_LENGTH:
            raise UnrepresentableValueError(
                f"the record's expression exceeds {MAX_RECORD_SOURCE_LENGTH:,} characters"
            )
        return arguments

    def _iter_comment_lines(self, group: SavedGroup, case_count: int) -> Iterator[str]:
        yield truncate_text(format_error(group.first_snapshot.errors[0]).partition("\n")[0], 98)
        yield f"at {format_frame_location(group.user_frame, self.manifest.root_directory)}"
        if group.first_snapshot.operator.kind in OperatorKind.PER_PARTITION_KINDS:
            yield "Only the last input records were saved, which may not reproduce the failure."
        elif case_count < group.count:
            yield f"These are {case_count} of {format_count(group.count, 'record')}."
        if group.may_be_mutated:
            yield "The records are as they stood at the error; the function may have changed them."

    def _generate_test_name(self, group: SavedGroup) -> str:
        method, _, function_name = group.first_snapshot.operator.name.partition("(")
        if group.first_snapshot.operator.kind in OperatorKind.SPARK_KINDS:
            function_name = group.user_frame.location.function.removeprefix("test_")
        error_name = group.error.error_class or group.error.type_name.rpartition(".")[2]
        title = f"test {function_name or method} raises no {error_name}"
        name = "_".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z0-9]+", title)).lower()
        self._test_names.append(name)
        name_count = self._test_names.count(name)
        return name if name_count == 1 else f"{name}_{name_count}"


def _has_window(group: SavedGroup) -> bool:
    """Return whether the saved window is the input of the failing partition function.

    A window holds the stage's input, so this is true only for the stage's first operator.
    """
    return (
        group.first_snapshot.operator.kind in OperatorKind.PER_PARTITION_KINDS
        and group.first_snapshot.failing_index == 0
    )


def _install_interceptor(function: object) -> Any:
    """Return `function` with the user's function replaced by one that raises `_InterceptedCall`."""
    if isinstance(function, Placeholder):
        return function
    if isinstance(function, HandledFunction):
        return _install_interceptor(function.__wrapped__)
    if isinstance(function, partial) and _is_engine_object(function.func):
        return partial(function.func, *map(_install_interceptor, function.args))
    if _is_engine_object(type(function)) and hasattr(function, "function"):  # A UDF adapter.
        function.function = _install_interceptor(function.function)
        return function
    if isinstance(function, CombinerFunction) and (job := getattr(function, "_job", None)):
        vars(function)["_job"] = SimpleNamespace(reduce=_install_interceptor(job.reduce))
        return function

    def raise_intercepted_call(*args: object, **keywords: object) -> NoReturn:
        raise _InterceptedCall(function, args, keywords)

    is_callable = callable(function) or isinstance(function, ImportReference)
    return raise_intercepted_call if is_callable else function


def _intercept_call(
    operator: Operator, value: SavedValue, is_window: bool, partition: int
) -> _InterceptedCall:
    record = restore_value(value)
    if isinstance(record, Placeholder):
        raise UnrepresentableValueError(
            f"the record is not available: {record._description.reason}"
        )
    run: Callable[[], object] = partial(operator.call_function, record)
    if operator.kind in OperatorKind.PER_PARTITION_KINDS:
        records = record if is_window else [record]
        index_args = [partition] if operator.kind == OperatorKind.INDEXED_PARTITION else []
        run = partial(operator.function, *index_args, iter(records))
    try:
        run()
    except _InterceptedCall as call:
        return call
    except Exception:
        pass
    raise UnrepresentableValueError("the record failed before it reached the function")


def _is_engine_object(value: object) -> bool:
    return str(getattr(value, "__module__", "")).startswith("oop_engine.")


def _is_udf(name: str, source: str) -> bool:
    """Return whether `source` binds `name` to a UDF wrapper, whose call only builds a column."""
    name = re.escape(name)
    decorated = rf"^@[\w.]*udf\b(?:(?!^def |^class )[\s\S])*^def {name}\("
    return bool(re.search(rf"{decorated}|^{name} *= *[\w.]*udf\(", source, re.MULTILINE))


def _choose_parameter_names(call: _InterceptedCall, reserved_names: list[str]) -> list[str]:
    """Return the test's parameter names. For several values, prefer those of `call.function`."""
    if len(call.argument_templates) == 1 and "=" not in call.argument_templates[0]:
        return ["records" if "iter(" in call.argument_templates[0] else "record"]
    declared_names: list[str] = []
    with suppress(TypeError, ValueError):
        declared_names = list(get_signature(call.function).parameters)
    declared_names = [
        template.partition("=")[0] if "=" in template else name
        for template, name in zip(call.argument_templates, declared_names, strict=False)
    ]
    if len(set(declared_names) - set(reserved_names)) == len(call.argument_templates):
        return declared_names
    return [f"value_{number}" for number in range(1, len(call.argument_templates) + 1)]


def _find_script_module(manifest: Manifest) -> str | None:
    """Return the module name of the script that ran, if it has a `__main__` guard."""
    for frame in (frame for group in manifest.groups for frame in group.first_snapshot.stack):
        file = frame.location.file
        main_guard = re.search(r"^if\b.*\b__name__\b", manifest.sources.get(file, ""), re.MULTILINE)
        if frame.module == "__main__" and main_guard:
            return PurePosixPath(file.replace("\\", "/")).stem
    return None


def _format_comment(text: str) -> str:
    # In a file's first two lines, Python would read `coding: x` as an encoding declaration.
    return "# " + re.sub(r"coding(?=[:=])", "coding ", escape_text(text))
