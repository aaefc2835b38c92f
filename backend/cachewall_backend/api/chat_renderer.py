"""Rendering a chat with a model's template, whatever that template lacks or refuses. This runs in helper processes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

import msgspec

from cachewall_backend.api import history
from cachewall_backend.api.described_tools import with_calls_as_text, with_tools_described
from cachewall_backend.api.messages import Message
from cachewall_backend.api.schema import Tool
from cachewall_backend.api.tools import HERMES, Json, ToolFormat, detect_tool_format
from cachewall_backend.model.tokenizer import Tokenizer
from cachewall_wire.errors import ApiError

# For a history that the template refuses. They are added one by one, the mildest first.
_REWRITES: tuple[Callable[[Sequence[Json]], list[Json]], ...] = (
    history.with_short_call_ids,
    history.with_alternating_roles,
    history.with_one_call_a_turn,
    history.without_system_turns,
    history.without_empty_turns,
    with_calls_as_text,
    history.with_alternating_roles,
    history.without_empty_turns,
)

_MARK = "qzmark"  # a word that no template prints by itself
_QUESTION = {"role": "user", "content": "Hello."}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "X."}}, "required": ["x"]}


class ChatRenderer:
    """Makes prompts of chats. It learns what the template leaves out by trying it once on small ones."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._prints_system = _MARK in self._trial([{"role": "system", "content": _MARK}, _QUESTION])
        own_format = self._own_tool_format()
        self._prints_tools = own_format is not None
        self._prints_calls = own_format is not None and self._prints_calls_and_results()
        self.tool_format = own_format or HERMES

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        variables: Mapping[str, object],
        *,
        add_generation_prompt: bool = True,
    ) -> str:
        """Return the prompt of a chat. If the template refuses it in every form, raise its first refusal."""
        turns = [message.for_template() for message in messages]
        definitions = [{"type": "function", "function": msgspec.to_builtins(tool.as_function())} for tool in tools]
        if not self._prints_calls:
            turns = with_calls_as_text(turns)
        if definitions and not self._prints_tools:
            turns = with_tools_described(turns, definitions)
            definitions = []
            if not self._prints_system:
                turns = history.without_system_turns(turns)

        def attempt(form: list[Json]) -> str:
            return self._tokenizer.render_chat(
                form, definitions, add_generation_prompt=add_generation_prompt, variables=variables
            )

        try:
            return attempt(turns)
        except ApiError:
            for form in _other_forms(turns):
                with suppress(ApiError):
                    return attempt(form)
            raise

    def _own_tool_format(self) -> ToolFormat | None:
        """Return the template's format, if it is one that we read and the template does print its `tools`."""
        template = self._tokenizer.template
        if template is None or _MARK not in self._trial([_QUESTION], [_tool(_MARK)]):
            return None
        return detect_tool_format(template.source_for(has_tools=True))

    def _prints_calls_and_results(self) -> bool:
        call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"x": "y"}}}
        no_call: Json = {"role": "assistant", "content": ""}
        result = {"role": "tool", "tool_call_id": call["id"], "content": _MARK}
        prompt = self._trial([_QUESTION, no_call | {"tool_calls": [call]}, result], [_tool("f")])
        return _MARK in prompt and prompt != self._trial([_QUESTION, no_call, result], [_tool("f")])

    def _trial(self, turns: Sequence[Json], tools: Sequence[Json] = ()) -> str:
        """Return the prompt of a small chat, which is empty if the template refuses it."""
        try:
            return self._tokenizer.render_chat(turns, tools)
        except ApiError:
            return ""


def _other_forms(turns: list[Json]) -> Iterator[list[Json]]:
    for rewrite in _REWRITES:
        rewritten = rewrite(turns)
        if rewritten != turns:
            yield rewritten
        turns = rewritten


def _tool(name: str) -> Json:
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _PARAMETERS}}
