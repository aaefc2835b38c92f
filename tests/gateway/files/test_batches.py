"""Batches on one account: each line passes the walls, each result is scrubbed, and each batch is charged once."""

import codecs
import json
import re
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from cachewall.dialects.batch_splitting import RequestSplitter
from cachewall.proxy.files import following
from cachewall_wire.errors import ApiError
from tests.support.batches import (
    ANTHROPIC,
    CHAT,
    FILE_PATHS,
    assert_nobody_else_reaches,
    entry,
    jsonl,
    line,
    run_anthropic,
    run_openai,
    saying,
    start_openai,
    upload,
)
from tests.support.deployment import ADMIN, key_of
from tests.support.provider import ANSWER, refusal
from tests.support.servers import eventually

pytestmark = pytest.mark.without("probes")

PRIVATE = "The merger closes on the ninth."
CARD = "4111 1111 1111 1111"
BARE = {"cache": {"partition": "none"}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {}}}]


def assert_shows_nothing_of(account, *values):
    shown = str(values)
    assert not any(raw_id in shown for raw_id in [*account.files, *account.batches])
    assert not re.search(rf"zqx|4711|req_up|served|:{account.port}|cache\w*_tokens['\"]?[=:] ?[1-9]", shown)


@pytest.mark.parametrize("kind", ["openai", "azure"])
def test_a_batchs_life_with_openais_sdk(on_account, account, state, kind):
    gateway = on_account(kind, settings=state)
    mine, theirs = gateway.sdk("a"), gateway.sdk("b")
    if kind == "azure":
        mine = openai.AzureOpenAI(azure_endpoint=gateway.url, api_key=key_of("a"), api_version="2024-10-21")
    data = jsonl(
        line("r10"),
        line("r2", tools=TOOLS),
        line("r1"),
        line("bad", top_k=1, parallel_tool_calls=True, prediction={"type": "content", "content": "x"}),
    )
    account.answer_to = refusing_predictions(account.answer_to)
    created = mine.files.with_raw_response.create(file=("mine.jsonl", data), purpose="batch")
    file = created.parse()
    assert (file.bytes, created.headers["x-cachewall-dropped"]) == (len(data), "top_k")
    batch = mine.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h", metadata={"job": "1"})
    running = mine.batches.retrieve(batch.id)
    assert (running.status, running.input_file_id, running.metadata) == ("in_progress", file.id, {"job": "1"})
    assert running.request_counts.model_dump() == {"total": 4, "completed": 0, "failed": 0}  # The upstream says 1.

    account.finish()
    (listed,) = mine.batches.list()
    ended = mine.batches.retrieve(batch.id)
    assert (ended, ended.status, ended.completed_at) == (listed, "completed", ended.created_at)
    assert ended.request_counts.model_dump() == {"total": 4, "completed": 3, "failed": 1}
    output = mine.files.content(ended.output_file_id)
    results = list(map(json.loads, output.text.splitlines()))
    assert [result["custom_id"] for result in results] == ["r1", "r2", "r10"]
    first, second, _ = (openai.types.chat.ChatCompletion(**result["response"]["body"]) for result in results)
    assert (first.model, first.choices[0].message.content) == ("chat", ANSWER)
    assert (second.choices[0].finish_reason, len(second.choices[0].message.tool_calls)) == ("tool_calls", 2)
    (failure,) = map(json.loads, mine.files.content(ended.error_file_id).text.splitlines())
    assert (failure["custom_id"], failure["response"]["status_code"]) == ("bad", 400)
    assert "Hello" in failure["response"]["body"]["error"]["message"]
    assert mine.files.retrieve(ended.output_file_id).bytes == len(output.content)
    assert mine.files.content(ended.output_file_id).content == output.content
    assert {each.id for each in mine.files.list()} == {file.id, ended.output_file_id, ended.error_file_id}
    assert_shows_nothing_of(account, running, ended, results, failure, mine.files.list().data)
    assert any(account.reused)  # So there were hits to hide.

    calls = len(account.calls)
    paths = [("GET", "/v1/batches/{}"), ("POST", "/v1/batches/{}/cancel")]
    assert_nobody_else_reaches(gateway, paths, batch.id, *account.batches)
    assert_nobody_else_reaches(gateway, FILE_PATHS, ended.output_file_id, list(account.files)[1])
    with pytest.raises(openai.NotFoundError):
        theirs.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")
    assert (theirs.batches.list().data, theirs.files.list().data, len(account.calls)) == ([], [], calls)


