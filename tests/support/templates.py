"""Small chat templates that hoist, merge, drop and reorder, and the step by which an engine reaches them.

A template is a list of steps that rearrange a `Chat`, and an order in which to print what is left.
"""

import json
from collections.abc import Callable
from typing import NamedTuple

SYSTEM_ROLES = ("system", "developer")
_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image", "image_url", "input_image")


class RefusedError(Exception):
    """The template does not take this conversation."""


class Part(NamedTuple):
    kind: str  # text, image or attachment
    text: str  # Media stand for themselves, since a cache tells them apart by their bytes.


class Turn(NamedTuple):
    role: str
    parts: tuple[Part, ...] = ()
    name: str = ""
    reasoning: str = ""
    calls: tuple[dict, ...] = ()


class Chat(NamedTuple):
    """A request of any dialect, as an engine hands it to a template."""

    turns: list[Turn]
    tools: list[dict]  # each flat, with its `type`
    schema: dict
    chosen: list[str]  # the tools that `tool_choice` names


def chat_of(body):
    given = body.get("messages") or body.get("input") or []
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if system := body.get("system") or body.get("instructions"):
        items = [{"role": "system", "content": system}, *items]
    tools = [*body.get("tools", []), *body.get("functions", [])]
    tools += [tool for item in items for tool in item.get("tools", [])]
    turns = [turn for item in items if "tools" not in item for turn in _turns_of(item)]
    schema = (
        body.get("response_format", {}).get("json_schema")
        or body.get("text", {}).get("format")
        or body.get("output_config", {}).get("format")
    )
    return Chat(turns, [_flat(tool) for tool in tools], schema or {}, _names_in(body.get("tool_choice")))


def _turns_of(item):
    if item.get("type") == "function_call":
        return [Turn("assistant", calls=(item,))]
    if item.get("type") == "function_call_output":
        return [Turn("tool", _parts_of(item["output"]))]
    if item.get("type") == "reasoning":
        return [Turn("assistant", reasoning="".join(part["text"] for part in item["summary"]))]
    content = item.get("content")
    calls = [call["function"] for call in item.get("tool_calls", [])]
    results = []
    if isinstance(content, list):
        calls += [block for block in content if block["type"] == "tool_use"]
        results = [Turn("tool", _parts_of(block["content"])) for block in content if block["type"] == "tool_result"]
        content = [block for block in content if block["type"] not in ("tool_use", "tool_result")]
    if results and not content:
        return results
    reasoning = item.get("reasoning_content", "")
    return [*results, Turn(item["role"], _parts_of(content), item.get("name", ""), reasoning, tuple(calls))]


def _parts_of(content):
    if not isinstance(content, list):
        return (Part("text", content),) if content else ()
    return tuple(map(_part_of, content))


def _part_of(part):
    if part["type"] in _TEXT_PARTS:
        return Part("text", part["text"])
    return Part("image" if part["type"] in _IMAGE_PARTS else "attachment", json.dumps(part))


def _flat(tool):
    kind = tool.get("type", "function")
    definition = tool.get(kind, tool)
    return {"type": kind} | {"parameters" if key == "input_schema" else key: item for key, item in definition.items()}


def _names_in(choice):
    if isinstance(choice, list):
        return [name for item in choice for name in _names_in(item)]
    if not isinstance(choice, dict):
        return []
    return [choice["name"]] if "name" in choice else _names_in(list(choice.values()))


# Steps that move or drop turns


def _split(chat):
    systems = [turn for turn in chat.turns if turn.role == "system"]
    return systems, [turn for turn in chat.turns if turn.role != "system"]


def _parts_in(turns):
    return tuple(part for turn in turns for part in turn.parts)


def developer_as_system(chat):
    turns = [turn._replace(role="system") if turn.role == "developer" else turn for turn in chat.turns]
    return chat._replace(turns=turns)


def drop_developer(chat):
    return chat._replace(turns=[turn for turn in chat.turns if turn.role != "developer"])


def drop_system(chat):
    return chat._replace(turns=_split(chat)[1])


def drop_late_system(chat):
    return chat._replace(turns=chat.turns[:1] + [turn for turn in chat.turns[1:] if turn.role != "system"])


def keep_first_system(chat):
    systems, others = _split(chat)
    return chat._replace(turns=systems[:1] + others)


