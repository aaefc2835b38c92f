"""Asking an upstream how many tokens a prompt has."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from cachewall.config.settings import Timeouts
from cachewall.dialects.decoding import decode
from cachewall.dialects.json_values import Json
from cachewall.dialects.messages.request import MessagesCount
from cachewall.dialects.responses.request import ResponsesCount
from cachewall.dialects.upstream_errors import MAX_ERROR_BYTES, RawUpstreamError, malformed_reply
from cachewall.dialects.usage import Tokens
from cachewall.sharing.resources import Resources, Use
from cachewall.upstreams.client import UpstreamClient
from cachewall.upstreams.http_call import HttpCall
from cachewall.upstreams.routes import Route
from cachewall.upstreams.transport import Endpoint
from cachewall.walls.partition import Partition
from cachewall_wire.large_json.decode import WHOLE_BYTES
from cachewall_wire.large_json.encode import encode_json

_T = TypeVar("_T")

_TIMEOUTS = Timeouts(first_byte_seconds=60, total_seconds=60)
_COUNTING_ROUTES = {"messages": MessagesCount, "responses": ResponsesCount}


class NoCounterError(Exception):
    """The upstream has no such route for counting."""


class _Usage(msgspec.Struct):
    input_tokens: Tokens = 0
    output_tokens: Tokens = 0


class _Reply(msgspec.Struct):
    """The fields that any of the counting routes may answer with."""

    count: Tokens | None = None
    input_tokens: Tokens | None = None
    tokens: list[Any] | None = None
    prompt: str | None = None
    usage: _Usage | None = None

    def total_tokens(self) -> int:
        if self.count is not None:
            return self.count
        if self.input_tokens is not None:
            return self.input_tokens
        if self.tokens is None:
            raise malformed_reply()
        return max(1, len(self.tokens))

    def used_tokens(self) -> int:
        if self.usage is None:
            return 0
        return self.usage.input_tokens + self.usage.output_tokens

    def rendered_prompt(self) -> str:
        if self.prompt is None:
            raise malformed_reply()
        return self.prompt


_REPLY_DECODER = msgspec.json.Decoder(_Reply)


class TokenCounter(NamedTuple):
    """Counts tokens at one endpoint. Each method raises `NoCounterError` if the upstream lacks its route."""

    client: UpstreamClient
    partition: Partition
    route: Route
    endpoint: Endpoint
    headers: Mapping[str, str]
    resources: Resources
    is_large: bool  # Encoding the prompt is long work.

    async def count_request(self, dialect: str, request: Json) -> int:
        """Count a request with its dialect's own counting route."""
        counting_route = _COUNTING_ROUTES[dialect]
        body = {key: value for key, value in request.items() if key in counting_route.request_fields}
        return await self._count(counting_route.path, body)

    async def tokenize(self, prompt: Json) -> int:
        """Count with the engine's tokenizer. `prompt` has `messages` and perhaps `tools`, or else `prompt`."""
        body = {"model": self.route.upstream_model, **prompt}
        match self.route.kind.tokenizer:
            case "root":
                return await self._count("/tokenize", body, at_root=True)
            case "v1":
                return await self._count("/tokenize", body)
            case "llamacpp":
                return await self._count_on_llamacpp(body)
        raise NoCounterError

    async def count_stored_response(self, response_id: str) -> int:
        """Count all that a stored response brings to the next prompt."""
        return await self._ask(f"/responses/{quote(response_id, safe='')}", None, _Reply.used_tokens)

    async def _count_on_llamacpp(self, body: Json) -> int:
        """Render the chat and then tokenize it, since the route that does both is missing from some builds."""
        if "messages" in body:
            text = await self._ask("/apply-template", body, _Reply.rendered_prompt, at_root=True)
        else:
            text = body["prompt"]
        tokenize_body = {"model": body["model"], "content": text, "add_special": True}
        return await self._count("/tokenize", tokenize_body, at_root=True)

    async def _count(self, path: str, body: Json, *, at_root: bool = False) -> int:
        return await self._ask(path, body, _Reply.total_tokens, at_root=at_root)

    async def _ask(self, path: str, body: Json | None, use: Callable[[_Reply], _T], *, at_root: bool = False) -> _T:
        """Make one call, and return what `use` takes from its reply. If that raises, the connection is closed."""
        resources = self.resources
        call = HttpCall(path, method="GET", headers=self.headers, at_root=at_root)
        counted_bytes = 0

        async def make_room(reply_bytes: int) -> None:
            nonlocal counted_bytes
            size_bytes = len(call.body or b"") + reply_bytes
            resources.add_memory(Use.COUNTING, size_bytes - counted_bytes)  # Several counts may run at once.
            counted_bytes = size_bytes

        try:
            if body:
                encoded = await resources.run(partial(encode_json, body), is_long=self.is_large)
                call = replace(call, body=encoded, method="POST")
                await make_room(0)
            async with self.client.send(self.partition, self.route, self.endpoint, call, _TIMEOUTS) as response:
                reply_body = await response.body(make_room=make_room)
                if response.status in (404, 405, 501):
                    raise NoCounterError
                if response.status != 200:
                    raise RawUpstreamError(reply_body[:MAX_ERROR_BYTES], response.status)
                is_long = len(reply_body) > WHOLE_BYTES
                return await resources.run(lambda: use(decode(_REPLY_DECODER, reply_body)), is_long=is_long)
        finally:
            resources.add_memory(Use.COUNTING, -counted_bytes)
