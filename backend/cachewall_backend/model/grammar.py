"""Constrained decoding: keeping a reply within a JSON schema, by llguidance.

Nothing compiled is kept from one request for another.
"""

import threading
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from cachewall_wire.errors import ApiError, invalid

# Whitespace is fixed, so that a model cannot write blanks without end.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

# The compiler recurses along references, and a stack that overflows ends the process.
_MAX_SCHEMA_OBJECTS = 5000
STACK_BYTES = 256 * 1024 * 1024  # for the threads that compile or follow a grammar; only what is used takes memory


class Constraint:
    """One sequence's position in a grammar."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def copy(self) -> "Constraint":
        """Return a constraint at the same position that advances independently."""
        return Constraint(self._matcher.deep_copy())

    def token_mask(self) -> bytes:
        """Return a byte for each token of the vocabulary, which is 0 if that token may not come next."""
        return bytes(self._matcher.compute_logit_bias())

    def advance(self, token: int) -> ApiError | None:
        """Move past a token. Returns the error to fail the request with if the grammar cannot go on."""
        accepted = self._matcher.consume_token(token)
        if accepted and not self._matcher.is_error():
            return None
        return invalid("The schema is too complex to follow, or no reply can meet it.", "response_format")

    @property
    def is_complete(self) -> bool:
        """Whether the grammar allows no further token."""
        return bool(self._matcher.is_stopped())


class GrammarCompiler:
    """Compiles JSON schemas for one model's vocabulary, which it loads when the first one is asked for."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._tokenizer_file = folder / "tokenizer.json"
        self._vocab_size = vocab_size
        self._vocabulary: Any = None
        self._loading_lock = threading.Lock()

    def compile(self, schema: Mapping[str, Any], eos_tokens: Collection[int], param: str) -> Constraint:
        """Return a constraint at the start of the schema, or raise a 400 that blames `param`. This blocks."""
        from llguidance import LLMatcher

        if _count_objects(schema) > _MAX_SCHEMA_OBJECTS:
            raise invalid(f"A schema may have at most {_MAX_SCHEMA_OBJECTS} objects.", param)
        vocabulary = self._load_vocabulary(eos_tokens)
        try:
            grammar = LLMatcher.grammar_from_json_schema(dict(schema), overrides=_JSON_STYLE)
        except ValueError as error:
            raise invalid(f"The schema cannot be used: {str(error)[:300]}", param) from None
        matcher = LLMatcher(vocabulary, grammar, log_level=0)
        if matcher.is_error():
            raise invalid(f"The schema cannot be used: {matcher.get_error()[:300]}", param)
        return Constraint(matcher)

    def _load_vocabulary(self, eos_tokens: Collection[int]) -> Any:
        from llguidance import LLTokenizer

        with self._loading_lock:
            if self._vocabulary is None:
                tokenizer_json = self._tokenizer_file.read_text("utf-8")
                self._vocabulary = LLTokenizer(tokenizer_json, self._vocab_size, sorted(eos_tokens) or None)
            return self._vocabulary


def _count_objects(value: object) -> int:
    if isinstance(value, dict):
        return 1 + sum(map(_count_objects, value.values()))
    if isinstance(value, list):
        return sum(map(_count_objects, value))
    return 0
