"""The worker processes and their pool."""
