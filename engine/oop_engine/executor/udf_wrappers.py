"""The wrappers for each kind of function that DataFrames call.

The driver pickles a `MonitoredUdf`, which unpickles on the executor as the wrapper. A wrapper
handles an error only after its `except` block, so that it is not the `__context__` of later errors.
"""

import inspect
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, wraps
from itertools import takewhile
from types import FunctionType
from typing import Any, NoReturn, cast

from oop_engine.capture.error_handler import SKIP, create_debugger_skip, thread_state
from oop_engine.capture.failure_collector import BreakpointHit
from oop_engine.capture.input_reader import RecordWindow
from oop_engine.capture.stack_frames import get_code_parameters
from oop_engine.executor import column_batch
from oop_engine.executor.batch_bisection import handle_batch_error
from oop_engine.executor.rpc_messages import DriverAddress, UdfKey
from oop_engine.executor.udf_monitor import RowFailure, UdfMonitor
from oop_engine.introspection import get_signature, has_library_type
from oop_engine.values.arguments import MISSING, Arguments

type Function = Callable[..., object]
type WrapperFactory = Callable[[UdfMonitor, Function], Function]

_MAX_RECENT_CALLS = 100
# This inlines `UdfMonitor.count_rows` without its lock: the GIL makes the increment atomic.
_ROW_WRAPPER_TEMPLATE = """
def call_udf({parameters}):
    _oop_thread_state.is_in_operator = True
    _oop_monitor.row_count = _oop_row_count = _oop_monitor.row_count + 1
    if _oop_row_count >= _oop_monitor.report_threshold:
        _oop_monitor.report_progress()
    _oop_append_call(_oop_args := {args})
    try:
        return _oop_function({parameters})
    except BaseException as _oop_caught:
        _oop_error = _oop_caught
    return _oop_handle_error(_oop_error, _oop_args, {kwargs}, _oop_row_count - 1)
"""


class MonitoredUdf:
    """Unpickles as the result of `create_wrapper` for `function` and a new `UdfMonitor`."""

    def __init__(
        self,
        create_wrapper: WrapperFactory,
        address: DriverAddress,
        udf_key: UdfKey,
        function: Function,
    ) -> None:
        self._wrapper_arguments = create_wrapper, address, udf_key, function

    def __reduce__(self) -> tuple[object, ...]:
        return _create_monitored_wrapper, self._wrapper_arguments


def _create_monitored_wrapper(
    create_wrapper: WrapperFactory, address: DriverAddress, udf_key: UdfKey, function: Function
) -> Function:
    monitor = UdfMonitor(address, udf_key, function)
    wrapper = create_wrapper(monitor, function)
    if not isinstance(wrapper, type):
        wrapper.__name__ = getattr(function, "__name__", udf_key.name)
        with suppress(TypeError, ValueError):  # Spark inspects the signatures of some UDFs.
            vars(wrapper).setdefault("__signature__", get_signature(function))
    weakref.finalize(wrapper, monitor.close)
    return wrapper


def wrap_row_udf(monitor: UdfMonitor, function: Function) -> Function:
    """Wrap the `function` of a row-wise `udf`.

    The wrapper is generated with the function's own parameters if they are all plain positional
    ones, because forwarding `*args` costs twice as much as the rest of the wrapper.
    """
    recent_calls = deque[tuple[object, ...]](maxlen=_MAX_RECENT_CALLS)

    def build_window(record: Arguments, args: tuple[object, ...]) -> RecordWindow:
        window_size = monitor.client.response.config.window_size if monitor.client else 0
        calls = list(recent_calls)  # Other threads may append later calls.
        is_recent = not record.keyword_count and any(call is args for call in calls)
        previous_calls = takewhile(lambda call: call is not args, calls) if is_recent else ()
        previous_records = [monitor.bind_arguments(call, {}) for call in previous_calls]
        records = [*previous_records, record][-window_size:] if window_size else []
        return RecordWindow(records, len(records) - 1 if records else None)

    def record_breakpoint_hit(frame_locals: Mapping[str, Any], hit: BreakpointHit) -> None:
        position = frame_locals["_oop_row_count"] - 1
        monitor.record_breakpoint_hit(
            hit, {"args": frame_locals["_oop_args"], "position": position}
        )

    def handle_row_error(
        error: BaseException, args: tuple[object, ...], kwargs: Mapping[str, object], position: int
    ) -> object:
        record = monitor.bind_arguments(args, kwargs)
        get_window = partial(build_window, record, args)
        collector = monitor.get_row_collector(error, function)
        if (replacement := monitor.get_replacement(collector, record, position)) is SKIP:
            error = create_debugger_skip()
        elif replacement is not MISSING:
            record = cast(Arguments, replacement)
            try:
                return record.apply_function(function)
            except BaseException as caught:
                error = caught
        row_failure = RowFailure(error, record, position, get_window)
        if not monitor.collect_failure(collector, row_failure):
            monitor.fail_task(collector, row_failure)
        return None

    template_fields = {"parameters": "*args, **kwargs", "args": "args", "kwargs": "kwargs"}
    if parameter_list := _format_plain_parameters(function):
        template_fields = {
            "parameters": parameter_list,
            "args": f"({parameter_list},)",
            "kwargs": "{}",
        }
    namespace: dict[str, object] = {
        "__name__": __name__,
        "_oop_monitor": monitor,
        "_oop_append_call": recent_calls.append,
        "_oop_function": function,
        "_oop_handle_error": handle_row_error,
        "_oop_record_breakpoint": record_breakpoint_hit,
        "_oop_thread_state": thread_state,
    }
    source = _ROW_WRAPPER_TEMPLATE.format(**template_fields)
    exec(compile(source, "<udf wrapper>", "exec"), namespace)
    return cast(Function, namespace.pop("call_udf"))


