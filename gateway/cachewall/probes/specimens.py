"""The requests that a proof sends: one of each shape and layout, with fresh text wherever a tenant could put its own.

If a template prints any of that text ahead of the marker, a stranger who sends the same request hits it.
"""

import math
import random
import secrets
import string
from typing import NamedTuple

from cachewall.dialects import forms
from cachewall.dialects.json_values import Json
from cachewall.dialects.public.declared import PublicPrefix
from cachewall.probes.client import ProbeClient
from cachewall.probes.prompts import prose
from cachewall.probes.specimen_parts import Tool, add_image, add_output_schema, add_tools, call_and_result, turns_of

_SHORT_TOKENS = 20
_TOKENS_PER_DENSE_NAME = 60  # at least
_ENGINE_IMAGE_PIXELS = 448
_HOSTED_IMAGE_PIXELS = 768

# The roles of each layout. A template may refuse the first specimen, and then the second stands for the layout.
_ROLES = {
    forms.USER_FIRST: ["user assistant user"],
    forms.SYSTEM_FIRST: ["system user assistant user"],
    forms.MIXED_SYSTEM: ["system user system assistant user", "system system user assistant user"],
    forms.BEHIND_SYSTEM: ["system assistant user", "system user assistant user"],
    forms.DECLARED_SYSTEM: ["system user assistant user"],
}
# Only a leading developer message leaves a Responses request with no system text, should a template drop that role.
_DEVELOPER_ROLES = ["developer user developer assistant user", "developer user assistant user"]
# A template may print tools or a schema ahead of the user's last turn, which is the very front if there is only one.
_ONE_TURN_ROLES = {forms.USER_FIRST: "user", forms.SYSTEM_FIRST: "system user", forms.MIXED_SYSTEM: "developer user"}


class Specimen(NamedTuple):
    """The outline of a request, which `request_for` fills with fresh text."""

    shape: str
    layout: str
    roles: str = "user"  # of its turns, with spaces between
    free_name: bool = False  # The tool's name is long text. Only an upstream that checks no name takes that.
    ends_with_result: bool = False  # A call and its result follow the last turn.


class Sizes(NamedTuple):
    """How long the texts of a request are."""

    tokens: int  # of a long text, which is enough to be cached
    everywhere: bool  # Every text is long. If not, only the likeliest to be shared is, which costs less.

    def text(self, *, long: bool = False) -> str:
        """Return fresh text, which is short unless it is to be `long` or every text is."""
        if long or self.everywhere:
            return prose(self.tokens)
        return prose(_SHORT_TOKENS)


def specimens_of(client: ProbeClient, mechanism: str, shape: str, layout: str) -> list[Specimen]:
    """Return the specimens with which to try a layout, most searching first. The first one taken is used."""
    route = client.route
    specimens = [Specimen(shape, layout, roles) for roles in _ROLES.get(layout, ["user"])]
    if mechanism == "salt" or layout == forms.DECLARED_SYSTEM:
        return specimens
    if not route.rendering.keeps_order:
        specimens = _for_unknown_template(client, shape, layout, specimens)
    if mechanism == "public":  # It tries what the marker's proof tries, since a salted kind has no such proof.
        return specimens
    takes_any_name = route.kind.self_hosted or route.upstream.kind == "generic"
    if shape == "tools" and takes_any_name:
        with_free_names = [specimen._replace(free_name=True) for specimen in specimens]
        return with_free_names + specimens
    return specimens


def request_for(client: ProbeClient, specimen: Specimen, sizes: Sizes) -> Json:
    """Build this specimen's request from text that nobody has sent before."""
    if not client.dialect.markable:
        return _raw_prompt_request(client, specimen.layout, sizes.tokens)
    long_index = _index_of_long_turn(client, specimen)
    turns = []
    for index, role in enumerate(specimen.roles.split()):
        turns.append((role, sizes.text(long=index == long_index)))
    request = client.request(turns)
    tools = _tools_for(client, specimen, sizes) if specimen.shape == "tools" else []
    _add_shape(request, client, specimen, sizes, tools)
    return request


def public_request_for(client: ProbeClient, specimen: Specimen, sizes: Sizes, prefix: PublicPrefix) -> Json:
    """Build this specimen's request from a public prefix, and from text that nobody has sent before."""
    turns = [(role, sizes.text()) for role in specimen.roles.split()]
    first_role, own_text = turns[0]
    turns[0] = (first_role, prefix.text if specimen.layout == forms.DECLARED_SYSTEM else f"{prefix.text}\n{own_text}")
    request = client.request(turns)
    _add_shape(request, client, specimen, sizes, [Tool(tool["name"], tool["parameters"]) for tool in prefix.tools])
    return request


def public_tools_for(client: ProbeClient) -> list[Json]:
    """Return the tools of a made-up public prefix, in the client's dialect."""
    request: Json = {}
    add_tools(
        request, client.dialect, [Tool(_dense_name(letter), _object_schema(prose(_SHORT_TOKENS))) for letter in "za"]
    )
    tools: list[Json] = request["tools"]
    return tools


def _add_shape(request: Json, client: ProbeClient, specimen: Specimen, sizes: Sizes, tools: list[Tool]) -> None:
    if specimen.shape == "tools":
        _add_tools_and_a_call(request, client, specimen, sizes, tools)
    elif specimen.shape == "schema":
        add_output_schema(request, client.dialect, _output_schema(client, specimen, sizes))
    elif specimen.shape == "media":
        side_pixels = _ENGINE_IMAGE_PIXELS if client.route.kind.self_hosted else _HOSTED_IMAGE_PIXELS
        add_image(request, client.dialect, side_pixels)


