"""Writing a request to the Messages API."""

import re
from collections import Counter

from cachewall.dialects.json_values import Json
from cachewall.translate.arguments import as_object
from cachewall.translate.open_tool_turn import lacks_its_thinking
from cachewall.translate.requests.conversation import (
    Call,
    Content,
    Conversation,
    Image,
    Reasoning,
    Result,
    Text,
    Tool,
    Turn,
)
from cachewall.translate.requests.reading import Reading
from cachewall.translate.requests.reasoning_levels import LEAST_BUDGET_TOKENS, budget_for_effort, common_effort
from cachewall.translate.requests.writing import as_function, data_url_of, function_arguments, is_forced, without_nulls
from cachewall.translate.target import Target
from cachewall.translate.tool_names import ToolName, ToolNames, fitted, with_hash
from cachewall_wire.long_job import checkpoint

MAX_NAME_CHARACTERS = 128

_MAX_ID_CHARACTERS = 128
_DEFAULT_OUTPUT_TOKENS = 32000  # Messages demands a limit, and every Claude since the fourth takes this one.
_CLAUDE_3_OUTPUT_TOKENS = 4096
_CONTEXT_PER_OUTPUT_TOKEN = 4
_BREAKPOINT = {"type": "ephemeral"}
_TOOL_CHOICES = {"auto": "auto", "none": "none", "required": "any"}
_DATA_URL_START = re.compile(r"data:([\w.+-]{1,64}/[\w.+-]{1,128})(?:;[\w=-]{1,64}){0,4}?;base64,")

# Claude up to 4.5 thinks within a budget, and later ones by an effort. From 4.7 on, it takes no sampling settings.
_THINKS_BY_BUDGET = re.compile(r"claude-(3|[a-z]+-4([-.][0-5])?(?![-.]?\d\b))")
_REFUSES_SAMPLING = re.compile(r"claude-[a-z]+-(4[-.][7-9]\b|[5-9])")
_SAMPLING_FIELDS = ("temperature", "top_p", "top_k")


def write(reading: Reading, names: ToolNames) -> Json:
    """Return the request for a conversation that has been read."""
    conversation = reading.conversation
    target = reading.target
    request: Json = {}
    system = [{"type": "text", "text": text} for text in conversation.system if not text.isspace()]
    if system:
        request["system"] = system
    request["messages"] = _MessageWriter(reading, names).messages(conversation)
    if conversation.tools:
        request["tools"] = [_tool(as_function(tool), names) for tool in conversation.tools.values()]
        request |= without_nulls(tool_choice=_tool_choice(conversation, names))
    request["max_tokens"] = conversation.max_output_tokens or _default_output_tokens(target)
    if conversation.stop:
        request["stop_sequences"] = conversation.stop
    if conversation.user is not None:
        request["metadata"] = {"user_id": conversation.user}

    _add_thinking(request, reading)
    _add_output_format(request, reading)
    _fit_sampling(request, reading)
    if target.kind.rendering.caches_at_breakpoints:
        _add_breakpoints(request)
    return request


class _MessageWriter:
    """Writes a conversation's turns as messages."""

    def __init__(self, reading: Reading, names: ToolNames) -> None:
        self._reading = reading
        self._names = names
        self._uses_by_id: Counter[str] = Counter()  # Some engines give each turn's calls the same ids.

    def messages(self, conversation: Conversation) -> list[Json]:
        messages: list[Json] = []
        for turn in conversation.turns:
            checkpoint()
            blocks = self._assistant_blocks(turn) if turn.role == "assistant" else self._user_blocks(turn)
            if blocks:
                messages.append({"role": turn.role, "content": blocks})
        return messages

    def _assistant_blocks(self, turn: Turn) -> list[Json]:
        blocks: list[Json] = []
        for part in turn.parts:
            checkpoint()
            if isinstance(part, Reasoning) and part.state:
                blocks.append(part.state)
            elif isinstance(part, Text):
                blocks += self._blocks([part])
            elif isinstance(part, Call):
                self._uses_by_id[part.id] += 1
                name = self._names.for_upstream(part.tool)
                arguments = as_object(function_arguments(part))
                blocks.append({"type": "tool_use", "id": self._id(part.id), "name": name, "input": arguments})
        return blocks

    def _user_blocks(self, turn: Turn) -> list[Json]:
        return [*map(self._result, turn.results()), *self._blocks(turn.content())]

    def _result(self, result: Result) -> Json:
        checkpoint()
        block: Json = {"type": "tool_result", "tool_use_id": self._id(result.call_id)}
        return block | without_nulls(content=self._blocks(result.content) or None, is_error=result.is_error or None)

    def _id(self, call_id: str) -> str:
        """Return the id of the latest call that the client knows by this one. Anthropic takes none twice."""
        uses = self._uses_by_id[call_id]
        if uses > 1:
            return with_hash(call_id, f"{uses} {call_id}", _MAX_ID_CHARACTERS)
        return fitted(call_id, _MAX_ID_CHARACTERS)

    def _blocks(self, content: list[Content]) -> list[Json]:
        blocks: list[Json] = []
        for part in content:
            checkpoint()
            if isinstance(part, Image):
                blocks.append({"type": "image", "source": self._source(part.url)})
                if part.detail not in (None, "auto"):
                    self._reading.drop(f"{self._reading.names.turns}.content.detail")
            elif not isinstance(part, Text):
                source = self._source(data_url_of(part))
                blocks.append(without_nulls(type="document", source=source, title=part.filename))
            elif part.text and not part.text.isspace():  # A blank text is refused.
                blocks.append({"type": "text", "text": part.text})
        return blocks

    def _source(self, url: str) -> Json:
        if not url.startswith("data:"):
            return {"type": "url", "url": url}
        start = _DATA_URL_START.match(url)
        if start is None:
            raise self._reading.refusal(self._reading.names.turns, "a data: URL that is not base64")
        media_type = start[1].lower().replace("image/jpg", "image/jpeg")
        return {"type": "base64", "media_type": media_type, "data": url[start.end() :]}


