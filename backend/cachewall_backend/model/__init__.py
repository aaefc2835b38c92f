"""Loading a model: its files, configuration, weights, tokenizer and grammars."""
