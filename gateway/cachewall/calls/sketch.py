"""A sketch of a call's prompt, and how large a cache hit the partition's earlier prompts can explain.

A sketch has a keyed digest of the prompt up to each of a few places, its *checkpoints*. The text between the last
checkpoint that the partition has sent before and the next one counts as sent too. All that the gateway cannot size,
such as media or the model's own turns, gets the same benefit of the doubt.
"""

from collections.abc import Sequence
from functools import lru_cache
from hashlib import blake2b
from typing import NamedTuple

from msgspec import Struct

from cachewall.calls.outbound import WalledCall
from cachewall.dialects.json_values import text_of
from cachewall.dialects.marker_coverage import has_only_words
from cachewall.dialects.usage import BYTES_PER_TOKEN, Usage
from cachewall.walls.keyring import Keyring
from cachewall_wire.large_json.encode import encode_json

_FIRST_CHECKPOINT = 64  # characters into each turn
_RAW_PROMPT_CHECKPOINT = 32  # A raw prompt has only this one, since the model's own text may follow anywhere.
_MAX_HASHED_CHARACTERS = 3072  # ahead of one checkpoint
_MAX_TURNS = 64
_DEFINITION_FIELDS = frozenset(["tools", "functions", "response_format", "text", "output_config", "output_format"])
_DEFINITION_START_BYTES = 128
_PRINTED_SETTINGS = frozenset(["documents", "chat_template_kwargs", "plugins"])
_CLIENT_RUN_TOOL_TYPES = (None, "function", "custom", "namespace")

_MOST_CHARACTERS_PER_TOKEN = 12  # on average, over all of a prompt's new text
_TEMPLATE_TOKENS = 128  # that a template may put ahead of the first text
_TOOL_TEMPLATE_TOKENS = 512  # that it may add to explain tools
_SLACK_TOKENS = 16


class Resolution(NamedTuple):
    """How many checkpoints a sketch has."""

    growth: int  # Each is so many times as far into its turn as the one before.
    most: int


COARSE = Resolution(growth=4, most=12)  # enough to notice a leak
FINE = Resolution(growth=2, most=48)  # for measuring one


