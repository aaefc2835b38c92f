"""The forward pass over a paged cache, three ways: plain PyTorch, native CPU kernels, and Triton."""
