"""Captures failures on real Spark."""
