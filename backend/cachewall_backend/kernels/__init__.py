"""The compute kernels: attention, matrix products, norms and RoPE."""
