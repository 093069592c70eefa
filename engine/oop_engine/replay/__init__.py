"""Turns a snapshot back into frames and operators that can run."""
