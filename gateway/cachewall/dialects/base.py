"""The interface that every dialect gives the request path."""

from collections.abc import Mapping
from typing import ClassVar

from msgspec import Struct

from cachewall.dialects import forms
from cachewall.dialects.forms import Form
from cachewall.dialects.json_values import Json
from cachewall.dialects.marking import Marker
from cachewall.dialects.plain_chat import prompts_of
from cachewall.dialects.rebuilders import Rebuilder, forbidden
from cachewall.dialects.replies import ReplyBuilder, ReplyContext, ReplyEncoder
from cachewall.dialects.usage import NO_UNITS, Units
from cachewall.providers.kinds import Rendering
from cachewall_wire.errors import ApiError, openai_error
from cachewall_wire.reply import event

# Request fields that name state inside an engine. Every dialect that generates text refuses them.
ENGINE_STATE_FIELDS: dict[str, Rebuilder] = {
    "session_params": forbidden,
    "cached_content": forbidden,
    "cachedContent": forbidden,
}

KEEP_ALIVE_COMMENT = b": keep-alive\n\n"


class GenerationOptions(Struct, frozen=True):
    """What a request asks for that bears on how its reply is held."""

    prompts: int = 1
    choices: int = 1  # for each prompt
    stop_bytes: int = 0  # of the longest stop string; an engine keeps that much text back
    may_reason_unseen: bool = False
    stores: bool = False  # Whoever has the reply's id can ask the upstream whether it has finished.


class Opening(Struct, frozen=True):
    """The start of a conversation, which its later requests repeat."""

    system_text: str
    first_turn: str


class SystemText(Struct, frozen=True):
    """The place of the system text that opens a rebuilt request."""

    holder: Json  # the request, or a message
    key: str
    part_type: str  # of its text parts; empty where it can only be a string
    lead: int = 0  # how many parts stand ahead of it that are no part of the prompt

    @property
    def content(self) -> str | list[Json]:
        content: str | list[Json] = self.holder.get(self.key) or ""
        return content[self.lead :]

    def write(self, content: str | list[Json]) -> None:
        if self.lead:
            content = self.holder[self.key][: self.lead] + content
        self.holder[self.key] = content


