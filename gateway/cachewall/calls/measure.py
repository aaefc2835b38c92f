"""Measuring a call's prompt by the best means there is: the upstream, a configured tokenizer, or an estimate."""

import asyncio
import heapq
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from cachewall.calls.outbound import WalledCall
from cachewall.calls.size import (
    PromptSize,
    count_locally,
    estimate,
    is_large,
    is_plain_text,
    reads_only_prompts,
    token_bound,
    transcript_for,
    with_history,
    with_uncounted_parts,
)
from cachewall.dialects.json_values import Json
from cachewall.dialects.upstream_errors import RawUpstreamError
from cachewall.sharing.memory import MemoryFullError
from cachewall.sharing.resources import Resources
from cachewall.upstreams.client import UpstreamClient
from cachewall.upstreams.counting import NoCounterError, TokenCounter
from cachewall.upstreams.transport import Endpoint
from cachewall_wire.errors import ApiError, detached
from cachewall_wire.long_job import checkpoint

_MAX_COUNTED_PROMPTS = 2048  # of a batch
_COUNTS_AT_ONCE = 8
_SHORT_PROMPT_BYTES = 256
_TEMPLATE_SETTINGS = ("chat_template_kwargs", "documents", "add_generation_prompt", "continue_final_message")
_CHOICES_OF_ANY_TOOL = (None, "auto", "required", {"type": "auto"}, {"type": "any"})


class _Batch(NamedTuple):
    largest: list[str | list[int]]  # the prompts that are worth counting and the next one, in falling order
    bounds: list[int]  # on the tokens of each of those
    most_tokens: int  # of all prompts together


async def measure(
    client: UpstreamClient,
    call: WalledCall,
    endpoints: Sequence[Endpoint],
    resources: Resources,
    *,
    router: bool = False,
    ask_history: bool = True,
) -> PromptSize:
    """Measure a prompt, trying `endpoints` in order. Raises if counting there fails and no tokenizer is configured.

    With `router`, a refusal says nothing of the prompt, since a router's own route may not know its form. Without
    `ask_history`, the upstream is not asked for the size of a response that the call continues.
    """
    if not call.dialect.is_counted:
        return await estimate(call, resources)
    failure: Exception = NoCounterError()
    partition = call.connection_partition()
    counters = [
        TokenCounter(client, partition, call.route, endpoint, call.http.headers, resources, is_large(call))
        for endpoint in endpoints
    ]
    for counter in counters:
        try:
            return await _count_upstream(counter, call, ask_history=ask_history)
        except MemoryFullError:
            raise
        except (NoCounterError, RawUpstreamError, ApiError) as error:
            detached(error)
            is_refusal = _is_refusal(error)
            if is_refusal and router:
                continue
            failure = error
            if is_refusal:  # The other endpoints would refuse it too.
                break

    history_tokens = None
    if counters and ask_history:
        history_tokens = await _history_tokens(counters[0], call)
    if call.route.tokenizer:
        size = await count_locally(call.route.tokenizer, call, resources)
        return with_history(size, call, history_tokens)
    if not isinstance(failure, NoCounterError):
        raise failure
    return await estimate(call, resources, history_tokens)


def _is_refusal(error: NoCounterError | RawUpstreamError | ApiError) -> bool:
    if isinstance(error, NoCounterError):
        return True
    return error.status is not None and 400 <= error.status < 500


async def _count_upstream(counter: TokenCounter, call: WalledCall, *, ask_history: bool) -> PromptSize:
    """Count by the dialect's own counting route, or else by the engine's tokenizing one."""
    request = call.request
    kind = call.route.kind
    if not call.dialect.markable:
        return await _count_batch(counter, call)

    # An engine may print no tool, or only one, if the request makes that choice.
    prints_all_tools = not request.get("tools") or request.get("tool_choice") in _CHOICES_OF_ANY_TOOL
    exact = prints_all_tools and not call.media
    if call.dialect.name in kind.counts:
        with suppress(NoCounterError):
            size = PromptSize.of_count(await counter.count_request(call.dialect.name, request), exact=exact)
            if kind.counts_media:
                return size
            return await _add_uncounted_parts(counter, size, call)

    if call.dialect.name == "chat":
        prompt = {key: request[key] for key in ("messages", "tools") if request.get(key)}
        prompt |= _template_settings(call)
        size = PromptSize.of_count(await counter.tokenize(prompt), exact=exact)
        if kind.counts_media and kind.tokenizer != "llamacpp":  # Its /apply-template discards files.
            return size
        return await _add_uncounted_parts(counter, size, call)

    size = await _count_as_chat(counter, call)
    history_tokens = None
    if ask_history:
        history_tokens = await _history_tokens(counter, call)
    return with_history(size, call, history_tokens)


