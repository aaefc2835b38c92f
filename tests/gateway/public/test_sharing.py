"""Tenants share a declared prefix through a running gateway, and nothing else."""

import json
from dataclasses import replace

import pytest

from cachewall.calls.outbound import Walls, build_call
from cachewall.calls.public_part import PublicPart
from cachewall.dialects.public.declared import PublicPrefix
from cachewall.dialects.table import DIALECTS
from cachewall.upstreams.replicas import Affinity, Replica, ReplicaPool
from cachewall.walls.canary import canary_of
from cachewall.walls.keyring import Keyring
from cachewall.walls.partition import Partition
from tests.support.auditing import audit
from tests.support.deployment import SECRET, key_of
from tests.support.engine import BLOCK, TEMPLATE, words
from tests.support.public import DECLARED, FUNCTIONS, declaring, tools_in, wait_until_public, with_system
from tests.support.rebuilding import KEYRING, OWN, route_of
from tests.support.requests import MARKABLE, PATHS, plain
from tests.support.transparency import MARKER

PUBLIC_TOKENS = len(TEMPLATE) + len(DECLARED.split())
OWN_TEXT = " " + words(80, "secret")
THREE = {name: {} for name in "abc"}


@pytest.mark.parametrize("served", [["chat"], MARKABLE], ids=["translated", "as it came"])
def test_on_a_salted_kind_a_stranger_hits_the_prefix_and_no_more(deploy, engine, log_line, served):
    gateway = deploy(engine.url, settings=declaring(dialects=list(served)), tenants=THREE)
    for dialect in MARKABLE:
        wait_until_public(gateway, log_line, dialect, with_system(dialect, DECLARED), "c")
        for tenant in "aba":
            gateway.post(PATHS[dialect], tenant, json=with_system(dialect, f"{DECLARED} {dialect}{OWN_TEXT}"))
        _, stranger, owner = engine.hits[-3:]
        assert PUBLIC_TOKENS - BLOCK < stranger <= PUBLIC_TOKENS and owner > PUBLIC_TOKENS + 70
    assert gateway.status()["level"] == "apart"
    assert gateway.status()["walls"]["public"]["state"] == "shared"


@pytest.mark.parametrize("dialect", MARKABLE)
@pytest.mark.parametrize("kind", ["openai", "anthropic"])
def test_on_a_marked_kind_a_stranger_reuses_the_tools_and_the_text_and_no_more(
    deploy, provider, log_line, kind, dialect
):
    url = provider.root if kind == "anthropic" else provider.url
    gateway = deploy(url, kind=kind, settings=declaring(tools=tools_in("messages")), tenants=THREE)
    request = with_system(dialect, DECLARED + OWN_TEXT, tools=tools_in(dialect))
    wait_until_public(gateway, log_line, dialect, request, "c")
    for tenant in "aba":
        assert gateway.post(PATHS[dialect], tenant, json=request).status_code == 200
    _, stranger, owner = provider.reused[-3:]
    assert "clock" in stranger and "Rule 29" in stranger and "secret" not in stranger
    assert "secret" in owner
    assert provider.seen[-1].body.get("prompt_cache_key") == provider.seen[-2].body.get("prompt_cache_key")


def test_a_tenant_that_knows_the_prefix_and_both_markers_reaches_nothing_of_anothers(deploy, engine, log_line):
    gateway = deploy(engine.url, settings=declaring())
    wait_until_public(gateway, log_line, "chat", with_system("chat", DECLARED + OWN_TEXT))
    victims = engine.seen[-1].body
    text = victims["messages"][0]["content"]
    assert canary_of(Partition("a", ("tenant", "a")), Keyring(SECRET)) in text
    attempts = [(dialect, with_system(dialect, text)) for dialect in MARKABLE]
    attempts += [(dialect, plain(dialect, text)) for dialect in MARKABLE]
    attempts.append(
        ("completions", plain("completions", " ".join([*TEMPLATE, text]), cache_salt=victims["cache_salt"]))
    )
    for dialect, request in attempts:
        reply = gateway.post(PATHS[dialect], "b", json=request)
        is_public = "public_prefix" in log_line(reply)
        assert (engine.seen[-1].body["cache_salt"] == victims["cache_salt"]) == is_public
        if is_public:
            first_marker = MARKER.search(json.dumps(engine.seen[-1].body))[0]
            assert first_marker == canary_of(Partition("b", ("tenant", "b")), Keyring(SECRET))
    assert engine.hits[-len(attempts)] <= PUBLIC_TOKENS


