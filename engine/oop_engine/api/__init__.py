"""PySpark's RDD API, implemented by building plans for the embedded engine."""
