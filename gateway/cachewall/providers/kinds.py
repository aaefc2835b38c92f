"""What each kind of upstream supports. Adding a provider is adding a row to `KINDS`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal, NamedTuple


class Rendering(NamedTuple):
    """What is known of how an upstream turns a request into a prompt. It decides where the marker must go."""

    keeps_order: bool = False  # It documents that the tools keep their order, and the turns follow the system text.
    caches_at_breakpoints: bool = False  # No cache entry ends but where the request asks for one.
    drops_turns: bool = False  # It shortens a conversation, and keeps only the system messages for sure.
    takes_system: bool = False  # It takes a system message even if the model's template has none.


@dataclass(frozen=True, kw_only=True, eq=False)
class Kind:
    """One provider or engine, as an upstream's `kind` names it."""

    # How its cache is partitioned.
    # The dialects that it speaks, each with the body field that takes the salt. Without one, the marker partitions.
    dialects: Mapping[str, str | None]
    default_dialects: frozenset[str] = frozenset()  # those of a model that names none; empty for all
    shared_by: str  # who else is on its cache, in words for the operator
    hint_field: str | None = None  # a routing hint that partitions some of its models, so is always set
    owner_field: str | None = None  # the body field that takes one tag for all of a tenant's partitions
    public_field: str | None = None  # the body field by which it splits off a public prefix itself
    rendering: Rendering = field(default_factory=Rendering)

    # What a request to it holds.
    fields: frozenset[str] = frozenset()  # the optional fields of a dialect that it takes
    rejects: frozenset[str] = frozenset()  # the standard fields that it does not take
    rejects_inside: frozenset[str] = frozenset()  # the keys below the top level that it does not take
    renamed: Mapping[str, str] = field(default_factory=dict)  # request fields that it knows by another name
    forced: Mapping[str, Mapping[str, object]] = field(default_factory=dict)  # fields always set, by dialect
    streams_schemas: bool = True  # It streams a reply that has a `response_format`.
    takes_no_effort: bool = False  # All its models take a reasoning effort of `none`.
    plain_reasoning: bool = False  # Its `encrypted_content` is plain text.

    # What its replies hold.
    reasoning_in_total: bool = False  # It counts reasoning only in `total_tokens`.
    stops_after_calls: bool = False  # Its streams always say `stop` where a whole reply says `tool_calls`.

    is_openai: bool = False  # It is OpenAI's own API, with its newest names and values.

    # How it is reached.
    key_header: str = "authorization"
    headers: Mapping[str, str] = field(default_factory=dict)  # sent with every request
    messages_prefix: str | None = None  # where the Messages API is, if not beside the rest
    betas: tuple[str, ...] | None = None  # patterns for those of Anthropic's that it takes, if it refuses others
    is_cloud: bool = False  # It has addresses of its own, and reads what a request names with the operator's rights.
    other_models: "OtherModels | None" = None  # that it serves in another way
    stores: Literal["openai", "anthropic"] | None = None  # whose API for files and batches it has
    self_hosted: bool = False
    health_path: str | None = None
    has_routers: bool = False  # A router may stand in front of it and answer in its place.
    provider: str | None = None  # OpenTelemetry's name, where it has one

    # How its limits and a prompt's size are found.
    capacity: str | None = None  # how its limits are read, by a name in `capacity.READERS`
    tokenizer: str | None = None  # its tokenizing route, by a name that `TokenCounter.tokenize` knows
    tokenizer_fields: tuple[str, ...] = ()  # the further fields of a chat that this route takes, and prints
    counts: tuple[str, ...] = ()  # the dialects whose own counting route it has
    counts_only_some: bool = False  # Its counting route refuses some models, for which a tenant gets an estimate.
    counts_media: bool = True  # Its counts include images and files, and not just their placeholders.
    steady_counts: bool = True  # It documents a count of the prompt that is the same on a hit and on a miss.
    refuses_long_output: bool = False  # It is known to refuse an output limit that the context has no room for.
    refuses_long_prompt: bool = True  # If hosted, it refuses a prompt over its context, and does not cut it.
    least_thinking_tokens: int = 1024  # the smallest thinking budget that it takes

    # What a probe must know of its cache.
    least_cached_tokens: int = 1024  # the shortest prefix that it may cache; a probe tries up to four times this
    cache_seconds: int = 86400  # how long it keeps an unused prefix, as a rule at most, unless asked for longer
    warm_sends: int = 1  # how often a prefix must be sent before it hits
    cache_report: str = ""  # advice on how to make it report cached tokens


