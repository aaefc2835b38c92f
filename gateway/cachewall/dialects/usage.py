"""The token counts of a reply, in one form for all dialects."""

from typing import Annotated, NamedTuple

import msgspec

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
        return Usage(*(left + right for left, right in zip(self, other, strict=True)))
