"""What the request path needs from a dialect."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

import msgspec

from cachewall.dialects.forms import TEXT, Form, Rendering
from cachewall.dialects.marking import Marker
from cachewall.dialects.shapes import Json, Shape
from cachewall.dialects.sse import Event
from cachewall.dialects.walk import ReplyWalk, garbled
from cachewall.walls.canary import Screen
from cachewall_wire.errors import ApiError, openai_error
from cachewall_wire.reply import event

Decoded = TypeVar("Decoded")
Tokens = Annotated[int, msgspec.Meta(ge=0, le=2**32)]

_OBJECT = msgspec.json.Decoder(dict[str, Any])


class Usage(NamedTuple):
    """The upstream's true counts. Each token is in exactly one of them."""

    uncached: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cache_write_long: int = 0  # for the longer of a provider's two lifetimes
    output: int = 0

    @classmethod
    def within(cls, prompt: int, read: int, written: int, written_long: int, output: int) -> "Usage":
        """From counts that overlap: the prompt includes reads and writes, and writes include the long ones."""
        if read > prompt:  # This upstream leaves its hits out of the prompt's count.
            prompt += read
        written = min(written, prompt - read)
        written_long = min(written_long, written)
        return cls(prompt - read - written, read, written - written_long, written_long, output)

    @property
    def prompt(self) -> int:
        return self.uncached + self.cache_read + self.cache_write + self.cache_write_long

    @property
    def written(self) -> int:
        return self.cache_write + self.cache_write_long


class Envelope(msgspec.Struct):
    """What a reply says of itself in place of the upstream's id, clock and model, and the walls that it passes."""

    id: str
    created: int
    model: str
    screen: Screen
    seal: Callable[[str, int], str]  # an upstream's id and the time to remember with it
    dedicated: bool = False
    show_cache: bool = False
    assemble: bool = False  # the upstream streams a reply that the tenant gets all at once
    prompt_tokens: int | None = None  # the gateway's own count, to show where the upstream's could tell of a hit
    plain_reasoning: bool = False  # The upstream's `encrypted_content` is plain text.

    def shown_prompt(self, reported_tokens: int) -> int:
        return reported_tokens if self.prompt_tokens is None else self.prompt_tokens


class UpstreamSaidError(Exception):
    """An error in the upstream's own words, which must be scrubbed before a tenant sees them."""

    def __init__(self, body: bytes, status: int | None = None, retry_after: str | None = None) -> None:
        super().__init__("the upstream reported an error")
        self.body = body
        self.status = status
        self.retry_after = retry_after


class ErrorText(NamedTuple):
    message: str | None = None
    code: str | None = None
    param: str | None = None
    type: str | None = None


class ReplyBuilder(ABC):
    """Rebuilds one reply from the fields known to be safe. It does no I/O."""

    def __init__(self, request: Json, envelope: Envelope) -> None:
        self.request = request
        self.envelope = envelope
        self.screen = envelope.screen
        self.usage: Usage | None = None
        self.output_tokens = 0  # an estimate
        self.generated = False  # a token has come, which a role or an empty block is not
        self.generated_unseen = False  # a chunk has come that seems to stand for a token with no text
        self.reasoned = False  # the first token was reasoning
        self.done = False  # the upstream has marked the end of its stream

    @property
    def only_usage_left(self) -> bool:
        return False

    @property
    def longest_choice_tokens(self) -> int:
        """The output of the choice that has the most, hidden tokens included where they were reported."""
        return self.usage.output if self.usage else self.output_tokens

    @abstractmethod
    def whole(self, body: bytes) -> object:
        """The reply to a request that is not streamed."""

    def feed(self, upstream: Event) -> bytes:
        """What to send for one upstream event; often nothing."""
        raise garbled()

    def finish(self) -> bytes:
        """The last bytes of the stream. Raises if the upstream stopped short."""
        raise garbled()

    def assembled(self) -> object:
        """After `finish`, and with `assemble`: what `whole` would have given."""
        raise garbled()

    def error_events(self, error: ApiError) -> bytes | None:
        """An ending for a stream that has begun, if the dialect's own error event is not enough."""
        return None

    def _walk(self) -> ReplyWalk:
        envelope = self.envelope
        return ReplyWalk(
            self.screen,
            lambda name: envelope.seal(name, 0),
            dedicated=envelope.dedicated,
            plain_reasoning=envelope.plain_reasoning,
        )

    def _count(self, text: str) -> None:
        self.generated = True
        self.output_tokens += len(text) // 4 or 1


