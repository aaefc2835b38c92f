"""Preparing a call for the watch on unexplained hits, and recording how its prompt begins."""

import re
from functools import lru_cache

from cachewall.calls.outbound import WalledCall
from cachewall.calls.sketch import COARSE, FINE, digest_of, keyed_hasher, sketch_of
from cachewall.dialects.forms import Form
from cachewall.isolation.openings import LeadingText, leading_text
from cachewall.isolation.status import Decision
from cachewall.proxy.gateway import Gateway
from cachewall.proxy.hit_monitor import Sending, Watch
from cachewall.proxy.request import ValidatedRequest
from cachewall.state.prefix_history import LONGEST_PERIOD_S, Sender
from cachewall.telemetry.request_log import Attempt
from cachewall.walls.keyring import Keyring

_LONG_LIFETIME = re.compile(rb'"(ttl|prompt_cache_retention)":"\d+h"')
_SEARCHED_BYTES = 2**20


def watch_for(
    request: ValidatedRequest, call: WalledCall, form: Form, decision: Decision
) -> tuple[Watch, LeadingText | None]:
    """Return the watch of a call that generates text, and its leading text unless that is public already.

    Where there is no partition, the aim is to measure what one would cost. So there a tenant's own prefix explains a
    hit only for as long as the upstream would have kept it.
    """
    walls = call.walls
    is_partitioned = request.policy.cache.partition != "none"
    period_s = LONGEST_PERIOD_S
    if not is_partitioned and not _LONG_LIFETIME.search(call.http.body or b"", 0, _SEARCHED_BYTES):
        period_s = call.route.kind.cache_seconds
    options = call.dialect.generation_options(call.request)
    watch = Watch(
        sketch=sketch_of(call, COARSE if is_partitioned else FINE),
        sender=_sender(walls.keyring, request.policy.tenant, request.policy.cache.group, period_s),
        route=call.route,
        path=call.dialect.proof_path,
        shapes=form.shapes,
        is_proven=decision.verdict == "proven",
        is_public=walls.public is not None,
        is_remembered=not walls.partition.is_single_use,
        is_judged=options.prompts == options.choices == 1,
    )
    if walls.public:
        return watch, None
    return watch, leading_text(request.dialect.opening(request.fields))


def note_reply(
    gateway: Gateway, call: WalledCall, sending: Sending, leading: LeadingText | None, attempt: Attempt
) -> None:
    """Have a reply's hit judged, and record the leading text once a day. Its tokens are its share of the prompt's."""
    gateway.hits.note_reply(sending, attempt)
    tenant = sending.watch.sender.tenant
    model = call.route.model
    if leading and attempt.usage and gateway.openings.is_new(tenant, model, leading):
        tokens_per_byte = attempt.usage.prompt / max(1, sending.watch.sketch.prompt_bytes)
        has_tools = bool(call.request.get("tools"))
        gateway.openings.record(call.walls.keyring, tenant, model, leading, tokens_per_byte, has_tools=has_tools)


@lru_cache(maxsize=8192)
def _sender(keyring: Keyring, tenant: str, group: str | None, period_s: int) -> Sender:
    """A gap in the history of one member of a group is a gap in that of all."""
    return Sender(tenant, period_s, gap_digest=digest_of(keyed_hasher(keyring, "gap", group or tenant)))
