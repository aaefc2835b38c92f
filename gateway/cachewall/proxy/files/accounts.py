"""Finding the account that has a file or a batch, and calling it."""

import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple
from urllib.parse import quote

from cachewall.calls.errors import tenant_error
from cachewall.calls.outbound import WalledCall, Walls
from cachewall.calls.reply_heads import read_error, retry_after
from cachewall.config.policy import Policy, name_in
from cachewall.dialects.decoding import decode_object
from cachewall.dialects.json_values import Json
from cachewall.dialects.table import DIALECTS
from cachewall.dialects.upstream_errors import RawUpstreamError, malformed_reply
from cachewall.proxy.gateway import Gateway
from cachewall.sharing.resources import Resources
from cachewall.state.file_records import Api, BatchRecord, FileRecord, StoredObject
from cachewall.upstreams.http_call import HttpCall
from cachewall.upstreams.replicas import Replica
from cachewall.upstreams.routes import Route, own_route_for
from cachewall.upstreams.transport import Response, StreamedBody
from cachewall.walls.ownership import Origin, origin_of
from cachewall.walls.partition import Partition
from cachewall_wire.errors import ApiError, invalid

_MAX_OBJECT_BYTES = 1024 * 1024
_UPSTREAM_ID = re.compile(r"\w[\w.-]{0,255}", re.ASCII)
_PROVIDERS = {"openai": "OpenAI or Azure", "anthropic": "Anthropic"}
_DIALECTS = {"openai": "chat", "anthropic": "messages"}  # that word each API's errors


class MissingError(ApiError):
    """There is no such file or batch. It is the same for another tenant's as for one that never was."""

    def __init__(self, param: str | None = None) -> None:
        super().__init__("not_found", "There is no such file or batch.", param=param)


class Account(NamedTuple):
    """One replica of an upstream that keeps files, as one tenant reaches it. Its calls raise `ApiError`."""

    gateway: Gateway
    identity: str
    route: Route  # of any of its models
    replica: Replica
    api: Api
    resources: Resources

    @property
    def origin(self) -> Origin:
        """What the ids of its objects record of it."""
        return origin_of(self.route.account, self.replica.name)

    def check_in_service(self) -> None:
        """Raise if the replica is in quarantine."""
        if self.replica.name in self.gateway.probe_results.quarantines:
            raise ApiError("upstream_unavailable", "The upstream that has this is out of service.")

    async def ask(self, call: HttpCall, ids: Sequence[str] = (), body: StreamedBody | None = None) -> Json:
        """Make a call, and return its JSON. `ids` are the upstream's own, which no error may show."""
        async with self.open(call, ids, body) as response:
            return decode_object(await response.body(_MAX_OBJECT_BYTES, self.resources.make_room_for_reply) or b"{}")

    async def ask_about(self, record: StoredObject, method: str = "GET", action: str = "") -> Json:
        """Make a call about one object, and return its JSON. Raises `MissingError` if it is gone."""
        return await self.ask(call_about(record, method, action), [record.upstream_id])

    async def cancel(self, record: BatchRecord) -> Json:
        """Ask for a batch to be cancelled, and return its object."""
        return await self.ask_about(record, "POST", "/cancel")

    async def delete(self, record: StoredObject) -> None:
        """Delete an object, unless it is gone already."""
        with suppress(MissingError):
            await self.ask_about(record, "DELETE")

    async def delete_file(self, record: FileRecord) -> None:
        """Delete a file, and then its record."""
        await self.delete(record)
        await self.gateway.state.file_index.files.remove(record)

    @asynccontextmanager
    async def open(
        self, call: HttpCall, ids: Sequence[str] = (), body: StreamedBody | None = None
    ) -> AsyncIterator[Response]:
        """Make a call on a connection of its own, and give its reply unless that is an error."""
        client = self.gateway.upstream_client
        if body:
            sending = client.upload(self.route, self.replica.endpoint, call, body)
        else:
            sending = client.send_control(self.route, self.replica.endpoint, call, self.route.upstream.timeouts)
        try:
            async with sending as response:
                if response.status == 404 and ids:
                    raise MissingError
                if not 200 <= response.status < 300:
                    error_body = await read_error(response, self.resources)
                    raise RawUpstreamError(error_body, response.status, retry_after(response))
                yield response
        except RawUpstreamError as raw:
            walled_call = self._as_walled(call, ids)
            raise await tenant_error(raw, walled_call, walled_call.new_scanner(), self.resources) from None
        finally:
            self.resources.end_reply()

    def _as_walled(self, call: HttpCall, ids: Sequence[str]) -> WalledCall:
        """Describe a call for the scrubbing of its error, which may quote a line with its marker."""
        snapshot = self.gateway.snapshot
        policy = snapshot.config.policies.get(name_in(self.identity))
        partition = Partition.widest(policy) if policy else Partition(self.identity, ("tenant", self.identity))
        return WalledCall(
            route=self.route,
            dialect=DIALECTS[_DIALECTS[self.api]],
            walls=Walls(snapshot.keyring, partition, salt=False, marker=False, scan=True),
            http=call,
            request={},
            injected=list(ids),
            refers_to_stored=True,
        )


