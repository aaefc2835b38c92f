"""Posting incidents and budget events to the operator's webhook, signed as Standard Webhooks asks."""

import base64
import hmac
import time
from contextlib import suppress

import msgspec

from cachewall.config.settings import Webhook
from cachewall.state.budget_events import OUTBOX, BudgetEvent, QueuedEvent
from cachewall.state.incidents import Incident
from cachewall.state.probe_results import Delivery, ProbeResults
from cachewall.state.store import Store
from cachewall.telemetry.logs import fields, log
from cachewall.upstreams.httpx_transport import HttpxTransport
from cachewall.upstreams.transport import CONTROL_TIMEOUTS, Endpoint
from cachewall_wire.errors import ApiError

_GIVE_UP_AFTER_S = 86400
_MAX_BACKOFF_S = 900
_MAX_POSTS_PER_PASS = 20
_SECRET_PREFIX = "whsec_"


async def deliver_incidents(probe_results: ProbeResults, transport: HttpxTransport, webhook: Webhook | None) -> None:
    """Post the incidents that are due, oldest first.

    Each is delivered at least once. What is still to do is in the store, so it outlasts a restart.
    """
    if webhook is None:
        return
    for incident, delivery in _due_deliveries(probe_results)[:_MAX_POSTS_PER_PASS]:
        attempts = delivery.attempts + 1
        if await _post(transport, webhook, "incident", incident):
            next_at = None
        else:
            log.warning("the webhook did not take an incident", extra=fields(id=incident.id, attempts=attempts))
            next_at = _next_try_at(attempts)
        probe_results.deliveries.put(incident.id, Delivery(attempts, next_at))


async def deliver_budget_events(store: Store, transport: HttpxTransport, webhook: Webhook | None) -> None:
    """Post the events in the outbox that are due, as `deliver_incidents` does. Raises `StoreError`."""
    if webhook is None:
        return
    outbox = [msgspec.json.decode(data, type=QueuedEvent) for data in (await store.read_documents(OUTBOX)).values()]
    now = time.time()
    if expired_ids := [queued.event.id for queued in outbox if now > queued.event.time + _GIVE_UP_AFTER_S]:
        await store.write_documents(OUTBOX, {}, expired_ids)
    due = [queued for queued in outbox if queued.next_at <= now <= queued.event.time + _GIVE_UP_AFTER_S]
    due.sort(key=lambda queued: (queued.event.time, queued.event.percent))
    for queued in due[:_MAX_POSTS_PER_PASS]:
        event = queued.event
        if await _post(transport, webhook, "budget", event):
            await store.write_documents(OUTBOX, {}, [event.id])
            continue
        attempts = queued.attempts + 1
        log.warning("the webhook did not take a budget event", extra=fields(id=event.id, attempts=attempts))
        retry = QueuedEvent(event, attempts, _next_try_at(attempts))
        await store.write_documents(OUTBOX, {event.id: msgspec.json.encode(retry)})
        return  # It is probably down, and each try may take until a timeout.


def _next_try_at(attempts: int) -> float:
    backoff_s: int = min(_MAX_BACKOFF_S, 2 ** (attempts - 1))
    return time.time() + backoff_s


def _due_deliveries(probe_results: ProbeResults) -> list[tuple[Incident, Delivery]]:
    now = time.time()
    due = []
    for incident in reversed(probe_results.incidents.newest_first()):
        delivery = probe_results.deliveries.get(incident.id, Delivery(attempts=0, next_at=0))
        if delivery.next_at is not None and delivery.next_at <= now < incident.time + _GIVE_UP_AFTER_S:
            due.append((incident, delivery))
    return due


async def _post(transport: HttpxTransport, webhook: Webhook, event_type: str, event: Incident | BudgetEvent) -> bool:
    """Post one event, and return whether the webhook took it."""
    body = msgspec.json.encode({"type": event_type, "version": 1, "data": event})
    timestamp = str(int(time.time()))
    signed_content = f"{event.id}.{timestamp}.".encode() + body
    signature = hmac.digest(_signing_key(webhook.secret.value), signed_content, "sha256")
    headers = {
        "webhook-id": event.id,
        "webhook-timestamp": timestamp,
        "webhook-signature": "v1," + base64.b64encode(signature).decode(),
    }
    endpoint = Endpoint(webhook.url, tls=webhook.tls, proxy=webhook.proxy)
    try:
        async with transport.send(
            endpoint, "POST", "", webhook.fixed_headers() | headers, body, CONTROL_TIMEOUTS
        ) as response:
            return 200 <= response.status < 300
    except ApiError:
        return False


def _signing_key(secret: str) -> bytes:
    """Decode a secret in the specification's `whsec_` form. Any other is used as it is."""
    if secret.startswith(_SECRET_PREFIX):
        with suppress(ValueError):
            return base64.b64decode(secret.removeprefix(_SECRET_PREFIX), validate=True)
    return secret.encode()
