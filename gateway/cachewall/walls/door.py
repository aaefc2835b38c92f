"""The door: nothing longer than the upstream can really hold is sent to it."""

from typing import NamedTuple

from cachewall_wire.errors import ApiError

_TEMPLATE_TOKENS = 1024  # the most that a chat template adds of its own
_WORST_EXPANSION = 4  # of Unicode normalization, and of a tool's schema once it is indented


class Door(NamedTuple):
    total_tokens: int | None = None  # the prompt and the output asked for
    prompt_tokens: int | None = None

    def narrowed(self, prompt_tokens: int | None) -> "Door":
        if not prompt_tokens:
            return self
        return self._replace(prompt_tokens=min(self.prompt_tokens or prompt_tokens, prompt_tokens))

    def admits(self, prompt_tokens: int, output_tokens: int) -> bool:
        fits_total = self.total_tokens is None or prompt_tokens + output_tokens <= self.total_tokens
        return fits_total and (self.prompt_tokens is None or prompt_tokens <= self.prompt_tokens)

    def check(self, prompt_tokens: int, output_tokens: int, *, exact: bool) -> None:
        if self.admits(prompt_tokens, output_tokens):
            return
        size = f"The prompt is too long: {'' if exact else 'about '}{prompt_tokens} tokens"
        if self.prompt_tokens is not None and prompt_tokens > self.prompt_tokens:
            raise ApiError("context_length_exceeded", f"{size}, and the most allowed is {self.prompt_tokens}.")
        size += f" and {output_tokens} for the output make {prompt_tokens + output_tokens}" * bool(output_tokens)
        raise ApiError("context_length_exceeded", f"{size}, and the maximum context length is {self.total_tokens}.")


def most_tokens(body: bytes, *, has_tools: bool) -> int:
    """No token is shorter than a byte, so a body of text alone cannot make more than this."""
    return len(body) * (1 if body.isascii() and not has_tools else _WORST_EXPANSION) + _TEMPLATE_TOKENS


def is_far_below(reported_tokens: int, counted_tokens: int) -> bool:
    """Whether the upstream cannot have read the whole prompt."""
    return reported_tokens < 0.8 * counted_tokens - 32
