"""`cachewall evidence`: it is true, and it names nobody else."""

import json

import pytest

from tests.support.managed import PRICED, WITH_API, api, call, command, sign_up
from tests.support.servers import eventually

OTHER = "zebra-corp"


def evidence_of(gateway, tenant, requests):
    """The evidence, once it has that many requests."""
    eventually(lambda: api(gateway, "GET", f"/tenants/{tenant}/evidence").json()["requests"]["total"] == requests)
    return api(gateway, "GET", f"/tenants/{tenant}/evidence").json()


def counted(evidence):
    return {name: count for name, count in evidence["requests"].items() if count and name != "total"}


def test_requests_are_counted_as_they_were_treated_beside_the_proofs(deploy, engine, state):
    own_account = {"pool": {"urls": engine.url.replace("127.0.0.1", "127.1"), "dedicated": True}}
    tenants = {"a": {}, "hasty": {"timing": "off"}, "alone": {"credentials": own_account}}
    gateway = deploy(engine.url, tenants=tenants, settings=WITH_API | state, upstream={"probe_tokens_per_day": 0})
    deployment = gateway.deployment
    assert {gateway.chat(tenant).status_code for tenant in tenants} == {200}
    deployment.settings["upstreams"]["pool"]["probe_tokens_per_day"] = 10**7
    deployment.write_settings()
    eventually(lambda: gateway.status()["level"] == "apart")
    gateway.chat()
    gateway.chat(stream=True)
    assert gateway.chat(messages=[{"role": "user", "content": "word " * 9000}]).status_code == 400

    assert counted(evidence_of(gateway, "a", 4)) == {"held": 1, "proven": 2, "no_prompt_sent": 1}
    assert counted(evidence_of(gateway, "hasty", 1)) == {"exposed": 1}
    assert "Exposed requests" in evidence_of(gateway, "hasty", 1)["not_covered"][0]
    assert counted(evidence_of(gateway, "alone", 1)) == {"dedicated": 1}
    assert evidence_of(gateway, "alone", 1)["models"]["chat"]["proofs"] == []

    def runs_of_the_plain_proof():
        proofs = command(deployment, "evidence", "a", "--json")["models"]["chat"]["proofs"]
        return [
            (each["verdict"], each["runs"]) for each in proofs if (each["path"], each["shape"]) == ("chat", "plain")
        ]

    eventually(lambda: runs_of_the_plain_proof() == [("proven", 1)])
    deployment.command("probe")
    assert runs_of_the_plain_proof() == [("proven", 2)]
    models = {"chat": PRICED["chat"] | {"name": "another"}}
    deployment.write_settings(models=models)
    assert runs_of_the_plain_proof() == [("proven", 2)]  # They go by where its requests went.
    (deployment.folder / "policies/alone.yaml").unlink()
    deployment.write_settings(models=PRICED)
    assert command(deployment, "evidence", "alone", "--json")["models"]["chat"]["proofs"] == []
    past = command(deployment, "evidence", "a", "--since", "2020-01", "--until", "2020-02", "--json")
    assert (past["until"][:10], past["requests"]["total"], past["models"]["chat"]["proofs"]) == ("2020-02-29", 0, [])


def test_it_has_the_incidents_that_touched_a_tenant_and_names_no_other(deploy, engine, upstream):
    group = {"cache": {"scope": "group", "group": f"friends-of-{OTHER}"}}
    models = {
        "chat": PRICED["chat"] | {"public_prefixes": {f"{OTHER}-bot": {"system": "Be brief."}}},
        f"{OTHER}-model": {"upstream": "pool", "name": "served"},
    }
    tenants = {"acme": {"models": ["chat"]}, OTHER: {}, "member": group | {"models": ["chat"]}, f"{OTHER}-2": group}
    replica = [{"url": engine.url, "name": f"rack-of-{OTHER}"}]
    gateway = deploy(replica, tenants=tenants, settings=WITH_API | {"models": models}, without=("probes",))
    deployment = gateway.deployment
    gateway.chat(OTHER)
    engine.mixes = True
    stopped = gateway.chat("acme")
    assert stopped.json()["error"]["code"] == "cross_tenant_leak"
    command(deployment, "quarantine", "pool", "--reason", f"{OTHER} complained")
    receipt = command(deployment, "erase", "acme", "--json", status=3)["receipt"]
    eventually(lambda: len(evidence_of(gateway, "acme", 1)["incidents"]) == 2)

    def incidents_of(tenant, requests):
        rows = evidence_of(gateway, tenant, requests)["incidents"]
        return [(row["kind"], row["role"], row["request_ids"]) for row in rows]

    quarantine = ("quarantine", "replica", [])
    assert incidents_of("acme", 1) == [quarantine, ("foreign_canary", "receiver", [stopped.headers["x-request-id"]])]
    assert incidents_of(OTHER, 1) == [quarantine, ("foreign_canary", "owner", [])]
    assert incidents_of("member", 0) == [quarantine]
    [erasure] = evidence_of(gateway, "acme", 1)["erasures"]
    assert (erasure["receipt"], erasure["complete"], receipt["recorded"]) == (receipt["id"], False, True)
    assert evidence_of(gateway, "member", 0)["erasures"] == []

    assert OTHER in json.dumps(command(deployment, "incidents", "--json"))  # the control: the operator is told
    page = deployment.folder / "page.html"
    for tenant in ("acme", "member"):
        data = command(deployment, "evidence", tenant, "--html", page, "--json")
        served = api(gateway, "GET", f"/tenants/{tenant}/evidence?format=html").text
        for text in (json.dumps(data), page.read_text(), served):
            assert tenant in text
            assert not [word for word in (OTHER, "127.0.0.1", "<script", "src=", "href=") if word in text]
    assert "acme" not in json.dumps(evidence_of(gateway, OTHER, 1))


def test_a_removed_tenant_has_evidence_and_a_new_one_of_its_name_gets_none_of_its_erasures(deploy, upstream):
    gateway = deploy(upstream.url, settings=WITH_API | {"models": {"<b>chat": PRICED["chat"]}})
    call(gateway, sign_up(gateway, "acme"), model="<b>chat")
    api(gateway, "DELETE", "/tenants/acme")
    command(gateway.deployment, "erase", "acme", "--removed", status=3)
    evidence = evidence_of(gateway, "acme", 1)
    assert (evidence["removed"], len(evidence["erasures"]), evidence["models"]["<b>chat"]["walls"]) == (True, 1, {})
    assert "&lt;b&gt;chat" in api(gateway, "GET", "/tenants/acme/evidence?format=html").text

    sign_up(gateway, "acme")
    assert api(gateway, "GET", "/tenants/acme/evidence").json()["erasures"] == []


@pytest.mark.parametrize(
    ("arguments", "said"), [(["nobody"], "no tenant"), (["a", "--html", "/no/such/page"], "cannot write")]
)
def test_what_cannot_be_done_is_said(write, arguments, said):
    assert said in command(write("http://127.0.0.1:9/v1"), "evidence", *arguments, status=2)