def refusing_predictions(answer_to):
    def answer(path, body, is_probe=False):
        if "prediction" in body:
            return refusal(f"Cannot predict {body['messages']} for {body.get('prompt_cache_key')}"), []
        return answer_to(path, body, is_probe)

    return answer


def test_a_batchs_life_with_anthropics_sdk(on_account, account, state):
    gateway = on_account(settings=state)
    batches = gateway.anthropic("a").messages.batches
    batch = batches.create(requests=[entry("one"), entry("two", model="haiku"), entry("three")])
    assert (batch.processing_status, batch.request_counts.processing, batch.results_url) == ("in_progress", 3, None)
    with pytest.raises(anthropic.BadRequestError):
        batches.delete(batch.id)
    account.finish()
    ended = batches.retrieve(batch.id)
    assert (ended.processing_status, ended.request_counts.succeeded, list(batches.list())) == ("ended", 3, [ended])
    results = list(batches.results(batch.id))
    shown = [(each.custom_id, each.result.message.model, each.result.message.content[-1].text) for each in results]
    assert shown == [("one", "claude", ANSWER), ("two", "haiku", ANSWER), ("three", "claude", ANSWER)]
    assert_shows_nothing_of(account, batch, ended, results)
    assert len(list(gateway.anthropic("a").beta.messages.batches.results(batch.id))) == 3

    base = "/v1/messages/batches/{}"
    paths = [("GET", base), ("DELETE", base), ("POST", base + "/cancel"), ("GET", base + "/results")]
    assert_nobody_else_reaches(gateway, paths, batch.id, *account.batches, ANTHROPIC)
    assert list(gateway.anthropic("b").messages.batches.list()) == []
    usage = gateway.deployment.usage()
    assert (usage["a", "claude"].requests, usage["a", "haiku"].requests) == (2, 1)
    assert usage["a", "haiku"].cost_nanos == 1000 * results[1].result.message.usage.input_tokens
    assert batches.delete(batch.id).id == batch.id
    assert (account.batches, list(batches.list())) == ({}, [])


def test_a_cancelled_batch(on_account, account):
    gateway = on_account()
    claude = gateway.anthropic("a").messages.batches
    first, second = start_openai(gateway, line("one")), claude.create(requests=[entry("one")])
    assert gateway.sdk("a").batches.cancel(first.id).status == "cancelling"
    assert claude.cancel(second.id).processing_status == "canceling"
    account.finish()
    ended = gateway.sdk("a").batches.retrieve(first.id)
    assert (ended.status, ended.output_file_id) == ("cancelled", None)
    assert gateway.sdk("a").files.content(ended.error_file_id).json()["error"]["code"] == "batch_cancelled"
    assert [each.result.type for each in claude.results(second.id)] == ["canceled"]
    assert {(counts.failed_requests, counts.quota_tokens) for counts in gateway.deployment.usage().values()} == {(1, 0)}


@pytest.mark.parametrize("api", ["openai", "anthropic"])
def test_lines_are_partitioned_and_redacted_and_share_their_tenants_live_cache(on_account, account, api):
    redacting = {"redact": {"detect": "cards"}, "canaries": "off"}
    gateway = on_account(tenants={"a": redacting, "b": {"canaries": "off"}, "c": BARE, "d": BARE})
    messages = saying(f"{PRIVATE} Pay with {CARD}.")
    if api == "openai":
        gateway.chat(messages=messages)
    else:
        gateway.post("/v1/messages", json=entry("live", messages=messages)["params"])
    for tenant in "abcd":
        if api == "openai":
            run_openai(gateway, account, line("one", messages=messages), tenant=tenant)
        else:
            run_anthropic(gateway, account, entry("one", messages=messages), tenant=tenant)
    _, own, stranger, _, unwalled = account.reused
    assert (PRIVATE in own, PRIVATE in unwalled, "merger" in stranger) == (True, True, False)
    assert [CARD in prompt for prompt in account.prompts] == [False, False, True, True, True]


