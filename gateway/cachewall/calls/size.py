"""The size of a call's prompt in tokens, as far as it can be worked out without asking the upstream."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from cachewall.calls.outbound import TOKENS_PER_MEDIA, WalledCall
from cachewall.config.load import Config
from cachewall.dialects import media
from cachewall.dialects.plain_chat import PlainChat, as_plain_chat, flat_text, framing_tokens
from cachewall.dialects.token_estimates import Estimates, estimate_tokens
from cachewall.sharing.resources import Resources, Use
from cachewall_wire.long_job import checkpoint

_LARGE_CALL_BYTES = 32 * 1024
_TOKENIZER_MEMORY_PER_BYTE = 100  # of text, while it is being tokenized
_TEMPLATE_TOKENS = 64  # the most that a template adds to a prompt which has a system text
_TOOLS_TEMPLATE_TOKENS = 256  # and more if it has tools
_ENCRYPTED_BYTES_PER_TOKEN = 3


class PromptSize(NamedTuple):
    """A prompt's tokens, by each of the measures that the walls need."""

    longest_prompt: int  # a high estimate of the longest prompt in a batch
    high_estimate: int  # of all the prompts together
    best_estimate: int  # of all the prompts together
    hold_tokens: int  # the best estimate of the text, with media and stored objects at their largest
    counted: bool = False  # with the model's own tokenizer
    exact: bool = False  # and its own template, so that the upstream should report the same
    text_estimates: Estimates | None = None  # of the text in the longest prompt, if `longest_prompt` has the high one

    @classmethod
    def of_count(cls, tokens: int, *, exact: bool) -> "PromptSize":
        """Make the size of a prompt whose tokens have been counted."""
        return cls(tokens, tokens, tokens, tokens, counted=True, exact=exact)


async def estimate(call: WalledCall, resources: Resources, history_tokens: int | None = None) -> PromptSize:
    """Estimate the size from the text alone."""
    size = await resources.run(partial(_estimate, call), is_long=is_large(call))
    return with_history(size, call, history_tokens)


async def count_locally(tokenizer_path: Path, call: WalledCall, resources: Resources) -> PromptSize:
    """Count with the tokenizer that the operator has configured."""

    def make_room(text_bytes: int) -> None:
        resources.set_memory(Use.COUNTING, text_bytes * _TOKENIZER_MEMORY_PER_BYTE)

    try:
        return await resources.run(partial(_count_locally, tokenizer_path, call, make_room), is_long=True)
    finally:
        resources.set_memory(Use.COUNTING, 0)


def _count_locally(tokenizer_path: Path, call: WalledCall, make_room: Callable[[int], None]) -> PromptSize:
    from cachewall.upstreams.local_tokenizer import tokenizer_at  # an optional extra

    tokenizer = tokenizer_at(tokenizer_path)
    if not call.dialect.markable:
        size = _size_of_batch(call, partial(tokenizer.count_text, make_room=make_room))
        return size._replace(counted=True, exact=reads_only_prompts(call))
    transcript = transcript_for(call)
    tokens = tokenizer.count_chat(transcript, make_room)
    exact = tokenizer.template is not None and is_plain_text(call)
    size = PromptSize.of_count(tokens, exact=exact)
    if tokenizer.template and transcript.extra:  # The template was not given it, but the upstream may print it.
        most_tokens = tokens + tokenizer.count_text(transcript.extra, make_room, special=False)
        size = size._replace(hold_tokens=most_tokens)
        if not exact:
            size = size._replace(longest_prompt=most_tokens, high_estimate=most_tokens)
    return with_uncounted_parts(size, call)


def load_tokenizers(config: Config) -> None:
    """Load every configured tokenizer, so that one which cannot be read is found at the start. This blocks."""
    paths = {model.tokenizer for model in config.settings.models.values() if model.tokenizer}
    for path in paths:
        from cachewall.upstreams.local_tokenizer import tokenizer_at  # an optional extra

        tokenizer_at(path)


def is_large(call: WalledCall) -> bool:
    """Whether measuring the call is long work."""
    size_bytes = len(call.http.body or b"") + sum(map(len, call.reasoning_texts))
    return max(size_bytes, call.estimated_tokens) > _LARGE_CALL_BYTES  # A query to rerank by is read many times.


def is_plain_text(call: WalledCall) -> bool:
    """Whether the prompt is made only of text turns, of which a template leaves none out."""
    if call.media or call.refers_to_stored or call.has_unknown or call.request.get("tools"):
        return False
    if call.request.get("chat_template_kwargs") or call.request.get("documents"):
        return False
    turns = call.request.get("messages") or call.request.get("input") or ""
    if isinstance(turns, str):
        return True
    return all(turn.get("role") in ("system", "developer", "user") for turn in turns)


def reads_only_prompts(call: WalledCall) -> bool:
    """Whether the model reads just the prompts of a call that has no conversation, so that a count can be exact."""
    return not call.request.get("suffix") and not call.dialect.is_single_purpose


def transcript_for(call: WalledCall) -> PlainChat:
    """Return the call's prompt as chat messages, with any reasoning that the engine will unpack."""
    transcript = as_plain_chat(call.dialect.name, call.request)
    if call.reasoning_texts:  # It joins a turn, since a template may refuse two in a row of one role.
        last = transcript.messages[-1]
        transcript.messages[-1] = last | {"content": "\n".join([last["content"], *call.reasoning_texts])}
    return transcript


