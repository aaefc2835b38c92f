"""Constrained decoding: keeping a reply within a JSON schema, by llguidance.

A schema can make any call here take seconds and gigabytes, so all of this runs in helper processes.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from cachewall_wire.errors import invalid

# Whitespace is fixed, so that a model cannot write blanks without end.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_MAX_SCHEMA_OBJECTS = 5000


class Schema(NamedTuple):
    """A JSON schema that a reply must meet."""

    json: bytes
    param: str  # the request's parameter that it came from


class Grammar:
    """A compiled schema, and the position in it of each choice of one request.

    A *mask* has a bit for each token of the vocabulary, the lowest first, which is 1 if that token may come next.
    """

    def __init__(self, schema: Schema, vocabulary: Any) -> None:
        """Compile a schema, or raise a 400."""
        from llguidance import LLMatcher, LLParserLimits

        self._param = schema.param
        try:
            source = LLMatcher.grammar_from_json_schema(schema.json.decode(), overrides=_JSON_STYLE)
        except ValueError as error:
            raise invalid(f"The schema cannot be used: {str(error)[:300]}", self._param) from None
        limits = LLParserLimits(verbose_errors=False)  # A verbose error quotes the reply.
        self._start = LLMatcher(vocabulary, source, log_level=0, limits=limits)
        self._matchers: dict[int, Any] = {}  # by choice
        self._check(self._start, "The schema cannot be used")
        self.first_mask = self._mask(self._start)

    def advance(self, choice: int, token: int) -> bytes | None:
        """Move a choice past a token. Returns its next mask, or None if the grammar allows no further token."""
        if choice not in self._matchers:
            self._matchers[choice] = self._start.deep_copy()
        matcher = self._matchers[choice]
        matcher.consume_token(token)
        self._check(matcher, "The schema is too complex to follow, or no reply can meet it")
        if matcher.is_stopped():
            del self._matchers[choice]
            return None
        return self._mask(matcher)

    def _mask(self, matcher: Any) -> bytes:
        mask = bytes(matcher.compute_bitmask())
        self._check(matcher, "The schema is too complex to follow, or no reply can meet it")
        return mask

    def _check(self, matcher: Any, problem: str) -> None:
        if matcher.is_error():
            reason = matcher.get_error().partition("\n")[0]
            raise invalid(f"{problem}: {reason[:300]}", self._param)


def load_vocabulary(folder: Path, vocab_size: int, eos_tokens: Collection[int]) -> Any:
    """Load a model's tokens in the form that a `Grammar` needs. Raises `ValueError` if llguidance cannot use them."""
    from llguidance import LLTokenizer

    return LLTokenizer((folder / "tokenizer.json").read_text("utf-8"), vocab_size, sorted(eos_tokens) or None)


def encode_schema(schema: dict[str, Any], param: str) -> Schema:
    """Return a schema as JSON, or raise a 400 if it has too many objects."""
    if _count_objects(schema) > _MAX_SCHEMA_OBJECTS:
        raise invalid(f"A schema may have at most {_MAX_SCHEMA_OBJECTS} objects.", param)
    return Schema(msgspec.json.encode(schema), param)


def _count_objects(value: object) -> int:
    if isinstance(value, dict):
        return 1 + sum(map(_count_objects, value.values()))
    if isinstance(value, list):
        return sum(map(_count_objects, value))
    return 0