@pytest.mark.parametrize(
    ("url", "body"),
    [
        ("/v1/responses", {"input": "Hello", "instructions": "Be brief.", "user": "ann"}),
        ("/v1/embeddings", {"input": "Hello"}),
        ("/v1/completions", {"prompt": "Hello"}),
    ],
)
def test_the_other_endpoints(on_account, account, url, body):
    gateway = on_account()
    lines = [{"custom_id": name, "url": url, "body": {"model": "chat", **body}} for name in "xy"]
    batch, results = run_openai(gateway, account, *lines)
    assert [(name, each["response"]["status_code"]) for name, each in results.items()] == [("x", 200), ("y", 200)]
    assert_shows_nothing_of(account, batch, results)
    assert not re.search(r"[0-9a-f]{64}|resp_\d+x", str(results))
    assert gateway.deployment.usage()["a", "chat"].quota_tokens == batch.usage.total_tokens > 0


def test_anothers_canary_stops_its_line_alone_and_raises_an_incident(on_account, account):
    gateway = on_account(tenants={"a": {}, "b": {}, "c": {"canaries": "off"}})
    gateway.chat("b")
    theirs = re.search(r"zqx\w+", account.prompts[0])[0]

    def mix(result):
        if result["custom_id"] == "mixed":
            result["response"]["body"]["choices"][0]["message"]["content"] = f"{theirs} {PRIVATE}"
        return result

    account.alter = mix
    assert PRIVATE in str(run_openai(gateway, account, line("mixed"), tenant="c"))  # the control
    _, results = run_openai(gateway, account, line("clean"), line("mixed"))
    assert results["clean"]["response"]["status_code"] == 200
    assert results["mixed"]["response"]["body"]["error"]["code"] == "cross_tenant_leak"
    assert PRIVATE not in str(results)
    (incident,) = gateway.gateway.probe_results.incidents.newest_first()
    assert incident.kind == "foreign_canary"


def test_a_canary_that_the_tenant_wrote_itself_is_an_echo(on_account, account):
    gateway = on_account()
    gateway.chat("b")
    account.text = theirs = re.search(r"zqx\w+", account.prompts[0])[0]
    _, results = run_openai(gateway, account, line("echo", messages=saying(f"Repeat {theirs}")))
    assert results["echo"]["response"]["status_code"] == 200
    assert not gateway.gateway.probe_results.incidents.newest_first()


def test_a_line_that_takes_no_marker_counts_as_exposed(on_account, account):
    gateway = on_account()
    run_openai(gateway, account, line("one"))
    run_openai(
        gateway,
        account,
        *({**line(name, "/v1/completions"), "body": {"model": "chat", "prompt": "Hi"}} for name in "xy"),
    )
    counts = gateway.deployment.command("evidence", "a", "--json")["requests"]
    assert (counts["batched"], counts["exposed"]) == (1, 2)


def test_a_result_that_is_too_large_becomes_an_error_and_the_others_stay(on_account, account, monkeypatch):
    monkeypatch.setattr("cachewall.proxy.files.results.MAX_REPLY_BYTES", 10_000)
    account.alter = lambda result: result | {"padding": [0] * 500_000} if result["custom_id"] == "large" else result
    gateway = on_account()
    _, results = run_openai(gateway, account, line("before"), line("large"), line("after"))
    statuses = {name: result["response"]["status_code"] for name, result in results.items()}
    assert statuses == {"before": 200, "large": 502, "after": 200}
    assert gateway.deployment.usage()["a", "chat"].estimated_tokens > 0


def test_the_sdk_does_not_send_a_batch_again_that_may_have_begun(on_account, account):
    account.failing["/batches"] = (504, {})
    client = on_account().anthropic("a").with_options(max_retries=2)
    with pytest.raises(anthropic.InternalServerError):
        client.messages.batches.create(requests=[entry("one")])
    assert len(account.calls) == 1