def with_uncounted_parts(size: PromptSize, call: WalledCall) -> PromptSize:
    """Add what a count of the text leaves out: media, encrypted reasoning and stored objects."""
    if not (call.media or call.unreadable_bytes or call.stored_objects):
        return size
    parts = [media.size_of(part) for part in call.media]
    most_tokens = sum(part.most for part in parts)
    door_tokens = most_tokens  # An engine must never get more than it holds.
    if not call.route.kind.self_hosted:
        door_tokens = sum(part.hosted for part in parts)
    most_tokens += call.unreadable_bytes // _ENCRYPTED_BYTES_PER_TOKEN
    if call.stored_objects:
        most_tokens += media.UNKNOWN_TOKENS
    return size._replace(
        longest_prompt=size.longest_prompt + door_tokens,
        high_estimate=size.high_estimate + door_tokens,
        best_estimate=size.best_estimate + TOKENS_PER_MEDIA * len(parts),
        hold_tokens=size.hold_tokens + most_tokens,
    )


def with_history(size: PromptSize, call: WalledCall, tokens: int | None) -> PromptSize:
    """Add the stored response that the call continues, if it does. `tokens` is None if its size is not known."""
    if not call.request.get("previous_response_id"):
        return size
    if tokens is None:
        return size._replace(hold_tokens=size.hold_tokens + media.UNKNOWN_TOKENS)
    return PromptSize(
        longest_prompt=size.longest_prompt + tokens,
        high_estimate=size.high_estimate + tokens,
        best_estimate=size.best_estimate + tokens,
        hold_tokens=size.hold_tokens + tokens,
        counted=size.counted,
        text_estimates=size.text_estimates,
    )


def token_bound(prompt: str | list[int]) -> int:
    """Return the most tokens that a prompt can have: one for each byte."""
    if isinstance(prompt, str):
        return len(prompt.encode())
    return len(prompt)


def _estimate(call: WalledCall) -> PromptSize:
    # An engine that shortens a prompt would cut the marker off, so there the door goes by an upper bound.
    needs_bound = call.route.kind.rendering.drops_turns
    if call.dialect.markable:
        return _estimate_chat(call, needs_bound=needs_bound)
    size = _with_pictures_and_sound(_estimate_batch(call), call)
    if not needs_bound:
        return size
    bounds = _size_of_batch(call, token_bound)
    return bounds._replace(best_estimate=size.best_estimate, hold_tokens=size.hold_tokens)


def _estimate_chat(call: WalledCall, *, needs_bound: bool) -> PromptSize:
    """Estimate a conversation. With `needs_bound`, its high estimate is the most tokens that it can have."""
    transcript = transcript_for(call)
    text = flat_text(transcript)
    framing = framing_tokens(transcript)
    estimates = estimate_tokens(text)
    best_estimate = estimates.likely + framing
    if needs_bound:
        tokens = _chat_token_bound(transcript, text)
        size = PromptSize(tokens, tokens, best_estimate, best_estimate)
    else:
        tokens = estimates.high + framing
        size = PromptSize(tokens, tokens, best_estimate, best_estimate, text_estimates=estimates)
    return with_uncounted_parts(size, call)


def _with_pictures_and_sound(size: PromptSize, call: WalledCall) -> PromptSize:
    """Give the hold time for the pictures and the sound of a request that has no conversation."""
    tokens = call.dialect.tokens_beside_text(call.request) + sum(media.size_of(part).hosted for part in call.media)
    if not tokens:
        return size
    return size._replace(hold_tokens=size.hold_tokens + tokens, best_estimate=call.estimated_tokens)


def _estimate_batch(call: WalledCall) -> PromptSize:
    """Estimate the prompts of a completion or an embedding."""
    longest = Estimates(0, 0, 0)
    likely_tokens = 0
    high_tokens = 0
    for prompt in call.dialect.prompts(call.request):
        checkpoint()
        if isinstance(prompt, str):
            estimates = estimate_tokens(prompt)
        else:
            estimates = Estimates(len(prompt), len(prompt), len(prompt))
        longest = Estimates(
            low=max(longest.low, estimates.low),
            likely=max(longest.likely, estimates.likely),
            high=max(longest.high, estimates.high),
        )
        likely_tokens += estimates.likely
        high_tokens += estimates.high
    return PromptSize(longest.high, high_tokens, likely_tokens, likely_tokens, text_estimates=longest)


def _chat_token_bound(transcript: PlainChat, text: str) -> int:
    """Return the most tokens that a conversation can have, given its `flat_text`."""
    tokens = token_bound(text) + 2 * framing_tokens(transcript) + _TEMPLATE_TOKENS
    if transcript.tools:  # They count again, since a template may print them twice as long as their compact JSON.
        tools_text = flat_text(PlainChat([], transcript.tools, ""))
        tokens += token_bound(tools_text) + _TOOLS_TEMPLATE_TOKENS
    return tokens


def _size_of_batch(call: WalledCall, count_text: Callable[[str], int]) -> PromptSize:
    """Measure the prompts of a completion or an embedding, each of which is a text or a list of token ids."""
    sizes = []
    for prompt in call.dialect.prompts(call.request):
        checkpoint()
        if isinstance(prompt, str):
            sizes.append(count_text(prompt))
        else:
            sizes.append(len(prompt))
    total = sum(sizes)
    return PromptSize(longest_prompt=max(sizes), high_estimate=total, best_estimate=total, hold_tokens=total)
