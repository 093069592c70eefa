"""Intercepts the PySpark methods that run a job, and chooses the collectors of each."""
