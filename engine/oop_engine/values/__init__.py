"""Serializes closures, records and variables."""
