"""Calling a replica as its kind expects: the address, and the account's credential."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote, urlencode

from cachewall.config.settings import Timeouts
from cachewall.upstreams.routes import Route
from cachewall.upstreams.transport import Endpoint, Sending, Transport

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

    def send(self, route: Route, endpoint: Endpoint, call: Call, timeouts: Timeouts | None = None) -> Sending:
        headers = {**call.headers, **route.kind.headers}
        if key := route.api_key:
            name = route.kind.key_header
            headers[name] = f"Bearer {key.value}" if name == "authorization" else key.value
        endpoint, path = _address(route, endpoint, call)
        sending = self.transport.send(
            endpoint, call.method, path, headers, call.body, timeouts or route.upstream.timeouts
        )
        if route.upstream.entra and not (key or route.owner):
            sending.late_headers = self._entra_credential
        return sending

    async def _entra_credential(self) -> dict[str, str]:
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
    endpoint = endpoint if url == endpoint.url else Endpoint(url, endpoint.host)
    return endpoint, f"{path}?{urlencode(query)}" if query else path
