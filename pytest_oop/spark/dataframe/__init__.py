"""Captures the failures of DataFrame actions."""
