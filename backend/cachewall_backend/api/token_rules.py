"""What a request says about which tokens its reply may have. This runs in helper processes."""

import re
from typing import NamedTuple

from cachewall_backend.api.prompts import PromptContext, check_token_ids
from cachewall_backend.api.reasoning import ReasoningBlock
from cachewall_backend.api.schema import ChatRequest, CompletionRequest, as_list
from cachewall_backend.model.grammar import GrammarSource
from cachewall_backend.model.tokenizer import Tokenizer
from cachewall_wire.errors import invalid


class ReasoningBudget(NamedTuple):
    """How long a block of reasoning may be."""

    block: ReasoningBlock
    tokens: int
    closer_tokens: list[int]


class TokenRules(NamedTuple):
    """The rules that a helper process applies to each token of a reply."""

    param: str  # the one that an error names
    grammar: GrammarSource | None
    allowed_tokens: list[int] | None
    bad_words: list[list[int]]  # each as its tokens
    stop_patterns: list[str]
    min_tokens: int
    reasoning_budget: ReasoningBudget | None


def token_rules(
    body: ChatRequest | CompletionRequest,
    grammar: GrammarSource | None,
    reasoning_budget: ReasoningBudget | None,
    context: PromptContext,
) -> TokenRules | None:
    """Check and collect a request's rules. Returns None if it has none."""
    params = [name for name in ("stop_regex", "allowed_token_ids", "bad_words") if getattr(body, name)]
    if grammar is not None:
        params.insert(0, grammar.param)
    if reasoning_budget is not None:
        params.append("thinking_token_budget")
    if not params:
        return None
    check_token_ids(body.allowed_token_ids or (), context, "allowed_token_ids")
    return TokenRules(
        param=params[0],
        grammar=grammar,
        allowed_tokens=list(set(body.allowed_token_ids)) if body.allowed_token_ids else None,
        bad_words=_spellings(as_list(body.bad_words), context.tokenizer),
        stop_patterns=[_checked_pattern(pattern) for pattern in as_list(body.stop_regex)],
        min_tokens=body.min_tokens,
        reasoning_budget=reasoning_budget,
    )


def reasoning_budget_of(
    body: ChatRequest, block: ReasoningBlock, max_tokens: int, tokenizer: Tokenizer
) -> ReasoningBudget | None:
    """Return the request's budget for reasoning, if the reply could exceed it. A negative one is no limit."""
    tokens = body.thinking_token_budget
    if tokens is None and body.reasoning is not None:
        tokens = body.reasoning.max_tokens
    if tokens is None or not 0 <= tokens < max_tokens or not block.is_expected:
        return None
    return ReasoningBudget(block, tokens, tokenizer.encode(block.tags.closer, add_special=False))


def _spellings(words: list[str], tokenizer: Tokenizer) -> list[list[int]]:
    """Return the tokens of each word, as it begins a text and as it follows a space."""
    spellings = []
    for word in words:
        if not word.strip():
            raise invalid("Each of `bad_words` needs more than white space.", "bad_words")
        spellings += [tokenizer.encode(space + word.lstrip(), add_special=False) for space in ("", " ")]
    return [tokens for tokens in spellings if tokens]


def _checked_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise invalid(f"`stop_regex` is not a regular expression: {error}.", "stop_regex") from None
    return pattern
