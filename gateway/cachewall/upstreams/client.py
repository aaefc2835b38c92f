"""Calling a replica as its kind expects: at the right address, and with the account's credential."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote, urlencode

from cachewall.config.settings import Timeouts
from cachewall.sharing.resources import Resources, Sharing
from cachewall.upstreams.httpx_transport import HttpxTransport
from cachewall.upstreams.queues import UpstreamQueues, WorkerShare
from cachewall.upstreams.refused_fields import RefusedFields
from cachewall.upstreams.routes import Route
from cachewall.upstreams.transport import Endpoint, Response, Transport
from cachewall.walls.partition import Partition

if TYPE_CHECKING:
    from cachewall.upstreams.entra import EntraTokens

_AZURE_DEPLOYMENT_PATHS = ("/chat/completions", "/completions", "/embeddings")
_GATEWAY_ACCOUNT = "the gateway"  # No tenant's name has a space.
_ONLY_WORKER = WorkerShare()

_Send = Callable[[Endpoint, str, str, Mapping[str, str], bytes | None, Timeouts], AbstractAsyncContextManager[Response]]


class HttpCall(NamedTuple):
    """A request for an upstream, before it has an address or a credential."""

    path: str  # below an OpenAI-style base URL; or, with `at_root`, below the server's root
    body: bytes | None = None
    method: str = "POST"
    headers: Mapping[str, str] = {}
    query: Sequence[tuple[str, str]] = ()
    api_version: str | None = None  # Azure's, as the tenant gave it
    at_root: bool = False


class UpstreamClient:
    """Sends calls to replicas. Model calls go over `model_transport`, and all others over `transport`."""

    def __init__(self, model_transport: Transport, share: WorkerShare = _ONLY_WORKER) -> None:
        self.transport = HttpxTransport()
        self.queues = UpstreamQueues(share)
        self.sharing = Sharing()
        self.refused_fields = RefusedFields()
        self._model_transport = model_transport
        self._entra: EntraTokens | None = None

    async def aclose(self) -> None:
        """Close all connections."""
        if self._entra:
            await self._entra.aclose()
        await self._model_transport.aclose()
        await self.transport.aclose()

    def send(
        self, partition: Partition, route: Route, endpoint: Endpoint, call: HttpCall, timeouts: Timeouts | None = None
    ) -> AbstractAsyncContextManager[Response]:
        """Send a call that runs a model or counts tokens, for `async with`, on a connection of `partition`'s own.

        Check the reply inside the block: if the block raises, the connection is not used again.
        """
        send = partial(self._model_transport.send_for, partition)
        return self._send(send, route, endpoint, call, timeouts or route.upstream.timeouts)

    def resources_for_checks(self, route: Route) -> Resources:
        """Open resources for one of the gateway's own calls. What a tenant's own server sends is that tenant's."""
        return Resources(self.sharing, route.owner or _GATEWAY_ACCOUNT)

    def send_control(
        self, route: Route, endpoint: Endpoint, call: HttpCall, timeouts: Timeouts
    ) -> AbstractAsyncContextManager[Response]:
        """Send a call that reads or manages the engine itself, for `async with`."""
        return self._send(self.transport.send, route, endpoint, call, timeouts)

    def _send(
        self, send: _Send, route: Route, endpoint: Endpoint, call: HttpCall, timeouts: Timeouts
    ) -> AbstractAsyncContextManager[Response]:
        headers = _headers_for(route, call)
        path = _path_for(route, endpoint, call)
        endpoint = _endpoint_for(route, endpoint, call)
        if route.urls_owner:
            endpoint = endpoint._replace(owner=route.urls_owner)
        if route.upstream.entra and not route.api_key and not route.owner:
            call = call._replace(path=path, headers=headers)
            return self._send_with_entra_token(send, endpoint, call, timeouts)
        return send(endpoint, call.method, path, headers, call.body, timeouts)

    @asynccontextmanager
    async def _send_with_entra_token(
        self, send: _Send, endpoint: Endpoint, call: HttpCall, timeouts: Timeouts
    ) -> AsyncIterator[Response]:
        if self._entra is None:
            from cachewall.upstreams import entra  # It needs an optional extra.

            self._entra = entra.EntraTokens()
        headers = {**call.headers, "authorization": f"Bearer {await self._entra.token()}"}
        async with send(endpoint, call.method, call.path, headers, call.body, timeouts) as response:
            yield response


def _headers_for(route: Route, call: HttpCall) -> dict[str, str]:
    """Return the call's headers with those of the kind, and the account's key if it has one."""
    headers = {**call.headers, **route.kind.headers}
    if not route.api_key:
        return headers
    if route.kind.key_header == "authorization":
        headers["authorization"] = f"Bearer {route.api_key.value}"
    else:
        headers[route.kind.key_header] = route.api_key.value
    return headers


def _endpoint_for(route: Route, endpoint: Endpoint, call: HttpCall) -> Endpoint:
    """Return the base URL below which this kind of upstream has the call's path."""
    if call.at_root:
        return endpoint.root
    if route.upstream.kind == "azure":
        return Endpoint(_azure_url(route, endpoint.url, call), endpoint.host)
    if route.kind.messages_prefix and call.path.startswith("/messages"):
        return Endpoint(endpoint.root.url + route.kind.messages_prefix, endpoint.host)
    has_no_path = endpoint.url.count("/") == 2
    if route.kind.self_hosted and has_no_path:
        return Endpoint(endpoint.url + "/v1", endpoint.host)
    return endpoint


def _azure_url(route: Route, url: str, call: HttpCall) -> str:
    """Return the base URL of Azure's v1 API or, where a version is named, of its older API."""
    if url.endswith("/v1"):
        return url
    url = url.removesuffix("/openai") + "/openai"
    if not _azure_version(route, call):
        return url + "/v1"
    if call.path in _AZURE_DEPLOYMENT_PATHS:
        return f"{url}/deployments/{quote(route.upstream_model, safe='')}"
    return url


def _azure_version(route: Route, call: HttpCall) -> str | None:
    return route.upstream.api_version or call.api_version


def _path_for(route: Route, endpoint: Endpoint, call: HttpCall) -> str:
    """Return the call's path with its query. Only Azure's older API is told a version."""
    query = call.query
    if route.upstream.kind == "azure" and not call.at_root and not endpoint.url.endswith("/v1"):
        version = _azure_version(route, call)
        if version:
            query = [*query, ("api-version", version)]
    if query:
        return f"{call.path}?{urlencode(query)}"
    return call.path
