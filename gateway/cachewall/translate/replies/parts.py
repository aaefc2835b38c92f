"""A reply in no particular dialect."""

from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

from msgspec import Struct, field

from cachewall.dialects.events import ReplyEvent
from cachewall.dialects.json_values import Json
from cachewall.dialects.replies import ReplyContext
from cachewall.dialects.usage import Usage
from cachewall.translate.tool_names import ToolName

PartKind = Literal["text", "refusal", "reasoning", "call"]


class Citation(NamedTuple):
    """A web page that a text cites, and the characters that it is cited for if those are known."""

    url: str
    title: str = ""
    start_index: int = 0
    end_index: int = 0


class Part(Struct):
    """One text, one stretch of reasoning or one call, as far as it has come."""

    kind: PartKind
    pieces: list[str] = []  # of its text or its arguments
    number: int = 0  # among the parts that the client has been given
    citations: list[Citation] = []  # of text, once it is closed
    seal: str = ""  # of reasoning
    call_id: str = ""
    upstream_name: str = ""  # of the tool
    tool: ToolName = ToolName("")
    is_freeform: bool = False  # The client's tool takes plain text.
    has_plain_input: bool = False  # The upstream gives it that text, and not JSON around it.
    is_opened: bool = False  # The client has been given its start.
    is_complete: bool = False  # No more of it is expected.
    is_closed: bool = False  # The client has been told so.

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def has_no_arguments(self) -> bool:
        """Whether a call has at most `{}` so far, which some upstreams send ahead of the real arguments."""
        return self.pieces in ([], ["{}"])


class Outcome(Struct):
    """How a reply ended, and the counts that its tenant may see."""

    ending: Literal["finished", "cut off", "refused"] = "finished"
    stop_string: str | None = None  # that ended it, if the upstream says so
    usage: Usage = field(default_factory=Usage)
    reasoning_tokens: int = 0


class Writer(ABC):
    """Writes a reply in the client's dialect: all at once with `whole`, or as the events of a stream.

    For a stream, the calls are `begin`; then for each part in turn `open`, any number of `add`, and `close`; and `end`.
    """

    def __init__(self, request: Json, context: ReplyContext, prompt_tokens: int) -> None:
        self.request = request  # as the client sent it
        self.context = context
        self.prompt_tokens = prompt_tokens  # the gateway's own count
        self.events: list[ReplyEvent] = []  # that have been written, and not yet taken

    @abstractmethod
    def whole(self, parts: list[Part], outcome: Outcome) -> Json:
        """Return the body of a reply that is not streamed."""

    @abstractmethod
    def begin(self) -> None:
        """Write what opens the stream."""

    @abstractmethod
    def open(self, part: Part) -> None:
        """Write what opens a part. One that has no pieces now will get none."""

    @abstractmethod
    def add(self, part: Part, text: str) -> None:
        """Write the next piece of the open part."""

    @abstractmethod
    def close(self, part: Part) -> None:
        """Write what closes the open part."""

    @abstractmethod
    def end(self, parts: list[Part], outcome: Outcome) -> None:
        """Write what closes the stream."""


def has_call(parts: list[Part]) -> bool:
    """Return whether the model called a tool. An upstream's own reason for stopping may not say so."""
    return any(part.kind == "call" for part in parts)
