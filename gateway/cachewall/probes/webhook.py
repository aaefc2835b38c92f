"""Telling the operator's webhook of each incident, signed as Standard Webhooks has it."""

import base64
import hmac
import time
from contextlib import suppress

import msgspec

from cachewall.config.settings import Webhook
from cachewall.state.facts import Delivery, Facts
from cachewall.state.incidents import Incident
from cachewall.telemetry.logs import fields, log
from cachewall.upstreams.transport import QUICK, Endpoint, Transport
from cachewall_wire.errors import ApiError

_GIVE_UP_S = 86400
_LONGEST_PAUSE_S = 900
_PER_PASS = 20


async def deliver_incidents(facts: Facts, transport: Transport, webhook: Webhook | None) -> None:
    """At least once each. What is still to do is in the store, so it outlasts a restart."""
    now, waiting = time.time(), []
    for incident in reversed(facts.incidents.newest_first()) if webhook else ():
        delivery = facts.deliveries.get(incident.id, Delivery(0, 0))
        if delivery.next_at is not None and delivery.next_at <= now < incident.time + _GIVE_UP_S:
            waiting.append((incident, delivery.attempts + 1))
    for incident, attempts in waiting[:_PER_PASS]:
        if webhook and await _post(transport, webhook, incident):
            facts.deliveries.put(incident.id, Delivery(attempts, None))
        else:
            log.warning("the webhook did not take an incident", extra=fields(id=incident.id, attempts=attempts))
            facts.deliveries.put(
                incident.id, Delivery(attempts, time.time() + min(_LONGEST_PAUSE_S, 2 ** (attempts - 1)))
            )


async def _post(transport: Transport, webhook: Webhook, incident: Incident) -> bool:
    body, timestamp = msgspec.json.encode({"type": "incident", "version": 1, "data": incident}), str(int(time.time()))
    signature = hmac.digest(_key(webhook.secret.value), f"{incident.id}.{timestamp}.".encode() + body, "sha256")
    headers = {
        "webhook-id": incident.id,
        "webhook-timestamp": timestamp,
        "webhook-signature": "v1," + base64.b64encode(signature).decode(),
    }
    with suppress(ApiError):
        async with transport.send(Endpoint(webhook.url), "POST", "", headers, body, QUICK) as response:
            return 200 <= response.status < 300
    return False


def _key(secret: str) -> bytes:
    with suppress(ValueError):
        if secret.startswith("whsec_"):
            return base64.b64decode(secret[6:], validate=True)
    return secret.encode()
