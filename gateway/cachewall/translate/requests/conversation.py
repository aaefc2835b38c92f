"""A request in no particular dialect."""

from typing import Literal

from msgspec import Struct

from cachewall.dialects.json_values import Json
from cachewall.translate.tool_names import ToolName

Role = Literal["user", "assistant"]


class Text(Struct):
    """Words of the user's or the assistant's, or of a system message that comes after the conversation has begun."""

    text: str
    is_system: bool = False


class Image(Struct):
    """An image, by a URL that may be a `data:` one."""

    url: str
    detail: str | None = None


class Document(Struct):
    """A file such as a PDF, by a URL that may be a `data:` one."""

    url: str
    filename: str | None = None


class Reasoning(Struct):
    """Reasoning that this same upstream made, in the form that it takes back."""

    state: Json


class Call(Struct):
    """A call of a tool. Its arguments are JSON, as an object or as text, unless the tool is freeform."""

    id: str
    tool: ToolName
    arguments: str | Json
    is_freeform: bool = False


Content = Text | Image | Document


class Result(Struct):
    """What a call returned."""

    call_id: str
    content: list[Content]
    is_error: bool = False


Part = Content | Reasoning | Call | Result


class Turn(Struct):
    """All that one side says before the other speaks. Tools' results are the user's."""

    role: Role
    parts: list[Part]

    def results(self) -> list[Result]:
        return [part for part in self.parts if isinstance(part, Result)]

    def content(self) -> list[Content]:
        return [part for part in self.parts if isinstance(part, Content)]


class Tool(Struct):
    """A tool that the client runs. A freeform one takes any text, or text in a grammar, in place of JSON."""

    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    is_freeform: bool = False
    grammar: Json | None = None  # its `syntax` and `definition`


class OutputFormat(Struct):
    """A demand for JSON. Without a schema, any object will do."""

    schema: Json | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class Conversation(Struct):
    """What a request says and asks for."""

    system: list[str] = []
    turns: list[Turn] = []
    tools: dict[ToolName, Tool] = {}
    tool_choice: str | ToolName | None = None  # `auto`, `none`, `required`, or the tool that must be called
    parallel_calls: bool | None = None
    output_format: OutputFormat | None = None
    max_output_tokens: int | None = None
    stop: list[str] = []
    effort: str | None = None  # of reasoning
    user: str | None = None
    lost_reasoning: bool = False  # Some of its reasoning was another upstream's, and is left out.

    def add(self, role: Role, part: Part) -> None:
        """Add a part to the latest turn if that has this role, and else to a new one."""
        if not self.turns or self.turns[-1].role != role:
            self.turns.append(Turn(role, []))
        self.turns[-1].parts.append(part)

    def add_system(self, text: str) -> None:
        """Add a system text. A late one stays where it is, since moving it up would change the prompt's start."""
        if not text:
            return
        if self.turns:
            self.add("user", Text(text, is_system=True))
        else:
            self.system.append(text)

    def add_tool(self, tool: Tool) -> None:
        self.tools[tool.name] = tool

    def allow_only(self, names: set[ToolName]) -> None:
        """Remove the other tools. That is the one way to forbid them which every dialect has."""
        self.tools = {name: tool for name, tool in self.tools.items() if name in names}