class Pacing(NamedTuple):
    """What a request asks for that bears on how its reply is held."""

    prompts: int = 1
    choices: int = 1  # for each prompt
    stop_bytes: int = 0  # of the longest stop string; an engine keeps that much text back
    may_reason_unseen: bool = False
    stores: bool = False  # Whoever has the reply's id can ask the upstream whether it has finished.


class Dialect:
    name: ClassVar[str]  # as the table of kinds has it
    operation: ClassVar[str]  # as OpenTelemetry names it
    path: ClassVar[str]  # below an OpenAI-style base URL
    shapes: ClassVar[Mapping[str, Shape]]  # every top-level field that is safe for some kind
    optional: ClassVar[frozenset[str]] = frozenset()  # those of them that only some kinds take
    optional_inside: ClassVar[frozenset[str]] = frozenset()  # the same, at any depth
    required: ClassVar[tuple[str, ...]]
    builder: ClassVar[type[ReplyBuilder]]
    headers: ClassVar[Mapping[str, str | None]] = {}  # those of the tenant's that go upstream, with defaults
    heartbeat: ClassVar[bytes] = b": keep-alive\n\n"
    markable: ClassVar[bool] = False
    layouts: ClassVar[tuple[str, ...]] = (TEXT,)  # those that a probe tries; the first is the commonest
    work: ClassVar[str] = "generation"  # Each kind of work has cold times of its own.
    streams: ClassVar[bool] = True
    runs_model: ClassVar[bool] = True  # if not, it touches no cache and spends no token

    @property
    def proof_path(self) -> str:
        """The path whose proofs cover this one. A counting route goes with the route that it counts for."""
        return self.name

    def user(self, request: Json) -> str | None:
        for key in ("user", "safety_identifier"):
            if isinstance(user := request.get(key), str):
                return user
        return None

    def form(self, request: Json, rendering: Rendering, *, has_media: bool) -> Form:
        """The shapes and the layout of a rebuilt request."""
        return Form(("plain",), TEXT)

    def pacing(self, request: Json) -> Pacing:
        return Pacing()

    def logprobs_field(self, request: Json) -> str | None:
        """The field by which a rebuilt request asks for log probabilities, if it does."""
        return None

    def opening(self, request: Json) -> tuple[str, str]:
        """The system text and the first turn of a valid request, which later turns repeat."""
        return "", ""

    def output_tokens(self, request: Json) -> int:
        """The most that a valid request asks for, or 0 if it does not say."""
        return 0

    def plant(self, request: Json, line: str) -> None:
        """Put `line` at the front of a rebuilt request's system text or first message."""

    def mark(self, request: Json, marker: Marker) -> None:
        """Put the marker there, and at the front of all else that may come first in the prompt."""

    def complete(self, request: Json) -> None:
        """Add to a rebuilt request what the gateway itself needs of the upstream."""

    def error_body(self, error: ApiError) -> object:
        return openai_error(error)

    def error_event(self, error: ApiError) -> bytes:
        return event(self.error_body(error))


def longest_bytes(stop: str | list[str] | None) -> int:
    strings = [stop] if isinstance(stop, str) else stop or []
    return max((len(string.encode()) for string in strings), default=0)


def named_event(value: Json) -> bytes:
    return b"event: " + str(value["type"]).encode() + b"\n" + event(value)


def decode(decoder: msgspec.json.Decoder[Decoded], body: bytes) -> Decoded:
    try:
        return decoder.decode(body)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise garbled() from None


def decode_object(body: bytes) -> Json:
    """Raises the upstream's error, if that is what it is."""
    value = decode(_OBJECT, body)
    if "error" in (value.get("type"), value.get("object")) or (value.get("error") and "output" not in value):
        raise UpstreamSaidError(body)
    return value


def convert(value: object, shape: type[Decoded]) -> Decoded:
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError:
        raise garbled() from None


def stopped_short() -> ApiError:
    return ApiError("upstream_error", "The upstream ended its stream before the reply was complete.").because(
        "it ended its stream before the reply was complete"
    )


def error_text(body: bytes) -> ErrorText:
    """The wording of an error, from any of the shapes that upstreams use: nested, flat, in an array or plain."""
    try:
        value: Any = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        text = body.decode(errors="replace").strip()
        return ErrorText(text if text.isprintable() and not text.startswith(("<", "{", "[")) else None)
    if isinstance(value, list) and value:
        value = value[0]
    if isinstance(value, dict):
        value = value.get("error") or value.get("detail") or value
    if not isinstance(value, dict):
        return ErrorText(value if isinstance(value, str) else None)
    return ErrorText(*(part if isinstance(part := value.get(key), str) else None for key in ErrorText._fields))
