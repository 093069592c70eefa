"""Captures the failures of PySpark RDDs."""