def _tool(tool: Tool, names: ToolNames) -> Json:
    checkpoint()
    schema = tool.parameters or {"properties": {}}
    if "type" not in schema:
        schema = {"type": "object", **schema}
    name = names.for_upstream(tool.name)
    return without_nulls(name=name, description=tool.description, input_schema=schema, strict=tool.strict or None)


def _tool_choice(conversation: Conversation, names: ToolNames) -> Json | None:
    choice = conversation.tool_choice
    is_one_at_a_time = conversation.parallel_calls is False and choice != "none"
    if choice is None and not is_one_at_a_time:
        return None
    written: Json
    if isinstance(choice, ToolName):
        written = {"type": "tool", "name": names.for_upstream(choice)}
    else:
        written = {"type": _TOOL_CHOICES[choice or "auto"]}
    if is_one_at_a_time:
        written["disable_parallel_tool_use"] = True
    return written


def _default_output_tokens(target: Target) -> int:
    tokens = _CLAUDE_3_OUTPUT_TOKENS if "claude-3" in target.model else _DEFAULT_OUTPUT_TOKENS
    if target.context_tokens:
        return min(tokens, max(1, target.context_tokens // _CONTEXT_PER_OUTPUT_TOKEN))
    return tokens


def _add_thinking(request: Json, reading: Reading) -> None:
    """Turn thinking on for an effort, unless something in the request would then be refused."""
    conversation = reading.conversation
    effort = conversation.effort
    if effort is None or effort == "none":
        return
    budget = min(budget_for_effort(effort), request["max_tokens"] // 2)
    thinks_by_budget = _THINKS_BY_BUDGET.search(reading.target.model) is not None
    if (
        is_forced(conversation.tool_choice)
        or lacks_its_thinking(request["messages"], has_lost_some=conversation.lost_reasoning)
        or (thinks_by_budget and budget < LEAST_BUDGET_TOKENS)
    ):
        reading.drop(reading.names.effort)
    elif thinks_by_budget:
        request["thinking"] = {"type": "enabled", "budget_tokens": budget}
    else:
        request["thinking"] = {"type": "adaptive"}
        request["output_config"] = {"effort": effort if effort == "max" else common_effort(effort)}


def _add_output_format(request: Json, reading: Reading) -> None:
    output_format = reading.conversation.output_format
    if output_format is None:
        return
    if output_format.schema is None:
        raise reading.refusal(reading.names.output_format, "json_object")
    schema = output_format.schema
    if output_format.description and "description" not in schema:
        schema = {"description": output_format.description, **schema}
    request.setdefault("output_config", {})["format"] = {"type": "json_schema", "schema": schema}


def _fit_sampling(request: Json, reading: Reading) -> None:
    """Leave among the client's fields only the sampling settings that the model takes, within their range."""
    takes_none = "thinking" in request or _REFUSES_SAMPLING.search(reading.target.model)
    for name in _SAMPLING_FIELDS:
        is_second = name == "top_p" and "temperature" in reading.fields  # Claude takes one of the two.
        if name in reading.fields and (takes_none or is_second):
            reading.take(name)
            reading.drop(name)
    temperature = reading.fields.get("temperature")
    if isinstance(temperature, int | float):
        reading.fields["temperature"] = min(temperature, 1)


def _add_breakpoints(request: Json) -> None:
    """Have the whole prompt cached, and also the start that other conversations share. OpenAI's clients set neither."""
    request["cache_control"] = _BREAKPOINT
    opening = request.get("system") or request.get("tools")
    if opening:
        opening[-1]["cache_control"] = _BREAKPOINT
