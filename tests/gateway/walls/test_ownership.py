import openai
import pytest

from cachewall.walls.keyring import Keyring
from cachewall.walls.ownership import Sealer, account_of, origin_of
from tests.support.deployment import SECRET
from tests.support.provider import ANSWER, Provider
from tests.support.requests import SCHEMA, plain
from tests.support.servers import eventually

ASK = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]


@pytest.fixture
def gateway(deploy, provider):
    return deploy(provider.url, kind="openai")


def uses(sdk, name):
    return [
        lambda: sdk.responses.retrieve(name),
        lambda: sdk.responses.input_items.list(name),
        lambda: sdk.responses.create(model="chat", input="More", previous_response_id=name),
        lambda: sdk.responses.input_tokens.count(model="chat", input="More", previous_response_id=name),
        lambda: sdk.responses.compact(model="chat", input="More", previous_response_id=name),
        lambda: sdk.responses.cancel(name),
        lambda: sdk.responses.delete(name),
    ]


@pytest.mark.isolation
def test_only_the_owner_can_read_chain_cancel_or_delete(gateway, provider):
    name = gateway.sdk("a").responses.create(model="chat", input=ASK).id
    (raw,) = [key for key, (_, given) in list(provider.stored.items()) if "Hello" in str(given)]
    answers, sent = set(), len(provider.seen)
    for tenant, given in (("b", name), ("b", raw), ("a", raw), ("a", name[:-2] + "AA"), ("a", "resp_nothing")):
        for use in uses(gateway.sdk(tenant), given):
            with pytest.raises(openai.NotFoundError) as refused:
                use()
            answers.add(refused.value.body["message"])
    assert len(answers) == 1 and len(provider.seen) == sent
    with openai.OpenAI(base_url=provider.url, api_key="anyone with the shared key") as direct:
        assert direct.responses.retrieve(raw).output_text == ANSWER
    for use in uses(gateway.sdk("a"), name):
        use()
    with pytest.raises(openai.NotFoundError) as gone:
        gateway.sdk("a").responses.retrieve(name)
    assert raw not in provider.stored and raw not in gone.value.message


@pytest.mark.isolation
def test_a_stored_response_reads_as_it_was_given_with_nothing_planted(gateway):
    options = {"tools": [{"type": "function", "name": "f", "parameters": SCHEMA}], "prompt_cache_key": "mine"}
    options["text"] = {"format": {"type": "json_schema", "name": "r", "schema": SCHEMA}}
    sdk = gateway.sdk("a")
    for given in ({"input": ASK}, {"input": ASK[1:], "instructions": "Be brief."}):
        made = sdk.responses.create(model="chat", **given, **options)
        assert sdk.responses.retrieve(made.id).to_dict() | {"prompt_cache_key": "mine"} == made.to_dict()
        assert [item.content for item in sdk.responses.input_items.list(made.id).data] == [
            m["content"] for m in given["input"]
        ]
    numbers = [event.sequence_number for event in sdk.responses.retrieve(made.id, stream=True, starting_after=3)]
    assert numbers == list(range(4, 4 + len(numbers))) and numbers
    assert gateway.deployment.counts(7).output_tokens == 10


@pytest.mark.isolation
def test_item_ids_are_checked_where_they_refer_and_dropped_where_they_only_label(gateway, provider):
    reasoning, message = gateway.sdk("a").responses.create(model="chat", input=ASK).output
    for item in (
        {"type": "item_reference"},
        {},
        {"type": "reasoning", "summary": []},
        {"type": "message", "role": "user"},
    ):
        assert (
            gateway.post("/v1/responses", "b", json=plain("responses", input=[item | {"id": reasoning.id}])).status_code
            == 404
        )
    assert gateway.post("/v1/responses", json=plain("responses", input=[{"id": message.id}])).status_code == 200
    assert provider.seen[-1].body["input"][0]["id"] == f"msg_{provider.port}x0000"
    reply = gateway.post("/v1/responses", "b", json=plain("responses", input=[message.to_dict()]))
    assert reply.headers["x-cachewall-dropped"] == "input.id" and "id" not in provider.seen[-1].body["input"][0]