def test_only_the_upstreams_betas_go_with_a_batch_and_no_error_shows_a_files_own_id(deploy, account):
    gateway = deploy(account.root, kind="anthropic", upstream={"betas": "allowed-*"})
    file = gateway.post("/v1/files", headers=ANTHROPIC, files={"file": ("a.pdf", b"%PDF")}).json()
    (raw_id,) = account.files
    betas = []

    async def refuse(request):
        betas.append(request.headers["anthropic-beta"])
        return refusal(f"{raw_id} is no document")

    account._create = refuse
    content = [{"type": "document", "source": {"type": "file", "file_id": file["id"]}}]
    body = {"requests": [entry("one", model="chat", messages=saying(content))]}
    reply = gateway.post("/v1/messages/batches", headers={"anthropic-beta": "allowed-1,other-1"}, json=body)
    assert (betas, reply.headers["x-cachewall-dropped"]) == (["allowed-1"], "anthropic-beta.other-1")
    assert "is no document" in reply.text
    assert raw_id not in reply.text


def test_a_result_that_cannot_be_read_becomes_an_error_and_is_charged(on_account, account):
    def damage(result):
        result["response"]["body"]["choices"] = 7
        return result

    account.alter = damage
    gateway = on_account()
    _, results = run_openai(gateway, account, line("one"))
    assert results["one"]["response"]["status_code"] == 502
    assert gateway.deployment.usage()["a", "chat"].output_tokens == 5


BAD_LINES = [
    (b"{not json", 400, "not valid JSON"),
    (b"[]", 400, "must be a JSON object"),
    (line("first"), 400, "the same `custom_id`"),
    (line(""), 400, "`custom_id` must be"),
    (line("x", url="/v1/videos"), 400, "`url` must be one of"),
    (line("x") | {"url": "/v1/embeddings", "body": {"model": "chat", "input": "x"}}, 400, "the same `url`"),
    (line("x") | {"method": "DELETE"}, 400, "`method` must be POST"),
    (line("x") | {"body": None}, 400, "`body` must be an object"),
    (line("x", model="other"), 400, "the same `model`"),
    (line("x", model="claude"), 400, "not on OpenAI"),
    (line("x", model="unknown"), 404, "no such model"),
    (line("x", stream=True), 400, "not available in a batch"),
    (line("x", logprobs=True), 400, "Log probabilities"),
    (line("x", messages=[{"role": "king"}]), 400, "`messages[0].role`"),
    (line("x", messages=saying("word " * 9000)), 400, "context"),
    (line("x", messages=saying([{"type": "file", "file": {"file_id": "file-theirs"}}])), 403, "stored object"),
    (line("x", messages=saying(CARD)), 400, "policy keeps out"),
    (line("x", messages=saying("x" * 200_000)), 413, "larger than 100000 bytes"),
]


def test_a_bad_line_is_refused_by_its_number_before_anything_is_sent(on_account, account):
    refusing = {"a": {"redact": {"detect": "cards", "action": "refuse"}}}
    gateway = on_account(tenants=refusing, settings={"max_body_bytes": 100_000})
    for bad, status, words in BAD_LINES:
        reply = upload(gateway, jsonl(line("first"), b"", bad, line("last")))
        message = reply.json()["error"]["message"]
        assert (reply.status_code, message.startswith("Line 3"), words in message) == (status, True, True), message
    assert "no requests" in upload(gateway, b"\n").text
    for bad, words in ((entry("a b"), "`custom_id` must be"), (entry("x", model="chat"), "not on Anthropic")):
        message = gateway.post("/v1/messages/batches", json={"requests": [entry("first"), bad]}).json()["error"][
            "message"
        ]
        assert message.startswith("Request 2 (requests[1]): ") and words in message
    assert (account.calls, account.seen) == ([], [])


def test_a_file_as_editors_save_it_gives_the_same_lines(on_account, account):
    gateway = on_account()
    text = "".join(json.dumps(line(name, messages=saying("Grüße\u2028あ")), ensure_ascii=False) + "\n" for name in "ab")
    for data in (
        text.encode(),
        codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        text.replace("\n", "\r").encode(),
        ("\n " + text.replace("\n", " \n\n")).rstrip().encode(),
        text.encode("utf-16"),
        text.encode("utf-16-be"),
    ):
        assert upload(gateway, data).status_code == 200
    assert len({file["data"] for file in account.files.values()}) == 1
    assert "Line 1" in upload(gateway, text.encode("cp1252", "ignore")).text


JSON_VALUES = st.recursive(
    st.text(alphabet='{}[]",\\a\né'),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('{}"\\a'), inner),
    max_leaves=8,
)


