"""Calling a replica as its kind expects: at the right address, and with the account's credential."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from importlib import import_module
from typing import Protocol, cast
from urllib.parse import quote, urlencode

from cachewall.config.settings import Timeouts
from cachewall.sharing.resources import Resources, Sharing
from cachewall.upstreams.clouds.credentials import CloudCredentials, Signer, signs_in
from cachewall.upstreams.http_call import BETA_HEADER, AddressedCall, HttpCall
from cachewall.upstreams.httpx_transport import HttpxTransport
from cachewall.upstreams.queues import UpstreamQueues, WorkerShare
from cachewall.upstreams.refused_fields import RefusedFields
from cachewall.upstreams.routes import Route
from cachewall.upstreams.transport import Endpoint, Response, StreamedBody, Transport
from cachewall.walls.partition import Partition
from cachewall_wire.body import LARGE_BODY_BYTES

_AZURE_DEPLOYMENT_PATHS = ("/chat/completions", "/completions", "/embeddings", "/audio/", "/images/")
_GATEWAY_ACCOUNT = "the gateway"  # No tenant's name has a space.
_ONLY_WORKER = WorkerShare()

_Send = Callable[[Endpoint, str, str, Mapping[str, str], bytes | None, Timeouts], AbstractAsyncContextManager[Response]]


class _Cloud(Protocol):
    """The module in `clouds` that has the name of a kind."""

    def reshape(self, call: AddressedCall, model: str) -> AddressedCall:
        """Turn a call in a dialect's own form into the cloud's."""

    def read(self, response: Response, call: AddressedCall) -> Response:
        """Return the reply to such a call in the dialect's own form."""


class UpstreamClient:
    """Sends calls to replicas. Model calls go over `model_transport`, and all others over `transport`."""

    def __init__(self, model_transport: Transport, share: WorkerShare = _ONLY_WORKER) -> None:
        self.transport = HttpxTransport()
        self.queues = UpstreamQueues(share)
        self.sharing = Sharing()
        self.refused_fields = RefusedFields()
        self.cloud_credentials = CloudCredentials()
        self._model_transport = model_transport

    async def aclose(self) -> None:
        """Close all connections."""
        await self.cloud_credentials.aclose()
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

    def upload(
        self, route: Route, endpoint: Endpoint, call: HttpCall, body: StreamedBody
    ) -> AbstractAsyncContextManager[Response]:
        """Send a call with a large body, for `async with`, on a connection of its own."""

        def send(
            endpoint: Endpoint, method: str, path: str, headers: Mapping[str, str], _: bytes | None, timeouts: Timeouts
        ) -> AbstractAsyncContextManager[Response]:
            return self.transport.send(endpoint, method, path, headers, body, timeouts)

        return self._send(send, route, endpoint, call, route.upstream.timeouts)

    def _send(
        self, send: _Send, route: Route, endpoint: Endpoint, call: HttpCall, timeouts: Timeouts
    ) -> AbstractAsyncContextManager[Response]:
        addressed = AddressedCall(
            route.reaching(_endpoint_for(route, endpoint, call)),
            call.method,
            _path_for(route, endpoint, call),
            _headers_for(route, call),
            call.body,
        )
        if route.kind.is_cloud or route.upstream.entra:
            return self._send_to_cloud(send, route, addressed, timeouts)
        return send(*addressed, timeouts)

    @asynccontextmanager
    async def _send_to_cloud(
        self, send: _Send, route: Route, call: AddressedCall, timeouts: Timeouts
    ) -> AsyncIterator[Response]:
        """Put a call in the cloud's form, and sign it. A tenant's own account never gets the operator's identity."""
        signer = None
        if signs_in(route.upstream) and not route.owner:
            signer = await self.cloud_credentials.signer(route.upstream)
        cloud = _cloud_of(route)
        prepare = partial(_reshaped_and_signed, call, route, cloud, signer)
        call = await asyncio.to_thread(prepare) if len(call.body or b"") > LARGE_BODY_BYTES else prepare()
        async with send(*call, timeouts) as response:
            yield cloud.read(response, call) if cloud else response


def _cloud_of(route: Route) -> _Cloud | None:
    """Return the module for a route's cloud, if it has one. The first call imports that cloud's library."""
    if not route.kind.is_cloud:
        return None
    return cast(_Cloud, import_module(f"cachewall.upstreams.clouds.{route.upstream.kind}"))


def _reshaped_and_signed(
    call: AddressedCall, route: Route, cloud: _Cloud | None, signer: Signer | None
) -> AddressedCall:
    if cloud:
        call = cloud.reshape(call, route.upstream_model)
    if signer:
        call = call._replace(headers=call.headers | signer.sign(call, route.upstream))
    return call


def _headers_for(route: Route, call: HttpCall) -> dict[str, str]:
    """Return the call's headers with those of the kind and of the operator, and the account's key if it has one."""
    headers = {**call.headers, **route.kind.headers, **route.fixed_headers}
    if BETA_HEADER in route.fixed_headers and BETA_HEADER in call.headers:  # It is a list, so both count.
        headers[BETA_HEADER] += "," + call.headers[BETA_HEADER]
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
    if route.kind.messages_prefix and (route.kind.stores or call.path.startswith("/messages")):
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
    if call.path.startswith(_AZURE_DEPLOYMENT_PATHS):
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
