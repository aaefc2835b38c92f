"""The door: nothing longer than the upstream can really hold is sent to it."""

from typing import NamedTuple

_MAX_TEMPLATE_TOKENS = 1024  # the most that a chat template adds of its own
_MAX_EXPANSION = 4  # by Unicode normalization, and of a tool's schema once it is indented
_DOUBTFUL_ROOM_DIVISOR = 8  # A prompt that may or may not fit gets this part of the room that it may leave.

# An upstream's count may fall short of the gateway's by this share, and then by this many tokens.
_MIN_REPORTED_SHARE = 0.8
_REPORTED_SLACK_TOKENS = 32


class PromptRange(NamedTuple):
    """The tokens of a prompt, as the door takes them. The two figures differ only for an estimate."""

    least: int  # It is admitted by this.
    most: int  # Its output gets the room that this leaves.
    is_known: bool = False  # It is the upstream's or a tokenizer's count of all of the prompt.


class Overflow(NamedTuple):
    """The numbers behind the refusal of a request that is too long."""

    prompt_tokens: int
    output_tokens: int
    limit_tokens: int

    @property
    def is_prompt_alone(self) -> bool:
        """Whether the prompt is over the limit even with no output."""
        return self.prompt_tokens > self.limit_tokens


class Door(NamedTuple):
    """The limits on a request's size. None means that there is no limit."""

    total_tokens: int | None = None  # the prompt and the output asked for
    prompt_tokens: int | None = None
    refused_beyond: int | None = None  # the total beyond which the upstream refuses, and does not cut the output
    is_capped: bool = False  # A probe has found that the upstream misreads long prompts.

    @property
    def limits(self) -> list[int]:
        """Those of the two limits that are set."""
        return [limit for limit in (self.total_tokens, self.prompt_tokens) if limit]

    def narrowed(self, prompt_tokens: int | None) -> "Door":
        """Return this door with one more limit on the prompt, if one is given."""
        if not prompt_tokens:
            return self
        if self.prompt_tokens:
            prompt_tokens = min(prompt_tokens, self.prompt_tokens)
        return self._replace(prompt_tokens=prompt_tokens)

    def admits(self, prompt_tokens: int, output_tokens: int) -> bool:
        """Return whether a request of this size is within both limits as it is."""
        fits_total = self.total_tokens is None or prompt_tokens + output_tokens <= self.total_tokens
        return fits_total and (self.prompt_tokens is None or prompt_tokens <= self.prompt_tokens)

    def overflow(self, prompt: PromptRange, output_tokens: int, least_output_tokens: int) -> Overflow | None:
        """Return why a request is refused, or None if it may pass with an output that is cut to `output_room`.

        The output cannot be cut below `least_output_tokens`.
        """
        if not self.admits(prompt.least, 0):
            return Overflow(prompt.least, output_tokens, min(self.limits))
        if self.total_tokens is None:
            return None
        upstream_refuses = False
        if prompt.is_known and self.refused_beyond:
            upstream_refuses = prompt.least + output_tokens > self.refused_beyond
        if upstream_refuses or not self.admits(prompt.least, least_output_tokens):
            return Overflow(prompt.least, output_tokens, self.total_tokens)
        return None

    def output_room(self, prompt: PromptRange) -> int | None:
        """Return the most output that an admitted prompt may have. None means that there is no limit."""
        if self.total_tokens is None:
            return None
        sure_room = self.total_tokens - prompt.most
        possible_room = self.total_tokens - prompt.least
        return max(sure_room, possible_room // _DOUBTFUL_ROOM_DIVISOR)


def most_tokens(body: bytes, *, has_tools: bool) -> int:
    """Return an upper bound on the tokens of a request that holds only text. No token is shorter than a byte."""
    prompt_bytes = len(body)
    if has_tools or not body.isascii():
        prompt_bytes *= _MAX_EXPANSION
    return prompt_bytes + _MAX_TEMPLATE_TOKENS


def is_far_below(reported_tokens: int, counted_tokens: int) -> bool:
    """Return whether an upstream reported so few tokens that it cannot have read the whole prompt."""
    return reported_tokens < _MIN_REPORTED_SHARE * counted_tokens - _REPORTED_SLACK_TOKENS
