"""The two steps of a reply on its way to the tenant: a builder makes typed events, and an encoder makes bytes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence

import msgspec

from cachewall.dialects import sse
from cachewall.dialects.events import RawReply, ReplyEvent, WholeReply
from cachewall.dialects.json_values import Json, strings_in
from cachewall.dialects.upstream_errors import malformed_reply
from cachewall.dialects.usage import BYTES_PER_TOKEN, TotalTerms, Units, Usage
from cachewall.dialects.visitors import ReplyVisitor
from cachewall.walls.canary_scanner import CanaryScanner
from cachewall.walls.scrub import Secrets
from cachewall_wire.errors import ApiError
from cachewall_wire.large_json.encode import encode_json
from cachewall_wire.long_job import checkpoint

# Encodes an error as the dialect's own event.
ErrorEncoder = Callable[[ApiError], bytes]


class ReplyContext(msgspec.Struct):
    """What a builder needs besides the reply: the id, time and model to put in it, and the walls that it passes."""

    id: str
    created: int  # in Unix seconds
    model: str
    scanner: CanaryScanner
    seal: Callable[[str, int], str]  # Seals an upstream's id, together with a time to remember.
    dedicated: bool = False  # The account is the tenant's alone.
    show_cache: bool = False
    assemble: bool = False  # The upstream streams a reply that the tenant gets all at once.
    prompt_tokens: int | None = None  # the gateway's own count, to show where the upstream's could tell of a hit
    estimated_prompt_tokens: int = 0  # to show where a stream has no count
    plain_reasoning: bool = False  # The upstream's `encrypted_content` is plain text.
    total_terms: TotalTerms = TotalTerms()
    stops_after_calls: bool = False  # The upstream's streams always say `stop` where a whole reply says `tool_calls`.
    allowed_types: Collection[str] = ()  # that the gateway does not know, and the operator has vouched for
    secrets: Secrets = Secrets()

    def shown_prompt_tokens(self, reported_tokens: int) -> int:
        """Return the size of the prompt that the tenant is told."""
        if self.prompt_tokens is None:
            return reported_tokens
        return self.prompt_tokens

    def visitor(self) -> ReplyVisitor:
        """Return a visitor that scans this reply's text and seals its ids."""
        return ReplyVisitor(
            self.scanner,
            seal=lambda upstream_id: self.seal(upstream_id, 0),
            dedicated=self.dedicated,
            plain_reasoning=self.plain_reasoning,
            allowed_types=self.allowed_types,
            hide_secrets=self.secrets.hide_in,
        )


class ReplyBuilder(ABC):
    """Rebuilds one reply from the fields known to be safe.

    Call `whole` for a reply that is not streamed. For a stream, call `feed` with each event and then `finish`. A
    builder that does not override those takes any stream for a malformed reply.
    """

    takes_any_bytes = False  # A whole reply is not text, so no byte of it may be taken for a mark or an error.

    def __init__(self, request: Json, context: ReplyContext) -> None:
        self.request = request  # as the tenant sent it
        self.context = context
        self.scanner = context.scanner
        self.usage: Usage | None = None
        self.units: Units | None = None  # if the reply says
        self.output_tokens = 0  # an estimate
        self.has_first_token = False  # A token has come, which a role or an empty block is not.
        self.has_textless_token = False  # A chunk has come that seems to stand for a token with no text.
        self.began_with_reasoning = False  # The first token was reasoning.
        self.kept_bytes = 0  # the memory of what it keeps, to assemble the reply from
        self.done = False  # The upstream has marked the end of its stream.

    @property
    def only_usage_left(self) -> bool:
        """Whether generation has ended, so that the stream has nothing more to bring but its token counts."""
        return False

    @property
    def longest_choice_tokens(self) -> int:
        """The output tokens of the choice that has the most, hidden tokens included where they were reported."""
        if self.usage:
            return self.usage.output
        return self.output_tokens

    @abstractmethod
    def whole(self, body: bytes) -> WholeReply | RawReply:
        """Rebuild a reply that the upstream did not stream."""

    def as_stream(self, body: bytes) -> Iterator[sse.Event] | None:
        """Return the events that add up to a whole reply, or None if `whole_as_stream.py` has the way."""
        return None

    def feed(self, sse_event: sse.Event) -> list[ReplyEvent]:
        """Return the events to send for one upstream event. Often there are none."""
        raise malformed_reply()

    def finish(self) -> list[ReplyEvent]:
        """Return the last events of the stream. Raises if the upstream stopped short."""
        raise malformed_reply()

    def assembled(self) -> list[ReplyEvent]:
        """Return all of the reply at once. It needs `context.assemble`, and comes after `finish`.

        That is one `WholeReply`, or the events of a stream if the tenant asked for one. A tenant's stream is assembled
        only if it has several choices, which Messages and Responses never do.
        """
        raise malformed_reply()

    def _count_output(self, text: str) -> None:
        """Note that the model has generated `text`."""
        self.has_first_token = True
        self.output_tokens += len(text) // BYTES_PER_TOKEN or 1

    def _watch_unknown_fields(self, place: tuple[Hashable, ...], fields: Json) -> None:
        """Count the text of an unknown event or delta, and look for a canary spread over several at one `place`."""
        for field, value in fields.items():
            text = "".join(strings_in(value))
            if text:
                self.output_tokens += len(text) // BYTES_PER_TOKEN
                self.scanner.watch((*place, field), text)


class ReplyEncoder:
    """Turns the events of one reply into bytes. It must be given them in order, since it may number them.

    This class encodes only whole replies. A dialect that streams has a subclass.
    """

    is_slow = False  # Any of its events may be large, however small the upstream's was.

    def __init__(self, error_event: ErrorEncoder) -> None:
        self._error_event = error_event

    @property
    def kept_bytes(self) -> int:
        """The memory of what it keeps of the reply so far."""
        return 0

    def encode(self, events: Sequence[ReplyEvent]) -> bytes:
        """Return the JSON of a `WholeReply`, or the server-sent events for anything else."""
        if len(events) == 1:  # as nearly always
            return self._encode_event(events[0])
        encoded = []
        for reply_event in events:
            checkpoint()
            encoded.append(self._encode_event(reply_event))
        return b"".join(encoded)

    def encode_error(self, error: ApiError) -> bytes:
        """Return the ending of a stream that has begun and then failed."""
        return self._error_event(error)

    def _encode_event(self, reply_event: ReplyEvent) -> bytes:
        if not isinstance(reply_event, WholeReply):
            raise TypeError(f"{type(self).__name__} cannot encode a {type(reply_event).__name__}")
        return encode_json(reply_event.body)
