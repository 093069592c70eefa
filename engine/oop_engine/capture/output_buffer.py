"""Buffers a `flatMap`'s outputs for one record, so that none is emitted if the function raises."""

import pickle
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, groupby, islice
from typing import TYPE_CHECKING, Any

from oop_engine.errors import Unpicklable
from oop_engine.exception_state import add_note, get_notes
from oop_engine.values import serializer

if TYPE_CHECKING:
    from oop_engine.capture.task_messages import CaptureConfig

_IMMUTABLE_TYPES = frozenset({str, bytes, int, float, bool, type(None), re.Match})
_GROUPER_TYPE = type(next(groupby("a"))[1])
MAX_BUFFERED_OUTPUTS_IN_TAKE = 10_000
_EMITTED_OUTPUT_NOTE = (
    "this record can be neither ignored nor handled, since some of its outputs were emitted: "
)


def get_buffer_limit(config: CaptureConfig) -> int | None:
    """Return the most outputs to buffer for one record, or `None` for no limit.

    An action that stops early, such as `take`, may be reading an infinite generator.
    """
    return None if config.search_limit is None else MAX_BUFFERED_OUTPUTS_IN_TAKE


def buffer_outputs(outputs: Iterable[Any], limit: int | None = None) -> Iterable[object]:
    """Read `outputs` ahead, and return each in the state that it had when it was yielded.

    A generator may mutate an object after yielding it. Buffering stops after `limit` outputs, or at
    one that cannot be copied; the remaining outputs are passed through as they are produced.
    """
    remaining = iter(outputs)
    if remaining is not outputs:
        return list(remaining)
    buffered: list[object] = []
    pickles: dict[int, bytes] = {}
    reason = ""
    for output in islice(remaining, limit):
        output_type = type(output)
        if output_type in _IMMUTABLE_TYPES or (
            output_type is tuple and _IMMUTABLE_TYPES.issuperset(map(type, output))
        ):
            buffered.append(output)
            continue
        is_lazy = _is_lazy(output)
        buffered.append(output if is_lazy else _materialize_groups(output))
        if is_lazy or (pickled := _serialize_output(buffered[-1])) is None:
            reason = (
                "an output contains an iterator or an unpicklable object, and cannot be buffered"
            )
            break
        pickles[len(buffered) - 1] = pickled
    for index, pickled in pickles.items():
        if _serialize_output(buffered[index]) != pickled:
            buffered[index] = serializer.deserialize_object(pickled)
    if len(buffered) == limit:
        reason = f"take buffers at most {limit:,} outputs of a record"
    return chain(buffered, _iter_unbuffered_outputs(remaining, reason)) if reason else buffered


def has_emitted_output(error: BaseException) -> bool:
    """Return whether `error` was raised after some outputs of its record were emitted."""
    return any(str(note).startswith(_EMITTED_OUTPUT_NOTE) for note in get_notes(error))


def _iter_unbuffered_outputs(remaining: Iterator[object], reason: str) -> Iterator[object]:
    try:
        yield from remaining
    except Exception as error:
        if not has_emitted_output(error):
            add_note(error, _EMITTED_OUTPUT_NOTE + reason)
        raise


def _is_lazy(output: object) -> bool:
    if type(output) is tuple:
        return any(map(_is_lazy, output))
    return isinstance(output, Iterator) and type(output) is not _GROUPER_TYPE


def _materialize_groups(output: object) -> object:
    """Copy the `groupby` groups in `output`, which are emptied when the next one is read."""
    if type(output) is tuple:
        return tuple(map(_materialize_groups, output))
    return iter(list(output)) if type(output) is _GROUPER_TYPE else output


def _serialize_output(output: object) -> bytes | None:
    with suppress(Exception):
        return pickle.dumps(output, pickle.HIGHEST_PROTOCOL)
    with suppress(Unpicklable):
        return serializer.serialize_object(output, "an output")
    return None
