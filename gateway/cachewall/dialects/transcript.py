"""Any rebuilt request as plain chat messages, for counting its tokens. Nothing is ever generated from this."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from cachewall.dialects.shapes import Json, text_of

_TOKENS_PER_MESSAGE = 4
_TOKENS_PER_PROMPT = 8
_FREE, _LETTERS = b" ", bytes(byte for byte in range(128) if chr(byte).isalpha())
_ASCII = bytes(range(128))
_WORDS = bytes(ord("a") if byte in _LETTERS else ord(" ") for byte in range(256))
_CONSONANTS = bytes(ord("c") if byte in _LETTERS and byte not in b"aeiouyAEIOUY" else ord(" ") for byte in range(256))
_CASES = bytes(ord(" ") if byte not in _LETTERS else ord("a" if chr(byte).islower() else "A") for byte in range(256))
_RARE_LETTERS, _DIGITS = b"jqxzJQXZ", b"0123456789"
_UNREAD = (
    "type",
    "id",
    "signature",
    "encrypted_content",
    "image_url",
    "file_data",
    "audio_url",
    "result",
    "cache_control",
)


class Transcript(NamedTuple):
    messages: list[Json]  # whose content is text
    tools: list[Json]
    extra: str  # what a provider may add to the prompt in a way of its own, such as an output schema


def transcript_of(dialect: str, request: Json) -> Transcript:
    if dialect == "chat":
        messages = [_chat_message(message) for message in request["messages"]]
        schema = (request.get("response_format") or {}).get("json_schema")
        return Transcript(messages, request.get("tools") or [], _json(schema) + _json(request.get("functions")))
    given = request.get("messages") or request.get("input") or []
    system = text_of(request.get("system") or request.get("instructions"))
    messages = [{"role": "system", "content": system}] if system else []
    for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
        role = item.get("role") or ("user" if str(item.get("type")).endswith("output") else "assistant")
        messages.append({"role": role, "content": "".join(_leaves(item.get("content") if "role" in item else item))})
    tools = [{"type": "function", "function": _function(tool)} for tool in request.get("tools") or ()]
    schema = (request.get("text") or request.get("output_config") or {}).get("format")
    return Transcript(messages, tools, _json(schema and schema.get("schema")))


def prompts_of(request: Json) -> list[str | list[int]]:
    """Of a raw completion or an embedding, which may be a batch."""
    given = request["prompt"] if "prompt" in request else request["input"]
    batch = [given] if isinstance(given, str) or type(given[0]) is int else given
    return [prompt + (request.get("suffix") or "") if isinstance(prompt, str) else prompt for prompt in batch]


def flat_text(transcript: Transcript) -> str:
    turns = (message["content"] + _json(message.get("tool_calls")) for message in transcript.messages)
    return "\n".join([_json(transcript.tools), transcript.extra, *turns])


def framing_tokens(transcript: Transcript) -> int:
    return _TOKENS_PER_PROMPT + _TOKENS_PER_MESSAGE * len(transcript.messages)


def estimate_tokens(text: str) -> int:
    """It errs high on prose and code: a third of a token a letter, 1.25 a digit or sign, a half a wider byte."""
    data = text.encode()
    rest = data.translate(None, _LETTERS)
    letters, spaces, wide = len(data) - len(rest), rest.count(_FREE), len(rest.translate(None, _ASCII))
    return math.ceil(letters / 3 + spaces / 16 + 1.25 * (len(rest) - spaces - wide) + wide / 2)


def likely_tokens(text: str) -> int:
    """A close guess for the hold, whose deadline must be neither short nor long.

    A common word is one token. Long words, runs of consonants, rare letters and changes of case mark the text that
    tokenizers split finely.
    """
    data = text.encode()
    words = (b" " + data).translate(_WORDS)
    rest = data.translate(None, _LETTERS)
    of_words = (
        words.count(b" a")
        + words.count(b"a" * 11)
        + data.translate(_CONSONANTS).count(b"cccc")
        + 1.5 * data.translate(_CASES).count(b"aA")
        + len(data)
        - len(data.translate(None, _RARE_LETTERS))
    )
    letters, wide = len(data) - len(rest), len(rest.translate(None, _ASCII))
    digits, spaces = len(rest) - len(rest.translate(None, _DIGITS)), rest.count(_FREE)
    signs = len(rest) - wide - digits - spaces
    return math.ceil(max(of_words, letters / 6) + 0.6 * digits + 0.8 * signs + data.count(b"    ") / 2 + wide / 2)


def _chat_message(message: Json) -> Json:
    thinking = message.get("reasoning_content") or message.get("reasoning") or ""
    return message | {"content": thinking + text_of(message.get("content"))}


def _function(tool: Json) -> Json:
    kept = {key: tool[key] for key in ("description", "parameters") if tool.get(key) is not None}
    if "input_schema" in tool or "tools" in tool:
        kept["parameters"] = tool.get("input_schema") or {"tools": tool.get("tools")}
    return {"name": tool.get("name") or tool.get("type"), **kept}


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for element in value:
            yield from _leaves(element)
    elif isinstance(value, dict) and value.get("type") not in ("base64", "redacted_thinking"):
        for key, element in value.items():
            if key not in _UNREAD:
                yield from [_json(element)] if key == "input" else _leaves(element)


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode() if value else ""
