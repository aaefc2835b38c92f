"""Sending one probe to one replica, through the same code as tenants' requests."""

import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from cachewall.calls.additions import NO_FIELDS, AdditionRefusedError, Fields
from cachewall.calls.errors import AccountRefusedError, tenant_error
from cachewall.calls.measure import measure
from cachewall.calls.outbound import WalledCall, Walls, build_call
from cachewall.calls.relay import SHORT_REPLY_BYTES, Relay, builder_for
from cachewall.calls.size import PromptSize, estimate
from cachewall.config.settings import Timeouts
from cachewall.dialects.base import Dialect
from cachewall.dialects.json_values import Json
from cachewall.dialects.replies import ReplyBuilder
from cachewall.dialects.upstream_errors import RawUpstreamError
from cachewall.dialects.usage import Usage
from cachewall.probes.budget import TokenBudget
from cachewall.probes.prompts import Turns, request_of, text_in
from cachewall.sharing.resources import Resources
from cachewall.telemetry.request_log import Attempt
from cachewall.upstreams.client import UpstreamClient
from cachewall.upstreams.replicas import Replica
from cachewall.upstreams.routes import Route
from cachewall.upstreams.transport import Endpoint, OwnTroubleError, UnreachableError
from cachewall.walls.canary import CanaryMatch, LeakError
from cachewall.walls.keyring import Keyring
from cachewall.walls.partition import Partition
from cachewall_wire.errors import ApiError
from cachewall_wire.large_json.decode import decode_json

_SENDER = "the probes"  # No tenant's name has a space.
_TRIES = 2  # for a connection that broke
_MIN_TIMEOUT_S = 30
_TIMEOUT_S_PER_TOKEN = 0.03  # A CPU prefills some 100 tokens a second.
_OVERHEAD_TOKENS = 4096  # that a template or an image may add beyond a token for each byte


@dataclass(slots=True)
class ProbeReply:
    """What came back for one probe, and when. A failure is in `error`, and is not raised."""

    usage: Usage | None = None
    text: str = ""
    seconds: float = 0  # to the first token
    opened_seconds: float = 0  # to the first event of any kind
    end_seconds: float = 0
    came_whole: bool = False  # It was no stream, so all its times are that of its end.
    headers: Mapping[str, str] = field(default_factory=dict)
    body: bytearray = field(default_factory=bytearray)  # as it came
    estimated_tokens: int = 0  # of the prompt, as the hold would estimate them
    error: ApiError | None = None
    foreign: CanaryMatch | None = None  # another partition's canary, if the reply held one


class _HangUpError(Exception):
    """Raised while a reply is being read, to drop the connection on purpose."""


def new_partition() -> Partition:
    """Return a partition that no tenant and no other probe has."""
    name = secrets.token_hex(12)
    return Partition(f"probe {name}", ("probe", name))  # No tenant's name has a space.


