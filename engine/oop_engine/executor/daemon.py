"""Starts PySpark's worker daemon from the installed PySpark instead of the zips that Spark adds.

Python cannot cache the bytecode of a zip, and before every task PySpark invalidates the import
caches, which re-reads the index of each zip and jar on `sys.path`. That dominates the run time of a
small task.
"""

import runpy
import sys

if __name__ == "__main__":
    BUNDLED_SUFFIXES = ("pyspark.zip", "-src.zip", ".jar")
    for entry in [entry for entry in sys.path if entry.endswith(BUNDLED_SUFFIXES)]:
        sys.path.remove(entry)
        sys.path_importer_cache.pop(entry, None)
    runpy.run_module("pyspark.daemon", run_name="__main__", alter_sys=True)
