"""Reads cachewall.yaml and the tenants' policies into frozen, typed objects. `load.load_config` is the way in."""
