"""The base class of `RDD`: identity, persistence and the helpers that extend its plan."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn, Self

from oop_engine.api.conf import StorageLevel
from oop_engine.capture.operators import Operator, create_builtin_operator, create_user_operator
from oop_engine.errors import OopError
from oop_engine.introspection import UserFunction
from oop_engine.lineage import Step
from oop_engine.runtime.scheduler.dag_scheduler import DAGScheduler
from oop_engine.runtime.scheduler.plan import PipelineNode, PlanNode, StageOutputStore
from oop_engine.runtime.shuffle.partitioner import Partitioner

if TYPE_CHECKING:
    from oop_engine.api.context import Context
    from oop_engine.api.rdd import RDD


class RDDBase[T]:
    """A plan node bound to a `Context`. The mixins that make up `RDD` derive from this class."""

    def __init__(self, node: PlanNode, ctx: Context) -> None:
        self.ctx = ctx
        self.is_cached = False
        self.is_checkpointed = False
        self._node = node
        self._name: str | None = None
        self._storage_level = StorageLevel.NONE
        self._checkpoint_path: str | None = None

    def _create_rdd(self, node: PlanNode) -> RDD[Any]:
        return self.ctx._create_rdd(node)

    def _apply_operator(self, operator: Operator, preserves_partitioning: bool = False) -> RDD[Any]:
        return self._create_rdd(PipelineNode(self._node, operator, preserves_partitioning))

    def _apply_user_function(
        self, kind: str, method: str, function: UserFunction, preserves_partitioning: bool = False
    ) -> RDD[Any]:
        return self._apply_operator(
            create_user_operator(kind, method, function), preserves_partitioning
        )

    def _apply_builtin(
        self,
        kind: str,
        method: str,
        function: UserFunction | None,
        preserves_partitioning: bool = False,
    ) -> RDD[Any]:
        return self._apply_operator(
            create_builtin_operator(kind, method, function), preserves_partitioning
        )

    def _create_scheduler(self, stops_early: bool = False) -> DAGScheduler:
        return DAGScheduler(self.ctx._state, self._node, stops_early)

    def _get_checked_node[U](self, rdd: RDDBase[U]) -> PlanNode:
        """Return the plan node of `rdd`, which must be an RDD of the same context as this one."""
        if not isinstance(rdd, RDDBase):
            raise TypeError(f"expected an RDD of the embedded engine, got {type(rdd).__name__}")
        if rdd.ctx is not self.ctx:
            raise OopError("RDDs of two different contexts cannot be combined")
        return rdd._node

    def _resolve_partition_count(
        self, requested_count: int | None, default_count: int | None = None
    ) -> int:
        """Return the partition count of a shuffle whose `numPartitions` is `requested_count`."""
        if requested_count is not None and requested_count < 1:
            raise ValueError(f"numPartitions must be at least 1, got {requested_count}")
        if requested_count is None and self.ctx._conf.contains("spark.default.parallelism"):
            return self.ctx.defaultParallelism
        return requested_count or (
            self._node.partition_count if default_count is None else default_count
        )

    def __reduce__(self) -> NoReturn:
        raise OopError(
            "an RDD works only on the driver, not inside a function. Collect it and broadcast "
            "the result, or use a join."
        )

    def __repr__(self) -> str:
        return f"{self._name or self._node.step.name} RDD[{self._node.step.id}]"

    @property
    def context(self) -> Context:
        return self.ctx

    @property
    def partitioner(self) -> Partitioner | None:
        return self._node.partitioner

    def id(self) -> int:
        self._node.serialize_closures()
        return self._node.step.id

    def name(self) -> str | None:
        return self._name

    def setName(self, name: str) -> Self:
        self._node.serialize_closures()
        self._name = name
        return self

    def getNumPartitions(self) -> int:
        return self._node.partition_count

    def toDebugString(self) -> bytes | None:
        self._node.serialize_closures()
        lines = _format_lineage_lines(self._node.step)
        return "\n".join([f"({self._node.partition_count}) {next(lines).strip()}", *lines]).encode()

    def cache(self) -> Self:
        return self.persist()

    def persist(self, storageLevel: StorageLevel = StorageLevel.MEMORY_ONLY) -> Self:
        if not hasattr(storageLevel, "useMemory"):
            raise TypeError(
                f"storageLevel must be a StorageLevel, got {type(storageLevel).__name__}"
            )
        level = StorageLevel(**vars(storageLevel))
        if self._storage_level not in (StorageLevel.NONE, level):
            raise OopError(
                f"the storage level is already {self._storage_level}; call unpersist() first"
            )
        self._storage_level, self.is_cached = level, True
        if level != StorageLevel.NONE:
            self._enable_cache()
        return self

    def _enable_cache(self) -> None:
        store = self._node.cache = self._node.cache or StageOutputStore(self._node)
        store.is_checkpoint = self._checkpoint_path is not None

    def unpersist(self, blocking: bool = False) -> Self:
        self._storage_level, self.is_cached = StorageLevel.NONE, False
        if self._checkpoint_path is None:
            self._node.cache = None
        return self

    def getStorageLevel(self) -> StorageLevel:
        return self._storage_level

    def checkpoint(self) -> None:
        directory = self.ctx.getCheckpointDir()
        if directory is None:
            raise OopError("checkpoint() requires a directory: call setCheckpointDir first")
        self._checkpoint_path, self.is_checkpointed = f"{directory}/rdd-{self.id()}", True
        self._enable_cache()

    def localCheckpoint(self) -> None:
        self._checkpoint_path = ""
        self._enable_cache()

    def isCheckpointed(self) -> bool:
        store = self._node.cache
        return self._checkpoint_path is not None and store is not None and bool(store.outputs)

    def isLocallyCheckpointed(self) -> bool:
        return self._checkpoint_path == ""

    def getCheckpointFile(self) -> str | None:
        return self._checkpoint_path or None if self.isCheckpointed() else None

    def cleanShuffleDependencies(self, blocking: bool = False) -> None:
        """Do nothing: shuffle files are deleted with the last RDD that depends on them."""


def _format_lineage_lines(final_step: Step) -> Iterator[str]:
    pending, visited_ids = [(final_step, 0)], set()
    while pending:
        step, depth = pending.pop()
        yield f" {'|  ' * (depth + 1)}{step.name}{' (as above)' if step.id in visited_ids else ''}"
        if step.id not in visited_ids:
            visited_ids.add(step.id)
            pending += [(parent, depth + (len(step.parents) > 1)) for parent in step.parents[::-1]]
