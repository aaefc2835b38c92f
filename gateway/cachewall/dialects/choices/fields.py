"""The request fields that chat completions and legacy completions share."""

from cachewall.dialects.base import ENGINE_STATE_FIELDS
from cachewall.dialects.extensions import PROVIDER, only_these
from cachewall.dialects.rebuilders import (
    BOOLEAN,
    FREE_OBJECT,
    HINT,
    INTEGER,
    NUMBER,
    OPAQUE,
    STRING,
    TEXT,
    WORD,
    Rebuilder,
    array_of,
    by_json_type,
    fields_of,
    forbidden,
    free_json,
    map_of,
    object_of,
    tagged_union,
)

_STRINGS = by_json_type({str: STRING, list: array_of(STRING)})
_GUIDED_KEYS = "guided_json guided_regex guided_choice guided_grammar guided_whitespace_pattern"

# The engines' own ways to give the output a form, beside `response_format`.
OUTPUT_FORM_FIELDS = fields_of(
    free_json, f"structured_outputs {_GUIDED_KEYS} structural_tag json_schema grammar regex ebnf"
) | {"nvext": only_these(fields_of(free_json, _GUIDED_KEYS))}

_JSON_SCHEMA = object_of({"name": STRING, "description": TEXT, "schema": FREE_OBJECT, "strict": BOOLEAN})
_RESPONSE_FORMAT = tagged_union(
    {
        "text python": {},
        "json_object": {"schema": free_json},
        "json_schema": {"json_schema": _JSON_SCHEMA, "schema": free_json},
        "grammar": {"grammar": TEXT},
        "regex": {"pattern": TEXT},
        "structural_tag": fields_of(free_json, "format structures triggers at_least_one"),
    }
)

# These restrict the model or the provider. Every kind is sent them, and honours, ignores or refuses them by itself.
_RESTRICTING_FIELDS: dict[str, Rebuilder] = {
    **OUTPUT_FORM_FIELDS,
    "response_format": _RESPONSE_FORMAT,
    "guided_decoding_backend": STRING,
    "grammar_lazy": BOOLEAN,
    "grammar_triggers": array_of(free_json),
    "allowed_token_ids": array_of(INTEGER),
    "bad_words": _STRINGS,
    "stop_regex": _STRINGS,
    "thinking_token_budget": INTEGER,
    "context_length_exceeded_behavior": WORD,
    "provider": PROVIDER,
    "safety_model": STRING,
    "compliance": WORD,
}

COMMON_FIELDS: dict[str, Rebuilder] = {
    "model": OPAQUE,
    "stream": BOOLEAN,
    "stream_options": object_of({"include_usage": BOOLEAN}),
    "max_tokens": INTEGER,
    "n": INTEGER,
    "temperature": NUMBER,
    "top_p": NUMBER,
    "seed": INTEGER,
    "stop": _STRINGS,
    "presence_penalty": NUMBER,
    "frequency_penalty": NUMBER,
    "logit_bias": by_json_type(
        {dict: map_of(by_json_type({int: NUMBER, float: NUMBER, bool: BOOLEAN})), list: free_json}
    ),
    "user": HINT,
    **_RESTRICTING_FIELDS,
    **ENGINE_STATE_FIELDS,
    "previous_response_id": forbidden,
    "conversation": forbidden,
    "data_sources": forbidden,
}

# The settings that only some kinds take.
OPTIONAL_COMMON_FIELDS: dict[str, Rebuilder] = {
    **fields_of(
        INTEGER,
        """top_k min_tokens random_seed n_predict repeat_last_n mirostat min_keep dry_allowed_length
        dry_penalty_last_n""",
    ),
    **fields_of(
        NUMBER,
        """min_p top_a typical_p top_n_sigma repetition_penalty repeat_penalty length_penalty mirostat_tau mirostat_eta
        mirostat_lr mirostat_target dynatemp_range dynatemp_exponent dry_multiplier dry_base xtc_probability
        xtc_threshold""",
    ),
    **fields_of(
        BOOLEAN,
        """ignore_eos skip_special_tokens spaces_between_special_tokens add_special_tokens include_stop_str_in_output
        no_stop_trim watermarking safe_tokenization""",
    ),
    **fields_of(_STRINGS, "samplers dry_sequence_breakers"),
    "stop_token_ids": array_of(INTEGER),
    "repetition_detection": map_of(INTEGER),
    # No kind is sent these three unless the operator says so.
    "use_beam_search": BOOLEAN,
    "lora": free_json,
    "lora_path": free_json,
}

# The fields that are refused where a kind is not sent them, since it would answer something else without them.
BINDING_FIELDS = frozenset(["logit_bias", "use_beam_search", "lora", "lora_path"])
