"""A small model of each family: the start of its class names in `transformers`, and the settings that set it apart."""

_LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 10000.0}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + pair / 10 for pair in range(12)],
    "long_factor": [2.0 + pair for pair in range(12)],
}
_NO_PADDING = {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 24, "sliding_window": 20}
_GEMMA_3_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 48, "mlp_only_layers": [0]}

FAMILIES = {
    "Llama 3": (
        "Llama",
        {"rope_parameters": _LLAMA_3 | {"original_max_position_embeddings": 64}, "tie_word_embeddings": True},
    ),
    "linear RoPE": ("Llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 10000.0}}),
    "Mistral": ("Mistral", {"sliding_window": 21}),
    "Mixtral": ("Mixtral", {"num_local_experts": 4}),
    "Qwen2.5": ("Qwen2", {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}),
    "Qwen3 with YaRN": ("Qwen3", {"head_dim": 64, "rope_parameters": _YARN}),
    "Qwen3 with experts": ("Qwen3Moe", _EXPERTS),
    "Gemma 2": ("Gemma2", _GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 9.0}),
    "Gemma 3": (
        "Gemma3",
        _GEMMA | {"layer_types": ["sliding_attention", "full_attention"], "rope_parameters": _GEMMA_3_ROPES},
    ),
    "Phi-3": ("Phi3", _NO_PADDING | {"hidden_size": 192, "num_attention_heads": 2, "sliding_window": 31}),
    "Phi-4 with LongRoPE": (
        "Phi3",
        _NO_PADDING | {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 12},
    ),
    "SmolLM3": ("SmolLM3", _NO_PADDING | {"no_rope_layer_interval": 2}),
}
