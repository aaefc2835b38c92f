"""The `cachewall` command."""
