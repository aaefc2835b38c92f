"""KV memory: the page allocator (`pool`) and, independent of it, the tensors (`store`) and their ownership stamps."""