def _format_plain_parameters(function: Function) -> str:
    """Return the parameter list of `function`, or "" unless all are required and positional."""
    if (
        type(function) is not FunctionType
        or function.__defaults__
        or function.__code__.co_kwonlyargcount
    ):
        return ""
    parameter_names = get_code_parameters(function.__code__)
    return ", ".join(parameter_names) if all(map(str.isidentifier, parameter_names)) else ""


def _get_row_count(value: object) -> int:
    return len(value) if column_batch.is_columnar(value) else 1


def wrap_batch_udf(
    monitor: UdfMonitor, function: Function, field_names: tuple[str, ...] = ()
) -> Function:
    """Wrap a scalar `pandas_udf` or `arrow_udf`. `field_names` is set if it returns a struct."""

    def call_udf(*args: object, **kwargs: object) -> object:
        first_argument = next(iter((*args, *kwargs.values())), None)
        position = monitor.count_rows(_get_row_count(first_argument))
        arguments = monitor.bind_arguments(args, kwargs)
        batch = arguments.replace_values(map(column_batch.copy_if_pandas, arguments))
        try:
            return function(*args, **kwargs)
        except BaseException as caught:
            error = caught
        return handle_batch_error(
            monitor, function, batch, position, error, is_ignorable=True, field_names=field_names
        )

    return call_udf


@dataclass
class IteratorUdfAdapter:
    """Adapts an iterator UDF for replay, by passing it only the last item that it read."""

    function: Function
    key_count: int = 0
    """The number of arguments that precede the iterator."""

    def __call__(self, *args: object) -> object:
        keys, item = args[: self.key_count], args[self.key_count :]
        result = self.function(*keys, iter([item] if len(item) > 1 else item))
        return list(result) if isinstance(result, Iterator) else result


def wrap_iterator_udf(
    monitor: UdfMonitor, function: Function, should_bisect: bool = True
) -> Function:
    """Wrap an iterator UDF such as `mapInPandas`. It reads a partition, so no row is ignorable."""

    def call_udf(*args: Iterable[object]) -> object:
        *keys, items = args
        last_item: list[object] = []
        upstream_errors: list[BaseException] = []
        position = monitor.count_rows(0)

        def iter_input_items() -> Iterator[object]:
            nonlocal position
            try:
                for item in items:
                    values = item if type(item) is tuple else [item]
                    last_item[:] = map(column_batch.copy_if_pandas, values)
                    position = monitor.count_rows(_get_row_count(last_item[0]))
                    yield item
            except Exception as error:  # Raised by Spark or by an upstream UDF.
                upstream_errors.append(error)
                raise

        def handle_error(error: BaseException) -> NoReturn:
            if any(error is upstream_error for upstream_error in upstream_errors):
                raise error
            record = monitor.bind_arguments([*keys, *last_item], {})
            adapter = IteratorUdfAdapter(function, len(keys))
            if should_bisect and not keys:
                handle_batch_error(monitor, adapter, record, position, error, is_ignorable=False)
            monitor.fail_batch(error, adapter, record, monitor.row_count - 1)

        result = _call_with_error_handler(
            partial(function, *keys, iter_input_items()), handle_error
        )
        if isinstance(result, Iterator):
            return _iter_with_error_handler(result, handle_error)
        return result

    return call_udf


