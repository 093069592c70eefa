"""`Context`, which implements the API of `SparkContext` on the embedded engine."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NoReturn, Self

from oop_engine import scope
from oop_engine.api.accumulators import Accumulator, AccumulatorParam
from oop_engine.api.broadcast import Broadcast
from oop_engine.api.call_recorder import record_call
from oop_engine.api.conf import UNSUPPORTED_READ_SETTINGS, SparkConf, reject_unsupported_settings
from oop_engine.api.context_files import ContextFilesMixin
from oop_engine.api.job_groups import JobGroupMixin
from oop_engine.api.rdd import RDD
from oop_engine.api.unsupported import JvmOnlyAttribute, JvmOnlyMethod, raise_unsupported
from oop_engine.capture.input_reader import PartitionKey
from oop_engine.capture.operators import OperatorKind
from oop_engine.errors import OopError
from oop_engine.runtime.formats import text_files
from oop_engine.runtime.formats.input_splits import (
    FileSplit,
    InputFile,
    convert_path_to_url,
    parse_local_path,
)
from oop_engine.runtime.scheduler import plan, reorder, source_nodes
from oop_engine.runtime.scheduler.context_state import ContextState, list_active_contexts
from oop_engine.runtime.storage.blocks import BlockSerializer
from oop_engine.runtime.task.task_runner import PartitionReader
from oop_engine.runtime.task_context import TaskContext

SPARK_VERSION = "4.3.0"
"""The Spark version against which the engine is tested."""

_RECORD_MEMORY_FRACTION = 0.4
"""The fraction of `spark.python.worker.memory` that is available for records.
The rest is reserved for the interpreter, buffers and estimation errors."""
_OPEN_COST_BYTES = 4 << 20
_MAX_BINARY_PARTITION_BYTES = 128 << 20
_DRIVER_ONLY_MESSAGE = "a Context works only on the driver, not inside a function"


class Context(JobGroupMixin, ContextFilesMixin):
    """Runs RDD jobs on local worker processes, with no JVM.

    PySpark's documentation of `SparkContext` applies, except that several contexts may be active at
    once.
    """

    __module__ = "pytest_oop"

    _system_properties: ClassVar[dict[str, str]] = {}

    def __init__(
        self,
        master: str | None = None,
        appName: str | None = None,
        sparkHome: str | None = None,
        pyFiles: Sequence[str] | None = None,
        environment: Mapping[str, object] | None = None,
        batchSize: int = 0,
        serializer: object = None,
        conf: SparkConf | None = None,
        gateway: object = None,
        jsc: object = None,
        profiler_cls: object = None,
        udf_profiler_cls: object = None,
        memory_profiler_cls: object = None,
    ) -> None:
        if TaskContext.get() is not None:
            raise OopError(_DRIVER_ONLY_MESSAGE)
        if gateway is not None or jsc is not None:
            raise_unsupported("a Context on an existing gateway")
        self._conf = SparkConf().setAll(
            item for item in self._system_properties.items() if item[0].startswith("spark.")
        )
        self._conf.setAll(conf.getAll() if conf else ())
        self._conf.setExecutorEnv(pairs=(environment or {}).items())
        self.master = master or self._get_setting("spark.master", "local[*]")
        self.appName = appName or self._get_setting("spark.app.name", "pytest-oop")
        self.sparkHome = sparkHome
        self._conf.setMaster(self.master).setAppName(self.appName)
        self.environment = {
            key.removeprefix("spark.executorEnv."): value
            for key, value in self._conf.getAll()
            if key.startswith("spark.executorEnv.")
        }
        self._batchSize = batchSize
        self._start_time_ms = time.time_ns() // 1_000_000
        self._checkpoint_dir: str | None = None
        self._files, self._archives = {}, []
        worker_memory = _parse_memory_size(self._get_setting("spark.python.worker.memory", "512m"))
        memory_limit = int(worker_memory * _RECORD_MEMORY_FRACTION)
        core_count = self._default_parallelism = _parse_core_count(self.master)
        if (seed := scope.get_settings().reorder_seed) is not None:
            self._default_parallelism = reorder.choose_default_parallelism(seed, core_count)
        self._state = ContextState(core_count, memory_limit, self.environment, self)
        self._state.config_providers.append(self._conf.getAll)
        configured_py_files = self._get_setting("spark.submit.pyFiles", "").split(",")
        for path in filter(None, [*(pyFiles or ()), *configured_py_files]):
            self.addPyFile(path)
        for path in filter(None, self._get_setting("spark.files", "").split(",")):
            self.addFile(path)

    def _get_setting(self, key: str, default: str) -> str:
        return self._conf.get(key) or default

    def _create_rdd(self, node: plan.PlanNode) -> RDD[Any]:
        self._state.check_not_stopped()
        return RDD(node, self)

    @classmethod
    def getOrCreate(cls, conf: SparkConf | None = None) -> Self:
        """Return the newest active context, or a new one configured with `conf`."""
        active_contexts: list[Self] = list_active_contexts(cls)
        return active_contexts[-1] if active_contexts else cls(conf=conf)

    def stop(self) -> None:
        self._state.stop_context()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def __reduce__(self) -> NoReturn:
        raise OopError(
            f"{_DRIVER_ONLY_MESSAGE}. Pass the function the values that it needs instead."
        )

    def __repr__(self) -> str:
        return f"<Context master={self.master} appName={self.appName}>"

    @record_call
    def parallelize[T](self, c: Iterable[T], numSlices: int | None = None) -> RDD[T]:
        self._state.check_not_stopped()
        slice_count = self.defaultParallelism if numSlices is None else int(numSlices)
        if slice_count < 1:
            raise ValueError(f"numSlices must be at least 1, got {numSlices}")
        if isinstance(c, range):
            return self._create_rdd(source_nodes.RangeNode(c, slice_count))
        serializer = BlockSerializer(
            should_pickle_by_value=scope.get_settings().host.should_pickle_by_value
        )
        path = self._state.allocate_path()
        node = source_nodes.CollectionNode(c, slice_count, self._batchSize, serializer, path)
        return self._create_rdd(node)

    @record_call
    def range(
        self, start: int, end: int | None = None, step: int = 1, numSlices: int | None = None
    ) -> RDD[int]:
        numbers = range(0, start, step) if end is None else range(start, end, step)
        return self.parallelize(numbers, numSlices)

    @record_call
    def emptyRDD(self) -> RDD[Any]:
        return self._create_rdd(source_nodes.EmptyNode())

    @record_call
    def union[T](self, rdds: Sequence[RDD[T]]) -> RDD[T]:
        return self._create_rdd(plan.UnionNode(list(map(rdds[0]._get_checked_node, rdds))))

    @record_call
    def textFile(
        self, name: str, minPartitions: int | None = None, use_unicode: bool = True
    ) -> RDD[str]:
        create_reader = partial(text_files.LineReader, use_unicode=use_unicode)
        return self._create_split_file_rdd("textFile", name, minPartitions, create_reader)

    @record_call
    def pickleFile(self, name: str, minPartitions: int | None = None) -> RDD[Any]:
        from oop_engine.runtime.formats.sequence_files import PickleFileReader

        return self._create_split_file_rdd("pickleFile", name, minPartitions, PickleFileReader)

    @record_call
    def binaryRecords(self, path: str, recordLength: int) -> RDD[bytes]:
        if recordLength < 1:
            raise ValueError(f"recordLength must be at least 1, got {recordLength}")
        create_reader = partial(text_files.FixedLengthRecordReader, record_length=recordLength)
        return self._create_split_file_rdd("binaryRecords", path, 1, create_reader)

    def _create_split_file_rdd(
        self,
        method: str,
        paths: str,
        min_partitions: int | None,
        create_reader: Callable[[PartitionKey, FileSplit], PartitionReader],
    ) -> RDD[Any]:
        reject_unsupported_settings(UNSUPPORTED_READ_SETTINGS, self._conf, method)
        min_partitions = min_partitions or self.defaultMinPartitions
        node = source_nodes.SplitFileNode(method, paths, min_partitions, create_reader)
        return self._create_rdd(node)

    @record_call
    def wholeTextFiles(
        self, path: str, minPartitions: int | None = None, use_unicode: bool = True
    ) -> RDD[tuple[str, str]]:
        min_partitions = minPartitions or self.defaultMinPartitions

        def get_partition_bytes(files: list[InputFile]) -> int:
            return -(-sum(file.size for file in files) // min_partitions)

        return self._create_whole_file_rdd(
            "wholeTextFiles", path, str if use_unicode else bytes, get_partition_bytes
        )

    @record_call
    def binaryFiles(self, path: str, minPartitions: int | None = None) -> RDD[tuple[str, bytes]]:
        min_partitions = max(minPartitions or 1, self.defaultParallelism)

        def get_partition_bytes(files: list[InputFile]) -> int:
            cost = sum(file.size + _OPEN_COST_BYTES for file in files)
            return min(_MAX_BINARY_PARTITION_BYTES, max(_OPEN_COST_BYTES, cost // min_partitions))

        return self._create_whole_file_rdd("binaryFiles", path, None, get_partition_bytes)

    def _create_whole_file_rdd(
        self,
        method: str,
        paths: str,
        text_type: type[str] | type[bytes] | None,
        get_partition_bytes: Callable[[list[InputFile]], int],
    ) -> RDD[Any]:
        reject_unsupported_settings(UNSUPPORTED_READ_SETTINGS, self._conf, method)
        node = source_nodes.WholeFileNode(method, paths, text_type, get_partition_bytes)
        return self._create_rdd(node)

    def broadcast[T](self, value: T) -> Broadcast[T]:
        self._state.check_not_stopped()
        return Broadcast._create_on_driver(value, self._state)

    def accumulator[T](
        self, value: T, accum_param: AccumulatorParam[T] | None = None
    ) -> Accumulator[T]:
        return Accumulator._create_on_driver(value, accum_param, self._state)

    def runJob[T](
        self,
        rdd: RDD[Any],
        partitionFunc: Callable[[Iterator[Any]], Iterable[T]],
        partitions: Sequence[int] | None = None,
        allowLocal: bool = False,
    ) -> list[T]:
        partition_count = rdd.getNumPartitions()
        if not all(0 <= partition < partition_count for partition in partitions or ()):
            raise ValueError(f"partitions must be in range({partition_count}), got {partitions}")
        results = rdd._apply_user_function(OperatorKind.PARTITION, "runJob", partitionFunc)
        with results._create_scheduler() as scheduler:
            return scheduler.collect_records(partitions)

    @property
    def defaultParallelism(self) -> int:
        return int(self._conf.get("spark.default.parallelism") or self._default_parallelism)

    @property
    def defaultMinPartitions(self) -> int:
        return min(self.defaultParallelism, 2)

    @property
    def version(self) -> str:
        """The imported PySpark's version, if any, so that version checks match real Spark's."""
        return str(getattr(sys.modules.get("pyspark"), "__version__", SPARK_VERSION))

    @property
    def applicationId(self) -> str:
        return f"local-{self._start_time_ms}"

    @property
    def startTime(self) -> int:
        return self._start_time_ms

    @property
    def uiWebUrl(self) -> None:
        return None

    @property
    def resources(self) -> dict[str, object]:
        return {}

    def sparkUser(self) -> str:
        import getpass

        return os.environ.get("SPARK_USER") or getpass.getuser()

    def getConf(self) -> SparkConf:
        return SparkConf().setAll(self._conf.getAll())

    def setLogLevel(self, logLevel: str) -> None:
        """Do nothing: the embedded engine has no Spark log."""

    @classmethod
    def setSystemProperty(cls, key: str, value: str) -> None:
        cls._system_properties[key] = value

    @classmethod
    def getSystemProperty(cls, key: str) -> str | None:
        return cls._system_properties.get(key)

    def setCheckpointDir(self, dirName: str) -> None:
        self._checkpoint_dir = convert_path_to_url(
            os.path.abspath(parse_local_path(dirName, "setCheckpointDir"))
        )

    def getCheckpointDir(self) -> str | None:
        return self._checkpoint_dir

    _gateway = JvmOnlyAttribute()
    _jsc = JvmOnlyAttribute()
    _jvm = JvmOnlyAttribute()
    dump_profiles = JvmOnlyMethod()
    hadoopFile = JvmOnlyMethod()
    hadoopRDD = JvmOnlyMethod()
    newAPIHadoopFile = JvmOnlyMethod()
    newAPIHadoopRDD = JvmOnlyMethod()
    sequenceFile = JvmOnlyMethod()
    show_profiles = JvmOnlyMethod()
    statusTracker = JvmOnlyMethod()


def _parse_core_count(master: str) -> int:
    match = re.fullmatch(r"local(?:\[(\*|[1-9]\d*)(?:\s*,\s*\d+)?\])?", master)
    if match is None:
        raise_unsupported(f"the master {master!r}, which is not of the form local[N],")
    if match[1] != "*":
        return int(match[1] or 1)
    return os.process_cpu_count() or 1


def _parse_memory_size(size: str) -> int:
    match = re.fullmatch(r"([1-9]\d*)([kmgt])b?", size.lower())
    if match is None:
        raise ValueError(f"spark.python.worker.memory must be a size such as 512m, got {size!r}")
    return int(match[1]) << 10 * ("kmgt".index(match[2]) + 1)