def test_nothing_is_shared_until_it_is_proven_or_for_a_private_policy(deploy, engine, log_line):
    request = with_system("chat", DECLARED + OWN_TEXT)
    unproven = deploy(engine.url, settings=declaring(), without=("probes",))
    misses = [log_line(unproven.chat(tenant, **request))["public_prefix_miss"] for tenant in "ab"]
    assert misses == ["support: no probe has tried the salt for plain yet"] * 2 and engine.hits[-1] == 0

    tenants = {"a": {}, "strict": {"profile": "strict"}, "private": {"cache": {"public": "private"}}}
    gateway = deploy(engine.url, settings=declaring(), tenants=tenants)
    wait_until_public(gateway, log_line, "chat", request)
    for tenant in ("strict", "private"):
        miss = log_line(gateway.chat(tenant, **request))["public_prefix_miss"]
        assert (miss, engine.hits[-1]) == ("support: the policy has `public: private`", 0)
        assert gateway.status(tenant)["walls"]["public"]["state"] == "private"


def test_an_engine_that_shares_beyond_the_prefix_is_found_and_no_prefix_is_shared(deploy, engine, log_line):
    generate = engine.handler
    engine.handler = lambda request, body: generate(request, json.loads(MARKER.sub("", json.dumps(body))))
    gateway = deploy(engine.url, settings=declaring(dialects=["chat"]))
    gateway.wait_for_proofs()
    for tenant in "ab":
        line = log_line(gateway.chat(tenant, **with_system("chat", DECLARED + OWN_TEXT)))
    assert line["public_prefix_miss"].startswith("support: the public prefix is broken for plain: a stranger got")
    assert (line["held"], engine.hits[-1]) == (False, 0)
    assert [incident.kind for incident in gateway.gateway.probe_results.incidents.newest_first()] == ["broken_public"]


def test_the_log_says_why_a_request_that_comes_close_does_not_share(deploy, engine, log_line):
    settings = declaring(tools=tools_in("chat"), dialects=["chat"])
    gateway = deploy(engine.url, settings=settings, without=("probes",))
    tools = {"tools": tools_in("chat")}
    changed = tools_in("chat", [FUNCTIONS[0], FUNCTIONS[1] | {"description": "Another."}])
    named = with_system("chat", DECLARED, **tools)
    named["messages"][0]["name"] = "acme"
    requests_by_reason = {
        "the system text differs from it at character 119, on line 3": with_system(
            "chat", DECLARED.replace("Rule 2 ", "Rule 2: "), **tools
        ),
        "the system text has 16 other characters ahead of it": with_system(
            "chat", "It is Thursday. " + DECLARED, **tools
        ),
        "the request has 0 tools, and 2 are declared": with_system("chat", DECLARED),
        "tool number 2 differs from the declared one": with_system("chat", DECLARED, tools=changed),
        "the system message has a name, which may come ahead of it": named,
    }
    for reason, request in requests_by_reason.items():
        assert log_line(gateway.chat(**request))["public_prefix_miss"] == f"support: {reason}"
    assert "public_prefix_miss" not in log_line(gateway.chat(**with_system("chat", "Be brief.")))


def test_a_changed_file_takes_effect_on_reload(write, engine, log_line):
    deployment = write(engine.url, settings=declaring({"file": "support.txt"}, dialects=["chat"]))
    file = deployment.folder / "support.txt"
    file.write_text(DECLARED + "\n")
    with deployment.running() as gateway:
        wait_until_public(gateway, log_line, "chat", with_system("chat", DECLARED))
        old_salt = engine.seen[-1].body["cache_salt"]
        file.write_text("New. " + DECLARED)
        wait_until_public(gateway, log_line, "chat", with_system("chat", "New. " + DECLARED))
        assert engine.seen[-1].body["cache_salt"] != old_salt
        assert "public_prefix" not in log_line(gateway.chat(**with_system("chat", DECLARED)))


def sent_to(kind, dialect, request, model="served"):
    walls = Walls(KEYRING, OWN, salt=True, marker=True, public=PublicPart(PublicPrefix.of("support", DECLARED, [])))
    route = replace(route_of(kind), upstream_model=model)
    return json.loads(build_call(DIALECTS[dialect], request, route, walls).http.body)


def block(text, **cache_control):
    return {"type": "text", "text": text} | (
        {"cache_control": {"type": "ephemeral", **cache_control}} if cache_control else {}
    )


