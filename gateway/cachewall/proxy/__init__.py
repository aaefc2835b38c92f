"""The tenants' port and the request path."""