def _for_unknown_template(client: ProbeClient, shape: str, layout: str, usual: list[Specimen]) -> list[Specimen]:
    """Return the specimens that test the marker where nothing is known of the order of a prompt."""
    drops_turns = client.route.rendering.drops_turns
    if layout == forms.BEHIND_SYSTEM:
        if drops_turns:  # The upstream itself may leave the assistant's turn first, so no other specimen can stand in.
            return [usual[0]]
        return usual

    if layout == forms.MIXED_SYSTEM:
        developer_may_lead = client.dialect.name == "responses" and not drops_turns and shape != "media"
        if not developer_may_lead:
            return usual
        if shape in ("tools", "schema"):
            return _one_turn_specimens(shape, layout) + usual
        return [Specimen(shape, layout, roles) for roles in _DEVELOPER_ROLES] + usual

    if shape in ("tools", "schema"):
        return _one_turn_specimens(shape, layout)
    return usual


def _one_turn_specimens(shape: str, layout: str) -> list[Specimen]:
    specimen = Specimen(shape, layout, _ONE_TURN_ROLES[layout])
    if shape == "tools":
        return [specimen._replace(ends_with_result=True), specimen]
    return [specimen]


def _index_of_long_turn(client: ProbeClient, specimen: Specimen) -> int | None:
    """Choose the turn that is likeliest to come ahead of any marker, or None if no turn needs to be long."""
    # A hosted provider prints a tool or a schema first. An engine's template may leave either out.
    if specimen.shape in ("tools", "schema") and not client.route.kind.self_hosted:
        return None
    roles = specimen.roles.split()
    if roles[0] == "system" and (client.route.rendering.keeps_order or specimen.layout == forms.BEHIND_SYSTEM):
        return next(index for index, role in enumerate(roles) if role != "system")
    return len(roles) - 1


def _tests_reordering(client: ProbeClient, specimen: Specimen) -> bool:
    """Return whether to pay for testing every way in which a template may reorder tools or a schema.

    That is done once, in the form where the least system text covers them.
    """
    has_least_system_text = specimen.layout == client.dialect.layouts[0] or specimen.roles.startswith("developer")
    return has_least_system_text and not client.route.rendering.keeps_order


def _raw_prompt_request(client: ProbeClient, layout: str, tokens: int) -> Json:
    request = client.request([("user", prose(tokens))])
    if layout == forms.TOKEN_IDS:
        request["prompt"] = [random.randrange(1000, 10000) for _ in range(tokens)]  # Every vocabulary has these.
    elif layout == forms.BATCH:
        request["prompt"] = [request["prompt"], prose(tokens)]
    return request


def _add_tools_and_a_call(
    request: Json, client: ProbeClient, specimen: Specimen, sizes: Sizes, tools: list[Tool]
) -> None:
    """Define tools in a request, and add a call with its result if the conversation has a place for one."""
    add_tools(request, client.dialect, tools)
    exchange = call_and_result(client.dialect, tools[1].name, result=sizes.text())
    turns = turns_of(request)
    call_may_come_first = specimen.layout == forms.BEHIND_SYSTEM and client.route.rendering.drops_turns
    if specimen.ends_with_result:
        turns.extend(exchange)
    elif call_may_come_first or specimen.roles.endswith("user assistant user"):
        turns[-2:-2] = exchange  # ahead of the assistant's last turn


def _tools_for(client: ProbeClient, specimen: Specimen, sizes: Sizes) -> list[Tool]:
    """Return two or more tools. Only the first carries the marker, and its name sorts last."""
    tests_reordering = _tests_reordering(client, specimen)
    first_is_long = tests_reordering or specimen.layout in (forms.USER_FIRST, forms.SYSTEM_FIRST)
    second_is_long = not first_is_long or (tests_reordering and specimen.free_name)
    first_schema = _object_schema(sizes.text(long=first_is_long))
    second_schema = _object_schema(sizes.text(long=second_is_long))
    first_name = f"z{prose(sizes.tokens)}" if specimen.free_name else _dense_name("z")
    tools = [Tool(first_name, first_schema), Tool(_dense_name("a"), second_schema)]

    # A template may print a signature, or a list of the tools, ahead of the first description.
    if tests_reordering:
        for name in _dense_names("p", sizes.tokens):
            first_schema["properties"][name] = {"type": "string"}
        if not specimen.free_name:
            for name in _dense_names("a", sizes.tokens):
                tools.append(Tool(name, {"type": "object", "properties": {}}))
    return tools


def _output_schema(client: ProbeClient, specimen: Specimen, sizes: Sizes) -> Json:
    schema = _object_schema(prose(sizes.tokens))
    if sizes.everywhere or _tests_reordering(client, specimen):
        # With sorted keys, definitions come ahead of the description.
        schema["$defs"] = {"other": {"type": "string", "description": prose(sizes.tokens)}}
        schema["properties"]["other"] = {"$ref": "#/$defs/other"}
        schema["required"].append("other")
    return schema


def _object_schema(description: str) -> Json:
    properties = {"note": {"type": "string", "description": description}}
    return {"type": "object", "properties": properties, "required": ["note"], "additionalProperties": False}


def _dense_name(first_letter: str) -> str:
    """Return a name of the greatest length that providers take, spelt to make as many tokens as it can."""
    pairs = (secrets.choice(string.digits) + secrets.choice(string.ascii_lowercase) for _ in range(31))
    return first_letter + "".join(pairs) + "0"


def _dense_names(first_letter: str, tokens: int) -> list[str]:
    """Return enough dense names to make up so many tokens."""
    return [_dense_name(first_letter) for _ in range(math.ceil(tokens / _TOKENS_PER_DENSE_NAME))]
