"""A small request in each dialect, and a rich one that uses most of what it allows."""

SCHEMA = {
    "type": "object",
    "properties": {"zone": {"type": "string"}, "city": {"type": "string"}},
    "required": ["city"],
}
IMAGE = "data:image/png;base64,iVBORw0KGgo="
PATHS = {
    "chat": "/v1/chat/completions",
    "completions": "/v1/completions",
    "embeddings": "/v1/embeddings",
    "responses": "/v1/responses",
    "messages": "/v1/messages",
}
GENERATIVE = ("chat", "completions", "responses", "messages")
MARKABLE = ("chat", "responses", "messages")


def plain(dialect, text="Hello", **more):
    prompt = {
        "chat": {"messages": [{"role": "user", "content": text}]},
        "completions": {"prompt": text},
        "embeddings": {"input": text},
        "responses": {"input": text},
        "messages": {"messages": [{"role": "user", "content": text}], "max_tokens": 16},
    }
    return {"model": "chat", **prompt[dialect], **more}


def with_part(dialect, part, text):
    """A request in which the system text, the first tool or the output schema has `text`."""
    described = SCHEMA | {"description": text}
    parts = {
        ("chat", "system"): {"messages": [{"role": "system", "content": text}, {"role": "user", "content": "Hi"}]},
        ("chat", "tools"): {"tools": [{"type": "function", "function": {"name": "weather", "parameters": described}}]},
        ("chat", "schema"): {
            "response_format": {"type": "json_schema", "json_schema": {"name": "r", "schema": described}}
        },
        ("responses", "system"): {"instructions": text},
        ("responses", "tools"): {
            "tools": [{"type": "web_search"}, {"type": "function", "name": "weather", "description": text}]
        },
        ("responses", "schema"): {
            "text": {"format": {"type": "json_schema", "name": "r", "description": text, "schema": SCHEMA}}
        },
        ("messages", "system"): {"system": [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]},
        ("messages", "tools"): {"tools": [{"name": "weather", "input_schema": described, "description": text}]},
        ("messages", "schema"): {"output_config": {"format": {"type": "json_schema", "schema": described}}},
    }
    return plain(dialect) | parts[dialect, part]


def rich(dialect, text="Some text."):
    """`text` stands wherever a model would read text."""
    arguments = f'{{"note": "first\\n{text}"}}'
    schema = SCHEMA | {"description": text}
    if dialect == "chat":
        call = {"id": "call_one", "type": "function", "function": {"name": "weather", "arguments": arguments}}
        parts = [{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": IMAGE, "detail": "low"}}]
        return {
            "model": "chat",
            "messages": [
                {"role": "system", "content": text},
                {"role": "user", "content": parts},
                {"role": "assistant", "content": None, "tool_calls": [call]},
                {"role": "tool", "tool_call_id": "call_one", "content": text},
            ],
            "tools": [{"type": "function", "function": {"name": "weather", "description": text, "parameters": schema}}],
            "tool_choice": {"type": "function", "function": {"name": "weather"}},
            "response_format": {"type": "json_schema", "json_schema": {"name": "r", "schema": schema, "strict": True}},
            "reasoning_effort": "low",
        }
    if dialect == "responses":
        parts = [{"type": "input_text", "text": text}, {"type": "input_image", "image_url": IMAGE, "detail": "low"}]
        return {
            "model": "chat",
            "instructions": text,
            "input": [
                {"role": "user", "content": parts},
                {"type": "function_call", "call_id": "call_one", "name": "weather", "arguments": arguments},
                {"type": "function_call_output", "call_id": "call_one", "output": text},
                {"type": "shell_call", "call_id": "call_two", "action": {"commands": [text]}},
                {
                    "type": "shell_call_output",
                    "call_id": "call_two",
                    "output": [{"stdout": text, "outcome": {"type": "timeout"}}],
                },
            ],
            "tools": [
                {"type": "function", "name": "weather", "description": text, "parameters": schema},
                {"type": "apply_patch"},
            ],
            "text": {"format": {"type": "json_schema", "name": "r", "schema": schema}, "verbosity": "low"},
            "reasoning": {"effort": "low", "summary": "auto"},
            "include": ["reasoning.encrypted_content"],
        }
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "iVBORw0KGgo="}}
    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": text}}
    result = {"type": "tool_result", "tool_use_id": "call_one", "content": [{"type": "text", "text": text}, image]}
    return {
        "model": "chat",
        "max_tokens": 2048,
        "system": [{"type": "text", "text": text, "cache_control": {"type": "ephemeral", "ttl": "1h"}}],
        "messages": [
            {"role": "user", "content": [document, image]},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "call_one", "name": "weather", "input": {"note": text}}],
            },
            {"role": "user", "content": [result]},
        ],
        "tools": [
            {"name": "weather", "description": text, "input_schema": schema},
            {"type": "bash_20250124", "name": "bash"},
        ],
        "tool_choice": {"type": "auto", "disable_parallel_tool_use": False},
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": schema}},
    }


def objects_in(value, skip=("parameters", "schema", "input_schema")):
    """Every object in a message, but for the tenant's own data."""
    if isinstance(value, dict):
        yield value
        own = ("input",) if value.get("type") == "tool_use" else ()
        value = [item for key, item in value.items() if key not in (*skip, *own)]
    if isinstance(value, list):
        for item in value:
            yield from objects_in(item, skip)
