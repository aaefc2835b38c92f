"""Serving embeddings from a sentence-transformers model. Nothing is cached, and each input is computed by itself."""
