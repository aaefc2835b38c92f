"""Model files, the tokenizer and the forward pass."""
