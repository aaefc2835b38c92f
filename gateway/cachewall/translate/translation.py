"""Making a client's request fit one upstream, and that upstream's reply fit the client."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from cachewall.dialects.base import Dialect
from cachewall.dialects.json_values import Json
from cachewall.dialects.replies import ReplyContext, ReplyEncoder
from cachewall.dialects.table import DIALECTS
from cachewall.providers.kinds import Kind
from cachewall.translate.own_reasoning import ReasoningFilter, SealingEncoder
from cachewall.translate.replies.encoder import TranslatingEncoder
from cachewall.translate.requests import from_chat, from_messages, from_responses, to_chat, to_messages, to_responses
from cachewall.translate.requests.reading import Reading, UntranslatableError
from cachewall.translate.requests.settings import carried_fields
from cachewall.translate.target import Target
from cachewall.translate.tool_names import ToolName, ToolNames

_READERS = {"chat": from_chat.read, "messages": from_messages.read, "responses": from_responses.read}
_WRITERS = {"chat": to_chat.write, "messages": to_messages.write, "responses": to_responses.write}
_MAX_NAME_CHARACTERS = {
    "chat": to_chat.MAX_NAME_CHARACTERS,
    "messages": to_messages.MAX_NAME_CHARACTERS,
    "responses": to_responses.MAX_NAME_CHARACTERS,
}


class Translation(NamedTuple):
    """A request in the dialect that goes upstream, before any wall, and what is needed to encode its reply."""

    client_dialect: Dialect
    target: Target
    fields: Json
    dropped: Collection[str]  # the dotted names of what it leaves out
    names: ToolNames | None = None  # None if the dialect is the client's own
    seals_reasoning: bool = False  # in a reply that stays in its dialect

    @property
    def changes_dialect(self) -> bool:
        return self.names is not None

    def encoder(self, request: Json, context: ReplyContext, prompt_tokens: int) -> ReplyEncoder:
        """Return an encoder for one reply to the client's `request`."""
        dialect = self.client_dialect
        if self.names is not None:
            return TranslatingEncoder(dialect, request, self.target, self.fields, self.names, context, prompt_tokens)
        encoder = dialect.encoder(request, context)
        if self.seals_reasoning:
            return SealingEncoder(encoder, self.target.seal)
        return encoder


def dialects_to_try(dialect: Dialect, kind: Kind) -> list[Dialect]:
    """Return the dialects that a request can be translated to for a kind, the best first."""
    if not dialect.translates:
        return []
    # OpenAI's newer models refuse tools with reasoning on chat. Everywhere else, chat is the best supported.
    names = ("responses", "chat", "messages") if kind.is_openai else ("chat", "responses", "messages")
    return [DIALECTS[name] for name in names if name in kind.dialects]


def translate(dialect: Dialect, request: Json, targets: Sequence[Target]) -> Translation:
    """Translate a request for the first of the targets that can express all of it. Raises `ApiError` if none can."""
    try:
        return _translate(dialect, request, targets[0])
    except UntranslatableError:
        if len(targets) == 1:
            raise
    return translate(dialect, request, targets[1:])


def with_own_reasoning(request: Json, target: Target, *, is_first_model: bool) -> Translation:
    """Leave a request in its dialect, with only the reasoning that the target made.

    `is_first_model` says that the target is on the account of the model which was asked for.
    """
    reasoning_filter = ReasoningFilter(target.seal, is_first_model=is_first_model)
    fields = reasoning_filter.apply(target.dialect.name, request)
    seals_reasoning = not is_first_model and target.dialect.name != "chat"
    return Translation(target.dialect, target, fields, reasoning_filter.dropped, seals_reasoning=seals_reasoning)


def _translate(dialect: Dialect, request: Json, target: Target) -> Translation:
    reading = Reading(dialect, request, target)
    _READERS[dialect.name](reading)
    _check_tool_choice(reading)
    tools = reading.conversation.tools
    freeform = [name for name, tool in tools.items() if tool.is_freeform]
    names = ToolNames(_MAX_NAME_CHARACTERS[target.dialect.name], tools, freeform)
    written = _WRITERS[target.dialect.name](reading, names)
    return Translation(dialect, target, carried_fields(reading) | written, reading.dropped, names)


def _check_tool_choice(reading: Reading) -> None:
    """Refuse a choice that forces a tool which is not sent, such as one that the client's own provider would run."""
    conversation = reading.conversation
    choice = conversation.tool_choice
    if isinstance(choice, ToolName):
        can_be_met = choice in conversation.tools
    elif choice == "required":
        can_be_met = bool(conversation.tools)
    else:
        can_be_met = choice in (None, "auto", "none")
    if not can_be_met:
        raise reading.refusal("tool_choice")
