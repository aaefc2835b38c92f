"""Sharing the process's time and memory among tenants, so that none can take them from the others."""