class OtherModels(NamedTuple):
    """The models that a cloud serves beside Claude. They have other dialects, and another cache."""

    names: str  # a pattern that matches the start of their names
    kind: Kind


def _names(text: str) -> frozenset[str]:
    """Return a set of field names, which are separated by spaces."""
    return frozenset(text.split())


def _speaks(dialect_names: str, salt_field: str | None = None) -> dict[str, str | None]:
    """Return a kind's `dialects`, all with the same field for the salt. The names are separated by spaces."""
    return dict.fromkeys(dialect_names.split(), salt_field)


_TEXT_DIALECTS = "chat completions embeddings responses messages"
_OPENAI_DIALECTS = _speaks("chat completions embeddings responses transcriptions speech images")
_OPENAI_FIELDS = _names(
    """prompt_cache_key safety_identifier verbosity modalities prediction audio web_search_options background
    prompt_cache_breakpoint prompt_cache_options prompt_cache_retention store metadata"""
)
_SAMPLING_FIELDS = _names("top_k min_p repetition_penalty")
_BACKEND_FIELDS = _SAMPLING_FIELDS | _names("min_tokens ignore_eos stop_token_ids skip_special_tokens")
_REASONING_FIELDS = _names("reasoning reasoning_content reasoning_details index include_reasoning thinking")
_TEMPLATE_FIELDS = _names("chat_template_kwargs add_generation_prompt continue_final_message")
_ENGINE_FIELDS = (
    _BACKEND_FIELDS
    | _REASONING_FIELDS
    | _TEMPLATE_FIELDS
    | _names(
        """length_penalty spaces_between_special_tokens add_special_tokens include_stop_str_in_output no_stop_trim
        repetition_detection watermarking separate_reasoning modalities audio"""
    )
)
_LLAMACPP_FIELDS = _names(
    """top_k min_p typical_p top_n_sigma repeat_penalty repeat_last_n mirostat mirostat_tau mirostat_eta dynatemp_range
    dynatemp_exponent dry_multiplier dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers
    xtc_probability xtc_threshold min_keep samplers ignore_eos reasoning_content reasoning_format
    thinking_budget_tokens parse_tool_calls n_predict"""
)
_LLAMACPP_RENAMED = {"n_predict": "max_tokens"}  # so that the door and the limits see it
_OUTPUT_FIELDS = _names("verbosity modalities audio image_config prediction web_search_options")
# Of Mistral, Perplexity, Qwen, MiniMax and others that have no row of their own.
_OTHER_PROVIDERS_FIELDS = _names(
    """random_seed prompt_mode top_a enable_thinking thinking_budget enable_search reasoning_split reasoning_history
    return_citations return_images return_videos return_related_questions extra_content store prompt_cache_retention"""
)
_EVERY_CALLER = "every caller of the server"

_CLAUDE = Kind(
    dialects=_speaks("messages"),
    shared_by="the whole workspace",
    fields=_names("compaction"),
    refuses_long_output=True,
    counts=("messages",),
    rendering=Rendering(keeps_order=True, caches_at_breakpoints=True),
    cache_seconds=300,
)
_GEMINI = Kind(
    dialects=_speaks("chat embeddings images"),
    shared_by="the whole project",
    fields=_names("extra_content modalities audio web_search_options"),
    rejects=_names("frequency_penalty seed logit_bias logprobs top_logprobs"),
    reasoning_in_total=True,
    stops_after_calls=True,
    warm_sends=2,
    provider="gcp.gemini",
)
_CLOUD_BETAS = (
    "compact-*",
    "computer-use-*",
    "context-1m-*",
    "context-management-*",
    "dangerous-tool-use-*",
    "interleaved-thinking-*",
    "thinking-binding-controls-*",
    "thinking-display-updates-*",
    "token-counting-*",
    "tool-search-tool-*",
)
_WHOLE_AWS_ACCOUNT = "at least the whole AWS account in that region"
_NOT_CLAUDE = "(?!.*(anthropic|claude))"

