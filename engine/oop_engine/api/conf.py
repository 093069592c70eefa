"""`SparkConf` and `StorageLevel`. PySpark's own classes are accepted wherever these are."""

from collections.abc import Iterable
from typing import ClassVar, Self

from oop_engine.api.unsupported import raise_unsupported


class SparkConf:
    """PySpark's `SparkConf`: string settings by name."""

    __module__ = "pytest_oop"

    def __init__(
        self, loadDefaults: bool = True, _jvm: object = None, _jconf: object = None
    ) -> None:
        self._settings: dict[str, str] = {}

    def set(self, key: str, value: object) -> Self:
        self._settings[key] = str(value)
        return self

    def setIfMissing(self, key: str, value: object) -> Self:
        return self if self.contains(key) else self.set(key, value)

    def setMaster(self, value: str) -> Self:
        return self.set("spark.master", value)

    def setAppName(self, value: str) -> Self:
        return self.set("spark.app.name", value)

    def setSparkHome(self, value: str) -> Self:
        return self.set("spark.home", value)

    def setExecutorEnv(
        self,
        key: str | None = None,
        value: str | None = None,
        pairs: Iterable[tuple[str, object]] | None = None,
    ) -> Self:
        if (key is None) == (pairs is None):
            raise RuntimeError("setExecutorEnv takes either a key and a value, or pairs")
        variables: Iterable[tuple[object, object]] = [(key, value)] if pairs is None else pairs
        return self.setAll((f"spark.executorEnv.{name}", text) for name, text in variables)

    def setAll(self, pairs: Iterable[tuple[str, object]]) -> Self:
        for key, value in pairs:
            self.set(key, value)
        return self

    def get(self, key: str, defaultValue: str | None = None) -> str | None:
        return self._settings.get(key, defaultValue)

    def getAll(self) -> list[tuple[str, str]]:
        return list(self._settings.items())

    def contains(self, key: str) -> bool:
        return key in self._settings

    def toDebugString(self) -> str:
        return "\n".join(map("=".join, self.getAll()))


class StorageLevel:
    """PySpark's `StorageLevel`. At every level, the embedded engine stores pickles in a file."""

    __module__ = "pytest_oop"

    NONE: ClassVar[StorageLevel]
    MEMORY_ONLY: ClassVar[StorageLevel]
    MEMORY_AND_DISK: ClassVar[StorageLevel]

    def __init__(
        self,
        useDisk: bool,
        useMemory: bool,
        useOffHeap: bool,
        deserialized: bool,
        replication: int = 1,
    ) -> None:
        self.useDisk = useDisk
        self.useMemory = useMemory
        self.useOffHeap = useOffHeap
        self.deserialized = deserialized
        self.replication = replication

    def __eq__(self, other: object) -> bool:
        return vars(self) == getattr(other, "__dict__", None)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        return f"StorageLevel{tuple(vars(self).values())}"

    def __str__(self) -> str:
        storage_flags = {"Disk": self.useDisk, "Memory": self.useMemory, "OffHeap": self.useOffHeap}
        format_label = "Deserialized" if self.deserialized else "Serialized"
        storage_labels = (label for label, is_used in storage_flags.items() if is_used)
        return " ".join([*storage_labels, format_label, f"{self.replication}x Replicated"])


_UNREPLICATED_LEVELS = (
    "NONE",
    "OFF_HEAP",
    "DISK_ONLY",
    "MEMORY_ONLY",
    "MEMORY_AND_DISK",
    "MEMORY_AND_DISK_DESER",
)
for _name in (
    *_UNREPLICATED_LEVELS,
    "DISK_ONLY_2",
    "DISK_ONLY_3",
    "MEMORY_ONLY_2",
    "MEMORY_AND_DISK_2",
):
    _is_off_heap = _name == "OFF_HEAP"
    _storage_flags = (
        "DISK" in _name or _is_off_heap,
        "MEMORY" in _name or _is_off_heap,
        _is_off_heap,
    )
    _replication = int(_name[-1]) if _name[-1].isdigit() else 1
    setattr(StorageLevel, _name, StorageLevel(*_storage_flags, "DESER" in _name, _replication))

# Each setting maps to its default value, which is the only supported one.
UNSUPPORTED_READ_SETTINGS = {
    "spark.hadoop.textinputformat.record.delimiter": "\n",
    "spark.hadoop.mapreduce.input.fileinputformat.input.dir.recursive": "false",
    "spark.hadoop.mapred.input.dir.recursive": "false",
    "spark.hadoop.mapreduce.input.pathFilter.class": "",
    "spark.files.ignoreCorruptFiles": "false",
    "spark.files.ignoreMissingFiles": "false",
}
UNSUPPORTED_WRITE_SETTINGS = {
    "spark.hadoop.mapreduce.output.fileoutputformat.compress": "false",
    "spark.hadoop.mapred.output.compress": "false",
    "spark.hadoop.validateOutputSpecs": "true",
}


def reject_unsupported_settings(settings: dict[str, str], conf: SparkConf, method: str) -> None:
    """Raise `Unsupported` for `method` if `conf` changes any of `settings` from its default."""
    for name, default_value in settings.items():
        if str(conf.get(name, default_value)).lower() != default_value:
            raise_unsupported(f"{method} under the setting {name}")
