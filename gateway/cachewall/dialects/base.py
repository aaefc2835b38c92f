"""What the request path needs from a dialect."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

import msgspec

from cachewall.dialects.shapes import Json, Shape
from cachewall.dialects.sse import Event
from cachewall_wire.errors import ApiError, openai_error
from cachewall_wire.reply import event

Decoded = TypeVar("Decoded")


class Usage(NamedTuple):
    """The upstream's true counts. Each token is in exactly one of them."""

    uncached: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cache_write_long: int = 0  # for the longer of a provider's two lifetimes
    output: int = 0

    @property
    def prompt(self) -> int:
        return self.uncached + self.cache_read + self.cache_write + self.cache_write_long


@dataclass(frozen=True, slots=True)
class Envelope:
    """What a reply says of itself, in place of the upstream's id, clock and model name."""

    id: str
    created: int
    model: str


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


class ReplyBuilder(ABC):
    """Rebuilds one reply from the fields known to be safe. It does no I/O."""

    def __init__(self, request: Json, envelope: Envelope) -> None:
        self.request = request
        self.envelope = envelope
        self.usage: Usage | None = None
        self.output_tokens = 0  # an estimate
        self.done = False  # the upstream has marked the end of its stream

    @abstractmethod
    def whole(self, body: bytes) -> object:
        """The reply to a request that is not streamed."""

    @abstractmethod
    def feed(self, upstream: Event) -> bytes:
        """What to send for one upstream event; often nothing."""

    @abstractmethod
    def finish(self) -> bytes:
        """The last bytes of the stream. Raises if the upstream stopped short."""


class Dialect:
    name: ClassVar[str]
    operation: ClassVar[str]  # as OpenTelemetry names it
    path: ClassVar[str]  # below an OpenAI-style base URL
    shapes: ClassVar[Mapping[str, Shape]]  # every top-level field that is safe for some kind
    optional: ClassVar[frozenset[str]] = frozenset()  # those of them that only some kinds take
    required: ClassVar[tuple[str, ...]]
    builder: ClassVar[type[ReplyBuilder]]

    def user(self, request: Json) -> str | None:
        user = request.get("user")
        return user if isinstance(user, str) else None

    def opening(self, request: Json) -> tuple[str, str]:
        """The system text and the first turn of a valid request, which later turns repeat."""
        return "", ""

    def output_tokens(self, request: Json) -> int:
        """The most that a valid request asks for, or 0 if it does not say."""
        return 0

    def complete(self, request: Json) -> None:
        """Add to a rebuilt request what the gateway itself needs of the upstream."""

    def error_body(self, error: ApiError) -> object:
        return openai_error(error)

    def error_event(self, error: ApiError) -> bytes:
        return event(self.error_body(error))


def decode(decoder: msgspec.json.Decoder[Decoded], body: bytes) -> Decoded:
    try:
        return decoder.decode(body)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise garbled() from None


def garbled() -> ApiError:
    return ApiError("upstream_error", "The upstream sent a reply that could not be read.")


def error_text(body: bytes) -> ErrorText:
    """The wording of an error, from any of the shapes that upstreams use: nested, flat or in an array."""
    try:
        value: Any = msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return ErrorText()
    if isinstance(value, list) and value:
        value = value[0]
    if isinstance(value, dict):
        value = value.get("error") or value.get("detail") or value
    if not isinstance(value, dict):
        return ErrorText(value if isinstance(value, str) else None)
    return ErrorText(*(part if isinstance(part := value.get(key), str) else None for key in ErrorText._fields))
