"""The formats in which models write tool calls, and which of them a chat template teaches."""

from typing import Any, NamedTuple

Json = dict[str, Any]

CUSTOM_ARGUMENT = "input"  # A custom tool is shown to the model as a function with this one argument.


class ToolFormat(NamedTuple):
    """How a model writes its tool calls."""

    opener: str  # the tag that begins a call, or a run of them
    closer: str = ""  # the tag that ends it, if there is one
    bare_json: bool = False  # A JSON object may be a call with no opener.
    inner_tags: tuple[str, ...] = ()

    @property
    def tags(self) -> tuple[str, ...]:
        """All its tags. Even if they are special tokens, they must stay in the text for it to be parsed."""
        return tuple(tag for tag in (self.opener, self.closer, *self.inner_tags) if tag)


HERMES = ToolFormat("<tool_call>", "</tool_call>")  # also Qwen's and SmolLM3's
MISTRAL = ToolFormat("[TOOL_CALLS]", inner_tags=("[CALL_ID]", "[ARGS]"))
LLAMA = ToolFormat("<|python_tag|>", bare_json=True)


class CallableTools(NamedTuple):
    """The tools that a reply may call, and how."""

    format: ToolFormat
    names: frozenset[str]
    custom_names: frozenset[str] = frozenset()  # of those that take free text
    parallel: bool = True
    only_at_start: bool = False  # A reply that begins as anything else has no calls.
    beside_json: bool = False  # The reply may be JSON instead, so a bare object is a call only if it names a tool.
    as_function_call: bool = False  # The request had the older `functions`, and expects a `function_call`.


def detect_tool_format(template: str) -> ToolFormat | None:
    """Return the format that a chat template's source uses, or None if it has no tools or another format."""
    if "tools" not in template or "<function=" in template or "<arg_key>" in template:
        return None
    if HERMES.opener in template:
        return HERMES
    if MISTRAL.opener in template:
        return MISTRAL
    if '"parameters"' in template:
        return LLAMA
    return None
