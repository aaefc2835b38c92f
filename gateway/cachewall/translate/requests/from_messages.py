"""Reading a request to the Messages API."""

from cachewall.dialects.json_values import Json, object_at, text_of
from cachewall.dialects.messages.billing_block import remove_billing_block
from cachewall.translate.requests.conversation import Call, Content, Document, Image, OutputFormat, Result, Text, Tool
from cachewall.translate.requests.reading import Reading
from cachewall.translate.requests.reasoning_levels import effort_for_budget
from cachewall.translate.tool_names import ToolName, original_id
from cachewall_wire.long_job import checkpoint

_TOOL_CHOICES = {"auto": "auto", "none": "none", "any": "required"}
_TRANSLATED_TOOL_KEYS = ("type", "name", "description", "input_schema", "strict", "defer_loading", "allowed_callers")
_UNTRANSLATED_BLOCK_KEYS = ("cache_control", "citations", "transformations")


def read(reading: Reading) -> None:
    """Fill in the reading's conversation, and take each top-level field that went into it."""
    conversation = reading.conversation
    for tool in reading.take("tools") or ():
        checkpoint()
        _read_tool(reading, tool)
    remove_billing_block(reading.fields)
    _read_message(reading, {"role": "system", "content": reading.take("system")}, place="system")
    output_config = reading.take("output_config") or {}
    effort = output_config.get("effort")
    for message in reading.take("messages"):
        checkpoint()
        _read_message(reading, message, place="messages.content")
        reading.drop_others("messages", message, ("role", "content", "output_config"))
        effort = object_at(message, "output_config").get("effort") or effort
    if reading.dialect.runs_model and conversation.turns and conversation.turns[-1].role == "assistant":
        raise reading.refusal("messages", "an assistant's turn to go on from")

    _read_tool_choice(reading, reading.take("tool_choice"))
    _read_effort(reading, reading.take("thinking"), effort)
    older_format = reading.take("output_format")
    output_format = output_config.get("format") or older_format
    if output_format:
        conversation.output_format = OutputFormat(output_format["schema"])
    reading.drop_others("output_config", output_config, ("effort", "format"))
    conversation.max_output_tokens = reading.take("max_tokens")
    conversation.stop = reading.take("stop_sequences") or []
    conversation.user = (reading.take("metadata") or {}).get("user_id")


def _read_message(reading: Reading, message: Json, place: str) -> None:
    conversation = reading.conversation
    role = message["role"]
    for block in _blocks(message.get("content")):
        checkpoint()
        block_type = block["type"]
        if block_type in ("thinking", "redacted_thinking"):
            reading.add_reasoning(block.get("signature") or block.get("data"), f"{place}.{block_type}")
        elif block_type == "tool_use":
            tool = ToolName(reading.required(block, "name", "messages"))
            call_id = original_id(reading.required(block, "id", "messages"))
            conversation.add("assistant", Call(call_id, tool, block.get("input") or {}))
        elif block_type == "tool_result":
            conversation.add("user", _result(reading, block, place))
        elif block_type in ("tool_addition", "tool_removal"):
            _change_tools(reading, block)
        elif block_type == "fallback":
            reading.drop(f"{place}.fallback")
        else:
            reading.add_content(role, _content(reading, block))
        _drop_untranslated(reading, block, place)


def _blocks(content: str | list[Json] | None) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return content or []


def _drop_untranslated(reading: Reading, block: Json, place: str) -> None:
    for key in _UNTRANSLATED_BLOCK_KEYS:
        if block.get(key):
            reading.drop(f"{place}.{key}")


def _result(reading: Reading, block: Json, place: str) -> Result:
    if block.get("status") == "running":
        raise reading.refusal("messages", "a result that is still running")
    content: list[Content] = []
    for inner in _blocks(block.get("content")):
        checkpoint()
        content += _content(reading, inner)
        _drop_untranslated(reading, inner, f"{place}.content")
    is_error = bool(block.get("is_error")) or block.get("status") == "failed"
    return Result(original_id(reading.required(block, "tool_use_id", "messages")), content, is_error)


