"""One request about files or batches, once its tenant is known and it has been admitted."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from dataclasses import dataclass
from functools import cached_property

from starlette.datastructures import QueryParams

from cachewall.calls.outbound import header_list
from cachewall.config.policy import Policy
from cachewall.proxy.admission import Admission
from cachewall.proxy.downstream import Downstream
from cachewall.proxy.files.accounts import Account, MissingError, account_at
from cachewall.proxy.files.following import BatchFollower
from cachewall.proxy.files.ids import Ids
from cachewall.proxy.gateway import Gateway
from cachewall.proxy.request import ApiVersion, read_api_version
from cachewall.sharing.resources import Use
from cachewall.sharing.scratch import TRANSFER_BYTES
from cachewall.state.file_index import Record, Records
from cachewall.state.file_records import Api, StoredObject, object_key
from cachewall.tenants.authenticator import Caller
from cachewall.upstreams.routes import Route
from cachewall_wire.body import BODY_TIMEOUT_S, too_large_body
from cachewall_wire.disconnect import ClientGoneError
from cachewall_wire.errors import ApiError

_DROPPED_HEADER = "x-cachewall-dropped"
_UPLOAD_TIMEOUT_S = 3600


@dataclass
class FileRequest:
    """What each route for files and batches works with."""

    gateway: Gateway
    follower: BatchFollower
    client: Downstream
    caller: Caller
    admission: Admission

    @property
    def policy(self) -> Policy:
        return self.caller.policy

    @property
    def api(self) -> Api:
        """Whose API the client speaks."""
        return "anthropic" if self.client.dialect.name == "messages" else "openai"

    @cached_property
    def ids(self) -> Ids:
        return Ids(self.client.snapshot.keyring, self.policy.identity)

    @cached_property
    def query(self) -> QueryParams:
        return QueryParams(self.client.scope["query_string"])

    @cached_property
    def version(self) -> ApiVersion:
        return read_api_version(self.client)

    def report_dropped(self, names: Collection[str]) -> None:
        """Tell the client which of its fields are not sent upstream."""
        self.client.reply.set_or_clear(_DROPPED_HEADER, header_list(names))

    def version_for(self, route: Route) -> ApiVersion:
        """Return the version to ask an upstream for, and name the betas that it is not sent in the reply."""
        version, dropped_betas = self.version.with_betas_among(route.betas)
        headers = self.client.reply.headers
        if dropped_betas:
            names = (headers.get(_DROPPED_HEADER), header_list(dropped_betas))
            headers[_DROPPED_HEADER] = ", ".join(filter(None, names))
        return version

    async def find(self, records: Records[Record], sealed_id: str, param: str | None = None) -> Record:
        """Return the tenant's record that has an id. Raises the same 404 for every other id."""
        unsealed = self.ids.open(sealed_id)
        record = None
        if unsealed:
            record = await records.get(self.policy.identity, object_key(unsealed.origin, unsealed.upstream_id))
        if record is None or record.api != self.api:
            raise MissingError(param)
        return record

    def account_of(self, record: StoredObject) -> Account:
        """Return the account that has an object. Raises unless it is in service."""
        account = account_at(self.gateway, record.identity, record.origin, self.client.resources)
        account.check_in_service()
        return account

    async def body_pieces(self, limit_bytes: int) -> AsyncIterator[bytes]:
        """Yield a large body as it arrives. Raises if it is too large, stalls, or takes over an hour."""
        client = self.client
        if client.header("content-encoding").strip().lower() not in ("", "identity"):
            raise ApiError("invalid_request", "This route takes no content-encoding.", status=415)
        if (client.declared_bytes or 0) > limit_bytes:
            raise too_large_body(limit_bytes)
        client.resources.set_memory(Use.TRANSFER, TRANSFER_BYTES)
        loop = asyncio.get_running_loop()
        last_deadline = loop.time() + _UPLOAD_TIMEOUT_S
        size_bytes = 0
        while not client.has_read_body:
            try:
                async with asyncio.timeout_at(min(last_deadline, loop.time() + BODY_TIMEOUT_S)):
                    message = await client.receive()
            except TimeoutError:
                text = "The request body did not arrive in time."
                raise ApiError("invalid_request", text, status=408, headers={"connection": "close"}) from None
            if message["type"] == "http.disconnect":
                raise ClientGoneError
            client.has_read_body = not message.get("more_body")
            size_bytes += len(message.get("body", b""))
            if size_bytes > limit_bytes:
                raise too_large_body(limit_bytes)
            yield message.get("body", b"")


# Returns the reply's JSON, or None if it has written the reply itself.
FileHandler = Callable[[FileRequest], Awaitable[object | None]]
