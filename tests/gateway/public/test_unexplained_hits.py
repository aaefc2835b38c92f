"""A hit that a tenant's own history cannot explain starts a proof, and `cachewall exposure` counts such hits."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing

import pytest
from aiohttp import web

from cachewall.calls.sketch import COARSE, sketch_of
from cachewall.config.load import load_settings
from cachewall.dialects.usage import Usage
from cachewall.probes import rechecks
from cachewall.probes.budget import spent_today
from cachewall.proxy import hit_monitor
from cachewall.state import prefix_history
from cachewall.state.records import Retention
from cachewall.state.state import State, open_store
from tests.support.engine import BLOCK, words
from tests.support.public import DECLARED, declaring, tools_in, wait_until_public, with_system
from tests.support.rebuilding import build
from tests.support.requests import GENERATIVE, MARKABLE, PATHS, plain
from tests.support.servers import eventually

PRICES = {"input": 2.5, "cache_read": 0.25}
CHAT_ONLY = {"models": {"chat": {"upstream": "pool", "name": "served", "dialects": ["chat"], "prices": PRICES}}}
UNPLANTED = {name: {"canaries": "scan"} for name in "abc"}  # A planted canary would keep these prompts apart by itself.


@pytest.fixture(autouse=True)
def judged_sooner(monkeypatch):
    """It still leaves every gateway one turn at writing what it has sent."""
    monkeypatch.setattr(hit_monitor, "JUDGE_AFTER_S", 2.0)


def wait_until_judged(*gateways):
    for gateway in gateways:
        eventually(lambda gateway=gateway: not gateway.gateway.hits._waiting)
        gateway.run(gateway.gateway.hits.work())


def unexplained_hits(gateway):
    return list(gateway.gateway.probe_results.unexplained_hits.values())


def exposure(deployment, *flags):
    [model] = deployment.command("exposure", "--json", *flags)["models"]
    return model


@pytest.mark.parametrize("has_own_history", [False, True])
def test_a_salt_that_stops_working_is_found_by_the_first_hit_across(deploy, engine, has_own_history):
    gateway = deploy(engine.url, settings=CHAT_ONLY, tenants=UNPLANTED)
    gateway.wait_for_proofs()
    engine.ignores_salt_on = ("/completions",)
    if has_own_history:
        gateway.chat("b", **with_system("chat", DECLARED))
    for tenant in "abb":
        assert gateway.chat(tenant, **with_system("chat", DECLARED, words(300, "secret"))).status_code == 200
    assert engine.hits[-2] > 600

    eventually(lambda: gateway.status()["label"] == "marker, proven", timeout=60)
    assert [incident.kind for incident in gateway.gateway.probe_results.incidents.newest_first()] == ["broken_salt"]
    for tenant in "ab":
        gateway.chat(tenant, **with_system("chat", DECLARED, words(300, "another")))
    assert engine.hits[-1] <= 2 * BLOCK


def test_a_hit_beyond_a_public_prefix_is_unexplained_and_one_on_it_is_not(deploy, engine, log_line):
    gateway = deploy(engine.url, settings=declaring(dialects=["chat"]), tenants=UNPLANTED)
    wait_until_public(gateway, log_line, "chat", with_system("chat", DECLARED))
    gateway.chat("b", **with_system("chat", DECLARED, words(300)))
    wait_until_judged(gateway)
    assert engine.hits[-1] > 300 and not unexplained_hits(gateway)

    engine._cached = lambda tokens, salt: len(tokens) - 1
    gateway.chat("c", **with_system("chat", DECLARED, words(300)))
    [hit] = eventually(lambda: unexplained_hits(gateway))
    assert hit.is_public


def test_it_is_quiet_over_several_gateways_a_restart_and_long_conversations(write, engine, redis):
    """Each turn goes to another gateway than the one before it, and the last to one that has only just started."""
    deployment = write(engine.url, settings={"state": redis.url}, tenants=UNPLANTED)

    def take_turns(gateways, dialect, turns):
        for turn in turns:
            history = []
            for earlier in range(turn + 1):
                history += [("user", words(40 + 90 * earlier, f"{dialect}{earlier}")), ("assistant", words(50))]
            messages = [{"role": role, "content": text} for role, text in history[:-1]]
            request = with_system(dialect, DECLARED, tools=tools_in(dialect))
            key = "input" if dialect == "responses" else "messages"
            request[key] = [request[key][0], *messages] if dialect == "chat" else messages
            assert gateways[turn % len(gateways)].post(PATHS[dialect], json=request).status_code == 200

    with ExitStack() as stack:
        gateways = [stack.enter_context(deployment.running()) for _ in range(2)]
        for gateway in gateways:
            gateway.wait_for_proofs()
        for dialect in MARKABLE:
            take_turns(gateways, dialect, range(5))
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda each: each.chat(**plain("chat", words(500, "at once"))), gateways * 2))
        for length in (100, 400):
            gateways[length == 400].post(PATHS["completions"], json=plain("completions", words(length, "raw")))
        wait_until_judged(*gateways)
    with deployment.running() as restarted:
        for dialect in MARKABLE:
            take_turns([restarted], dialect, [5])
        wait_until_judged(restarted)
        assert not unexplained_hits(restarted)
    report = exposure(deployment)
    assert report["cached_tokens"] > 10_000 and (report["unexplained_tokens"], report["unjudged_tokens"]) == (0, 0)


PAGES = words(5000)
QUESTION = words(40, "question")


def behind(first_block):
    return plain("messages", [first_block, {"type": "text", "text": QUESTION}])


@pytest.mark.parametrize(
    ("dialect", "body"),
    [
        ("messages", behind({"type": "document", "source": {"type": "text", "data": PAGES}})),
        ("messages", behind({"type": "search_result", "content": [{"type": "text", "text": PAGES}]})),
        ("chat", plain("chat", QUESTION, documents=[{"text": PAGES}])),
        ("chat", plain("chat", QUESTION, chat_template_kwargs={"model_identity": PAGES})),
    ],
    ids=["document", "search result", "documents", "template's setting"],
)
def test_a_new_question_about_the_tenants_own_documents_is_explained(dialect, body):
    call = build(dialect, body, allow_fields=("documents", "chat_template_kwargs"))
    usage = Usage(uncached=60, cache_read=5000)
    assert sketch_of(call, COARSE).unexplained_tokens(0, [], usage) == 0
    assert sketch_of(build(dialect, plain(dialect, QUESTION + PAGES)), COARSE).unexplained_tokens(0, [], usage) > 4000


def test_a_tenant_can_neither_see_it_nor_spend_the_budget_by_it(deploy, engine):
    gateway = deploy(engine.url, settings=CHAT_ONLY, tenants=UNPLANTED)
    gateway.wait_for_proofs()
    cached = engine._cached
    engine._cached = lambda tokens, salt: len(tokens) - 1 if "trick" in tokens else cached(tokens, salt)

    def rechecks_spent():
        return spent_today(gateway.gateway.probe_results, "pool", "recheck")

    def play_tricks(tenant, first_length):
        replies = [
            gateway.chat(tenant, **plain("chat", f"{first_length + number} trick {words(first_length + number)}"))
            for number in range(10)
        ]
        wait_until_judged(gateway)
        # The gateway's own loop may have taken the hits, and still be looking them up.
        eventually(lambda: any(key.endswith(f"\t{tenant}") for key in gateway.gateway.probe_results.unexplained_hits))
        eventually(lambda: all(hit.probed for hit in unexplained_hits(gateway)))
        return replies

    ordinary = gateway.chat()
    replies = play_tricks("a", 300)
    one_proof = rechecks_spent()
    replies += play_tricks("a", 400)
    assert 0 < one_proof == rechecks_spent() < 10_000
    assert gateway.status()["label"] == "salt, proven"
    assert all(list(reply.headers) == list(ordinary.headers) for reply in replies)
    assert all(reply.json()["usage"].keys() == ordinary.json()["usage"].keys() for reply in replies)
    play_tricks("b", 300)
    assert rechecks_spent() > one_proof


def test_a_proof_that_cannot_be_finished_leaves_the_old_one_and_is_tried_again(deploy, engine, monkeypatch):
    monkeypatch.setattr(rechecks, "_RETRY_S", 0)
    gateway = deploy(engine.url, settings=CHAT_ONLY, tenants=UNPLANTED)
    gateway.wait_for_proofs()
    engine.ignores_salt_on = ("/completions",)
    for tenant in "ab":
        gateway.chat(tenant, **plain("chat", words(300)))
    generate, labels = engine.handler, []

    async def fail_once(request, body):
        engine.handler = generate
        return web.json_response({"error": {"message": "Try later."}}, status=503)

    engine.handler = fail_once
    eventually(lambda: labels.append(gateway.status()["label"]) or labels[-1] == "marker, proven", timeout=60)
    assert [hit.tries for hit in unexplained_hits(gateway)] == [2]
    assert not any("salt unproven" in label for label in labels)


def test_a_prefix_in_use_outlasts_the_trimming_of_a_full_store(write):
    async def run():
        state = State(load_settings(write("http://127.0.0.1:9").path))
        history, sender, now = state.prefix_history, prefix_history.Sender("a", 86400, 2**40), time.time()
        async with state.visiting():
            history.note(sender, [2**50], now - 0.002)
            await history.flush()
            history._cuts.put("latest", await state.store.trim_prefixes(Retention(seconds=50, records=0)))
            history.note(sender, [2**50], now)
            await history.flush()
            assert list((await history.look_up(history.entries_of(2**50, 86400, now))).values()) == [[now], [now]]
            assert history.is_too_short

    asyncio.run(run())


def test_a_tenant_that_sends_too_much_to_remember_is_not_judged(write, engine, monkeypatch):
    monkeypatch.setattr(prefix_history, "_ENTRIES_PER_HOUR", 10)
    monkeypatch.setattr(prefix_history, "_LOCAL_SLOTS", 1)
    deployment = write(engine.url, settings=CHAT_ONLY, tenants={"a": {"profile": "observe"}})
    with deployment.running() as gateway:
        for number in [*range(10), 9]:
            gateway.chat(**plain("chat", words(300, str(number))))
    report = exposure(deployment)
    assert report["unexplained_tokens"] == 0 and report["unjudged_tokens"] > 280


def test_the_history_keeps_two_earliest_times_and_is_bounded(write, state):
    async def run():
        async with aclosing(open_store(load_settings(write("http://127.0.0.1:9", settings=state).path))) as store:
            await store.connect()
            now = time.time()
            large = 2**63 - 2
            await store.write_prefixes([(large, now + late) for late in (3, 3, 1, 4, 2, 1)] + [(2, now), (4, now - 99)])
            assert await store.read_prefixes([large, 2, 6]) == {large: [now + 1, now + 2], 2: [now]}
            assert await store.trim_prefixes(Retention(seconds=50, records=9)) == 0
            await store.write_prefixes([(entry, now + entry) for entry in range(10, 30, 2)])
            assert await store.trim_prefixes(Retention(seconds=50, records=2)) == now + 24
            assert list(await store.read_prefixes(list(range(30)))) == [26, 28]

    asyncio.run(run())


@pytest.mark.parametrize("dialect", GENERATIVE)
def test_an_observed_request_goes_upstream_as_it_came_and_shows_its_hit(deploy, engine, log_line, dialect):
    gateway = deploy(engine.url, tenants={name: {"profile": "observe"} for name in "ab"})
    request = plain(dialect, words(100), **{"metadata": {"user_id": "u"}} if dialect == "messages" else {"user": "u"})
    for tenant in "ab":
        reply = gateway.post(PATHS[dialect], tenant, json=request)
    assert engine.seen[-1].body == request | {"model": "served"}
    assert str(engine.hits[-1]) in str(reply.json()["usage"]) and engine.hits[-1] > 90
    assert not log_line(reply)["held"] and gateway.status()["level"] == "exposed"


def test_no_probe_is_sent_where_all_tenants_are_observed(deploy, engine):
    gateway = deploy(engine.url, tenants={"a": {"profile": "observe"}})
    gateway.chat(**plain("chat", words(300)))
    gateway.chat(**plain("chat", words(300)))
    control = deploy(engine.url, settings=CHAT_ONLY)
    control.wait_for_proofs()
    assert spent_today(gateway.gateway.probe_results, "pool") == 0 < spent_today(control.gateway.probe_results, "pool")


def test_exposure_says_what_crossed_what_it_would_cost_and_what_to_declare(write, engine, state):
    tenants = {f"t{number}": {"profile": "observe"} for number in range(6)}
    deployment = write(engine.url, settings=CHAT_ONLY | state, tenants=tenants)
    crossed_tokens = 0
    with deployment.running() as gateway:
        for tenant in tenants:
            gateway.chat(tenant, **with_system("chat", f"{DECLARED}\n{tenant} is the customer.", words(30, tenant)))
            crossed_tokens += engine.hits[-1]
            gateway.chat(tenant, **with_system("chat", f"{DECLARED}\n{tenant} is the customer.", words(60, "again")))
        for tenant in ("t0", "t1"):  # Two tenants make no common prefix.
            gateway.chat(tenant, **with_system("chat", words(200, "pair"), "Hi"))
        crossed_tokens += engine.hits[-1]

    report = exposure(deployment)
    assert (report["prompt_tokens"], report["cached_tokens"]) == (sum(engine.lengths), sum(engine.hits))
    assert report["unexplained_tokens"] == crossed_tokens
    assert report["isolation_cost"] == pytest.approx(crossed_tokens * 2.25e-6, abs=1e-6)
    [prefix] = report["common_prefixes"]
    assert prefix["tenants"] == 6 and prefix["tokens"] == pytest.approx(len(DECLARED.split()), rel=0.12)
    assert prefix["saving"] == pytest.approx(5 * prefix["tokens"] * 2.25e-6, abs=1e-6)
    assert prefix["digest"] in deployment.command("exposure")
    assert deployment.command("exposure", "--json", "--until", "2020-01") == {"models": []}
    assert not any(b"support desk" in file.read_bytes() for file in deployment.folder.glob("state/*.sqlite3*"))
