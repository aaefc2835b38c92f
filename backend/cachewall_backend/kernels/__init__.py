"""Attention and matrix products."""
