"""All that a model produced arrives, wherever the provider puts it, and is taken back as history."""

import base64
import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachewall.config.policy import Redact
from cachewall.dialects.plain_chat import as_plain_chat, flat_text
from cachewall.dialects.upstream_errors import RawUpstreamError
from cachewall.walls.canary import LeakError, canary_of
from cachewall.walls.redaction import Redactor
from cachewall_wire.errors import ApiError
from tests.support.chat_replies import assembled, chunks_of, deltas_in, reply_of, streamed, whole
from tests.support.deployment import UPSTREAM_KEY
from tests.support.rebuilding import KEYRING, OTHER, OWN, build
from tests.support.requests import IMAGE, objects_in, plain
from tests.support.standin import chunk, completion

HEADING = {"id": "chatcmpl-id", "object": "chat.completion", "created": 1, "model": "chat"}
PICTURE = {"type": "image_url", "image_url": {"url": IMAGE}}
REFERENCE = {"type": "reference", "reference_ids": [1, 2]}


def text(value):
    return {"type": "text", "text": value}


def thinking(value):
    return {"type": "thinking", "thinking": [text(value)]}


def detail(kind, **fields):
    return {"type": f"reasoning.{kind}", "index": 0, **fields}


def forms(first, second):
    """Messages that have the text `first + second`, each with the deltas that make it."""
    both = first + second
    cited = {"type": "url_citation", "url_citation": {"url": "https://example.com/", "title": "A", "content": both}}
    document = {"type": "document_citation", "document_citation": {"document_id": "d", "start_index": 0}}
    novel = {"type": "map_citation", "place": {"name": both, "url": "https://example.com/", "zoom": 3}}
    parsed = {"type": "file", "file": {"hash": "ab", "content": [text(both), PICTURE]}}
    search = {"index": 0, "type": "search", "arguments": "{}"}
    found = search | {"output": both, "search_results": {"results": [{"url": "https://example.com/", "score": 0.5}]}}
    return {
        "thinking": (
            {"content": [thinking(both), text("Hello.")]},
            [{"content": ""}, {"content": [thinking(first)]}, {"content": [thinking(second)]}, {"content": "Hello."}],
        ),
        "references": (
            {"content": [text(both), REFERENCE, text("."), PICTURE]},
            [{"content": first}, {"content": [text(second), REFERENCE]}, {"content": "."}, {"content": [PICTURE]}],
        ),
        "a new part": (
            {"content": [{"type": "verse", "line": both, "beats": [1, 2]}]},
            [{"content": [{"type": "verse", "line": both, "beats": [1, 2]}]}],
        ),
        "images": ({"content": both, "images": [PICTURE] * 2}, [{"content": both}, *[{"images": [PICTURE]}] * 2]),
        "annotations": (
            {"content": "A", "annotations": [cited, document, novel, parsed]},
            [
                {"content": "A", "annotations": [cited]},
                {"annotations": [cited, document]},
                {"annotations": [novel, parsed]},
            ],
        ),
        "executed tools": (
            {"content": "A", "executed_tools": [found]},
            [{"executed_tools": [search]}, {"executed_tools": [found]}, {"content": "A"}],
        ),
        "thinking blocks": (
            {
                "thinking_blocks": [
                    {"type": "thinking", "thinking": both, "signature": "s1"},
                    {"type": "redacted_thinking", "data": "AA"},
                    {"type": "thinking", "thinking": "More.", "signature": "s2"},
                ]
            },
            [
                {"thinking_blocks": [{"type": "thinking", "thinking": first, "signature": ""}]},
                {"thinking_blocks": [{"type": "thinking", "thinking": second}]},
                {"thinking_blocks": [{"type": "thinking", "thinking": "", "signature": "s1"}]},
                {"thinking_blocks": [{"type": "redacted_thinking", "data": "AA"}]},
                {"thinking_blocks": [{"type": "thinking", "thinking": "More."}]},
                {"thinking_blocks": [{"type": "thinking", "thinking": "More.", "signature": "s2"}]},
            ],
        ),
        "details under one index": (
            {
                "reasoning_details": [
                    detail("text", text=both, signature="s1"),
                    detail("text", text="More.", signature="s2"),
                    detail("summary", summary="AB"),
                    detail("encrypted", data="AA", id="r1"),
                    detail("summary", summary="C"),
                    detail("encrypted", data="BB", id="r2"),
                    detail("encrypted", data="CC", id="r3"),
                ]
            },
            [
                {"reasoning_details": [one]}
                for one in (
                    detail("text", text=first),
                    detail("text", text=second, signature="s1"),
                    detail("text", text="More."),
                    detail("text", signature="s2"),
                    detail("summary", summary="A"),
                    detail("summary", summary="B"),
                    detail("encrypted", data="AA", id="r1"),
                    detail("summary", summary="C"),
                    detail("encrypted", data="BB", id="r2"),
                    detail("encrypted", data="CC", id="r3"),
                )
            ],
        ),
        "details without an index": (
            {"reasoning_details": [{"type": "reasoning.text", "text": both}]},
            [{"reasoning_details": [{"type": "reasoning.text", "text": piece}]} for piece in (first, second)],
        ),
    }


