"""Sending probes to an endpoint that is not ours: with no walls, backing off at 429, and counting failures."""

import asyncio
import json
import random
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

from cachewall.audit.accounting import Meter
from cachewall.audit.plan import Plan, Target
from cachewall.calls.outbound import Walls
from cachewall.config.policy import ReplicaConfig
from cachewall.config.settings import Timeouts, Upstream
from cachewall.config.values import Secret
from cachewall.dialects.json_values import Json
from cachewall.dialects.table import DIALECTS
from cachewall.probes.client import ProbeClient, ProbeReply, new_partition
from cachewall.probes.prompts import prose
from cachewall.probes.proof_trials import SLACK_TOKENS
from cachewall.providers.kinds import KINDS
from cachewall.upstreams.capacity import READERS, EngineServer, min_positive
from cachewall.upstreams.client import UpstreamClient
from cachewall.upstreams.replicas import Replica
from cachewall.upstreams.routes import Route
from cachewall.upstreams.transport import Endpoint
from cachewall.walls.keyring import Keyring
from cachewall.walls.partition import Partition
from cachewall_wire.errors import ApiError

_PUBLIC_WARM_SENDS = 5
_PUBLIC_WARM_TOKENS = 32
_MAX_ATTEMPTS = 7
_FIRST_BACKOFF_S = 1
_MAX_BACKOFF_S = 60
_TIMEOUTS = Timeouts(total_seconds=900)
_CONTEXT_LENGTH_FIELDS = ("max_model_len", "context_length", "context_window", "max_input_tokens")
_OPENAI_COMPATIBLE = replace(KINDS["generic"], self_hosted=True, tokenizer="root")


@dataclass
class _StreamSupport:
    """Whether an endpoint streams. It is None until a reply has shown it."""

    streams: bool | None = None


@dataclass
class _PublicPart:
    """The public prefix that an audit's prompts start with, if they have one."""

    text: str = ""
    tools: list[Json] = field(default_factory=list)
    cached_tokens: int | None = None  # that a fresh prompt gets by it; None until that has been measured


