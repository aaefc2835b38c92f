"""Reaching upstreams: routes, replicas, the HTTP transports, and reading capacity and token counts."""
