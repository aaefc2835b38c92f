"""The gateway's own checks of its upstreams."""
