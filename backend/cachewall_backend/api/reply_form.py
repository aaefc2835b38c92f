"""The form that a request asks of its reply: which tools it may call, and which grammar it must follow."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from cachewall_backend.api.answer_form import AnswerForm, answer_form_of
from cachewall_backend.api.reasoning import ReasoningBlock
from cachewall_backend.api.reply_grammar import GrammarWriter
from cachewall_backend.api.schema import ChatRequest, CompletionRequest, Function
from cachewall_backend.api.tools import CallableTools, ToolFormat
from cachewall_backend.model.grammar import GrammarSource
from cachewall_wire.errors import invalid


class _AllowedCalls(NamedTuple):
    """What `tools` and `tool_choice` come to."""

    functions: list[Function]
    mode: Literal["free", "checked", "forced"]  # `checked`: a call is optional, but a grammar watches over it
    parallel: bool


def callable_tools(body: ChatRequest, tool_format: ToolFormat) -> CallableTools | None:
    """Return how the reply's calls are read, or None if it may not have any.

    Under a grammar, calls are looked for only in the places where it checks them.
    """
    allowed = _allowed_calls(body)
    if allowed is None:
        return None
    is_forced = allowed.mode == "forced"
    beside_json = not is_forced and answer_form_of(body) is not None
    return CallableTools(
        format=tool_format._replace(bare_json=True) if is_forced else tool_format,
        names=frozenset(function.name for function in allowed.functions),
        custom_names=frozenset(tool.as_function().name for tool in body.tools if tool.type == "custom"),
        parallel=allowed.parallel,
        only_at_start=is_forced or beside_json or (allowed.mode == "checked" and tool_format.bare_json),
        beside_json=beside_json,
        as_function_call=bool(body.functions),
    )


def reply_grammar(
    body: ChatRequest | CompletionRequest,
    tool_format: ToolFormat,
    reasoning: ReasoningBlock | None,
    new_writer: Callable[[str], GrammarWriter],
) -> GrammarSource | None:
    """Return the grammar that the reply must follow, if a format, a forced call or a strict tool asks for one."""
    allowed = _allowed_calls(body) if isinstance(body, ChatRequest) else None
    answer_form = answer_form_of(body)
    if allowed is not None and allowed.mode == "forced":
        writer = new_writer("tools")
        answer = writer.forced_calls(tool_format, allowed.functions, parallel=allowed.parallel)
        return writer.source(answer, reasoning, "tools")
    if answer_form is not None:
        writer = new_writer(answer_form.param)
        answer = _expression_of(answer_form, writer)
        if allowed is not None:
            answer += " | " + writer.calls(tool_format, allowed.functions, parallel=allowed.parallel)
        return writer.source(answer, reasoning, answer_form.param)
    if allowed is not None and allowed.mode == "checked":
        writer = new_writer("tools")
        answer = writer.text_or_calls(tool_format, allowed.functions, parallel=allowed.parallel)
        return writer.source(answer, reasoning, "tools")
    return None


def _allowed_calls(body: ChatRequest) -> _AllowedCalls | None:
    choice = body.tool_choice
    if choice == "none" or (choice == "auto" and not body.tools):
        return None
    functions = [tool.as_function() for tool in body.tools]
    parallel = body.parallel_tool_calls
    is_forced = choice in ("required", "any")
    if not isinstance(choice, str):
        names = set()
        if choice.allowed_tools is not None:
            names = {tool.as_function().name for tool in choice.allowed_tools.tools}
            is_forced = choice.allowed_tools.mode == "required"
        elif named := choice.function or choice.custom:
            names = {named.name}
            is_forced = True
            parallel = False
        functions = [function for function in functions if function.name in names]
    if not functions:
        raise invalid("`tool_choice` asks for a tool that `tools` does not have.", "tool_choice")
    if is_forced:
        return _AllowedCalls(functions, "forced", parallel)
    if len(functions) < len(body.tools) or any(function.strict for function in functions):
        return _AllowedCalls(functions, "checked", parallel)
    return _AllowedCalls(functions, "free", parallel)


def _expression_of(form: AnswerForm, writer: GrammarWriter) -> str:
    if form.pattern is not None:
        return writer.regex(form.pattern)
    if form.texts is not None:
        return writer.choice(form.texts)
    if form.grammar is not None:
        return writer.grammar(form.grammar, form.param)
    return writer.json(form.schema or {}, form.param)
