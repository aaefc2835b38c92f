"""A probe's sender for an endpoint that is not ours: it adds no wall, backs off at 429, and counts failures."""

import asyncio
import random
import secrets
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit

from cachewall.audit.plan import Target
from cachewall.config.policy import ReplicaConfig
from cachewall.config.settings import Timeouts, Upstream
from cachewall.config.values import Secret
from cachewall.dialects.shapes import Json
from cachewall.dialects.table import DIALECTS
from cachewall.probes.budget import OutOfBudgetError
from cachewall.probes.sender import Answer, Sender, new_partition
from cachewall.proxy.outbound import Walls
from cachewall.proxy.relay import AccountRefusedError
from cachewall.upstreams.capacity import READERS, Server, least
from cachewall.upstreams.client import UpstreamClient
from cachewall.upstreams.fleet import Replica
from cachewall.upstreams.kinds import KINDS
from cachewall.upstreams.routes import Route
from cachewall.upstreams.transport import Endpoint
from cachewall.walls.keyring import Keyring
from cachewall.walls.partition import Partition
from cachewall_wire.errors import ApiError

_TRIES = 7
_FIRST_WAIT_S, _LONGEST_WAIT_S = 1, 60
_FAILURES_IN_A_ROW = 12
_SHORTEST_KEY = 6  # A shorter one is a placeholder, and hiding it would garble every word.
_LENGTH_FIELDS = ("max_model_len", "context_length", "context_window", "max_input_tokens")
_COMPATIBLE = replace(KINDS["generic"], self_hosted=True, tokenizer="root")


class GaveUpError(Exception):
    """So many calls in a row have failed that more would only waste time."""


@dataclass
class Tally:
    """One for all callers: the tokens of the whole run, and the calls of the present check."""

    most_tokens: int | None
    keys: tuple[str, ...]
    tokens: int = 0
    calls: int = 0
    failures: Counter[str] = field(default_factory=Counter)
    _in_a_row: int = 0
    _worst_shortfall: int = 0  # of an estimate

    @property
    def left(self) -> int:
        return (self.most_tokens or 2**62) - self.tokens

    def take(self, tokens: int) -> None:
        """It leaves room for the estimate to be half of the truth."""
        if tokens + max(tokens, self._worst_shortfall) > self.left:
            raise OutOfBudgetError
        self.tokens += tokens

    def correct(self, tokens: int) -> None:
        self.tokens += tokens
        self._worst_shortfall = max(self._worst_shortfall, tokens)

    def begin_check(self) -> None:
        self.calls, self.failures, self._in_a_row = 0, Counter(), 0

    def record(self, answer: Answer) -> None:
        self.calls += 1
        if not answer.error or answer.foreign:
            self._in_a_row = 0
            return
        refused = isinstance(answer.error, AccountRefusedError)
        self.failures["The key was refused." if refused else self.without_keys(answer.error.message)[:200]] += 1
        self._in_a_row += 1
        if self._in_a_row >= _FAILURES_IN_A_ROW:
            raise GaveUpError

    def without_keys(self, text: str) -> str:
        for key in sorted(self.keys, key=len, reverse=True):
            text = text.replace(key, "[key]") if len(key) >= _SHORTEST_KEY else text
        return text


@dataclass(frozen=True)
class Caller(Sender):
    budget: Tally
    streams: list[bool] = field(default_factory=list)  # whether the endpoint does, once that is known

    def walls(self, partition: Partition, *, marker: bool = False, plant: bool = False) -> Walls:
        return Walls(self.keyring, partition, salt=False, marker=False, scan=True)

    async def send(
        self, request: Json, walls: Walls, *, stream: bool = True, leave: bool = False, once: bool = True
    ) -> Answer:
        for attempt in range(1, _TRIES + 1):
            answer = await self._send_as_it_can(request, walls, stream=stream, leave=leave)
            if not answer.error or answer.error.status != 429 or attempt == _TRIES:
                break
            wait_s = int(answer.error.headers.get("retry-after", _FIRST_WAIT_S * 2 ** (attempt - 1)))
            await asyncio.sleep(min(_LONGEST_WAIT_S, wait_s) * random.uniform(1, 1.25))
        self.budget.record(answer)
        return answer

    async def _send_as_it_can(self, request: Json, walls: Walls, *, stream: bool, leave: bool) -> Answer:
        answer = await super().send(request, walls, stream=stream and all(self.streams), leave=leave, once=True)
        if stream and not self.streams:
            if not answer.error:
                self.streams.append(True)
            elif answer.error.code == "invalid_request":
                answer = await super().send(request, walls, stream=False, once=True)
                self.streams.extend([False] * (not answer.error))
        return answer

    async def ask(self, prefix: str, suffix: str = "", *, stream: bool = True) -> Answer:
        """For one token. Where an API caches only at marked places, the mark is between the two parts."""
        in_blocks = self.dialect.name == "messages"
        request = self.request([("user", prefix if in_blocks else prefix + suffix)])
        if in_blocks and suffix:
            request["messages"][0]["content"].append({"type": "text", "text": suffix})
        return await self.send(request, self.walls(new_partition()), stream=stream)

    def _timeouts(self, tokens: int) -> Timeouts:
        """An audit waits, since it puts the endpoint under load itself."""
        return self.route.upstream.timeouts

    async def advertised_tokens(self) -> int | None:
        """It spends no token."""
        server = Server(self.client, self.route, self.replica.endpoint, [])
        with suppress(ApiError):
            listed = (await server.json("/v1/models")).get("data")
            models = [model for model in listed if isinstance(model, dict)] if isinstance(listed, list) else []
            own = [model for model in models if model.get("id") == self.route.model] or models[: len(models) == 1]
            if tokens := least(model.get(name) for model in own for name in _LENGTH_FIELDS):
                return tokens
            if self.route.kind is _COMPATIBLE:
                return (await READERS["llamacpp"](server)).advertised_tokens
        return None


def callers_for(targets: list[Target], client: UpstreamClient, tally: Tally) -> list[Caller]:
    keyring, callers = Keyring(secrets.token_hex(32)), []
    for target in targets:
        compatible = target.api == "openai" and urlsplit(target.base_url).hostname != "api.openai.com"
        name, key = "generic" if compatible else target.api, Secret(target.api_key) if target.api_key else None
        replicas = (ReplicaConfig(target.base_url),)
        upstream = Upstream(name, replicas, api_version=target.api_version, timeouts=Timeouts(total_seconds=900))
        kind = _COMPATIBLE if compatible else KINDS[name]
        route = Route(target.model, target.model, "audit", upstream, kind, replicas, key, None, False)
        replica, dialect = (
            Replica("audit", Endpoint(target.base_url), ()),
            DIALECTS["messages" if name == "anthropic" else "chat"],
        )
        # A TLS handshake for each call would drown the difference that is being timed.
        callers.append(
            Caller(client, keyring, route, replica, dialect, tally, None, target.base_url.startswith("http:"))
        )
    return callers


def is_hit(answer: Answer) -> bool:
    """A chat template's own opening is cached for everyone, and is no hit."""
    return answer.usage is not None and answer.usage.cache_read > answer.usage.prompt / 3
