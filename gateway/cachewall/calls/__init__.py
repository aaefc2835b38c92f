"""Building one call to an upstream and reading its reply, for the request path and the probes alike."""
