"""What the three writers of requests share."""

from collections.abc import Iterable

from cachewall.dialects.json_values import Json
from cachewall.translate.arguments import FREEFORM_PARAMETERS
from cachewall.translate.requests.conversation import Call, Content, Document, Result, Text, Tool
from cachewall.translate.tool_names import ToolName

TEXT_SEPARATOR = "\n\n"


def without_nulls(**fields: object) -> Json:
    """Return an object with the fields that have a value."""
    return {key: value for key, value in fields.items() if value is not None}


def joined_text(parts: Iterable[object]) -> str:
    """Return the texts among some parts as one. It is the same whether a client sent a string or a list of one."""
    return TEXT_SEPARATOR.join(part.text for part in parts if isinstance(part, Text) and part.text)


def content_with_error_said(result: Result) -> list[Content]:
    """Return a result's content, for a dialect that has no way to say that the call failed."""
    if result.is_error:
        return [Text("The call failed."), *result.content]
    return result.content


def as_function(tool: Tool) -> Tool:
    """Return a tool that takes JSON. A freeform one gets a single parameter, and its grammar is only described."""
    if not tool.is_freeform:
        return tool
    paragraphs = [tool.description, "Give the tool's whole input as the text of `input`."]
    if tool.grammar:
        paragraphs.append(
            f"It must follow this {tool.grammar.get('syntax')} grammar:\n{tool.grammar.get('definition')}"
        )
    return Tool(tool.name, TEXT_SEPARATOR.join(filter(None, paragraphs)), FREEFORM_PARAMETERS)


def function_arguments(call: Call) -> str | Json:
    """Return a call's arguments as those of the function that `as_function` gives."""
    if call.is_freeform:
        return {"input": call.arguments}
    return call.arguments or "{}"


def is_forced(tool_choice: str | ToolName | None) -> bool:
    """Return whether the model must call a tool."""
    return tool_choice == "required" or isinstance(tool_choice, ToolName)


def data_url_of(document: Document) -> str:
    """Return a document's URL. OpenAI's clients may give a PDF as bare base64."""
    if document.url.startswith(("data:", "http://", "https://")):
        return document.url
    return f"data:application/pdf;base64,{document.url}"
