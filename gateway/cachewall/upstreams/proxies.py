"""Choosing the proxy that a connection goes through."""

import base64
import ipaddress
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

from cachewall.config.network import DIRECT, ProxyUrl, parse_proxy
from cachewall.config.values import port_of


class Proxy(NamedTuple):
    """A forward proxy, and the header that signs in to it."""

    host: str
    port: int
    is_tls: bool
    authorization: str | None

    @property
    def headers(self) -> dict[str, str]:
        """The headers that the proxy itself is sent."""
        if self.authorization is None:
            return {}
        return {"proxy-authorization": self.authorization}


def proxy_for(configured: ProxyUrl | None, host: str, port: int, *, is_tls: bool) -> Proxy | None:
    """Return the configured proxy, or else the environment's. Raises `ValueError` if that one is not valid."""
    if configured is None:
        configured = _from_environment(host, port) if is_tls else DIRECT
    if configured == DIRECT:
        return None
    url = urlsplit(configured.value)
    authorization = None
    if url.username is not None:
        credentials = f"{unquote(url.username)}:{unquote(url.password or '')}"
        authorization = "Basic " + base64.b64encode(credentials.encode()).decode()
    return Proxy(url.hostname or "", port_of(url), url.scheme == "https", authorization)


def _from_environment(host: str, port: int) -> ProxyUrl:
    """Go by `HTTPS_PROXY` and `NO_PROXY`, in either case."""
    variables = getproxies_environment()
    if "https" not in variables:
        return DIRECT
    exceptions = [entry.strip().removeprefix("*.") for entry in variables.get("no", "").split(",")]
    if "*" in exceptions or proxy_bypass_environment(f"{host}:{port}", {"no": ",".join(exceptions)}):
        return DIRECT
    if any(_is_in_network(host, entry) for entry in exceptions):
        return DIRECT
    return parse_proxy(variables["https"].strip())


def _is_in_network(host: str, entry: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    return False
