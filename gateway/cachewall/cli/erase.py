"""`cachewall erase`."""

import asyncio
from pathlib import Path

import msgspec
import uvloop

from cachewall.cli.output import Format, UsageError, print_rows
from cachewall.cli.session import idle_gateway
from cachewall.config.load import Config, load_config
from cachewall.config.problems import suggest
from cachewall.config.settings import Timeouts
from cachewall.dialects.base import error_text
from cachewall.proxy.gateway import Gateway
from cachewall.upstreams.client import Call
from cachewall.upstreams.fleet import Replica
from cachewall.upstreams.routes import Route
from cachewall.walls.partition import Partition
from cachewall_wire.errors import ApiError

_TIMEOUTS = Timeouts(total_seconds=120)

Row = tuple[str, str, int | None, str]


def run_erase(path: Path, tenant: str, output: Format, *, removed: bool) -> int:
    config = load_config(path)
    if tenant not in config.policies and not removed:
        raise UsageError(f"there is no such tenant; {suggest(tenant, config.policies)}. If it has left, give --removed")
    rows = uvloop.run(_erase(config, tenant))
    print_rows("replicas", ["replica", "result", "pages", "detail"], rows, output)
    results = {row[1] for row in rows}
    return 1 if "failed" in results else 3 if "unsupported" in results else 0


async def _erase(config: Config, tenant: str) -> list[Row]:
    """Quarantined replicas too, and those of models that the tenant may no longer use."""
    async with idle_gateway(config, with_state=False) as gateway:
        routes = [route for route in gateway.rules.all_routes if route.owner in (None, tenant)]
        await gateway.fleet.discover(routes)
        found = {replica.name: (route, replica) for route in routes for replica in gateway.fleet.replicas(route)}
        return await asyncio.gather(*(_erase_one(gateway, *place, tenant) for _, place in sorted(found.items())))


async def _erase_one(gateway: Gateway, route: Route, replica: Replica, tenant: str) -> Row:
    if not route.kind.owner_field:
        return replica.name, "unsupported", None, f"the kind {route.upstream.kind} cannot erase its cache"
    pages = 0
    try:
        for keyring in gateway.rules.keyring.all:  # Under an earlier secret, it had another tag.
            body = msgspec.json.encode(
                {route.kind.owner_field: Partition(tenant, ()).owner(keyring, route.upstream_name)}
            )
            async with gateway.client.send(
                route, replica.endpoint, Call("/erase", body, at_root=True), _TIMEOUTS
            ) as response:
                answer = await response.body(65536)
            if response.status != 200:
                return replica.name, "failed", None, error_text(answer).message or f"status {response.status}"
            pages += msgspec.json.decode(answer, type=dict[str, int])["erased_pages"]
    except ApiError as error:
        return replica.name, "failed", None, error.message
    except (msgspec.DecodeError, KeyError):
        return replica.name, "failed", None, "the answer is not the bundled backend's"
    return replica.name, "erased", pages, ""
