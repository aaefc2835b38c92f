"""What a release derived from the gateway's secret is still derived, and still recognised.

A different salt, hint or canary would empty every tenant's cache on upgrade, and a different seal would lose their
stored responses.
"""

import json

import pytest

from tests.released.scenarios import deployment_with_fixed_secret, derived_values, responses_deployment
from tests.support.standin import completion

with_either_secret = pytest.mark.parametrize("rotated", [False, True], ids=["current secret", "previous secret"])


@pytest.fixture
def derived(release):
    return json.loads((release / "derived.json").read_text())


def ids_in(response):
    return [response["id"], *(item["id"] for item in response["output"])]


@pytest.mark.parametrize("kind", ["cachewall", "openai"])
def test_upstreams_get_the_same_salts_owner_tags_hints_and_canaries(derived, kind, tmp_path):
    assert derived_values(tmp_path, kind) == derived[kind]


@with_either_secret
def test_a_released_canary_stops_another_tenants_reply(derived, upstream, tmp_path, rotated):
    canary = derived["cachewall"]["tenant"]["canary"]
    upstream.replies(completion(f"Before {canary} after"))
    tenants = {"a": {}, "b": {}}
    deployment = deployment_with_fixed_secret(tmp_path, upstream.url, kind="vllm", tenants=tenants, rotated=rotated)

    with deployment.running() as gateway:
        to_owner = gateway.chat("a")
        to_stranger = gateway.chat("b")

    assert to_owner.status_code == 200
    assert canary not in to_owner.text
    assert to_stranger.json()["error"]["code"] == "cross_tenant_leak"


@with_either_secret
@pytest.mark.parametrize("owner", ["a", "own-key"])
def test_released_ids_work_for_their_owner_alone(release, provider, tmp_path, owner, rotated):
    recorded = json.loads((release / "sealed-ids.json").read_text())[owner]
    response_id, *item_ids = ids_in(recorded["sealed"])
    upstream_response_id, *upstream_item_ids = ids_in(recorded["stored"])
    provider.stored[upstream_response_id] = (recorded["stored"], recorded["stored_input"])
    path = f"/v1/responses/{response_id}"
    continuation = {"model": "chat", "input": "More", "previous_response_id": response_id}
    references = {"model": "chat", "input": [{"type": "item_reference", "id": item_id} for item_id in item_ids]}

    with responses_deployment(tmp_path, provider.url, rotated=rotated).running() as gateway:
        assert gateway.http.get(path, headers=gateway.auth("b")).status_code == 404
        assert gateway.post("/v1/responses", "b", json=continuation).status_code == 404
        assert gateway.post("/v1/responses", "b", json=references).status_code == 404
        assert not provider.seen

        retrieved = gateway.http.get(path, headers=gateway.auth(owner))
        assert retrieved.status_code == 200
        assert retrieved.json()["output"][-1]["content"] == recorded["sealed"]["output"][-1]["content"]
        if not rotated:  # A new secret makes new seals.
            assert ids_in(retrieved.json()) == [response_id, *item_ids]

        assert gateway.post("/v1/responses", owner, json=continuation).status_code == 200
        assert provider.seen[-1].body["previous_response_id"] == upstream_response_id

        assert gateway.post("/v1/responses", owner, json=references).status_code == 200
        referenced = [item["id"] for item in provider.seen[-1].body["input"] if "id" in item]
        assert referenced == upstream_item_ids
