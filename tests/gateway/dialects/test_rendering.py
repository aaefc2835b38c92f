"""The marker against rendering: where a request counts as proven, two tenants' prompts part before its own text."""

import json
import random
from contextlib import suppress

import pytest
from hypothesis import given, settings

from cachewall.dialects import forms
from cachewall.dialects.marker_coverage import uncovered_settings
from cachewall.probes.specimens import Sizes, request_for, specimens_of
from cachewall.providers.kinds import KINDS
from cachewall.walls.canary import canary_of, line_of
from cachewall_wire.errors import ApiError
from tests.support.conversations import CHOSEN, request_from, requests
from tests.support.rendering import KEYRING, OWNER, STRANGER, Path, is_proven, leaks, shared_prefix
from tests.support.requests import IMAGE, MARKABLE, SCHEMA, plain, with_part
from tests.support.templates import ORDERLY, SHORTENING, TEMPLATES, RefusedError, chat_of

# An engine, one that shortens conversations, a provider of open models, and two that document their order.
TEMPLATES_OF = {
    "llamacpp": TEMPLATES,
    "ollama": SHORTENING,
    "openrouter": TEMPLATES,
    "openai": ORDERLY,
    "anthropic": ORDERLY,
}
PATHS = [Path(kind, dialect) for kind in TEMPLATES_OF for dialect in MARKABLE if dialect in KINDS[kind].dialects]
CHAT, RESPONSES, MESSAGES = (Path("llamacpp", dialect) for dialect in MARKABLE)

every_path = pytest.mark.parametrize("path", PATHS, ids="-".join)


def turns(roles):
    return [{"role": role, "content": f"{CHOSEN} {at}"} for at, role in enumerate(roles.split())]


def chat(roles, **more):
    return {"model": "chat", "messages": turns(roles), **more}


def function(name, **more):
    return {"name": name, "description": CHOSEN, "parameters": SCHEMA, **more}


def chat_tools(*names):
    return [{"type": "function", "function": function(name)} for name in names]


def agent_request(dialect, rounds):
    """System text, tools, and a task that takes so many calls."""
    request = with_part(dialect, "system", CHOSEN) | {"tools": with_part(dialect, "tools", CHOSEN)["tools"]}
    if dialect == "responses":
        request["input"] = turns("user")
    for number in range(rounds):
        request["input" if dialect == "responses" else "messages"] += call_and_result(dialect, f"call_{number}")
    return request


