"""A call's arguments, which are an object in Messages, JSON in a string elsewhere, and any text for a freeform tool."""

from contextlib import suppress

import msgspec

from cachewall.dialects.json_values import Json
from cachewall_wire.body import MAX_DEPTH
from cachewall_wire.large_json.decode import decode_json
from cachewall_wire.large_json.encode import encode_json
from cachewall_wire.large_json.footprint import footprint_of

# Where a dialect has no freeform tools, one is offered as a function with these parameters.
FREEFORM_PARAMETERS: Json = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as plain text."}},
    "required": ["input"],
}


def as_text(arguments: str | Json) -> str:
    """Return arguments as JSON. A string is never encoded again, since that could reorder or respell it."""
    if isinstance(arguments, str):
        return arguments
    return encode_json(arguments).decode()


def as_object(arguments: str | Json) -> Json:
    """Return arguments as an object. A text that is not one, or nests too deep, is kept under the key `arguments`."""
    if not isinstance(arguments, str):
        return arguments
    if arguments.strip() in ("", "null"):
        return {}
    with suppress(msgspec.DecodeError, RecursionError):
        decoded: object = decode_json(arguments.encode())
        if isinstance(decoded, dict) and not _is_too_deep(decoded, arguments):
            return decoded
    return {"arguments": arguments}


def _is_too_deep(decoded: Json, text: str) -> bool:
    """Return whether arguments nest deeper than a request may, which the walls rely on."""
    return text.count("{") + text.count("[") > MAX_DEPTH and footprint_of(decoded).depth > MAX_DEPTH


def freeform_input(arguments: str) -> str:
    """Return the input of a freeform tool that was called as a function. A model may also have written it bare."""
    text = as_object(arguments).get("input")
    if isinstance(text, str):
        return text
    return arguments
