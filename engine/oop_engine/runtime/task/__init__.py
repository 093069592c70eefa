"""Runs one task of the embedded engine."""
