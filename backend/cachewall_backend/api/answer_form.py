"""The form that a request gives its answer, in whichever engine's words it does so."""

from typing import NamedTuple

import msgspec

from cachewall_backend.api.schema import GenerationRequest, GuidedForms, ResponseFormat, Schema, StructuredOutputs
from cachewall_backend.api.tools import Json
from cachewall_wire.errors import invalid

_ANY_OBJECT = {"type": "object"}


class AnswerForm(NamedTuple):
    """The form of an answer that is not a call. One of the four is set."""

    param: str
    schema: Json | None = None
    pattern: str | None = None
    texts: list[str] | None = None  # to choose from
    grammar: str | None = None  # in GBNF or Lark


def answer_form_of(body: GenerationRequest) -> AnswerForm | None:
    """Return the form that a request asks for, if any. Raises a 400 if it asks for several."""
    structured = body.structured_outputs or StructuredOutputs()
    candidates = [
        _response_form(body.response_format or ResponseFormat(type="text")),
        _json_form("structured_outputs", structured.json),
        _json_form("structured_outputs", _ANY_OBJECT if structured.json_object else None),
        AnswerForm("structured_outputs", pattern=structured.regex),
        AnswerForm("structured_outputs", texts=structured.choice),
        AnswerForm("structured_outputs", grammar=structured.grammar),
        *_guided_forms(body),
        *(form._replace(param="nvext") for form in _guided_forms(body.nvext or GuidedForms())),
        _json_form("json_schema", body.json_schema),
        AnswerForm("regex", pattern=body.regex),
        AnswerForm("grammar", grammar=body.grammar),
        AnswerForm("ebnf", grammar=body.ebnf),
    ]
    forms = [form for form in candidates if form != AnswerForm(form.param)]
    if len(forms) > 1:
        raise invalid("A request may give its reply only one form.", forms[1].param)
    return forms[0] if forms else None


def _guided_forms(guided: GuidedForms) -> list[AnswerForm]:
    return [
        _json_form("guided_json", guided.guided_json),
        AnswerForm("guided_regex", pattern=guided.guided_regex),
        AnswerForm("guided_choice", texts=guided.guided_choice),
        AnswerForm("guided_grammar", grammar=guided.guided_grammar),
    ]


def _response_form(response_format: ResponseFormat) -> AnswerForm:
    no_form = AnswerForm("response_format")
    if response_format.type == "text":
        return no_form
    if response_format.type == "regex":
        form = no_form._replace(pattern=response_format.pattern)
    elif response_format.type == "grammar":
        form = no_form._replace(grammar=response_format.grammar)
    elif response_format.json_schema is not None:
        form = no_form._replace(schema=response_format.json_schema.schema)
    elif response_format.type == "json_object" and response_format.schema is None:
        form = no_form._replace(schema=_ANY_OBJECT)
    else:
        form = no_form._replace(schema=response_format.schema)
    if form == no_form:
        missing = "pattern" if response_format.type == "regex" else response_format.type
        raise invalid(f"`response_format.{missing}` is required.", "response_format")
    return form


def _json_form(param: str, schema: Schema | None) -> AnswerForm:
    if not isinstance(schema, str):
        return AnswerForm(param, schema=schema)
    try:
        return AnswerForm(param, schema=msgspec.json.decode(schema, type=dict))
    except (msgspec.DecodeError, RecursionError):
        raise invalid(f"The schema in `{param}` is not a JSON object.", param) from None
