"""Routers in front of engines, and what an engine's own count leaves out."""

import base64
import zlib

import pytest
from aiohttp import web

from cachewall.dialects.media import MediaPart, size_of
from cachewall.probes.specimen_parts import noise_png
from tests.support.engine import words
from tests.support.requests import PATHS, plain
from tests.support.standin import json_route

SECRET = "sk-" + "a1B2" * 12


@pytest.fixture
def router(start_engine):
    """As the real ones: it says nothing of lengths, and cannot count a chat."""
    router = start_engine(shows_pool=False)
    router.pages |= {"/v1/models": {"data": [{"id": "served"}]}, "/get_server_info": {"workers_count": 2}}
    router.side_routes = dict.fromkeys(router.side_routes, json_route({"error": "missing field `prompt`"}, 422))
    return router


def image_of(side):
    return "data:image/png;base64," + base64.b64encode(noise_png(side)).decode()


def test_a_routers_workers_set_the_door_and_do_the_counting(deploy, router, start_engine):
    workers = start_engine(8192), start_engine(8192, 2048)
    router.pages["/workers"] = {"workers": [{"url": worker.root, "model_id": "served"} for worker in workers]}
    gateway = deploy(router.url, kind="sglang")
    replies = [gateway.post(PATHS["chat"], json=plain("chat", words(tokens))) for tokens in (1900, 2100)]
    assert [reply.status_code for reply in replies] == [200, 400] and "2041" in replies[1].text
    assert sum(worker.counted for worker in workers) == 2


def test_a_router_that_hides_its_workers_is_reported(write, router):
    findings = write(router.url, kind="sglang").command("probe", "--json", status=1)["findings"]
    assert [finding["kind"] for finding in findings] == ["unread_workers"]


@pytest.mark.parametrize("is_router", [True, False])
def test_behind_a_router_a_proven_salt_keeps_the_marker_and_embeddings_count_as_shared(deploy, start_engine, is_router):
    front, worker = start_engine(), start_engine()
    if is_router:
        front.pages["/workers"] = {"workers": [{"url": worker.root}]}
    gateway = deploy(front.url, tenants={"a": {"canaries": "off"}}, quick_hold=False)
    gateway.wait_for_proofs()
    gateway.post(PATHS["chat"], json=plain("chat", "My-own-words"))
    [sent] = [seen for seen in front.seen if b"My-own-words" in seen.raw]
    assert gateway.status()["level"] == "apart" and sent.body["cache_salt"] and (b"zqx" in sent.raw) == is_router
    assert gateway.status()["partition"]["embeddings"]["state"] == ("none" if is_router else "salt")


def test_llama_servers_router_mode_is_asked_about_the_model(deploy, upstream):
    async def count(body):
        if body.get("model") != "served":
            return web.json_response({"error": "model name is missing"}, status=400)
        return web.json_response({"prompt": "text", "tokens": [0] * 600})

    def props(request):
        if dict(request.query) == {"model": "served", "autoload": "false"}:
            return {"default_generation_settings": {"n_ctx": 512}}
        return {"role": "router", "default_generation_settings": {"n_ctx": 0}}

    upstream.pages["/props"] = props
    upstream.side_routes = dict.fromkeys(["/tokenize", "/apply-template"], count)
    refusal = deploy(upstream.url, kind="llamacpp").post(PATHS["chat"], json=plain("chat", words(600))).json()["error"]
    assert refusal["code"] == "context_length_exceeded" and "600" in refusal["message"]


@pytest.mark.parametrize(("kind", "statuses"), [("sglang", [200, 400]), ("vllm", [200, 200])])
def test_an_image_counts_by_its_size_where_the_engine_counts_only_a_placeholder(deploy, engine, kind, statuses):
    gateway = deploy(engine.url, kind=kind)
    parts = ([{"type": "image_url", "image_url": {"url": image_of(side)}}] for side in (224, 2048))
    assert [gateway.post(PATHS["chat"], json=plain("chat", part)).status_code for part in parts] == statuses


def test_the_upper_bounds_of_media():
    pdf = base64.b64encode(b"%PDF-1.7 " + b"<< /Type /Page >>" * 100).decode()
    assert size_of(MediaPart("image", image_of(3584))).most == size_of(MediaPart("image", "https://x/y")).most == 16384
    assert size_of(MediaPart("file", pdf)).hosted == 300_000
    scan = base64.b64encode(b"%PDF-1.7 << /Type /Page >>" + bytes(2_000_000)).decode()
    assert size_of(MediaPart("file", scan)) == (3000, 128_000)


@pytest.mark.parametrize("kind", ["sglang", "ollama"])
def test_reasoning_that_is_not_really_encrypted_is_counted_and_redacted(deploy, engine, kind):
    def sent_with(text):
        packed = "sglang-reasoning-v1." + base64.urlsafe_b64encode(zlib.compress(text.encode())).decode()
        item = {"type": "reasoning", "summary": [], "encrypted_content": packed if kind == "sglang" else text}
        return gateway.post(PATHS["responses"], json=plain("responses", [{"role": "user", "content": "Hi"}, item]))

    models = {"chat": {"upstream": "pool", "context_tokens": 4096}}
    tenants = {"a": {"redact": {"detect": ["secrets"]}}}
    gateway = deploy(engine.url, kind=kind, tenants=tenants, settings={"models": models})
    assert sent_with(f"Use {SECRET}").status_code == 200
    sent = engine.seen[-1].body["input"][-1]["encrypted_content"]
    if kind == "sglang":
        sent = zlib.decompress(base64.urlsafe_b64decode(sent.partition(".")[2])).decode()
    assert sent == "Use [REDACTED secret]"
    assert sent_with(words(5000)).json()["error"]["code"] == "context_length_exceeded"
    assert sent_with(" " * 9 * 2**20).status_code in (400, 413) and len(engine.seen) == 1


@pytest.mark.parametrize(
    ("choice", "status"), [("none", 200), ({"type": "function", "function": {"name": "f"}}, 200), ("auto", 502)]
)
@pytest.mark.without("hold")  # A held reply never fails for a short count, which may mean a hit.
def test_an_engine_may_print_fewer_tools_than_were_counted_if_the_request_chose(deploy, engine, choice, status):
    generate = engine.handler
    engine.handler = lambda request, body: generate(request, body | {"tools": body["tools"][:1]})
    tools = [{"type": "function", "function": {"name": name, "description": words(1000)}} for name in "fgh"]
    assert deploy(engine.url, kind="sglang").chat(tools=tools, tool_choice=choice).status_code == status


def test_ollama_gets_a_marked_system_message_its_own_output_limit_and_nothing_that_it_would_cut(deploy, upstream):
    upstream.pages["/api/ps"] = {"models": [{"name": "served", "context_length": 2048}]}
    gateway = deploy(upstream.root, kind="ollama")
    assert gateway.chat(max_completion_tokens=7).status_code == 200
    sent = upstream.seen[0].body
    assert sent["messages"][0]["role"] == "system" and "zqx" in sent["messages"][0]["content"]
    assert (sent["max_tokens"], "max_completion_tokens" in sent) == (7, False)
    assert gateway.post(PATHS["chat"], json=plain("chat", "qzjx" * 520)).status_code == 400
