"""The door: nothing longer than the upstream can really hold is sent to it."""

from typing import NamedTuple

from cachewall_wire.errors import ApiError

_MAX_TEMPLATE_TOKENS = 1024  # the most that a chat template adds of its own
_MAX_EXPANSION = 4  # by Unicode normalization, and of a tool's schema once it is indented

# An upstream's count may fall short of the gateway's by this share, and then by this many tokens.
_MIN_REPORTED_SHARE = 0.8
_REPORTED_SLACK_TOKENS = 32


class Door(NamedTuple):
    """The limits on a request's size. None means that there is no limit."""

    total_tokens: int | None = None  # the prompt and the output asked for
    prompt_tokens: int | None = None

    def narrowed(self, prompt_tokens: int | None) -> "Door":
        """Return this door with one more limit on the prompt, if one is given."""
        if not prompt_tokens:
            return self
        if self.prompt_tokens:
            prompt_tokens = min(prompt_tokens, self.prompt_tokens)
        return self._replace(prompt_tokens=prompt_tokens)

    def admits(self, prompt_tokens: int, output_tokens: int) -> bool:
        """Return whether a request of this size is within both limits."""
        fits_total = self.total_tokens is None or prompt_tokens + output_tokens <= self.total_tokens
        return fits_total and self._admits_prompt(prompt_tokens)

    def check(self, prompt_tokens: int, output_tokens: int, *, exact: bool) -> None:
        """Raise an error that gives the size and the limit, unless the request is admitted."""
        if self.admits(prompt_tokens, output_tokens):
            return
        size = f"{prompt_tokens} tokens"
        if not exact:
            size = f"about {size}"
        if self._admits_prompt(prompt_tokens):
            limit = f"the maximum context length is {self.total_tokens}"
            if output_tokens:
                size += f" and {output_tokens} for the output make {prompt_tokens + output_tokens}"
        else:
            limit = f"the most allowed is {self.prompt_tokens}"
        raise ApiError("context_length_exceeded", f"The prompt is too long: {size}, and {limit}.")

    def _admits_prompt(self, prompt_tokens: int) -> bool:
        return self.prompt_tokens is None or prompt_tokens <= self.prompt_tokens


def most_tokens(body: bytes, *, has_tools: bool) -> int:
    """Return an upper bound on the tokens of a request that holds only text. No token is shorter than a byte."""
    prompt_bytes = len(body)
    if has_tools or not body.isascii():
        prompt_bytes *= _MAX_EXPANSION
    return prompt_bytes + _MAX_TEMPLATE_TOKENS


def is_far_below(reported_tokens: int, counted_tokens: int) -> bool:
    """Return whether an upstream reported so few tokens that it cannot have read the whole prompt."""
    return reported_tokens < _MIN_REPORTED_SHARE * counted_tokens - _REPORTED_SLACK_TOKENS
