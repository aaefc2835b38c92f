"""Decoding an upstream's JSON. Whatever does not fit raises the error for a malformed reply."""

from typing import Any, TypeVar

import msgspec

from cachewall.dialects.json_values import Json
from cachewall.dialects.upstream_errors import RawUpstreamError, malformed_reply
from cachewall_wire.large_json.decode import decode_json

Decoded = TypeVar("Decoded")

_OBJECT_DECODER = msgspec.json.Decoder(dict[str, Any])


def decode(decoder: msgspec.json.Decoder[Decoded], body: bytes) -> Decoded:
    """Decode `body` into the decoder's type."""
    try:
        return decode_json(body, decoder)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise malformed_reply() from None


def decode_object(body: bytes) -> Json:
    """Decode a JSON object, and raise `RawUpstreamError` if it is an error."""
    value = decode(_OBJECT_DECODER, body)
    if value.get("type") == "error" or value.get("object") == "error":
        raise RawUpstreamError(body)
    if value.get("error") and "output" not in value:  # A response that failed has both.
        raise RawUpstreamError(body)
    return value


def convert(value: object, struct_type: type[Decoded]) -> Decoded:
    """Convert decoded JSON into a struct."""
    try:
        return msgspec.convert(value, struct_type)
    except msgspec.ValidationError:
        raise malformed_reply() from None
