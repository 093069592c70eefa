"""Stores blocks of records in memory and on disk."""
