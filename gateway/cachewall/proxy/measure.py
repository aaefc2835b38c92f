"""How many tokens a rebuilt request has: by its upstream, by a configured tokenizer, or by estimate."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple, TypeVar

from cachewall.config.load import Config
from cachewall.dialects import media
from cachewall.dialects.base import Dialect, UpstreamSaidError
from cachewall.dialects.shapes import Json
from cachewall.dialects.transcript import (
    Transcript,
    estimate_tokens,
    flat_text,
    framing_tokens,
    likely_tokens,
    prompts_of,
    transcript_of,
)
from cachewall.proxy.outbound import TOKENS_PER_MEDIA, Outbound
from cachewall.upstreams.client import UpstreamClient
from cachewall.upstreams.counting import Counter, NoCounterError
from cachewall.upstreams.transport import Endpoint
from cachewall_wire.errors import ApiError

Result = TypeVar("Result")

_LARGE_BODY_BYTES = 128 * 1024
_MOST_COUNTED, _COUNTS_AT_ONCE, _SHORT_BYTES = 2048, 8, 256  # of a batch
_TEMPLATE_TOKENS, _TOOLS_TEMPLATE_TOKENS = 64, 256  # that a template may add to a prompt which has a system text
_ENCRYPTED_BYTES_PER_TOKEN = 3
_ANY_TOOL = (None, "auto", "required", {"type": "auto"}, {"type": "any"})  # as `tool_choice`


class Size(NamedTuple):
    longest: int  # of a batch's prompts; the door goes by this
    total: int
    likely: int  # the best guess at the total
    most: int  # the same with the most that each unread part may be; the hold goes by this
    counted: bool = False  # with the model's own tokenizer
    exact: bool = False  # and its own template, so that the upstream should report the same


async def measure(
    client: UpstreamClient, dialect: Dialect, outbound: Outbound, endpoints: Sequence[Endpoint], *, router: bool = False
) -> Size:
    """Raises if the upstream has a counting route that fails, and no tokenizer is configured.

    With `router`, a refusal says nothing of the prompt: a router's own route may not know its form.
    """
    failure: Exception = NoCounterError()
    counters = [Counter(client, outbound.route, endpoint, outbound.call.headers) for endpoint in endpoints]
    for counter in counters:
        try:
            return await _by_upstream(counter, dialect, outbound)
        except (NoCounterError, UpstreamSaidError, ApiError) as error:
            is_refusal = isinstance(error, NoCounterError) or 400 <= (error.status or 500) < 500
            if not (is_refusal and router):
                failure = error
            if is_refusal and not router:
                break
    history = await _history(counters[0], outbound) if counters else None
    if path := outbound.route.tokenizer:
        return _with_history(await asyncio.to_thread(_by_tokenizer, path, dialect, outbound), outbound, history)
    if not isinstance(failure, NoCounterError):
        raise failure
    return await estimate(dialect, outbound, history)


async def estimate(dialect: Dialect, outbound: Outbound, history_tokens: int | None = None) -> Size:
    size = await _off_loop_if_large(outbound, partial(_estimate, dialect, outbound))
    return _with_history(size, outbound, history_tokens)


def load_tokenizers(config: Config) -> None:
    """So that one which cannot be read is found at the start. This blocks."""
    for path in {model.tokenizer for model in config.settings.models.values() if model.tokenizer}:
        from cachewall.upstreams.local_tokenizer import tokenizer_at

        tokenizer_at(path)


def _estimate(dialect: Dialect, outbound: Outbound) -> Size:
    """An engine that shortens a prompt would cut the marker off, so there the door goes by a token for each byte."""
    bounded = outbound.route.kind.drops_turns
    if not dialect.markable:
        likely = _of_batch(outbound.request, likely_tokens).total
        return _of_batch(outbound.request, _most_tokens if bounded else estimate_tokens)._replace(
            likely=likely, most=likely
        )
    transcript = _transcript(dialect, outbound)
    text, framing = flat_text(transcript), framing_tokens(transcript)
    tokens = _upper_bound(transcript, text) if bounded else estimate_tokens(text) + framing
    likely = likely_tokens(text) + framing
    return _with_unread_parts(Size(tokens, tokens, likely, likely), outbound)


def _upper_bound(transcript: Transcript, text: str) -> int:
    """A template may print the tools twice as long as their compact JSON."""
    tools = _most_tokens(flat_text(Transcript([], transcript.tools, ""))) + _TOOLS_TEMPLATE_TOKENS
    return _most_tokens(text) + 2 * framing_tokens(transcript) + _TEMPLATE_TOKENS + (tools if transcript.tools else 0)


async def _by_upstream(counter: Counter, dialect: Dialect, outbound: Outbound) -> Size:
    request, kind = outbound.request, outbound.route.kind
    if not dialect.markable:
        return await _batch_by_upstream(counter, request)
    # An engine may print no tool, or only one, if the request makes that choice.
    prints_all_tools = not request.get("tools") or request.get("tool_choice") in _ANY_TOOL
    exact = prints_all_tools and not outbound.media
    if dialect.name in kind.counts:
        with suppress(NoCounterError):
            size = _counted(await counter.own(dialect.name, request), exact=exact)
            return size if kind.counts_media else await _add_unread_parts(size, outbound)
    if dialect.name == "chat":
        prompt = {key: request[key] for key in ("messages", "tools") if request.get(key)}
        size = _counted(await counter.tokenize(prompt), exact=exact)
        sees_media = kind.counts_media and kind.tokenizer != "llamacpp"  # whose /apply-template discards files
        return size if sees_media else await _add_unread_parts(size, outbound)
    if not kind.tokenizer:
        raise NoCounterError
    transcript = await _off_loop_if_large(outbound, partial(_transcript, dialect, outbound))
    prompt = {"messages": transcript.messages} | ({"tools": transcript.tools} if transcript.tools else {})
    size = await _add_unread_parts(_counted(await counter.tokenize(prompt), exact=_is_simple(outbound)), outbound)
    return _with_history(size, outbound, await _history(counter, outbound))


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
    exact = len(prompts) == 1 and not request.get("suffix")
    return _counted(sum(sizes), exact=exact)._replace(longest=max(sizes))


def _by_tokenizer(path: Path, dialect: Dialect, outbound: Outbound) -> Size:
    from cachewall.upstreams.local_tokenizer import tokenizer_at  # an optional extra

    tokenizer = tokenizer_at(path)
    if not dialect.markable:
        return _of_batch(outbound.request, tokenizer.count_text)._replace(
            counted=True, exact=not outbound.request.get("suffix")
        )
    tokens = tokenizer.count_chat(_transcript(dialect, outbound))
    return _with_unread_parts(_counted(tokens, exact=tokenizer.template is not None and _is_simple(outbound)), outbound)


def _transcript(dialect: Dialect, outbound: Outbound) -> Transcript:
    transcript = transcript_of(dialect.name, outbound.request)
    if outbound.reasoning_texts:  # It joins a turn, since a template may refuse two in a row of one role.
        last = transcript.messages[-1]
        transcript.messages[-1] = last | {"content": "\n".join([last["content"], *outbound.reasoning_texts])}
    return transcript


async def _add_unread_parts(size: Size, outbound: Outbound) -> Size:
    return await _off_loop_if_large(outbound, partial(_with_unread_parts, size, outbound))


def _with_unread_parts(size: Size, outbound: Outbound) -> Size:
    """Add what a count of the text leaves out. An engine's door takes the upper bound of each part."""
    parts = [media.size_of(part) for part in outbound.media]
    encrypted = outbound.unreadable_bytes // _ENCRYPTED_BYTES_PER_TOKEN
    at_door = sum(part.most if outbound.route.kind.self_hosted else part.hosted for part in parts)
    most = sum(part.most for part in parts) + encrypted + media.UNKNOWN_TOKENS * bool(outbound.stored_objects)
    return size._replace(
        longest=size.longest + at_door,
        total=size.total + at_door,
        likely=size.likely + TOKENS_PER_MEDIA * len(parts),
        most=size.most + most,
    )


