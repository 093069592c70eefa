"""Reads and writes the files of the embedded engine."""
