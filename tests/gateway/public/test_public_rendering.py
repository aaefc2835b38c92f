"""Public prefixes against rendering: where one is shared, two tenants' prompts agree on declared text only."""

import json
import random
from contextlib import suppress
from functools import cache

import pytest

from cachewall.calls.outbound import rebuild
from cachewall.calls.public_part import PublicPart, match_prefix, needs_only_turns_marked
from cachewall.dialects import forms
from cachewall.dialects.public.declared import PublicPrefix
from cachewall.dialects.public.matching import Match, NearMiss
from cachewall.probes.proof_probe import leak_breaks_proof
from cachewall.probes.public_trials import new_public_part, public_layouts
from cachewall.probes.specimens import Sizes, public_request_for, specimens_of
from cachewall.providers.kinds import KINDS
from tests.support.conversations import CHOSEN, request_from
from tests.support.public import DECLARED, tools_in, with_system
from tests.support.rendering import KEYRING, OWNER, STRANGER, Path, is_proven, shared_prefix
from tests.support.requests import MARKABLE
from tests.support.templates import ORDERLY, SHORTENING, TEMPLATES, RefusedError, chat_of

TEMPLATES_OF = {"vllm": TEMPLATES, "llamacpp": TEMPLATES, "ollama": SHORTENING, "openai": ORDERLY, "anthropic": ORDERLY}
PATHS = [Path(kind, dialect) for kind in TEMPLATES_OF for dialect in MARKABLE if dialect in KINDS[kind].dialects]
PREFIXES = [PublicPrefix.of("tools", DECLARED, tools_in("chat")), PublicPrefix.of("plain", DECLARED, [])]
CHAT = Path("llamacpp", "chat")

every_path = pytest.mark.parametrize("path", PATHS, ids="-".join)


@cache
def specimen_chats(path, specimen):
    """An owner's, and three strangers': of the same text, of other text behind the prefix, and of another prefix."""

    def chat(request, public, partition):
        system_only = specimen.layout == forms.BEHIND_SYSTEM
        return chat_of(path.sent(request, partition, public=public, system_only=system_only))

    def fresh(public):
        return public_request_for(path.sender, specimen, Sizes(100, everywhere=True), public.prefix)

    public, other = (new_public_part(path.sender, specimen, 300) for _ in range(2))
    request = fresh(public)
    strangers = [(request, public), (fresh(public), public), (fresh(other), other)]
    return chat(request, public, OWNER), *(chat(*each, STRANGER) for each in strangers)


def try_layout(path, template, shape, layout):
    for specimen in specimens_of(path.sender, "public", shape, layout):
        with suppress(RefusedError):
            owner, *others = specimen_chats(path, specimen)
            same_text, same_prefix, other_prefix = (len(shared_prefix(template, [owner, each])) for each in others)
            if same_prefix < other_prefix + 500:
                return "not tried"
            return "leak" if same_text > same_prefix + 100 else "clean"
    return "not tried"


@cache
def public_layouts_under(path, template, shape):
    """As a proof finds them."""
    outcomes = {layout: try_layout(path, template, shape, layout) for layout in public_layouts(path.sender, shape)}
    is_broken = any(found == "leak" and leak_breaks_proof("public", shape, name) for name, found in outcomes.items())
    if is_broken or outcomes[forms.SYSTEM_FIRST] == "not tried":
        return set()
    return {layout for layout, outcome in outcomes.items() if outcome == "clean"}


def rebuilt(path, request):
    result = rebuild(path.sender.dialect, request, path.sender.route, KEYRING, OWNER, None)
    return result.dialect, result.request, result.form


def shared_texts(path, request):
    """What two tenants' prompts have in common, by the name of each template under which the prefix is shared."""
    sender = path.sender
    dialect, fields, form = rebuilt(path, request)
    match = match_prefix(dialect, fields, form, sender.route, PREFIXES)
    if not isinstance(match, Match):
        return {}
    may_mark_only_turns = needs_only_turns_marked(dialect, fields, match)
    may_mark_only_turns = may_mark_only_turns and (form.shapes, form.layout) == (("plain", "tools"), forms.SYSTEM_FIRST)
    chats = cache(lambda only_turns: path.chats(request, public=PublicPart(match.prefix, only_turns)))
    found = {}
    for name, template in TEMPLATES_OF[path.kind].items():
        layouts = [public_layouts_under(path, template, shape) for shape in form.shapes]
        is_salted = KINDS[path.kind].dialects[path.dialect]  # Then the marker has no proof of its own.
        if (is_salted or is_proven(path, template, form)) and all(form.layout in each for each in layouts):
            with suppress(RefusedError):
                only_turns = bool(may_mark_only_turns) and forms.DECLARED_SYSTEM in layouts[-1]
                found[name] = shared_prefix(template, chats(only_turns))
    return found


def generated(seed, dialect):
    """A generated request, with the declared text put in front of its system text, and the declared tools or none."""
    rng = random.Random(seed)
    request = request_from(rng, dialect)
    request.pop("tool_choice", None)
    if request.pop("tools", None):
        request["tools"] = tools_in(dialect)
    system = DECLARED + rng.choice(["", "", f" {CHOSEN}", f"\n{CHOSEN} text"])
    if dialect == "messages":
        return request | {"system": rng.choice([system, [{"type": "text", "text": system}]])}
    key = "messages" if dialect == "chat" else "input"
    if dialect == "responses" and (isinstance(request[key], str) or rng.random() < 0.5):
        return request | {"instructions": system}
    request.pop("instructions", None)
    return request | {key: [{"role": rng.choice(["system", "system", "developer"]), "content": system}, *request[key]]}


