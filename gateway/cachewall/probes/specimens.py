"""The requests that a proof sends: one of each shape and layout, with fresh text wherever a tenant could put its own.

If a template prints any of that text ahead of the marker, a stranger who sends the same request hits it.
"""

import base64
import random
import secrets
import string
import struct
import zlib
from typing import NamedTuple

from cachewall.dialects import forms
from cachewall.dialects.base import Dialect
from cachewall.dialects.shapes import Json
from cachewall.probes.prompts import BREAKPOINT, prose
from cachewall.probes.sender import Sender

_SHORT_TOKENS = 20
_CALL_ID = "a1b2c3d4e"  # Mistral's templates demand nine characters.

# The roles of each layout. A template may refuse the first form, and then the second stands for the layout.
_ROLES = {
    forms.USER_FIRST: ["user assistant user"],
    forms.SYSTEM_FIRST: ["system user assistant user"],
    forms.MIXED_SYSTEM: ["system user system assistant user", "system system user assistant user"],
    forms.BEHIND_SYSTEM: ["system assistant user", "system user assistant user"],
}


class Specimen(NamedTuple):
    shape: str
    layout: str
    roles: str = "user"
    free_name: bool = False  # The tool's name is long text. Only an upstream that checks no name takes that.


class Sizes(NamedTuple):
    tokens: int  # of a long text, which is enough to be cached
    everywhere: bool  # Every text is long. If not, only the likeliest to be shared is, which costs less.


def specimens_of(sender: Sender, mechanism: str, shape: str, layout: str) -> list[Specimen]:
    """The forms in which to try a layout, most searching first."""
    route = sender.route
    checks_no_name = route.kind.self_hosted or route.upstream.kind == "generic"
    free_names = [True, False] if checks_no_name and (mechanism, shape) == ("marker", "tools") else [False]
    return [Specimen(shape, layout, roles, free) for free in free_names for roles in _ROLES.get(layout, ["user"])]


def request_for(sender: Sender, specimen: Specimen, sizes: Sizes) -> Json:
    if not sender.dialect.markable:
        return _raw_prompt(sender, specimen.layout, sizes.tokens)
    roles = specimen.roles.split()
    # A hosted provider prints a tool or a schema first. An engine's template may leave either out.
    has_long_turn = specimen.shape in ("plain", "media") or sizes.everywhere or sender.route.kind.self_hosted
    long_at = _first_unmarked(roles, specimen.layout, sender.route.rendering) if has_long_turn else None
    turns = [
        (role, prose(sizes.tokens if sizes.everywhere or at == long_at else _SHORT_TOKENS))
        for at, role in enumerate(roles)
    ]
    request = sender.request(turns)
    if specimen.shape == "tools":
        _add_tools(request, sender.dialect, specimen, sizes)
    elif specimen.shape == "schema":
        _add_schema(request, sender.dialect, sizes)
    elif specimen.shape == "media":
        _add_image(request, sender.dialect, side=448 if sender.route.kind.self_hosted else 768)
    return request


def _first_unmarked(roles: list[str], layout: str, rendering: forms.Rendering) -> int:
    if roles[0] == "system" and (rendering.keeps_order or layout == forms.BEHIND_SYSTEM):
        return next(at for at, role in enumerate(roles) if role != "system")
    return len(roles) - 1


def _raw_prompt(sender: Sender, layout: str, tokens: int) -> Json:
    request = sender.request([("user", prose(tokens))])
    if layout == forms.TOKEN_IDS:
        request["prompt"] = [random.randrange(1000, 10000) for _ in range(tokens)]  # Every vocabulary has these.
    elif layout == forms.BATCH:
        request["prompt"] = [request["prompt"], prose(tokens)]
    return request


def _turns_of(request: Json) -> list[Json]:
    turns: list[Json] = request.get("messages") or request["input"]
    return turns


def _object_schema(text: str) -> Json:
    properties = {"note": {"type": "string", "description": text}}
    return {"type": "object", "properties": properties, "required": ["note"], "additionalProperties": False}


