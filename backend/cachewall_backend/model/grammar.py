"""Constrained decoding: keeping a reply within a grammar, such as that of a JSON schema, by llguidance.

A schema can make any call here take seconds and gigabytes, so all of this runs in helper processes.
"""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from cachewall_wire.errors import invalid

# Whitespace is fixed, so that a model cannot write blanks without end.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_MAX_SCHEMA_OBJECTS = 5000
_CANNOT_FOLLOW = "The schema is too complex to follow, or no reply can meet it"

_PLACE_IN_GRAMMAR = re.compile(r"^at \d+\(\d+\): ")  # The sender of a schema has never seen the grammar.
_ESCAPE_OR_DELIMITER = re.compile(r"\\.|\\\Z|[/\n]", re.DOTALL)
_DELIMITERS_ESCAPED = {"/": r"\/", "\n": r"\n", "\\\n": r"\n", "\\": r"\\"}


class GrammarSource(NamedTuple):
    """A grammar that a reply must follow, in llguidance's form of Lark."""

    lark: str
    param: str  # the request's parameter that it came from


class Grammar:
    """A compiled grammar, and the position in it of each choice of one request.

    A *mask* has a bit for each token of the vocabulary, the lowest first, which is 1 if that token may come next.
    """

    def __init__(self, source: GrammarSource, vocabulary: Any) -> None:
        """Compile a grammar, or raise a 400."""
        from llguidance import LLMatcher, LLParserLimits

        self._param = source.param
        limits = LLParserLimits(verbose_errors=False)  # A verbose error quotes the reply.
        self._start = LLMatcher(vocabulary, LLMatcher.grammar_from_lark(source.lark), log_level=0, limits=limits)
        self._matchers: dict[int, Any] = {}  # by choice
        self._check(self._start, "The schema cannot be used")
        self.first_mask = self._mask(self._start)

    def advance(self, choice: int, token: int) -> bytes | None:
        """Move a choice past a token. Returns its next mask, or None if the grammar allows no further token."""
        if choice not in self._matchers:
            self._matchers[choice] = self._start.deep_copy()
        matcher = self._matchers[choice]
        matcher.consume_token(token)
        self._check(matcher, _CANNOT_FOLLOW)
        if matcher.is_stopped():
            del self._matchers[choice]
            return None
        return self._mask(matcher)

    def _mask(self, matcher: Any) -> bytes:
        mask = bytes(matcher.compute_bitmask())
        self._check(matcher, _CANNOT_FOLLOW)
        return mask

    def _check(self, matcher: Any, problem: str) -> None:
        if matcher.is_error():
            reason = _PLACE_IN_GRAMMAR.sub("", matcher.get_error().partition("\n")[0])
            raise invalid(f"{problem}: {reason[:300]}", self._param)


def load_vocabulary(folder: Path, vocab_size: int, eos_tokens: Collection[int]) -> Any:
    """Load a model's tokens in the form that a `Grammar` needs. Raises `ValueError` if llguidance cannot use them."""
    from llguidance import LLTokenizer

    return LLTokenizer((folder / "tokenizer.json").read_text("utf-8"), vocab_size, sorted(eos_tokens) or None)


def special_token(vocabulary: Any, text: str) -> int | None:
    """Return the token that spells a text, if it is a special one, which a grammar can name only by its id."""
    tokens: list[int] = vocabulary.tokenize_str(text, parse_special=True)
    for token in tokens:
        if vocabulary.is_special_token(token) and vocabulary.decode_bytes([token]) == text.encode():
            return token
    return None


def json_expression(schema: dict[str, Any]) -> str:
    """Return the expression in a grammar for JSON that meets a schema."""
    return "%json " + msgspec.json.encode(schema | {"x-guidance": _JSON_STYLE}).decode()


def regex_expression(pattern: str) -> str:
    """Return the expression in a grammar for a text that matches a pattern."""
    escaped = _ESCAPE_OR_DELIMITER.sub(lambda match: _DELIMITERS_ESCAPED.get(match[0], match[0]), pattern)
    return f"/(?:{escaped})/"


def grammar_expression(text: str, param: str) -> str:
    """Return the expression in a grammar for a text that follows another, in GBNF or Lark. Raises a 400."""
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        lark = any_to_lark(text)
    except Exception as error:  # noqa: BLE001 (The converter raises plain exceptions.)
        raise invalid(f"The grammar cannot be read as GBNF or Lark: {str(error)[:300]}", param) from None
    return f"%lark {{\n{lark}\n}}"


def check_schema_size(schema: object, param: str) -> None:
    """Raise a 400 if a schema, or a list of them, has too many objects."""
    if _count_objects(schema) > _MAX_SCHEMA_OBJECTS:
        raise invalid(f"A schema may have at most {_MAX_SCHEMA_OBJECTS} objects.", param)


def _count_objects(value: object) -> int:
    if isinstance(value, dict):
        return 1 + sum(map(_count_objects, value.values()))
    if isinstance(value, list):
        return sum(map(_count_objects, value))
    return 0
