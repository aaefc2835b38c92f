"""Moderations, rerank, transcription, speech and images: through the official SDK, with the walls that apply."""

import base64
import email
import io
import json
import re
import wave

import openai
import pytest
from aiohttp import web

from cachewall.dialects.multipart import FormFile
from cachewall.dialects.table import DIALECTS
from tests.support.deployment import ADMIN, key_of
from tests.support.servers import eventually
from tests.support.standin import events_of

CARD = "4111 1111 1111 1111"
REDACTING = {"a": {"redact": {"detect": "cards"}}, "b": {}}
TOKENS = {"input_tokens": 50, "output_tokens": 4000, "input_tokens_details": {"text_tokens": 50, "cached_tokens": 32}}
VERDICT = {"flagged": True, "categories": {"violence": True}, "category_scores": {"violence": 0.9}}
RERANK = {"model": "chat", "query": "Where?", "documents": ["Here.", {"text": "There."}]}
BODIES = {
    "/v1/moderations": {"json": {"model": "chat", "input": "Hi"}},
    "/v1/rerank": {"json": RERANK},
    "/v1/audio/speech": {"json": {"model": "chat", "input": "Hi", "voice": "alloy"}},
    "/v1/images/generations": {"json": {"model": "chat", "prompt": "Hi"}},
    "/v1/audio/transcriptions": {"data": {"model": "chat"}, "files": {"file": ("a.mp3", b"ID3")}},
}