def keep_last_system(chat):
    systems, others = _split(chat)
    return chat._replace(turns=systems[-1:] + others)


def merge_systems(chat):
    systems, others = _split(chat)
    return chat._replace(turns=[Turn("system", _parts_in(systems)), *others] if systems else others)


def _fold_system(chat, which):
    systems, others = _split(chat)
    if users := [at for at, turn in enumerate(others) if turn.role == "user"]:
        user = others[users[which]]
        others[users[which]] = user._replace(parts=_parts_in(systems) + user.parts)
    return chat._replace(turns=others)


def fold_into_first_user(chat):
    return _fold_system(chat, 0)


def fold_into_last_user(chat):
    return _fold_system(chat, -1)


def demand_user_first(chat):
    """Calls and their results do not count as speaking."""
    speakers = [turn.role for turn in chat.turns if turn.role in ("user", "assistant") and not turn.calls]
    if speakers[:1] != ["user"]:
        raise RefusedError
    return chat


def drop_greeting(chat):
    """What the assistant says before the user has spoken."""
    first_user = next((at for at, turn in enumerate(chat.turns) if turn.role == "user"), len(chat.turns))
    kept = [turn for turn in chat.turns[:first_user] if turn.role != "assistant"]
    return chat._replace(turns=kept + chat.turns[first_user:])


def drop_oldest_turns(chat):
    """Only from a conversation that is longer than any probe's."""
    if len(chat.turns) <= 6:
        return chat
    return chat._replace(turns=[turn for turn in chat.turns[:-3] if turn.role == "system"] + chat.turns[-3:])


def keep_last_turn(chat):
    systems, others = _split(chat)
    return chat._replace(turns=systems + others[-1:])


def newest_first(chat):
    return chat._replace(turns=chat.turns[::-1])


# Steps that move media


def _first_in_each_turn(chat, kinds):
    def reordered(turn):
        return turn._replace(parts=tuple(sorted(turn.parts, key=lambda part: part.kind not in kinds)))

    return chat._replace(turns=list(map(reordered, chat.turns)))


def media_first(chat):
    return _first_in_each_turn(chat, ("image", "attachment"))


def attachments_first(chat):
    return _first_in_each_turn(chat, ("attachment",))


def gather_images(chat):
    """All of them, in a turn of their own behind the leading system text."""
    images = tuple(part for part in _parts_in(chat.turns) if part.kind == "image")
    lead = _leading_systems(chat)
    return chat._replace(turns=[*lead, Turn("images", images), *chat.turns[len(lead) :]])


def hoist_images(chat):
    images = tuple(part for part in _parts_in(chat.turns) if part.kind == "image")
    return chat._replace(turns=[Turn("images", images), *chat.turns])


# Steps that move or drop tools


def sort_tools(chat):
    return chat._replace(tools=sorted(chat.tools, key=lambda tool: tool.get("name", "")))


def only_functions(chat):
    return chat._replace(tools=[tool for tool in chat.tools if tool["type"] == "function"])


def only_chosen_tools(chat):
    return chat._replace(tools=[tool for tool in chat.tools if not chat.chosen or tool.get("name") in chat.chosen])


def drop_deferred_tools(chat):
    return chat._replace(tools=[tool for tool in chat.tools if not tool.get("defer_loading")])


def unpack_namespaces(chat):
    return chat._replace(tools=[inner for tool in chat.tools for inner in tool.get("tools", [tool])])


def built_in_tools_first(chat):
    own = ("function", "custom", "namespace")
    return chat._replace(tools=sorted(chat.tools, key=lambda tool: tool["type"] in own))


# Ways to print a tool or a schema


def sorted_keys(definition):
    return json.dumps(definition, sort_keys=True)


def _field_by_field(*keys):
    return lambda definition: " ".join(sorted_keys(definition[key]) for key in keys if key in definition)


name_first = _field_by_field("name", "description", "parameters", "schema")
description_first = _field_by_field("description", "name", "parameters", "schema")
body_first = _field_by_field("parameters", "schema", "description", "name")


def signature_first(definition):
    arguments = ", ".join(definition.get("parameters", {}).get("properties", ()))
    return f"({arguments}) {description_first(definition)}"


def _leading_systems(chat):
    count = next((at for at, turn in enumerate(chat.turns) if turn.role not in SYSTEM_ROLES), len(chat.turns))
    return chat.turns[:count]