class Dialect:
    """One wire format on one path. It keeps no state, so one instance serves all requests.

    A "valid" request below is the tenant's own, once it has been rebuilt without an error. A "rebuilt" request is the
    copy that goes upstream. The defaults suit a path that has no conversation.
    """

    name: ClassVar[str]  # as the table of kinds has it
    title: ClassVar[str] = ""  # as a message to a tenant names it; only a dialect that is translated has one
    operation: ClassVar[str]  # as OpenTelemetry names it
    path: ClassVar[str]  # below an OpenAI-style base URL
    request_fields: ClassVar[Mapping[str, Rebuilder]]  # every top-level field that is safe for some kind
    optional: ClassVar[frozenset[str]] = frozenset()  # the top-level fields that only some kinds take
    optional_inside: ClassVar[frozenset[str]] = frozenset()  # the fields at any depth that only some kinds take
    binding: ClassVar[frozenset[str]] = frozenset()  # those that are refused, not dropped, where a kind lacks them
    required: ClassVar[tuple[str, ...]]
    builder: ClassVar[type[ReplyBuilder]]
    headers: ClassVar[Mapping[str, str | None]] = {}  # the tenant's headers that go upstream, with their defaults
    markable: ClassVar[bool] = False  # A request has a place for the marker.
    translates: ClassVar[bool] = False  # A model that is not served in it can be called in another.
    layouts: ClassVar[tuple[str, ...]] = (forms.TEXT,)  # those that a probe tries; the first is the commonest
    work: ClassVar[str] = "generation"  # Each kind of work has cold times of its own.
    streams: ClassVar[bool] = True
    takes_form: ClassVar[bool] = False  # Its request is a form with a file, and not JSON.
    is_single_purpose: ClassVar[bool] = False  # The model reads more than its text, so no count of that is exact.
    is_counted: ClassVar[bool] = True  # A tokenizer can count its prompt.
    default_model_word: ClassVar[str] = ""  # If a request may name no model, it gets one whose name has this.
    gaps: ClassVar[str] = ""  # what of it some wall cannot reach, in words for the operator
    runs_model: ClassVar[bool] = True  # If not, it touches no cache and spends no token.

    @property
    def proof_path(self) -> str:
        """The path whose proofs cover this one. A counting path goes with the path that it counts for."""
        return self.name

    def user(self, request: Json) -> str | None:
        """Return the end user that a request names, if it names one. The request need not be valid."""
        for key in ("user", "safety_identifier"):
            user = request.get(key)
            if isinstance(user, str):
                return user
        return None

    def asks_for_stream(self, request: Json) -> bool:
        """Return whether a request asks for server-sent events. It need not be valid."""
        return self.streams and request.get("stream") is True

    def check(self, request: Json) -> None:
        """Raise `ApiError` if a rebuilt request is wrong as a whole, although each of its fields is right."""

    def prompts(self, request: Json) -> list[str | list[int]]:
        """Return the prompts of a valid request that has no conversation, each as text or as token ids."""
        return prompts_of(request)

    def rough_tokens(self, request: Json) -> int | None:
        """Estimate a rebuilt request's tokens for the tenant's limits. None leaves that to the size of its JSON."""
        return None

    def tokens_beside_text(self, request: Json) -> int:
        """Return what the hold adds to the size of a rebuilt request for its sound or its pictures, as tokens."""
        return 0

    def units(self, request: Json) -> Units:
        """Return what a rebuilt request will use beside tokens."""
        return NO_UNITS

    def has_compressed_text(self, request: Json) -> bool:
        """Return whether rebuilding a request may take far longer than its size suggests. It need not be valid."""
        return False

    def form(self, request: Json, rendering: Rendering, *, has_media: bool) -> Form:
        """Return the shapes and the layout of a rebuilt request, and what the marker cannot cover in it."""
        return Form(("plain",), forms.TEXT)

    def generation_options(self, request: Json) -> GenerationOptions:
        """Return the settings of a rebuilt request that bear on how its reply is held."""
        return GenerationOptions()

    def logprobs_field(self, request: Json) -> str | None:
        """Return the field by which a rebuilt request asks for log probabilities, if it does."""
        return None

    def opening(self, request: Json) -> Opening:
        """Return the system text and the first turn of a valid request."""
        return Opening(system_text="", first_turn="")

    def system_text(self, request: Json, rendering: Rendering) -> SystemText | None:
        """Return the place of the system text that a rebuilt request opens with, if it may have one."""
        return None

    def turns(self, request: Json) -> list[Json]:
        """Return the turns of a rebuilt request. A system text that has a field of its own is the first."""
        return []

    def output_tokens(self, request: Json) -> int:
        """Return the most output that a valid request asks for, or 0 if it does not say."""
        return 0

    def remove_cache_breakers(self, request: Json, rendering: Rendering) -> None:
        """Take out of a rebuilt request what a client changes each time, and this upstream would only print."""

    def plant(self, request: Json, line: str) -> None:
        """Put a canary's `line` at the front of a rebuilt request's system text or first message."""

    def mark(self, request: Json, marker: Marker) -> None:
        """Put the marker at the front of every part of a rebuilt request that may come first in the prompt."""

    def add_gateway_fields(self, request: Json) -> None:
        """Add to a rebuilt request what the gateway itself needs of the upstream."""

    def encoder(self, request: Json, context: ReplyContext) -> ReplyEncoder:
        """Return an encoder for one reply to the tenant's `request`."""
        return ReplyEncoder(self.error_event)

    def heartbeat(self, sdk_language: str, *, has_output: bool) -> bytes:
        """Return what keeps a silent stream open. `sdk_language` is empty unless the client is an official SDK."""
        return KEEP_ALIVE_COMMENT

    def error_body(self, error: ApiError) -> object:
        """Return an error as the JSON body that this dialect's clients expect."""
        return openai_error(error)

    def error_event(self, error: ApiError) -> bytes:
        """Return an error as a server-sent event."""
        return event(self.error_body(error))

    def failed_stream(self, error: ApiError, request_id: str, created: int, model: str) -> bytes:
        """Return the events that end a stream in which nothing but heartbeats has been sent."""
        return self.error_event(error)


def longest_stop_bytes(stop: str | list[str] | None) -> int:
    """Return the length of a request's longest stop string, or 0 if it has none."""
    if not stop:
        return 0
    if isinstance(stop, str):
        return len(stop.encode())
    return max(len(string.encode()) for string in stop)