KINDS: Mapping[str, Kind] = {
    "cachewall": Kind(
        dialects=_speaks("chat completions embeddings", salt_field="cache_salt"),
        default_dialects=_names("chat completions"),  # A model either generates or embeds.
        shared_by="no other caller, unless it runs with --unsalted shared",
        owner_field="cache_owner",
        public_field="cache_public",
        fields=_BACKEND_FIELDS | _names("chat_template_kwargs reasoning reasoning_content"),
        rejects_inside=_names(
            """annotations images executed_tools thinking_blocks reasoning_text reasoning_opaque
            provider_specific_fields phase"""
        ),
        takes_no_effort=True,
        self_hosted=True,
        health_path="/readyz",
        capacity="cachewall",
        tokenizer="root",
        tokenizer_fields=("reasoning_effort", "reasoning", "functions"),
        least_cached_tokens=16,
    ),
    "vllm": Kind(
        dialects=_speaks(f"{_TEXT_DIALECTS} rerank", salt_field="cache_salt") | _speaks("transcriptions"),
        shared_by=_EVERY_CALLER,
        fields=_ENGINE_FIELDS,
        self_hosted=True,
        health_path="/health",
        capacity="vllm",
        tokenizer="root",
        counts=("messages",),
        least_cached_tokens=64,
        has_routers=True,
        cache_report="start vLLM with --enable-prompt-tokens-details",
    ),
    "sglang": Kind(
        dialects=_speaks(_TEXT_DIALECTS, salt_field="cache_salt") | _speaks("embeddings rerank"),
        shared_by=_EVERY_CALLER,
        fields=_ENGINE_FIELDS,
        self_hosted=True,
        health_path="/health",
        capacity="sglang",
        refuses_long_output=True,
        tokenizer="v1",
        counts=("messages",),
        least_cached_tokens=64,
        counts_media=False,
        has_routers=True,
        cache_report="start SGLang with --enable-cache-report",
    ),
    "llamacpp": Kind(
        dialects=_speaks(f"{_TEXT_DIALECTS} rerank"),
        shared_by=_EVERY_CALLER,
        # It would otherwise match cached text beyond the marker. A raw completion has no marker, so reuses nothing.
        forced={
            "chat": {"n_cache_reuse": 0},
            "responses": {"n_cache_reuse": 0},
            "messages": {"n_cache_reuse": 0},
            "completions": {"cache_prompt": False},
        },
        fields=_LLAMACPP_FIELDS | _TEMPLATE_FIELDS,
        renamed=_LLAMACPP_RENAMED,
        headers={"connection": "close"},  # Some builds fail the request that follows a stream on its connection.
        self_hosted=True,
        health_path="/health",
        capacity="llamacpp",
        least_thinking_tokens=1,
        tokenizer="llamacpp",
        rendering=Rendering(takes_system=True),
        counts=("messages", "responses"),
        least_cached_tokens=16,
    ),
    "ollama": Kind(
        dialects=_speaks(_TEXT_DIALECTS),
        shared_by="every caller of the model",
        fields=_names("reasoning"),
        self_hosted=True,
        health_path="/api/version",
        capacity="ollama",
        least_thinking_tokens=1,
        least_cached_tokens=16,
        renamed={"max_completion_tokens": "max_tokens"},
        rendering=Rendering(drops_turns=True),
        plain_reasoning=True,
        cache_report="upgrade Ollama to a release that reports cached tokens",
    ),
    "openai": Kind(
        dialects=_OPENAI_DIALECTS | _speaks("moderations"),
        is_openai=True,
        shared_by="the whole organisation",
        hint_field="prompt_cache_key",
        stores="openai",
        fields=_OPENAI_FIELDS,
        counts=("responses",),
        rendering=Rendering(keeps_order=True),
        cache_seconds=3600,
        warm_sends=2,
    ),
    "azure": Kind(
        dialects=_OPENAI_DIALECTS,
        is_openai=True,
        shared_by="the whole Azure subscription, across its resources and keys",
        fields=_OPENAI_FIELDS,
        key_header="api-key",
        stores="openai",
        rendering=Rendering(keeps_order=True),
        cache_seconds=3600,
        warm_sends=3,
        provider="azure.ai.openai",
    ),
    "anthropic": replace(
        _CLAUDE,
        fields=_names("inference_geo compaction"),
        key_header="x-api-key",
        messages_prefix="/v1",
        stores="anthropic",
    ),
    "bedrock": replace(
        _CLAUDE,
        shared_by=_WHOLE_AWS_ACCOUNT,
        betas=(*_CLOUD_BETAS, "effort-*", "fine-grained-tool-streaming-*", "mid-conversation-*"),
        counts_only_some=True,
        is_cloud=True,
        warm_sends=3,  # A profile that spans regions may miss on a repeat.
        provider="aws.bedrock",
        other_models=OtherModels(
            _NOT_CLAUDE + r"(.*/)?[\w-]+\.",  # such as openai.gpt-oss-120b-1:0
            Kind(
                dialects=_speaks("chat responses"),
                default_dialects=_names("chat"),  # Only some of them take Responses.
                shared_by=_WHOLE_AWS_ACCOUNT,
                fields=_REASONING_FIELDS,
                is_cloud=True,
                steady_counts=False,
                warm_sends=3,
                provider="aws.bedrock",
            ),
        ),
    ),
    "vertex": replace(
        _CLAUDE,
        shared_by="at least the whole Google Cloud project",
        betas=(*_CLOUD_BETAS, "inline-tools-*", "per-turn-control-*", "web-search-*"),
        is_cloud=True,
        warm_sends=2,
        provider="gcp.vertex_ai",
        other_models=OtherModels(
            _NOT_CLAUDE + r"(gemini|gemma|.*/)",  # such as gemini-2.5-flash or meta/llama-3.3-70b-instruct-maas
            replace(
                _GEMINI, dialects=_speaks("chat"), is_cloud=True, least_cached_tokens=2048, provider="gcp.vertex_ai"
            ),
        ),
    ),
    "gemini": _GEMINI,
    "deepseek": Kind(
        dialects={"chat": "user_id", "messages": "metadata.user_id"},
        shared_by="the whole account",
        fields=_names("reasoning_content thinking index"),
        messages_prefix="/anthropic/v1",
        least_cached_tokens=256,
        warm_sends=2,
    ),
    "fireworks": Kind(
        dialects=_speaks("chat completions", salt_field="prompt_cache_isolation_key") | _speaks("embeddings rerank"),
        shared_by="the whole account or deployment",
        fields=_SAMPLING_FIELDS
        | _names(
            """ignore_eos typical_p mirostat_lr mirostat_target reasoning_content reasoning_history thinking
            safe_tokenization prompt_cache_key prediction metadata index"""
        ),
        least_cached_tokens=256,
    ),
    "groq": Kind(
        dialects=_speaks("chat responses transcriptions speech"),
        streams_schemas=False,
        cache_seconds=7200,
        shared_by="the whole organisation",
        fields=_names(
            "reasoning reasoning_format include_reasoning documents citation_options disable_tool_validation"
        ),
        rejects=_names("logit_bias logprobs top_logprobs"),
    ),
    "together": Kind(
        dialects=_speaks("chat completions embeddings rerank transcriptions speech images"),
        shared_by="the provider's fleet, with no boundary stated between its customers",
        fields=_SAMPLING_FIELDS | _names("reasoning reasoning_content chat_template_kwargs index"),
    ),
    "openrouter": Kind(
        dialects=_speaks(_TEXT_DIALECTS),
        shared_by="whoever shares OpenRouter's account at the provider that it picks",
        refuses_long_prompt=False,
        fields=_SAMPLING_FIELDS
        | _REASONING_FIELDS
        | _OUTPUT_FIELDS
        | _names(
            """top_a prompt_cache_key prompt_cache_options prompt_cache_breakpoint session_id cache_control metadata
            prompt_cache_retention plugins chat_template_kwargs extra_content"""
        ),
        warm_sends=2,
    ),
    "cloudflare": Kind(
        dialects=_speaks("chat embeddings responses"),
        shared_by="callers that the provider does not state",
        refuses_long_prompt=False,
        fields=_SAMPLING_FIELDS | _names("reasoning reasoning_content chat_template_kwargs"),
        warm_sends=2,
    ),
    "generic": Kind(
        dialects=_speaks(f"{_TEXT_DIALECTS} moderations rerank transcriptions speech images"),
        shared_by="callers that are not known",
        fields=_ENGINE_FIELDS | _LLAMACPP_FIELDS | _OUTPUT_FIELDS | _OTHER_PROVIDERS_FIELDS,
        renamed=_LLAMACPP_RENAMED,
        steady_counts=False,
        refuses_long_prompt=False,
    ),
}


def kind_serving(name: str, model: str, dialect_names: frozenset[str]) -> Kind:
    """Return a kind as it serves one model: with only these of its dialects, or with its usual ones if none is named.

    On a cloud, the dialects say whether the model is Claude. If there are none, its name does.
    """
    kind = KINDS[name]
    if kind.other_models:
        if dialect_names:
            is_other = dialect_names.isdisjoint(kind.dialects)
        else:
            is_other = re.match(kind.other_models.names, model, re.IGNORECASE) is not None
        if is_other:
            kind = kind.other_models.kind
    return _speaking_only(kind, dialect_names or kind.default_dialects)


@cache
def _speaking_only(kind: Kind, dialect_names: frozenset[str]) -> Kind:
    if not dialect_names:
        return kind
    dialects = {name: salt_field for name, salt_field in kind.dialects.items() if name in dialect_names}
    return replace(kind, dialects=dialects)
