"""Reading a request to the Responses API."""

from typing import Any

from cachewall.dialects.json_values import Json, list_at, object_at
from cachewall.translate.requests.conversation import Call, Content, Document, Image, OutputFormat, Result, Text, Tool
from cachewall.translate.requests.reading import Reading
from cachewall.translate.tool_names import ToolName
from cachewall_wire.long_job import checkpoint

_TRANSLATED_TOOL_KEYS = "type name description parameters strict format defer_loading allowed_callers".split()  # noqa: SIM905
_UNTRANSLATED_PART_KEYS = ("annotations", "logprobs", "prompt_cache_breakpoint")


def read(reading: Reading) -> None:
    """Fill in the reading's conversation, and take each top-level field that went into it."""
    conversation = reading.conversation
    _read_tools(reading, reading.take("tools"))
    _read_settings(reading, {"reasoning": reading.take("reasoning"), "text": reading.take("text")})
    conversation.add_system(reading.take("instructions") or "")
    items = reading.take("input") or []
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    for item in items:
        checkpoint()
        _read_item(reading, item)
    _read_tool_choice(reading, reading.take("tool_choice"))

    conversation.parallel_calls = reading.take("parallel_tool_calls")
    conversation.max_output_tokens = reading.take("max_output_tokens")
    conversation.user = reading.take("user")
    reading.take("metadata")  # The reply repeats it, and nothing is stored.
    for included in reading.take("include") or ():
        if "logprobs" in included:
            raise reading.refusal("include", included)
        if included != "reasoning.encrypted_content":  # which a translated reply always has
            reading.drop("include")


def _read_item(reading: Reading, item: Json) -> None:
    conversation = reading.conversation
    item_type = item.get("type") or "message"
    if item_type == "message":
        _read_message(reading, item)
    elif item_type == "reasoning":
        reading.add_reasoning(item.get("encrypted_content"), "input.reasoning")
    elif item_type in ("function_call", "custom_tool_call"):
        is_freeform = item_type == "custom_tool_call"
        tool = ToolName(reading.required(item, "name", "input"), item.get("namespace"))
        arguments = item.get("input" if is_freeform else "arguments") or ""
        conversation.add("assistant", Call(reading.required(item, "call_id", "input"), tool, arguments, is_freeform))
    elif item_type in ("function_call_output", "custom_tool_call_output"):
        content = _content(reading, item.get("output"))
        conversation.add("user", Result(reading.required(item, "call_id", "input"), content))
    elif item_type == "agent_message":
        conversation.add("user", Text(f"A message from the agent {item.get('author')} to {item.get('recipient')}:"))
        reading.add_content("user", _content(reading, item.get("content")))
    elif item_type == "additional_tools":
        _read_tools(reading, item.get("tools"))
    elif item_type == "configuration_update" and not item.get("tools"):
        _read_settings(reading, item)
    else:
        raise reading.refusal("input", item_type)


def _read_message(reading: Reading, message: Json) -> None:
    role = reading.required(message, "role", "input")
    if message.get("phase"):
        reading.drop("input.phase")
    reading.add_content(role, _content(reading, message.get("content")))


def _content(reading: Reading, content: str | list[Json] | None) -> list[Content]:
    if isinstance(content, str):
        return [Text(content)]
    return [_part(reading, part) for part in content or ()]


def _part(reading: Reading, part: Json) -> Content:
    checkpoint()
    for key in _UNTRANSLATED_PART_KEYS:
        if part.get(key):
            reading.drop(f"input.content.{key}")
    part_type = part["type"]
    if part_type in ("input_text", "output_text", "text", "refusal"):
        return Text(part.get("text") or part.get("refusal") or "")
    if part_type == "input_image":
        return Image(reading.required(part, "image_url", "input"), part.get("detail"))
    if part_type == "input_file":
        return Document(part.get("file_url") or reading.required(part, "file_data", "input"), part.get("filename"))
    raise reading.refusal("input", part_type)


def _read_tools(reading: Reading, tools: list[Json] | None, namespace: Json | None = None) -> None:
    for tool in tools or ():
        checkpoint()
        if tool["type"] == "namespace" and namespace is None:
            reading.required(tool, "name", "tools")
            _read_tools(reading, tool.get("tools"), namespace=tool)
        elif tool["type"] in ("function", "custom"):
            _read_tool(reading, tool, namespace or {})
        else:
            reading.drop(f"tools.{tool['type']}")


def _read_tool(reading: Reading, tool: Json, namespace: Json) -> None:
    if "direct" not in (tool.get("allowed_callers") or namespace.get("allowed_callers") or ["direct"]):
        raise reading.refusal("tools", "allowed_callers")
    reading.drop_others("tools", tool, _TRANSLATED_TOOL_KEYS)
    description = tool.get("description")
    if namespace.get("description") and tool is namespace["tools"][0]:
        description = "\n\n".join(filter(None, [namespace["description"], description]))
    tool_format = object_at(tool, "format")
    grammar = None
    if tool_format.get("type") == "grammar":
        grammar = {"syntax": tool_format.get("syntax"), "definition": tool_format.get("definition")}
    name = ToolName(reading.required(tool, "name", "tools"), namespace.get("name"))
    is_freeform = tool["type"] == "custom"
    reading.conversation.add_tool(
        Tool(name, description, tool.get("parameters"), tool.get("strict"), is_freeform, grammar)
    )


def _read_tool_choice(reading: Reading, choice: str | Json | None) -> None:
    conversation = reading.conversation
    if not isinstance(choice, dict):
        conversation.tool_choice = choice
    elif choice.get("type") == "allowed_tools":
        conversation.allow_only({_tool_named_by(tool) for tool in list_at(choice, "tools")})
        conversation.tool_choice = "required" if choice.get("mode") == "required" else "auto"
    else:
        conversation.tool_choice = _tool_named_by(choice)


def _tool_named_by(reference: Any) -> ToolName:
    """Return the tool that a choice names. A hosted one gets a name that is not among the conversation's tools."""
    if not isinstance(reference, dict) or reference.get("type") not in ("function", "custom"):
        return ToolName("", "hosted")
    namespace = reference.get("namespace")
    return ToolName(str(reference.get("name")), namespace if isinstance(namespace, str) else None)


def _read_settings(reading: Reading, settings: Json) -> None:
    """Read the `reasoning` and the `text` of the request, or of an item that changes them."""
    conversation = reading.conversation
    reasoning = object_at(settings, "reasoning")
    conversation.effort = reasoning.get("effort") or conversation.effort
    reading.drop_others("reasoning", reasoning, ("effort", "summary", "generate_summary"))
    text = object_at(settings, "text")
    reading.drop_others("text", text, ["format"])
    output_format = text.get("format")
    if not output_format:
        return
    if output_format["type"] == "text":
        conversation.output_format = None
    elif output_format["type"] in ("json_object", "json_schema"):
        conversation.output_format = OutputFormat(
            schema=output_format.get("schema"),
            name=output_format.get("name"),
            description=output_format.get("description"),
            strict=output_format.get("strict"),
        )
    else:
        raise reading.refusal("text", output_format["type"])
