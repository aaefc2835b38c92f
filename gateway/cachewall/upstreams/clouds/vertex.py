"""Calls as Vertex AI takes them: Claude's below its publisher, and the others' on the OpenAI-compatible endpoint."""

from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from cachewall.upstreams.clouds.claude import COUNT_PATH, MESSAGES_PATH, is_true, members_of, take_version
from cachewall.upstreams.http_call import AddressedCall
from cachewall.upstreams.transport import Response

_CLAUDE_MODELS = "/publishers/anthropic/models"
_OPENAI_ENDPOINT = "/endpoints/openapi"
_FIRST_VERSION = "vertex-2023-10-16"


def reshape(call: AddressedCall, model: str) -> AddressedCall:
    """Turn a call in a dialect's own form into Vertex AI's."""
    members = members_of(call)
    headers = dict(call.headers)
    path, _, _ = call.path.partition("?")
    if path in (MESSAGES_PATH, COUNT_PATH):
        members["anthropic_version"] = take_version(headers, _FIRST_VERSION)
    if path == MESSAGES_PATH:
        del members["model"]
        verb = "streamRawPredict" if is_true(members.get("stream")) else "rawPredict"
        path = f"{_CLAUDE_MODELS}/{quote(model, safe='@')}:{verb}"
    elif path == COUNT_PATH:
        path = f"{_CLAUDE_MODELS}/count-tokens:rawPredict"
    else:
        members["model"] = model if "/" in model else f"google/{model}"
        path = _OPENAI_ENDPOINT + path
    endpoint = replace(call.endpoint, url=call.endpoint.url.removesuffix(_OPENAI_ENDPOINT))
    return AddressedCall(endpoint, call.method, path, headers, msgspec.json.encode(members))


def read(response: Response, call: AddressedCall) -> Response:
    """Return the reply as it is, since Vertex AI answers in the dialect's own form."""
    return response
