"""The request path, `check`, the console and the metrics all say the same, and no more than is known."""

import pytest

from tests.support.deployment import ADMIN
from tests.support.engine import words
from tests.support.requests import PATHS, plain, with_part
from tests.support.servers import eventually

OWN_KEY = {"api_key": {"file": "../admin.token"}}
DEDICATED = {"dedicated": True}


def levels_everywhere(gateway, tenant):
    """By the console, `check` and the metrics."""
    checked = gateway.deployment.command("check", "--json")["tenants"][tenant]["models"]["chat"]["level"]
    prefix, page = "cachewall_isolation{", gateway.admin("/metrics").text
    lines = [line for line in page.splitlines() if line.startswith(prefix) and f'tenant="{tenant}"' in line]
    return {
        gateway.status(tenant)["level"],
        checked,
        *(line.split('level="')[1].split('"')[0] for line in lines),
    }, lines


def everyone_says(gateway, tenant, level):
    levels, lines = levels_everywhere(gateway, tenant)
    return levels == {level} and len(lines) == 1


def test_the_status_is_the_worst_of_what_each_tenant_uses(write, engine, state, log_line):
    group = {"cache": {"scope": "group", "group": "research"}}
    tenants = {"a": {}, "b": {}, "careless": {"timing": "off"}, "one": group, "two": group}
    deployment = write(engine.url, tenants=tenants, quick_hold=False, settings={"admin": ADMIN, **state})
    deployment.command("probe", "--json")
    deployment.settings["upstreams"]["pool"]["probe_tokens_per_day"] = 0
    deployment.write_settings()
    with deployment.running() as gateway:
        lines = {tenant: log_line(gateway.chat(tenant)) for tenant in tenants}
        assert {(line["held"], line["held_reason"]) for line in lines.values()} == {(False, "the salt is proven")}
        held, unheld = (gateway.post(PATHS["embeddings"], one, json=plain("embeddings")) for one in ("b", "careless"))
        assert log_line(held)["held"] and log_line(held)["held_seconds"] > 0 and not log_line(unheld)["held"]
        assert log_line(held)["held_reason"] == gateway.status("b")["reason"]
        for tenant, level in {"a": "apart", "b": "held", "careless": "exposed", "one": "sharing"}.items():
            eventually(lambda: everyone_says(gateway, tenant, level))  # noqa: B023
        assert gateway.status("one")["shares_with"] == ["two"]


def test_a_shape_that_is_broken_and_held_shows_as_held(deploy, engine, log_line):
    generate = engine.handler

    async def shares_all_with_a_schema(request, body):
        if "response_format" in body:
            unmarked = [{"content": message["content"].rpartition("\n")[2]} for message in body["messages"]]
            body |= {"cache_salt": None, "messages": unmarked}
        return await generate(request, body)

    engine.handler = shares_all_with_a_schema
    gateway = deploy(engine.url, quick_hold=False)
    gateway.wait_for_proofs()
    assert not log_line(gateway.chat("a"))["held"]
    assert log_line(gateway.post(PATHS["chat"], "b", json=with_part("chat", "schema", "A note.")))["held"]
    assert [gateway.status(tenant)["level"] for tenant in "ab"] == ["apart", "held"]
    assert gateway.status("b")["label"] == "marker broken, held"


def test_check_says_when_it_could_not_read_redis(write, engine, redis):
    deployment = write(engine.url, quick_hold=False, settings={"state": redis.url})
    deployment.command("probe", "--json")
    assert "apart (salt, proven)" in deployment.command("check")
    redis.kill()
    shown = deployment.command("check")
    assert "Redis was not read" in shown and "apart" not in shown


def test_check_says_what_a_day_of_probes_costs(write):
    models = {"chat": {"upstream": "pool", "prices": {"input": 2, "output": 8}}}
    deployment = write("https://127.0.0.1:1/v1", kind="openai", quick_hold=False, settings={"models": models})
    day = deployment.command("check", "--json")["upstreams"]["pool"]
    assert (day["probe_tokens_per_day"], float(day["most_cost"])) == (1_500_000, 3)
    assert 0 < day["later_day_tokens"] < day["first_day_tokens"] < 1_500_000
    assert float(day["first_day_cost"]) == pytest.approx(day["first_day_tokens"] * 2e-6, abs=0.005)


@pytest.mark.parametrize(
    ("kind", "a", "b", "is_dedicated"),
    [
        ("generic", OWN_KEY | DEDICATED, None, True),
        ("generic", {"api_key": {"file": "../upstream.key"}} | DEDICATED, None, False),
        ("generic", OWN_KEY | DEDICATED, OWN_KEY | DEDICATED, False),
        ("generic", OWN_KEY | DEDICATED, OWN_KEY, False),
        ("vllm", OWN_KEY | DEDICATED, None, False),  # An engine has one cache for all keys.
    ],
)
def test_dedicated_counts_only_if_nobody_else_has_the_account(deploy, engine, log_line, kind, a, b, is_dedicated):
    tenants = {"a": {"credentials": {"pool": a}}, "b": {"credentials": {"pool": b}} if b else {}}
    gateway = deploy(engine.url, kind=kind, tenants=tenants, quick_hold=False, upstream={"probe_tokens_per_day": 0})
    reply = gateway.post(PATHS["completions"], json=plain("completions", words(100)))
    assert (not log_line(reply)["held"]) == (gateway.status()["level"] == "apart") == is_dedicated
    assert ("UNSAFE: a has `dedicated: true`" not in gateway.deployment.command("check")) == is_dedicated


@pytest.mark.parametrize(("second_key", "is_held"), [("upstream.key", True), ("admin.token", False)])
def test_no_stopwatch_is_trusted_on_a_wary_tenants_account_under_another_name(
    deploy, engine, log_line, second_key, is_held
):
    upstreams = {
        "pool": {"kind": "generic", "urls": engine.url, "api_key": {"file": "upstream.key"}},
        "twin": {"kind": "generic", "urls": engine.url + "/", "api_key": {"file": second_key}},
    }
    models = {"chat": {"upstream": "pool"}, "other": {"upstream": "twin"}}
    tenants = {"a": {"timing": "off", "models": ["chat"]}, "b": {"timing": "always", "models": ["other"]}}
    gateway = deploy(engine.url, tenants=tenants, settings={"upstreams": upstreams, "models": models})
    assert log_line(gateway.chat())["held"] == is_held
    assert ("UNSAFE: a has `timing: off`" in gateway.deployment.command("check")) == is_held
