"""A paged-KV inference server whose pages are checked for ownership when they are read."""
