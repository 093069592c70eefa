"""Runs pdb on a worker's stack, which is rebuilt in this process."""
