"""Keeping a reply within a JSON schema, by llguidance. Nothing compiled is kept from one request for another."""

import threading
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from cachewall_wire.errors import ApiError, invalid

_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}  # no endless blanks

# The compiler recurses along references, and a stack that overflows ends the process.
_MAX_SCHEMA_OBJECTS = 5000
STACK_BYTES = 256 * 1024 * 1024  # for the threads that compile or follow a grammar; only what is used takes memory


class Constraint:
    """One sequence's place in a grammar."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy())

    def allowed(self) -> bytes:
        """A byte for each token, which is 0 if it may not come next."""
        return bytes(self._matcher.compute_logit_bias())

    def advance(self, token: int) -> ApiError | None:
        if self._matcher.consume_token(token) and not self._matcher.is_error():
            return None
        return invalid("The schema is too complex to follow, or no reply can meet it.", "response_format")

    @property
    def is_complete(self) -> bool:
        return bool(self._matcher.is_stopped())


class Grammars:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._file = folder / "tokenizer.json"
        self._vocab_size = vocab_size
        self._vocabulary: Any = None
        self._loading = threading.Lock()

    def for_schema(self, schema: Mapping[str, Any], eos_tokens: Collection[int], param: str) -> Constraint:
        """This blocks."""
        from llguidance import LLMatcher, LLTokenizer

        if _objects_in(schema) > _MAX_SCHEMA_OBJECTS:
            raise invalid(f"A schema may have at most {_MAX_SCHEMA_OBJECTS} objects.", param)
        with self._loading:
            if self._vocabulary is None:
                self._vocabulary = LLTokenizer(
                    self._file.read_text("utf-8"), self._vocab_size, sorted(eos_tokens) or None
                )
        try:
            grammar = LLMatcher.grammar_from_json_schema(dict(schema), overrides=_LAYOUT)
        except ValueError as error:
            raise invalid(f"The schema cannot be used: {str(error)[:300]}", param) from None
        if (matcher := LLMatcher(self._vocabulary, grammar, log_level=0)).is_error():
            raise invalid(f"The schema cannot be used: {matcher.get_error()[:300]}", param)
        return Constraint(matcher)


def _objects_in(value: object) -> int:
    if isinstance(value, dict):
        return 1 + sum(map(_objects_in, value.values()))
    return sum(map(_objects_in, value)) if isinstance(value, list) else 0
