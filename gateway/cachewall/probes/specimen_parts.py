"""Writing tools, tool calls, output schemas and images into a probe's request, in each dialect."""

import base64
import secrets
import struct
import zlib
from typing import NamedTuple

from cachewall.dialects.base import Dialect
from cachewall.dialects.json_values import Json
from cachewall.probes.prompts import BREAKPOINT

_CALL_ID = "a1b2c3d4e"  # Mistral's templates demand nine characters.
_TILE_PIXELS = 32


class Tool(NamedTuple):
    """A function that a probe offers to the model."""

    name: str
    schema: Json


def turns_of(request: Json) -> list[Json]:
    """Return the request's own list of turns, which the caller may change."""
    turns: list[Json] = request.get("messages") or request["input"]
    return turns


def add_tools(request: Json, dialect: Dialect, tools: list[Tool]) -> None:
    """Define these tools in a request."""
    functions = [{"name": tool.name, "description": "Notes.", "parameters": tool.schema} for tool in tools]
    if dialect.name == "chat":
        request["tools"] = [{"type": "function", "function": function} for function in functions]
    elif dialect.name == "responses":
        request["tools"] = [{"type": "function", **function} for function in functions]
    else:
        request["tools"] = [{"name": tool.name, "input_schema": tool.schema} for tool in tools]
        request["tools"][0] |= BREAKPOINT
        request["tools"][-1] |= BREAKPOINT


def call_and_result(dialect: Dialect, tool_name: str, result: str) -> list[Json]:
    """Return the two turns in which the assistant calls a tool and gets this result."""
    function = {"name": tool_name, "arguments": '{"note":"none"}'}
    if dialect.name == "chat":
        call = {"id": _CALL_ID, "type": "function", "function": function}
        return [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": _CALL_ID, "content": result},
        ]
    if dialect.name == "responses":
        return [
            {"type": "function_call", "call_id": _CALL_ID, **function},
            {"type": "function_call_output", "call_id": _CALL_ID, "output": result},
        ]
    tool_use = {"type": "tool_use", "id": _CALL_ID, "name": tool_name, "input": {"note": "none"}}
    tool_result = {"type": "tool_result", "tool_use_id": _CALL_ID, "content": result}
    return [{"role": "assistant", "content": [tool_use]}, {"role": "user", "content": [tool_result]}]


def add_output_schema(request: Json, dialect: Dialect, schema: Json) -> None:
    """Ask for a reply that follows a JSON schema."""
    if dialect.name == "chat":
        request["response_format"] = {"type": "json_schema", "json_schema": {"name": "note", "schema": schema}}
    elif dialect.name == "responses":
        request["text"] = {"format": {"type": "json_schema", "name": "note", "schema": schema}}
    else:
        request["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        last_turn = request["messages"][-1]  # The schema can have no breakpoint of its own.
        if isinstance(last_turn["content"], str):
            last_turn["content"] = [{"type": "text", "text": last_turn["content"], **BREAKPOINT}]


def add_image(request: Json, dialect: Dialect, side_pixels: int) -> None:
    """Put a fresh image ahead of the text of the user's first turn."""
    data = base64.b64encode(noise_png(side_pixels)).decode()
    data_url = f"data:image/png;base64,{data}"
    text_type = "text"
    image: Json
    if dialect.name == "chat":
        image = {"type": "image_url", "image_url": {"url": data_url}}
    elif dialect.name == "responses":
        image = {"type": "input_image", "image_url": data_url}
        text_type = "input_text"
    else:
        image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}

    turn = next(turn for turn in turns_of(request) if turn["role"] == "user")
    parts = turn["content"]
    if not isinstance(parts, list):
        parts = [{"type": text_type, "text": parts}]
    turn["content"] = [image, *parts]


def noise_png(side_pixels: int) -> bytes:
    """Return a square PNG of random grey tiles, which nobody has sent before."""
    tiles_per_side = side_pixels // _TILE_PIXELS
    pixels = bytearray()
    for _ in range(tiles_per_side):
        greys = secrets.token_bytes(tiles_per_side)
        scanline = b"\0" + b"".join(bytes([grey]) * _TILE_PIXELS for grey in greys)  # The zero means unfiltered.
        pixels += scanline * _TILE_PIXELS
    header = struct.pack(">IIBBBBB", side_pixels, side_pixels, 8, 0, 0, 0, 0)  # eight bits of grey for each pixel
    chunks = [_png_chunk(b"IHDR", header), _png_chunk(b"IDAT", zlib.compress(pixels)), _png_chunk(b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def _png_chunk(chunk_type: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))
