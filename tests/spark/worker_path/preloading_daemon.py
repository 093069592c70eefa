"""PySpark's worker daemon, with the workers' imports done once, before it forks.

Spark discards a Python worker after each failed task, and these tests fail hundreds of tasks. By
default each replacement compiles PySpark from `pyspark.zip` and imports pandas and PyArrow again.
Only the shared sessions use this module: suites in subprocesses run the default daemon.
"""

import gc
import importlib
import importlib.util
import os
import runpy
import sys

PRELOADED_MODULES = (
    "pandas",
    "pyarrow",
    "pyarrow.compute",
    "pyspark.worker",
    "oop_engine.executor.rdd_runner",
    "oop_engine.executor.udf_wrappers",
)

if __name__ == "__main__":
    sys.path[:] = [entry for entry in sys.path if not entry.endswith((".zip", ".jar"))]
    # A process that forks must have no other threads.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    os.environ["JE_ARROW_MALLOC_CONF"] = "background_thread:false"
    for module_name in PRELOADED_MODULES:
        if importlib.util.find_spec(module_name.partition(".")[0]):
            importlib.import_module(module_name)
    gc.freeze()  # A worker calls gc.collect() after every task.
    runpy.run_module("pyspark.daemon", run_name="__main__", alter_sys=True)
