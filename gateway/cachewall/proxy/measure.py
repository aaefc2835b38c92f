"""How many tokens a rebuilt request has: by its upstream, by a configured tokenizer, or by estimate."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple, TypeVar

from cachewall.config.load import Config
from cachewall.dialects.base import Dialect, UpstreamSaidError
from cachewall.dialects.shapes import Json
from cachewall.dialects.transcript import estimate_tokens, flat_text, framing_tokens, prompts_of, transcript_of
from cachewall.proxy.outbound import TOKENS_PER_MEDIA, Outbound
from cachewall.upstreams.client import UpstreamClient
from cachewall.upstreams.counting import Counter, NoCounterError
from cachewall.upstreams.fleet import Replica
from cachewall_wire.errors import ApiError

Result = TypeVar("Result")

_LARGE_BODY_BYTES = 128 * 1024
_MOST_COUNTED, _COUNTS_AT_ONCE, _SHORT_BYTES = 2048, 8, 256  # of a batch
_REPLICAS_TRIED = 2


class Size(NamedTuple):
    longest: int  # of a batch's prompts
    total: int
    counted: bool = False  # with the model's own tokenizer
    exact: bool = False  # and its own template, so that the upstream should report the same


async def measure(client: UpstreamClient, dialect: Dialect, outbound: Outbound, replicas: list[Replica]) -> Size:
    """Raises if the upstream has a counting route that fails, and no tokenizer is configured."""
    failure: Exception = NoCounterError()
    for replica in sorted(replicas, key=lambda one: (not one.healthy, one.open_requests))[:_REPLICAS_TRIED]:
        try:
            return await _by_upstream(
                Counter(client, outbound.route, replica.endpoint, outbound.call.headers), dialect, outbound
            )
        except (NoCounterError, UpstreamSaidError, ApiError) as error:
            failure = error
            if isinstance(error, NoCounterError) or 400 <= (error.status or 500) < 500:
                break
    if path := outbound.route.tokenizer:
        return await asyncio.to_thread(_by_tokenizer, path, dialect, outbound)
    if not isinstance(failure, NoCounterError):
        raise failure
    return await estimate(dialect, outbound)


async def estimate(dialect: Dialect, outbound: Outbound) -> Size:
    def work() -> Size:
        if not dialect.markable:
            return _of_batch(outbound.request, estimate_tokens)
        transcript = transcript_of(dialect.name, outbound.request)
        return _single(estimate_tokens(flat_text(transcript)) + framing_tokens(transcript) + _media(outbound))

    return await _off_loop_if_large(outbound, work)


def load_tokenizers(config: Config) -> None:
    """So that one which cannot be read is found at the start. This blocks."""
    for path in {model.tokenizer for model in config.settings.models.values() if model.tokenizer}:
        from cachewall.upstreams.local_tokenizer import tokenizer_at

        tokenizer_at(path)


async def _by_upstream(counter: Counter, dialect: Dialect, outbound: Outbound) -> Size:
    request, kind = outbound.request, outbound.route.kind
    if not dialect.markable:
        return await _batch_by_upstream(counter, request)
    if dialect.name in kind.counts:
        with suppress(NoCounterError):
            return _single(await counter.own(dialect.name, request), counted=True, exact=True)
    if dialect.name == "chat":
        prompt = {key: request[key] for key in ("messages", "tools") if request.get(key)}
        return _single(await counter.tokenize(prompt), counted=True, exact=True)
    if not kind.tokenizer:
        raise NoCounterError
    transcript = await _off_loop_if_large(outbound, partial(transcript_of, dialect.name, request))
    tokens = await counter.tokenize(
        {"messages": transcript.messages} | ({"tools": transcript.tools} if transcript.tools else {})
    )
    if earlier := request.get("previous_response_id"):
        with suppress(NoCounterError):
            tokens += await counter.history(earlier)
    return _single(tokens + _media(outbound), counted=True, exact=_is_simple(outbound))


async def _batch_by_upstream(counter: Counter, request: Json) -> Size:
    """The largest are counted. Each of the rest is taken at a token a byte, which is never too few."""
    prompts = sorted(prompts_of(request), key=_most_tokens, reverse=True)
    turns = asyncio.Semaphore(_COUNTS_AT_ONCE)

    async def count(rank: int, prompt: str | list[int]) -> int | None:
        if isinstance(prompt, list):
            return len(prompt)
        if rank and (rank >= _MOST_COUNTED or _most_tokens(prompt) <= _SHORT_BYTES):
            return None
        async with turns:
            return await counter.tokenize({"prompt": prompt})

    first = await count(0, prompts[0])  # alone, in case there is no such route
    counted = [
        first,
        *await asyncio.gather(*(count(rank, prompt) for rank, prompt in enumerate(prompts[:_MOST_COUNTED]) if rank)),
    ]
    sizes = [tokens or _most_tokens(prompt) for prompt, tokens in zip_longest(prompts, counted)]
    return Size(max(sizes), sum(sizes), counted=True, exact=len(prompts) == 1 and not request.get("suffix"))


def _by_tokenizer(path: Path, dialect: Dialect, outbound: Outbound) -> Size:
    from cachewall.upstreams.local_tokenizer import tokenizer_at  # an optional extra

    tokenizer = tokenizer_at(path)
    if not dialect.markable:
        return _of_batch(outbound.request, tokenizer.count_text)._replace(
            counted=True, exact=not outbound.request.get("suffix")
        )
    tokens = tokenizer.count_chat(transcript_of(dialect.name, outbound.request)) + _media(outbound)
    return _single(tokens, counted=True, exact=tokenizer.template is not None and _is_simple(outbound))


def _is_simple(outbound: Outbound) -> bool:
    """Text turns alone, of which a template leaves none out."""
    given = outbound.request.get("messages") or outbound.request.get("input") or ""
    turns = [] if isinstance(given, str) else given
    plain = all(turn.get("role") in ("system", "developer", "user") for turn in turns)
    return plain and not (outbound.media_parts or outbound.refers or outbound.request.get("tools"))


def _of_batch(request: Json, count: Callable[[str], int]) -> Size:
    sizes = [count(prompt) if isinstance(prompt, str) else len(prompt) for prompt in prompts_of(request)]
    return Size(max(sizes), sum(sizes))


def _most_tokens(prompt: str | list[int]) -> int:
    return len(prompt.encode()) if isinstance(prompt, str) else len(prompt)


def _single(tokens: int, *, counted: bool = False, exact: bool = False) -> Size:
    return Size(tokens, tokens, counted, exact)


def _media(outbound: Outbound) -> int:
    return TOKENS_PER_MEDIA * outbound.media_parts


async def _off_loop_if_large(outbound: Outbound, work: Callable[[], Result]) -> Result:
    return await asyncio.to_thread(work) if len(outbound.call.body or b"") > _LARGE_BODY_BYTES else work()
