"""Writing the grammar of a reply, in llguidance's form of Lark: perhaps reasoning, and then an answer or calls."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from cachewall_backend.api.reasoning import ReasoningBlock
from cachewall_backend.api.schema import Function
from cachewall_backend.api.tools import HERMES, LLAMA, MISTRAL, ToolFormat
from cachewall_backend.model.grammar import (
    GrammarSource,
    check_schema_size,
    grammar_expression,
    json_expression,
    regex_expression,
    special_token,
)

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}

# White space is bounded, so that a model cannot write blanks without end.
_TERMINALS = r"""
SPACE: /[ \n]{1,4}/
TEXT: /(?s:.*)/
ARGUMENTS_KEY: "\"arguments\": " | "\"parameters\": "
"""


class _Calls(NamedTuple):
    """The rules for a call to any of a request's functions."""

    as_object: str  # with its name
    arguments: dict[str, str]  # by the function's name


class GrammarWriter:
    """Collects the rules of one reply's grammar. Its methods return expressions, which the caller combines."""

    def __init__(self, vocabulary: Any) -> None:
        self._vocabulary = vocabulary
        self._rules: list[str] = []

    def source(self, answer: str, reasoning: ReasoningBlock | None, param: str) -> GrammarSource:
        """Return the grammar of a reply that has this answer. Before it, a model that reasons may do so freely."""
        start = self._rule(answer)
        answer_text = "TEXT" if reasoning is None else _text_not_starting_with(re.escape(reasoning.tags.opener))
        self._rules.append(f"ANSWER_TEXT: {answer_text}")
        if reasoning is not None and reasoning.is_open:
            start = f"{self._thoughts(reasoning.tags.closer)} SPACE? {start}"
        elif reasoning is not None and reasoning.is_expected:
            opener = self._tag(reasoning.tags.opener)
            start = f"(SPACE? {opener} {self._thoughts(reasoning.tags.closer)} SPACE?)? {start}"
        return GrammarSource("\n".join([f"start: {start}", *self._rules, _TERMINALS]), param)

    def json(self, schema: dict[str, Any], param: str) -> str:
        """Return an expression for JSON that meets a schema."""
        check_schema_size(schema, param)
        return self._rule(json_expression(schema))

    def regex(self, pattern: str) -> str:
        """Return an expression for a text that matches a pattern."""
        return self._rule(regex_expression(pattern))

    def grammar(self, text: str, param: str) -> str:
        """Return an expression for a text that follows a grammar in GBNF or Lark."""
        return self._rule(grammar_expression(text, param))

    def choice(self, texts: Sequence[str]) -> str:
        """Return an expression for one of the texts."""
        return self._rule(" | ".join(map(_literal, texts)))

    def forced_calls(self, tool_format: ToolFormat, functions: Sequence[Function], *, parallel: bool) -> str:
        """Return an expression for calls that meet their schemas, in the model's format or as bare JSON."""
        calls = self._calls_to(functions, all_strict=True)
        tagged = self._tagged_calls(tool_format, calls, parallel=parallel)
        return f"{tagged} | {_bare_calls(calls.as_object, parallel=parallel)}"

    def calls(self, tool_format: ToolFormat, functions: Sequence[Function], *, parallel: bool) -> str:
        """Return an expression for calls in the model's format. Those to strict functions meet their schemas."""
        calls = self._calls_to(functions, all_strict=False)
        tagged = self._tagged_calls(tool_format, calls, parallel=parallel)
        if tool_format.bare_json:
            return f"{tagged} | {_bare_calls(calls.as_object, parallel=parallel)}"
        return tagged

    def text_or_calls(self, tool_format: ToolFormat, functions: Sequence[Function], *, parallel: bool) -> str:
        """Return an expression for any text, in which whatever would be read as a call is one that `calls` allows."""
        if tool_format.bare_json:
            no_call = _text_not_starting_with(r"\{|\[\s*\{|" + re.escape(tool_format.opener))
            self._rules.append(f"NO_CALL: ANSWER_TEXT & {no_call}")
            return f"NO_CALL | {self.calls(tool_format, functions, parallel=parallel)}"
        body = self._after_opener(tool_format, self._calls_to(functions, all_strict=False), parallel=parallel)
        lead = self._text_through("ANSWER_TEXT", tool_format.opener)
        if tool_format.closer:
            return f"({lead} {body})* ANSWER_TEXT"
        return f"ANSWER_TEXT | {lead} {body} ({self._tag(tool_format.opener)} {body})*"

    def _calls_to(self, functions: Sequence[Function], *, all_strict: bool) -> _Calls:
        enforced = {
            function.name: {"type": "object"} | (function.parameters or _NO_ARGUMENTS)
            for function in functions
            if all_strict or function.strict
        }
        check_schema_size(list(enforced.values()), "tools")
        any_object = self._rule(json_expression({"type": "object"}))
        arguments = dict.fromkeys((function.name for function in functions), any_object)
        for name, schema in enforced.items():
            arguments[name] = self._rule(json_expression(schema))
        alternatives = [f"{_literal(_literal(name) + ', ')} ARGUMENTS_KEY {rule}" for name, rule in arguments.items()]
        start = _literal('{"name": ')
        return _Calls(self._rule(f'{start} ({" | ".join(alternatives)}) "}}"'), arguments)

    def _tagged_calls(self, tool_format: ToolFormat, calls: _Calls, *, parallel: bool) -> str:
        call = self._rule(
            f"{self._tag(tool_format.opener)} {self._after_opener(tool_format, calls, parallel=parallel)}"
        )
        return f"{call} (SPACE? {call})*" if parallel else call

    def _after_opener(self, tool_format: ToolFormat, calls: _Calls, *, parallel: bool) -> str:
        if tool_format.closer:
            return self._rule(f"SPACE? {calls.as_object} SPACE? {self._tag(tool_format.closer)}")
        if tool_format.opener != MISTRAL.opener:
            return calls.as_object
        before_arguments = self._rule(f"({self._tag('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)? {self._tag('[ARGS]')}")
        by_name = [f"{_literal(name)} {before_arguments} {rule}" for name, rule in calls.arguments.items()]
        return self._rule(" | ".join([f"SPACE? {_list_of(calls.as_object, parallel=parallel)}", *by_name]))

    def _tag(self, tag: str) -> str:
        """Return an expression for a tag, as its special token or spelled out."""
        token = special_token(self._vocabulary, tag)
        if token is None:
            return _literal(tag)
        return f"(<[{token}]> | {_literal(tag)})"

    def _thoughts(self, closer: str) -> str:
        """Return an expression for the rest of a block of reasoning, in which a model may draft its calls."""
        tokens = [special_token(self._vocabulary, tag) for tag in HERMES.tags + MISTRAL.tags + LLAMA.tags]
        tool_tags = " | ".join(f"<[{token}]>" for token in tokens if token is not None)
        ending = self._text_through("TEXT", closer)
        if not tool_tags:
            return ending
        return f"(TEXT ({tool_tags}))* {ending}"

    def _text_through(self, terminal: str, tag: str) -> str:
        """Return an expression for a terminal's text that ends with the first such tag."""
        spelled = self._rule(f"{terminal} {_literal(tag)}", "[lazy]")
        token = special_token(self._vocabulary, tag)
        if token is None:
            return spelled
        return f"({terminal} <[{token}]> | {spelled})"

    def _rule(self, expression: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {expression}")
        return name


def _text_not_starting_with(pattern: str) -> str:
    return "TEXT & ~" + regex_expression(rf"\s*(?:{pattern})(?s:.*)")


def _bare_calls(call: str, *, parallel: bool) -> str:
    if parallel:
        return f'{call} ("; " {call})* | {_list_of(call, parallel=True)}'
    return call


def _list_of(call: str, *, parallel: bool) -> str:
    if parallel:
        return f'"[" {call} (", " {call})* "]"'
    return f'"[" {call} "]"'


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
