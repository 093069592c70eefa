"""See the record that killed a Spark job, and debug it in pdb.

This module is the whole public API. Each name is imported when it is first used.

PYTEST_DONT_REWRITE
"""

from importlib import import_module as _import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from oop_engine.api.accumulators import Accumulator, AccumulatorParam
    from oop_engine.api.broadcast import Broadcast
    from oop_engine.api.conf import SparkConf, StorageLevel
    from oop_engine.api.context import Context
    from oop_engine.api.mapreduce import MapReduce
    from oop_engine.api.rdd import RDD
    from oop_engine.capture.error_handler import SKIP, handle
    from oop_engine.driver.failures import Failures, Group, IgnoreLimitExceeded, JobFailed
    from oop_engine.errors import (
        MissingInput,
        OopError,
        OutputExists,
        SideEffectRefused,
        Unpicklable,
        Unsupported,
    )
    from oop_engine.runtime.scheduler.crash_report import WorkerDied
    from oop_engine.runtime.task_context import SparkFiles, TaskContext
    from pytest_oop.artifacts import load
    from pytest_oop.artifacts.archive import BadArtifact
    from pytest_oop.checks.aggregations.counterexample import NonDeterministic
    from pytest_oop.checks.aggregations.determinism import check_aggregate, check_reduce
    from pytest_oop.forecast.errors import CannotForecast
    from pytest_oop.forecast.profile import Profile
    from pytest_oop.forecast.reliability import Reliability
    from pytest_oop.forecast.scenario import Forecast
    from pytest_oop.harness import Harness

_EXPORTS_BY_MODULE = {
    "oop_engine.api.conf": ("SparkConf", "StorageLevel"),
    "oop_engine.api.context": ("Context",),
    "oop_engine.api.mapreduce": ("MapReduce",),
    "oop_engine.api.rdd": ("RDD",),
    "oop_engine.api.accumulators": ("Accumulator", "AccumulatorParam"),
    "oop_engine.api.broadcast": ("Broadcast",),
    "oop_engine.errors": (
        "MissingInput",
        "OopError",
        "OutputExists",
        "SideEffectRefused",
        "Unpicklable",
        "Unsupported",
    ),
    "oop_engine.driver.failures": ("Failures", "Group", "IgnoreLimitExceeded", "JobFailed"),
    "oop_engine.capture.error_handler": ("SKIP", "handle"),
    "oop_engine.runtime.scheduler.crash_report": ("WorkerDied",),
    "oop_engine.runtime.task_context": ("SparkFiles", "TaskContext"),
    "pytest_oop.artifacts": ("BadArtifact", "load"),
    "pytest_oop.forecast.errors": ("CannotForecast",),
    "pytest_oop.forecast.profile": ("Profile",),
    "pytest_oop.forecast.reliability": ("Reliability",),
    "pytest_oop.forecast.scenario": ("Forecast",),
    "pytest_oop.checks.aggregations.counterexample": ("NonDeterministic",),
    "pytest_oop.checks.aggregations.determinism": ("check_aggregate", "check_reduce"),
    "pytest_oop.harness": ("Harness",),
}

__all__ = [
    "RDD",
    "SKIP",
    "Accumulator",
    "AccumulatorParam",
    "BadArtifact",
    "Broadcast",
    "CannotForecast",
    "Context",
    "Failures",
    "Forecast",
    "Group",
    "Harness",
    "IgnoreLimitExceeded",
    "JobFailed",
    "MapReduce",
    "MissingInput",
    "NonDeterministic",
    "OopError",
    "OutputExists",
    "Profile",
    "Reliability",
    "SideEffectRefused",
    "SparkConf",
    "SparkFiles",
    "StorageLevel",
    "TaskContext",
    "Unpicklable",
    "Unsupported",
    "WorkerDied",
    "check_aggregate",
    "check_reduce",
    "handle",
    "load",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module_name, names in _EXPORTS_BY_MODULE.items():
            if name in names:
                globals()[name] = getattr(_import_module(module_name), name)
                return globals()[name]
        raise AttributeError(f"module 'pytest_oop' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