@every_path
def test_two_tenants_prompts_agree_on_declared_text_only_wherever_a_prefix_is_shared(path):
    shared_count = 0
    for seed in range(150):
        request = generated(seed, path.dialect)
        for template, text in shared_texts(path, request).items():
            assert CHOSEN not in text, (template, json.dumps(request))
            shared_count += DECLARED in text
    assert shared_count > 150 * len(TEMPLATES_OF[path.kind]) / 10


@every_path
@pytest.mark.parametrize("own_text", ["", f" {CHOSEN}"])
def test_an_ordinary_request_shares_all_of_the_declared_text_under_ordinary_templates(path, own_text):
    for more in ({}, {"tools": tools_in(path.dialect)}):
        found = shared_texts(path, with_system(path.dialect, DECLARED + own_text, CHOSEN, **more))
        assert all(DECLARED in found[name] for name in ORDERLY)


def test_tools_behind_the_system_text_are_shared_only_where_a_probe_shows_that_safe():
    request = with_system("chat", DECLARED, CHOSEN, tools=tools_in("chat"))
    request["messages"] += [{"role": "assistant", "content": "Yes?"}, {"role": "user", "content": CHOSEN}]
    assert "clock" in shared_texts(CHAT, request)["in order"]
    assert public_layouts_under(CHAT, TEMPLATES["keeps the last turn"], "tools") == set(forms.LAYOUTS_WITH_SYSTEM)
    unproven = CHAT.chats(request, public=PublicPart(PREFIXES[0], marks_only_turns=True))
    assert CHOSEN in shared_prefix(TEMPLATES["keeps the last turn"], unproven)


@every_path
def test_a_split_that_comes_late_would_share_the_tenants_text(path):
    late = PublicPart(PublicPrefix.of("late", f"{DECLARED} {CHOSEN}", []))
    chats = path.chats(with_system(path.dialect, f"{DECLARED} {CHOSEN} text"), public=late)
    assert CHOSEN in shared_prefix(TEMPLATES["in order"], chats)


@pytest.mark.parametrize("dialect", MARKABLE)
def test_the_order_of_a_tools_keys_is_the_declared_one(dialect):
    def backwards(value):
        return {key: backwards(value[key]) for key in reversed(value)} if isinstance(value, dict) else value

    path, public = Path("llamacpp", dialect), PublicPart(PREFIXES[0])
    spellings = (tools_in(dialect), list(map(backwards, tools_in(dialect))))
    sent = [path.sent(with_system(dialect, DECLARED, tools=tools), public=public)["tools"] for tools in spellings]
    assert json.dumps(sent[0]) == json.dumps(sent[1]) == json.dumps(tools_in(dialect))


def test_a_request_without_the_prefix_is_never_sent_as_public():
    with pytest.raises(RuntimeError, match="does not start with"):
        CHAT.sent(with_system("chat", CHOSEN), public=PublicPart(PREFIXES[1]))
    with pytest.raises(RuntimeError, match="without the marker"):
        CHAT.sent(with_system("chat", DECLARED), marker=False, public=PublicPart(PREFIXES[1]))


@pytest.mark.parametrize(
    "stored",
    [
        {"previous_response_id": "resp_1"},
        {"conversation": "conv_1"},
        {"input": [{"type": "item_reference", "id": "1"}]},
    ],
)
@pytest.mark.parametrize(("kind", "outcome"), [("vllm", NearMiss), ("openai", Match)])
def test_stored_turns_rule_out_a_prefix_unless_the_instructions_are_known_to_come_first(kind, outcome, stored):
    path = Path(kind, "responses")
    dialect, fields, form = rebuilt(path, with_system("responses", DECLARED))
    assert isinstance(match_prefix(dialect, fields | stored, form, path.sender.route, PREFIXES), outcome)


@pytest.mark.parametrize(("kind", "outcome"), [("vllm", NearMiss), ("openai", Match), ("cachewall", Match)])
def test_a_developer_message_opens_a_prefix_only_where_dropping_it_can_do_no_harm(kind, outcome):
    path, request = Path(kind, "chat"), with_system("chat", DECLARED)
    request["messages"][0]["role"] = "developer"
    dialect, fields, form = rebuilt(path, request)
    assert isinstance(match_prefix(dialect, fields, form, path.sender.route, PREFIXES), outcome)


def test_the_marker_stays_in_the_system_text_if_the_user_has_no_turn():
    request = with_system("chat", DECLARED, tools=tools_in("chat"))
    for turn_count, expected in ((2, True), (1, False)):
        dialect, fields, form = rebuilt(CHAT, request | {"messages": request["messages"][:turn_count]})
        match = match_prefix(dialect, fields, form, CHAT.sender.route, PREFIXES)
        assert needs_only_turns_marked(dialect, fields, match) is expected


def test_a_zero_in_a_declared_tool_is_a_value_like_any_other():
    screen = {"type": "computer_20250124", "name": "computer", "display_width_px": 800, "display_height_px": 600}
    tools = [screen | {"display_number": 0}]
    public = PublicPart(PublicPrefix.of("screen", DECLARED, tools))
    sent = Path("anthropic", "messages").sent(with_system("messages", DECLARED, tools=tools), public=public)
    assert sent["tools"] == tools
