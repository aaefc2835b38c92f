"""What a request to the Messages API may hold."""

from cachewall.dialects.base import ENGINE_STATE_FIELDS
from cachewall.dialects.extensions import CHAT_TEMPLATE_KWARGS, PLUGINS, PROVIDER
from cachewall.dialects.messages.blocks import CONTAINER, CONTENT
from cachewall.dialects.messages.tools import CACHE_CONTROL, TOOL
from cachewall.dialects.rebuilders import (
    BOOLEAN,
    FREE_OBJECT,
    HINT,
    INTEGER,
    NUMBER,
    OPAQUE,
    STORED_ID,
    STRING,
    WORD,
    array_of,
    by_json_type,
    forbidden,
    object_of,
    one_of,
    tree_of,
)

_MESSAGE = object_of(
    {
        "role": one_of("user", "assistant", "system"),
        "content": CONTENT,
        "clear_at": STRING,
        "output_config": tree_of(effort=WORD),
    },
    required=["role"],
)
_OUTPUT_FORMAT = object_of({"type": STRING, "schema": FREE_OBJECT}, required=["schema"])

# The fields that make up the prompt, which are all that the counting route takes.
PROMPT_FIELDS = {
    **ENGINE_STATE_FIELDS,
    "thread": forbidden,
    "fallback_credit_token": forbidden,
    "mcp_servers": forbidden,
    "model": OPAQUE,
    "messages": array_of(_MESSAGE, non_empty=True),
    "system": CONTENT,
    "tools": array_of(TOOL),
    "tool_choice": tree_of("type name disable_parallel_tool_use"),
    "thinking": tree_of("type budget_tokens display block_binding prefix_mismatch_behavior"),
    "output_config": object_of(
        {"effort": WORD, "task_budget": tree_of("type total remaining"), "format": _OUTPUT_FORMAT}
    ),
    "output_format": _OUTPUT_FORMAT,
    "cache_control": CACHE_CONTROL,
    "context_management": tree_of(
        "edits type value clear_at_least clear_tool_inputs exclude_tools keep trigger pause_after_compaction",
        text_keys="instructions",
    ),
    "compaction": tree_of("type", text_keys="instructions"),
    "chat_template_kwargs": CHAT_TEMPLATE_KWARGS,
    "diagnostics": object_of({"previous_message_id": forbidden}),
}

REQUEST_FIELDS = {
    **PROMPT_FIELDS,
    "max_tokens": INTEGER,
    "inference_geo": STRING,
    "server_timeout_minutes": INTEGER,
    "safeguards": array_of(FREE_OBJECT),  # what Claude Code asks the provider to check each tool call for
    "resumption": object_of({"token": forbidden}),
    "provider": PROVIDER,
    "plugins": PLUGINS,
    "stream": BOOLEAN,
    "temperature": NUMBER,
    "top_p": NUMBER,
    "top_k": INTEGER,
    "stop_sequences": array_of(STRING),
    "metadata": object_of({"user_id": HINT}),
    "container": by_json_type({str: STORED_ID, dict: CONTAINER}),
}
