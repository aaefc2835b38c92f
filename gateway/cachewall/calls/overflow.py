"""Wording the refusal of a request that is too long, and reading the numbers out of an upstream's own.

Clients of the Messages API act on Anthropic's exact words. Claude Code asks for less output after one of its two
messages, and compacts the conversation after the other.
"""

import re
from collections.abc import Mapping

from cachewall.walls.door import Overflow
from cachewall_wire.errors import ApiError

_READ_CHARACTERS = 2048  # of an error, in which the numbers come early


def _any_of(*phrases: str) -> re.Pattern[str]:
    """Compile phrases in which `#` stands for a number."""
    patterns = [re.escape(phrase).replace(r"\#", r"\b(\d{1,12})\b") for phrase in phrases]
    return re.compile("|".join(patterns), re.IGNORECASE)


_LIMIT = _any_of(
    "maximum context length is #",  # vLLM, SGLang, the bundled backend, and most providers
    "maximum context length of #",  # SGLang
    "context length is only #",  # vLLM
    "maximum model length of #",  # vLLM
    "context length (#",  # vLLM, SGLang
    "maximum allowed length (#",  # SGLang
    "context size (# tokens",  # llama.cpp
)
_PROMPT = _any_of(
    "# input tokens,",  # vLLM, which also has "the upper bound for # input tokens)"
    "# input tokens (",
    "# input tokens.",
    "# input tokens and",
    "prompt (length #",
    "# tokens in the messages",
    "messages resulted in # tokens",
    "# tokens from the input messages",  # SGLang
    "input length (#",  # vLLM, SGLang
    "input (# tokens",  # SGLang, llama.cpp
    "request (# tokens",  # llama.cpp
    "# in the prompt",  # the bundled backend
)
_OUTPUT = _any_of(
    "requested # output tokens",  # vLLM
    "is too large: #",
    "# in the completion",  # vLLM, OpenAI, DeepSeek
    "# for the completion",
    "# tokens for the completion",  # SGLang
    "# in the output",  # OpenRouter
    "asks for # more",  # the bundled backend
)
_TOTAL = _any_of("you requested # tokens (", "you requested about # tokens (")  # The prompt may follow in parts.


def refusal(overflow: Overflow, dialect_name: str, *, is_known: bool) -> ApiError:
    """Return the door's error, for a client of this dialect. Unless `is_known`, the prompt's size is an estimate."""
    if dialect_name == "messages":
        return ApiError("context_length_exceeded", anthropic_message(overflow))

    prompt_tokens, output_tokens, limit_tokens = overflow
    size = f"{prompt_tokens} tokens"
    if not is_known:
        size = f"about {size}"
    if not overflow.is_prompt_alone:
        size += f" and {output_tokens} for the output make {prompt_tokens + output_tokens}"
    message = f"The prompt is too long: {size}, and the maximum context length is {limit_tokens}."
    return ApiError("context_length_exceeded", message)


def anthropic_message(overflow: Overflow) -> str:
    """Return the words in which Anthropic refuses such a request."""
    prompt_tokens, output_tokens, limit_tokens = overflow
    if overflow.is_prompt_alone:
        return f"prompt is too long: {prompt_tokens} tokens > {limit_tokens} maximum"
    return f"input length and `max_tokens` exceed context limit: {prompt_tokens} + {output_tokens} > {limit_tokens}"


def overflow_in(message: str, members: Mapping[str, object], output_tokens: int) -> Overflow | None:
    """Read an upstream's refusal of a call that asked for `output_tokens`. Returns None unless its numbers add up.

    `members` are the fields beside the message, in which llama.cpp has its numbers.
    """
    text = message[:_READ_CHARACTERS]
    limit_tokens = _number_at(members, "n_ctx") or _number_in(text, _LIMIT)
    output_tokens = _number_in(text, _OUTPUT) or output_tokens
    prompt_tokens = _number_at(members, "n_prompt_tokens") or _number_in(text, _PROMPT)
    if not prompt_tokens:
        prompt_tokens = _number_in(text, _TOTAL) - output_tokens
    if not limit_tokens or prompt_tokens <= 0 or prompt_tokens + output_tokens <= limit_tokens:
        return None
    return Overflow(prompt_tokens, output_tokens, limit_tokens)


def _number_at(members: Mapping[str, object], name: str) -> int:
    value = members.get(name)
    if type(value) is int and value > 0:
        return value
    return 0


def _number_in(text: str, phrases: re.Pattern[str]) -> int:
    """Return the number in the first of the phrases that the text has, or 0 if it has none."""
    match = phrases.search(text)
    if match is None:
        return 0
    number = next(group for group in match.groups() if group)  # Each phrase has a group of its own.
    return int(number)
