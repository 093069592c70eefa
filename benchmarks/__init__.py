"""Benchmarks for the figures in docs/performance.md. Run them on an idle machine."""
