"""The `usage` of the Responses API, as an upstream reports it and as a tenant sees it."""

from msgspec import Struct

from cachewall.dialects.json_values import Json
from cachewall.dialects.replies import ReplyContext
from cachewall.dialects.usage import ReportedCounts, Tokens, Usage


class _CacheWriteDetails(Struct):
    ttl_12h_tokens: Tokens | None = None


class _InputDetails(Struct):
    cached_tokens: Tokens | None = None
    cache_write_tokens: Tokens | None = None
    cache_write_tokens_details: _CacheWriteDetails | None = None


class _OutputDetails(Struct):
    reasoning_tokens: Tokens | None = None


class ResponseUsage(Struct):
    """The usage of a response."""

    input_tokens: Tokens = 0  # with reads and writes
    output_tokens: Tokens = 0
    total_tokens: Tokens | None = None
    reasoning_tokens: Tokens | None = None  # where some engines put it
    input_tokens_details: _InputDetails | None = None
    output_tokens_details: _OutputDetails | None = None

    def true_counts(self, context: ReplyContext) -> Usage:
        """Return the counts for the operator's books."""
        input_details = self.input_tokens_details or _InputDetails()
        write_details = input_details.cache_write_tokens_details or _CacheWriteDetails()
        reported = ReportedCounts(
            prompt=self.input_tokens,
            read=input_details.cached_tokens or 0,
            written=input_details.cache_write_tokens or 0,
            written_long=write_details.ttl_12h_tokens or 0,
            output=self.output_tokens,
            reasoning=self._reasoning_tokens(),
            total=self.total_tokens or 0,
        )
        return reported.counted_once(context.total_terms)

    def for_tenant(self, context: ReplyContext) -> Json:
        """Return the `usage` that the tenant may see."""
        counts = self.true_counts(context)
        prompt_tokens = context.shown_prompt_tokens(counts.prompt)
        cache_counts = {"cached_tokens": 0, "cache_write_tokens": 0}
        if context.show_cache:
            cache_counts = {"cached_tokens": counts.cache_read, "cache_write_tokens": counts.written}
        return {
            "input_tokens": prompt_tokens,
            "input_tokens_details": cache_counts,
            "output_tokens": counts.output,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens()},
            "total_tokens": prompt_tokens + counts.output,
        }

    def _reasoning_tokens(self) -> int:
        output_details = self.output_tokens_details or _OutputDetails()
        return output_details.reasoning_tokens or self.reasoning_tokens or 0