def wav(seconds, rate=8000):
    data = io.BytesIO()
    with wave.open(data, "wb") as sound:
        sound.setparams((1, 2, rate, 0, "NONE", ""))
        sound.writeframes(b"\r\n--" * (rate // 2) * seconds)
    return data.getvalue()


@pytest.fixture
def priced(deploy, upstream):
    """A gateway whose one model has these prices."""

    def start(kind="openai", tenants=REDACTING, **prices):
        models = {"chat": {"upstream": "pool", "name": "served", "prices": prices}}
        return deploy(upstream.url, kind=kind, tenants=tenants, settings={"models": models, "admin": ADMIN})

    return start


def units_of(gateway, requests):
    gateway.deployment.counts(requests)
    (row,) = gateway.admin("/api/usage?by=unit").json()["usage"]
    return {name: row[name] for name in ("audio_seconds", "characters", "images", "documents") if row[name]}


@pytest.mark.held_and_unheld
def test_moderations_are_redacted_and_get_no_marker_and_need_no_model(deploy, upstream):
    upstream.replies({"id": "modr-up", "model": "omni-moderation-2024", "results": [VERDICT | {"took_ms": 4711}]})
    models = {"chat": {"upstream": "pool"}, "guard": {"upstream": "pool", "name": "omni-moderation-latest"}}
    gateway = deploy(upstream.url, kind="openai", tenants=REDACTING, settings={"models": models})
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}
    reply = gateway.sdk("a").moderations.with_raw_response.create(input=[{"type": "text", "text": CARD}, image])
    assert json.loads(reply.text) | {"id": ""} == {"id": "", "model": "guard", "results": [VERDICT]}
    sent = upstream.seen[0].body
    assert (sent["model"], sent["input"][1], set(sent)) == ("omni-moderation-latest", image, {"model", "input"})
    assert not re.search("4111|zqx", str(sent))
    assert gateway.deployment.counts(1, model="guard").quota_tokens > 0


@pytest.mark.held_and_unheld
def test_rerank_is_salted_on_vllm_and_charged_by_its_documents(priced, upstream):
    results = [{"index": 1, "relevance_score": 0.5, "document": {"text": "There."}}]
    usage = {"prompt_tokens": 20, "total_tokens": 20}
    upstream.replies(
        {"id": "up", "results": results, "usage": usage | {"prompt_tokens_details": {"cached_tokens": 16}}}
    )
    gateway = priced("vllm", per_thousand_documents=2)
    replies = [gateway.post("/v1/rerank", tenant, json=RERANK | {"cache_salt": "mine", "top_n": 1}) for tenant in "aab"]
    assert replies[0].json() | {"id": ""} == {"id": "", "model": "chat", "results": results, "usage": usage}
    first, again, other = (seen.body.pop("cache_salt") for seen in upstream.seen)
    assert first == again != other != "mine"
    assert upstream.seen[0].body == RERANK | {"model": "served", "top_n": 1}
    counts = gateway.deployment.counts(2)
    assert (counts.cache_read_tokens, counts.cost_nanos) == (32, 8_000_000)
    assert gateway.admin("/api/usage?by=unit&tenant=a").json()["usage"][0]["documents"] == 4


@pytest.mark.parametrize(
    ("kind", "reply"),
    [
        ("sglang", [{"index": 0, "score": 0.5, "meta_info": {"e2e_latency": 0.4711, "cached_tokens": 4711}}]),
        ("generic", {"results": [{"index": 0, "relevance_score": 0.5}], "meta": {"cached_tokens": 4711}}),
        ("generic", {"data": [{"index": 0, "relevance_score": 0.5}]}),
    ],
)
def test_other_rerankers_replies_get_one_form_and_lose_their_signals(deploy, upstream, kind, reply):
    upstream.replies(reply)
    shown = deploy(upstream.url, kind=kind).post("/v1/rerank", json=RERANK).json()
    assert shown | {"id": ""} == {"id": "", "model": "chat", "results": [{"index": 0, "relevance_score": 0.5}]}


def test_the_door_takes_the_query_with_each_document_as_a_prompt(deploy, upstream):
    upstream.replies({"results": []})
    gateway = deploy(upstream.url, settings={"models": {"chat": {"upstream": "pool", "context_tokens": 200}}})
    half = "word " * 110

    def status(query, *documents):
        return gateway.post("/v1/rerank", json=RERANK | {"query": query, "documents": documents}).status_code

    assert [status("Where?", half, half, half), status(half, "Here.", half), status("x" * 9000, *"y" * 1000)] == [
        200,
        400,
        400,
    ]
    assert len(upstream.seen) == 1


@pytest.mark.held_and_unheld
def test_a_transcription_is_a_form_both_ways_and_is_charged_by_its_seconds(priced, upstream):
    segment = {"id": 0, "start": 0.0, "end": 2.5, "text": "Hi"}
    forms = []

    async def transcribe(request, body):
        form = parse_mime(request.headers["content-type"], upstream.seen[-1].raw)
        forms.append(form)
        if ("response_format", b"srt") in form:
            return web.Response(text="1\n00:00:00,000 --> 00:00:02,500\nHi\n")
        return web.json_response({"text": "Hi", "duration": 2.5, "segments": [segment], "x_groq": {"took": 4711}})

    upstream.handler = transcribe
    gateway = priced(per_audio_minute=6)
    transcriptions = gateway.sdk("a").audio.transcriptions
    options = {"model": "chat", "file": ("call.wav", wav(7)), "prompt": CARD, "extra_body": {"vllm_xargs": "x"}}
    reply = transcriptions.with_raw_response.create(
        **options, response_format="verbose_json", timestamp_granularities=["word", "segment"]
    )
    assert json.loads(reply.text) == {"text": "Hi", "duration": 2.5, "segments": [segment]}
    assert reply.headers["x-cachewall-dropped"] == "vllm_xargs"
    assert {("model", b"served"), ("timestamp_granularities[]", b"word"), ("file", wav(7))} <= set(forms[0])
    assert not re.search("4111|vllm_xargs", str([each for each in forms[0] if each[0] != "file"]))
    assert transcriptions.create(**options, response_format="srt").endswith("--> 00:00:02,500\nHi\n")
    assert units_of(gateway, 2) == {"audio_seconds": 3 + 7}  # as reported, and then from the file's header
    assert gateway.deployment.counts(2).cost_nanos == 10**9


def parse_mime(content_type, body):
    message = email.message_from_bytes(f"content-type: {content_type}\r\n\r\n".encode() + body)
    return [
        (part.get_param("name", header="content-disposition"), part.get_payload(decode=True))
        for part in message.get_payload()
    ]


@pytest.mark.held_and_unheld
def test_streams_of_transcripts_speech_and_images(priced, upstream):
    gateway = priced(input=5, output=40)
    client = gateway.sdk("a")
    upstream.streams(
        {"type": "transcript.text.delta", "delta": "Hi"},
        {"type": "transcript.text.done", "text": "Hi", "usage": TOKENS},
        "[DONE]",
    )
    delta, done = client.audio.transcriptions.create(model="chat", file=("a.wav", wav(1)), stream=True)
    assert (delta.delta, done.text, done.usage.total_tokens) == ("Hi", "Hi", 4050)

    upstream.streams(
        {"type": "speech.audio.delta", "audio": "AAAA", "ms": 4711}, {"type": "speech.audio.done", "usage": TOKENS}
    )
    events = events_of(client.audio.speech.create(model="chat", input="Hi", voice="alloy", stream_format="sse").text)
    assert events[0] == {"type": "speech.audio.delta", "audio": "AAAA"}
    assert events[1]["usage"] == {"input_tokens": 50, "output_tokens": 4000, "total_tokens": 4050}

    image = {"b64_json": "AAAA", "created_at": 4711, "size": "1024x1024"}
    upstream.streams(
        {"type": "image_generation.partial_image", "partial_image_index": 0, **image},
        {"type": "image_generation.completed", "usage": TOKENS, **image},
    )
    partial, completed = client.images.generate(model="chat", prompt="A fox", stream=True, partial_images=1)
    assert (partial.b64_json, completed.usage.input_tokens_details.to_dict()) == ("AAAA", {"text_tokens": 50})
    assert completed.created_at != 4711
    assert gateway.deployment.counts(3).quota_tokens == 3 * 4050

    upstream.replies({"text": "Whole"})  # as whisper-1 answers
    assert [each.text for each in client.audio.transcriptions.create(model="chat", file=b"ID3", stream=True)] == [
        "Whole"
    ]
    upstream.streams({"type": "transcript.text.delta", "delta": "Hi"})
    with pytest.raises(openai.APIError, match="before the reply was complete"):
        list(client.audio.transcriptions.create(model="chat", file=b"ID3", stream=True))


@pytest.mark.held_and_unheld
def test_speech_comes_byte_for_byte_and_is_charged_by_its_characters(priced, upstream):
    sound = b"\xef\xbb\xbf" + bytes(range(256)) * 1000 + b'"error"'
    upstream.replies(sound, headers={"content-type": "audio/wav", "openai-processing-ms": "4711"})
    gateway = priced(per_million_characters=15)
    reply = gateway.sdk("a").audio.speech.create(
        model="chat", input="Hello there", voice="alloy", response_format="wav"
    )
    assert (reply.content, reply.response.headers["content-type"]) == (sound, "audio/wav")
    assert "openai-processing-ms" not in reply.response.headers
    assert (units_of(gateway, 1), gateway.deployment.counts(1).cost_nanos) == ({"characters": 11}, 11 * 15_000)
    with pytest.raises(openai.PermissionDeniedError):
        gateway.sdk("a").audio.speech.create(model="chat", input="Hi", voice={"id": "voice_theirs"})
    upstream.replies({"cached_tokens": 4711})
    assert gateway.post("/v1/audio/speech", **BODIES["/v1/audio/speech"]).status_code == 502


@pytest.mark.held_and_unheld
def test_images_count_against_a_budget_in_money(priced, upstream):
    picture = {"b64_json": base64.b64encode(b"PNG").decode(), "revised_prompt": "A red fox"}
    upstream.replies({"created": 4711, "data": [picture | {"encrypted_edit_state": "x"}] * 2, "usage": TOKENS})
    gateway = priced(tenants={"a": {"limits": {"cost_per_day": 0.1}}}, per_image=0.04)
    images = gateway.sdk("a").images
    reply = images.generate(model="chat", prompt="A fox", n=2, user="ann")
    assert [each.to_dict() for each in reply.data] == [picture] * 2
    assert (reply.created != 4711, "cached" in reply.to_json(), upstream.seen[0].body["user"] == "ann") == (
        True,
        False,
        False,
    )
    with pytest.raises(openai.RateLimitError):
        images.generate(model="chat", prompt="A fox")
    assert (len(upstream.seen), units_of(gateway, 1)) == (1, {"images": 2})


@pytest.mark.parametrize("path", BODIES)
def test_each_needs_a_key_is_limited_and_held_and_shows_so_in_the_status(deploy, upstream, log_line, path):
    upstream.replies({"error": {"message": "No."}}, 400)
    gateway = deploy(upstream.url, kind="generic", tenants={"a": {"limits": {"requests_per_minute": 1}}})
    assert gateway.http.post(path, **BODIES[path]).status_code == 401
    first, second = (gateway.post(path, **BODIES[path]) for _ in range(2))
    assert (first.status_code, second.status_code, log_line(first)["held"]) == (400, 429, True)
    status = gateway.status()
    (used,) = [wall for wall in status["partition"].values() if wall["in_use"]]
    assert (status["level"], used["state"], used["held"]) == ("held", "none", True)
    assert "no marker or canary" in used["detail"]
    assert "not served" in deploy(upstream.url, kind="anthropic").post(path, **BODIES[path]).text


@pytest.mark.parametrize("path", ["/v1/rerank", "/v1/images/generations", "/v1/audio/transcriptions"])
def test_anothers_canary_stops_the_reply(deploy, upstream, path):
    gateway = deploy(upstream.url, kind="generic", tenants={"a": {}, "b": {}, "c": {"canaries": "off"}})
    gateway.chat("b")
    theirs = re.search(r"zqx\w+", upstream.seen[0].raw.decode())[0]
    results = [{"index": 0, "relevance_score": 1, "document": theirs}]
    upstream.replies({"text": theirs, "results": results, "data": [{"revised_prompt": theirs}]})
    assert theirs in gateway.post(path, "c", **BODIES[path]).text  # the control
    assert gateway.post(path, **BODIES[path]).json()["error"]["code"] == "cross_tenant_leak"


def test_azures_client_names_the_model_in_the_path(deploy, upstream):
    upstream.replies({"text": "Hi"})
    gateway = deploy(upstream.root, kind="azure")
    with openai.AzureOpenAI(azure_endpoint=gateway.url, api_key=key_of("a"), api_version="2024-10-21") as client:
        assert client.audio.transcriptions.create(model="chat", file=("a.mp3", b"ID3")).text == "Hi"
    assert upstream.seen[0].path == "/openai/deployments/served/audio/transcriptions?api-version=2024-10-21"


@pytest.mark.parametrize(("dialect", "reply"), [("moderations", {"results": [VERDICT]}), ("rerank", {"results": []})])
def test_their_deadlines_are_calibrated_and_a_model_of_sound_gets_no_probe(deploy, upstream, caplog, dialect, reply):
    upstream.replies(reply)
    upstream.probe_handler = upstream.handler
    models = {"chat": {"upstream": "pool", "dialects": dialect}, "voice": {"upstream": "pool", "dialects": "speech"}}
    gateway = deploy(upstream.url, kind="generic", settings={"models": models}, quick_hold=False)
    assert gateway.post(f"/v1/{dialect}", **BODIES[f"/v1/{dialect}"]).status_code == 200

    async def curve():
        return gateway.gateway.isolation.deadlines.calibrated(
            gateway.gateway.snapshot.shared_routes[0], dialect, counted=False
        )

    assert eventually(lambda: gateway.run(curve()), timeout=60)
    assert gateway.status(model="voice")["level"] == "held"
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data,
        lambda data: data[:12] + b"JUNK\x03\0\0\0abc\0" + data[12:],
        lambda data: data[:28] + bytes(4) + data[32:],
        lambda data: data[:28] + b"\x7f" * 6 + data[34:],
    ],
    ids=["plain", "an editor's chunk", "no stated rate", "inflated rates"],
)
def test_a_wav_files_length_follows_its_samples(change):
    request = {"file": FormFile("a.wav", "audio/wav", change(wav(60, rate=48000)))}
    assert DIALECTS["transcriptions"].units(request).audio_seconds == 60
