"""The request fields that an operator may not let through with `allow_fields`, since each would open a wall."""

from collections.abc import Mapping

# Each reason completes a sentence that starts with the field's name. `return_*` stands for all that start so.
_NAMES_BY_REASON = {
    "sets the cache partition": """cache_salt cache_owner cache_public extra_key prompt_cache_key
        prompt_cache_isolation_key user_id nvext""",
    "replaces the prompt or reaches another request's engine state": """kv_transfer_params ec_transfer_params
        vllm_xargs input_ids input_embeds prompt_embeds prompt_token_ids disaggregated_params bootstrap_host
        bootstrap_port bootstrap_room kv_hints rid request_id session_id session_params id_slot cache_prompt
        n_cache_reuse context uuid""",
    "can move or cut off the front of the prompt": """chat_template template raw truncate_prompt_tokens
        truncation_side truncation truncate shift n_keep n_discard prompt_truncate_len options""",
    "names a stored object": """previous_response_id conversation container file_id file_ids vector_store_ids
        data_sources cachedContent cached_content thread resumption diagnostics prompt_cache_options
        background_options storage_routing fallback_credit_token""",
    "runs code, loads files or acts for another part of the account": """custom_logit_processor logits_processors
        lora_request mcp_servers workspace_id user_profile_id""",
    "switches on cache signals or echoes of the prompt": """return_* echo prompt_logprobs enable_response_messages
        verbose timings_per_token sse_ping_interval response_fields perf_metrics_in_response debug trace
        _debug_render_only""",
}

# These ask a search for its sources, and for nothing about the prompt or the cache.
_SAFE_RETURN_FIELDS = ("return_citations", "return_images", "return_videos", "return_related_questions")


def _reasons_by_name() -> dict[str, str]:
    reasons = {}
    for reason, names in _NAMES_BY_REASON.items():
        for name in names.split():
            reasons[name] = reason
    return reasons


# Each unsafe field, with the reason.
UNSAFE_FIELDS: Mapping[str, str] = _reasons_by_name()


def why_unsafe(name: str) -> str | None:
    """Return how a field would open a wall, or None if it is not known to."""
    if name.startswith("return_") and name not in _SAFE_RETURN_FIELDS:
        return UNSAFE_FIELDS["return_*"]
    return UNSAFE_FIELDS.get(name)