def call_and_result(dialect, call_id):
    call = {"name": "weather", "arguments": "{}"}
    if dialect == "chat":
        return [
            {"role": "assistant", "tool_calls": [{"id": call_id, "type": "function", "function": call}]},
            {"role": "tool", "tool_call_id": call_id, "content": CHOSEN},
        ]
    if dialect == "responses":
        return [
            {"type": "function_call", "call_id": call_id, **call},
            {"type": "function_call_output", "call_id": call_id, "output": CHOSEN},
        ]
    return [
        {"role": "assistant", "content": [{"type": "tool_use", "id": call_id, "name": "weather", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": CHOSEN}]},
    ]


def leaks_where_proven(path, request):
    """Whether it leaks, by the name of each template that takes the request and under which it counts as proven."""
    form, chats, found = path.form(request), path.chats(request), {}
    for name, template in TEMPLATES_OF[path.kind].items():
        if is_proven(path, template, form):
            with suppress(RefusedError):
                found[name] = leaks(path, template, chats)
    return found


@every_path
def test_two_tenants_prompts_part_before_their_own_text_wherever_that_counts_as_proven(path):
    @settings(max_examples=200)
    @given(requests(path.dialect))
    def check(request):
        leaking = [name for name, leaked in leaks_where_proven(path, request).items() if leaked]
        assert not leaking, json.dumps(request)

    check()


@every_path
def test_a_good_share_of_generated_requests_counts_as_proven_and_so_is_checked(path):
    generated = [request_from(random.Random(seed), path.dialect) for seed in range(100)]
    checked = [(path.form(request), leaks_where_proven(path, request)) for request in generated]
    assert sum(len(found) for _, found in checked) > len(generated) * len(TEMPLATES_OF[path.kind]) / 4
    assert {shape for form, found in checked if found for shape in form.shapes} == set(forms.SHAPES)
    assert len({form.layout for form, found in checked if found}) >= 3


@every_path
def test_ordinary_requests_are_proven_under_ordinary_templates(path):
    parts = [with_part(path.dialect, part, CHOSEN) for part in ("system", "tools", "schema")]
    for request in (plain(path.dialect, CHOSEN), *parts, agent_request(path.dialect, rounds=30)):
        assert leaks_where_proven(path, request).items() >= dict.fromkeys(ORDERLY, False).items()


@pytest.mark.parametrize("dialect", MARKABLE)
def test_without_the_marker_every_template_shares_the_tenants_text(dialect):
    path = Path("llamacpp", dialect)
    chats = path.chats(plain(dialect, CHOSEN), marker=False)
    assert all(leaks(path, template, chats) for template in TEMPLATES.values())


@pytest.mark.parametrize(
    ("template", "roles"),
    [
        ("keeps the last system", "system user system user"),
        ("merges systems", "user system user"),
        ("drops system", "system user"),
        ("folds into the last user", "system user assistant user"),
    ],
)
def test_a_marker_on_the_first_message_alone_would_not_do(template, roles):
    def first_marked(partition):
        request = chat(roles)
        first = request["messages"][0]
        first["content"] = line_of(canary_of(partition, KEYRING)) + first["content"]
        return chat_of(request)

    assert CHOSEN in shared_prefix(TEMPLATES[template], map(first_marked, [OWNER, STRANGER]))
    assert leaks_where_proven(CHAT, chat(roles))[template] is False


@every_path
@pytest.mark.parametrize("mechanism", ["marker", "salt"])
def test_every_specimen_has_the_shape_and_the_layout_that_it_claims(path, mechanism):
    for shape in forms.SHAPES:
        for layout in path.sender.dialect.layouts:
            specimens = specimens_of(path.sender, mechanism, shape, layout)
            assert specimens
            for specimen in specimens:
                form = path.form(request_for(path.sender, specimen, Sizes(100, everywhere=False)))
                assert set(form.shapes) == {"plain", shape}
                # A probe leaves the turns unmarked to test what is behind the system text, so any turns will do.
                # And where turns may be dropped, every longer conversation counts as behind it.
                if (path, shape, layout) == (CHAT, "tools", forms.USER_FIRST):
                    assert form.layout == forms.SYSTEM_FIRST  # It gets a system message, as a tenant's would.
                elif layout != forms.BEHIND_SYSTEM and not path.sender.route.rendering.drops_turns:
                    assert form.layout == layout
            if layout == forms.BEHIND_SYSTEM:
                most_searching = request_for(path.sender, specimens[0], Sizes(100, everywhere=False))
                assert path.form(most_searching).layout == layout


@every_path
def test_a_growing_conversations_prompt_extends_the_one_before(path):
    @settings(max_examples=25)
    @given(requests(path.dialect))
    def check(request):
        key = "input" if path.dialect == "responses" else "messages"
        whole = turns("user") if isinstance(request[key], str) else request[key]
        whole = [turn for turn in whole if "tools" not in turn] + turns("assistant user")
        before = ""
        for count in range(1, len(whole) + 1):
            prompt = TEMPLATES["tools first"].render(chat_of(path.sent(request | {key: whole[:count]})))
            assert prompt.startswith(before)
            before = prompt

    check()


@pytest.mark.parametrize("dialect", MARKABLE)
@pytest.mark.parametrize("role", [CHOSEN, "System", "user ", ""])
def test_a_role_outside_the_fixed_list_is_refused(dialect, role):
    key = "input" if dialect == "responses" else "messages"
    with pytest.raises(ApiError) as refusal:
        Path("llamacpp", dialect).sent(plain(dialect) | {key: [{"role": role, "content": "Hello"}]})
    assert refusal.value.status == 400 and refusal.value.param.endswith("role")


CUSTOM = {"type": "custom", "name": "edit", "description": CHOSEN}
NAMESPACE = {"type": "namespace", "name": "files", "tools": [CUSTOM, {"type": "function", **function("read")}]}
SECOND_ALLOWED = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "second"}}]}
NAMELESS = {"type": "json_schema", "json_schema": {"schema": {"$defs": {CHOSEN: {}}}}}


