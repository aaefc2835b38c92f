"""Splitting the text of one choice into reasoning, content and tool calls."""

from typing import NamedTuple

from cachewall_backend.api.reasoning import ReasoningBlock, ReasoningParser
from cachewall_backend.api.tool_parser import ToolCallParser
from cachewall_backend.api.tools import CallableTools, Json
from cachewall_backend.engine.request import FinishReason


class ParsedText(NamedTuple):
    """What has become final of a choice."""

    reasoning: str
    content: str
    calls: list[Json]


class ChoiceParser:
    """Takes the reasoning out of a choice's text, and then the calls out of its answer, however the text is split."""

    def __init__(self, reasoning: ReasoningBlock | None, tools: CallableTools | None) -> None:
        self._reasoning = ReasoningParser(reasoning) if reasoning else None
        self._tools = ToolCallParser(tools) if tools else None

    def push(self, text: str, finish_reason: FinishReason | None) -> ParsedText:
        """Add generated text. The calls come with the last piece, which is the one that has a `finish_reason`."""
        reasoning = ""
        if self._reasoning is not None:
            reasoning, text = self._reasoning.push(text, last=finish_reason is not None)
        if self._tools is None:
            return ParsedText(reasoning, text, [])
        content = self._tools.push(text)
        if finish_reason is not None:
            content += self._tools.finish(is_whole=finish_reason == "stop")
        return ParsedText(reasoning, content, self._tools.calls)
