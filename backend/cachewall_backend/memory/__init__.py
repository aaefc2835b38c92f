"""KV pages: the books (`pool`) and, apart from them, the tensors and their stamps (`store`)."""
