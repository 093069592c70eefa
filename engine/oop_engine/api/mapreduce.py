"""The `MapReduce` base class, which runs on the RDDs of any backend."""

import inspect
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

from oop_engine.capture.operators import CombinerFunction
from oop_engine.introspection import collect_code_names, is_library_file
from oop_engine.values.saved_value import MAX_RECORD_BYTES, save_value


class MapReduce:
    """A MapReduce job. Define `map` and `reduce` in a subclass, and call `run`.

    If only `reduce` fails, running the same instance on the same RDD again reuses the map output,
    unless `map` or a value that it refers to has changed.
    """

    __module__ = "pytest_oop"

    def map(self, record: Any) -> Iterable[tuple[Any, Any]]:
        """Yield `(key, value)` pairs for one record."""
        raise NotImplementedError(f"{type(self).__name__} must define map(record)")

    def reduce(self, key: Any, values: list[Any]) -> Any:
        """Return the result for one key."""
        raise NotImplementedError(f"{type(self).__name__} must define reduce(key, values)")

    def run(self, rdd: Any, numPartitions: int | None = None) -> dict[Any, Any]:
        """Run the job on `rdd` with `numPartitions` reduce tasks, and return the results by key."""
        cache_key = (rdd, numPartitions, list(_iter_map_fingerprint(self)))
        map_output: _CachedMapOutput | None = vars(self).pop("_maps", None)
        if map_output is None or map_output.cache_key != cache_key:
            grouped_rdd = rdd.flatMap(self.map).groupByKey(numPartitions)
            map_output = _CachedMapOutput(cache_key, grouped_rdd)
        reducer = ReduceFunction(self)
        try:
            return map_output.grouped_rdd.map(reducer).collectAsMap()  # type: ignore[no-any-return]
        except Exception as error:
            groups = getattr(getattr(error, "failures", None), "groups", ())
            if all(group.operator == reducer.operator_name for group in groups):
                vars(self)["_maps"] = map_output
            raise


class _CachedMapOutput:
    """The grouped map output of a run whose `reduce` failed, valid while `cache_key` is equal."""

    def __init__(self, cache_key: object, grouped_rdd: Any) -> None:
        self.cache_key = cache_key
        self.grouped_rdd = grouped_rdd

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle as `None`, so that a copy of the `MapReduce` instance has no cached output."""
        return type(None), ()


class ReduceFunction(CombinerFunction):
    """Calls `job.reduce` on one `(key, values)` record."""

    def __init__(self, job: MapReduce) -> None:
        self.operator_name = f"{type(job).__name__}.reduce"
        self._job = job

    def __call__[K](self, grouped: tuple[K, Iterable[object]]) -> tuple[K, object]:
        key, values = grouped
        return key, self._job.reduce(key, list(values))


def _iter_map_fingerprint(job: MapReduce) -> Iterator[object]:
    """Yield the name and pickle of `job.map` and of each attribute that reachable code names."""
    pending, visited = ["map"], {"_maps"}
    while pending:
        name = pending.pop()
        if name in visited:
            continue
        visited.add(name)
        value = inspect.getattr_static(job, name, None)
        value = getattr(value, "__func__", getattr(value, "fget", value))
        pending += _iter_reachable_names(value, set())
        yield name, save_value(value, MAX_RECORD_BYTES).data or object()


def _iter_reachable_names(function: object, visited: set[FunctionType]) -> Iterator[str]:
    """Yield the names used by `function` and, recursively, by the user functions that it names."""
    function = inspect.unwrap(function) if callable(function) else function
    if (
        isinstance(function, FunctionType)
        and function not in visited
        and not is_library_file(function.__code__.co_filename)
    ):
        visited.add(function)
        for name in sorted(collect_code_names(function.__code__)):
            yield name
            yield from _iter_reachable_names(function.__globals__.get(name), visited)
