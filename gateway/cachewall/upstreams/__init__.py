"""Reaching upstreams: routes, replicas, the HTTP transports, and reading capacity and token counts."""

import sys

# httpx imports its own command line if it can, and with it rich, click and Pygments, which take 4 MB.
sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
