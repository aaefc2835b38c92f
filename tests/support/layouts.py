"""Ways in which two tenants might put one private text at the front of a prompt, for trying on real engines."""

from cachewall.probes.prompts import prose
from tests.support.requests import PATHS, SCHEMA, plain

_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "f", "arguments": "{}"}}


def turns(*pairs):
    return [{"role": role, "content": text} for role, text in pairs]


def layouts_with(text):
    """By name, the dialect and the fields of a request."""
    hello, schema = ("user", "Hi"), SCHEMA | {"description": text}
    conversations = {
        "a user's turn": turns(("user", text)),
        "a system message": turns(("system", text), hello),
        "a late system message": turns(("system", "Be brief."), hello, ("system", text), hello),
        "a system message after the user": turns(hello, ("system", text), hello),
        "a developer message": turns(("developer", text), hello),
        "the assistant first": turns(("assistant", text), hello),
        "the assistant behind the system": turns(("system", ""), ("assistant", text), hello),
        "an empty first turn": turns(("user", ""), ("user", text)),
    }
    found = {f"chat, {name}": ("chat", {"messages": given}) for name, given in conversations.items()}
    for name, given in conversations.items():
        found[f"responses, {name}"] = "responses", {"input": [{"type": "message", **turn} for turn in given]}
    parts = [{"type": "text", "text": ""}, {"type": "text", "text": text}]
    result = {"role": "tool", "tool_call_id": _CALL["id"], "content": text}
    return found | {
        "chat, parts": ("chat", {"messages": turns(("user", parts))}),
        "chat, a name": ("chat", {"messages": [{"role": "user", "name": text, "content": "Hi"}]}),
        "chat, a tool's result first": ("chat", {"messages": [{"role": "assistant", "tool_calls": [_CALL]}, result]}),
        "chat, a tool": ("chat", {"tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}]}),
        "chat, a schema": (
            "chat",
            {
                "messages": turns(("user", text)),
                "response_format": {"type": "json_schema", "json_schema": {"name": "r", "schema": schema}},
            },
        ),
        "responses, instructions and a system item": (
            "responses",
            {"instructions": "Be brief.", "input": turns(("system", text), hello)},
        ),
        "messages, a system text": ("messages", {"system": text}),
        "messages, blocks": ("messages", {"system": parts[1:], "messages": turns(("user", parts[1:]))}),
        "messages, the assistant first": ("messages", {"messages": conversations["the assistant first"]}),
        "messages, a tool": ("messages", {"tools": [{"name": "f", "input_schema": schema}]}),
        "completions, text": ("completions", {"prompt": text}),
        "completions, a list": ("completions", {"prompt": ["Hi", text]}),
        "completions, token ids": (
            "completions",
            {"prompt": [1000 + ord(letter) for letter in text[: len(text) // 5]]},
        ),
    }


def try_layouts(gateway, log_line, tokens, dialects=PATHS):
    """By layout, the log lines of the owner's second request and of a stranger's first, or None if it is refused."""
    found = {}
    for name in layouts_with(""):
        dialect, fields = layouts_with(prose(tokens))[name]
        if dialect in dialects:
            limit = {"max_output_tokens" if dialect == "responses" else "max_tokens": 1}
            replies = [gateway.post(PATHS[dialect], one, json=plain(dialect) | fields | limit) for one in "aab"]
            is_served = all(reply.status_code == 200 for reply in replies)
            found[name] = (log_line(replies[1]), log_line(replies[2])) if is_served else None
    return found
