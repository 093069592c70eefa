"""Generates the source of regression tests."""
