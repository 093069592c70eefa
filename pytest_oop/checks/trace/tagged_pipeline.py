"""Rebuilds a pipeline on tagged records by repeating the recorded RDD calls."""

from collections.abc import Iterable
from functools import partial
from graphlib import TopologicalSorter
from typing import NamedTuple, cast

from oop_engine.api.call_recorder import RDD_CALL_KEY, RDDCall
from oop_engine.api.rdd import RDD
from oop_engine.errors import Unsupported
from oop_engine.probes.reservoir_sampler import AggregationSampler
from oop_engine.probes.tagged_rdd import Function, Tagged, TaggedRecord, tag_source_records
from pytest_oop.spark.rdd.rdd_lineage import is_rdd


class TaggedPipeline(NamedTuple):
    """A pipeline whose records carry tags that identify their source records."""

    tagged_rdd: RDD[TaggedRecord]
    """An RDD of the pipeline's output, each record with its tags."""
    source_rdds: list[RDD[object]]
    """The RDDs that the tags refer to by index, from left to right in the pipeline."""


def build_tagged_pipeline(rdd: RDD[object], source_predicate: Function | None) -> TaggedPipeline:
    """Rebuild `rdd` with tags on the source records that match `source_predicate`, or on all."""
    parents = _collect_parents(rdd)
    source_rdds = [ancestor for ancestor in parents if not parents[ancestor]]
    tagged_rdds: dict[RDD[object], Tagged] = {}
    for source_index, source_rdd in enumerate(source_rdds):
        tag_records = partial(tag_source_records, source_index, source_predicate)
        tagged_rdds[source_rdd] = Tagged(source_rdd.mapPartitionsWithIndex(tag_records))
    for ancestor in TopologicalSorter(parents).static_order():
        if ancestor not in tagged_rdds:
            rdd_call = get_rdd_call(ancestor)
            tagged_rdds[ancestor] = _build_tagged_rdd(rdd_call, parents[ancestor], tagged_rdds)
    return TaggedPipeline(tagged_rdds[rdd].tagged_records, source_rdds)


def get_rdd_call(rdd: RDD[object]) -> RDDCall:
    """Return the API call that created `rdd`. Raise `Unsupported` if none was recorded."""
    rdd_call = RDD_CALL_KEY.get(rdd)
    if rdd_call is None:
        raise Unsupported(
            f"{rdd!r} cannot be traced, since it is not known how it was made. On Spark, build it "
            "from a SparkContext, not a DataFrame, while the oop fixture or --oop is active."
        )
    return rdd_call


def _collect_parents(final_rdd: RDD[object]) -> dict[RDD[object], list[RDD[object]]]:
    """Map `final_rdd` and each of its ancestors to their parents.

    Raise `Unsupported` for a method that cannot be traced, before any job has run.
    """
    parents: dict[RDD[object], list[RDD[object]]] = {}
    pending = [final_rdd]
    while pending:  # Not recursive: a loop may have chained thousands of calls.
        if (rdd := pending.pop()) in parents:
            continue
        method_name, receiver, args, kwargs = get_rdd_call(rdd)
        arguments = [*args, *kwargs.values()]
        if not is_rdd(receiver):
            parents[rdd] = (
                list(cast(Iterable[RDD[object]], arguments[0])) if method_name == "union" else []
            )
        elif hasattr(Tagged, method_name):
            parents[rdd] = [receiver, *cast(Iterable[RDD[object]], filter(is_rdd, arguments))]
        else:
            raise Unsupported(
                f"{method_name} cannot be traced, since its outputs cannot be attributed to "
                "input records. Trace the RDD before it, or use oop.minimize."
            )
        pending += reversed(parents[rdd])
    return parents


def _build_tagged_rdd(
    rdd_call: RDDCall, parents: list[RDD[object]], tagged_rdds: dict[RDD[object], Tagged]
) -> Tagged:
    method_name, receiver, args, kwargs = rdd_call
    if not is_rdd(receiver):
        return Tagged(receiver.union([tagged_rdds[parent].tagged_records for parent in parents]))
    if args and isinstance(args[0], AggregationSampler):
        return tagged_rdds[receiver]

    def substitute_argument(argument: object) -> object:
        return tagged_rdds[cast(RDD[object], argument)] if is_rdd(argument) else argument

    tagged_kwargs = {name: substitute_argument(argument) for name, argument in kwargs.items()}
    return getattr(tagged_rdds[receiver], method_name)(  # type: ignore[no-any-return]
        *map(substitute_argument, args), **tagged_kwargs
    )
