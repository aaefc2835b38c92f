"""What Bedrock and Vertex AI have in common: they take a Messages request with its version in the body."""

import msgspec

from cachewall.upstreams.http_call import AddressedCall

Members = dict[str, object]

MESSAGES_PATH = "/messages"
COUNT_PATH = "/messages/count_tokens"

_FIRST_VERSION = "2023-06-01"
_MEMBERS_DECODER = msgspec.json.Decoder(dict[str, msgspec.Raw])


def members_of(call: AddressedCall) -> Members:
    """Return the members of a call's body. Their values stay encoded, so that the prompt goes on byte for byte."""
    return dict(_MEMBERS_DECODER.decode(call.body or b""))


def is_true(value: object) -> bool:
    """Return whether an encoded member is `true`."""
    return isinstance(value, msgspec.Raw) and bytes(value) == b"true"


def take_version(headers: dict[str, str], first_version: str) -> str:
    """Remove the header that names the API's version, and return the cloud's name for it."""
    version = headers.pop("anthropic-version", _FIRST_VERSION)
    if version <= _FIRST_VERSION:
        return first_version
    return version
