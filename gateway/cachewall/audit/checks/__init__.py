"""The checks of `cachewall audit`, one to a module."""
