"""Broadcast variables, which share a read-only value with the workers."""

import os
from contextlib import suppress
from typing import Any, Self

from oop_engine import scope
from oop_engine.errors import OopError
from oop_engine.runtime.scheduler.context_state import ContextState
from oop_engine.runtime.storage.blocks import Block, BlockSerializer, BlockWriter
from oop_engine.runtime.storage.broadcast_cache import load_broadcast
from oop_engine.runtime.task_context import TaskContext
from oop_engine.values import serializer
from oop_engine.values.arguments import MISSING
from oop_engine.values.placeholders import BroadcastBase


class Broadcast[T](BroadcastBase):
    """A value that each worker reads once, however many tasks use it."""

    __module__ = "pytest_oop"

    def __init__(self, block: Block, is_on_driver: bool = False) -> None:
        self._block = block
        self._is_on_driver = is_on_driver
        self._value: Any = MISSING
        self._is_destroyed = False

    @classmethod
    def _create_on_driver(cls, value: T, context_state: ContextState) -> Self:
        data = serializer.serialize_object(
            [value], "broadcast", scope.get_settings().host.should_pickle_by_value
        )
        with BlockWriter(context_state.allocate_path()) as writer:
            return cls(writer.write_block(data, 1), is_on_driver=True)

    @property
    def value(self) -> T:
        if self._value is MISSING:
            task = TaskContext.get()
            self._value = load_broadcast(
                self._block, task.serializer if task else BlockSerializer()
            )
        return self._value  # type: ignore[no-any-return]

    def unpersist(self, blocking: bool = False) -> None:
        with suppress(FileNotFoundError):
            # Workers evict their cached copies when the file's modification time changes.
            os.utime(self._get_checked_path("unpersist"))

    def destroy(self, blocking: bool = False) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._get_checked_path("destroy"))
        self._is_destroyed = True

    def _get_checked_path(self, method: str) -> str:
        if not self._is_on_driver or self._is_destroyed:
            raise OopError(f"{method}() works only on the driver, and not after destroy()")
        return str(self._block.data)

    def __reduce__(self) -> tuple[object, ...]:
        if self._is_destroyed:
            raise OopError("a broadcast cannot be used after destroy()")
        return Broadcast, (self._block,)
