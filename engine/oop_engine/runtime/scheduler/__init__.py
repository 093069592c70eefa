"""Splits plans into stages and tasks, and schedules them."""