@dataclass(frozen=True)
class ProbeClient:
    """Builds and sends probes in one dialect to one replica, and pays for them from a budget."""

    client: UpstreamClient
    keyring: Keyring
    route: Route
    replica: Replica
    dialect: Dialect
    budget: TokenBudget
    on_foreign: Callable[[list[CanaryMatch]], None] | None = None  # is told of a foreign canary in a reply
    # Whether a probe that is sent `once` closes its connection. Some engines break one that is used again, and such a
    # probe cannot be retried.
    closes_once: bool = True
    counting: Sequence[Endpoint] = ()  # where to count a prompt, if not on the replica
    router: bool = False  # The replica is a router.

    def walls(self, partition: Partition, *, marker: bool = False, plant: bool = False) -> Walls:
        """Return the walls for a probe: the salt or else the marker, so that each is tested alone, and the scan."""
        return Walls(self.keyring, partition, salt=not marker, marker=marker, plant=plant, scan=True)

    def request(self, turns: Turns, output_tokens: int = 1) -> Json:
        """Return a plain request with these turns, as a tenant would send it."""
        request = request_of(self.dialect, turns, output_tokens, hosted=not self.route.kind.self_hosted)
        if self.dialect.name == "chat" and self.route.upstream.kind in ("openai", "azure"):
            request["max_completion_tokens"] = request.pop("max_tokens")
        return {"model": self.route.model, **request}

    async def size(self, request: Json, walls: Walls) -> PromptSize:
        """Return the size of a request's prompt: counted if that can be done, and otherwise estimated."""
        call = self._build_call(request, walls, stream=False)
        endpoints = self.counting or [self.replica.endpoint]
        with self.client.resources_for_checks(self.route) as resources:
            try:
                return await measure(self.client, call, endpoints, resources, router=self.router)
            except (RawUpstreamError, ApiError):
                return await estimate(call, resources)

    async def send(
        self, request: Json, walls: Walls, *, stream: bool = True, leave: bool = False, once: bool = False
    ) -> ProbeReply:
        """Send a probe and return its reply. Raises `OutOfBudgetError` before it would overspend.

        With `leave`, it hangs up after the first token. With `once`, a broken connection is not tried again, since
        the first try may have filled the cache. If the upstream refuses the stream, the probe goes again without one.
        """
        refused_fields = self.client.refused_fields
        known_fields = left_out = refused_fields.recall(_SENDER, self.route, self.dialect.name, request)
        while True:
            call = self._build_call(request, walls, stream=stream, left_out=left_out)
            reply = await self._send_call(request, call, leave=leave, once=once)
            if not isinstance(reply.error, AdditionRefusedError):
                break
            left_out |= reply.error.fields
        if left_out != known_fields and reply.error is None:
            refused_fields.remember(_SENDER, self.route, self.dialect.name, request, left_out)
        return reply

    async def _send_call(self, request: Json, call: WalledCall, *, leave: bool, once: bool) -> ProbeReply:
        """Pay for a call and send it, a second time if its connection broke."""
        with self.client.resources_for_checks(self.route) as resources:
            size = await estimate(call, resources)
        if once and self.closes_once:
            call = call.with_http(call.http.with_headers({"connection": "close"}))
        reserved_tokens = size.high_estimate + call.output_tokens
        tries = 1 if once else _TRIES
        for _ in range(tries):
            self.budget.take(reserved_tokens)
            reply = await self._attempt_in_turn(request, call, self._timeouts(reserved_tokens), leave=leave)
            reply.estimated_tokens = size.best_estimate
            spent_tokens = _spent_tokens(call, reply)
            if spent_tokens is not None:
                self.budget.correct(spent_tokens - reserved_tokens)
            if not _is_broken_connection(reply.error):
                break
        if reply.foreign and self.on_foreign:
            self.on_foreign([reply.foreign])
        return reply

    def _timeouts(self, tokens: int) -> Timeouts:
        """Return the upstream's timeouts, shortened to what a probe of this size can need."""
        configured = self.route.upstream.timeouts
        needed_s = _MIN_TIMEOUT_S + _TIMEOUT_S_PER_TOKEN * tokens
        limit_s = min(configured.total_seconds, configured.first_byte_seconds, needed_s)
        return replace(configured, first_byte_seconds=limit_s, total_seconds=limit_s)

    def _build_call(self, request: Json, walls: Walls, *, stream: bool, left_out: Fields = NO_FIELDS) -> WalledCall:
        """Apply the walls, and add the headers that the dialect has by default."""
        force_stream = stream and self.dialect.streams
        call = build_call(self.dialect, request, self.route, walls, force_stream=force_stream, left_out=left_out)
        headers = {name: value for name, value in self.dialect.headers.items() if value}
        return call.with_http(call.http.with_headers(headers))

    async def _attempt_in_turn(self, request: Json, call: WalledCall, timeouts: Timeouts, *, leave: bool) -> ProbeReply:
        """Wait for a slot at the upstream, and then send a call once. The wait is no part of the reply's times."""
        try:
            async with self.client.queues.probe_slot(self.route):
                with self.client.resources_for_checks(self.route) as resources:
                    return await self._attempt(request, call, timeouts, resources, leave=leave)
        except ApiError as error:
            return ProbeReply(error=error)

    async def _attempt(
        self, request: Json, call: WalledCall, timeouts: Timeouts, resources: Resources, *, leave: bool
    ) -> ProbeReply:
        """Send a call once, and record its times, its usage and any failure."""
        builder = builder_for(call, request, self.replica.name, "probe", time.time())
        attempt = Attempt("", "", "", self.replica.name, "")
        relay = Relay(call, builder, self.dialect.encoder(request, builder.context), attempt, resources)
        reply = ProbeReply()

        async def on_events(events: bytes, builder: ReplyBuilder) -> None:
            if leave and builder.has_first_token:
                raise _HangUpError

        try:
            try:
                partition = call.connection_partition()
                async with self.client.send(
                    partition, self.route, self.replica.endpoint, call.http, timeouts
                ) as response:
                    reply.headers = response.headers
                    response.copy = reply.body
                    ending = await relay.run(response, on_events)
                    if not ending.is_stream:
                        is_long = len(ending.body) > SHORT_REPLY_BYTES
                        reply.text = await resources.run(lambda: text_in(decode_json(ending.body)), is_long=is_long)
            except RawUpstreamError as raw_error:
                # This has a `try` of its own, because scanning the upstream's error may raise `LeakError`.
                raise await tenant_error(raw_error, call, builder.scanner, resources, call.additions) from None
        except _HangUpError:
            pass
        except LeakError as leak:
            reply.error = leak
            reply.foreign = leak.canary
        except ApiError as error:
            reply.error = error

        _record_times(reply, attempt)
        reply.came_whole = relay.came_whole
        if builder.usage and builder.usage.prompt:
            reply.usage = builder.usage
        return reply


def why_not(error: ApiError) -> str:
    """Tell the operator why a probe failed, never in the upstream's words, which may hold another request's text."""
    cause = error.cause or f"{error.status} {error.code}"
    if isinstance(error, UnreachableError):
        return f"the replica cannot be reached: {cause}"
    return f"a probe failed: {cause}"


def _is_broken_connection(error: ApiError | None) -> bool:
    return type(error) is ApiError and error.status == 502  # What the upstream itself answered has a subclass.


def _spent_tokens(call: WalledCall, reply: ProbeReply) -> int | None:
    """Return what a probe really cost, or None if that is not known."""
    if reply.usage is not None:
        plausible_tokens = len(call.http.body or b"") + call.output_tokens + _OVERHEAD_TOKENS
        return min(plausible_tokens, sum(reply.usage))  # An upstream can report anything.
    if isinstance(reply.error, UnreachableError | OwnTroubleError | AccountRefusedError):
        return 0
    if reply.error is not None and reply.error.status < 500:
        return 0
    return None


def _record_times(reply: ProbeReply, attempt: Attempt) -> None:
    """Fill in a reply's times. If an event never came, the time of the next one stands for it."""
    reply.end_seconds = time.time() - attempt.started
    reply.seconds = reply.end_seconds
    if attempt.first_token:
        reply.seconds = attempt.first_token - attempt.started
    reply.opened_seconds = reply.seconds
    if attempt.first_chunk:
        reply.opened_seconds = attempt.first_chunk - attempt.started
