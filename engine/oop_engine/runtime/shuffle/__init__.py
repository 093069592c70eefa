"""Partitions, writes, reads and sorts shuffled data."""