def _content(reading: Reading, block: Json) -> list[Content]:
    """Read a block that is text, an image or a document."""
    block_type = block["type"]
    if block_type == "text":
        return [Text(block.get("text") or "")]
    if block_type == "tool_reference":  # The tool is sent whether or not it was deferred.
        return [Text(f"The tool {block.get('tool_name')} is available.")]
    if block_type == "search_result":
        lines = [block.get("title"), block.get("source"), text_of(block.get("content"))]
        return [Text("\n".join(filter(None, lines)))]
    if block_type == "image":
        return [Image(_url_of(reading, reading.required(block, "source", "messages")))]
    if block_type == "document":
        return _document(reading, block)
    raise reading.refusal("messages", block_type)


def _document(reading: Reading, block: Json) -> list[Content]:
    source = reading.required(block, "source", "messages")
    parts: list[Content] = []
    if block.get("context"):
        parts.append(Text(block["context"]))
    if source["type"] not in ("text", "content"):
        return [*parts, Document(_url_of(reading, source), block.get("title"))]
    if block.get("title"):
        parts.insert(0, Text(block["title"]))
    for inner in _blocks(source.get("data") or source.get("content")):
        checkpoint()
        parts += _content(reading, inner)
    return parts


def _url_of(reading: Reading, source: Json) -> str:
    if source["type"] == "base64":
        media_type = reading.required(source, "media_type", "messages")
        return f"data:{media_type};base64,{reading.required(source, 'data', 'messages')}"
    if source["type"] == "url":
        return str(reading.required(source, "url", "messages"))
    raise reading.refusal("messages", source["type"])


def _change_tools(reading: Reading, block: Json) -> None:
    tool = object_at(block, "tool")
    if block["type"] == "tool_removal":
        reading.conversation.tools.pop(ToolName(tool.get("name") or ""), None)
    elif tool.get("definition"):
        _read_tool(reading, tool["definition"])


def _read_tool(reading: Reading, tool: Json) -> None:
    if (tool.get("type") or "custom") != "custom":
        reading.drop(f"tools.{tool['type']}")
        return
    if "direct" not in (tool.get("allowed_callers") or ["direct"]):
        raise reading.refusal("tools", "allowed_callers")
    reading.drop_others("tools", tool, _TRANSLATED_TOOL_KEYS)
    name = ToolName(reading.required(tool, "name", "tools"))
    reading.conversation.add_tool(Tool(name, tool.get("description"), tool.get("input_schema"), tool.get("strict")))


def _read_tool_choice(reading: Reading, choice: object) -> None:
    conversation = reading.conversation
    if choice is None:
        return
    if not isinstance(choice, dict):
        raise reading.refusal("tool_choice")
    if choice.get("disable_parallel_tool_use"):
        conversation.parallel_calls = False
    if choice.get("type") == "tool":
        conversation.tool_choice = ToolName(str(choice.get("name")))
    else:
        conversation.tool_choice = _TOOL_CHOICES.get(str(choice.get("type")), "unknown")


def _read_effort(reading: Reading, thinking: object, effort: str | None) -> None:
    """Take the effort as it is given, or else from the thinking's budget."""
    thinking = thinking if isinstance(thinking, dict) else {}
    budget = thinking.get("budget_tokens")
    is_disabled = thinking.get("type") == "disabled"
    if is_disabled and reading.target.kind.takes_no_effort:
        reading.conversation.effort = "none"
    elif is_disabled:  # Many models refuse an effort of `none`.
        reading.drop("thinking")
    elif effort:
        reading.conversation.effort = effort
    elif isinstance(budget, int):
        reading.conversation.effort = effort_for_budget(budget)
    elif thinking:
        reading.conversation.effort = "medium"
