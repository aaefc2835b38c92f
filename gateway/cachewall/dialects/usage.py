"""The token counts of a reply, in one form for all dialects."""

from operator import add
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Struct

Tokens = Annotated[int, msgspec.Meta(ge=0, le=2**32)]  # a count as an upstream may report it

BYTES_PER_TOKEN = 4  # for a rough estimate of output that the upstream has not counted yet


class Usage(NamedTuple):
    """The upstream's true token counts. Each token is in exactly one of them."""

    uncached: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cache_write_long: int = 0  # for the longer of a provider's two lifetimes
    output: int = 0

    @classmethod
    def from_totals(cls, *, prompt: int, read: int, written: int, written_long: int = 0, output: int) -> "Usage":
        """Split counts that overlap: `prompt` includes reads and writes, and `written` includes the long ones."""
        if read > prompt:  # This upstream leaves its hits out of the prompt's count.
            prompt += read
        written = min(written, prompt - read)
        written_long = min(written_long, written)
        return cls(
            uncached=prompt - read - written,
            cache_read=read,
            cache_write=written - written_long,
            cache_write_long=written_long,
            output=output,
        )

    @property
    def prompt(self) -> int:
        """All tokens of the prompt, cached or not."""
        return self.uncached + self.cache_read + self.cache_write + self.cache_write_long

    @property
    def written(self) -> int:
        """The tokens written to the cache, for either lifetime."""
        return self.cache_write + self.cache_write_long

    def plus(self, other: "Usage") -> "Usage":
        """Return the sum of two usages, count by count."""
        return Usage._make(map(add, self, other))


class Units(NamedTuple):
    """What a request used beside tokens. It is a stored format: a new field goes last, with a default."""

    audio_seconds: int = 0  # transcribed
    characters: int = 0  # spoken
    images: int = 0  # generated
    documents: int = 0  # reranked

    def plus(self, other: "Units") -> "Units":
        """Return the sum, unit by unit."""
        if other is NO_UNITS:
            return self
        return Units._make(map(add, self, other))


NO_UNITS = Units()


class TotalTerms(Struct, frozen=True):
    """What may be in one reply's total count, beside the prompt and the output that the upstream reports."""

    only_reasoning: bool = False  # The provider defines its total so.
    # The most tokens that the prompt can have, if the upstream may leave a hit out of its count and not say so.
    most_prompt_tokens: float = 0


class ReportedCounts(Struct, frozen=True):
    """Counts as an upstream reports them. Providers differ on which of them include which others."""

    prompt: int
    read: int
    written: int
    output: int
    reasoning: int
    total: int
    written_long: int = 0

    def counted_once(self, terms: TotalTerms) -> Usage:
        """Return the usage with each token in one count, and reasoning in the output."""
        prompt = self.prompt + self._cached_outside_prompt(terms)
        output = self.output
        if self.reasoning > output:  # It cannot be a part of the output's count.
            output += self.reasoning

        rest = self.total - prompt - output
        if rest > 0 and self._is_reasoning(rest, prompt, terms):
            output += rest
        elif rest > 0:
            prompt += rest
        return Usage.from_totals(
            prompt=prompt, read=self.read, written=self.written, written_long=self.written_long, output=output
        )

    def _cached_outside_prompt(self, terms: TotalTerms) -> int:
        """Return the reported reads and writes that the prompt's count leaves out."""
        rest = self.total - self.prompt - self.output
        cached = self.read + self.written
        if cached > self.prompt and rest >= cached:
            return cached
        if self.read > self.prompt:
            return self.read
        if rest > 0 and rest != self.reasoning and not terms.only_reasoning:
            for outside in (cached, self.read):
                if outside in (rest, rest - self.reasoning):
                    return outside
        return 0

    def _is_reasoning(self, rest: int, prompt: int, terms: TotalTerms) -> bool:
        """Return whether the tokens that only the total has were generated.

        A tenant sees the output's count, so a hit must never get into it. The test for that uses only counts that are
        the same on a hit and on a miss.
        """
        if not prompt:  # The upstream does not report it apart.
            return False
        if terms.only_reasoning or rest == self.reasoning or not terms.most_prompt_tokens:
            return True
        return self.total - self.output - self.reasoning > terms.most_prompt_tokens