class Sketch(Struct, gc=False):
    """The digests of one prompt, and its sizes. It holds no text."""

    digests: list[int]  # up to each checkpoint
    positions: list[int]  # of each checkpoint, in characters
    characters: int  # in all the turns that were looked at
    plain_characters: int  # ahead of the first thing that is not counted; -1 if that may be anywhere
    bytes_per_character: float
    definitions: list[tuple[int, int]]  # the digest of the start of the tools and of a schema, each with its bytes
    public_bytes: int
    prompt_bytes: int  # roughly, of everything

    def unexplained_tokens(self, known_checkpoints: int, known_definitions: Sequence[bool], usage: Usage) -> int:
        """Return how much of a hit is not the partition's own, given how many checkpoints it had sent before."""
        if known_checkpoints == len(self.digests):
            return 0
        new_from = self.positions[known_checkpoints]
        new_characters = self.characters - new_from
        tokens_per_byte = usage.prompt / max(1, self.prompt_bytes)
        most_tokens = max(0, usage.prompt - new_characters // _MOST_CHARACTERS_PER_TOKEN)
        likely_tokens = usage.prompt - new_characters * self.bytes_per_character * tokens_per_byte

        if new_from <= self.plain_characters:  # Then the part that was sent before has a known size.
            known_bytes = self.public_bytes
            for (_, size_bytes), is_known in zip(self.definitions, known_definitions, strict=True):
                if is_known:
                    known_bytes += size_bytes
            text_bytes = new_from * self.bytes_per_character
            template_tokens = _TEMPLATE_TOKENS + (_TOOL_TEMPLATE_TOKENS if self.definitions else 0)
            most_tokens = min(most_tokens, int(known_bytes + text_bytes) + template_tokens)
            likely_tokens = (known_bytes + (text_bytes if known_checkpoints else 0)) * tokens_per_byte

        if usage.cache_read <= most_tokens + _SLACK_TOKENS:
            return 0
        return usage.cache_read - round(max(0, min(most_tokens, likely_tokens)))


def sketch_of(call: WalledCall, resolution: Resolution) -> Sketch:
    """Return the sketch of a call that generates text. Its public part is left out, as that is always explained."""
    walls = call.walls
    keyed = keyed_hasher(walls.keyring, call.route.upstream_model, *walls.partition.name)
    sketch = Sketch(
        digests=[],
        positions=[],
        characters=0,
        plain_characters=-1,
        bytes_per_character=1,
        definitions=[],
        public_bytes=walls.public.prefix.size_bytes if walls.public else 0,
        prompt_bytes=call.estimated_tokens * BYTES_PER_TOKEN,
    )
    if call.dialect.markable:
        _add_turns(sketch, call, keyed.copy(), resolution)
        _add_definitions(sketch, call, keyed)
    else:
        _add_raw_prompt(sketch, call, keyed.copy())
    return sketch


@lru_cache(maxsize=8192)
def keyed_hasher(keyring: Keyring, *names: str) -> blake2b:
    """Return a hasher that only the gateway can repeat, and that differs for each list of names. Use a copy of it."""
    return blake2b(keyring.derive("history/1", *names), digest_size=8)


def digest_of(hasher: blake2b) -> int:
    """Return the digest of all that a hasher has been given so far, as a number that every store can hold."""
    return int.from_bytes(hasher.digest()) >> 1


def _add_turns(sketch: Sketch, call: WalledCall, hasher: blake2b, resolution: Resolution) -> None:
    is_plain = not _has_uncounted_input(call)
    public_text = call.walls.public.prefix.text if call.walls.public else ""
    for turn in call.dialect.turns(call.request)[:_MAX_TURNS]:
        role = turn.get("role")
        if role is None or role == "assistant":
            is_plain = False
            continue
        content = turn.get("content")
        if isinstance(content, list) and not all("text" in part for part in content):  # such as a document
            is_plain = False
        text = text_of(content)
        if public_text and text:
            text = text.removeprefix(public_text)
            public_text = ""
        if len(sketch.digests) < resolution.most:
            _add_checkpoints(sketch, text, hasher, resolution)
        sketch.characters += len(text)
        if is_plain:
            sketch.plain_characters = sketch.characters


def _has_uncounted_input(call: WalledCall) -> bool:
    """Return whether a prompt has more than its turns and its definitions show, which a template may put anywhere."""
    if call.media or call.refers_to_stored or call.has_unknown:
        return True
    return not all(has_only_words(call.request[name]) for name in _PRINTED_SETTINGS.intersection(call.request))


def _add_checkpoints(sketch: Sketch, text: str, hasher: blake2b, resolution: Resolution) -> None:
    if not text.isascii():
        sample = text[:_MAX_HASHED_CHARACTERS]
        sketch.bytes_per_character = max(sketch.bytes_per_character, len(sample.encode()) / len(sample))
    start = 0
    end = _FIRST_CHECKPOINT
    while end <= len(text) and len(sketch.digests) < resolution.most:
        hasher.update(text[max(start, end - _MAX_HASHED_CHARACTERS) : end].encode())
        sketch.digests.append(digest_of(hasher))
        sketch.positions.append(sketch.characters + end)
        start = end
        end *= resolution.growth
    hasher.update(text[start : start + _FIRST_CHECKPOINT].encode())


def _add_definitions(sketch: Sketch, call: WalledCall, keyed: blake2b) -> None:
    """Add the tools and the output schema, apart from the turns, since a template may print them anywhere."""
    for name in _DEFINITION_FIELDS.intersection(call.request):
        encoded = encode_json(call.request[name])
        hasher = keyed.copy()
        hasher.update(encoded[:_DEFINITION_START_BYTES])
        sketch.definitions.append((digest_of(hasher), len(encoded)))
    for tool in call.request.get("tools") or ():
        if tool.get("type") not in _CLIENT_RUN_TOOL_TYPES:  # The provider may run the model again, and count a hit.
            sketch.plain_characters = -1


def _add_raw_prompt(sketch: Sketch, call: WalledCall, hasher: blake2b) -> None:
    text = call.dialect.opening(call.request).first_turn
    if len(text) >= _RAW_PROMPT_CHECKPOINT:
        hasher.update(text[:_RAW_PROMPT_CHECKPOINT].encode())
        sketch.digests.append(digest_of(hasher))
        sketch.positions.append(_RAW_PROMPT_CHECKPOINT)
        sketch.characters = sketch.plain_characters = len(text)
