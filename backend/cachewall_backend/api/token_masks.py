"""Applying a request's `TokenRules` as its reply is generated. This runs in the request's own helper process."""

import codecs
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from cachewall_backend.api.reasoning import ReasoningParser
from cachewall_backend.api.token_rules import ReasoningBudget, TokenRules
from cachewall_backend.model.grammar import Grammar
from cachewall_backend.model.tokenizer import Tokenizer
from cachewall_wire.errors import invalid


class _ReasoningCounter:
    """Counts one choice's tokens of reasoning, and spells the closing tag once they have spent the budget."""

    def __init__(self, budget: ReasoningBudget) -> None:
        self._budget = budget
        self._parser = ReasoningParser(budget.block)
        self._tokens = 0
        self._closer_tokens = 0  # those that have been written

    def due_token(self) -> int | None:
        """Return the token that must come next, if the block is to be closed."""
        if self._tokens < self._budget.tokens or not self._parser.is_reasoning:
            return None
        closer = self._budget.closer_tokens
        return closer[self._closer_tokens % len(closer)]

    def add(self, token: int, text: str) -> None:
        """Take the choice's next token, and its text."""
        if token == self.due_token():
            self._closer_tokens += 1
        if self._parser.is_reasoning:
            self._tokens += 1
        self._parser.push(text, last=False)


class _Choice:
    """What one choice has generated so far."""

    def __init__(self, budget: ReasoningBudget | None) -> None:
        self.tokens: list[int] = []
        self.text = ""
        self.reasoning = _ReasoningCounter(budget) if budget else None
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, token: int, data: bytes) -> None:
        """Take its next token, and that token's bytes."""
        text = self._decoder.decode(data)
        self.tokens.append(token)
        self.text += text
        if self.reasoning is not None:
            self.reasoning.add(token, text)


class TokenMasks:
    """Finds the tokens that may come next in each choice of one request.

    The masks are those of a `Grammar`. All of a model's have the same length, since the sampler stacks them.
    """

    def __init__(self, rules: TokenRules, tokenizer: Tokenizer, vocabulary: Any) -> None:
        """Compile the rules, or raise a 400."""
        self._rules = rules
        self._token_bytes = tokenizer.token_bytes
        self._mask_bytes = (len(self._token_bytes) + 7) // 8
        self._grammar = Grammar(rules.grammar, vocabulary) if rules.grammar else None
        self._stop_patterns = [re.compile(pattern) for pattern in rules.stop_patterns]
        self._choices: defaultdict[int, _Choice] = defaultdict(lambda: _Choice(rules.reasoning_budget))

        self._all_bits = (1 << len(self._token_bytes)) - 1
        self._allowed_bits = self._bits_of(rules.allowed_tokens) if rules.allowed_tokens else self._all_bits
        self._allowed_bits &= ~self._bits_of(word[0] for word in rules.bad_words if len(word) == 1)
        self._long_bad_words = [word for word in rules.bad_words if len(word) > 1]
        grammar_mask = self._grammar.first_mask if self._grammar else None
        self.first_mask = self._mask(_Choice(rules.reasoning_budget), grammar_mask)

    def advance(self, index: int, token: int) -> bytes | None:
        """Move a choice past a token. Returns its next mask, or None if its reply is complete."""
        choice = self._choices[index]
        choice.add(token, self._token_bytes[token])
        may_stop = len(choice.tokens) > self._rules.min_tokens
        if may_stop and any(pattern.search(choice.text) for pattern in self._stop_patterns):
            return None
        if self._grammar is None:
            return self._mask(choice, None)
        grammar_mask = self._grammar.advance(index, token)
        if grammar_mask is None:
            return None
        return self._mask(choice, grammar_mask)

    def _mask(self, choice: _Choice, grammar_mask: bytes | None) -> bytes:
        bits = self._all_bits
        if grammar_mask is not None:
            bits &= int.from_bytes(grammar_mask, "little")
        due_token = choice.reasoning.due_token() if choice.reasoning else None
        if due_token is not None and bits & (1 << due_token):  # A grammar first lets a character be completed.
            return (1 << due_token).to_bytes(self._mask_bytes, "little")
        bits &= self._allowed_bits
        if endings := self._bad_endings(choice.tokens):
            bits &= ~self._bits_of(endings)
        if not bits:
            param = "allowed_token_ids" if self._rules.allowed_tokens else "bad_words"
            raise invalid(f"`{param}` and the rest of the request leave no token that may come next.", param)
        return bits.to_bytes(self._mask_bytes, "little")

    def _bad_endings(self, tokens: list[int]) -> list[int]:
        """Return the tokens that would complete a bad word."""
        return [word[-1] for word in self._long_bad_words if tokens[1 - len(word) :] == word[:-1]]

    def _bits_of(self, tokens: Iterable[int]) -> int:
        mask = bytearray(self._mask_bytes)
        for token in tokens:
            if token < len(self._token_bytes):
                mask[token // 8] |= 1 << (token % 8)
        return int.from_bytes(mask, "little")
