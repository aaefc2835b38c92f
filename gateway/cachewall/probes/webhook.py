"""Posting incidents and budget events to the operator's webhook, signed as Standard Webhooks asks."""

import base64
import hmac
import time
from contextlib import suppress

import msgspec

from cachewall.config.settings import Webhook
from cachewall.state.budget_events import OUTBOX, QueuedEvent
from cachewall.state.incidents import Incident, Step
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
_NOT_TRIED = Delivery(attempts=0, next_at=0)


async def deliver_incidents(probe_results: ProbeResults, transport: HttpxTransport, webhook: Webhook | None) -> None:
    """Post the incidents and their updates that are due, oldest first.

    Each is delivered at least once. What is still to do is in the store, so it outlasts a restart.
    """
    if webhook is None:
        return
    for event, incident in _due_events(probe_results)[:_MAX_POSTS_PER_PASS]:
        attempts = probe_results.deliveries.get(event.id, _NOT_TRIED).attempts + 1
        data = msgspec.structs.asdict(incident) | {"state": probe_results.incidents.state_of(incident)}
        event_type = "incident"
        if isinstance(event, Step):
            event_type = "incident_update"
            data["update"] = event.as_json()
        if await _post(transport, webhook, event_type, event.id, data):
            next_at = None
        else:
            log.warning("the webhook did not take an incident", extra=fields(id=incident.id, attempts=attempts))
            next_at = _next_try_at(attempts)
        probe_results.deliveries.put(event.id, Delivery(attempts, next_at))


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
        if await _post(transport, webhook, "budget", event.id, event):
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


def _due_events(probe_results: ProbeResults) -> list[tuple[Incident | Step, Incident]]:
    """Return the new incidents and the changes of state that are to be posted now, each with its incident."""
    now = time.time()
    incidents = probe_results.incidents
    due: list[tuple[Incident | Step, Incident]] = []
    for incident in incidents.collection.values():
        events: list[Incident | Step] = [incident, *(step for step in incidents.steps_of(incident) if step.state)]
        for event in events:
            next_at = probe_results.deliveries.get(event.id, _NOT_TRIED).next_at
            if next_at is not None and next_at <= now < event.time + _GIVE_UP_AFTER_S:
                due.append((event, incident))
    return sorted(due, key=lambda pair: pair[0].time)


async def _post(transport: HttpxTransport, webhook: Webhook, event_type: str, event_id: str, data: object) -> bool:
    """Post one event, and return whether the webhook took it."""
    body = msgspec.json.encode({"type": event_type, "version": 1, "data": data})
    timestamp = str(int(time.time()))
    signed_content = f"{event_id}.{timestamp}.".encode() + body
    signature = hmac.digest(_signing_key(webhook.secret.value), signed_content, "sha256")
    headers = {
        "webhook-id": event_id,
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
