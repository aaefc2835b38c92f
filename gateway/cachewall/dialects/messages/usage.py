"""The `usage` of the Messages API, as an upstream reports it and as a tenant sees it."""

import msgspec
from msgspec import Struct

from cachewall.dialects.json_values import Json
from cachewall.dialects.replies import ReplyContext
from cachewall.dialects.usage import ReportedCounts, Tokens, Usage


class _CacheCreation(Struct):
    ephemeral_1h_input_tokens: Tokens | None = None


class _OutputDetails(Struct):
    thinking_tokens: Tokens = 0


class _ServerToolUse(Struct):
    web_search_requests: Tokens = 0
    web_fetch_requests: Tokens = 0


class MessageUsage(Struct):
    """The usage of a message, or of one of the iterations that made it."""

    input_tokens: Tokens | None = None  # without reads and writes
    cache_read_input_tokens: Tokens | None = None
    cache_creation_input_tokens: Tokens | None = None
    cache_creation: _CacheCreation | None = None
    output_tokens: Tokens | None = None
    output_tokens_details: _OutputDetails | None = None
    total_tokens: Tokens | None = None  # These two come from other providers that speak this dialect.
    reasoning_tokens: Tokens | None = None
    server_tool_use: _ServerToolUse | None = None
    iterations: "list[MessageUsage] | None" = None
    type: str | None = None  # of an iteration

    def updated_by(self, later: "MessageUsage") -> "MessageUsage":
        """Return this usage with each field replaced that a later event of the stream gives."""
        changes = {name: value for name, value in msgspec.structs.asdict(later).items() if value is not None}
        return msgspec.structs.replace(self, **changes)

    def true_counts(self, context: ReplyContext) -> Usage:
        """Return the counts for the operator's books. Compaction is billed beside the message's own counts."""
        counts = self._own_counts(context)
        for iteration in self.iterations or ():
            if iteration.type == "compaction":
                counts = counts.plus(iteration._own_counts(context))
        return counts

    def for_tenant(self, context: ReplyContext) -> Json:
        """Return the `usage` that the tenant may see."""
        counts = self._own_counts(context)
        if not context.show_cache:
            counts = Usage(uncached=context.shown_prompt_tokens(counts.prompt), output=counts.output)
        usage: Json = {
            "input_tokens": counts.uncached,
            "cache_creation_input_tokens": counts.written,
            "cache_read_input_tokens": counts.cache_read,
            "output_tokens": counts.output,
        }
        if self.output_tokens_details:
            usage["output_tokens_details"] = self.output_tokens_details
        if self.server_tool_use:
            usage["server_tool_use"] = self.server_tool_use
        return usage

    def _own_counts(self, context: ReplyContext) -> Usage:
        uncached = self.input_tokens or 0
        read = self.cache_read_input_tokens or 0
        written = self.cache_creation_input_tokens or 0
        cache_creation = self.cache_creation or _CacheCreation()
        output_details = self.output_tokens_details or _OutputDetails()
        reported = ReportedCounts(
            prompt=uncached + read + written,
            read=0,  # This dialect leaves no doubt about where reads and writes are counted.
            written=0,
            output=self.output_tokens or 0,
            reasoning=output_details.thinking_tokens or self.reasoning_tokens or 0,
            total=self.total_tokens or 0,
        )
        counts = reported.counted_once(context.total_terms)
        return Usage.from_totals(
            prompt=counts.prompt,
            read=read,
            written=written,
            written_long=cache_creation.ephemeral_1h_input_tokens or 0,
            output=counts.output,
        )