def route_for_upload(gateway: Gateway, policy: Policy, api: Api, model: str | None) -> Route:
    """Return the route of the model that is named, or else of the tenant's first whose upstream has this API."""
    snapshot = gateway.snapshot
    for name in [model] if model else snapshot.models_of(policy):
        route = snapshot.route(policy, name)
        if route.kind.stores == api:
            return route
    subject = f"The model {model} is not" if model else "None of your models is"
    raise invalid(f"{subject} on {_PROVIDERS[api]}, which this API for files and batches needs.", "model")


def account_for(
    gateway: Gateway, identity: str, route: Route, resources: Resources, origin: Origin | None = None
) -> Account:
    """Return the route's first replica in service, or the one at `origin`. The same always comes first."""
    replicas = gateway.isolation.statuses.in_service(route)
    if origin:
        replicas = [replica for replica in replicas if origin_of(route.account, replica.name) == origin]
    if not replicas or route.kind.stores is None:
        raise ApiError("upstream_unavailable", "No replica is left for this model.")
    replica = min(replicas, key=lambda replica: (not replica.healthy, not replica.weight))
    return Account(gateway, identity, route, replica, route.kind.stores, resources)


def account_at(gateway: Gateway, identity: str, origin: Origin, resources: Resources) -> Account:
    """Return the account that has an object, even if its tenant has since been given another or been removed."""
    snapshot = gateway.snapshot
    routes = list(snapshot.shared_routes)
    policy = snapshot.config.policies.get(name_in(identity))
    if policy and policy.identity == identity:
        routes += [own_route_for(route, policy) for route in routes if route.upstream_name in policy.credentials]
    for route in routes:
        if route.kind.stores and origin.startswith(route.account):
            for replica in gateway.replica_pool.replicas(route):
                if origin_of(route.account, replica.name) == origin:
                    return Account(gateway, identity, route, replica, route.kind.stores, resources)
    error = ApiError("upstream_unavailable", "The upstream that has this is no longer in use.")
    raise error.because("a file or a batch is on a replica that the configuration no longer has")


def call_about(record: StoredObject, method: str, action: str = "", file_id: str | None = None) -> HttpCall:
    """Return a call about an object or, with `file_id`, about one of a batch's files, in the version that made it."""
    collection = batches_path(record.api) if isinstance(record, BatchRecord) and not file_id else "/files"
    path = f"{collection}/{quote(file_id or record.upstream_id, safe='')}{action}"
    return HttpCall(path, None, method, record.headers, api_version=record.azure_version)


def batches_path(api: Api) -> str:
    """Return where an API has its batches."""
    return "/messages/batches" if api == "anthropic" else "/batches"


def is_upstream_id(value: object) -> bool:
    """Return whether a value could be a provider's id, and is safe in a path."""
    return isinstance(value, str) and _UPSTREAM_ID.fullmatch(value) is not None


def id_in(reply: Json) -> str:
    """Return the id of the object that a reply describes."""
    if not is_upstream_id(reply.get("id")):
        raise malformed_reply()
    return str(reply["id"])


def file_status_in(reply: Json) -> str:
    """Return the status of the file that a reply describes."""
    status = reply.get("status")
    return str(status) if status in ("pending", "running", "error") else "processed"


async def pieces_of(response: Response) -> AsyncIterator[bytes]:
    """Yield a reply's body. The time that the reader takes over a piece does not count against the upstream."""
    while piece := await response.chunk():
        yield piece
        response.made_progress()
