"""Tenants that live in the store, and that the admin API and the commands change."""