async def _count_as_chat(counter: TokenCounter, call: WalledCall) -> PromptSize:
    """Count a prompt of another dialect by a tokenizing route, which takes only chat messages."""
    if not call.route.kind.tokenizer:
        raise NoCounterError
    transcript = await counter.resources.run(partial(transcript_for, call), is_long=counter.is_large)
    prompt: Json = {"messages": transcript.messages, **_template_settings(call)}
    if transcript.tools:
        prompt["tools"] = transcript.tools
    exact = await counter.resources.run(partial(is_plain_text, call), is_long=counter.is_large)
    size = PromptSize.of_count(await counter.tokenize(prompt), exact=exact)
    return await _add_uncounted_parts(counter, size, call)


def _template_settings(call: WalledCall) -> Json:
    """Return the fields that change what a chat template prints, which a tokenizing route takes too."""
    keys = _TEMPLATE_SETTINGS + call.route.kind.tokenizer_fields
    return {key: call.request[key] for key in keys if call.request.get(key) is not None}


async def _count_batch(counter: TokenCounter, call: WalledCall) -> PromptSize:
    """Count a batch's largest prompts. Each of the rest is taken at a token a byte, which is never too few."""
    sorting = partial(_largest_prompts, call)
    prompts, bounds, most_tokens = await counter.resources.run(sorting, is_long=counter.is_large)
    sizes = list(bounds)
    indexes_left = iter(range(1, min(len(prompts), _MAX_COUNTED_PROMPTS)))  # The tasks all draw from it.

    async def count(index: int) -> None:
        if isinstance(prompts[index], str):
            sizes[index] = await counter.tokenize({"prompt": prompts[index]}) or bounds[index]

    async def count_those_left() -> None:
        for index in indexes_left:
            if bounds[index] > _SHORT_PROMPT_BYTES:
                await count(index)

    await count(0)  # alone and however short, in case there is no such route
    task_count = min(_COUNTS_AT_ONCE, len(prompts) - 1)
    counting = [asyncio.create_task(count_those_left()) for _ in range(task_count)]
    try:
        await asyncio.gather(*counting)
    finally:
        for task in counting:
            task.cancel()
    exact = len(prompts) == 1 and reads_only_prompts(call)
    size = PromptSize.of_count(most_tokens - sum(bounds) + sum(sizes), exact=exact)
    return size._replace(longest_prompt=max(sizes))


def _largest_prompts(call: WalledCall) -> _Batch:
    prompts = call.dialect.prompts(call.request)
    most_tokens = 0
    for prompt in prompts:
        most_tokens += token_bound(prompt)
        checkpoint()
    largest = heapq.nlargest(_MAX_COUNTED_PROMPTS + 1, prompts, key=token_bound)
    return _Batch(largest, [token_bound(prompt) for prompt in largest], most_tokens)


async def _add_uncounted_parts(counter: TokenCounter, size: PromptSize, call: WalledCall) -> PromptSize:
    return await counter.resources.run(partial(with_uncounted_parts, size, call), is_long=counter.is_large)


async def _history_tokens(counter: TokenCounter, call: WalledCall) -> int | None:
    """Ask for the size of the stored response that a call continues. Returns None if it cannot be had."""
    previous_id = call.request.get("previous_response_id")
    if not previous_id:
        return None
    try:
        return await counter.count_stored_response(previous_id)
    except MemoryFullError:
        raise
    except (NoCounterError, RawUpstreamError, ApiError):
        return None