async def _history(counter: Counter, outbound: Outbound) -> int | None:
    """The tokens of the stored response that a request continues, or None if they cannot be had."""
    if (earlier := outbound.request.get("previous_response_id")) and not outbound.distrusts_counts:
        with suppress(NoCounterError, UpstreamSaidError, ApiError):
            return await counter.history(earlier)
    return None


def _with_history(size: Size, outbound: Outbound, tokens: int | None) -> Size:
    if not outbound.request.get("previous_response_id"):
        return size
    if tokens is None:
        return size._replace(most=size.most + media.UNKNOWN_TOKENS)
    return Size(size.longest + tokens, size.total + tokens, size.likely + tokens, size.most + tokens, size.counted)


def _is_simple(outbound: Outbound) -> bool:
    """Text turns alone, of which a template leaves none out."""
    given = outbound.request.get("messages") or outbound.request.get("input") or ""
    turns = [] if isinstance(given, str) else given
    plain = all(turn.get("role") in ("system", "developer", "user") for turn in turns)
    return plain and not (outbound.media or outbound.refers or outbound.request.get("tools"))


def _of_batch(request: Json, count: Callable[[str], int]) -> Size:
    sizes = [count(prompt) if isinstance(prompt, str) else len(prompt) for prompt in prompts_of(request)]
    return Size(max(sizes), sum(sizes), sum(sizes), sum(sizes))


def _most_tokens(prompt: str | list[int]) -> int:
    return len(prompt.encode()) if isinstance(prompt, str) else len(prompt)


def _counted(tokens: int, *, exact: bool) -> Size:
    return Size(tokens, tokens, tokens, tokens, counted=True, exact=exact)


async def _off_loop_if_large(outbound: Outbound, work: Callable[[], Result]) -> Result:
    is_large = len(outbound.call.body or b"") + sum(map(len, outbound.reasoning_texts)) > _LARGE_BODY_BYTES
    return await asyncio.to_thread(work) if is_large else work()