def wrap_group_iterator_udf(monitor: UdfMonitor, function: Function) -> Function:
    """Wrap an iterator UDF that is not bisected: it needs whole groups, or has side effects."""
    return wrap_iterator_udf(monitor, function, should_bisect=False)


def _call_with_error_handler(
    function: Callable[[], object], handle_error: Callable[[BaseException], NoReturn]
) -> object:
    try:
        return function()
    except BaseException as caught:
        error = caught
    handle_error(error)


def _iter_with_error_handler(
    results: Iterable[object], handle_error: Callable[[BaseException], NoReturn]
) -> Iterator[object]:
    try:
        yield from results
        return
    except GeneratorExit:
        raise
    except BaseException as caught:
        error = caught
    handle_error(error)


@dataclass
class KeylessUdfAdapter:
    """Adds a key parameter to `function`, so that Spark passes the group's key for the report."""

    function: Function

    def __call__(self, key: object, *tables: object) -> object:
        return self.function(*tables)


def wrap_group_udf(
    monitor: UdfMonitor, function: Function, table_count: int | None = None
) -> Function:
    """Wrap an aggregate, or a function of `table_count` tables and an optional leading key."""
    parameter_names = inspect.getfullargspec(function).args if table_count else []
    should_add_key = len(parameter_names) == table_count
    target_function = KeylessUdfAdapter(function) if should_add_key else function

    def call_udf(*args: object, **kwargs: object) -> object:
        arguments = (
            Arguments(args, ["key", *parameter_names])
            if should_add_key
            else monitor.bind_arguments(args, kwargs)
        )
        record = arguments.replace_values(map(column_batch.copy_if_pandas, arguments))

        def handle_error(error: BaseException) -> NoReturn:
            monitor.fail_batch(error, target_function, record, position)

        position = monitor.count_rows(1)
        return _call_with_error_handler(partial(target_function, *args, **kwargs), handle_error)

    if should_add_key:
        parameter_kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [
            inspect.Parameter(f"_{index}", parameter_kind)
            for index in range(len(parameter_names) + 1)
        ]
        call_udf.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    elif table_count:  # Match Spark's count, which includes a bound method's `self`.
        parameter_kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        call_udf.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [inspect.Parameter(name, parameter_kind) for name in parameter_names]
        )
    return call_udf


@dataclass
class GeneratorUdfAdapter:
    """Adapts a generator function for replay, by consuming its output."""

    function: Callable[..., Iterable[object] | None]

    def __call__(self, *args: object, **kwargs: object) -> list[object]:
        return list(self.function(*args, **kwargs) or ())


def wrap_udtf(monitor: UdfMonitor, udtf_class: Function) -> Function:
    """Return a subclass of `udtf_class` whose `eval` and `terminate` methods are monitored."""
    assert isinstance(udtf_class, type)

    def wrap_method(name: str) -> Function:
        @wraps(getattr(udtf_class, name))
        def call_udtf_method(self: object, *args: object, **kwargs: object) -> object:
            bound_method = getattr(super(subclass, self), name)

            def handle_error(error: BaseException) -> NoReturn:
                if has_library_type(error, "pyspark.sql.udtf", "SkipRestOfInputTableException"):
                    raise error
                # An instance of the generated subclass cannot be pickled.
                base_instance: object = object.__new__(udtf_class)
                vars(base_instance).update(vars(self))
                record = Arguments.from_call(bound_method, args, kwargs)
                adapter = GeneratorUdfAdapter(getattr(base_instance, name))
                monitor.fail_batch(error, adapter, record, monitor.row_count - 1)

            monitor.count_rows(name == "eval")
            result = _call_with_error_handler(partial(bound_method, *args, **kwargs), handle_error)
            if isinstance(result, Iterator):
                return _iter_with_error_handler(result, handle_error)
            return result

        parameters = list(get_signature(getattr(udtf_class, name)).parameters.values())
        if isinstance(inspect.getattr_static(udtf_class, name), staticmethod | classmethod):
            parameters.insert(0, inspect.Parameter("_self", inspect.Parameter.POSITIONAL_ONLY))
        call_udtf_method.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return call_udtf_method

    methods = {
        name: wrap_method(name) for name in ("eval", "terminate") if hasattr(udtf_class, name)
    }
    subclass: type = type(udtf_class)(
        udtf_class.__name__, (udtf_class,), {**methods, "__module__": udtf_class.__module__}
    )
    return subclass
