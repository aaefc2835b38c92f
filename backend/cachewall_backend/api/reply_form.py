"""The form that a request asks of its reply: which tools it may call, and which grammar it must follow."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from cachewall_backend.api.reasoning import ReasoningBlock
from cachewall_backend.api.reply_grammar import GrammarWriter
from cachewall_backend.api.schema import ChatRequest, CompletionRequest, Function, ResponseFormat, StructuredOutputs
from cachewall_backend.api.tools import CallableTools, Json, ToolFormat
from cachewall_backend.model.grammar import GrammarSource
from cachewall_wire.errors import invalid


class _Offer(NamedTuple):
    """What `tools` and `tool_choice` come to."""

    functions: list[Function]
    mode: Literal["free", "checked", "forced"]  # `checked`: a call is optional, but a grammar watches over it
    parallel: bool


class _AnswerForm(NamedTuple):
    """The form of an answer that is not a call."""

    param: str
    form: Json | str | list[str]  # a schema, a pattern or the texts to choose from


def callable_tools(body: ChatRequest, tool_format: ToolFormat) -> CallableTools | None:
    """Return how the reply's calls are read, or None if it may not have any.

    Under a grammar, calls are looked for only in the places where it checks them.
    """
    offer = _offer_of(body)
    if offer is None:
        return None
    is_forced = offer.mode == "forced"
    beside_json = not is_forced and _answer_form(body) is not None
    return CallableTools(
        format=tool_format._replace(bare_json=True) if is_forced else tool_format,
        names=frozenset(function.name for function in offer.functions),
        parallel=offer.parallel,
        only_at_start=is_forced or beside_json or (offer.mode == "checked" and tool_format.bare_json),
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
    offer = _offer_of(body) if isinstance(body, ChatRequest) else None
    answer_form = _answer_form(body)
    if offer is not None and offer.mode == "forced":
        writer = new_writer("tools")
        answer = writer.forced_calls(tool_format, offer.functions, parallel=offer.parallel)
        return writer.source(answer, reasoning, "tools")
    if answer_form is not None:
        writer = new_writer(answer_form.param)
        answer = _expression_of(answer_form, writer)
        if offer is not None:
            answer += " | " + writer.calls(tool_format, offer.functions, parallel=offer.parallel)
        return writer.source(answer, reasoning, answer_form.param)
    if offer is not None and offer.mode == "checked":
        writer = new_writer("tools")
        answer = writer.text_or_calls(tool_format, offer.functions, parallel=offer.parallel)
        return writer.source(answer, reasoning, "tools")
    return None


def _offer_of(body: ChatRequest) -> _Offer | None:
    choice = body.tool_choice
    if choice == "none" or (choice == "auto" and not body.tools):
        return None
    functions = [tool.function for tool in body.tools]
    parallel = body.parallel_tool_calls
    is_forced = choice == "required"
    if not isinstance(choice, str):
        names = set()
        if choice.allowed_tools is not None:
            names = {tool.function.name for tool in choice.allowed_tools.tools}
            is_forced = choice.allowed_tools.mode == "required"
        elif choice.function is not None:
            names = {choice.function.name}
            is_forced = True
            parallel = False
        functions = [function for function in functions if function.name in names]
    if not functions:
        raise invalid("`tool_choice` asks for a tool that `tools` does not have.", "tool_choice")
    if is_forced:
        return _Offer(functions, "forced", parallel)
    if len(functions) < len(body.tools) or any(function.strict for function in functions):
        return _Offer(functions, "checked", parallel)
    return _Offer(functions, "free", parallel)


def _answer_form(body: ChatRequest | CompletionRequest) -> _AnswerForm | None:
    structured = body.structured_outputs or StructuredOutputs()
    candidates: list[tuple[str, Json | str | list[str] | None]] = [
        ("response_format", _schema_of(body.response_format)),
        ("structured_outputs", structured.json),
        ("structured_outputs", structured.regex),
        ("structured_outputs", structured.choice),
        ("guided_json", body.guided_json),
        ("guided_regex", body.guided_regex),
        ("guided_choice", body.guided_choice),
    ]
    forms = [_AnswerForm(param, form) for param, form in candidates if form is not None]
    if len(forms) > 1:
        raise invalid("A request may give its reply only one form.", forms[1].param)
    return forms[0] if forms else None


def _schema_of(response_format: ResponseFormat | None) -> Json | None:
    if response_format is None or response_format.type == "text":
        return None
    if response_format.json_schema is not None:
        return response_format.json_schema.schema
    if response_format.schema is not None:
        return response_format.schema
    if response_format.type == "json_schema":
        raise invalid("`response_format.json_schema` is required.", "response_format")
    return {"type": "object"}


def _expression_of(answer_form: _AnswerForm, writer: GrammarWriter) -> str:
    if isinstance(answer_form.form, str):
        return writer.regex(answer_form.form)
    if isinstance(answer_form.form, list):
        return writer.choice(answer_form.form)
    return writer.json(answer_form.form, answer_form.param)