def _dense_name(first: str) -> str:
    """The longest name that providers take, spelt to make as many tokens as it can."""
    pairs = (secrets.choice(string.digits) + secrets.choice(string.ascii_lowercase) for _ in range(31))
    return first + "".join(pairs) + "0"


def _add_tools(request: Json, dialect: Dialect, specimen: Specimen, sizes: Sizes) -> None:
    """Two tools, of which the second sorts first and carries no marker; and a call with its result."""
    long_at = 0 if specimen.layout in (forms.USER_FIRST, forms.SYSTEM_FIRST) else 1
    texts = [prose(sizes.tokens if sizes.everywhere or at == long_at else _SHORT_TOKENS) for at in range(2)]
    names = [f"z{prose(sizes.tokens)}" if specimen.free_name else _dense_name("z"), _dense_name("a")]
    pairs = list(zip(names, map(_object_schema, texts), strict=True))
    result = prose(sizes.tokens if sizes.everywhere else _SHORT_TOKENS)
    call = {"name": names[1], "arguments": '{"note":"none"}'}
    exchange: list[Json]
    if dialect.name == "chat":
        functions = [{"name": name, "description": "Notes.", "parameters": schema} for name, schema in pairs]
        request["tools"] = [{"type": "function", "function": function} for function in functions]
        exchange = [
            {
                "role": "assistant",
                "content": "",
                "tool_calls": [{"id": _CALL_ID, "type": "function", "function": call}],
            },
            {"role": "tool", "tool_call_id": _CALL_ID, "content": result},
        ]
    elif dialect.name == "responses":
        request["tools"] = [
            {"type": "function", "name": name, "description": "Notes.", "parameters": schema} for name, schema in pairs
        ]
        exchange = [
            {"type": "function_call", "call_id": _CALL_ID, **call},
            {"type": "function_call_output", "call_id": _CALL_ID, "output": result},
        ]
    else:
        request["tools"] = [{"name": name, "input_schema": schema, **BREAKPOINT} for name, schema in pairs]
        use = {"type": "tool_use", "id": _CALL_ID, "name": names[1], "input": {"note": "none"}}
        exchange = [
            {"role": "assistant", "content": [use]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": _CALL_ID, "content": result}]},
        ]
    turns = _turns_of(request)
    if specimen.roles.endswith("user assistant user"):
        turns[-2:-2] = exchange


def _add_schema(request: Json, dialect: Dialect, sizes: Sizes) -> None:
    schema = _object_schema(prose(sizes.tokens))
    if sizes.everywhere:  # With sorted keys, definitions come ahead of the description.
        schema["$defs"] = {"other": {"type": "string", "description": prose(sizes.tokens)}}
        schema["properties"]["other"] = {"$ref": "#/$defs/other"}
        schema["required"].append("other")
    named = {"name": "note", "schema": schema}
    if dialect.name == "chat":
        request["response_format"] = {"type": "json_schema", "json_schema": named}
    elif dialect.name == "responses":
        request["text"] = {"format": {"type": "json_schema", **named}}
    else:
        request["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        last = request["messages"][-1]  # The schema can have no breakpoint of its own.
        if isinstance(last["content"], str):
            last["content"] = [{"type": "text", "text": last["content"], **BREAKPOINT}]


def _add_image(request: Json, dialect: Dialect, side: int) -> None:
    """One ahead of the text of the user's first turn."""
    turn = next(turn for turn in _turns_of(request) if turn["role"] == "user")
    data = base64.b64encode(_noise_png(side)).decode()
    image, text_type = {
        "chat": ({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}, "text"),
        "responses": ({"type": "input_image", "image_url": f"data:image/png;base64,{data}"}, "input_text"),
        "messages": ({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}, "text"),
    }[dialect.name]
    content = turn["content"]
    turn["content"] = [image, *(content if isinstance(content, list) else [{"type": text_type, "text": content}])]


def _noise_png(side: int) -> bytes:
    """A square of random grey tiles, which nobody has sent before."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    tile = 32
    bands = (
        b"\0" + b"".join(bytes([grey]) * tile for grey in secrets.token_bytes(side // tile))
        for _ in range(side // tile)
    )
    pixels = b"".join(row * tile for row in bands)
    header = struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(pixels)) + chunk(b"IEND", b"")
