"""The requests that a proof sends: one of each shape and layout, with fresh text wherever a tenant could put its own.

If a template prints any of that text ahead of the marker, a stranger who sends the same request hits it.
"""

import base64
import math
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
_TOKENS_PER_NAME = 60  # at least, in a dense one
_CALL_ID = "a1b2c3d4e"  # Mistral's templates demand nine characters.

# The roles of each layout. A template may refuse the first form, and then the second stands for the layout.
_ROLES = {
    forms.USER_FIRST: ["user assistant user"],
    forms.SYSTEM_FIRST: ["system user assistant user"],
    forms.MIXED_SYSTEM: ["system user system assistant user", "system system user assistant user"],
    forms.BEHIND_SYSTEM: ["system assistant user", "system user assistant user"],
}
# Only a leading developer message leaves a Responses request with no system text, should a template drop that role.
_DEVELOPER_ROLES = ["developer user developer assistant user", "developer user assistant user"]
# A template may print tools or a schema ahead of the user's last turn, which is the very front if there is only one.
_ONE_TURN_ROLES = {forms.USER_FIRST: "user", forms.SYSTEM_FIRST: "system user", forms.MIXED_SYSTEM: "developer user"}


class Specimen(NamedTuple):
    shape: str
    layout: str
    roles: str = "user"
    free_name: bool = False  # The tool's name is long text. Only an upstream that checks no name takes that.
    ends_with_result: bool = False  # A call and its result follow the last turn.


class Sizes(NamedTuple):
    tokens: int  # of a long text, which is enough to be cached
    everywhere: bool  # Every text is long. If not, only the likeliest to be shared is, which costs less.


def specimens_of(sender: Sender, mechanism: str, shape: str, layout: str) -> list[Specimen]:
    """The forms in which to try a layout, most searching first."""
    route = sender.route
    checks_no_name = route.kind.self_hosted or route.upstream.kind == "generic"
    free_names = [True, False] if checks_no_name and (mechanism, shape) == ("marker", "tools") else [False]
    specimens = [Specimen(shape, layout, roles) for roles in _ROLES.get(layout, ["user"])]
    if mechanism == "marker" and not route.rendering.keeps_order:
        specimens = _for_any_template(sender, shape, layout, specimens)
    return [specimen._replace(free_name=free) for free in free_names for specimen in specimens]


def _for_any_template(sender: Sender, shape: str, layout: str, usual: list[Specimen]) -> list[Specimen]:
    """The forms that test the marker where nothing is known of the order of a prompt."""
    drops_turns = sender.route.rendering.drops_turns
    if layout == forms.BEHIND_SYSTEM:
        return usual[:1] if drops_turns else usual  # The upstream itself may leave the assistant's turn first.
    if layout == forms.MIXED_SYSTEM and (sender.dialect.name != "responses" or drops_turns or shape == "media"):
        return usual
    if shape in ("tools", "schema"):
        one_turn = Specimen(shape, layout, _ONE_TURN_ROLES[layout])
        found = [one_turn._replace(ends_with_result=True), one_turn] if shape == "tools" else [one_turn]
        return found + usual if layout == forms.MIXED_SYSTEM else found
    if layout == forms.MIXED_SYSTEM:
        return [Specimen(shape, layout, roles) for roles in _DEVELOPER_ROLES] + usual
    return usual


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
        _add_tools(request, sender, specimen, sizes)
    elif specimen.shape == "schema":
        _add_schema(request, sender.dialect, sizes, definitions=sizes.everywhere or _must_search(sender, specimen))
    elif specimen.shape == "media":
        _add_image(request, sender.dialect, side=448 if sender.route.kind.self_hosted else 768)
    return request


def _must_search(sender: Sender, specimen: Specimen) -> bool:
    """Whether to pay for every way of reordering tools or a schema: once, where the least system text covers them."""
    is_barest = specimen.layout == sender.dialect.layouts[0] or specimen.roles.startswith("developer")
    return is_barest and not sender.route.rendering.keeps_order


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


def _dense_names(first: str, tokens: int) -> list[str]:
    """Enough of them to make up so many tokens."""
    return [_dense_name(first) for _ in range(math.ceil(tokens / _TOKENS_PER_NAME))]


def _tools_for(sender: Sender, specimen: Specimen, sizes: Sizes) -> list[tuple[str, Json]]:
    """The names and schemas of two or more tools. Only the first carries the marker, and it sorts last."""
    is_searching = _must_search(sender, specimen)
    long_at = 0 if is_searching or specimen.layout in (forms.USER_FIRST, forms.SYSTEM_FIRST) else 1
    is_all_long = sizes.everywhere or (is_searching and specimen.free_name)
    first, second = (
        _object_schema(prose(sizes.tokens if is_all_long or at == long_at else _SHORT_TOKENS)) for at in range(2)
    )
    first_name = f"z{prose(sizes.tokens)}" if specimen.free_name else _dense_name("z")
    tools = [(first_name, first), (_dense_name("a"), second)]
    # A template may print a signature, or a list of the tools, ahead of the first description.
    if is_searching:
        first["properties"] |= {name: {"type": "string"} for name in _dense_names("p", sizes.tokens)}
    if is_searching and not specimen.free_name:
        tools += [(name, {"type": "object", "properties": {}}) for name in _dense_names("a", sizes.tokens)]
    return tools


def _add_tools(request: Json, sender: Sender, specimen: Specimen, sizes: Sizes) -> None:
    """Tools, and a call with its result."""
    dialect, pairs = sender.dialect, _tools_for(sender, specimen, sizes)
    called, _ = pairs[1]
    result = prose(sizes.tokens if sizes.everywhere else _SHORT_TOKENS)
    call = {"name": called, "arguments": '{"note":"none"}'}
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
        request["tools"] = [{"name": name, "input_schema": schema} for name, schema in pairs]
        for at in (0, -1):
            request["tools"][at] |= BREAKPOINT
        use = {"type": "tool_use", "id": _CALL_ID, "name": called, "input": {"note": "none"}}
        exchange = [
            {"role": "assistant", "content": [use]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": _CALL_ID, "content": result}]},
        ]
    turns = _turns_of(request)
    may_open = specimen.layout == forms.BEHIND_SYSTEM and sender.route.rendering.drops_turns
    if specimen.ends_with_result:
        turns += exchange
    elif may_open or specimen.roles.endswith("user assistant user"):
        turns[-2:-2] = exchange


def _add_schema(request: Json, dialect: Dialect, sizes: Sizes, *, definitions: bool) -> None:
    schema = _object_schema(prose(sizes.tokens))
    if definitions:  # With sorted keys, definitions come ahead of the description.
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
