"""Generates the fused loop that applies several operators to each record.

This is the loop for `map(f).filter(g)`. `fail` raises, or returns if the loop may continue:

    for it0 in batches:
        for x0 in it0:
            n0 += 1
            try:
                x1 = f0(x0)
            except BaseException as error:
                fail(0, error, x0, n0, n0, ((0, it0),))
                continue
            try:
                if not f1(x1):
                    continue
                x2 = x1
            except BaseException as error:
                fail(1, error, x1, n0, n0, ((0, it0),))
                continue
            n2 += 1
            yield x2

A `try` is free until something raises, and records are counted only where their number can
change, so capture adds almost no overhead to a job without failures.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Generator
from functools import lru_cache
from itertools import repeat
from textwrap import indent
from types import FrameType
from typing import Any, NamedTuple

from oop_engine.capture.operators import OperatorKind
from oop_engine.capture.output_buffer import buffer_outputs, get_buffer_limit
from oop_engine.introspection import FUSED_LOOP_FILENAME
from oop_engine.values.arguments import MISSING, Arguments

MAX_FUSED_FLAT_MAPS = 6
"""Each `flatMap` nests two blocks, and Python compiles at most 20 nested blocks."""

INITIAL_CHECK_SIZE = 32

_OPERATOR_TEMPLATES = {
    OperatorKind.MAP: "{y} = {f}({x})",
    OperatorKind.FOREACH: "{y} = {f}({x})",
    OperatorKind.CALL: "{y} = {x}.apply_function({f})",
    OperatorKind.FILTER: "if not {f}({x}):\n    continue\n{y} = {x}",
    **dict.fromkeys(
        OperatorKind.WATCHPOINT_KINDS,
        "if {f}({x}):\n    segment.record_watchpoint_match({i}, {x}, n0, {n})\n{y} = {x}",
    ),
    OperatorKind.MAP_VALUES: "{y} = {x}[0], {f}({x}[1])",
    OperatorKind.KEY_BY: "{y} = {f}({x}), {x}",
    OperatorKind.KEY_BY_KEY: "{y} = {f}({x}[0]), {x}",
    OperatorKind.AS_KEY: "{f}({x})\n{y} = {x}, None",
    OperatorKind.FLAT_MAP: "{f}({x})",
    OperatorKind.FLAT_MAP_VALUES: "{f}({x}[1])",
}

# The first record shows whether the input is grouped, so any other loop pays only for the test.
_COUNT_VALUES_TEMPLATE = """\
if is_grouped{i}:
    is_grouped{i} = count_values({i}, {x})
"""

_COMBINE_BY_KEY_TEMPLATE = """\
try:
    key, value = {x}
    accumulator = get(key, MISSING)
except BaseException as error:
    {fail}{x}{fail_end}
try:
    if accumulator is not MISSING:
        table[key] = {f}(accumulator, value)
        continue
    table[key] = value if parameter is None else parameter(value)
except BaseException as error:
    {fail}build_operands(key, accumulator, value){fail_end}
"""

_FLUSH_TEMPLATE = """\
if {size} >= check_size and not (check_size := get_next_check_size((key, value), {size})):
    yield iter(table.items())
    table.clear()
    check_size, flushed_count = {initial_size}, {n}
"""

_PARTITION_BY_KEY_TEMPLATE = """\
try:
    key, value = {x}
    bucket = table[(hash(key) if type(key) in native_types else {f}(key)) % parameter]
except BaseException as error:
    {fail}{x}{fail_end}
bucket.append(key)
bucket.append(value)
"""

_FOLD_TEMPLATE = """\
try:
    accumulator = {x} if accumulator is MISSING else {f}(accumulator, {x})
except BaseException as error:
    {fail}Arguments((accumulator, {x}), ("accumulator", "value")){fail_end}
