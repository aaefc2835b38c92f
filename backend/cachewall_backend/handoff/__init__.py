"""Split serving: a decode worker orders each prompt from a prefill worker, and pulls its KV piece by piece."""
