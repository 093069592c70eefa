"""Finds aggregations whose result depends on partitioning or order."""