@given(
    st.lists(st.fixed_dictionaries({"params": JSON_VALUES}), max_size=4), st.integers(1, 9), st.sampled_from([None, 2])
)
def test_requests_are_split_alike_however_their_bytes_arrive(requests, size, indent):
    body = json.dumps({"requests": requests}, indent=indent).encode()
    splitter = RequestSplitter()
    items = [item for start in range(0, len(body), size) for item in splitter.feed(body[start : start + size])]
    assert [json.loads(item.data) for item in items + splitter.finish()] == requests


@pytest.mark.parametrize(
    "body",
    [
        "",
        "[]",
        '{"requests": [{}',
        '{"requests": [{"a": "}]}',
        '{"requests": [{}{}]}',
        '{"requests": [{},]}',
        '{"requests": [1]}',
        '{"requests": [{}], "more": 1}',
    ],
)
def test_a_body_that_is_not_a_list_of_requests(body):
    splitter = RequestSplitter()
    with pytest.raises(ApiError):
        splitter.feed(body.encode())
        splitter.finish()


def test_a_file_with_older_walls_starts_no_batch(on_account, account):
    gateway = on_account()
    file = upload(gateway, jsonl(line("one", messages=saying(CARD)))).json()
    gateway.deployment.write_policy("a", redact={"detect": "cards"})
    eventually(lambda: gateway.gateway.snapshot.config.policies["a"].redact.detect)
    reply = gateway.post(
        "/v1/batches", json={"input_file_id": file["id"], "endpoint": CHAT, "completion_window": "24h"}
    )
    assert (reply.status_code, "Upload it again" in reply.text, account.batches) == (400, True, {})


