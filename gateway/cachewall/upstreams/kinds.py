"""What each kind of upstream supports. Adding a provider is adding a row."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True, eq=False)
class Kind:
    # The dialects that it speaks, each with the body field that partitions its cache. Without one, the marker does.
    dialects: Mapping[str, str | None]
    shared_by: str  # who else is on its cache
    hint_field: str | None = None  # a routing hint that partitions some of its models, so is always set
    owner_field: str | None = None
    forced: Mapping[str, Mapping[str, object]] = field(default_factory=dict)  # by dialect
    fields: frozenset[str] = frozenset()  # the optional fields of a dialect that it takes
    rejects: frozenset[str] = frozenset()  # the standard ones that it does not
    key_header: str = "authorization"
    headers: Mapping[str, str] = field(default_factory=dict)
    messages_prefix: str | None = None  # where the Messages API is, if not beside the rest
    self_hosted: bool = False
    health_path: str | None = None
    capacity: str | None = None  # how its limits are read, by a name in `capacity.READERS`
    tokenizer: str | None = None  # its tokenizing route, by a name in `counting.TOKENIZERS`
    counts: tuple[str, ...] = ()  # the dialects whose own counting route it has
    takes_system: bool = False  # It takes a system message even if the model's template has none.
    counts_media: bool = True  # Its counts include images and files, and not just their placeholders.
    steady_counts: bool = True  # It documents a count of the prompt that is the same on a hit and on a miss.
    renamed: Mapping[str, str] = field(default_factory=dict)  # request fields that it knows by another name
    keeps_order: bool = False  # See `dialects.forms.Rendering` for this and the next two.
    caches_at_breakpoints: bool = False
    drops_turns: bool = False
    plain_reasoning: bool = False  # Its `encrypted_content` is plain text.
    has_routers: bool = False  # A router may stand in front of it and answer in its place.
    least_cached_tokens: int = 1024  # the shortest prefix that it may cache; a probe tries up to four times this
    warm_sends: int = 1  # before a prefix hits
    cache_report: str = ""  # how to make it report cached tokens
    provider: str | None = None  # OpenTelemetry's name, where it has one


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _speaks(names: str, salt_field: str | None = None) -> dict[str, str | None]:
    return dict.fromkeys(names.split(), salt_field)


_ALL = "chat completions embeddings responses messages"
_OPENAI_DIALECTS = _speaks("chat completions embeddings responses")
_OPENAI = _names(
    """prompt_cache_key safety_identifier verbosity modalities prediction audio web_search_options background
    prompt_cache_breakpoint prompt_cache_options"""
)
_SAMPLING = _names("top_k min_p repetition_penalty")
_ENGINE = _SAMPLING | _names("min_tokens ignore_eos stop_token_ids skip_special_tokens reasoning_content reasoning")
_EVERY_CALLER = "every caller of the server"

KINDS: Mapping[str, Kind] = {
    "cachewall": Kind(
        dialects=_speaks("chat completions", "cache_salt"),
        shared_by="no other caller, unless it runs with --unsalted shared",
        owner_field="cache_owner",
        fields=_ENGINE - {"reasoning", "reasoning_content"},
        self_hosted=True,
        health_path="/readyz",
        capacity="cachewall",
        tokenizer="root",
        least_cached_tokens=16,
    ),
    "vllm": Kind(
        dialects=_speaks(_ALL, "cache_salt"),
        shared_by=_EVERY_CALLER,
        fields=_ENGINE,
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
        dialects=_speaks(_ALL, "cache_salt") | {"embeddings": None},
        shared_by=_EVERY_CALLER,
        fields=_ENGINE,
        self_hosted=True,
        health_path="/health",
        capacity="sglang",
        tokenizer="v1",
        counts=("messages",),
        least_cached_tokens=64,
        counts_media=False,
        has_routers=True,
        cache_report="start SGLang with --enable-cache-report",
    ),
    "llamacpp": Kind(
        dialects=_speaks(_ALL),
        shared_by=_EVERY_CALLER,
        # It would otherwise match cached text beyond the marker. A raw completion has no marker, so reuses nothing.
        forced={name: {"n_cache_reuse": 0} for name in ("chat", "responses", "messages")}
        | {"completions": {"cache_prompt": False}},
        fields=_names("top_k min_p ignore_eos reasoning_content reasoning_format"),
        headers={"connection": "close"},  # Some builds fail the request that follows a stream on its connection.
        self_hosted=True,
        health_path="/health",
        capacity="llamacpp",
        tokenizer="llamacpp",
        takes_system=True,
        counts=("messages", "responses"),
        least_cached_tokens=16,
    ),
    "ollama": Kind(
        dialects=_speaks(_ALL),
        shared_by="every caller of the model",
        fields=_names("reasoning"),
        self_hosted=True,
        health_path="/api/version",
        capacity="ollama",
        least_cached_tokens=16,
        renamed={"max_completion_tokens": "max_tokens"},
        drops_turns=True,
        plain_reasoning=True,
        cache_report="upgrade Ollama to a release that reports cached tokens",
    ),
    "openai": Kind(
        dialects=_OPENAI_DIALECTS,
        shared_by="the whole organisation",
        hint_field="prompt_cache_key",
        fields=_OPENAI,
        counts=("responses",),
        keeps_order=True,
        warm_sends=2,
    ),
    "azure": Kind(
        dialects=_OPENAI_DIALECTS,
        shared_by="the whole Azure subscription, across its resources and keys",
        fields=_OPENAI,
        key_header="api-key",
        keeps_order=True,
        warm_sends=3,
        provider="azure.ai.openai",
    ),
    "anthropic": Kind(
        dialects=_speaks("messages"),
        shared_by="the whole workspace",
        fields=_names("inference_geo compaction"),
        key_header="x-api-key",
        messages_prefix="/v1",
        counts=("messages",),
        keeps_order=True,
        caches_at_breakpoints=True,
    ),
    "gemini": Kind(
        dialects=_speaks("chat embeddings"),
        shared_by="the whole project",
        fields=_names("extra_content"),
        rejects=_names("frequency_penalty seed logit_bias logprobs top_logprobs"),
        warm_sends=2,
        provider="gcp.gemini",
    ),
    "deepseek": Kind(
        dialects={"chat": "user_id", "messages": "metadata.user_id"},
        shared_by="the whole account",
        fields=_names("reasoning_content thinking"),
        messages_prefix="/anthropic/v1",
        least_cached_tokens=256,
        warm_sends=2,
    ),
    "fireworks": Kind(
        dialects=_speaks("chat completions", "prompt_cache_isolation_key") | {"embeddings": None},
        shared_by="the whole account or deployment",
        fields=_SAMPLING | _names("ignore_eos reasoning_content prompt_cache_key prediction"),
        least_cached_tokens=256,
    ),
    "groq": Kind(
        dialects=_speaks("chat responses"),
        shared_by="the whole organisation",
        fields=_names("reasoning_format"),
        rejects=_names("logit_bias logprobs top_logprobs"),
    ),
    "together": Kind(
        dialects=_speaks("chat completions embeddings"),
        shared_by="the provider's fleet, with no boundary stated between its customers",
        fields=_SAMPLING | _names("reasoning reasoning_content"),
    ),
    "openrouter": Kind(
        dialects=_speaks(_ALL),
        shared_by="whoever shares OpenRouter's account at the provider that it picks",
        fields=_SAMPLING | _names("prompt_cache_key verbosity reasoning reasoning_details cache_control prediction"),
        warm_sends=2,
    ),
    "cloudflare": Kind(
        dialects=_speaks("chat embeddings responses"),
        shared_by="callers that the provider does not state",
        warm_sends=2,
    ),
    "generic": Kind(
        dialects=_speaks(_ALL),
        shared_by="callers that are not known",
        fields=_names("reasoning_content"),
        steady_counts=False,
    ),
}

_UNSAFE = {
    "sets the cache partition": """cache_salt cache_owner extra_key prompt_cache_key prompt_cache_isolation_key
        user_id nvext extra_body""",
    "replaces the prompt or reaches another request's engine state": """kv_transfer_params ec_transfer_params
        vllm_xargs input_ids input_embeds prompt_embeds prompt_token_ids disaggregated_params bootstrap_host
        bootstrap_port bootstrap_room kv_hints rid request_id session_id session_params id_slot cache_prompt
        n_cache_reuse context uuid""",
    "can move or cut off the front of the prompt": """chat_template chat_template_kwargs documents template raw
        truncate_prompt_tokens truncation_side truncation truncate shift n_keep n_discard prompt_truncate_len
        mm_processor_kwargs media_io_kwargs options""",
    "names a stored object": """previous_response_id conversation container file_id file_ids vector_store_ids
        data_sources cachedContent cached_content thread resumption diagnostics prompt_cache_options
        background_options storage_routing fallback_credit_token""",
    "runs code, loads weights or picks the hardware, the provider or the payer": """custom_logit_processor
        custom_params logits_processors lora lora_path lora_request keep_alive routed_dp_rank data_parallel_rank
        disagg_prefill_dp_rank priority models provider plugins billing_policy mcp_servers
        fallbacks workspace_id user_profile_id""",
    "switches on cache signals or echoes of the prompt": """return_* echo prompt_logprobs enable_response_messages
        verbose timings_per_token sse_ping_interval response_fields perf_metrics_in_response debug trace
        _debug_render_only""",
}

# Request fields that `allow_fields` may not name, each with the reason.
UNSAFE_FIELDS: Mapping[str, str] = {name: reason for reason, names in _UNSAFE.items() for name in names.split()}
