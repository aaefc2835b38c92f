"""Decoding and encoding in pieces give what one call of msgspec gives."""

import asyncio
import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cachewall.dialects.chat.reply import ChatBuilder
from cachewall.dialects.completions import CompletionBuilder
from cachewall.sharing.cpu import CpuScheduler
from cachewall_wire.large_json import decode, encode
from cachewall_wire.large_json.decode import decode_json
from cachewall_wire.large_json.encode import encode_json

TEXTS = st.text(st.sampled_from('ab ,:"\\[]{}\n/é中😀u'), max_size=60)
SCALARS = st.none() | st.booleans() | st.integers(-(10**20), 10**20) | st.floats(-1e9, 1e9) | TEXTS
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=30)
SPELLINGS = st.fixed_dictionaries({"ensure_ascii": st.booleans(), "indent": st.sampled_from([None, 0, 20])})
QUICK = settings(max_examples=300, derandomize=True, deadline=None)

LOGPROB = {"token": "é", "logprob": -1, "bytes": [195, 169], "unknown": [{}]}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}" * 40}}
CHAT = {
    "timings": {"cache_n": [1] * 40},
    "choices": [
        {"message": {"content": "😀" * 50}, "logprobs": {"content": [LOGPROB | {"top_logprobs": [LOGPROB] * 3}] * 3}},
        {"index": 1, "message": {"tool_calls": [CALL] * 2, "secret": "x" * 99}, "finish_reason": "tool_calls"},
    ],
    "usage": {"prompt_tokens": 3},
}
COMPLETION = {"choices": [{"text": "x" * 99, "logprobs": {"top_logprobs": [{"a" * 50: -1, "b": -2.5}, None] * 9}}]}


@pytest.fixture(autouse=True, scope="module")
def tiny_pieces():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decode, "WHOLE_BYTES", 0)
        patch.setattr(decode, "_RUN_BYTES", 40)
        patch.setattr(decode, "_STRING_PIECE_BYTES", 17)
        patch.setattr(encode, "_PIECE_MEMORY_BYTES", 300)
        patch.setattr(encode, "_PIECE_CHARACTERS", 7)
        yield


def in_a_long_job(work, charge=int):
    return asyncio.run(CpuScheduler().run_long("a", work, charge))


def outcome(read, data):
    try:
        return repr(read(data))
    except (msgspec.DecodeError, UnicodeError):
        return "refused"


@QUICK
@given(VALUES, SPELLINGS)
def test_a_document_decodes_to_the_same_value(value, spelling):
    assert repr(decode_json(json.dumps(value, **spelling).encode())) == repr(value)


@QUICK
@given(VALUES, SPELLINGS, st.integers(0, 10**6), st.sampled_from([b"", *(bytes([one]) for one in b'",:[]{}\\ 1\xff')]))
def test_a_damaged_document_is_refused_exactly_when_msgspec_refuses_it(value, spelling, place, byte):
    data = json.dumps([value, value], **spelling).encode()
    place %= len(data)
    for damaged in (data[:place] + byte + data[place + 1 :], data[:place] + byte + data[place:], data[: place + 1]):
        assert outcome(decode_json, damaged) == outcome(msgspec.json.decode, damaged)


def test_a_repeated_key_keeps_its_first_place_and_its_last_value():
    data = b'{"a": 1, "b": "%b", "a": ["%b"], "c": 2, "b": 3}' % (b"x" * 99, b"y" * 99)
    assert list(decode_json(data).items()) == [("a", ["y" * 99]), ("b", 3), ("c", 2)]


def test_an_error_names_its_byte_in_the_whole_document():
    data = b"[" + b"1," * 100 + b"x]"
    with pytest.raises(msgspec.DecodeError, match=r"\(byte 201\)"):
        decode_json(data)


@settings(QUICK, max_examples=100)
@given(VALUES)
def test_a_value_encodes_to_the_same_bytes(value):
    assert in_a_long_job(lambda: encode_json(value)) == msgspec.json.encode(value)


@pytest.mark.parametrize(("builder", "reply"), [(ChatBuilder, CHAT), (CompletionBuilder, COMPLETION)])
def test_structs_keep_only_their_own_fields_and_encode_alike(builder, reply):
    data = json.dumps(reply).encode()
    decoded = decode_json(data, builder.whole_decoder)
    assert repr(decoded) == repr(builder.whole_decoder.decode(data))
    assert in_a_long_job(lambda: encode_json(decoded)) == msgspec.json.encode(decoded)


@pytest.mark.parametrize("choice", [{"message": [1] * 99}, {"index": "x" * 99, "message": {}}, {"other": "x" * 99}])
def test_a_large_value_of_the_wrong_type_is_refused(choice):
    with pytest.raises(msgspec.DecodeError):
        decode_json(json.dumps({"choices": [choice]}).encode(), ChatBuilder.whole_decoder)


def test_a_job_that_is_refused_memory_stops_decoding():
    charges = []

    def charge(size_bytes):
        charges.append(size_bytes)
        if size_bytes > 10_000:
            raise MemoryError

    with pytest.raises(MemoryError):
        in_a_long_job(lambda: decode_json(b"[" + b"{}," * 100_000 + b"{}]"), charge)
    assert charges[-1] < 20_000
