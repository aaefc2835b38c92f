"""What each kind of upstream supports. Adding a provider is adding a row."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Kind:
    # The dialects that it speaks, each with the body field that partitions its cache, if it has one.
    salt_fields: Mapping[str, str | None] = field(default_factory=dict)
    owner_field: str | None = None
    fields: frozenset[str] = frozenset()  # the optional fields of a dialect that it takes
    self_hosted: bool = False
    health_path: str | None = None
    provider: str | None = None  # OpenTelemetry's name, where it has one


_SALTED = {"chat": "cache_salt", "completions": "cache_salt"}
_ENGINE = frozenset(
    ["top_k", "min_p", "repetition_penalty", "min_tokens", "ignore_eos", "stop_token_ids", "skip_special_tokens"]
)

KINDS: Mapping[str, Kind] = {
    "cachewall": Kind(
        salt_fields=_SALTED, owner_field="cache_owner", fields=_ENGINE, self_hosted=True, health_path="/readyz"
    ),
    "vllm": Kind(salt_fields=_SALTED, fields=_ENGINE, self_hosted=True, health_path="/health"),
    "sglang": Kind(salt_fields=_SALTED, fields=_ENGINE, self_hosted=True, health_path="/health"),
    # Known by name, and not served: they speak no dialect.
    **dict.fromkeys(
        [
            "llamacpp",
            "ollama",
            "openai",
            "azure",
            "anthropic",
            "gemini",
            "deepseek",
            "fireworks",
            "groq",
            "together",
            "openrouter",
            "cloudflare",
            "generic",
        ],
        Kind(),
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
        disagg_prefill_dp_rank priority models provider plugins billing_policy mcp_servers""",
    "switches on cache signals or echoes of the prompt": """return_* echo prompt_logprobs enable_response_messages
        verbose timings_per_token sse_ping_interval response_fields perf_metrics_in_response debug trace
        _debug_render_only""",
}

# Request fields that `allow_fields` may not name, each with the reason.
UNSAFE_FIELDS: Mapping[str, str] = {name: reason for reason, names in _UNSAFE.items() for name in names.split()}
