"""The structs that a reply made of choices is decoded into.

They declare only the safe fields, so whatever else a reply holds is never read.
"""

from typing import Annotated, Any, Generic, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import replace

from cachewall.dialects.json_values import Json
from cachewall.dialects.replies import ReplyContext
from cachewall.dialects.usage import ReportedCounts, Tokens, Usage

Index = Annotated[int, Meta(ge=0, lt=65536)]


class SparseStruct(Struct, omit_defaults=True, kw_only=True, gc=False):
    """A struct that is encoded without its empty fields, so that a null and an absent field look the same."""


class Choice(Struct, kw_only=True, gc=False):
    """The fields that every choice has, whole or in a chunk."""

    index: Index = 0
    finish_reason: str | None = None


class _PromptDetails(SparseStruct):
    cached_tokens: Tokens | None = None
    cache_write_tokens: Tokens | None = None
    created_cache_tokens: Tokens | None = None
    audio_tokens: Tokens | None = None
    image_tokens: Tokens | None = None
    text_tokens: Tokens | None = None


class _OutputDetails(SparseStruct):
    reasoning_tokens: Tokens | None = None
    audio_tokens: Tokens | None = None
    image_tokens: Tokens | None = None
    text_tokens: Tokens | None = None
    accepted_prediction_tokens: Tokens | None = None
    rejected_prediction_tokens: Tokens | None = None


class UpstreamUsage(SparseStruct):
    """A reply's `usage`, with each of the places where upstreams report cached tokens and reasoning."""

    prompt_tokens: Tokens | None = None
    completion_tokens: Tokens | None = None
    total_tokens: Tokens | None = None
    prompt_tokens_details: _PromptDetails | None = None
    completion_tokens_details: _OutputDetails | None = None
    reasoning_tokens: Tokens | None = None  # SGLang, Perplexity
    prompt_cache_hit_tokens: Tokens | None = None  # DeepSeek
    cached_tokens: Tokens | None = None  # Together
    cache_read_input_tokens: Tokens | None = None  # those that serve Claude in this dialect
    cache_creation_input_tokens: Tokens | None = None

    def true_counts(self, context: ReplyContext) -> Usage:
        """Return the counts for the operator's books."""
        details = self.prompt_tokens_details or _PromptDetails()
        output_details = self.completion_tokens_details or _OutputDetails()
        read = details.cached_tokens or self.prompt_cache_hit_tokens or self.cached_tokens
        written = details.cache_write_tokens or details.created_cache_tokens
        reported = ReportedCounts(
            prompt=self.prompt_tokens or 0,
            read=read or self.cache_read_input_tokens or 0,
            written=written or self.cache_creation_input_tokens or 0,
            output=self.completion_tokens or 0,
            reasoning=output_details.reasoning_tokens or self.reasoning_tokens or 0,
            total=self.total_tokens or 0,
        )
        return reported.counted_once(context.total_terms)

    def for_tenant(self, context: ReplyContext, counts: Usage) -> Json:
        """Return the `usage` that the tenant may see. `counts` are the true ones."""
        prompt_tokens = context.shown_prompt_tokens(counts.prompt)
        usage: Json = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": counts.output,
            "total_tokens": prompt_tokens + counts.output,
        }
        if context.show_cache:  # Some upstreams leave hits out of the counts by modality too.
            details = self.prompt_tokens_details or _PromptDetails()
            usage["prompt_tokens_details"] = replace(details, cached_tokens=counts.cache_read)
        if self.completion_tokens_details:
            usage["completion_tokens_details"] = self.completion_tokens_details
        if self.reasoning_tokens:
            usage["reasoning_tokens"] = self.reasoning_tokens
        return usage


class _GroqExtension(SparseStruct):
    usage: UpstreamUsage | None = None


ChoiceType = TypeVar("ChoiceType", bound=Choice)


class UpstreamReply(Struct, Generic[ChoiceType], gc=False):
    """A whole reply, one chunk of a stream, or an error in place of either."""

    choices: list[ChoiceType] | None = None
    usage: UpstreamUsage | None = None
    x_groq: _GroqExtension | None = None
    error: Any = None
    object: Any = None
