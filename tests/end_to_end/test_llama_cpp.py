import re
import secrets

import httpx
import pytest

from tests.support.requests import MARKABLE, PATHS, plain

pytestmark = pytest.mark.slow

TEXT = "The quarterly figures for the northern region stay private until the board has met. " * 6


@pytest.mark.parametrize("dialect", MARKABLE)
def test_a_tenant_reuses_its_own_text_and_none_of_anothers(deploy, llama, dialect):
    bare = {"cache": {"partition": "none"}}
    gateway = deploy(llama, kind="llamacpp", tenants={"a": {}, "b": {}, "c": bare, "d": bare})
    limit = {"max_output_tokens" if dialect == "responses" else "max_tokens": 2}
    body = plain(dialect, secrets.token_hex(4) + TEXT, **limit)
    for tenant, stream in (("a", True), ("a", False), ("b", True), ("c", False), ("d", False)):
        reply = gateway.post(PATHS[dialect], tenant, json=body | {"stream": stream})
        assert reply.status_code == 200 and "timings" not in reply.text and '"error":{' not in reply.text
    reused = {tenant: gateway.deployment.counts(1 + (tenant == "a"), tenant).cache_read_tokens for tenant in "abd"}
    assert reused["a"] > 90 and reused["d"] > 90
    assert reused["b"] < 60  # the template's opening, and its own marker if an earlier test has left that


def test_the_sdks_get_a_real_answer(deploy, llama):
    gateway, question = deploy(llama, kind="llamacpp"), [{"role": "user", "content": "What is the capital of France?"}]
    with gateway.sdk("a").responses.create(
        stream=True, model="chat", input=question, max_output_tokens=30, temperature=0
    ) as stream:
        assert "Paris" in "".join(event.delta for event in stream if event.type == "response.output_text.delta")
    with gateway.anthropic("a").messages.stream(
        model="chat", messages=question, max_tokens=30, extra_body={"temperature": 0}
    ) as stream:
        assert "Paris" in stream.get_final_text()
    assert gateway.anthropic("a").messages.count_tokens(model="chat", messages=question).input_tokens > 10


@pytest.mark.parametrize("dialect", ["chat", "completions", "responses", "messages"])
def test_an_output_that_does_not_fit_is_served_as_it_is_directly(deploy, llama, dialect):
    field = "max_output_tokens" if dialect == "responses" else "max_tokens"
    body = plain(dialect, "The capital of France is", temperature=0, **{field: 128_000})
    if dialect != "responses":  # which has no stop strings, and gets one sentence
        body["stop_sequences" if dialect == "messages" else "stop"] = [" "]
    assert httpx.post(llama + PATHS[dialect].removeprefix("/v1"), json=body, timeout=120).status_code == 200

    reply = deploy(llama, kind="llamacpp", tenants={"a": {"cache": {"partition": "none"}}}).post(
        PATHS[dialect], json=body
    )
    usage = reply.json()["usage"]
    prompt_tokens = usage.get("prompt_tokens") or usage["input_tokens"]
    assert prompt_tokens + int(reply.headers["x-cachewall-max-tokens"]) == 2048


def test_its_own_refusal_of_a_long_prompt_gets_anthropics_words(deploy, llama):
    reply = deploy(llama, kind="generic").post(PATHS["messages"], json=plain("messages", "word " * 3000))
    assert re.fullmatch(r"prompt is too long: 3\d\d\d tokens > 2048 maximum", reply.json()["error"]["message"])


def test_the_engines_own_fields_give_the_answer_that_they_give_directly(deploy, llama):
    gateway = deploy(llama, kind="llamacpp")
    fields = {"grammar": 'root ::= "Oslo quiz"', "chat_template_kwargs": {"enable_thinking": False}, "n_predict": 20}
    body = plain("chat", repeat_penalty=1.1, **fields)
    direct, through = httpx.post(f"{llama}/chat/completions", json=body, timeout=60), gateway.chat(**body)
    assert "x-cachewall-dropped" not in through.headers
    assert through.json()["choices"][0]["message"] == direct.json()["choices"][0]["message"]
    assert through.json()["choices"][0]["message"]["content"] == "Oslo quiz"