"""

# For each kind of final operator: (prologue, per-record body, batch epilogue, epilogue).
# The aggregating kinds yield batches of results, not single records.
_INIT_TABLE_TEMPLATE = "table = {{}}\nget = table.get\ncheck_size = {initial_size}"
_EMIT_TEMPLATE = "yield iter(table.items())"
_SINK_TEMPLATES = {
    None: ("", "yield {x}", "", ""),
    OperatorKind.COUNT: ("", "pass", "", "yield iter([{n} - segment.count_failures({counter})])"),
    OperatorKind.FOLD: (
        "accumulator = parameter",
        _FOLD_TEMPLATE,
        "",
        "yield iter([] if accumulator is MISSING else [accumulator])",
    ),
    OperatorKind.COMBINE: (
        _INIT_TABLE_TEMPLATE,
        _COMBINE_BY_KEY_TEMPLATE + _FLUSH_TEMPLATE.replace("{size}", "len(table)"),
        "",
        _EMIT_TEMPLATE,
    ),
    OperatorKind.MERGE: (
        _INIT_TABLE_TEMPLATE,
        _COMBINE_BY_KEY_TEMPLATE,
        f"if segment.is_at_key_boundary():\n    {_EMIT_TEMPLATE}\n    table.clear()",
        _EMIT_TEMPLATE,
    ),
    OperatorKind.PARTITION_BY_KEY: (
        "table = defaultdict(list)\ncheck_size, flushed_count = {initial_size}, 0\n"
        "native_types = getattr({f}, 'native_hash_types', ())",
        _PARTITION_BY_KEY_TEMPLATE + _FLUSH_TEMPLATE.replace("{size}", "{n} - flushed_count"),
        "",
        _EMIT_TEMPLATE,
    ),
}


def compute_counter_indexes(kinds: tuple[str, ...]) -> list[int]:
    """Return the index of the counter for each operator's input, and then for the output.

    Only a filter or a `flatMap` changes the number of records, so only those start a new counter.
    """
    counter_indexes = [0]
    for index, kind in enumerate(kinds, 1):
        changes_count = kind == OperatorKind.FILTER or kind in OperatorKind.FLAT_MAP_KINDS
        counter_indexes.append(index if changes_count else counter_indexes[-1])
    return counter_indexes


def _build_operands(key: object, accumulator: object, value: object) -> Arguments:
    if accumulator is MISSING:
        return Arguments((key, value), ("key", "value"))
    return Arguments((key, accumulator, value), ("key", "accumulator", "value"))


class CodegenOptions(NamedTuple):
    """The flags that select a variant of the generated loop."""

    is_relaxed: bool
    """Whether records can be ignored: a `flatMap` then buffers, and grouped values are counted."""
    has_replacements: bool
    """Whether the loop asks the segment for a replacement when a record fails."""
    exposed_count: int
    """The number of operators whose function variables the loop exposes to `on_loop_start`.

    Unless it is 0, the counters are exposed too. It includes a partition function that reads the
    loop's output, whose variable is initially `None`.
    """


@lru_cache(maxsize=512)
def compile_fused_loop(
    kinds: tuple[str, ...], start: int, options: CodegenOptions
) -> Callable[[Any, Any], Generator[object]]:
    """Compile the loop over `kinds[start:]`, which takes a `FusedSegment` and its input batches."""
    namespace: dict[str, Any] = {
        "__name__": __name__,
        "MISSING": MISSING,
        "Arguments": Arguments,
        "defaultdict": defaultdict,
        "buffer_outputs": buffer_outputs,
        "get_buffer_limit": get_buffer_limit,
        "build_operands": _build_operands,
        "repeat": repeat,
    }
    source = _generate_loop_source(kinds, start, options)
    exec(compile(source, FUSED_LOOP_FILENAME, "exec"), namespace)
    namespace["source"] = source
    return namespace["loop"]  # type: ignore[no-any-return]


def find_running_operator_index(frame: FrameType) -> int | None:
    """Return the index of the operator that the fused loop in `frame` is calling, if any."""
    line = frame.f_globals["source"].split("\n")[frame.f_lineno - 1]
    if match := re.search(r"\bf(\d+)[()]", line):
        return int(match[1])
    if match := re.match(r" *for x([1-9]\d*) in", line):  # A `flatMap`'s generator.
        return int(match[1]) - 1
    return len(frame.f_locals["segment"].operators) - 1 if "parameter(" in line else None


def _generate_loop_source(kinds: tuple[str, ...], start: int, options: CodegenOptions) -> str:
    is_relaxed, has_replacements, exposed_count = options
    needs_buffer = is_relaxed or has_replacements
    sink = kinds[-1] if kinds and kinds[-1] not in OperatorKind.PER_RECORD_KINDS else None
    end = len(kinds) - (sink is not None)
    counter_indexes = compute_counter_indexes(kinds[:end])

    def get_template_fields(index: int) -> dict[str, object]:
        flat_maps = (i for i in range(start, index) if kinds[i] in OperatorKind.FLAT_MAP_KINDS)
        loop_indexes = {start, *(i + 1 for i in flat_maps)}
        pending_inputs = "".join(f"({i}, it{i}), " for i in sorted(loop_indexes, reverse=True))
        return {
            "i": index,
            "f": f"f{index}",
            "x": f"x{index}",
            "y": f"x{index + 1}",
            "n": f"n{counter_indexes[index]}",
            "counter": counter_indexes[index],
            "fail": f"fail({index}, error, ",
            "fail_end": f", n0, n{counter_indexes[index]}, ({pending_inputs}))",
            "initial_size": INITIAL_CHECK_SIZE,
        }

    prologue, body, batch_epilogue, epilogue = (
        template.format(**get_template_fields(end)) for template in _SINK_TEMPLATES[sink]
    )
    if exposed_count:
        exposed_names = [
            *(f"n{i}" for i in set(counter_indexes)),
            *(f"f{i}" for i in range(start, exposed_count)),
        ]
        if exposed_count > len(kinds):
            prologue, body = f"f{end} = None", f"if f{end}:\n f{end}()\n{body}"
        prologue += (
            f"\nsegment.chain.recorder.on_loop_start(segment, lambda: [{', '.join(exposed_names)}])"
        )
    for index in reversed(range(start, end)):
        fields = get_template_fields(index)
        body = _generate_operator_source(kinds[index], fields, body, needs_buffer, has_replacements)
        if is_relaxed:
            body = _COUNT_VALUES_TEMPLATE.format(**fields) + body

    used_counters = sorted(set(counter_indexes))
    loop = _format_block(f"for x{start} in it{start}:", f"n{start} += 1", body)
    return _format_block(
        "def loop(segment, batches, MISSING=MISSING, hash=hash, type=type, len=len):",
        "fail, counts = segment.handle_failure, segment.counts",
        "get_next_check_size = segment.get_next_check_size",
        *(f"f{i} = segment.operators[{i}].function" for i in range(start, len(kinds))),
        *(f"n{i} = counts[{i}]" for i in used_counters),
        f"parameter = segment.operators[{end}].parameter" if sink else "",
        "limit = get_buffer_limit(segment.chain.recorder.config)" if needs_buffer else "",
        "count_values = segment.value_counter.count_record" if is_relaxed else "",
        *(f"is_grouped{i} = True" for i in range(start, end) if is_relaxed),
        f"x{end} = MISSING",
        prologue,
        _format_block(
            "try:", _format_block(f"for it{start} in batches:", loop, batch_epilogue), epilogue
        ),
        _format_block(
            "finally:",
            f"segment.last_record = x{end}",
            *(f"counts[{i}] = n{i}" for i in used_counters),
        ),
    )


def _generate_operator_source(
    kind: str,
    fields: dict[str, Any],
    downstream: str,
    should_buffer_outputs: bool,
    has_replacements: bool,
) -> str:
    """Return the source of one per-record operator, followed by the source `downstream`."""
    code = _OPERATOR_TEMPLATES[kind].format(**fields)
    record, next_index = fields["x"], fields["i"] + 1
    failure_code = "{fail}{x}{fail_end}\ncontinue".format(**fields)
    increment = f"n{next_index} += 1"

    def format_try_block(*body: str, handler_code: str = failure_code) -> str:
        except_block = _format_block("except BaseException as error:", handler_code)
        return f"{_format_block('try:', *body)}\n{except_block}"

    if kind in OperatorKind.FLAT_MAP_KINDS:
        outputs = (
            f"iter(buffer_outputs({code}, limit))" if should_buffer_outputs else f"iter({code})"
        )
        if kind == OperatorKind.FLAT_MAP_VALUES:
            outputs = f"zip(repeat({record}[0]), {outputs})"
        code = f"it{next_index} = {outputs}"
        downstream = _format_block(f"for x{next_index} in it{next_index}:", increment, downstream)
        if not has_replacements:
            return format_try_block(code, downstream)
        downstream = format_try_block(downstream)
    elif kind == OperatorKind.FILTER:
        downstream = f"{increment}\n{downstream}"
    if not has_replacements:
        return f"{format_try_block(code)}\n{downstream}"
    replacement_check = _format_block(
        "if (replacement := segment.get_replacement({i}, {x}, n0)) is MISSING:".format(**fields),
        failure_code,
    )
    retry_code = f"{replacement_check}\n{record} = replacement\n{format_try_block(code)}"
    return f"{format_try_block(code, handler_code=retry_code)}\n{downstream}"


def _format_block(header: str, *body: str) -> str:
    return "\n".join([header, indent("\n".join(filter(None, body)), " ")])
