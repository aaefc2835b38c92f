"""The GPU tests and the GPU benchmark. `python -m benchmarks.gpu` runs them."""
