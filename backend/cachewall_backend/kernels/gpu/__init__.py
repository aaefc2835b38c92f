"""Triton kernels, and the functions that launch them. They read the weights and the KV pages in place."""
