"""Writing a request to the Responses API. It stores nothing, so each request has the whole history."""

from itertools import groupby

from cachewall.dialects.json_values import Json
from cachewall.translate.arguments import as_text
from cachewall.translate.requests.conversation import Call, Content, Conversation, Image, Reasoning, Text, Tool, Turn
from cachewall.translate.requests.reading import Reading
from cachewall.translate.requests.reasoning_levels import common_effort
from cachewall.translate.requests.writing import (
    TEXT_SEPARATOR,
    content_with_error_said,
    data_url_of,
    joined_text,
    without_nulls,
)
from cachewall.translate.target import Target
from cachewall.translate.tool_names import ToolName, ToolNames, shortened
from cachewall_wire.long_job import checkpoint

MAX_NAME_CHARACTERS = 128

_MAX_ID_CHARACTERS = 64
_LEAST_OUTPUT_TOKENS = 16
_MODELS_WITHOUT_REASONING = ("gpt-3", "gpt-4")  # They refuse the settings for it.


def write(reading: Reading, names: ToolNames) -> Json:
    """Return the request for a conversation that has been read."""
    conversation = reading.conversation
    target = reading.target
    if conversation.stop:
        raise reading.refusal(reading.names.stop)
    request = without_nulls(instructions=TEXT_SEPARATOR.join(conversation.system) or None)
    request["input"] = _items(conversation, names)
    if conversation.tools:
        request["tools"] = [_tool(tool, names) for tool in conversation.tools.values()]
        request |= without_nulls(
            tool_choice=_tool_choice(conversation.tool_choice, names), parallel_tool_calls=conversation.parallel_calls
        )

    if conversation.max_output_tokens is not None:
        request["max_output_tokens"] = max(conversation.max_output_tokens, _LEAST_OUTPUT_TOKENS)
    if target.model.startswith(_MODELS_WITHOUT_REASONING):
        if conversation.effort:
            reading.drop(reading.names.effort)
    else:
        request |= _reasoning_fields(conversation.effort, target)
    return request | without_nulls(text=_text_settings(conversation), user=conversation.user, store=False)


def _reasoning_fields(effort: str | None, target: Target) -> Json:
    fields: Json = {"include": ["reasoning.encrypted_content"]}
    if effort == "none":
        fields["reasoning"] = {"effort": effort}
    elif effort:
        fields["reasoning"] = {"effort": effort if target.kind.is_openai else common_effort(effort), "summary": "auto"}
    return fields


def _items(conversation: Conversation, names: ToolNames) -> list[Json]:
    items: list[Json] = []
    freeform_call_ids: set[str] = set()
    for turn in conversation.turns:
        checkpoint()
        if turn.role == "assistant":
            items += _assistant_items(turn, names)
            freeform_call_ids = {part.id for part in turn.parts if isinstance(part, Call) and part.is_freeform}
        else:
            items += _user_items(turn, freeform_call_ids)
    return items


def _assistant_items(turn: Turn, names: ToolNames) -> list[Json]:
    items: list[Json] = []
    for part in turn.parts:
        checkpoint()
        if isinstance(part, Reasoning) and part.state:
            items.append(part.state)
        elif isinstance(part, Text) and part.text:
            content = [{"type": "output_text", "text": part.text, "annotations": []}]
            items.append({"type": "message", "role": "assistant", "content": content})
        elif isinstance(part, Call):
            call = {"call_id": shortened(part.id, _MAX_ID_CHARACTERS), "name": names.for_upstream(part.tool)}
            if part.is_freeform:
                items.append({"type": "custom_tool_call", **call, "input": as_text(part.arguments)})
            else:
                items.append({"type": "function_call", **call, "arguments": as_text(part.arguments or {})})
    return items


def _user_items(turn: Turn, freeform_call_ids: set[str]) -> list[Json]:
    items: list[Json] = []
    for result in turn.results():
        checkpoint()
        content = content_with_error_said(result)
        is_all_text = all(isinstance(part, Text) for part in content)
        item_type = "custom_tool_call_output" if result.call_id in freeform_call_ids else "function_call_output"
        output = joined_text(content) if is_all_text else list(map(_part, content))
        call_id = shortened(result.call_id, _MAX_ID_CHARACTERS)
        items.append({"type": item_type, "call_id": call_id, "output": output})
    for role, parts in groupby(turn.content(), key=_role_of):
        items.append({"type": "message", "role": role, "content": list(map(_part, parts))})
    return items


def _role_of(part: Content) -> str:
    return "developer" if isinstance(part, Text) and part.is_system else "user"


def _part(part: Content) -> Json:
    checkpoint()
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    if isinstance(part, Image):
        return {"type": "input_image", "image_url": part.url, "detail": part.detail or "auto"}
    url = data_url_of(part)
    if url.startswith("data:"):
        return {"type": "input_file", "filename": part.filename or "document.pdf", "file_data": url}
    return {"type": "input_file", "file_url": url}


def _tool(tool: Tool, names: ToolNames) -> Json:
    checkpoint()
    named = without_nulls(name=names.for_upstream(tool.name), description=tool.description)
    if not tool.is_freeform:
        # Without `strict: false`, the model would fill in every optional argument.
        parameters = tool.parameters or {"type": "object", "properties": {}}
        return {"type": "function", **named, "parameters": parameters, "strict": bool(tool.strict)}
    if tool.grammar:
        return {"type": "custom", **named, "format": {"type": "grammar", **tool.grammar}}
    return {"type": "custom", **named}


def _tool_choice(choice: str | ToolName | None, names: ToolNames) -> str | Json | None:
    if isinstance(choice, ToolName):
        return {"type": "custom" if names.is_freeform(choice) else "function", "name": names.for_upstream(choice)}
    return choice


def _text_settings(conversation: Conversation) -> Json | None:
    output_format = conversation.output_format
    if output_format is None:
        return None
    if output_format.schema is None:
        return {"format": {"type": "json_object"}}
    described = without_nulls(
        type="json_schema",
        name=output_format.name or "output",
        description=output_format.description,
        schema=output_format.schema,
        strict=bool(output_format.strict),
    )
    return {"format": described}
