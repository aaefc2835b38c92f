"""The structs that a reply made of choices is decoded into.

They declare only the safe fields, so whatever else a reply holds is never read.
"""

from typing import Annotated, Any, Generic, TypeVar

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from cachewall.dialects.json_values import Json
from cachewall.dialects.replies import ReplyContext
from cachewall.dialects.usage import ReportedCounts, Tokens, Usage

Index = Annotated[int, Meta(ge=0, lt=65536)]


class SparseStruct(Struct, omit_defaults=True, kw_only=True, gc=False):
    """A struct that is encoded without its empty fields, so that a null and an absent field look the same."""


def written_if_null() -> Any:
    """Return the default for a field of a `SparseStruct` that is encoded even when it is null."""
    return field(default_factory=type(None))  # msgspec omits no default that such a factory makes.


class _TopLogprob(Struct, gc=False):
    token: str
    logprob: float | None = None
    bytes: tuple[int, ...] | None = None  # The collector does not track a tuple of numbers.


class TokenLogprob(_TopLogprob):
    """One token of a reply, with its likeliest alternatives."""

    top_logprobs: list[_TopLogprob] | None = []


class Logprobs(SparseStruct):
    """Log probabilities in chat's form and in that of legacy completions. Some upstreams use either for both."""

    content: list[TokenLogprob] | None = None
    refusal: list[TokenLogprob] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float] | None] | None = None
    text_offset: list[int] | None = None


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


class Choice(SparseStruct, kw_only=True):
    """The fields that any choice may have, whole or in a chunk. `extras.py` declares what is in the extra ones."""

    index: Index = field(default_factory=int)  # so that 0 is written
    finish_reason: str | None = written_if_null()
    stop_reason: Any = None  # vLLM
    matched_stop: Any = None  # SGLang
    native_finish_reason: Any = None  # OpenRouter
    seed: Any = None  # Together
    content_filter_results: Any = None  # Azure, as are the next two
    content_filter_result: Any = None
    content_filter_offsets: Any = None
    # These two are read and never passed on.
    usage: UpstreamUsage | None = None  # Moonshot
    error: Any = None  # OpenRouter

    def has_extras(self) -> bool:
        """Return whether it has any of the fields that only some providers give."""
        return not (
            self.stop_reason is None
            and self.matched_stop is None
            and self.native_finish_reason is None
            and self.seed is None
            and self.content_filter_results is None
            and self.content_filter_result is None
            and self.content_filter_offsets is None
            and self.usage is None
            and self.error is None
        )


class _GroqExtension(SparseStruct):
    usage: UpstreamUsage | None = None
    error: Any = None  # why a stream was cut short


ChoiceType = TypeVar("ChoiceType", bound=Choice)


class UpstreamReply(Struct, Generic[ChoiceType], gc=False):
    """A whole reply, one chunk of a stream, or an error in place of either."""

    choices: list[ChoiceType] | None = None
    usage: UpstreamUsage | None = None
    x_groq: _GroqExtension | None = None
    error: Any = None
    object: Any = None
    # `extras.py` declares what is in these.
    citations: Any = None
    search_results: Any = None
    web_search: Any = None
    images: Any = None
    videos: Any = None
    related_questions: Any = None
    prompt_filter_results: Any = None
    moderation: Any = None

    def has_extras(self) -> bool:
        """Return whether it has any of the fields that only some providers give beside the choices."""
        return not (
            self.citations is None
            and self.search_results is None
            and self.web_search is None
            and self.images is None
            and self.videos is None
            and self.related_questions is None
            and self.prompt_filter_results is None
            and self.moderation is None
        )
