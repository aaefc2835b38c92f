"""The top-level fields that no reader takes. Each is carried over, dropped and named, or refused."""

from cachewall.dialects.json_values import Json
from cachewall.translate.requests.reading import Reading

# These mean the same in every dialect that has them.
_PORTABLE = frozenset(
    """model stream temperature top_p top_k moderation provider chat_template_kwargs prompt_cache_key
    prompt_cache_retention safety_identifier""".split()  # noqa: SIM905
)

# Without these, a reply may be worded or cached differently, but it keeps every promise that the request asked for.
_HARMLESS = frozenset(
    """top_k top_a min_p typical_p seed random_seed presence_penalty frequency_penalty repetition_penalty
    repeat_penalty verbosity prediction store metadata stream_options cache_control context_management diagnostics
    resumption prompt_cache_key prompt_cache_options safety_identifier session_id reasoning reasoning_effort thinking
    include_reasoning web_search_options server_timeout_minutes safeguards image access_programs personality
    max_tool_calls""".split()  # noqa: SIM905
)


def carried_fields(reading: Reading) -> Json:
    """Return those of the remaining fields that go upstream as they are. Raises `ApiError` at one that is needed."""
    target = reading.target
    carried = {}
    for name, value in reading.fields.items():
        if name in target.allow_fields or (name in _PORTABLE and name in target.dialect.request_fields):
            carried[name] = value
        elif name in _HARMLESS:
            if value is not False:
                reading.drop(name)
        elif value:
            raise reading.refusal(name)
    return carried
