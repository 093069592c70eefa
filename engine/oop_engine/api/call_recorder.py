"""Records the public call that returned each RDD, from which `oop.trace` rebuilds a pipeline."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, NamedTuple, cast

from oop_engine.attached_state import StateKey


class RDDCall(NamedTuple):
    """The public call that returned an RDD of PySpark or of the embedded engine."""

    method: str
    receiver: Any
    """The parent RDD, or the context."""
    args: tuple[object, ...]
    kwargs: dict[str, object]


RDD_CALL_KEY = StateKey[RDDCall]("RDD call")


def store_rdd_call(rdds: Iterable[object], call: RDDCall) -> None:
    """Record that `call` returned `rdds`. The outermost call returns last, so it is retained."""
    if call.method == "parallelize":  # Its collection may be very large.
        call = call._replace(args=(), kwargs={})
    for rdd in rdds:
        if rdd is not call.receiver:
            RDD_CALL_KEY.set(rdd, call)


def record_call[F: Callable[..., object]](method: F) -> F:
    """Decorate a public `method` that returns an RDD, or a list of RDDs."""

    @wraps(method)
    def call_and_record(self: object, /, *args: object, **kwargs: object) -> object:
        result = method(self, *args, **kwargs)
        rdds = result if type(result) is list else (result,)
        store_rdd_call(rdds, RDDCall(method.__name__, self, args, kwargs))
        return result

    return cast(F, call_and_record)
