"""The public `RDD` class, which adds the file output methods to the mixins."""

from oop_engine.api import conf
from oop_engine.api.numeric_functions import StatisticsMixin
from oop_engine.api.partition_functions import encode_line
from oop_engine.api.unsupported import JvmOnlyAttribute, JvmOnlyMethod, raise_unsupported
from oop_engine.capture.operators import OperatorKind
from oop_engine.runtime.formats.input_splits import parse_local_path
from oop_engine.runtime.formats.output_committer import FileWriter, stage_output_directory

_SUFFIXES_BY_CODEC = {
    None: "",
    "org.apache.hadoop.io.compress.GzipCodec": ".gz",
    "org.apache.hadoop.io.compress.BZip2Codec": ".bz2",
}


class RDD[T](StatisticsMixin[T]):
    """PySpark's `RDD`, on the embedded engine. PySpark's documentation applies to its methods."""

    __module__ = "pytest_oop"

    def saveAsTextFile(self, path: str, compressionCodecClass: str | None = None) -> None:
        suffix = _SUFFIXES_BY_CODEC.get(compressionCodecClass or None)
        if suffix is None:
            raise_unsupported(f"saveAsTextFile with {compressionCodecClass}")
        lines = self._apply_builtin(OperatorKind.MAP, "saveAsTextFile", encode_line)
        lines._save_files("saveAsTextFile", path, suffix=suffix)

    def saveAsPickleFile(self, path: str, batchSize: int = 10) -> None:
        self._save_files(
            "saveAsPickleFile", path, pickle_batch_size=batchSize if batchSize > 0 else 1024
        )

    def _save_files(
        self, method: str, path: str, suffix: str = "", pickle_batch_size: int | None = None
    ) -> None:
        conf.reject_unsupported_settings(conf.UNSUPPORTED_WRITE_SETTINGS, self.ctx._conf, method)
        with (
            stage_output_directory(parse_local_path(path, method)) as directory,
            self._create_scheduler() as scheduler,
        ):
            scheduler.run_job(FileWriter(directory, suffix, pickle_batch_size))

    def getResourceProfile(self) -> None:
        return None

    _jrdd = JvmOnlyAttribute()
    barrier = JvmOnlyMethod()
    saveAsHadoopDataset = JvmOnlyMethod()
    saveAsHadoopFile = JvmOnlyMethod()
    saveAsNewAPIHadoopDataset = JvmOnlyMethod()
    saveAsNewAPIHadoopFile = JvmOnlyMethod()
    saveAsSequenceFile = JvmOnlyMethod()
    toDF = JvmOnlyMethod()
    withResources = JvmOnlyMethod()
