"""The `forecast` command, which sweeps one parameter over a range."""
