"""Applies edited source to a running process."""