FORMS = list(forms("", ""))
SIGNED_FORMS = ("thinking blocks", "details under one index", "details without an index")


def with_signals(value):
    value = copy.deepcopy(value)
    for target in list(objects_in(value)):
        target.update(warp_ms=17, cached_tokens=64)
    return value


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("words", [("A gree", "ting."), ("A quiz", " in La Paz")])
def test_it_arrives_whole_and_assembled_without_signals(form, words):
    message, deltas = forms(*words)[form]
    expected = HEADING | reply_of(message)
    assert whole(with_signals(reply_of(message))) == assembled(with_signals(chunks_of(*deltas))) == expected
    assert assembled(streamed(chunks_of(*deltas))) == expected


@pytest.mark.parametrize("form", FORMS)
def test_a_stream_keeps_its_deltas(form):
    _, deltas = forms("A gree", "ting.")[form]
    assert deltas_in(streamed(with_signals(chunks_of(*deltas)))) == deltas


@pytest.mark.parametrize("form", FORMS)
def test_it_is_scanned(form):
    foreign, own = canary_of(OTHER, KEYRING), canary_of(OWN, KEYRING)
    message, deltas = forms(foreign[:9], foreign[9:])[form]
    for rebuild, reply in ((whole, reply_of(message)), (streamed, chunks_of(*deltas)), (assembled, chunks_of(*deltas))):
        with pytest.raises(LeakError):
            rebuild(reply)
    message, deltas = forms(own[:9], own[9:] + ".")[form]
    for reply in (whole(reply_of(message)), assembled(chunks_of(*deltas))):
        assert (own in json.dumps(reply)) == (form in SIGNED_FORMS)


def test_a_canary_that_is_split_over_parts_of_a_new_type_is_found():
    foreign = canary_of(OTHER, KEYRING)
    with pytest.raises(LeakError):
        streamed(chunks_of(*({"content": [{"type": "verse", "line": line}]} for line in (foreign[:9], foreign[9:]))))


@pytest.mark.parametrize("form", FORMS)
def test_it_goes_back_as_history_and_is_redacted_and_counted(form):
    def history(words):
        request = plain("chat")
        request["messages"] += [{"role": "assistant"} | forms(words, "")[form][0], {"role": "user", "content": "Go on"}]
        return request

    call = build("chat", history("A greeting."), "generic")
    assert call.request["messages"] == history("A greeting.")["messages"] and not call.dropped
    assert "A greeting." in flat_text(as_plain_chat("chat", call.request))
    secret = "sk-proj-" + "a1B2" * 8
    redacted = build("chat", history(secret), "generic", redactor=Redactor(Redact(("secrets",))))
    assert (secret.encode() in redacted.http.body) == (form in SIGNED_FORMS[:2])


def test_audio_in_padded_pieces_is_one_valid_base64_and_goes_back():
    sounds = [b"a", b"bc", b"def", b"g"]
    deltas = [
        {"audio": {"id": "audio_1", "data": base64.b64encode(one).decode(), "transcript": "la"}} for one in sounds
    ]
    message = assembled(chunks_of(*deltas, {"audio": {"expires_at": 9}}))["choices"][0]["message"]
    audio = message["audio"]
    assert (audio["data"], audio["transcript"]) == (base64.b64encode(b"abcdefg").decode(), "la" * 4)
    assert audio["id"] != "audio_1" and audio["expires_at"] != 9


