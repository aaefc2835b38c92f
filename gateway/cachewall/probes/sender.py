"""Sending one probe to one replica, by the code that tenants' requests take."""

import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import msgspec

from cachewall.config.settings import Timeouts
from cachewall.dialects.base import Dialect, ReplyBuilder, UpstreamSaidError, Usage
from cachewall.dialects.shapes import Json
from cachewall.probes.budget import Allowance
from cachewall.probes.prompts import Turns, request_of, text_in
from cachewall.proxy.measure import Size, estimate, measure
from cachewall.proxy.outbound import Outbound, Walls, build_outbound
from cachewall.proxy.relay import AccountRefusedError, builder_for, relay, tenant_error
from cachewall.telemetry.report import Attempt
from cachewall.upstreams.client import UpstreamClient
from cachewall.upstreams.fleet import Replica
from cachewall.upstreams.routes import Route
from cachewall.upstreams.transport import Endpoint, UnreachableError
from cachewall.walls.canary import Found, LeakError
from cachewall.walls.keyring import Keyring
from cachewall.walls.partition import Partition
from cachewall_wire.errors import ApiError

_TRIES = 2  # for a connection that broke
_LEAST_WAIT_S, _WAIT_S_PER_TOKEN = 30, 0.03  # A CPU prefills some 100 tokens a second.
_OVERHEAD_TOKENS = 4096  # that a template or an image may add beyond a token for each byte


@dataclass(slots=True)
class Answer:
    usage: Usage | None = None
    text: str = ""
    seconds: float = 0  # to the first token
    opened_seconds: float = 0  # to the first event of any kind
    end_seconds: float = 0
    headers: Mapping[str, str] = field(default_factory=dict)
    body: bytearray = field(default_factory=bytearray)  # as it came
    estimated_tokens: int = 0  # as the hold would estimate them
    error: ApiError | None = None
    foreign: Found | None = None


class _LeftError(Exception):
    pass


def new_partition() -> Partition:
    name = secrets.token_hex(12)
    return Partition(f"probe {name}", ("probe", name))  # No tenant's name has a space.


@dataclass(frozen=True)
class Sender:
    client: UpstreamClient
    keyring: Keyring
    route: Route
    replica: Replica
    dialect: Dialect
    budget: Allowance
    on_foreign: Callable[[list[Found]], None] | None = None
    closes_once: bool = True  # Some engines break a connection that is used again, and `once` cannot retry.
    counting: Sequence[Endpoint] = ()  # where to count a prompt, if not on the replica
    router: bool = False

    def walls(self, partition: Partition, *, marker: bool = False, plant: bool = False) -> Walls:
        return Walls(self.keyring, partition, salt=not marker, marker=marker, plant=plant, scan=True)

    def request(self, turns: Turns, output_tokens: int = 1) -> Json:
        request = request_of(self.dialect, turns, output_tokens, hosted=not self.route.kind.self_hosted)
        if self.dialect.name == "chat" and self.route.upstream.kind in ("openai", "azure"):
            request["max_completion_tokens"] = request.pop("max_tokens")
        return {"model": self.route.model, **request}

    async def size(self, request: Json, walls: Walls) -> Size:
        outbound = self._outbound(request, walls, stream=False)
        try:
            return await measure(
                self.client, self.dialect, outbound, self.counting or [self.replica.endpoint], router=self.router
            )
        except (UpstreamSaidError, ApiError):
            return await estimate(self.dialect, outbound)

    async def send(
        self, request: Json, walls: Walls, *, stream: bool = True, leave: bool = False, once: bool = False
    ) -> Answer:
        """With `leave`, it hangs up after the first token. Raises `OutOfBudgetError` before it would overspend.

        With `once`, a broken connection is not tried again, since the first try may have filled the cache.
        """
        outbound = self._outbound(request, walls, stream=stream)
        size = await estimate(self.dialect, outbound)
        if once and self.closes_once:
            outbound.call = outbound.call._replace(headers={**outbound.call.headers, "connection": "close"})
        for _ in range(1 if once else _TRIES):
            self.budget.take(reserved := size.total + outbound.output_tokens)
            answer = await self._try(request, outbound, self._timeouts(reserved), leave=leave)
            answer.estimated_tokens = size.likely
            refused = isinstance(answer.error, UnreachableError | AccountRefusedError) or (
                answer.error and answer.error.status < 500
            )
            if answer.usage or refused:
                most = len(outbound.call.body or b"") + outbound.output_tokens + _OVERHEAD_TOKENS
                self.budget.correct(min(most, sum(answer.usage or ())) - reserved)  # An upstream can report anything.
            if type(answer.error) is not ApiError or answer.error.status != 502:
                break
        if answer.foreign and self.on_foreign:
            self.on_foreign([answer.foreign])
        return answer

    def _timeouts(self, tokens: int) -> Timeouts:
        own = self.route.upstream.timeouts
        limit_s = min(own.total_seconds, own.first_byte_seconds, _LEAST_WAIT_S + _WAIT_S_PER_TOKEN * tokens)
        return replace(own, first_byte_seconds=limit_s, total_seconds=limit_s)

    def _outbound(self, request: Json, walls: Walls, *, stream: bool) -> Outbound:
        outbound = build_outbound(
            self.dialect, request, self.route, walls, force_stream=stream and self.dialect.streams
        )
        outbound.call = outbound.call._replace(
            headers={name: value for name, value in self.dialect.headers.items() if value}
        )
        return outbound

    async def _try(self, request: Json, outbound: Outbound, timeouts: Timeouts, *, leave: bool) -> Answer:
        async def write(events: bytes, builder: ReplyBuilder) -> None:
            if leave and builder.generated:
                raise _LeftError

        builder = builder_for(self.dialect, request, outbound, self.replica.name, "probe", time.time())
        attempt, answer = Attempt("", "", "", self.replica.name, ""), Answer()
        try:
            try:
                async with self.client.send(self.route, self.replica.endpoint, outbound.call, timeouts) as response:
                    answer.headers, response.copy = response.headers, answer.body
                    answer.text = text_in(msgspec.to_builtins(await relay(response, outbound, builder, attempt, write)))
            except UpstreamSaidError as said:
                error = tenant_error(said, outbound, builder.screen)
                raise error.because(error.cause or _cause_of(said.status or error.status, error.code)) from None
        except _LeftError:
            pass
        except LeakError as leak:
            answer.error, answer.foreign = leak, leak.found
        except ApiError as failure:
            answer.error = failure
        answer.end_seconds = time.time() - attempt.started
        answer.seconds = attempt.first_token - attempt.started if attempt.first_token else answer.end_seconds
        answer.opened_seconds = attempt.first_chunk - attempt.started if attempt.first_chunk else answer.seconds
        answer.usage = builder.usage if builder.usage and builder.usage.prompt else None
        return answer


def why_not(error: ApiError) -> str:
    """Why a probe failed, for the operator. Never in the upstream's words, which may hold another request's text."""
    cause = error.cause or f"{error.status} {error.code}"
    if isinstance(error, UnreachableError):
        return f"the replica cannot be reached: {cause}"
    return f"a probe failed: {cause}"


def _cause_of(status: int, code: str) -> str:
    if code == "context_length_exceeded":
        return f"it answered {status}, since the prompt is longer than it takes"
    advice = {404: "check the URL and the model's `name`", 429: "the account's rate limit is reached"}.get(status)
    if 300 <= status < 400:
        advice = "redirects are not followed, so give the final URL"
    return f"it answered {status}" + (f"; {advice}" if advice else "")