@pytest.mark.parametrize(
    ("path", "more"),
    [
        ("responses", {"conversation": "conv_1"}),
        ("responses", {"prompt": {"id": "pmpt_1"}}),
        ("responses", {"tools": [{"type": "file_search", "vector_store_ids": ["vs_1"]}]}),
        ("responses", {"tools": [{"type": "code_interpreter", "container": "cntr_1"}]}),
        ("responses", {"tools": [{"type": "code_interpreter", "container": {"type": "auto", "file_ids": ["file_1"]}}]}),
        ("responses", {"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "file_1"}]}]}),
        ("messages", {"container": "container_1"}),
        (
            "messages",
            {
                "messages": [
                    {"role": "user", "content": [{"type": "image", "source": {"type": "file", "file_id": "f"}}]}
                ]
            },
        ),
    ],
)
@pytest.mark.isolation
def test_files_and_the_like_need_a_dedicated_account(deploy, provider, path, more):
    own, dedicated = {"api_key": {"file": "../admin.token"}}, {"api_key": {"file": "../secret"}, "dedicated": True}
    tenants = {"a": {"credentials": {"pool": own}}, "b": {"credentials": {"pool": dedicated}}}
    gateway = deploy(provider.url, kind="generic", tenants=tenants)
    assert [gateway.post(f"/v1/{path}", tenant, json=plain(path, **more)).status_code for tenant in "ab"] == [403, 200]
    assert len(provider.seen) == 1


def test_a_response_goes_back_to_the_replica_and_account_that_made_it(deploy, cleanup):
    one, two, spare = (cleanup.enter_context(Provider()) for _ in range(3))
    upstreams = {"pool": {"kind": "openai", "urls": [one.url, two.url]}, "spare": {"kind": "openai", "urls": spare.url}}
    models = {"chat": {"upstream": "pool", "fallbacks": ["other"]}, "other": {"upstream": "spare"}}
    gateway = deploy(one.url, settings={"upstreams": upstreams, "models": models})
    create = gateway.sdk("a").responses.create
    made = [create(model="chat", input=f"Topic {i}") for i in range(16)]
    assert one.stored and two.stored
    assert all(create(model="chat", input="More", previous_response_id=each.id).output_text for each in made)
    one.stop()
    two.stop()
    reasoning = made[0].output[0].to_dict()
    assert gateway.post("/v1/responses", json=plain("responses", previous_response_id=made[0].id)).status_code == 503
    assert not spare.seen
    question = {"role": "user", "content": "More"}
    for item in (reasoning, reasoning | {"id": None}):  # It falls back, without the first account's reasoning.
        reply = gateway.post("/v1/responses", json=plain("responses") | {"input": [item, question]})
        assert (reply.json()["model"], reply.headers["x-cachewall-dropped"]) == ("other", "input.reasoning")
        assert [turn.get("role") for turn in spare.seen[-1].body["input"]] == ["user"]
    assert (
        create(model="chat", input="More", previous_response_id=create(model="chat", input="New").id).model == "other"
    )


def test_ids_outlive_a_rotation_only_under_previous_secrets(gateway):
    name = gateway.sdk("a").responses.create(model="chat", input=ASK).id
    (gateway.deployment.folder / "new").write_text("n" * 32)
    for previous, status in (([], 404), ([{"file": "secret"}], 200)):
        gateway.deployment.write_settings(secret={"file": "new"}, previous_secrets=previous)
        eventually(
            lambda status=status: (
                gateway.http.get(f"/v1/responses/{name}", headers=gateway.auth("a")).status_code == status
            )
        )


def test_the_format_of_a_sealed_id_is_fixed():
    sealed = Sealer(Keyring(SECRET), "acme").seal(
        "resp_1", origin_of(account_of("pool", None), "pool/r"), "chat", 1797000000
    )
    assert sealed == "resp_AQhzvPBDMbRIBqAxvcykSf0OQGUzyo90fs11ycUP30UUr0wYVYV7Mg"


@pytest.mark.isolation
def test_an_id_from_a_tenants_own_server_opens_nothing_on_the_shared_account(deploy, provider, cleanup):
    own = cleanup.enter_context(Provider())
    upstreams = {name: {"kind": "openai", "urls": provider.url} for name in ("pool", "mine")}
    models = {"chat": {"upstream": "pool"}, "own": {"upstream": "mine"}}
    tenants = {"a": {"credentials": {"mine": {"urls": own.url}}}}
    gateway = deploy(provider.url, tenants=tenants, settings={"upstreams": upstreams, "models": models})
    shared, minted = (gateway.sdk("a").responses.create(model=model, input="Hi") for model in ("chat", "own"))
    body = plain("responses", previous_response_id=shared.id, input=[{"id": minted.output[1].id}])
    sent = len(provider.seen)
    assert gateway.post("/v1/responses", json=body).status_code == 404 and len(provider.seen) == sent
