"""Calling a replica as its kind expects: the address, and the account's credential."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote, urlencode

from cachewall.config.settings import Timeouts
from cachewall.upstreams.routes import Route
from cachewall.upstreams.transport import Endpoint, Response, Transport

if TYPE_CHECKING:
    from cachewall.upstreams.entra import EntraTokens

_AZURE_BY_DEPLOYMENT = ("/chat/completions", "/completions", "/embeddings")


class Call(NamedTuple):
    path: str  # below an OpenAI-style base URL, or below the server's root
    body: bytes | None = None
    method: str = "POST"
    headers: Mapping[str, str] = {}
    query: Sequence[tuple[str, str]] = ()
    api_version: str | None = None  # Azure's, as the tenant gave it
    at_root: bool = False


class UpstreamClient:
    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self._entra: EntraTokens | None = None

    async def aclose(self) -> None:
        if self._entra:
            await self._entra.aclose()
        await self.transport.aclose()

    @asynccontextmanager
    async def send(
        self, route: Route, endpoint: Endpoint, call: Call, timeouts: Timeouts | None = None
    ) -> AsyncIterator[Response]:
        headers = {**call.headers, **route.kind.headers, **await self._credential(route)}
        endpoint, path = _address(route, endpoint, call)
        async with self.transport.send(
            endpoint, call.method, path, headers, call.body, timeouts or route.upstream.timeouts
        ) as response:
            yield response

    async def _credential(self, route: Route) -> dict[str, str]:
        if route.api_key:
            header = route.kind.key_header
            return {header: f"Bearer {route.api_key.value}" if header == "authorization" else route.api_key.value}
        if route.owner or not route.upstream.entra:
            return {}
        if self._entra is None:
            from cachewall.upstreams import entra  # an optional extra

            self._entra = entra.EntraTokens()
        return {"authorization": f"Bearer {await self._entra.token()}"}


def _address(route: Route, endpoint: Endpoint, call: Call) -> tuple[Endpoint, str]:
    url, path, query = endpoint.url, call.path, list(call.query)
    if call.at_root:
        url = endpoint.root.url
    elif route.upstream.kind == "azure":
        if not url.endswith("/v1"):
            url = url.removesuffix("/openai") + "/openai"
            if version := route.upstream.api_version or call.api_version:
                query.append(("api-version", version))
                url += f"/deployments/{quote(route.upstream_model, safe='')}" * (path in _AZURE_BY_DEPLOYMENT)
            else:
                url += "/v1"
    elif path.startswith("/messages") and route.kind.messages_prefix:
        url = endpoint.root.url + route.kind.messages_prefix
    elif route.kind.self_hosted and url.count("/") == 2:
        url += "/v1"
    return endpoint._replace(url=url), f"{path}?{urlencode(query)}" if query else path
