"""`cachewall erase`: zeroing what a tenant has left in the bundled backend, and deleting its files at providers."""

import asyncio
import secrets
import time
from itertools import product
from pathlib import Path

import msgspec
import uvloop
from msgspec.structs import asdict, astuple

from cachewall.cli.output import Format, print_error, print_json, print_line, print_rows
from cachewall.cli.session import idle_gateway, load_managed_tenants, operator_name
from cachewall.config.load import Config, load_valid_part
from cachewall.config.policy import identity_of
from cachewall.config.problems import UsageError, suggest
from cachewall.config.settings import Timeouts
from cachewall.dialects.error_bodies import error_text
from cachewall.proxy.files.erasing import ErasedObjects, erase_objects
from cachewall.proxy.gateway import Gateway
from cachewall.reports.times import iso
from cachewall.state.evidence_log import ErasedReplica, Receipt, write_receipt
from cachewall.state.store import StoreError
from cachewall.upstreams.http_call import HttpCall
from cachewall.upstreams.replicas import Replica
from cachewall.upstreams.routes import Route
from cachewall.walls.partition import Partition
from cachewall_wire.errors import ApiError

_TIMEOUTS = Timeouts(total_seconds=120)
_MAX_REPLY_BYTES = 65536


def run_erase(path: Path, tenant: str, output: Format, *, removed: bool) -> int:
    """Erase a tenant's pages, print a row for each replica and a receipt, and return the exit status."""
    receipt, store_failure = uvloop.run(_erase_everywhere(load_valid_part(path), tenant, removed=removed))
    if output == "json":
        summary = {**asdict(receipt), "time": iso(receipt.time), "recorded": store_failure is None}
        print_json({"replicas": receipt.replicas, "receipt": summary})
    else:
        print_rows("replicas", ErasedReplica.__struct_fields__, list(map(astuple, receipt.replicas)), output)
        outcome = "on every replica" if receipt.complete else "but not every replica has erased"
        print_line(f"Receipt {receipt.id}: {receipt.pages} pages of {tenant} zeroed at {iso(receipt.time)}, {outcome}.")
    if store_failure:
        print_error(
            f"the state store cannot be used, so there is no record of this; run it again later: {store_failure}"
        )
    results = {erasure.result for erasure in receipt.replicas}
    if "failed" in results or store_failure:
        return 1
    if "unsupported" in results:
        return 3
    return 0


async def _erase_everywhere(config: Config, tenant: str, *, removed: bool) -> tuple[Receipt, str | None]:
    """Erase on all replicas, even those in quarantine and those of models that the tenant may no longer use.

    Returns the receipt and, if the store could not be used, why. That does not keep a file's tenant from being erased.
    """
    async with idle_gateway(config, with_state=False) as gateway:
        store_failure = None
        try:
            await load_managed_tenants(gateway)
        except StoreError as error:
            if tenant not in config.policies and not removed:
                raise
            store_failure = error.reason
        policies = gateway.snapshot.config.policies
        if tenant not in policies and not removed:
            raise UsageError(f"there is no such tenant; {suggest(tenant, policies)}. If it has left, give --removed")

        identities = [tenant]
        if record := gateway.state.tenants.records.get(tenant):
            identities += [identity_of(tenant, each) for each in (*record.earlier_incarnations, record.incarnation)]
        replicas = await _replicas_by_name(gateway, tenant)
        erasures = await asyncio.gather(*(_erase_on(gateway, *replicas[name], identities) for name in sorted(replicas)))
        try:
            erasures = _with_objects(erasures, await erase_objects(gateway, identities))
        except StoreError as error:
            store_failure = error.reason
        receipt = Receipt(
            id=secrets.token_hex(8),
            tenant=tenant,
            time=time.time(),
            who=operator_name(),
            complete=bool(erasures) and not store_failure and all(each.result == "erased" for each in erasures),
            pages=sum(each.pages or 0 for each in erasures),
            replicas=erasures,
        )
        try:
            await write_receipt(gateway.state.store, receipt)
        except StoreError as error:
            store_failure = error.reason
        return receipt, store_failure


def _with_objects(erasures: list[ErasedReplica], objects: ErasedObjects) -> list[ErasedReplica]:
    """Add to each replica's row what became of the tenant's files and batches there."""
    rows = {erasure.replica: erasure for erasure in erasures}
    cache_details = {erasure.replica: erasure.detail for erasure in erasures}
    for name in [*objects.deleted, *objects.cancelled, *objects.failures]:
        details = [
            cache_details.get(name),
            f"files and batches deleted: {objects.deleted[name]}",
            objects.failures.get(name),
        ]
        if objects.cancelled[name]:
            details.append(f"batches cancelled, which a gateway deletes when they end: {objects.cancelled[name]}")
        result = "failed" if name in objects.failures else "unsupported"
        rows[name] = ErasedReplica(name, result, detail="; ".join(filter(None, details)))
    return list(rows.values())


async def _replicas_by_name(gateway: Gateway, tenant: str) -> dict[str, tuple[Route, Replica]]:
    routes = [route for route in gateway.snapshot.all_routes if route.owner in (None, tenant)]
    await gateway.replica_pool.discover(routes)
    return {replica.name: (route, replica) for route in routes for replica in gateway.replica_pool.replicas(route)}


async def _erase_on(gateway: Gateway, route: Route, replica: Replica, identities: list[str]) -> ErasedReplica:
    owner_field = route.kind.owner_field
    if not owner_field:
        return ErasedReplica(
            replica.name, "unsupported", detail=f"the kind {route.upstream.kind} cannot erase its cache"
        )
    pages = 0
    try:
        # Under each earlier secret, and each time that its name was added, the tenant had another tag.
        for keyring, identity in product(gateway.snapshot.keyring.all, identities):
            owner_tag = Partition(identity, ("tenant", identity)).owner(keyring, route.upstream_name)
            call = HttpCall("/erase", msgspec.json.encode({owner_field: owner_tag}), at_root=True)
            async with gateway.upstream_client.send_control(route, replica.endpoint, call, _TIMEOUTS) as response:
                body = await response.body(_MAX_REPLY_BYTES)
            if response.status != 200:
                return ErasedReplica(
                    replica.name, "failed", detail=error_text(body).message or f"status {response.status}"
                )
            pages += msgspec.json.decode(body, type=dict[str, int])["erased_pages"]
    except ApiError as error:
        return ErasedReplica(replica.name, "failed", detail=error.message)
    except (msgspec.DecodeError, KeyError):
        return ErasedReplica(replica.name, "failed", detail="the answer is not the bundled backend's")
    return ErasedReplica(replica.name, "erased", pages)
