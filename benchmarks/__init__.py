"""Benchmarks of speed and memory. Run each with `python -m benchmarks.NAME`; docs/benchmarks.md has the results."""