@dataclass(frozen=True)
class AuditClient(ProbeClient):
    """Sends one tenant's prompts to the audited endpoint."""

    budget: Meter
    public: _PublicPart = field(default_factory=_PublicPart)
    _stream_support: _StreamSupport = field(default_factory=_StreamSupport)

    def walls(self, partition: Partition, *, marker: bool = False, plant: bool = False) -> Walls:
        """Return walls that change nothing in the request, and only scan the reply."""
        return Walls(self.keyring, partition, salt=False, marker=False, scan=True)

    async def send(
        self, request: Json, walls: Walls, *, stream: bool = True, leave: bool = False, once: bool = True
    ) -> ProbeReply:
        """Send a request, and again after each 429. Nothing else is retried, since it may have filled the cache."""
        for attempt in range(1, _MAX_ATTEMPTS + 1):
            reply = await self._send_with_stream_fallback(request, walls, stream=stream, leave=leave)
            if not reply.error or reply.error.status != 429 or attempt == _MAX_ATTEMPTS:
                break
            wait_s = int(reply.error.headers.get("retry-after", _FIRST_BACKOFF_S * 2 ** (attempt - 1)))
            await asyncio.sleep(min(_MAX_BACKOFF_S, wait_s) * random.uniform(1, 1.25))
        self.budget.record(reply)
        return reply

    async def ask(self, prefix: str, suffix: str = "", *, stream: bool = True) -> ProbeReply:
        """Ask for one token. Where an API caches only at marked places, the mark is between the two parts."""
        if self.public.text:
            await self._measure_public_part()
            request = self._request_behind_public_part(prefix, suffix)
        elif self.dialect.name == "messages":
            request = self.request([("user", prefix)])
            if suffix:
                request["messages"][0]["content"].append({"type": "text", "text": suffix})
        else:
            request = self.request([("user", prefix + suffix)])
        return await self.send(request, self.walls(new_partition()), stream=stream)

    def is_hit(self, reply: ProbeReply) -> bool:
        """Return whether a reply reports a hit on more than all get: a template's opening, or the public prefix."""
        if reply.usage is None:
            return False
        if self.public.cached_tokens is not None:
            return reply.usage.cache_read > self.public.cached_tokens + SLACK_TOKENS
        return reply.usage.cache_read > reply.usage.prompt / 3

    async def advertised_tokens(self) -> int | None:
        """Return the context length that the endpoint advertises, if it does. This spends no token."""
        server = EngineServer(self.client, self.route, self.replica.endpoint, [])
        try:
            tokens = _context_length(await server.all_models(), self.route.model)
            if tokens is None and self.route.kind is _OPENAI_COMPATIBLE:
                reading = await READERS["llamacpp"](server)
                tokens = reading.advertised_tokens
        except ApiError:
            return None
        return tokens

    def _request_behind_public_part(self, prefix: str, suffix: str) -> Json:
        """Put `prefix` right behind the public text, where a split that comes too late would share it."""
        request = self.request([("system", f"{self.public.text}\n{prefix}"), ("user", suffix or "Go on.")])
        if self.public.tools:
            request["tools"] = self.public.tools
        return request

    async def _measure_public_part(self) -> None:
        """Once, send fresh prompts until the public part must be cached, and note the most that one of them got."""
        if self.public.cached_tokens is not None:
            return
        cached_tokens = 0
        for _ in range(_PUBLIC_WARM_SENDS):
            request = self._request_behind_public_part(prose(_PUBLIC_WARM_TOKENS), "")
            reply = await self.send(request, self.walls(new_partition()))
            if reply.usage is not None:
                cached_tokens = max(cached_tokens, reply.usage.cache_read)
        self.public.cached_tokens = cached_tokens

    async def _send_with_stream_fallback(self, request: Json, walls: Walls, *, stream: bool, leave: bool) -> ProbeReply:
        """Send a request. If the first stream is refused and a whole reply is not, no more streams are asked for."""
        support = self._stream_support
        may_stream = stream and support.streams is not False
        reply = await super().send(request, walls, stream=may_stream, leave=leave, once=True)
        if not stream or support.streams is not None:
            return reply
        if not reply.error:
            support.streams = True
        elif reply.error.code == "invalid_request":
            reply = await super().send(request, walls, stream=False, once=True)
            if not reply.error:
                support.streams = False
        return reply

    def _timeouts(self, tokens: int) -> Timeouts:
        """Wait longer than a probe does, since an audit puts the endpoint under load itself."""
        return self.route.upstream.timeouts


def client_for(
    target: Target, plan: Plan, upstream_client: UpstreamClient, keyring: Keyring, meter: Meter
) -> AuditClient:
    """Make the client for one tenant's target."""
    dialect = "messages" if target.api == "anthropic" else "chat"
    return AuditClient(
        client=upstream_client,
        keyring=keyring,
        route=_route_to(target),
        replica=Replica("audit", Endpoint(target.base_url), workers=()),
        dialect=DIALECTS[dialect],
        budget=meter,
        public=_PublicPart(plan.system, json.loads(plan.tools)),
        # A TLS handshake for each call would drown the difference that is being timed.
        closes_once=target.base_url.startswith("http:"),
    )


def _route_to(target: Target) -> Route:
    kind_name: str = target.api
    kind = KINDS[kind_name]
    if target.api == "openai" and urlsplit(target.base_url).hostname != "api.openai.com":
        kind_name = "generic"
        kind = _OPENAI_COMPATIBLE
    replicas = (ReplicaConfig(target.base_url),)
    return Route(
        model=target.model,
        upstream_model=target.model,
        upstream_name="audit",
        upstream=Upstream(kind_name, replicas, api_version=target.api_version, timeouts=_TIMEOUTS),
        kind=kind,
        replicas=replicas,
        api_key=Secret(target.api_key) if target.api_key else None,
        owner=None,
        dedicated=False,
    )


def _context_length(models: list[Json], model_name: str) -> int | None:
    """Find a model's context length in a model list. The only entry of a list counts whatever its name."""
    if len(models) != 1:
        models = [model for model in models if model.get("id") == model_name]
    lengths = []
    for model in models:
        lengths += [model.get(name) for name in _CONTEXT_LENGTH_FIELDS]
    return min_positive(lengths)
