"""Reading a request to Chat Completions."""

from typing import Any

from cachewall.dialects.json_values import Json, list_at, object_at
from cachewall.translate.reasoning_seal import is_sealed
from cachewall.translate.requests.conversation import Call, Content, Document, Image, OutputFormat, Result, Text, Tool
from cachewall.translate.requests.reading import Reading
from cachewall.translate.tool_names import ToolName
from cachewall_wire.long_job import checkpoint

_TRANSLATED_KEYS = ("role", "content", "tool_calls", "tool_call_id", "refusal")
_REASONING_KEYS = ("reasoning_details", "reasoning_content", "reasoning")
_REFUSED_KEYS = ("function_call", "audio", "images", "executed_tools", "prefix", "partial")
_REASONING_PARTS = ("thinking", "reasoning", "redacted_thinking")


def read(reading: Reading) -> None:
    """Fill in the reading's conversation, and take each top-level field that went into it."""
    conversation = reading.conversation
    for message in reading.take("messages"):
        checkpoint()
        _read_message(reading, message)
    for tool in reading.take("tools") or ():
        checkpoint()
        _read_tool(reading, tool)
    _read_tool_choice(reading, reading.take("tool_choice"))
    _read_output_format(reading, reading.take("response_format"))

    conversation.parallel_calls = reading.take("parallel_tool_calls")
    older_limit = reading.take("max_tokens")
    conversation.max_output_tokens = reading.take("max_completion_tokens") or older_limit
    stop = reading.take("stop") or []
    conversation.stop = [stop] if isinstance(stop, str) else stop
    conversation.user = reading.take("user")
    if isinstance(reading.fields.get("reasoning_effort"), str):
        conversation.effort = reading.take("reasoning_effort")
    elif isinstance(object_at(reading.fields, "reasoning").get("effort"), str):
        reading.drop_others("reasoning", reading.fields["reasoning"], ["effort"])
        conversation.effort = reading.take("reasoning")["effort"]
    reading.take("stream_options")
    if reading.fields.get("n") == 1:
        reading.take("n")
    if reading.fields.get("modalities") == ["text"]:
        reading.take("modalities")


def _read_message(reading: Reading, message: Json) -> None:
    conversation = reading.conversation
    role = message["role"]
    for key in _REFUSED_KEYS:
        if message.get(key):
            raise reading.refusal("messages", key)
    content = _content(reading, message.get("content"))
    translated_keys: tuple[str, ...] = _TRANSLATED_KEYS

    if role == "assistant":
        if _read_reasoning(reading, message):
            translated_keys += _REASONING_KEYS
        _read_assistant(reading, message, content)
    elif role == "tool":
        conversation.add("user", Result(reading.required(message, "tool_call_id", "messages"), content))
    elif role == "function":
        raise reading.refusal("messages", "function")
    else:
        reading.add_content(role, content)
    reading.drop_others("messages", message, translated_keys)


def _read_reasoning(reading: Reading, message: Json) -> bool:
    """Read the reasoning that the gateway sealed, and return whether there is any. Its text is inside the seal."""
    seals = [detail["data"] for detail in message.get("reasoning_details") or () if is_sealed(detail.get("data"))]
    for sealed in seals:
        checkpoint()
        reading.add_reasoning(sealed, "messages.reasoning_details")
    return bool(seals)


def _read_assistant(reading: Reading, message: Json, content: list[Content]) -> None:
    conversation = reading.conversation
    reading.add_content("assistant", content)
    if message.get("refusal"):
        conversation.add("assistant", Text(message["refusal"]))
    for call in message.get("tool_calls") or ():
        checkpoint()
        call_type = call.get("type") or "function"
        if call_type not in ("function", "custom"):
            raise reading.refusal("messages", call_type)
        body = reading.required(call, call_type, "messages")
        tool = ToolName(reading.required(body, "name", "messages"))
        arguments = body.get("input" if call_type == "custom" else "arguments") or ""
        call_id = reading.required(call, "id", "messages")
        conversation.add("assistant", Call(call_id, tool, arguments, is_freeform=call_type == "custom"))
        reading.drop_others("messages.tool_calls", call, ("id", "type", "index", call_type))


def _content(reading: Reading, content: str | list[Json] | None) -> list[Content]:
    if content is None:
        return []
    if isinstance(content, str):
        return [Text(content)]
    parts: list[Content] = []
    for part in content:
        checkpoint()
        if part["type"] in _REASONING_PARTS:
            reading.drop(f"messages.content.{part['type']}")
        else:
            parts.append(_part(reading, part))
            reading.drop_others("messages.content", part, ("type", part["type"]))
    return parts


def _part(reading: Reading, part: Json) -> Content:
    part_type = part["type"]
    if part_type in ("text", "refusal"):
        return Text(part.get(part_type) or "")
    if part_type == "image_url":
        image = reading.required(part, "image_url", "messages")
        return Image(image) if isinstance(image, str) else Image(image["url"], image.get("detail"))
    if part_type == "file":
        file = reading.required(part, "file", "messages")
        return Document(reading.required(file, "file_data", "messages"), file.get("filename"))
    raise reading.refusal("messages", part_type)


def _read_tool(reading: Reading, tool: Json) -> None:
    tool_type = tool["type"]
    if tool_type not in ("function", "custom"):
        reading.drop(f"tools.{tool_type}")
        return
    definition = reading.required(tool, tool_type, "tools")
    reading.drop_others("tools", tool, ("type", tool_type, "defer_loading"))
    reading.conversation.add_tool(
        Tool(
            ToolName(definition["name"]),
            definition.get("description"),
            definition.get("parameters"),
            definition.get("strict"),
            is_freeform=tool_type == "custom",
            grammar=object_at(object_at(definition, "format"), "grammar") or None,
        )
    )


def _read_tool_choice(reading: Reading, choice: str | Json | None) -> None:
    conversation = reading.conversation
    if not isinstance(choice, dict):
        conversation.tool_choice = choice
    elif choice.get("type") == "allowed_tools":
        allowed = object_at(choice, "allowed_tools")
        conversation.allow_only({_chosen_tool(reading, tool) for tool in list_at(allowed, "tools")})
        conversation.tool_choice = "required" if allowed.get("mode") == "required" else "auto"
    else:
        conversation.tool_choice = _chosen_tool(reading, choice)


def _chosen_tool(reading: Reading, choice: Any) -> ToolName:
    if isinstance(choice, dict):
        name = object_at(choice, "function").get("name") or object_at(choice, "custom").get("name")
        if isinstance(name, str):
            return ToolName(name)
    raise reading.refusal("tool_choice")


def _read_output_format(reading: Reading, output_format: Json | None) -> None:
    if output_format is None or output_format["type"] == "text":
        return
    if output_format["type"] not in ("json_object", "json_schema"):
        raise reading.refusal("response_format", output_format["type"])
    described = object_at(output_format, "json_schema")
    schema = described.get("schema") or object_at(output_format, "schema") or None
    reading.conversation.output_format = OutputFormat(
        schema, described.get("name"), described.get("description"), described.get("strict")
    )
