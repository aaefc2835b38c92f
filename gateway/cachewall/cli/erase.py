"""`cachewall erase`: having every replica of the bundled backend zero what a tenant has left in it."""

import asyncio
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
import uvloop

from cachewall.cli.output import Format, UsageError, print_rows
from cachewall.cli.session import idle_gateway
from cachewall.config.load import Config, load_config
from cachewall.config.problems import suggest
from cachewall.config.settings import Timeouts
from cachewall.dialects.error_bodies import error_text
from cachewall.proxy.gateway import Gateway
from cachewall.upstreams.client import HttpCall
from cachewall.upstreams.replicas import Replica
from cachewall.upstreams.routes import Route
from cachewall.walls.partition import Partition
from cachewall_wire.errors import ApiError

_TIMEOUTS = Timeouts(total_seconds=120)
_MAX_REPLY_BYTES = 65536


class _Erasure(NamedTuple):
    """What happened on one replica. The fields are the columns of the output."""

    replica: str
    result: Literal["erased", "failed", "unsupported"]
    pages: int | None = None
    detail: str = ""


def run_erase(path: Path, tenant: str, output: Format, *, removed: bool) -> int:
    """Erase a tenant's pages, print a row for each replica, and return the exit status."""
    config = load_config(path)
    if tenant not in config.policies and not removed:
        raise UsageError(f"there is no such tenant; {suggest(tenant, config.policies)}. If it has left, give --removed")
    erasures = uvloop.run(_erase_everywhere(config, tenant))
    print_rows("replicas", _Erasure._fields, erasures, output)
    results = {erasure.result for erasure in erasures}
    if "failed" in results:
        return 1
    if "unsupported" in results:
        return 3
    return 0


async def _erase_everywhere(config: Config, tenant: str) -> list[_Erasure]:
    """Erase on all replicas, even those in quarantine and those of models that the tenant may no longer use."""
    async with idle_gateway(config, with_state=False) as gateway:
        routes = [route for route in gateway.snapshot.all_routes if route.owner in (None, tenant)]
        await gateway.replica_pool.discover(routes)
        by_name = {}
        for route in routes:
            for replica in gateway.replica_pool.replicas(route):
                by_name[replica.name] = route, replica
        erasures = [_erase_on(gateway, route, replica, tenant) for _, (route, replica) in sorted(by_name.items())]
        return await asyncio.gather(*erasures)


async def _erase_on(gateway: Gateway, route: Route, replica: Replica, tenant: str) -> _Erasure:
    owner_field = route.kind.owner_field
    if not owner_field:
        return _Erasure(replica.name, "unsupported", detail=f"the kind {route.upstream.kind} cannot erase its cache")
    pages = 0
    try:
        for keyring in gateway.snapshot.keyring.all:  # Under each earlier secret, the tenant had another tag.
            owner_tag = Partition(tenant, ("tenant", tenant)).owner(keyring, route.upstream_name)
            call = HttpCall("/erase", msgspec.json.encode({owner_field: owner_tag}), at_root=True)
            async with gateway.upstream_client.send_control(route, replica.endpoint, call, _TIMEOUTS) as response:
                body = await response.body(_MAX_REPLY_BYTES)
            if response.status != 200:
                return _Erasure(replica.name, "failed", detail=error_text(body).message or f"status {response.status}")
            pages += msgspec.json.decode(body, type=dict[str, int])["erased_pages"]
    except ApiError as error:
        return _Erasure(replica.name, "failed", detail=error.message)
    except (msgspec.DecodeError, KeyError):
        return _Erasure(replica.name, "failed", detail="the answer is not the bundled backend's")
    return _Erasure(replica.name, "erased", pages)