def test_sources_beside_the_choices():
    first = {"citations": ["https://example.com/a"]}
    sources = {
        "citations": ["https://example.com/a", "https://example.com/b"],
        "search_results": [{"title": "A", "url": "https://example.com/a", "date": "2026-01-02"}],
    }
    one, two, end = chunks_of({"content": "A"}, {"content": "B"})
    for chunks in ([one | first, two | sources, end | sources], [one, two, end, {"choices": [], **sources}]):
        expected = HEADING | reply_of({"content": "AB"}) | sources
        assert assembled(with_signals(chunks)) == whole(with_signals(reply_of({"content": "AB"}) | sources)) == expected
        assert streamed(chunks)[-1].items() >= sources.items()
    with pytest.raises(LeakError):
        whole(reply_of({"content": "A"}) | {"citations": [canary_of(OTHER, KEYRING)]})


def test_the_verdicts_of_filters_and_the_reason_for_stopping():
    def verdict(severity):
        return {"content_filter_results": {"violence": {"filtered": severity == "high", "severity": severity}}}

    prompt = {"prompt_filter_results": [{"prompt_index": 0, **verdict("safe")}]}
    chunks = chunks_of({"content": "A"}, {}, {"content": " quiz"})
    for one, more in zip(chunks, [verdict("low"), verdict("high"), verdict("safe"), {"stop_reason": 7}], strict=True):
        one["choices"][0].update(more)
    chunks.insert(0, {"choices": [], **prompt})
    expected = reply_of({"content": "A quiz"}, stop_reason=7, **verdict("high")) | prompt
    assert assembled(chunks) == whole(expected) == HEADING | expected
    sent = streamed(chunks)
    assert sent[0].items() >= prompt.items() and sent[1]["choices"][0].items() >= verdict("high").items()
    assert sent[-1]["choices"][0].items() >= {"finish_reason": "stop", "stop_reason": 7}.items()


@pytest.mark.parametrize(
    "ending",
    [
        {"choices": [{"delta": {}, "finish_reason": "stop"}], "x_groq": {"error": "over capacity"}},
        {"choices": [{"delta": {}, "finish_reason": "error", "error": {"message": "over capacity"}}]},
    ],
)
def test_a_stream_that_the_provider_cut_short_is_an_error(ending):
    for rebuild in (streamed, assembled):
        with pytest.raises(RawUpstreamError) as raised:
            rebuild([chunk("A"), ending])
        assert b"over capacity" in raised.value.body


ANY_VALUES = [None, True, 7, "", "z", "text", "summary_text", [], ["z"], [{}], {}, {"type": "text"}, {"text": ["z"]}]


@given(st.sampled_from(FORMS), st.integers(0, 1000), st.integers(0, 1000), st.sampled_from(ANY_VALUES))
def test_any_value_anywhere_is_rebuilt_or_gets_an_error_of_ours(form, at, which, value):
    message, deltas = json.loads(json.dumps(forms("A quiz", " in La Paz")[form]))
    for part in (message, deltas):
        targets = list(objects_in(part))
        target = targets[at % len(targets)]
        target[list(target)[which % len(target)]] = value
    for rebuild in (whole, streamed, assembled):
        try:
            assert rebuild(reply_of(message) if rebuild is whole else chunks_of(*deltas))
        except ApiError as error:
            assert error.status == 502
    try:
        call = build("chat", {"model": "chat", "messages": [{"role": "assistant"} | message]}, "generic", marker=True)
        assert "zqx" in flat_text(as_plain_chat("chat", call.request))
    except ApiError as error:
        assert error.status in (400, 403)


def test_data_that_nests_without_end_is_the_upstreams_fault():
    nested = json.loads("[" * 600 + "]" * 600)
    for reply in (reply_of({"annotations": nested}), reply_of({}) | {"citations": nested}):
        with pytest.raises(ApiError, match="could not be read"):
            whole(reply)


@pytest.mark.held_and_unheld
def test_the_operators_key_is_taken_out_of_a_providers_data(gateway, upstream):
    upstream.replies(completion(citations=[f"https://example.com/?key={UPSTREAM_KEY}"]))
    assert gateway.chat().json()["citations"] == ["https://example.com/?key=[hidden]"]
