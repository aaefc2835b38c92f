"""Posting each incident to the operator's webhook, signed as the Standard Webhooks specification asks."""

import base64
import hmac
import time
from contextlib import suppress

import msgspec

from cachewall.config.settings import Webhook
from cachewall.state.incidents import Incident
from cachewall.state.probe_results import Delivery, ProbeResults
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
        if await _post(transport, webhook, incident):
            next_at = None
        else:
            log.warning("the webhook did not take an incident", extra=fields(id=incident.id, attempts=attempts))
            next_at = time.time() + min(_MAX_BACKOFF_S, 2 ** (attempts - 1))
        probe_results.deliveries.put(incident.id, Delivery(attempts, next_at))


def _due_deliveries(probe_results: ProbeResults) -> list[tuple[Incident, Delivery]]:
    now = time.time()
    due = []
    for incident in reversed(probe_results.incidents.newest_first()):
        delivery = probe_results.deliveries.get(incident.id, Delivery(attempts=0, next_at=0))
        if delivery.next_at is not None and delivery.next_at <= now < incident.time + _GIVE_UP_AFTER_S:
            due.append((incident, delivery))
    return due


async def _post(transport: HttpxTransport, webhook: Webhook, incident: Incident) -> bool:
    """Post one incident, and return whether the webhook took it."""
    body = msgspec.json.encode({"type": "incident", "version": 1, "data": incident})
    timestamp = str(int(time.time()))
    signed_content = f"{incident.id}.{timestamp}.".encode() + body
    signature = hmac.digest(_signing_key(webhook.secret.value), signed_content, "sha256")
    headers = {
        "webhook-id": incident.id,
        "webhook-timestamp": timestamp,
        "webhook-signature": "v1," + base64.b64encode(signature).decode(),
    }
    try:
        async with transport.send(Endpoint(webhook.url), "POST", "", headers, body, CONTROL_TIMEOUTS) as response:
            return 200 <= response.status < 300
    except ApiError:
        return False


def _signing_key(secret: str) -> bytes:
    """Decode a secret in the specification's `whsec_` form. Any other is used as it is."""
    if secret.startswith(_SECRET_PREFIX):
        with suppress(ValueError):
            return base64.b64decode(secret.removeprefix(_SECRET_PREFIX), validate=True)
    return secret.encode()
