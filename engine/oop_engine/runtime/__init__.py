"""The embedded engine's runtime, which executes a plan as stages of tasks on worker processes."""