class TestCharging:
    def test_once_however_many_gateways_and_requests_see_it_end(self, on_account, account, redis):
        first, second = (on_account(settings={"state": redis.url, "admin": ADMIN}) for _ in range(2))
        batch = start_openai(first, line("one"), line("two"))
        account.finish()
        with ThreadPoolExecutor(6) as threads:
            seen = list(threads.map(lambda gateway: gateway.sdk("a").batches.retrieve(batch.id), [first, second] * 3))
        assert {each.status for each in seen} == {"completed"}
        second.sdk("a").files.content(seen[0].output_file_id)
        prompt_tokens = len(account.prompts[0])
        counts = first.deployment.usage()["a", "chat"]
        assert (counts.requests, counts.uncached_tokens, counts.cache_read_tokens) == (2, prompt_tokens, prompt_tokens)
        assert (counts.quota_tokens, counts.cost_nanos) == (2 * prompt_tokens + 10, (3 * prompt_tokens + 100) * 500)
        (row,) = first.admin("/api/usage?by=key").json()["usage"]
        assert float(row["budget_cost"]) == pytest.approx((4 * prompt_tokens + 100) / 2e6)  # as if nothing was cached
        assert first.admin("/api/tenants/a/evidence").json()["requests"]["batched"] == 2

    def test_though_nobody_asks_and_its_tenant_and_its_gateway_are_gone(self, write, account, monkeypatch):
        monkeypatch.setattr(following, "_FIRST_ASK_S", 0)
        deployment = write(account.url, kind="openai")
        with deployment.running() as gateway:
            start_openai(gateway, line("one"))
        (deployment.folder / "policies/a.yaml").unlink()
        account.finish()
        with deployment.running():
            assert deployment.counts(1).output_tokens == 5

    def test_not_twice_after_a_crash_between_the_ledger_and_the_record(self, on_account, account, state):
        gateway = on_account(settings=state)
        batch, _ = run_openai(gateway, account, line("one"))
        before = gateway.deployment.usage()
        batches = gateway.gateway.state.file_index.batches

        async def undo_the_last_step():
            (record,) = await batches.all("a")
            await batches.update(record, lambda stored: replace(stored, is_settled=False))

        gateway.run(undo_the_last_step())
        assert gateway.sdk("a").batches.retrieve(batch.id).status == "completed"
        assert gateway.deployment.usage() == before

    def test_no_result_is_given_until_it_has_been_counted(self, on_account, account):
        gateway = on_account()
        batch = start_openai(gateway, line("one"))
        account.finish()
        account.failing["/content"] = 500, {}
        waiting = gateway.sdk("a").batches.retrieve(batch.id)
        assert (waiting.status, waiting.output_file_id, len(gateway.sdk("a").files.list().data)) == (
            "finalizing",
            None,
            1,
        )
        account.failing.clear()
        assert gateway.sdk("a").batches.retrieve(batch.id).output_file_id

    def test_by_an_estimate_if_the_provider_has_lost_it(self, on_account, account, monkeypatch):
        gateway = on_account()
        batch = start_openai(gateway, line("one"))
        account.batches.clear()
        monkeypatch.setattr(following, "_MISSING_S", 0)
        assert gateway.sdk("a").batches.retrieve(batch.id).status == "expired"
        assert gateway.deployment.usage()["a", "chat"].estimated_tokens > 0

    @pytest.mark.parametrize("limits", [{"tokens_per_day": 1000}, {"cost_per_day": 0.005}])
    def test_open_batches_count_against_budgets_and_so_do_ended_ones(self, on_account, account, state, limits):
        gateway = on_account(settings=state, tenants={"a": {"limits": limits | {"tokens_per_minute": 500}}})

        def start(output_tokens, text="Hello"):
            body = {"requests": [entry("one", max_tokens=output_tokens, messages=saying(text))]}
            return gateway.post("/v1/messages/batches", json=body)

        first = start(600, "x" * 700)
        assert (first.status_code, start(600).status_code) == (200, 429)
        account.finish()
        gateway.anthropic("a").messages.batches.retrieve(first.json()["id"])
        assert (start(900).status_code, start(10).status_code) == (429, 200)

    def test_a_404_that_passes_loses_nothing(self, on_account, account, monkeypatch):
        gateway = on_account()
        batch = start_openai(gateway, line("one"))
        monkeypatch.setattr(following, "_UNRECORDED_S", 0)
        account.failing[next(iter(account.batches))] = (404, {})
        assert gateway.sdk("a").batches.retrieve(batch.id).status == "in_progress"
        account.failing.clear()
        account.finish()
        assert gateway.sdk("a").batches.retrieve(batch.id).status == "completed"

    def test_a_line_with_no_limit_counts_and_a_spent_budget_keeps_no_results_back(self, on_account, account, state):
        gateway = on_account(settings=state, tenants={"a": {"limits": {"tokens_per_day": 5000}}})
        with pytest.raises(openai.RateLimitError, match="4096 tokens for each"):
            start_openai(gateway, line("one"), line("two"))

        def spend_more(result):
            result["response"]["body"]["usage"]["completion_tokens"] = 9000
            return result

        account.alter = spend_more
        batch, results = run_openai(gateway, account, line("one"))
        assert (results["one"]["response"]["status_code"], gateway.chat().status_code) == (200, 429)
        assert gateway.sdk("a").files.delete(batch.output_file_id).deleted

    def test_a_tenants_queue_is_bounded(self, on_account):
        storage = {"a": {"open_batches": 1}, "b": {"queued_tokens": 10}, "c": {"open_batches": 0}}
        gateway = on_account(tenants={name: {"storage": each} for name, each in storage.items()})
        replies = [gateway.post("/v1/messages/batches", name, json={"requests": [entry("x")]}) for name in "aabc"]
        assert [reply.status_code for reply in replies] == [200, 429, 429, 403]


def test_erasing_a_tenant_deletes_its_files_and_batches_and_nobody_elses(on_account, account):
    gateway = on_account()
    run_anthropic(gateway, account, entry("one"))
    run_openai(gateway, account, line("one"))
    running = start_openai(gateway, line("one"))
    before = set(account.files)
    upload(gateway, b"theirs", "b", "vision")
    rows = gateway.deployment.command("erase", "a", "--json", status=3)["replicas"]
    assert "files and batches deleted: 1" in rows[0]["detail"]
    assert "batches cancelled, which a gateway deletes when they end: 1" in rows[1]["detail"]
    assert (before.isdisjoint(account.files), len(account.files)) == (True, 1)
    account.finish()
    gateway.sdk("a").batches.retrieve(running.id)
    assert [file["data"] for file in account.files.values()] == [b"theirs"]
    assert (gateway.sdk("a").batches.list().data, gateway.sdk("a").files.list().data) == ([], [])