def _printed(turn):
    fields = [turn.name, turn.reasoning, *(part.text for part in turn.parts), *map(json.dumps, turn.calls)]
    return f"<{turn.role}> {' '.join(filter(None, fields))} </{turn.role}>"


class Template(NamedTuple):
    """In `order`, `system` is the leading system text, and `names` lists the tools.

    The other `turns` may be split at the user's last, into `history` and `question`.
    """

    steps: tuple[Callable[[Chat], Chat], ...] = ()
    order: str = "system tools schema turns"
    show: Callable[[dict], str] = json.dumps

    def render(self, chat):
        for step in self.steps:
            chat = step(chat)
        lead = _leading_systems(chat)
        turns = chat.turns[len(lead) :]
        last_user = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=0)
        sections = {
            "system": map(_printed, lead),
            "names": (tool.get("name", "") for tool in chat.tools),
            "tools": map(self.show, chat.tools),
            "schema": map(self.show, [chat.schema] if chat.schema else []),
            "turns": map(_printed, turns),
            "history": map(_printed, turns[:last_user]),
            "question": map(_printed, turns[last_user:]),
        }
        return "".join(f"{line}\n" for section in self.order.split() for line in sections[section])


TOOLS_FIRST = "tools schema system turns"
SCHEMA_FIRST = "schema tools system turns"
TOOLS_LATE = "system history tools schema question"

# What a provider that documents its order may do.
ORDERLY = {
    "in order": Template(),
    "tools first": Template(order=TOOLS_FIRST),
    "schema first": Template(order=SCHEMA_FIRST),
    "merges systems": Template((developer_as_system, merge_systems)),
    "keeps the first system": Template((developer_as_system, keep_first_system)),
    "keeps the last system": Template((developer_as_system, keep_last_system)),
}

# What the template of a model may do.
TEMPLATES = ORDERLY | {
    "drops system": Template((developer_as_system, drop_system)),
    "drops late systems": Template((drop_developer, drop_late_system)),
    "drops developer, names first": Template((drop_developer,), show=name_first),
    "drops developer, media first": Template((drop_developer, media_first)),
    "drops developer, keeps the last turn": Template((drop_developer, keep_last_turn)),
    "folds into the first user": Template((fold_into_first_user,)),
    "folds into the last user": Template((fold_into_last_user,)),
    "folds, demands the user first": Template((demand_user_first, fold_into_first_user)),
    "folds, drops a greeting": Template((drop_greeting, fold_into_first_user)),
    "keeps the last turn": Template((keep_last_turn,)),
    "newest first": Template((newest_first,)),
    "media first": Template((media_first,)),
    "attachments first": Template((attachments_first,)),
    "gathers images": Template((gather_images,)),
    "hoists images": Template((hoist_images,)),
    "sorts keys": Template(order=TOOLS_FIRST, show=sorted_keys),
    "sorts keys behind the system": Template(show=sorted_keys),
    "sorts tools": Template((sort_tools,), TOOLS_FIRST),
    "sorts tools behind the system": Template((sort_tools,)),
    "tools before the question": Template((drop_developer,), TOOLS_LATE, name_first),
    "sorted tools before the question": Template((fold_into_last_user, sort_tools), TOOLS_LATE, sorted_keys),
    "names first": Template(order=TOOLS_FIRST, show=name_first),
    "descriptions first": Template(order=SCHEMA_FIRST, show=description_first),
    "signatures first": Template(order=TOOLS_FIRST, show=signature_first),
    "bodies first": Template(order=SCHEMA_FIRST, show=body_first),
    "lists the tools' names": Template(order=f"names {TOOLS_FIRST}"),
    "knows only functions": Template((only_functions,), TOOLS_FIRST),
    "unpacks namespaces": Template((unpack_namespaces, only_functions, drop_deferred_tools), TOOLS_FIRST),
    "prints only chosen tools": Template((unpack_namespaces, only_chosen_tools), TOOLS_FIRST),
    "built-in tools first": Template((built_in_tools_first,), TOOLS_FIRST),
}

# The same on an engine that shortens long conversations.
SHORTENING = {name: each._replace(steps=(drop_oldest_turns, *each.steps)) for name, each in TEMPLATES.items()}
