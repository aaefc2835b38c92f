"""Asking an upstream how many tokens a prompt has."""

from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple
from urllib.parse import quote

import msgspec

from cachewall.config.settings import Timeouts
from cachewall.dialects.base import Tokens, UpstreamSaidError, decode
from cachewall.dialects.messages.request import MessagesCount
from cachewall.dialects.responses.request import ResponsesCount
from cachewall.dialects.shapes import Json
from cachewall.dialects.walk import garbled
from cachewall.upstreams.client import Call, UpstreamClient
from cachewall.upstreams.routes import Route
from cachewall.upstreams.transport import Endpoint

_TIMEOUTS = Timeouts(first_byte_seconds=60, total_seconds=60)
_OWN_ROUTES = {"messages": MessagesCount, "responses": ResponsesCount}


class NoCounterError(Exception):
    """The upstream has no such route."""


class _Usage(msgspec.Struct):
    input_tokens: Tokens = 0
    output_tokens: Tokens = 0


class _Answer(msgspec.Struct):
    count: Tokens | None = None
    input_tokens: Tokens | None = None
    tokens: msgspec.Raw = msgspec.Raw()  # a million ids are counted without being built
    prompt: str | None = None
    usage: _Usage | None = None

    def total(self) -> int:
        if (count := self.input_tokens if self.count is None else self.count) is not None:
            return count
        if not self.tokens:
            raise garbled()
        return bytes(self.tokens).count(b",") + 1


_ANSWER = msgspec.json.Decoder(_Answer)


class Counter(NamedTuple):
    client: UpstreamClient
    route: Route
    endpoint: Endpoint
    headers: Mapping[str, str]

    async def own(self, dialect: str, request: Json) -> int:
        """By the dialect's own counting route."""
        side = _OWN_ROUTES[dialect]
        return (await self._ask(side.path, {key: request[key] for key in request if key in side.shapes})).total()

    async def tokenize(self, prompt: Json) -> int:
        """`prompt` has `messages` and perhaps `tools`, or `prompt`."""
        if (tokenizer := TOKENIZERS.get(self.route.kind.tokenizer or "")) is None:
            raise NoCounterError
        return await tokenizer(self, {"model": self.route.upstream_model, **prompt})

    async def history(self, response_id: str) -> int:
        """All that a stored response brings to the next prompt."""
        usage = (await self._ask(f"/responses/{quote(response_id, safe='')}", None)).usage or _Usage()
        return usage.input_tokens + usage.output_tokens

    async def _ask(self, path: str, body: Json | None, *, at_root: bool = False) -> _Answer:
        call = Call(
            path, (body and msgspec.json.encode(body)) or None, "POST" if body else "GET", self.headers, at_root=at_root
        )
        async with self.client.send(self.route, self.endpoint, call, _TIMEOUTS) as response:
            page = await response.body()
        if response.status in (404, 405, 501):
            raise NoCounterError
        if response.status != 200:
            raise UpstreamSaidError(page, response.status)
        return decode(_ANSWER, page)


async def _at_root(counter: Counter, body: Json) -> int:
    return (await counter._ask("/tokenize", body, at_root=True)).total()


async def _below_v1(counter: Counter, body: Json) -> int:
    return (await counter._ask("/tokenize", body)).total()


async def _llamacpp(counter: Counter, body: Json) -> int:
    """Its one-step route is missing from some builds."""
    text = (await counter._ask("/apply-template", body, at_root=True)).prompt if "messages" in body else body["prompt"]
    if text is None:
        raise garbled()
    return await _at_root(counter, {"model": body["model"], "content": text, "add_special": True})


TOKENIZERS: dict[str, Callable[[Counter, Json], Awaitable[int]]] = {
    "root": _at_root,
    "v1": _below_v1,
    "llamacpp": _llamacpp,
}