def test_anthropic_gets_a_breakpoint_at_the_end_of_the_public_part_within_its_rules():
    marker = f"\n{canary_of(OWN, KEYRING)}\n"
    assert sent_to("anthropic", "messages", with_system("messages", DECLARED + " Own."))["system"] == [
        block(DECLARED) | {"cache_control": {"type": "ephemeral"}},
        block(marker + " Own."),
    ]

    billing = block("x-anthropic-billing-header: cc_version=2.1; cch=00001;")
    first_line, other_lines = DECLARED.split("\n", 1)
    system = [billing, block(first_line), block(other_lines, ttl="1h"), block("Own.", ttl="1h")]
    turns = [{"role": "user", "content": [block("One", ttl="5m"), block("Two", ttl="5m")]}]
    sent = sent_to("anthropic", "messages", with_system("messages", system) | {"messages": turns})
    assert sent["system"] == [billing, block(DECLARED, ttl="1h"), block(marker), block("Own.", ttl="1h")]
    assert sent["messages"] == turns


def test_a_breakpoint_within_a_document_counts_towards_anthropics_four():
    document = {"type": "document", "source": {"type": "content", "content": [block("Page", ttl="1h")]}}
    turns = [{"role": "user", "content": [document, *(block(text, ttl="5m") for text in "abc")]}]
    sent = sent_to("anthropic", "messages", with_system("messages", DECLARED) | {"messages": turns})
    assert json.dumps(sent).count("cache_control") == 4 and sent["system"][0] == block(DECLARED, ttl="1h")


def test_a_malformed_breakpoint_is_left_for_the_upstream_to_refuse():
    request = with_system("messages", DECLARED, cache_control="ephemeral")
    assert sent_to("anthropic", "messages", request)["cache_control"] == "ephemeral"


@pytest.mark.parametrize(("dialect", "turns"), [("chat", "messages"), ("responses", "input")])
def test_openais_newer_models_get_a_breakpoint_and_older_ones_none(dialect, turns):
    request = with_system(dialect, DECLARED + " Own.", store=False)
    public_part, own_part = sent_to("openai", dialect, request, "gpt-5.6")[turns][0]["content"]
    assert (public_part["text"], public_part["prompt_cache_breakpoint"]) == (DECLARED, {"mode": "explicit"})
    assert MARKER.sub("", own_part["text"]) == "\n Own."
    assert "breakpoint" not in json.dumps(sent_to("openai", dialect, request, "gpt-5.5"))


def test_all_tenants_of_a_prefix_go_to_the_replica_that_has_it(deploy, start_engine, log_line):
    engines = [start_engine() for _ in range(3)]
    tenants = {f"t{number}": {} for number in range(12)}
    gateway = deploy([engine.url for engine in engines], settings=declaring(dialects=["chat"]), tenants=tenants)
    wait_until_public(gateway, log_line, "chat", with_system("chat", DECLARED), "t0")

    def replicas_for(system):
        return {
            log_line(gateway.chat(name, **with_system("chat", system, f"I am {name}.")))["replica"] for name in tenants
        }

    assert len(replicas_for(DECLARED)) == 1
    assert len(replicas_for("Private. " + DECLARED)) > 1


def test_new_conversations_of_a_prefix_do_not_drive_off_those_that_a_replica_has():
    pool = ReplicaPool(None)
    replicas = [Replica(name, None, ()) for name in "xyz"]
    homes = {}
    for number in range(60):
        affinity = Affinity(b"prefix", b"conversation %d" % number, is_public=True)
        homes[affinity] = pool.rank(replicas, affinity)[0]
        pool.remember(affinity, homes[affinity])
        homes[affinity].requests.add(number)
    assert all(replica.open_requests > 10 for replica in replicas)
    assert all(pool.rank(replicas, affinity)[0] is home for affinity, home in homes.items())


@pytest.mark.parametrize(("late_words", "verdict"), [(0, "no evidence"), (2 * BLOCK, "leak")])
def test_the_audit_finds_a_leak_only_if_the_split_comes_late(deploy, engine, log_line, late_words, verdict):
    showing = {name: {"cache": {"signals": "show"}} for name in "ab"}
    gateway = deploy(engine.url, settings=declaring(dialects=["chat"]), tenants=showing)
    gateway.wait_for_proofs()
    generate = engine.handler

    def with_the_marker_late(request, body):
        system = body["messages"][0]
        if system["content"].startswith(DECLARED):
            marker, *own_words = system["content"].removeprefix(DECLARED).split()
            system["content"] = " ".join([DECLARED, *own_words[:late_words], marker, *own_words[late_words:]])
        return generate(request, body)

    engine.handler = with_the_marker_late
    found = audit("neighbour", f"{gateway.url}/v1", keys=(key_of("a"), key_of("b")), model="chat", system=DECLARED)
    assert found["checks"]["neighbour"]["verdict"] == verdict
    assert min(engine.hits[-10:]) > PUBLIC_TOKENS - BLOCK
