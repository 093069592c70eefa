"""Runs PySpark's API on the embedded engine and Sail, for `--oop-no-jvm`."""
