"""CPU kernels, compiled by Numba: fp32 arithmetic over fp16 weights."""
