"""KV transfer for split serving: a decode worker has a prefill worker compute a prompt, and pulls its KV in pieces."""
