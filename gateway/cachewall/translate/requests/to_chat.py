"""Writing a request to Chat Completions."""

import re

from cachewall.dialects.json_values import Json, object_at
from cachewall.translate import chat_reasoning
from cachewall.translate.arguments import as_text
from cachewall.translate.requests.conversation import Call, Content, Conversation, Image, Reasoning, Text, Tool, Turn
from cachewall.translate.requests.reading import Reading
from cachewall.translate.requests.reasoning_levels import common_effort
from cachewall.translate.requests.writing import (
    TEXT_SEPARATOR,
    as_function,
    content_with_error_said,
    data_url_of,
    function_arguments,
    joined_text,
    without_nulls,
)
from cachewall.translate.tool_names import ToolName, ToolNames, digest, shortened
from cachewall_wire.long_job import checkpoint

MAX_NAME_CHARACTERS = 64

_MAX_ID_CHARACTERS = 40
_MISTRAL_MODEL = re.compile(r"(mis|mix|devs|codes|magis|minis|pix)tral", re.IGNORECASE)
_MISTRAL_ID = re.compile(r"[A-Za-z0-9]{9}")


def write(reading: Reading, names: ToolNames) -> Json:
    """Return the request for a conversation that has been read."""
    conversation = reading.conversation
    target = reading.target
    writer = _MessageWriter(reading, names, has_mistral_ids=bool(_MISTRAL_MODEL.search(target.model)))
    request: Json = {"messages": writer.messages(conversation)}
    if conversation.tools:
        request["tools"] = [_tool(as_function(tool), names) for tool in conversation.tools.values()]
        request |= without_nulls(
            tool_choice=_tool_choice(conversation.tool_choice, names), parallel_tool_calls=conversation.parallel_calls
        )

    limit_field = "max_completion_tokens" if target.kind.is_openai else "max_tokens"
    effort = conversation.effort
    if effort and not target.kind.is_openai:
        effort = common_effort(effort)
    return request | without_nulls(
        response_format=_response_format(conversation),
        reasoning_effort=effort,
        stop=conversation.stop or None,
        user=conversation.user,
        stream_options={"include_usage": True},
        **{limit_field: conversation.max_output_tokens},
    )


class _MessageWriter:
    """Writes a conversation's turns as chat messages."""

    def __init__(self, reading: Reading, names: ToolNames, *, has_mistral_ids: bool) -> None:
        self._reading = reading
        self._names = names
        self._has_mistral_ids = has_mistral_ids

    def messages(self, conversation: Conversation) -> list[Json]:
        messages: list[Json] = []
        if conversation.system:  # as one message, since many templates take no second
            messages.append({"role": "system", "content": TEXT_SEPARATOR.join(conversation.system)})
        for turn in conversation.turns:
            checkpoint()
            if turn.role == "assistant":
                messages.append(self._assistant_message(turn))
            else:
                messages += self._user_messages(turn)
        return messages

    def _assistant_message(self, turn: Turn) -> Json:
        states = [part.state for part in turn.parts if isinstance(part, Reasoning)]
        signatures: Json = {}  # the fields that each call must come back with, by its id
        for state in states:
            signatures |= object_at(state, "calls")
        calls = [self._call(part) | signatures.get(part.id, {}) for part in turn.parts if isinstance(part, Call)]

        text = joined_text(turn.parts)
        message: Json = {"role": "assistant", "content": None if calls and not text else text}
        if states:
            message |= chat_reasoning.join(states)
        if calls:
            message["tool_calls"] = calls
        return message

    def _call(self, call: Call) -> Json:
        checkpoint()
        function = {"name": self._names.for_upstream(call.tool), "arguments": as_text(function_arguments(call))}
        return {"id": self._id(call.id), "type": "function", "function": function}

    def _user_messages(self, turn: Turn) -> list[Json]:
        """Return a message for each result, and then one for all else. A result can hold only text."""
        messages: list[Json] = []
        content: list[Content] = []
        for result in turn.results():
            checkpoint()
            call_id = self._id(result.call_id)
            text = joined_text(content_with_error_said(result))
            media = [part for part in result.content if not isinstance(part, Text)]
            if media:
                text = text or "The result is in the next message."
                content += [Text(f"From the result of the call {call_id}:"), *media]
            messages.append({"role": "tool", "tool_call_id": call_id, "content": text})

        content += turn.content()
        if any(not isinstance(part, Text) for part in content):
            messages.append({"role": "user", "content": [self._part(part) for part in content]})
        elif content:
            messages.append({"role": "user", "content": joined_text(content)})
        return messages

    def _part(self, part: Content) -> Json:
        checkpoint()
        if isinstance(part, Text):
            return {"type": "text", "text": part.text}
        if isinstance(part, Image):
            detail = "high" if part.detail == "original" else part.detail
            return {"type": "image_url", "image_url": without_nulls(url=part.url, detail=detail)}
        url = data_url_of(part)
        if not url.startswith("data:"):
            raise self._reading.refusal(self._reading.names.turns, "a document by its URL")
        return {"type": "file", "file": {"filename": part.filename or "document.pdf", "file_data": url}}

    def _id(self, call_id: str) -> str:
        if self._has_mistral_ids and not _MISTRAL_ID.fullmatch(call_id):
            return digest(call_id)[:9]
        return shortened(call_id, _MAX_ID_CHARACTERS)


def _tool(tool: Tool, names: ToolNames) -> Json:
    checkpoint()
    function = without_nulls(
        name=names.for_upstream(tool.name),
        description=tool.description,
        parameters=tool.parameters,
        strict=tool.strict or None,
    )
    return {"type": "function", "function": function}


def _tool_choice(choice: str | ToolName | None, names: ToolNames) -> str | Json | None:
    if isinstance(choice, ToolName):
        return {"type": "function", "function": {"name": names.for_upstream(choice)}}
    return choice


def _response_format(conversation: Conversation) -> Json | None:
    output_format = conversation.output_format
    if output_format is None:
        return None
    if output_format.schema is None:
        return {"type": "json_object"}
    described = without_nulls(
        name=output_format.name or "output",
        description=output_format.description,
        schema=output_format.schema,
        strict=output_format.strict,
    )
    return {"type": "json_schema", "json_schema": described}
