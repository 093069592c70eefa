"""Forecasts a pipeline's run time on more data and other pools, from runs on samples.

A `Profile` holds runs, measured by `profiler` or parsed by `event_log`. `cost_model` fits a graph
of stages to them, using `curve_fit`, and `simulator` runs that graph at the requested scale.
"""
