"""The functions that run an RDD's operator chain inside PySpark's worker."""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from operator import itemgetter
from typing import IO, NamedTuple, Protocol

from oop_engine.capture.error_handler import CombinerError, thread_state
from oop_engine.capture.input_reader import InputReader, PartitionKey, RecordBatch
from oop_engine.capture.operator_chain import OperatorChain, flatten_batches
from oop_engine.capture.operators import Operator
from oop_engine.capture.task_messages import CaptureConfig
from oop_engine.capture.task_recorder import TaskRecorder
from oop_engine.errors import OopError
from oop_engine.executor.driver_client import DriverClient
from oop_engine.executor.rpc_messages import DriverAddress
from oop_engine.values.arguments import Arguments

get_pair_value = itemgetter(1)


def select_top_records(
    select_top: Callable[..., list[tuple[object, object]]],
    record_count: int,
    keyed_records: Iterator[tuple[object, object]],
) -> Iterable[object]:
    return map(get_pair_value, select_top(record_count, keyed_records, key=itemgetter(0)))


class RDDChainFunction(NamedTuple):
    """The function of a pipelined RDD, which runs `operators` on one partition."""

    address: DriverAddress
    source_step_id: int
    """The id of the step that produces the chain's input."""
    operators: tuple[Operator, ...]
    generate_range: Callable[[int, Iterable[object]], Iterable[object]] | None = None
    """Generates one partition of a parallelized `range`."""

    def __call__(self, split_index: int, records: Iterable[object]) -> Iterator[object]:
        if self.generate_range is not None:
            records = self.generate_range(split_index, records)
        if not self.operators:
            return iter(records)
        source_range = records if isinstance(records, range) else None
        batches = _iter_record_batches(PartitionKey(self.source_step_id, split_index), records)
        return self._run_chain(split_index, InputReader(batches, source_range))

    def _run_chain(self, split_index: int, reader: InputReader) -> Iterator[object]:
        client = DriverClient.open_connection(self.address, self.operators[-1].id, split_index)
        recorder = (
            TaskRecorder(client.response.config, client.send_failures)
            if client
            else TaskRecorder(CaptureConfig(), _reject_failure_batch)
        )
        watch_operators = [
            watchpoint.operator
            for watchpoint in recorder.config.watchpoints
            if watchpoint.step_id == self.source_step_id
        ]
        operators = [*watch_operators, *self.operators]
        chain = OperatorChain(operators, [split_index] * len(operators), reader, recorder)
        thread_state.is_in_operator = client is not None
        if client is None:
            yield from chain.records
            return
        error = None
        try:
            try:
                yield from chain.records
            except BaseException as caught:
                # Search after the `except` block, or this error would become the `__context__` of
                # later ones.
                error = caught
            is_captured = recorder.finish_task(error)
            if is_captured or error is None:
                client.send_metrics(recorder.metrics)
        finally:
            client.close()
            recorder.release_data()
        if error is not None:
            raise client.close_and_build_error() if is_captured else error


def _reject_failure_batch(batch: object) -> None:
    raise OopError("cannot report a failure: this task does not belong to a captured action")


class _BatchSerializer(Protocol):
    """PySpark's `FramedSerializer`, where each frame is one batch of records."""

    loads: Callable[[bytes], object]

    def load_stream(self, stream: IO[bytes]) -> Iterator[Callable[[], list[object]]]:
        """Yield the result of `loads` for each frame."""


class _BatchedDeserializer(Protocol):
    """PySpark's `BatchedSerializer`."""

    serializer: _BatchSerializer


class RereadableDeserializer:
    """Wraps PySpark's deserializer to retain each batch's pickle, so that it can be re-read."""

    def __init__(self, deserializer: _BatchedDeserializer) -> None:
        self._deserializer = deserializer

    def load_stream(self, stream: IO[bytes]) -> Iterable[object]:
        lazy_serializer = copy.copy(self._deserializer.serializer)
        lazy_serializer.loads = partial(partial, self._deserializer.serializer.loads)
        return _PickledBatches(lazy_serializer.load_stream(stream))


class _PickledBatches:
    def __init__(self, batch_loaders: Iterator[Callable[[], list[object]]]) -> None:
        self.batch_loaders = batch_loaders

    def __iter__(self) -> Iterator[object]:
        return flatten_batches(load_batch() for load_batch in self.batch_loaders)


def _iter_record_batches(
    partition_key: PartitionKey, records: Iterable[object]
) -> Iterator[RecordBatch]:
    """Yield `records` in batches. Only text and bytes records grow the batch size beyond 1."""
    if isinstance(records, _PickledBatches):
        for load_batch in records.batch_loaders:
            yield RecordBatch(partition_key, load_batch(), load_batch)
    elif isinstance(records, range):
        yield RecordBatch(partition_key, records)
    else:
        iterator, batch_size = iter(records), 1
        while batch := list(islice(iterator, batch_size)):
            yield RecordBatch(partition_key, batch)
            if isinstance(batch[0], str | bytes):  # object other record may hold a whole file.
                batch_size = max(1, min(8 * batch_size, 512, (1 << 20) // (len(batch[0]) + 1)))


def wrap_combiner(operator: Operator) -> Callable[..., object]:
    """Wrap the function of `operator`, which PySpark calls, to raise `CombinerError` on failure."""
    function = operator.function

    def call_combiner(*operands: object) -> object:
        try:
            return function(*operands)
        except OopError:
            raise
        except BaseException as error:
            operand_names = ("accumulator", "value")[-len(operands) :]
            raise CombinerError(error, operator, Arguments(operands, operand_names)) from None

    return call_combiner