@pytest.mark.parametrize(
    ("path", "template", "body"),
    [
        (CHAT, "knows only functions", chat("user", tools=[{"type": "custom", "custom": CUSTOM}, *chat_tools("a")])),
        (
            CHAT,
            "prints only chosen tools",
            chat(
                "user",
                tools=chat_tools("first", "second"),
                tool_choice={"type": "allowed_tools", "allowed_tools": SECOND_ALLOWED},
            ),
        ),
        (CHAT, "descriptions first", chat("user", response_format=NAMELESS)),
        (RESPONSES, "unpacks namespaces", plain("responses", tools=[CUSTOM, NAMESPACE])),
    ],
)
def test_the_marker_covers_what_an_engine_puts_first_by_leaving_the_rest_out(path, template, body):
    assert leaks_where_proven(path, body)[template] is False


def with_opening(part, *later):
    return {"model": "chat", "messages": [{"role": "user", "content": [part]}, *later]}


HOSTED_CHAT = Path("openrouter", "chat")
SOUND = {"type": "input_audio", "input_audio": {"data": f"{CHOSEN}AA", "format": "wav"}}
PICTURE = {"type": "image_url", "image_url": {"url": f"{IMAGE[:-12]}{CHOSEN}AA"}}
CALL_FIRST = {"model": "chat", "messages": turns("system") + call_and_result("chat", "one") + turns("user")}
SEARCH = {"type": "web_search_20250305", "name": "web_search", "allowed_domains": [CHOSEN]}
THINKING_USER = {"role": "user", "content": "Hello", "reasoning_content": CHOSEN}
WITH_ARGUMENT = {"name": "read", "parameters": {"properties": {CHOSEN: {}}}}
OWN_TOOL = {"name": "read", "input_schema": SCHEMA}
DEVELOPER_FIRST = plain("responses", tools=[{"type": "function", **function("ToolId")}]) | {
    "input": turns("developer user")
}


@pytest.mark.parametrize(
    ("path", "template", "body"),
    [
        (CHAT, "tools before the question", chat("developer user", tools=chat_tools("ToolId"))),
        (CHAT, "attachments first", with_opening(SOUND)),
        (CHAT, "media first", with_opening(PICTURE, *turns("system"))),
        (CHAT, "folds, demands the user first", CALL_FIRST),
        (CHAT, "folds, drops a greeting", {"model": "chat", "messages": [*turns("system"), THINKING_USER]}),
        (RESPONSES, "drops developer, names first", DEVELOPER_FIRST),
        (MESSAGES, "built-in tools first", plain("messages", tools=[OWN_TOOL, SEARCH])),
        (MESSAGES, "sorts keys", plain("messages", tools=[OWN_TOOL | {"allowed_callers": [CHOSEN]}])),
        (Path("ollama", "chat"), "drops system", chat("system" + " user assistant" * 4 + " user")),
        (HOSTED_CHAT, "sorts tools behind the system", chat("user", tools=chat_tools("z", "a"))),
        (HOSTED_CHAT, "lists the tools' names", chat("user", tools=chat_tools("ToolId1", "ToolId2"))),
        (HOSTED_CHAT, "signatures first", chat("user", tools=[{"type": "function", "function": WITH_ARGUMENT}])),
        (HOSTED_CHAT, "bodies first", chat("user", response_format=NAMELESS)),
    ],
)
def test_what_the_marker_cannot_cover_is_not_proven(path, template, body):
    template = TEMPLATES_OF[path.kind][template]
    assert leaks(path, template, path.chats(body))
    assert not is_proven(path, template, path.form(body))


@pytest.mark.parametrize("setting", [{"schema": {}, "note": CHOSEN}, {CHOSEN: 1}, [["word"] * 4] * 4, list(range(100))])
def test_text_cannot_hide_in_a_setting_that_the_operator_allows(setting):
    assert uncovered_settings({"style": setting}) == forms.FREE_SETTING
    assert not uncovered_settings({"style": {"tone": "formal", "level": 2}})
