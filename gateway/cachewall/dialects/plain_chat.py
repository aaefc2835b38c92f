"""Any rebuilt request as plain text, for counting its tokens. Nothing is ever generated from this."""

import codecs
from collections.abc import Iterator
from typing import Any, NamedTuple

from cachewall.dialects.json_values import Json, UnknownObject, object_at, text_of
from cachewall.walls.slices import concatenate, slices_of
from cachewall_wire.large_json.encode import encode_json
from cachewall_wire.long_job import checkpoint

_TOKENS_PER_MESSAGE = 4
_TOKENS_PER_PROMPT = 8

# What a model does not read as text.
_UNREAD_TYPES = ("base64", "redacted_thinking")
_UNREAD_KEYS = frozenset(
    ["type", "id", "signature", "encrypted_content", "image_url", "file_data", "audio_url", "result", "cache_control"]
)

_READ_PART_TYPES = ("text", "refusal", "thinking", "reasoning", "tool_reference")  # of a chat message
_MODEL_OUTPUT_KEYS = frozenset(
    ["annotations", "executed_tools", "reasoning_text", "reasoning_details", "thinking_blocks"]
)


class PlainChat(NamedTuple):
    """A conversation in any dialect, reduced to what a chat template takes."""

    messages: list[Json]  # whose content is a string
    tools: list[Json]
    extra: str  # what a provider may add to the prompt in a way of its own, such as an output schema


def as_plain_chat(dialect_name: str, request: Json) -> PlainChat:
    """Reduce a chat, Messages or Responses request to chat messages with text content."""
    if dialect_name == "chat":
        return _from_chat(request)
    if dialect_name in ("messages", "responses"):
        return _from_messages_or_responses(request)
    raise ValueError(f"the size of a prompt in the dialect {dialect_name} cannot be worked out")


def prompts_of(request: Json) -> list[str | list[int]]:
    """Return the prompts of a raw completion or an embedding, each as text or as token ids."""
    batch = request["prompt"] if "prompt" in request else request["input"]
    if isinstance(batch, str) or type(batch[0]) is int:
        batch = [batch]
    suffix = request.get("suffix") or ""
    prompts: list[str | list[int]] = []
    for prompt in batch:
        if isinstance(prompt, str):
            prompts.append(prompt + suffix)
        else:
            prompts.append(prompt)
    return prompts


def flat_text(chat: PlainChat) -> str:
    """Return all of a conversation as one text, for when no template is at hand."""
    turns = [message["content"] + _json_text(message.get("tool_calls")) for message in chat.messages]
    return "\n".join([_json_text(chat.tools), chat.extra, *turns])


def framing_tokens(chat: PlainChat) -> int:
    """Estimate the tokens that a template adds around the messages."""
    return _TOKENS_PER_PROMPT + _TOKENS_PER_MESSAGE * len(chat.messages)


def _from_chat(request: Json) -> PlainChat:
    messages = []
    for message in request["messages"]:
        checkpoint()
        reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
        text = reasoning + _content_text(message.get("content"))
        if not _MODEL_OUTPUT_KEYS.isdisjoint(message):
            text += _model_output_text(message, has_reasoning=bool(reasoning))
        messages.append(message | {"content": text})
    extra = _json_text(request.get("functions")) + _template_text(request)
    if response_format := object_at(request, "response_format"):
        extra = _json_text(response_format.get("json_schema")) + _json_text(response_format.get("schema")) + extra
    return PlainChat(messages, request.get("tools") or [], extra)


def _content_text(content: Any) -> str:
    """Return the text of a chat message's content."""
    if not isinstance(content, list):
        return text_of(content)
    return "".join(map(_part_text, content))


def _part_text(part: Json) -> str:
    if isinstance(part, UnknownObject) or part.get("type") in _READ_PART_TYPES:
        return "".join(_readable_texts(part))
    return ""


def _model_output_text(message: Json, *, has_reasoning: bool) -> str:
    """Return the text that an earlier reply had beside its content. Blocks of reasoning may repeat its reasoning."""
    values = [message.get("annotations"), message.get("executed_tools"), message.get("reasoning_text")]
    if not has_reasoning:
        for block in (message.get("reasoning_details") or []) + (message.get("thinking_blocks") or []):
            checkpoint()
            values += [block.get("text"), block.get("summary"), block.get("thinking")]
    return "".join(_readable_texts(values))


def _template_text(request: Json) -> str:
    """Return what a request gives the chat template beside its conversation."""
    return _json_text(request.get("documents")) + _json_text(request.get("chat_template_kwargs"))


def _from_messages_or_responses(request: Json) -> PlainChat:
    messages = []
    system_text = text_of(request.get("system") or request.get("instructions"))
    if system_text:
        messages.append({"role": "system", "content": system_text})
    turns = request.get("messages") or request.get("input") or []
    if isinstance(turns, str):
        turns = [{"role": "user", "content": turns}]
    messages += map(_as_message, turns)

    tools = [_as_function_tool(tool) for tool in request.get("tools") or ()]
    return PlainChat(messages, tools, _output_format_text(request) + _template_text(request))


def _output_format_text(request: Json) -> str:
    """Return the output schema of a Messages or Responses request, with its description. Messages has two fields."""
    output_settings = request.get("text") or request.get("output_config") or {}
    text = ""
    for output_format in (output_settings.get("format"), request.get("output_format")):
        if isinstance(output_format, dict):
            text += _json_text(output_format.get("description")) + _json_text(output_format.get("schema"))
    return text


def _as_message(turn: Json) -> Json:
    """Turn a message or a Responses item into a chat message. A tool's output counts as the user's."""
    checkpoint()
    if isinstance(turn, UnknownObject):
        return {"role": "user", "content": turn.text}
    if turn.get("role"):
        role = turn["role"]
    elif str(turn.get("type")).endswith("output"):
        role = "user"
    else:
        role = "assistant"
    content = turn.get("content") if "role" in turn and "tools" not in turn else turn
    return {"role": role, "content": "".join(_readable_texts(content))}


def _as_function_tool(tool: Json) -> Json:
    if isinstance(tool, UnknownObject):
        return {"type": "function", "function": {"name": tool["type"], "description": tool.text}}
    function = {"name": tool.get("name") or tool.get("type")}
    for key in ("description", "parameters"):
        if tool.get(key) is not None:
            function[key] = tool[key]
    if "input_schema" in tool or "tools" in tool:
        function["parameters"] = tool.get("input_schema") or {"tools": tool.get("tools")}
    return {"type": "function", "function": function}


def _readable_texts(value: Any) -> Iterator[str]:
    """Yield every string in a value that a model reads. A tool's `input` and its definition are read as JSON."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, UnknownObject):
        yield value.text
    elif isinstance(value, list):
        for element in value:
            yield from _readable_texts(element)
    elif isinstance(value, dict) and value.get("type") not in _UNREAD_TYPES:
        for key, element in value.items():
            if key in ("input", "tools", "definition"):
                yield _json_text(element)
            elif key not in _UNREAD_KEYS:
                yield from _readable_texts(element)


def _json_text(value: object) -> str:
    """Return a value as JSON, or nothing if it is empty."""
    if not value:
        return ""
    encoded = encode_json(value)
    return concatenate(codecs.iterdecode(slices_of(encoded), "utf-8"))
